"""The engine samples what the Hugging Face model would, at the probabilities that the trainer computes."""

import asyncio
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ramet.model import model_files
from ramet.model.attention import kernels
from ramet.model.device import Device
from ramet.records import TARGET, Request, Sample
from ramet.sample.engine import attention
from ramet.sample.engine.embedded import EmbeddedSampler
from ramet.train.forest import pack
from ramet.train.forward import score_forest
from tests import tiny
from tests.engines import assert_hf_logprobs, complete, engine_for, groups


def largest_ratio_error(model, requests, completions):
    samples = []
    for request, completion in zip(requests, completions, strict=True):
        targets = np.zeros(len(completion.token_ids), TARGET)
        targets["index"] = len(request.prompt_ids) + np.arange(len(targets))
        targets["temperature"] = request.temperature
        targets["logprob"] = completion.logprobs
        samples.append(Sample(np.array(request.prompt_ids + completion.token_ids), targets, completion.sampling_mask))
    with torch.no_grad():
        gaps = [score_forest(model, f).logprobs.numpy() - f.targets["logprob"] for f in pack(samples, 4096)]
    return np.abs(np.expm1(np.concatenate(gaps))).max()


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "portable"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_cached_equals_the_hf_model(tiny_folder, monkeypatch, family, fused):
    monkeypatch.setattr(kernels, "has_fused_kernel", lambda *_: fused)
    monkeypatch.setattr(attention, "MAX_TILE_QUERIES", 16)
    folder = tiny_folder(family)
    requests = groups(0.8)
    assert_hf_logprobs(tiny.hf_model(folder), requests, complete(engine_for(tiny.ramet_model(folder)), requests))


@pytest.mark.parametrize("temperature", [0.5, 1.0, 1.5])
def test_the_importance_ratio_is_one(model_folder, temperature):
    model = tiny.ramet_model(model_folder)
    requests = groups(temperature)
    assert largest_ratio_error(model, requests, complete(engine_for(model), requests)) < 1e-4


TRUNCATIONS = [{"top_k": 1}, {"top_k": 7}, {"top_k": 10**6}, {"top_p": 1e-9}, {"top_p": 0.3}, {"top_p": 0.95}]
TRUNCATIONS += [{"top_k": 20, "top_p": 0.6}, {}]


def test_top_k_and_top_p_keep_what_transformers_keeps(model_folder):
    requests = [
        replace(request, full_sampling_mask=True, **rule) for request in groups(0.7, 2, 1) for rule in TRUNCATIONS
    ]
    reference = tiny.hf_model(model_folder)
    for request, completion in zip(
        requests, complete(engine_for(tiny.ramet_model(model_folder)), requests), strict=True
    ):
        assert (completion.sampling_mask is None) == (request.top_k is None and request.top_p == 1)
        logits = reference(torch.tensor([request.prompt_ids + completion.token_ids])).logits[0, -13:-1] / 0.7
        for warper in (TopKLogitsWarper(request.top_k or tiny.VOCABULARY), TopPLogitsWarper(request.top_p)):
            logits = warper(None, logits)
        expected = logits.log_softmax(-1)[range(12), completion.token_ids]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=2e-5)
        if completion.sampling_mask is not None:
            assert [ids.tolist() for ids in completion.sampling_mask] == [
                r.isfinite().nonzero()[:, 0].tolist() for r in logits
            ]


@pytest.mark.parametrize("temperature", [0, 0.5, 1.0])
def test_the_importance_ratio_is_one_with_different_sampling_masks_on_one_node(model_folder, temperature):
    model = tiny.ramet_model(model_folder)
    requests = [replace(request, **rule) for request in groups(temperature, 2, 2) for rule in TRUNCATIONS]
    assert largest_ratio_error(model, requests, complete(engine_for(model), requests)) < 1e-4


def test_truncated_samples_follow_the_renormalised_distribution(model_folder):
    requests = [Request([5, 6], 1, 0.5, seed, top_k=5) for seed in range(2000)]
    counts = Counter(c.token_ids[0] for c in complete(engine_for(tiny.ramet_model(model_folder)), requests))
    logits, tokens = (tiny.hf_model(model_folder)(torch.tensor([[5, 6]])).logits[0, -1] / 0.5).topk(5)
    expected = dict(zip(tokens.tolist(), (2000 * logits.softmax(-1)).tolist(), strict=True))
    assert counts.keys() == expected.keys()
    assert sum((counts[token] - mean) ** 2 / mean for token, mean in expected.items()) < 18.5  # chi-square, p = 0.001


@pytest.mark.parametrize("rule", [{"top_k": 0}, {"top_p": 0}, {"top_p": 1.5}, {"top_p": float("nan")}])
def test_a_rule_that_keeps_nothing_is_refused(model_folder, rule):
    with pytest.raises(ValueError, match="top_p"):
        engine_for(tiny.ramet_model(model_folder)).add(Request([5], 1, **rule))


