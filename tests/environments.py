"""Environments for the tests, well and badly behaved."""

import asyncio
import os
import random
import sys
import time
from pathlib import Path

from ramet import Environment


async def ask(task, policy):
    reply = await policy.chat([{"role": "user", "content": f"task {task['number']}"}])
    return sum(token < 130 for token in reply.token_ids) / len(reply.token_ids) + reply.token_ids[0] / 1000


def numbered(count):
    return [{"number": number} for number in range(count)]


def letters(count=100, jitter=0.0, iterator=False, turns=1):
    """Rewards the lower half of the vocabulary."""

    async def rollout(task, policy):
        for _ in range(turns):
            await asyncio.sleep(random.SystemRandom().random() * jitter)
            reward = await ask(task, policy)
        return reward

    return Environment((lambda: iter(numbered(count))) if iterator else numbered(count), rollout)


def from_file(path):
    return Environment([{"number": line} for line in Path(path).read_text().split()], ask)


def uneven(slow_seconds, count=100):
    async def rollout(task, policy):
        reward = await ask(task, policy)
        await asyncio.sleep(slow_seconds if task["number"] % 2 else slow_seconds / 10)
        return reward

    return Environment(numbered(count), rollout)


def constant(reward):
    async def rollout(task, policy):
        await ask(task, policy)
        return reward

    return Environment(numbered(100), rollout)


def long_prompt():
    return Environment([{"number": "x" * 500}] * 20, ask)


def broken():
    async def rollout(task, policy):
        return task["no such key"]

    return Environment(numbered(100), rollout)


def faulty(fault, marker=None, count=8):
    """The first sibling of task 1 commits `fault`."""

    async def rollout(task, policy):
        reward = await ask(task, policy)
        if not policy.episode_id.endswith("-1-0"):
            await asyncio.sleep(0.1)
            return reward
        match fault:
            case "raise":
                raise KeyError("planted")
            case "none":
                return None
            case "nan":
                return float("nan")
            case "sys.exit":
                sys.exit(3)
            case "os._exit":
                os._exit(3)
            case "spin":
                while True:
                    pass
            case "block":
                time.sleep(1000)
            case "hang":
                try:
                    await asyncio.sleep(1000)
                finally:
                    await asyncio.sleep(0.01)
                    Path(marker).touch()

    return Environment(numbered(count), rollout)


def judged(down_file, down_at, seconds):
    """Its judge goes down at task `down_at`, for `seconds`."""

    async def rollout(task, policy):
        down = Path(down_file)
        if task["number"] == down_at and not down.exists():
            down.write_text(str(time.time() + seconds))
        reward = await ask(task, policy)
        if down.exists() and time.time() < float(down.read_text()):
            raise ConnectionError("the judge is down")
        return reward

    return Environment(numbered(100), rollout)


def demonstrated():
    return Environment([task | {"demonstration": "abba"} for task in numbered(20)], ask)
