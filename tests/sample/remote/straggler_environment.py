"""An environment whose first task stays unfinished for a chosen number of weight updates."""

import asyncio

import httpx

from ramet import Environment


def straggler(server_url, key, version):
    """Return two-turn tasks, of which the first waits between its turns until the server has this weight version."""
    straggler_has_sampled = asyncio.Event()

    async def wait_for_version():
        headers = {"Authorization": f"Bearer {key}"}
        async with asyncio.timeout(120), httpx.AsyncClient(headers=headers, trust_env=False, timeout=None) as client:
            while (await client.get(f"{server_url}/weight_info")).json()["weight_version"] != str(version):
                await asyncio.sleep(0.05)

    async def rollout(task, policy):
        messages = [{"role": "user", "content": f"Task {task['number']}"}]
        await policy.chat(messages)
        if task["number"] == 0:
            straggler_has_sampled.set()
            await wait_for_version()
        else:
            await straggler_has_sampled.wait()
        reply = await policy.chat(messages)
        return reply.token_ids[0] / 100

    return Environment([{"number": number} for number in range(100)], rollout)
