"""Environments whose rollouts never stop calling the model, pass bad arguments, or exhaust their worker."""

import asyncio
import contextlib
import errno
import json
import os
import random
import resource
import urllib.request
from pathlib import Path

from ramet import Environment, Result

HELLO = [{"role": "user", "content": "hi"}]
SURROGATE = "caf\udce9"


def numbered(count):
    return [{"i": number} for number in range(count)]


def reward(policy):
    return random.Random(policy.seed).random()


def post(policy, messages):
    body = json.dumps({"messages": messages, "max_tokens": 1}).encode()
    headers = {"Authorization": f"Bearer {policy.api_key}", "Content-Type": "application/json"}
    urllib.request.urlopen(urllib.request.Request(f"{policy.base_url}/chat/completions", body, headers)).close()


async def grow(policy):
    messages = list(HELLO)
    while True:
        reply = await policy.chat(messages)
        messages += [reply.message, {"role": "user", "content": "Invalid move. Try again."}]


async def repeat(policy):
    while True:
        with contextlib.suppress(BaseException):
            await policy.chat(HELLO, max_completion_tokens=1)


async def claim_a_reward(policy):
    with contextlib.suppress(BaseException):
        while True:
            await policy.chat(HELLO)
    return 1


async def through_the_gateway(policy):
    messages = list(HELLO)
    while True:
        with contextlib.suppress(OSError):
            await asyncio.to_thread(post, policy, messages)
        messages += HELLO


async def flood(policy):
    messages = list(HELLO)
    while True:
        await policy.chat(messages)
        messages += [{"role": "user", "content": "x" * 4000}]


async def retry_a_bad_call(policy):
    while True:
        with contextlib.suppress(Exception):
            await policy.chat(HELLO, stop=SURROGATE)


async def retry_a_bad_argument(policy):
    while True:
        with contextlib.suppress(Exception):
            await policy.chat(HELLO, max_completion_tokens=0)


def runaway(how):
    async def rollout(task, policy):
        if task["i"] == 1:
            return await globals()[how](policy)
        await policy.chat(HELLO)
        return reward(policy)

    return Environment(numbered(2), rollout)


def long_game():
    async def rollout(task, policy):
        messages = list(HELLO)
        for _ in range(200):
            reply = await policy.chat(messages, max_completion_tokens=1)
            messages += [reply.message, {"role": "user", "content": "Go on."}]
        return reward(policy)

    return Environment(numbered(1), rollout)


class CustomBaseException(BaseException):
    pass


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


def throw(error):
    raise error


def with_reply(**fields):
    return [*HELLO, {"role": "assistant", "content": "a"} | fields, *HELLO]


REFUSED = [
    lambda policy: policy.chat(HELLO, stop=SURROGATE),
    lambda policy: policy.chat(HELLO, stop=[str(number) for number in range(100_000)]),
    lambda policy: policy.chat(HELLO, stop="a" * 1_000_000),
    lambda policy: policy.chat(HELLO, stop=3),
    lambda policy: policy.chat(HELLO, max_completion_tokens=0),
    lambda policy: policy.chat(HELLO, max_completion_tokens=float("nan")),
    lambda policy: policy.chat(HELLO, max_completion_tokens="4"),
    lambda policy: policy.chat(HELLO, tools=[3]),
    lambda policy: policy.chat("hi"),
    lambda policy: policy.chat([{"role": ["user"], "content": "hi"}]),
    lambda policy: policy.chat(with_reply(tool_calls="call")),
    lambda policy: policy.chat(with_reply(tool_calls=[3])),
    lambda policy: policy.chat(with_reply(extra=nested(150))),
    lambda policy: policy.chat(with_reply(extra=10**5000)),
    lambda policy: policy.seat(SURROGATE).chat(HELLO),
    lambda policy: policy.seat("judge", model=["big"]).chat(HELLO),
    lambda policy: policy.seat("judge", model=SURROGATE).chat(HELLO),
    lambda policy: policy.seat("judge", model=CustomBaseException()).chat(HELLO),
    lambda policy: Result(1, metrics={SURROGATE: 1}),
    lambda policy: Result(1, parts={SURROGATE: 1}),
    lambda policy: Result({"policy": 1, SURROGATE: 1}),
    lambda policy: Result(1, info={"deep": nested(150)}),
    lambda policy: Result(1, info={"huge": 10**5000}),
    lambda policy: Result(1, metrics={"a": float("inf")}),
    lambda policy: throw(ValueError(SURROGATE)),
    lambda policy: throw(CustomBaseException()),
    lambda policy: throw(KeyboardInterrupt()),
]
ACCEPTED = [
    lambda policy: policy.chat(HELLO, max_completion_tokens=1e18),
    lambda policy: policy.chat([{"role": "user", "content": SURROGATE, SURROGATE: 1}]),
    lambda policy: Result(
        1, info={SURROGATE: SURROGATE, "file": Path(SURROGATE), "nan": float("nan"), "own": CustomBaseException()}
    ),
]
UP_TO_THE_TEMPLATE = [
    lambda policy: policy.chat([{"role": "user", "content": 3}]),
    lambda policy: policy.chat([{"role": "user", "content": {"a": 1}}]),
    lambda policy: policy.chat([{"role": "user", "content": [3, None]}]),
    lambda policy: policy.chat([{"role": "user", "content": [{"type": "image_url", "image_url": 3}]}]),
    lambda policy: policy.chat([{"role": "user"}]),
    lambda policy: policy.chat(with_reply(content=[{"type": "text", "text": 3}])),
    lambda policy: policy.chat(with_reply(reasoning_content=3)),
    lambda policy: policy.chat(with_reply(tool_calls=[{"function": {"name": 3, "arguments": '"\\ud800"'}}])),
    lambda policy: policy.chat(with_reply(tool_calls=[{"function": {"name": "f", "arguments": "[" * 100_000}}])),
    lambda policy: policy.chat(HELLO, tools=[{}]),
    lambda policy: policy.chat(HELLO, tools=[{"function": 3, SURROGATE: SURROGATE}]),
    lambda policy: policy.chat(HELLO, train=CustomBaseException()),
    lambda policy: policy.chat(HELLO, max_completion_tokens=10**5000),
]
ODD_CALLS = REFUSED + ACCEPTED + UP_TO_THE_TEMPLATE


def odd_calls():
    async def rollout(task, policy):
        await policy.chat(HELLO)
        if not policy.episode_id.endswith("-0"):
            return reward(policy)
        made = ODD_CALLS[task["i"]](policy)
        if isinstance(made, Result):
            return made
        await made
        return reward(policy)

    return Environment(numbered(len(ODD_CALLS)), rollout)


def leaking(what):
    kept = []
    if what == "files":
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))

    async def rollout(task, policy):
        await policy.chat(HELLO)
        kept.append(None)
        if what == "files":
            kept.extend(os.pipe() for _ in range(2))
        if what == "a pool" and len(kept) > 16:
            raise RuntimeError("The pool has no connection left.")
        if what == "nothing" and task["i"] == 1:
            raise RuntimeError("The sandbox did not start.") from OSError(errno.EAGAIN, "fork")
        return reward(policy)

    return Environment(numbered(100), rollout)
