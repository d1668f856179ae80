"""The gateway, the OpenAI-compatible endpoint of episodes, tested with the real `openai` client."""

import asyncio
import json
import logging
import signal
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import httpx
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from ramet import Policy, Reply, RunError, UserError
from ramet.env import gateway_server
from ramet.env.gateway import Gateway
from ramet.env.jobs import Attempt, PromptTooLong, RolloutJob
from ramet.rollouts import ChatCall

HELLO = [{"role": "user", "content": "Hello?"}]
ASK = {"model": "any", "messages": HELLO}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
CALLS = [{"id": f"c{n}", "type": "function", "function": {"name": "add", "arguments": f'{{"a": {n}}}'}} for n in (1, 2)]


def reply(text="Hi ☃", finish_reason="stop", token_ids=(7, 8), **fields):
    message = {"role": "assistant", "content": text} | fields
    return Reply(text, message, finish_reason, [1, 2, 3], list(token_ids), [-1 / token for token in token_ids])


class Scripted:
    """A model that records its calls, and answers each with `outcome`, or raises it."""

    def __init__(self, outcome=None):
        self.outcome = outcome or reply()
        self.calls = []

    async def __call__(self, chat):
        self.calls.append(chat)
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome


class Stuck:
    """A model that never answers."""

    def __init__(self):
        self.called = asyncio.Event()
        self.cancelled = asyncio.Event()

    async def __call__(self, chat):
        self.called.set()
        try:
            await asyncio.Future()
        finally:
            self.cancelled.set()


@pytest.fixture
async def gateway():
    gateway = Gateway()
    yield gateway
    await gateway.aclose()


def client_of(policy, kind=openai.AsyncOpenAI):
    return kind(base_url=policy.base_url, api_key=policy.api_key, max_retries=0, timeout=60)


@asynccontextmanager
async def episode(gateway, answer):
    """Yield an OpenAI client for a new episode. It also carries the episode's `policy` and `attempt`."""
    attempt = Attempt(answer)
    with gateway.register(attempt) as secret:
        policy = Policy(RolloutJob({}, "episode", 0, gateway.base_url, secret), attempt.chat)
        async with client_of(policy) as client:
            client.policy = policy
            client.attempt = attempt
            yield client


async def test_a_request_becomes_the_call_that_policy_chat_would_make(gateway):
    history = [
        {"role": "developer", "content": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}]},
        {"role": "assistant", "content": None, "refusal": None, "tool_calls": [CALLS[0] | {"index": 0}]},
        {"role": "tool", "tool_call_id": "c1", "content": "1"},
    ]
    model = Scripted()
    async with episode(gateway, model) as client:
        options = {"tools": TOOLS, "stop": "END", "max_tokens": 5, "temperature": 0, "logprobs": True}
        raw = await client.chat.completions.with_raw_response.create(model="any", messages=history, **options)
    plain = [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": CALLS[:1]},
        history[2],
    ]
    assert model.calls == [ChatCall(plain, TOOLS, 5, ("END",), True, "policy", None, {}, {"temperature": 0})]
    answer = ChatCompletion.model_validate_json(raw.text)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason, answer.model) == ("Hi ☃", "stop", "any")
    assert [(e.token, e.logprob) for e in choice.logprobs.content] == [("token_id:7", -1 / 7), ("token_id:8", -1 / 8)]
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens, answer.usage.total_tokens) == (3, 2, 5)


