"""ramet's side of the GRPO benchmark: one reply to each prompt, rewarded with noise so that no group ties."""

import json
import random
from pathlib import Path

from ramet import Environment


async def rollout(task, policy):
    await policy.chat(task["messages"])
    return random.Random(policy.seed).random()


def from_prompts(path: str) -> Environment:
    prompts = json.loads(Path(path).read_text())
    return Environment(tasks=[{"messages": messages} for messages in prompts], rollout=rollout)
