"""In each group of four of this environment, one episode raises KeyError, two ValueError, and one works."""

from ramet import Environment


async def rollout(task, policy):
    await policy.chat([{"role": "user", "content": task["question"]}], max_completion_tokens=2)
    sibling = int(policy.episode_id.rpartition("-")[2]) % 4
    if sibling == 0:
        raise KeyError("rare")
    return 1.0 if sibling == 3 else int(f"reply of {policy.episode_id}")


env = Environment([{"question": f"question {number}"} for number in range(100)], rollout)
