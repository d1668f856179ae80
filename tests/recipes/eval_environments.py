"""Environments for the tests of `ramet eval`, whose reward is the number that the model replies with."""

from pathlib import Path

from ramet import Environment


async def rollout(task, policy):
    """Ask until the model replies with anything but "wait". The message's name tells the server which episode asks."""
    while True:
        reply = await policy.chat([{"role": "user", "content": task["prompt"], "name": policy.episode_id}])
        if reply.text != "wait":
            return float(reply.text)


async def count_siblings(task, episodes):
    return [len(episodes)] * len(episodes)


def said(path, iterator=False, grouped=False):
    """Return an environment with a task for each line of a file."""
    tasks = [{"prompt": line} for line in Path(path).read_text().splitlines()]
    return Environment((lambda: iter(tasks)) if iterator else tasks, rollout, count_siblings if grouped else None)


def judged():
    """Return an environment whose only call goes to the frozen model "judge"."""

    async def ask_the_judge(task, policy):
        return await rollout(task, policy.seat("judge", model="judge"))

    return Environment([{"prompt": "0.25"}], ask_the_judge)
