"""The environments of `episodes.py` and `agent_step.py`. Their rewards are noise, so that every group trains."""

import random

from ramet import Environment

SYSTEM_PROMPT = (
    "You are an agent in a warehouse. At each turn, say in one sentence which shelf you inspect next and why. "
    "You will be told what the shelf holds. Keep track of what you have seen, do not inspect a shelf twice, "
    "and say where the missing parcel is as soon as you know."
)


def single_turn() -> Environment:
    """Return an environment with a stream of short questions that does not run out."""

    def tasks():
        for number in range(10**9):
            yield {"number": number}

    async def rollout(task, policy):
        await policy.chat([{"role": "user", "content": f"What is {task['number']} times seven?"}])
        return random.Random(policy.seed).random()

    return Environment(tasks, rollout)


def four_turns() -> Environment:
    """Return an environment in which an agent gets four turns, each of which extends the same conversation."""

    async def rollout(task, policy):
        rng = random.Random(policy.seed)
        messages = [
            {"role": "system", "content": SYSTEM_PROMPT},
            {"role": "user", "content": f"Find parcel {task['parcel']}."},
        ]
        for _ in range(4):
            reply = await policy.chat(messages)
            parcels = ", ".join(str(rng.randrange(100)) for _ in range(3))
            messages += [reply.message, {"role": "user", "content": f"That shelf holds parcels {parcels}."}]
        return rng.random()

    return Environment([{"parcel": parcel} for parcel in range(100)], rollout)
