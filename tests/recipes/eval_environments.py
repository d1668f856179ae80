"""Environments whose reward is the number that the model says."""

from pathlib import Path

from ramet import Environment


async def rollout(task, policy):
    reply = await policy.chat([{"role": "user", "content": task["prompt"], "name": policy.episode_id}])
    return float(reply.text)


async def count_siblings(task, episodes):
    return [len(episodes)] * len(episodes)


def said(path, iterator=False, grouped=False):
    tasks = [{"prompt": line} for line in Path(path).read_text().splitlines()]
    return Environment((lambda: iter(tasks)) if iterator else tasks, rollout, count_siblings if grouped else None)


def judged():
    async def ask_the_judge(task, policy):
        return await rollout(task, policy.seat("judge", model="judge"))

    return Environment([{"prompt": "0.25"}], ask_the_judge)
