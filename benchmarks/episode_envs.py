"""The environments of episodes.py and agent_step.py."""

import random

from ramet import Environment

SYSTEM = (
    "You are an agent in a warehouse. At each turn, say in one sentence which shelf you inspect next and why. "
    "You will be told what the shelf holds. Keep track of what you have seen, do not inspect a shelf twice, "
    "and say where the missing parcel is as soon as you know."
)


def single_turn():
    async def rollout(task, policy):
        await policy.chat([{"role": "user", "content": f"What is {task['number']} times seven?"}])
        return random.Random(policy.seed).random()

    return Environment(lambda: ({"number": number} for number in range(10**9)), rollout)


def four_turns():
    async def rollout(task, policy):
        chance = random.Random(policy.seed)
        messages = [
            {"role": "system", "content": SYSTEM},
            {"role": "user", "content": f"Find parcel {task['parcel']}."},
        ]
        for _ in range(4):
            reply = await policy.chat(messages)
            parcels = ", ".join(str(chance.randrange(100)) for _ in range(3))
            messages += [reply.message, {"role": "user", "content": f"That shelf holds parcels {parcels}."}]
        return chance.random()

    return Environment([{"parcel": parcel} for parcel in range(100)], rollout)
