"""No request, however large or malformed, delays or harms the others. The tests count steps, and never time."""

import asyncio
import copy
import json
import random
import resource

import psutil
import pytest
from pydantic import ValidationError

from ramet.errors import UserError
from ramet.sample.config import EngineConfig
from ramet.sample.engine.core import Engine, default_cache_bytes
from ramet.sample.engine.scheduler import CPU_SHARE
from ramet.sample.server import chat_route, completions_route, token_routes
from ramet.web import bodies
from ramet.web.openai_format import ChatRequest
from tests import tiny

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
GENERATE = "/inference/v1/generate"
HELLO = [{"role": "user", "content": "hi"}]
SMALL = {"prompt": [7, 8], "max_tokens": 4, "ignore_eos": True}
SAMPLING = {"temperature": 1, "top_p": 0.9, "top_k": 5, "seed": 1, "n": 1, "stop": ["x"], "stop_token_ids": [3]}
LONG_TEXT = b'"' + b"a" * 5000 + b'"'
DEEP_LISTS = b"[" * 190 + b"]" * 190
FULL_CHAT = SAMPLING | {
    "model": "tiny",
    "messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}], "name": "a"}],
    "max_tokens": 1,
    "logprobs": True,
    "top_logprobs": 1,
    "tool_choice": "auto",
    "chat_template_kwargs": {"a": 1},
}
FULL_BODIES = {
    CHAT: FULL_CHAT,
    COMPLETIONS: SAMPLING | {"prompt": [[5, 6]], "max_tokens": 1, "logprobs": 1, "echo": True, "cache_salt": "a"},
    GENERATE: {"token_ids": [5, 6], "sampling_params": SAMPLING | {"max_tokens": 1, "prompt_logprobs": 0}},
    "/tokenize": {"prompt": "a", "add_special_tokens": True},
    "/collective_rpc": {"method": "reload_weights", "kwargs": {"weights_path": "no/such/folder"}},
    "/v1/load_lora_adapter": {"lora_name": "a", "lora_path": "no/such/folder"},
    "/update_weight_version": {"new_version": "1"},
}


@pytest.fixture
def server(local_server):
    return local_server


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 128, "max_tokens": 2000, "ignore_eos": True}),
        (COMPLETIONS, {"prompt": [[n] * 2000 for n in range(64)], "max_tokens": 0, "echo": True, "logprobs": 0}),
        (CHAT, {"messages": HELLO, "n": 128, "ignore_eos": True, "stream": True}),
        (GENERATE, {"token_ids": [5] * 1500, "sampling_params": {"n": 128, "ignore_eos": True}}),
    ],
    ids=["256 choices", "prompts to score", "a stream", "a long prompt"],
)
async def test_a_small_request_overtakes_a_large_one_in_small_steps(server, path, body):
    large = asyncio.create_task(server.post(path, json=body))
    await server.wait_for_steps(3)
    answer = await server.post(COMPLETIONS, json=SMALL)
    assert answer.json()["usage"]["completion_tokens"] == 4 and not large.done()
    assert max(server.steps) <= CPU_SHARE.max_tokens
    assert sum(tokens <= 2 + CPU_SHARE.min_tokens for tokens in server.steps[3:]) >= 4
    large.cancel()
    await server.wait_until_idle()
    assert server.engine.scheduler.cache.available == server.engine.scheduler.cache.capacity


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS, GENERATE])
async def test_only_requests_with_the_same_cache_salt_share_the_cache(server, path):
    for salt in ("a", "a", "b"):
        body = FULL_BODIES[path] | {"cache_salt": salt, "echo": False}
        if path == GENERATE:
            body["sampling_params"] = {"max_tokens": 1}
        (await server.post(path, json=body)).raise_for_status()
    first, same_salt, other_salt = server.steps
    assert first == other_salt > same_salt == 1


