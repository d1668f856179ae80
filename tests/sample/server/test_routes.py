"""`ramet serve` in its own process, called through the real openai client and compared with the Hugging Face model."""

import asyncio
import json
import shutil
from contextlib import aclosing

import httpx
import numpy as np
import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from ramet.chat.renderer import Renderer
from ramet.cli import serve
from ramet.errors import UserError
from ramet.records import Sample, targets_at
from ramet.sample.remote.teacher import RemoteTeacher
from ramet.web.config import EndpointConfig
from tests import tiny
from tests.servers import KEY, gauge, serving, until

MESSAGES = [{"role": "user", "content": "the user"}]
PROMPT = [5, 60, 7, 200, 31]
FORTY_TOKENS = {"max_tokens": 40, "extra_body": {"ignore_eos": True}}
ADMIN = ["/pause", "/resume", "/collective_rpc", "/update_weight_version", "/v1/load_lora_adapter"]


@pytest.fixture(scope="module")
def server(tiny_folder):
    with serving(tiny_folder(), "--inference.kv_cache_tokens", "4096") as client:
        yield client


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.base_url}/v1", api_key=KEY, max_retries=0) as client:
        yield client


@pytest.fixture
def name(model_folder):
    return str(model_folder)


@pytest.fixture
def restored(server, model_folder):
    yield
    reload(server, model_folder).raise_for_status()
    server.post("/resume").raise_for_status()


def reload(server, folder):
    return server.post("/collective_rpc", json={"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})


def generate(server, **params):
    body = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 8, "logprobs": 0, "ignore_eos": True} | params}
    return server.post("/inference/v1/generate", json=body).raise_for_status().json()


def assert_samples_as(server, hf_model, temperature=1.0):
    answer = generate(server, temperature=temperature, prompt_logprobs=0)
    (choice,) = answer["choices"]
    expected = tiny.hf_logprobs(hf_model, PROMPT + choice["token_ids"], temperature)[len(PROMPT) - 1 :]
    assert [entry["logprob"] for entry in choice["logprobs"]["content"]] == pytest.approx(expected.tolist(), abs=1e-4)
    scored = [
        entry[str(token)]["logprob"] for token, entry in zip(PROMPT[1:], answer["prompt_logprobs"][1:], strict=True)
    ]
    assert scored == pytest.approx(tiny.hf_logprobs(hf_model, PROMPT).tolist(), abs=1e-4)


@pytest.mark.parametrize("temperature", [0.5, 1.0])
def test_the_token_route_has_the_hf_models_probabilities(server, model_folder, temperature):
    assert_samples_as(server, tiny.hf_model(model_folder), temperature)


def test_greedy_chat_is_the_hf_models(client, model_folder, name):
    tokenizer = tiny.tokenizer()
    hf_model = tiny.hf_model(model_folder)
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    tokens = hf_model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0].tolist()
    answer = client.chat.completions.create(
        model=name, messages=MESSAGES, max_tokens=6, temperature=0, logprobs=True, top_logprobs=3
    )
    (choice,) = answer.choices
    assert choice.message.content.strip() == tokenizer.decode(tokens[len(prompt) :]).strip()
    assert (choice.finish_reason, answer.usage.prompt_tokens, answer.usage.completion_tokens) == (
        "length",
        len(prompt),
        6,
    )
    likeliest = hf_model(torch.tensor([tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).topk(3).values
    found = torch.tensor([[other.logprob for other in entry.top_logprobs] for entry in choice.logprobs.content])
    assert torch.allclose(found, likeliest, atol=1e-4)
    assert [model.id for model in client.models.list()] == [name]


@pytest.mark.parametrize("seed", range(5))
def test_a_stream_adds_up_to_the_whole_reply(client, name, seed):
    shared = {"model": name, "max_tokens": 40, "seed": seed, "n": 2, "stop": ["ab", "Q"]}
    whole = client.chat.completions.create(messages=MESSAGES, logprobs=True, **shared)
    with client.chat.completions.stream(
        messages=MESSAGES, logprobs=True, stream_options={"include_usage": True}, **shared
    ) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert whole.choices[0].message.content != whole.choices[1].message.content and streamed.usage == whole.usage
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert (ours.message.content or "", ours.finish_reason) == (theirs.message.content, theirs.finish_reason)
        assert [entry.token for entry in ours.logprobs.content] == [entry.token for entry in theirs.logprobs.content]

    texts = ["", ""]
    for chunk in client.completions.create(prompt="the", stream=True, **shared):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in client.completions.create(prompt="the", **shared).choices]


def test_an_echo_scores_the_prompt(client, model_folder, name):
    (choice,) = client.completions.create(model=name, prompt=PROMPT, max_tokens=0, echo=True, logprobs=0).choices
    expected = tiny.hf_logprobs(tiny.hf_model(model_folder), PROMPT).tolist()
    assert choice.logprobs.token_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "path", [*ADMIN, "/metrics", "/v1/models", "/v1/completions", "/weight_info", "/health/", "/x"]
)
@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer wrong"}])
def test_the_key_guards_every_route_but_health(server, path, headers):
    with httpx.Client(base_url=server.base_url, headers=headers) as stranger:
        assert {stranger.get(path).status_code, stranger.post(path, json={}).status_code} == {401}
        assert stranger.get("/health").status_code == 200


