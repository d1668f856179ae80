"""Environments for the tests of whole runs, some well behaved and some not.

`tests.runs.source(name, **args)` makes a source from the function of that name in this file.
"""

import asyncio
import contextvars
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

from ramet import Environment, Result


async def ask(task, policy):
    """Make one model call, and reward the share of its tokens that are in the lower half of the vocabulary."""
    reply = await policy.chat([{"role": "user", "content": f"task {task['number']}"}])
    return sum(token < 130 for token in reply.token_ids) / len(reply.token_ids) + reply.token_ids[0] / 1000


def numbered(count):
    return [{"number": number} for number in range(count)]


def letters(count=100, jitter=0.0, iterator=False, turns=1):
    """Rewards tokens from the lower half of the vocabulary. `jitter` is the longest random wait before each turn."""

    async def rollout(task, policy):
        for _ in range(turns):
            await asyncio.sleep(random.SystemRandom().random() * jitter)
            reward = await ask(task, policy)
        return reward

    return Environment((lambda: iter(numbered(count))) if iterator else numbered(count), rollout)


def from_file(path):
    """Has one task for each word of a file, so that a test can change the tasks."""
    return Environment([{"number": line} for line in Path(path).read_text().split()], ask)


def uneven(slow_seconds, count=100, gate=None):
    """Takes ten times as long for its odd tasks as for its even ones. Epoch 1 waits until the file `gate` exists."""

    async def rollout(task, policy):
        while gate and policy.episode_id.startswith("train-uneven-1-") and not Path(gate).exists():
            await asyncio.sleep(0.05)
        reward = await ask(task, policy)
        await asyncio.sleep(slow_seconds if task["number"] % 2 else slow_seconds / 10)
        return reward

    return Environment(numbered(count), rollout)


def constant(reward):
    """Gives every episode the same reward, so that no group has an advantage."""

    async def rollout(task, policy):
        await ask(task, policy)
        return reward

    return Environment(numbered(100), rollout)


def long_prompt():
    """Has prompts that exceed the `seq_len` of the tests."""
    return Environment([{"number": "x" * 500}] * 20, ask)


def broken():
    """Raises an exception in every episode."""

    async def rollout(task, policy):
        return task["no such key"]

    return Environment(numbered(100), rollout)


def faulty(fault, marker=None, count=8, began=None):
    """Misbehaves in the first episode of task 1. That creates the file `began`, and its clean-up creates `marker`."""

    async def rollout(task, policy):
        reward = await ask(task, policy)
        if not policy.episode_id.endswith("-1-0"):
            await asyncio.sleep(0.1)
            return reward
        if began and fault != "hang":
            Path(began).touch()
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
            case "fork and exit":
                if os.fork() == 0:
                    time.sleep(1000)
                os._exit(3)
            case "spin":
                while True:
                    pass
            case "block":
                time.sleep(1000)
            case "flood":
                flood = {"role": "tool", "content": "x" * 50_000_000}
                reply = await policy.chat([{"role": "user", "content": "go"}, flood])
                return float(reply.finish_reason == "context")
            case "hang":
                try:
                    if began:
                        Path(began).touch()
                    await asyncio.sleep(1000)
                finally:
                    await asyncio.sleep(0.01)
                    Path(marker).touch()

    return Environment(numbered(count), rollout)


def judged(down_file, down_at, failed_probes):
    """Has a judge that goes down at task `down_at`, and comes back once that many probe episodes have failed.

    A probe is an episode that ramet runs to see whether an outage is over. `down_file` has a byte for each failed one.
    """

    async def rollout(task, policy):
        down = Path(down_file)
        if task["number"] == down_at and not down.exists():
            down.touch()
        reward = await ask(task, policy)
        if down.exists() and down.stat().st_size < failed_probes:
            if policy.episode_id.startswith("probe"):
                down.write_bytes(down.read_bytes() + b"x")
            raise ConnectionError("the judge is down")
        return reward

    return Environment(numbered(100), rollout)


def demonstrated():
    """Has a demonstration in each task, as self-distillation needs."""
    return Environment([task | {"demonstration": "abba"} for task in numbered(20)], ask)