async def test_a_runs_request_is_not_cut_into_shares(server):
    await server.post(GENERATE, json={"token_ids": [5] * 1000, "sampling_params": {"max_tokens": 1}, "bulk": True})
    assert server.steps == [1000]


async def test_prompts_scored_in_chunks_have_the_hf_models_probabilities(server, model_folder):
    rng = random.Random(0)
    prompts = [[rng.randrange(tiny.VOCABULARY) for _ in range(length)] for length in (300, 1, 2, 150)]
    prompts.append(prompts[0][:200])  # The cache has these tokens, but not their logits.
    body = {"prompt": prompts, "n": 2, "max_tokens": 0, "echo": True, "logprobs": 0}
    choices = (await server.post(COMPLETIONS, json=body)).json()["choices"]
    hf_model = tiny.hf_model(model_folder)
    for index, choice in enumerate(choices):
        expected = tiny.hf_logprobs(hf_model, prompts[index // 2]).tolist()
        assert choice["logprobs"]["token_logprobs"][1:] == pytest.approx(expected, abs=1e-4)
        assert {len(column) for column in choice["logprobs"].values()} == {len(prompts[index // 2])}
    assert len(choices) == 10 and sum(server.steps) == sum(len(prompt) - 1 for prompt in prompts)


async def test_every_choice_is_sampled_as_it_would_be_in_one_batch(server):
    body = {"token_ids": [5, 6], "sampling_params": {"n": 80, "max_tokens": 3, "seed": 1}}
    shared = await server.post(GENERATE, json=body)
    at_once = await server.post(GENERATE, json=body | {"bulk": True})
    assert shared.json()["choices"] == at_once.json()["choices"]


async def test_a_long_answer_lets_others_run_while_it_is_encoded(monkeypatch):
    monkeypatch.setattr(bodies, "SLICE_SECONDS", -1)
    order = []

    def entries():
        for number in range(100):
            order.append(number)
            yield {"text": "\u2028" * 200, "number": number}

    asyncio.get_running_loop().call_soon(order.append, "another request")
    response = await bodies.json_response({"choices": [{"content": entries(), "empty": iter([])}], "ids": [1]})
    (choice,) = json.loads(b"".join([chunk async for chunk in response.body_iterator]))["choices"]
    assert choice == {"content": [{"text": "\u2028" * 200, "number": n} for n in range(100)], "empty": []}
    assert order.index("another request") <= 1


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (COMPLETIONS, {"prompt": [1, 2, *[0.5] * 500_000]}, "prompt.2: Input should be a valid integer."),
        (COMPLETIONS, {"prompt": [[1], [1, "a"]]}, "prompt.1.1: Input should be a valid integer."),
        (COMPLETIONS, {"prompt": ["a", 1]}, "prompt.1: Input should be a valid string."),
        (COMPLETIONS, {"prompt": [[]] * 200_000}, "more than 125,000 lists, objects and keys"),
        (COMPLETIONS, b'{"prompt": [' + b"0," * 2_000_000, "more than 1,500,000 values"),
        (COMPLETIONS, {"prompt": ["a", "b"], "n": 128, "max_tokens": 2000, "logprobs": 20}, "could hold 10,752,000"),
        (CHAT, {"messages": HELLO * 20_001}, "at most 20000 items"),
        (CHAT, {"messages": [{"role": "assistant", "content": "a" * 4_000_000}]}, "the prompt has far more"),
        ("/tokenize", {"prompt": "a" * 4_000_000}, "the prompt has far more"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_body_is_refused_by_its_first_fault_before_any_step(server, path, body, message):
    answer = await server.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert answer.status_code == 400 and message in answer.json()["error"]["message"]
    assert not server.steps


async def test_a_body_without_a_length_is_read_only_up_to_the_limit(server):
    sent = []

    async def endless():
        while True:
            sent.append(1)
            yield b" " * 2**20

    assert (await server.post(CHAT, content=endless())).status_code == 413
    assert len(sent) == 17


async def test_sampling_masks_past_what_the_server_holds_end_their_request_alone(server, monkeypatch):
    monkeypatch.setattr(token_routes, "MAX_MASK_IDS", 1000)
    body = {"token_ids": [5], "sampling_params": {"top_k": 100, "max_tokens": 2000, "ignore_eos": True}}
    answer = await server.post(GENERATE, json=body)
    assert answer.status_code == 400 and "return_sampling_mask" in answer.json()["error"]["message"]
    assert (await server.post(COMPLETIONS, json=SMALL)).is_success and len(server.steps) < 50


def test_the_default_cache_fits_under_a_limit_on_address_space(monkeypatch):
    assert default_cache_bytes(tiny.CPU) == 2**30
    limit = psutil.Process().memory_info().vms + 2**29
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (limit, limit))
    assert default_cache_bytes(tiny.CPU) == pytest.approx(2**28, rel=0.1)


def test_a_cache_larger_than_memory_is_refused_before_the_first_request(model_folder, monkeypatch):
    model = tiny.ramet_model(model_folder)
    bytes_per_token = 2 * 2 * (8 + 8) * 4  # Layers, key heads, the widths of a key and a value, and fp32.
    monkeypatch.setattr("ramet.sample.engine.core.total_host_memory", lambda: 1000 * bytes_per_token)
    Engine(model, EngineConfig(kv_cache_tokens=1000), 64, str)
    with pytest.raises(UserError, match=r"inference.kv_cache_tokens \(1,001\) needs"):
        Engine(model, EngineConfig(kv_cache_tokens=1001), 64, str)


def variants(value, replacement):
    """Yield the value with each of its parts replaced in turn."""
    yield replacement
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            for part in variants(value[key], replacement):
                changed = copy.copy(value)
                changed[key] = part
                yield changed


@pytest.mark.parametrize(
    "bad",
    [b"9" * 400, b"1e999", b"1e-320", b"NaN", b'"\\ud800"', b'"\xff"', b'"\\u0000"', LONG_TEXT, DEEP_LISTS],
    ids=lambda value: str(value[:8]),
)
async def test_no_value_in_any_field_fails_the_server_or_makes_a_long_message(server, bad):
    for path, body in FULL_BODIES.items():
        for variant in variants(body, "HERE"):
            answer = await server.post(path, content=json.dumps(variant).encode().replace(b'"HERE"', bad))
            assert answer.is_success or (answer.is_client_error and len(answer.text) < 1200), (variant, answer.text)


@pytest.mark.parametrize(
    "schema", [ChatRequest, chat_route.ChatBody, completions_route.CompletionsBody, token_routes.GenerateBody]
)
def test_every_list_of_a_request_stops_at_its_first_bad_item(schema):
    def lists(node):
        if isinstance(node, dict) and node.get("type") == "list":
            yield node
        if isinstance(node, dict | list | tuple):
            for child in node.values() if isinstance(node, dict) else node:
                yield from lists(child)

    found = list(lists(schema.__pydantic_core_schema__))
    assert found and all(node.get("fail_fast") for node in found)
    with pytest.raises(ValidationError) as refusal:
        schema.model_validate_json(json.dumps(dict.fromkeys(schema.model_fields, [[[None] * 30] * 30] * 30)))
    assert refusal.value.error_count() <= len(schema.model_fields)


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 1000])
def test_what_is_inside_a_string_does_not_count_towards_the_limits(monkeypatch, chunk_size):
    text = json.dumps({"a": ['\\",[{:', "\\\\", '","', "\\"], "b,": {}}).encode()
    for values, structures, within in [(4, 5, True), (3, 5, False), (4, 4, False)]:
        monkeypatch.setattr(bodies, "MAX_VALUES", values)
        monkeypatch.setattr(bodies, "MAX_STRUCTURES", structures)
        counter = bodies.JsonCounter()
        for start in range(0, len(text), chunk_size):
            counter.add(text[start : start + chunk_size])
        assert (counter.excess is None) == within
