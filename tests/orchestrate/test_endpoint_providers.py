"""What is sent to an endpoint, against stand-ins that are as particular as real providers."""

import asyncio
import json
from contextlib import aclosing, asynccontextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import aiohttp
import pytest

import ramet
from ramet.config.loader import load_arguments, load_dict
from ramet.config.schemas import EvalConfig, RLConfig
from ramet.errors import UserError
from ramet.orchestrate.endpoint_client import EndpointChatClient, RequestRefused
from ramet.web.config import EndpointConfig
from tests.orchestrate.mock_endpoint import completion, http, mock_endpoint
from tests.orchestrate.test_endpoint_client import KEY, MESSAGES, ask, connect, say
from tests.runs import lines, rl_config, source

NOWHERE = "http://127.0.0.1:1/v1"
FORMAT_1_EVAL = Path(__file__).parents[1] / "fixtures/format-1/runs/eval/config.json"


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)


def refusal(message, status=400):
    return http(status, {"error": {"message": message}})


def fields_of(request):
    return {key: value for key, value in request.items() if key not in ("path", "authorization", "model", "messages")}


async def test_only_the_fields_that_are_set_are_sent():
    extra = {"min_p": 0.1, "chat_template_kwargs": {"a": 1, "b": 1}}
    with mock_endpoint(lambda _: completion("")) as server:
        await ask(server)
        await ask(server, temperature=1, send_seed=True, reasoning_effort="low", extra_body=extra)
        await ask(server, extra_body=extra, reasoning_effort="low", template_args={"b": 2, "reasoning_effort": "high"})
    assert list(map(fields_of, server.requests)) == [
        {},
        {"temperature": 1, "seed": 5, "reasoning_effort": "low"} | extra,
        {"min_p": 0.1, "reasoning_effort": "high", "chat_template_kwargs": {"a": 1, "b": 2}},
    ]


def ignores_the_new_name(body):
    if body.get("max_tokens", 0) > 8192:
        return refusal("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]")
    return completion("x" * body.get("max_tokens", 100))


def refuses_the_old_name(body):
    if "max_tokens" in body:
        return refusal("Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead.")
    return completion("x" * body.get("max_completion_tokens", 100))


def refuses_the_new_name(body):
    if "max_completion_tokens" in body:
        return http(422, {"detail": [{"type": "extra_forbidden", "loc": ["body", "max_completion_tokens"]}]})
    return completion("x" * body.get("max_tokens", 100))


def asks_for_the_old_name(body):
    if "max_completion_tokens" in body:
        return refusal("Unknown field max_completion_tokens. Use max_tokens.")
    return completion("x" * body.get("max_tokens", 100))


@pytest.mark.parametrize(
    "provider", [ignores_the_new_name, refuses_the_old_name, refuses_the_new_name, asks_for_the_old_name]
)
async def test_the_cap_holds_under_whichever_name_the_provider_takes(provider):
    with mock_endpoint(provider) as server:
        async with connect(server, max_retries=0) as client:
            turns = await asyncio.gather(*(say(client, max_completion_tokens=3) for _ in range(4)))
            server.requests.clear()
            turns.append(await say(client, max_completion_tokens=3))
    assert [turn.reply.text for turn in turns] == ["xxx"] * 5
    assert len(server.requests) == 1, "the name has been learnt"


async def test_a_cap_that_is_too_large_is_not_dropped():
    with mock_endpoint(ignores_the_new_name) as server, pytest.raises(RequestRefused, match="valid range"):
        await ask(server, max_completion_tokens=10_000)


@pytest.mark.parametrize(
    ("given", "taken", "requests"),
    [
        ("reasoning_content", ["reasoning_content"], 3),
        ("reasoning", ["reasoning"], 3),
        ("reasoning_content", ["reasoning"], 4),
        ("reasoning", [], 5),
    ],
)
async def test_reasoning_goes_back_under_a_name_that_the_provider_takes(given, taken, requests):
    def provider(body):
        for message in body["messages"]:
            for name in message.keys() - {"role", "content", *taken}:
                return refusal(f"property '{name}' is unsupported")
        return completion("4", **{given: "hm"})

    with mock_endpoint(provider) as server:
        async with connect(server, max_retries=0) as client:
            history = [*MESSAGES, (await say(client)).reply.message, *MESSAGES]
            await say(client, messages=history)
            await say(client, messages=history)
    assert server.requests[-1]["messages"][1] == {"role": "assistant", "content": "4"} | dict.fromkeys(taken, "hm")
    assert len(server.requests) == requests


@pytest.mark.parametrize(
    ("base_url", "named", "sent"),
    [
        ("https://api.openai.com/v1", None, True),
        ("https://eu.api.openai.com/v1", None, True),
        ("http://api.openai.com/v1", None, False),
        ("https://api.openai.com.example.test/v1", None, False),
        ("https://example.test/api.openai.com/v1", None, False),
        ("https://example.test/v1", "OPENAI_API_KEY", True),
    ],
)
async def test_openais_key_goes_only_to_openai_unless_it_is_named(base_url, named, sent, monkeypatch):
    seen = []

    @asynccontextmanager
    async def unauthorized(session, method, url, headers, **options):
        seen.append(headers.get("Authorization"))
        yield SimpleNamespace(status=401, headers={}, charset=None, read=AsyncMock(return_value=b""))

    # The request is answered here, so no connection is opened.
    monkeypatch.setattr(aiohttp.ClientSession, "_request", Mock(side_effect=AssertionError("A request was sent.")))
    monkeypatch.setattr(aiohttp.ClientSession, "request", unauthorized)
    async with aclosing(EndpointChatClient("m", EndpointConfig(base_url=base_url, api_key_var=named))) as client:
        with pytest.raises(RequestRefused, match="from the variable OPENAI_API_KEY" if sent else "set api_key_var"):
            await say(client)
    assert seen == [f"Bearer {KEY}" if sent else None]


