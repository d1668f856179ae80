"""An environment that holds a run back until a test lets it go on."""

import asyncio
from pathlib import Path

from ramet import Environment


def gated(gate, first_gated_task):
    """Return numbered tasks, of which those from `first_gated_task` on wait until the file `gate` exists."""

    async def rollout(task, policy):
        while task["number"] >= first_gated_task and not Path(gate).exists():
            await asyncio.sleep(0.05)
        reply = await policy.chat([{"role": "user", "content": f"task {task['number']}"}])
        return sum(reply.token_ids) / 1000  # Any reward will do that differs within a group.

    return Environment([{"number": number} for number in range(100)], rollout)
