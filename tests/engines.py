"""Helpers that run the engine on a tiny model, and compare it with the Hugging Face model."""

import pytest

from ramet.records import Request
from ramet.sample.config import EngineConfig
from ramet.sample.engine.core import Engine
from tests import tiny


def engine_for(model, cache_tokens=4096):
    engine = Engine(model, EngineConfig(kv_cache_tokens=cache_tokens), 64, tiny.tokenizer().decode)
    engine.publish(0)
    return engine


def complete(engine, requests):
    """Run the requests to their end, and return their completions."""
    sequences = [engine.add(request) for request in requests]
    while engine.busy:
        engine.step()
    return [seq.completion for seq in sequences]


def groups(temperature=1.0, count=3, siblings=4, max_tokens=12):
    """Return the requests of `count` groups. Siblings have the same prompt, and all prompts have a common prefix."""
    return [
        Request([*range(10, 30), *[40 + group] * (3 + group)], max_tokens, temperature, seed=100 * group + sibling)
        for group in range(count)
        for sibling in range(siblings)
    ]


def assert_hf_logprobs(reference, requests, completions):
    for request, completion in zip(requests, completions, strict=True):
        expected = tiny.hf_logprobs(reference, request.prompt_ids + completion.token_ids, request.temperature)
        assert completion.logprobs == pytest.approx(expected[-len(completion.token_ids) :].tolist(), abs=2e-5)