def test_it_listens_on_loopback_and_elsewhere_only_with_a_key(server, name, monkeypatch):
    assert server.base_url.host == "127.0.0.1"
    monkeypatch.delenv("RAMET_API_KEY", raising=False)
    with pytest.raises(UserError, match="could use the model"):
        serve.main(["--model.name", name, "--server.host", "0.0.0.0"])
    with pytest.raises(UserError, match="Address already in use"):
        serve.main(["--model.name", name, "--server.port", str(server.base_url.port)])


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/chat/completions", b"{", 400),
        ("/v1/chat/completions", b"[" * 100_000, 400),
        ("/v1/chat/completions", b"\xff\xfe", 400),
        ("/v1/chat/completions", b" " * (2**24 + 1), 413),
        ("/v1/chat/completions", {"messages": []}, 400),
        ("/v1/chat/completions", {"messages": [{"role": "user"}], "temperature": -1}, 400),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "x" * 1_000_000}]}, 400),
        ("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": 512}, 400),
        ("/v1/chat/completions", {"messages": MESSAGES, "frequency_penalty": 1}, 400),
        ("/v1/chat/completions", {"messages": MESSAGES, "model": "another"}, 404),
        ("/v1/completions", {"prompt": ""}, 400),
        ("/v1/completions", {"prompt": []}, 400),
        ("/v1/completions", {"prompt": ["a"] * 1000}, 400),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("/inference/v1/generate", {"token_ids": [tiny.VOCABULARY]}, 400),
        ("/inference/v1/generate", {"token_ids": [-1]}, 400),
        ("/inference/v1/generate", {"token_ids": [1] * 512}, 400),
        ("/inference/v1/generate", {"token_ids": [1], "sampling_params": {"top_p": 0}}, 400),
        ("/collective_rpc", {"method": "__init__", "kwargs": {}}, 400),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": "no/such/folder"}}, 400),
        ("/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "no/such/folder"}, 400),
        ("/update_weight_version", {"new_version": "x"}, 400),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_gets_a_4xx_and_harms_nobody(server, path, body, status):
    answer = server.post(path, content=body if isinstance(body, bytes) else json.dumps(body))
    assert answer.status_code == status and answer.json()["error"]["message"]
    assert generate(server)["choices"][0]["finish_reason"] == "length"


async def test_more_clients_than_the_cache_holds_are_all_answered(server, name):
    async with openai.AsyncOpenAI(base_url=f"{server.base_url}/v1", api_key=KEY, max_retries=0) as client:
        # The pause makes all the requests reach the engine together.
        server.post("/pause")
        try:
            requests = [client.completions.create(model=name, prompt=[n] * 40, **FORTY_TOKENS) for n in range(100)]
            answers = asyncio.gather(*requests)
            await asyncio.to_thread(until, lambda: gauge(server, "vllm:num_requests_waiting") == 100)
        finally:
            server.post("/resume")
        assert {answer.usage.completion_tokens for answer in await answers} == {40}
    assert gauge(server, "vllm:num_preemptions_total") > 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.surplus": torch.ones(1)}, "has the tensor model.surplus"),
        ({"model.norm.weight": None}, "such as model.norm.weight"),
        ({"model.norm.weight": torch.ones(3)}, "model.norm.weight has the shape [3]"),
    ],
)
def test_an_update_that_does_not_fit_is_named_and_changes_nothing(server, model_folder, tmp_path, change, message):
    file = tiny.save(tmp_path, seed=1) / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in (load_file(file) | change).items() if tensor is not None}, file)
    answer = reload(server, tmp_path)
    assert answer.status_code == 400 and message in answer.json()["error"]["message"]
    assert_samples_as(server, tiny.hf_model(model_folder))


def test_a_hundred_of_pefts_adapters_leave_the_base_as_it_was(server, model_folder, tmp_path, restored):
    before = generate(server, seed=0)["choices"][0]["logprobs"]
    for number in range(100):
        if number % 50 == 0:
            lora = LoraConfig(
                r=2 + number, lora_alpha=5, target_modules=["q_proj", "down_proj"], init_lora_weights=False
            )
            adapted = get_peft_model(tiny.hf_model(model_folder), lora)
            shutil.rmtree(tmp_path)
            adapted.save_pretrained(tmp_path)
        server.post("/v1/load_lora_adapter", json={"lora_name": "mine", "lora_path": str(tmp_path)}).raise_for_status()
        if number % 25 == 0:
            assert_samples_as(server, adapted)
    server.post("/v1/unload_lora_adapter", json={"lora_name": "mine"}).raise_for_status()
    assert generate(server, seed=0)["choices"][0]["logprobs"] == before


async def test_a_teacher_scores_a_sample_that_fills_its_context(server, name, model_folder, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", KEY)
    config = EndpointConfig(base_url=str(server.base_url), api_key_var="TEACHER_KEY", max_retries=0)
    tokens = np.random.default_rng(0).integers(2, tiny.VOCABULARY, 512)
    sampled = gauge(server, "vllm:generation_tokens_total")
    async with aclosing(RemoteTeacher(name, config)) as teacher:
        assert await teacher.shares_vocabulary(Renderer(tiny.tokenizer())) and teacher.seq_len == len(tokens)
        (scores,) = await teacher.score([Sample(tokens, targets_at(np.arange(1, 512), temperature=1))])
    # A teacher asks in bulk, so its prompt is scored in one pass, and not by further sequences in the engine.
    assert gauge(server, "vllm:generation_tokens_total") == sampled + 1
    assert scores.tolist() == pytest.approx(tiny.hf_logprobs(tiny.hf_model(model_folder), tokens).tolist(), abs=2e-5)
