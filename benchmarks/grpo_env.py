"""The environment of ramet's side in `grpo_step.py`. Each prompt gets one reply."""

import json
import random
from pathlib import Path

from ramet import Environment


async def rollout(task, policy):
    await policy.chat(task["messages"])
    return random.Random(policy.seed).random()  # The reward is noise, so that no group ties.


def from_prompts(path: str) -> Environment:
    """Return an environment with a task for each conversation in a JSON file."""
    prompts = json.loads(Path(path).read_text())
    return Environment(tasks=[{"messages": messages} for messages in prompts], rollout=rollout)
