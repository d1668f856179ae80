"""An environment whose episodes have everything that the dashboard can show, and a scripted model for it."""

import asyncio
import json
from pathlib import Path

from ramet import Environment, Result

HOSTILE = '<img src=x onerror="window.hit=1"><script>window.hit=1</script> [red]rich[/nothing] \x1b]0;title\x07\x9b2J'
TASKS = "tools", "hostile", "seats", "image", "raise", "judge"


def answer(request):
    """Return the scripted model's reply to a request to the mock endpoint."""
    from tests.orchestrate.mock_endpoint import completion

    last = request["messages"][-1]
    if last["content"] == "tools":
        call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": json.dumps({"a": 2})}}
        return completion("", "tool_calls", tool_calls=[call], reasoning_content="I had better use the tool.")
    if last["content"] == "hostile":
        return completion(HOSTILE, reasoning_content=HOSTILE)
    return completion("Größe: the sum is five." if last["role"] == "tool" else "A plain reply.")


async def rollout(task, policy):
    messages = [{"role": "user", "content": task["id"]}]
    match task["id"]:
        case "tools":
            messages.append((await policy.chat(messages)).message)
            await policy.chat([*messages, {"role": "tool", "tool_call_id": "c1", "content": "the tool says 5"}])
            return 1.0
        case "seats":
            for content in ("the first history", "a rewritten history"):
                await policy.seat("left").chat([*messages, {"role": "user", "content": content}])
            await policy.seat("right").chat(messages)
            return {"left": 0.75, "right": 0.25}
        case "image":
            import PIL.Image

            noise = PIL.Image.effect_noise((900, 600), 60)  # too large to be stored whole
            messages[0]["content"] = [{"type": "image", "image": noise}]
    await policy.chat(messages)
    if task["id"] == "raise":
        raise KeyError(HOSTILE)
    return Result(0.0, info={HOSTILE: HOSTILE})


async def score_group(task, episodes):
    if task["id"] == "judge":
        raise ConnectionError("the judge is down")
    return [episode.result for episode in episodes]


env = Environment([{"id": name} for name in TASKS], rollout, score_group)


def gated(file):
    """Make an environment whose episodes wait, after their reply, until `file` holds a number above their task's."""

    async def rollout(task, policy):
        reply = await policy.chat([{"role": "user", "content": f"task {task['number']}"}])
        while int(Path(file).read_text() or 0) <= task["number"]:
            await asyncio.sleep(0.02)
        return reply.token_ids[0] / 300

    return Environment([{"number": number} for number in range(100)], rollout)
