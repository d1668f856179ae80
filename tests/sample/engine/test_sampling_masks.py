"""Sampling masks that are too large to list, which the trainer reconstructs from their size."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ramet import sampling_masks
from ramet.errors import RunError
from ramet.model import top_k_top_p
from ramet.model.cpu import native
from ramet.model.head import HeadTargets, LMHead
from ramet.records import Request, Sample, targets_at
from ramet.sample.engine.sampler import sample_tokens
from ramet.sample.engine.scheduler import SequenceState
from ramet.sample.remote.token_format import ExtraOutputs, read_completion
from ramet.train.forest import pack
from ramet.train.forward import score_forest
from tests import tiny
from tests.engines import complete, engine_for, groups

VOCABULARY = 3000
RULES = [{"top_p": 0.95}, {"top_p": 0.6}, {"top_p": 0.05}, {"top_k": 900}, {"top_k": 2000, "top_p": 0.9}]
RULES += [{"top_k": 10**6}, {"top_p": 1 - 1e-12}, {}]


@pytest.fixture(params=["selecting", "native", "sorting"], autouse=True)
def method(request, monkeypatch):
    """Run each test with every implementation of top-k and top-p, including the one for accelerators."""
    if request.param == "native":
        monkeypatch.setattr(native, "MIN_VOCABULARY", VOCABULARY)
    if request.param == "sorting":
        monkeypatch.setattr(top_k_top_p, "SORTING_DEVICES", {"cpu"})


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("wide"), vocab_size=VOCABULARY)


def sample_from(logits, **rule):
    return sample_tokens(
        logits.clone(), [SequenceState(Request([0], 1, seed=seed, **rule), [0]) for seed in range(len(logits))]
    )


def score(logits, tokens, masks):
    """Return what the trainer's head makes of these logits, and the gradient of the summed log-probabilities."""
    layer = torch.nn.Linear(len(logits), VOCABULARY, bias=False)
    layer.weight.data = logits.T.contiguous()
    rows = torch.arange(len(logits))
    targets = HeadTargets(rows, torch.ones(len(logits)), rows, torch.tensor(tokens), masks)
    scores = LMHead(layer, None).score(torch.eye(len(logits)), targets, lambda _, logprobs: logprobs.sum())
    scores.loss.backward()
    return scores, layer.weight.grad.T


def assert_normalised_over(sets, logits, tokens, masks):
    scores, gradient = score(logits, tokens, masks)
    logits = logits.double().requires_grad_()
    inside = torch.zeros_like(logits, dtype=torch.bool)
    for row, ids in enumerate(sets):
        inside[row, ids] = True
    expected = torch.distributions.Categorical(logits=logits.masked_fill(~inside, -1e300))
    logprobs = expected.log_prob(torch.tensor(tokens))
    logprobs.sum().backward()
    assert scores.logprobs.tolist() == pytest.approx(logprobs.tolist(), rel=1e-6, abs=1e-5)
    assert scores.entropies.tolist() == pytest.approx(expected.entropy().tolist(), abs=1e-4)
    assert torch.allclose(gradient.double(), logits.grad, atol=1e-6)


def random_logits(kind, rows=24):
    logits = torch.randn(rows, VOCABULARY, generator=torch.Generator().manual_seed(0))
    return {"smooth": logits, "ties": logits.round(), "equal": logits * 0}[kind]


def test_large_masks_are_what_transformers_keeps_and_give_a_ratio_of_one(wide_folder):
    model = tiny.ramet_model(wide_folder)
    reference = tiny.hf_model(wide_folder)
    requests = [replace(request, **rule) for request in groups(0.9, 1, 2, max_tokens=4) for rule in RULES]
    completions = complete(engine_for(model), requests)
    listed = complete(engine_for(model), [replace(request, full_sampling_mask=True) for request in requests])
    samples = []
    for request, completion, twin in zip(requests, completions, listed, strict=True):
        tokens = request.prompt_ids + completion.token_ids
        logits = reference(torch.tensor([tokens])).logits[0, -5:-1].double() / 0.9
        for warper in (TopKLogitsWarper(request.top_k or VOCABULARY), TopPLogitsWarper(request.top_p)):
            logits = warper(None, logits)
        expected = logits.log_softmax(-1)[range(4), completion.token_ids]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=2e-5)
        assert twin.token_ids == completion.token_ids
        if completion.sampling_mask:
            assert [ids.tolist() for ids in twin.sampling_mask] == [
                row.isfinite().nonzero()[:, 0].tolist() for row in logits
            ]
            assert max(map(len, completion.sampling_mask)) <= sampling_masks.MAX_LISTED
        targets = targets_at(range(len(tokens) - 4, len(tokens)), temperature=0.9, logprob=completion.logprobs)
        samples.append(Sample(np.array(tokens), targets, completion.sampling_mask))
    with torch.no_grad():
        for forest in pack(samples, 4096):
            assert score_forest(model, forest).logprobs.numpy() == pytest.approx(forest.targets["logprob"], abs=2e-5)


@pytest.mark.parametrize("kind", ["smooth", "ties", "equal"])
@pytest.mark.parametrize("rule", RULES[:5], ids=str)
def test_the_trainer_finds_the_samplers_set_and_rounding_at_the_cut_does_no_harm(kind, rule):
    logits = random_logits(kind)
    sampled = sample_from(logits, **rule)
    tokens = [one.token for one in sampled]
    masks = [one.sampling_mask for one in sampled]
    sets = [one.sampling_mask.tolist() for one in sample_from(logits, full_sampling_mask=True, **rule)]
    for row, ids in zip(logits, sets, strict=True):
        assert ids == sorted(row.argsort(descending=True, stable=True)[: len(ids)].tolist())
    assert_normalised_over(sets, logits, tokens, masks)
    # This noise reorders every tie, so a threshold would lose half of the tokens that lie on it.
    rounded = logits + 2e-6 * random_logits("smooth").flip(0)
    assert score(rounded, tokens, masks)[0].logprobs.tolist() == pytest.approx(
        [one.logprob for one in sampled], abs=2e-5
    )


def test_with_moved_weights_the_set_is_the_sampled_token_and_the_likeliest_others():
    sampled = sample_from(random_logits("smooth"), top_p=0.8)
    tokens = [one.token for one in sampled]
    moved = random_logits("smooth").flip(0)
    moved[0, tokens[0]] = -200  # Its probability is now 0 in fp32.
    sets = []
    for row, one in zip(moved, sampled, strict=True):
        size, _ = sampling_masks.size_and_token(one.sampling_mask)
        others = [token for token in row.argsort(descending=True).tolist() if token != one.token]
        sets.append([one.token, *others[: size - 1]])
    assert_normalised_over(sets, moved, tokens, [one.sampling_mask for one in sampled])


@pytest.mark.parametrize("rule", RULES[:5], ids=str)
def test_logits_that_are_not_finite_are_refused(rule):
    logits = random_logits("smooth", rows=2)
    logits[1, 5] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        sample_from(logits, **rule)


def test_a_remote_engines_long_lists_are_counted():
    choice = {
        "token_ids": [7, 8, 9],
        "finish_reason": "length",
        "logprobs": {"content": [{"logprob": -1.0}] * 3},
        "sampling_mask": [list(range(2000)), [9, 8], [-700, 9]],
    }
    completion = read_completion({"choices": [choice]}, Request([0], 3, top_p=0.9), ExtraOutputs(sampling_mask=True))
    assert [mask.tolist() for mask in completion.sampling_mask] == [[-2000, 7], [8, 9], [-700, 9]]