def test_the_importance_ratio_is_one_on_the_real_model():
    from transformers import AutoTokenizer

    folder = model_files.fetch(tiny.REAL_MODEL)
    model = tiny.ramet_model(folder)
    messages = [{"role": "user", "content": "Tell me a story."}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True)[
        "input_ids"
    ]
    requests = [Request(prompt, 12, temperature, seed) for temperature in (0.5, 1.0, 1.5) for seed in range(3)]
    requests += [Request(prompt, 12, 1.5, top_p=0.9), Request(prompt, 12, top_k=50, top_p=0.9)]
    assert largest_ratio_error(model, requests, complete(engine_for(model), requests)) < 1e-4


@pytest.mark.parametrize(("family", "keys"), [("diffllama", {}), ("llama", {"sliding_window": 3})])
def test_attending_twice_in_a_layer_or_a_stray_window_key_changes_nothing(tmp_path, family, keys):
    folder = tiny.save(tmp_path, family, **keys)
    requests = groups()
    assert_hf_logprobs(tiny.hf_model(folder), requests, complete(engine_for(tiny.ramet_model(folder)), requests))


def test_greedy_equals_generate(model_folder):
    request = groups(0.0)[0]
    expected = tiny.hf_model(model_folder).generate(
        torch.tensor([request.prompt_ids]), max_new_tokens=12, do_sample=False
    )
    assert complete(engine_for(tiny.ramet_model(model_folder)), [request])[0].token_ids == expected[0, -12:].tolist()


def test_samples_follow_the_distribution(model_folder):
    completions = complete(
        engine_for(tiny.ramet_model(model_folder)), [Request([5, 6], 1, 0.5, seed) for seed in range(5000)]
    )
    counts = Counter(completion.token_ids[0] for completion in completions)
    expected = 5000 * (tiny.hf_model(model_folder)(torch.tensor([[5, 6]])).logits[0, -1] / 0.5).softmax(-1)
    chi_square = sum((counts[token] - mean) ** 2 / mean for token, mean in enumerate(expected.tolist()))
    assert chi_square < 1.35 * tiny.VOCABULARY  # four deviations above its mean


def test_each_token_is_computed_once_within_and_across_groups(model_folder):
    engine = engine_for(tiny.ramet_model(model_folder))
    requests = groups()
    paths = [r.prompt_ids + c.token_ids for r, c in zip(requests, complete(engine, requests), strict=True)]
    assert engine.computed_tokens == len({tuple(path[:stop]) for path in paths for stop in range(1, len(path))})


def test_a_full_cache_changes_no_token_and_fails_no_request(model_folder):
    model = tiny.ramet_model(model_folder)
    requests = groups(siblings=6, max_tokens=20)
    cramped = engine_for(model, cache_tokens=50)
    completions = complete(cramped, requests)
    assert cramped.scheduler.preemptions > 0
    assert [c.token_ids for c in completions] == [complete(engine_for(model), [r])[0].token_ids for r in requests]
    assert_hf_logprobs(tiny.hf_model(model_folder), requests, completions)


def test_an_update_reaches_new_requests_and_spares_those_in_flight(model_folder):
    model = tiny.ramet_model(model_folder)
    reference = tiny.hf_model(model_folder)
    requests = groups()
    engine = engine_for(model)
    in_flight = engine.add(requests[0])
    engine.step()
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.05)
    reference.load_state_dict(model.hf_model.state_dict())
    engine.publish(1)
    completions = complete(engine, requests)
    assert_hf_logprobs(reference, requests, completions)
    assert in_flight.completion.versions == [0, 1] and completions[0].versions == [1]


def test_stop_ids_and_strings_end_a_reply(model_folder):
    engine = engine_for(tiny.ramet_model(model_folder))
    free = complete(engine, [Request([5], 40, seed=1)])[0]
    at = next(n for n in range(3, 40) if engine._decode([free.token_ids[n]]).isalpha())
    for stop in ({"stop_ids": {free.token_ids[at]}}, {"stop": (engine._decode([free.token_ids[at]]),)}):
        stopped = complete(engine, [Request([5], 40, seed=1, **stop)])[0]
        assert (stopped.token_ids, stopped.finish_reason) == (free.token_ids[: at + 1], "stop")
    assert free.finish_reason == "length"


async def test_a_cancelled_request_frees_its_cache(model_folder):
    engine = engine_for(tiny.ramet_model(model_folder))
    sampler = EmbeddedSampler(engine, device := Device())
    serving = asyncio.create_task(sampler.serve())
    await sampler.publish(0)
    abandoned = asyncio.create_task(sampler.sample(Request([5], 4000)))
    await sampler.sample(Request([6], 2))
    abandoned.cancel()
    await sampler.sample(Request([7], 2))
    assert engine.scheduler.cache.available == 4096
    serving.cancel()
    device.close()