@pytest.mark.parametrize(
    ("outcome", "finish_reason"),
    [
        (reply(), "stop"),
        (reply("", tool_calls=CALLS, reasoning_content="Add."), "tool_calls"),
        (reply(finish_reason="length"), "length"),
        (reply(finish_reason="context"), "length"),
    ],
)
async def test_a_stream_adds_up_to_the_whole_reply(gateway, outcome, finish_reason):
    from openai.lib.streaming.chat import ChatCompletionStreamState

    def gist(choice):
        calls = [(call.id, call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        return choice.index, choice.finish_reason, choice.message.content, choice.message.model_extra, calls

    ask = ASK | {"tools": TOOLS, "n": 2, "logprobs": True}
    state = ChatCompletionStreamState()
    model = Scripted(outcome)
    async with episode(gateway, model) as client:
        whole = await client.chat.completions.create(**ask)
        stream = await client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
        async for chunk in stream:
            state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    streamed = state.current_completion_snapshot
    assert len(model.calls) == 4 and [choice.finish_reason for choice in whole.choices] == [finish_reason] * 2
    assert list(map(gist, streamed.choices)) == list(map(gist, whole.choices))
    assert streamed.usage == whole.usage and whole.usage.completion_tokens == 4
    assert streamed.choices[1].logprobs.content == whole.choices[1].logprobs.content
    assert whole.choices[0].message.to_dict().get("tool_calls") == outcome.message.get("tool_calls")


async def test_a_client_can_ask_for_one_call_or_none(gateway):
    model = Scripted(reply("raw", tool_calls=CALLS))
    async with episode(gateway, model) as client:
        one = await client.chat.completions.create(**ASK, tools=TOOLS, parallel_tool_calls=False)
        none = await client.chat.completions.create(**ASK, tools=TOOLS, tool_choice="none")
    assert [call.id for call in one.choices[0].message.tool_calls] == ["c1"]
    assert none.choices[0].message.to_dict() == {"role": "assistant", "content": "raw"} and not model.calls[1].tools


async def test_calls_run_side_by_side_from_either_client(gateway):
    everyone = asyncio.Barrier(9)

    async def echo(chat):
        await everyone.wait()
        return reply(chat.messages[0]["content"])

    def ask(client, text):
        return client.chat.completions.create(model="any", messages=[{"role": "user", "content": text}])

    async with episode(gateway, echo) as client:
        with client_of(client.policy, openai.OpenAI) as blocking:
            answers = await asyncio.gather(*(ask(client, n) for n in "01234567"), asyncio.to_thread(ask, blocking, "8"))
    assert "".join(answer.choices[0].message.content for answer in answers) == "012345678"


async def test_a_key_works_only_for_its_own_seat_and_running_episode(gateway):
    ours = Scripted()
    async with episode(gateway, ours) as client:
        theirs = Scripted()
        async with episode(gateway, theirs) as other:
            judge = client.with_options(api_key=other.policy.seat("judge", "big").api_key)
            await judge.chat.completions.create(**ASK)
            assert [model.id async for model in judge.models.list()] == ["big"]
        assert not ours.calls and [(call.seat, call.model) for call in theirs.calls] == [("judge", "big")]
        secret, _, seat = client.policy.api_key.partition(".")
        for key in (judge.api_key, "wrong", secret, f"{secret}.x", f"{secret}.WzFd", f".{seat}"):
            with pytest.raises(openai.AuthenticationError):
                await client.with_options(api_key=key).chat.completions.create(**ASK)
            with pytest.raises(openai.AuthenticationError):
                await client.with_options(api_key=key).models.list()
        assert [model.id async for model in client.models.list()] == ["policy"] and not ours.calls


@pytest.mark.parametrize("stream", [False, True])
async def test_a_client_that_leaves_cancels_its_call(gateway, stream, caplog):
    model = Stuck()
    async with episode(gateway, model) as client:
        call = asyncio.create_task(client.chat.completions.create(**ASK, stream=stream))
        await model.called.wait()
        call.cancel()
        await asyncio.wait_for(model.cancelled.wait(), 60)
        await client.models.list()
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


async def test_the_end_of_an_episode_ends_its_open_calls(gateway):
    model = Stuck()
    async with episode(gateway, model) as client:
        call = asyncio.create_task(client.chat.completions.create(**ASK))
        await model.called.wait()
        client.attempt.refuse_calls()
        with pytest.raises(openai.AuthenticationError, match="episode is over"):
            await call


async def test_a_call_that_fails_says_why(gateway):
    model = Scripted()
    async with episode(gateway, model) as client:
        for model.outcome, code, words in [
            (reply("", "context", ()), "context_length_exceeded", "no room"),
            (PromptTooLong("Raise seq_len."), "context_length_exceeded", "Raise seq_len"),
            (UserError("Roles must alternate."), "UserError", "Roles must alternate"),
        ]:
            with pytest.raises(openai.BadRequestError, match=words) as caught:
                await client.chat.completions.create(**ASK, stream=True, n=2)
            assert caught.value.code == code


async def test_a_large_prompt_that_does_not_fit_is_rendered_for_only_one_of_its_choices(gateway):
    model = Scripted(PromptTooLong("Raise seq_len."))
    async with episode(gateway, model) as client:
        ask = {"model": "any", "messages": [{"role": "user", "content": "a" * 100_000}], "n": 128}
        with pytest.raises(openai.BadRequestError, match="Raise seq_len"):
            await client.chat.completions.create(**ask)
        assert len(model.calls) == 1
        model.outcome = reply()
        assert len((await client.chat.completions.create(**ask)).choices) == 128


async def test_another_episode_is_answered_while_a_large_body_is_read(gateway, monkeypatch):
    reading = threading.Event()
    answered = threading.Event()
    read = gateway_server.ChatRequest.read

    def slow_read(body):
        if len(body) > 100_000:
            reading.set()
            assert answered.wait(30)
        return read(body)

    monkeypatch.setattr(gateway_server.ChatRequest, "read", slow_read)
    async with episode(gateway, Scripted()) as first, episode(gateway, Scripted()) as second:
        messages = [{"role": "user", "content": "a" * 100_000}]
        large = asyncio.create_task(first.chat.completions.create(model="any", messages=messages))
        await asyncio.to_thread(reading.wait, 30)
        await second.chat.completions.create(**ASK)
        answered.set()
        await large


async def test_a_refusal_is_counted_even_if_the_agent_swallows_it(gateway):
    async with episode(gateway, Scripted()) as client:
        with pytest.raises(openai.BadRequestError):
            await client.chat.completions.create(**ASK, n=0)
    assert [(error.kind, count) for error, count in client.attempt.caught.counts.items()] == [("refused", 1)]


async def test_bad_requests_are_refused_by_name_and_reach_no_model(gateway):
    def with_arguments(text):
        return [{"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": text}}]}]

    refused = [
        ("messages", []),
        ("messages", ["Hello?"]),
        ("messages", [{"role": "wizard", "content": "Hello?"}]),
        ("messages", [{"role": "user", "content": 3}]),
        (
            "messages",
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9/a.png"}}]}],
        ),
        ("messages", with_arguments('"\\ud800"')),
        ("messages", with_arguments("[" * 100_000)),
        ("tools", [{"name": "add"}]),
        ("n", 0),
        ("n", 10**6),
        ("stop", [""]),
        ("stop", ["a"] * 65),
        ("stop", ["a" * 257]),
        ("messages", with_arguments("[" * 500 + "]" * 500)),
        ("messages", with_arguments(json.dumps([[]] * 200_000))),
        ("max_tokens", -1),
        ("response_format", {"type": "json_object"}),
        ("tool_choice", "required"),
        ("tool_choice", {"type": "function", "function": {"name": "add"}}),
        ("logit_bias", {"7": 100}),
        ("top_logprobs", 3),
    ]
    surrogate = json.dumps({"messages": [{"role": "user", "content": "\ud800"}]})
    model = Scripted()
    async with episode(gateway, model) as client:
        for param, value in refused:
            with pytest.raises(openai.BadRequestError, match=param) as caught:
                await client.chat.completions.create(**ASK | {param: value})
            assert caught.value.param.startswith(param)
        key = {"Authorization": f"Bearer {client.api_key}"}
        async with httpx.AsyncClient(base_url=gateway.base_url, headers=key, timeout=60) as http:
            bodies = dict.fromkeys([b"", b"{", b"[]", b"\xff", b"[" * 100_000, surrogate], 400)
            for body, status in (bodies | {b" " * 50_000_000: 413}).items():
                response = await http.post("chat/completions", content=body)
                assert (response.status_code, response.json()["error"]["type"]) == (status, "invalid_request_error")
        with pytest.raises(openai.NotFoundError, match="/v1/responses is not served"):
            await client.responses.create(model="any", input="Hello?")
        assert not model.calls
        await client.chat.completions.create(**ASK, response_format={"type": "text"}, tool_choice="auto", n=None)


async def test_the_server_takes_no_signal_prints_nothing_and_frees_its_port(gateway, capfd):
    handlers = list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM)))
    async with episode(gateway, Scripted()) as client:
        await client.chat.completions.create(**ASK)
        assert list(map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))) == handlers
        await gateway.aclose()
        with pytest.raises(openai.APIConnectionError):
            await client.models.list()
    assert capfd.readouterr() == ("", "")


async def test_a_server_that_cannot_start_fails_the_run(gateway, monkeypatch):
    monkeypatch.delattr(gateway_server, "gateway_app")
    async with episode(gateway, Scripted()) as client:
        call = asyncio.ensure_future(client.models.list())
        with pytest.raises(RunError, match="ImportError"):
            await client.attempt.result
        call.cancel()


def test_a_gateway_that_nobody_calls_imports_no_server():
    program = """
import asyncio, sys
from ramet.env.jobs import Attempt
from ramet.env.gateway import Gateway

async def main():
    gateway = Gateway()
    with gateway.register(Attempt(None)):
        await asyncio.sleep(0)
    await gateway.aclose()

asyncio.run(main())
print(sorted({"fastapi", "uvicorn"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
