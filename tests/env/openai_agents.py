"""Agents that know only the `openai` client, and the environments that hand them an endpoint."""

import asyncio
import json

from openai import AsyncOpenAI, OpenAI

from ramet import Environment

NUMBERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add.", "parameters": NUMBERS}}]


async def whole(client, **request):
    choice = (await client.chat.completions.create(model="any", **request)).choices[0]
    return choice.message, choice.finish_reason


async def streamed(client, **request):
    message = {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}
    finish_reason = None
    async for chunk in await client.chat.completions.create(model="any", stream=True, **request):
        delta = chunk.choices[0].delta.to_dict()
        finish_reason = chunk.choices[0].finish_reason
        for key in message.keys() - {"role"}:
            message[key] += delta.get(key) or type(message[key])()
    return message, finish_reason


async def adder(base_url, api_key, ask, cap):
    """Run the model's tool call, get a reply that is cut short, and ask for the rest."""
    messages = [{"role": "user", "content": "What is 2 + 3?"}]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
        message, finish_reason = await ask(client, messages=messages, tools=TOOLS, temperature=0.1)
        assert finish_reason == "tool_calls"
        (call,) = dict(message)["tool_calls"]
        total = sum(json.loads(dict(dict(call)["function"])["arguments"]).values())
        messages += [message, {"role": "tool", "tool_call_id": dict(call)["id"], "content": str(total)}]

        message, finish_reason = await ask(client, messages=messages, tools=TOOLS, max_tokens=cap)
        assert finish_reason == "length"
        messages += [message, {"role": "user", "content": "Go on."}]

        message, finish_reason = await ask(client, messages=messages, tools=TOOLS)
        assert finish_reason == "stop"
        return dict(message)["content"]


def adding(stream, cap):
    async def rollout(task, policy):
        return float((await adder(policy.base_url, policy.api_key, streamed if stream else whole, cap))[-1])

    return Environment(tasks=[{}], rollout=rollout)


def chatter(base_url, api_key):
    messages = []
    with OpenAI(base_url=base_url, api_key=api_key, max_retries=0) as client:
        for question in ("Well?", "And?", "So?"):
            messages.append({"role": "user", "content": question})
            messages.append(client.chat.completions.create(model="any", messages=messages).choices[0].message)
    return "".join(message.content for message in messages[1::2])


def chatting():
    async def rollout(task, policy):
        if task["in_a_thread"]:
            text = await asyncio.to_thread(chatter, policy.base_url, policy.api_key)
        else:
            text = chatter(policy.base_url, policy.api_key)
        return sum(map(str.isalpha, text))

    return Environment(tasks=[{"in_a_thread": False}, {"in_a_thread": True}], rollout=rollout)