async def test_no_key_follows_a_redirect_or_goes_to_a_proxy_for_this_machine(monkeypatch):
    with mock_endpoint(lambda _: completion("")) as other:
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", other.url.removesuffix("/v1"))
        redirect = http(307, "", f"Location: {other.url}/chat/completions\r\n")
        with mock_endpoint(lambda _: redirect) as server, pytest.raises(RequestRefused, match="redirects to"):
            await ask(server, {"api_key_var": "OPENAI_API_KEY"})
    assert not other.requests


def test_an_eval_sends_its_name_fields_and_headers_as_typed_and_so_does_its_stored_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TEAM_KEY", "made-up-secret")
    (tmp_path / "tuned/model").mkdir(parents=True)
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Who are you?", "answer": "tuned/model"}\n')
    with mock_endpoint(lambda body: completion(body["model"])) as server:
        config = {
            "model": {"name": "tuned/model"},
            "client": {
                "base_url": server.url,
                "headers": {"X-Title": "t"},
                "headers_from_env": {"api-key": "TEAM_KEY"},
            },
            "sampling": {"top_p": 1, "reasoning_effort": "none", "extra_body": {"thinking": {"type": "disabled"}}},
            "source": [{"name": "x", "env": {"id": "dataset", "args": {"name": "rows.jsonl"}, "workers": 0}}],
        }
        run = ramet.run("eval", config)
        ramet.run("eval", json.loads((run / "config.json").read_text()) | {"run": {"name": "again"}})
    assert [episode["reward"] for episode in lines(run, "episodes")] == [1]
    expected = {"top_p": 1, "reasoning_effort": "none", "thinking": {"type": "disabled"}}
    assert list(map(fields_of, server.requests)) == [expected] * 2
    assert (server.headers["X-Title"], server.headers["api-key"]) == ("t", "made-up-secret")
    assert not any(b"made-up-secret" in file.read_bytes() for file in run.rglob("*") if file.is_file())


def test_the_name_of_a_judge_or_a_teacher_is_a_path_only_without_a_base_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "big").mkdir()
    models = {"remote": {"name": "big", "base_url": NOWHERE}, "local": {"name": "big"}}
    given = rl_config("big", tmp_path, [source("letters") | {"algo": {"teacher": {"name": "big"}}}], models=models)
    given["orchestrator"]["train"]["algo"] = {"type": "opd", "teacher": {"name": "other", "base_url": NOWHERE}}
    config = load_dict(RLConfig, given)
    assert [model.name for model in config.models.values()] == ["big", str(tmp_path / "big")]
    assert list(config.orchestrator.teachers) == ["big"]


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"sampling": {"extra_body": {"min_p": 0.1}}}, "has min_p, which only a model at a base_url"),
        ({"models": {"j": {"name": "j", "sampling": {"extra_body": {"min_p": 0.1}}}}}, "of the model j has min_p"),
        ({"client": {"base_url": NOWHERE}, "renderer": {"enable_thinking": False}}, "extra_body.chat_template_kwargs"),
        ({"client": {"headers": {"X-Title": "t"}}}, "Set base_url"),
        ({"client": {"base_url": NOWHERE, "headers": {"X-Api-Key": KEY}}}, "set headers_from_env"),
        ({"client": {"base_url": NOWHERE, "headers": {"X-Title": "a\nb"}}}, "printable ASCII"),
        ({"sampling": {"extra_body": {"stream": True}}}, "cannot hold stream"),
        ({"sampling": {"max_completion_tokens": 4, "extra_body": {"max_tokens": 5}}}, "Give one of them"),
    ],
)
def test_a_setting_that_would_be_ignored_or_stored_unsafely_is_refused(more, message):
    with pytest.raises(UserError, match=message) as failure:
        load_dict(EvalConfig, {"model": {"name": "m"}, "source": [source("letters")]} | more)
    assert KEY not in str(failure.value)


def test_training_takes_template_arguments_only_from_the_renderer(tmp_path):
    config = rl_config("m", tmp_path)
    config["orchestrator"]["train"]["sampling"]["reasoning_effort"] = "low"
    with pytest.raises(UserError, match=r"set renderer\.reasoning_effort"):
        load_dict(RLConfig, config)


def test_the_key_that_format_1_stored_by_default_is_not_taken_for_a_named_one():
    old = ["@", str(FORMAT_1_EVAL), "--client.base_url", NOWHERE]
    assert load_arguments(EvalConfig, old).client.credentials().key == ""
    named = load_arguments(EvalConfig, [*old, "--client.api_key_var", "OPENAI_API_KEY"])
    assert load_dict(EvalConfig, named.stored()).client.credentials().key == KEY


def test_a_format_1_eval_of_an_endpoint_goes_on_without_the_renderer_that_it_ignored():
    stored = json.loads(FORMAT_1_EVAL.read_text())
    stored["client"]["base_url"] = NOWHERE
    stored["renderer"]["args"] = {"enable_thinking": False}
    assert not load_dict(EvalConfig, stored).renderer.args
