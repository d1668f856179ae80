"""Calls to an OpenAI-compatible endpoint: what is sent and read, and which failures are retried."""

import asyncio
import threading
from contextlib import aclosing
from email.utils import formatdate
from types import SimpleNamespace

import pytest

from ramet.env.jobs import PromptTooLong
from ramet.errors import RunError, UserError
from ramet.orchestrate.chat_clients import CallContext
from ramet.orchestrate.config import SamplingConfig
from ramet.orchestrate.endpoint_client import ConnectionFailed, EndpointChatClient, EndpointError, RequestRefused
from ramet.records import Request
from ramet.rollouts import ChatCall
from ramet.sample.remote.teacher import RemoteTeacher
from ramet.web.config import EndpointConfig
from tests.orchestrate.mock_endpoint import FAULTS, completion, http, mock_endpoint

MESSAGES = [{"role": "user", "content": "hello"}]
KEY = "sk-made-up-for-this-test"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


@pytest.fixture
def pauses(monkeypatch):
    """Skip the waits between tries, and return a list of their lengths."""
    noted = []
    sleep = asyncio.sleep

    async def note(seconds):
        noted.extend([seconds] if seconds else [])
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", note)
    return noted


def in_turn(*answers):
    """Return a mock endpoint that gives these answers, one for each request."""
    remaining = list(answers)
    return mock_endpoint(lambda _: remaining.pop(0))


def connect(server, **config):
    return aclosing(EndpointChatClient("mock", EndpointConfig(base_url=server.url, **config)))


def say(client, first=True, tools=(), stop=(), messages=MESSAGES, template_args=None, **sampling):
    call = ChatCall(messages, list(tools), None, stop, True, "policy", None, template_args or {})
    return client.answer(call, CallContext("episode", 2**40 + 5, SamplingConfig(**sampling), [], first))


async def ask(server, config=None, **call):
    async with connect(server, **config or {}) as client:
        return await say(client, **call)


async def test_a_call_is_sent_whole_and_its_answer_is_never_trained():
    good, bad = (
        {"id": "a", "type": "function", "function": {"name": "add", "arguments": text}} for text in ('{"x": 1}', '{"x"')
    )
    tools = [{"type": "function", "function": {"name": "add"}}]
    with in_turn(completion(None, "tool_calls", tool_calls=[good, bad], reasoning="hm")) as server:
        turn = await ask(server, tools=tools, stop=("END",), temperature=0, top_k=3, max_completion_tokens=9)
    assert server.requests == [
        {"path": "/v1/chat/completions", "authorization": None, "model": "mock", "messages": MESSAGES}
        | {"temperature": 0, "top_k": 3, "max_completion_tokens": 9, "max_tokens": 9}
        | {"stop": ["END"], "tools": tools}
    ]
    assert turn.reply.message == {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [good]}
    assert len(turn.reply.tool_errors) == 1
    assert (turn.train, turn.prompt_tokens, turn.completion_tokens, turn.reply.finish_reason) == (False, 7, 3, "stop")


@pytest.mark.parametrize("fault", FAULTS)
async def test_a_fault_is_retried_with_back_off_and_then_raised_by_its_cause(fault, pauses):
    cause, response = FAULTS[fault]
    with in_turn(response, response, completion("at last", "length"), *[response] * 3) as server:
        reply = (await ask(server, {"max_retries": 2})).reply
        assert (reply.text, reply.finish_reason) == ("at last", "length")
        assert 0.25 <= pauses[0] <= 0.5 <= pauses[1] <= 1
        with pytest.raises(EndpointError) as failure:
            await ask(server, {"max_retries": 2})
    assert (failure.typename, len(server.requests)) == (cause, 6)


async def test_retry_after_is_honoured_in_seconds_and_as_a_date(pauses, monkeypatch):
    now = 1_700_000_000
    monkeypatch.setattr("ramet.web.client.time", SimpleNamespace(time=lambda: now))
    headers = "7", formatdate(now + 1000, usegmt=True), "soon"
    with in_turn(*(http(429, "", f"Retry-After: {value}\r\n") for value in headers), completion("")) as server:
        await ask(server)
    assert 7 <= pauses[0] <= 7.5 and 1000 < pauses[1] <= 1001 and pauses[2] <= 2


async def test_a_remote_teacher_waits_as_it_is_told_and_says_so(pauses, caplog):
    with in_turn(http(429, "", "Retry-After: 7\r\n"), http(503, ""), http(503, "")) as server:
        async with aclosing(RemoteTeacher("big", EndpointConfig(base_url=server.url, max_retries=2))) as teacher:
            with pytest.raises(RunError, match=r"The teacher big at .* failed: it answered .* with 503"):
                await teacher.sample(Request([1], max_tokens=1))
    assert len(server.requests) == 3 and 7 <= pauses[0] <= 7.5 and pauses[1] <= 1
    assert caplog.text.count("The teacher big") == 1


async def test_a_refusal_is_not_retried_and_does_not_repeat_the_key():
    with in_turn(http(401, {"error": f"Incorrect key {KEY}"})) as server, pytest.raises(RequestRefused) as failure:
        await ask(server, {"api_key_var": "OPENAI_API_KEY"})
    assert "Incorrect key [key]" in str(failure.value) and "OPENAI_API_KEY" in str(failure.value)
    assert len(server.requests) == 1


async def test_an_overflowing_context_ends_a_later_turn_and_refuses_a_first():
    overflow = http(400, {"error": {"message": "This model's maximum context length is 8 tokens."}})
    with in_turn(overflow, overflow, http(400, {"error": "unknown field"})) as server:
        assert (await ask(server, first=False)).reply.finish_reason == "context"
        with pytest.raises(PromptTooLong):
            await ask(server)
        with pytest.raises(RequestRefused):
            await ask(server, first=False)


async def test_the_query_of_a_base_url_follows_the_route_and_stays_out_of_messages():
    with in_turn(http(400, "no")) as server, pytest.raises(RequestRefused) as failure:
        server.url += "/?api-version=1"
        await ask(server)
    assert server.requests[0]["path"] == "/v1/chat/completions?api-version=1"
    assert "api-version" not in str(failure.value)


def test_a_base_url_with_a_malformed_port_is_refused():
    with pytest.raises(UserError, match="is not a URL"):
        EndpointChatClient("mock", EndpointConfig(base_url="http://127.0.0.1:port/v1"))


async def test_a_silent_endpoint_meets_the_deadline():
    over = threading.Event()
    with mock_endpoint(lambda _: over.wait() and "") as server, pytest.raises(ConnectionFailed, match="did not answer"):
        try:
            await ask(server, {"timeout": 0.05, "max_retries": 0})
        finally:
            over.set()


async def test_more_requests_are_in_flight_than_a_default_pool_holds():
    all_arrived = threading.Barrier(150, timeout=60)
    with mock_endpoint(lambda _: completion(str(all_arrived.wait()))) as server:
        async with connect(server, max_retries=0) as client:
            turns = await asyncio.gather(*(say(client) for _ in range(150)))
    assert sorted(int(turn.reply.text) for turn in turns) == list(range(150))


@pytest.mark.parametrize("value", [None, "two\nlines"])
def test_a_missing_or_malformed_key_is_refused_without_showing_it(value, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", value or "")
    with pytest.raises(UserError, match="key") as failure:
        EndpointChatClient("mock", EndpointConfig(base_url="http://127.0.0.1:1", api_key_var="JUDGE_KEY"))
    assert "lines" not in str(failure.value)