def duel(opponent=None, paid=("first", "second")):
    """Has two seats that compete. `opponent` names a frozen model, and `paid` lists the seats that get a reward."""

    async def rollout(task, policy):
        seats = {"first": policy.seat("first"), "second": policy.seat("second", model=opponent)}
        scores = await asyncio.gather(*(ask(task, seat) for seat in seats.values()))
        rewards = {"first": scores[0] - scores[1], "second": 5 + scores[1] - scores[0]}
        return Result({seat: rewards[seat] for seat in paid}, {"gap": 0.5}, {"two": 2}, {"note": {1, 2}}, passed=True)

    return Environment(numbered(100), rollout)


def ranked(log):
    """Scores each episode by its rank in the group, with a judge that `setup` opens."""
    judge = {}

    @asynccontextmanager
    async def setup():
        judge["rank"] = sorted
        with open(log, "a", buffering=1) as file:
            print("enter", os.getpid(), file=file)
            yield
            print("leave", os.getpid(), file=file)

    async def rollout(task, policy):
        if policy.episode_id.endswith("-3"):
            raise KeyError("planted")
        return Result(await ask(task, policy), metrics={"kept": 1})

    async def score_group(task, episodes):
        ranks = judge["rank"](episodes, key=lambda episode: episode.replies[0].token_ids)
        return [ranks.index(episode) for episode in episodes]

    return Environment(numbered(100), rollout, score_group=score_group, setup=setup)


def flaky():
    """Fails every episode at its first attempt."""
    tried = set()

    async def rollout(task, policy):
        reward = await ask(task, policy)
        if policy.episode_id not in tried:
            tried.add(policy.episode_id)
            raise ConnectionError
        return reward

    return Environment(numbered(100), rollout)


def named(iterator=False):
    """Has tasks with ids, and makes no model calls. The odd tasks are always solved."""

    async def rollout(task, policy):
        return 1.0 if task["number"] % 2 else 0.5

    tasks = [task | {"id": f"task-{task['number']}"} for task in numbered(200)]
    return Environment((lambda: iter(tasks)) if iterator else tasks, rollout)


def with_feedback():
    """Answers each reply with a tool message."""

    async def rollout(task, policy):
        messages = [{"role": "user", "content": "go"}, {"role": "tool", "content": "before any reply"}]
        for answer in ("zzz", "qq", None):
            messages += [(await policy.chat(messages)).message, {"role": "tool", "content": answer}]
        return 0.0

    return Environment(numbered(100), rollout)


def picky():
    """Always fails on task 2, and in the first episode of every task."""

    async def rollout(task, policy):
        if task["number"] == 2 or policy.episode_id.endswith("-0"):
            raise ValueError("planted")
        await asyncio.sleep(0.1)
        return await ask(task, policy)

    return Environment(numbered(100), rollout)


def crashing():
    """Ends its worker process in the first episode of every task."""

    async def rollout(task, policy):
        if policy.episode_id.endswith("-0"):
            await asyncio.sleep(0.2)
            os._exit(3)
        return await ask(task, policy)

    return Environment(numbered(100), rollout)


def looking():
    """Has tasks that hold PIL images."""
    import PIL.Image

    async def rollout(task, policy):
        reply = await policy.chat([{"role": "user", "content": [{"type": "image", "image": task["image"]}]}])
        return reply.token_ids[0] / 100

    return Environment([{"image": PIL.Image.new("RGB", (24, 16), (30 * n, 9, 200))} for n in range(8)], rollout)


def with_a_daemon(**args):
    """Starts a daemon in each worker, which leaves its session and its parent as a sandbox's server might."""
    subprocess.run(["setsid", "--fork", "sleep", "1000"], check=True)
    return letters(**args)


def signalled_once(marker, turn, signal_name):
    """Has its worker get a signal once, during that turn of one episode of the second step."""

    def send_signal():
        os.kill(os.getpid(), signal.Signals[signal_name])

    async def rollout(task, policy):
        for number in range(3):
            if number == turn and policy.episode_id.endswith("-2-2") and not Path(marker).exists():
                Path(marker).touch()
                # The callback runs once the episode waits for the model, and so the episode is not to blame.
                asyncio.get_running_loop().call_soon(send_signal, context=contextvars.Context())
            reward = await ask({"number": f"{task['number']} {number}"}, policy)
        return reward

    return Environment(numbered(100), rollout)
