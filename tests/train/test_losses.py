"""Each loss equals its formula, written out one token at a time in float64.

In the formulas, `log_p` is a token's log-probability in the trainer, `log_q` is that in the sampler, and `a` is the
advantage. Each returns the token's loss, and whether the token is outside the trust region.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest
import torch

import ramet
from ramet.errors import UserError
from ramet.model import head
from ramet.records import TARGET, Sample
from ramet.train.config import TrainerConfig, TrainingOptions
from ramet.train.forward import score_samples
from ramet.train.loss_parts import LossSpec, count_members
from ramet.train.losses import BatchLoss, build_rl_loss
from tests import tiny
from tests.samples import mixed_samples, random_samples
from tests.training import StepTrainer

USER_LOSSES = """
def squared(logprobs, sampler_logprobs, advantages, beta):
    assert sampler_logprobs.isfinite().all() and advantages.isfinite().all() and advantages.all()
    return -advantages * logprobs + beta * (logprobs - sampler_logprobs) ** 2

def summed(logprobs, sampler_logprobs, advantages):
    return logprobs.sum()

def number(logprobs, sampler_logprobs, advantages):
    return 1.0

def detached(logprobs, sampler_logprobs, advantages):
    return logprobs.detach()

def raises(logprobs, sampler_logprobs, advantages):
    return {}["missing"]

def breaks_backward(logprobs, sampler_logprobs, advantages):
    return logprobs.exp().mul_(2)

constant = 3
"""


def capped(log_p, log_q):
    """Return the importance ratio, capped at 10,000 in a way that keeps a gradient."""
    ratio = (log_p - log_q).exp()
    return ratio if ratio <= 1e4 else 1e4 * (1 + log_p - log_p.detach())


def ipo(log_p, log_q, a, eps=0.3):
    inside = abs(log_p.exp() - math.exp(log_q)) <= eps
    return (-a * capped(log_p, log_q) if inside else 0 * log_p), not inside


def icepop(log_p, log_q, a, ratio_low=0.2, ratio_high=5):
    ratio = (log_p - log_q).exp()
    inside = ratio_low <= ratio <= ratio_high
    return (-a * ratio if inside else 0 * log_p), not inside


def ppo(log_p, log_q, a, ratio_low=0.8, ratio_high=1.2):
    ratio = (log_p - log_q).exp()
    loss = -min(a * capped(log_p, log_q), a * ratio.clamp(ratio_low, ratio_high))
    clipped = ratio > ratio_high if a > 0 else ratio < ratio_low
    return loss, clipped


def cispo(log_p, log_q, a, ratio_low=0, ratio_high=5):
    ratio = math.exp(log_p.item() - log_q)
    return -min(max(ratio, ratio_low), ratio_high) * a * log_p, not ratio_low <= ratio <= ratio_high


def custom(log_p, log_q, a, kwargs, import_path):
    return -a * log_p + kwargs["beta"] * (log_p - log_q) ** 2, None


def ref_kl(log_p, log_q, log_ref):
    inside = log_p.exp() - math.exp(log_q) >= -0.2
    return (-(log_ref - log_p.item()) * capped(log_p, log_q) if inside else 0 * log_p), not inside


FORMULAS = {formula.__name__: formula for formula in (ipo, icepop, ppo, cispo, custom)}
LOSSES = [
    {"type": "ipo"},
    {"type": "ipo", "eps": 0.05, "adv_tau": 0.5},
    {"type": "icepop"},
    {"type": "icepop", "ratio_low": 0.5, "ratio_high": 2},
    {"type": "ppo"},
    {"type": "ppo", "ratio_low": 0.3, "ratio_high": 3, "adv_tau": 2},
    {"type": "cispo"},
    {"type": "cispo", "ratio_low": 0.5, "ratio_high": 2},
    {"type": "custom", "kwargs": {"beta": 0.1}, "adv_tau": 3},
]


@pytest.fixture
def user_file(tmp_path):
    (tmp_path / "mine.py").write_text(USER_LOSSES)
    return tmp_path / "mine.py"


@pytest.fixture(params=LOSSES, ids=lambda loss: "-".join(map(str, loss.values())))
def loss(request, user_file):
    if request.param["type"] == "custom":
        return request.param | {"import_path": f"{user_file}:squared"}
    return request.param


class ScoredTarget(NamedTuple):
    """A target token with the trainer's two log-probabilities of it."""

    target: np.void
    log_p: torch.Tensor
    """This one is normalised over the tokens that the sampling mask allows."""
    unmasked_log_p: torch.Tensor
    """This one is normalised over the whole vocabulary."""


def written_out(loss, scored_targets):
    """Return the loss of a batch by the formulas above, and the metrics that should come with it."""
    options = {key: value for key, value in loss.items() if key not in ("type", "adv_tau")}
    terms = defaultdict(list)
    for record, log_p, unmasked_log_p in scored_targets:
        target = dict(zip(TARGET.names, record.item(), strict=True))
        if target["rl_weight"] and target["advantage"]:
            advantage = target["advantage"] * loss.get("adv_tau", 1)
            value, outside = FORMULAS[loss["type"]](log_p, target["logprob"], advantage, **options)
            terms["rl"].append((target["rl_weight"] * value, outside))
        if target["ce_weight"]:
            terms["ce"].append((target["ce_weight"] * -unmasked_log_p, None))
        if target["ref_kl_weight"]:
            value, outside = ref_kl(log_p, target["logprob"], target["ref_logprob"])
            terms["ref_kl"].append((target["ref_kl_weight"] * value, outside))

    total = 0
    metrics = {}
    for part, rows in terms.items():
        values, outside = zip(*rows, strict=True)
        mean = sum(values) / len(rows)
        total += mean
        metrics[f"loss/{part}"] = mean.item()
        if outside[0] is not None:
            metrics[f"outside_trust_region/{part}"] = sum(map(bool, outside)) / len(rows)
    return total, metrics | {"loss/mean": total.item()}


def poison(targets, value):
    """Write `value` into every field of a target that none of the loss's parts should read."""
    in_rl = (targets["rl_weight"] != 0) & (targets["advantage"] != 0)
    in_ref_kl = targets["ref_kl_weight"] != 0
    targets["advantage"][targets["rl_weight"] == 0] = value
    targets["rl_weight"][targets["advantage"] == 0] = value
    targets["logprob"][~in_rl & ~in_ref_kl] = value
    targets["ref_logprob"][~in_ref_kl] = value
    targets["temperature"][~in_rl & ~in_ref_kl & (targets["ce_weight"] == 0)] = value


def uses_the_samplers_logprob(target):
    return bool(target["rl_weight"] * target["advantage"] or target["ref_kl_weight"])


def scored_by_hf_model(model, sample):
    """Yield a `ScoredTarget` for each of a sample's targets."""
    all_logits = model(torch.as_tensor(sample.token_ids)[None], use_cache=False).logits[0].double()
    for number, target in enumerate(sample.targets):
        logits = all_logits[target["index"] - 1] / float(target["temperature"])
        token = sample.token_ids[target["index"]]
        allowed = logits if sample.sampling_mask is None else logits[sample.sampling_mask[number].tolist()]
        yield ScoredTarget(target, logits[token] - allowed.logsumexp(0), logits[token] - logits.logsumexp(0))


@pytest.mark.parametrize("masked", [0, math.nan, math.inf, -math.inf])
def test_value_and_gradient_equal_the_formula(loss, masked):
    rng = np.random.default_rng(0)
    levels = [-0.01, -0.3, -0.45, -1.1, -2.5, -14.0, -120.0]
    pairs = np.array([(p, q) for p in levels for q in levels] * 12, np.float32)
    targets = np.zeros(len(pairs), TARGET)
    targets["logprob"] = pairs[:, 1]
    targets["ref_logprob"] = rng.uniform(-5, 0, len(pairs))
    targets["advantage"] = rng.choice([-1.5, 0, 0.7], len(pairs), p=[0.45, 0.1, 0.45])
    for name in ("rl_weight", "ce_weight", "ref_kl_weight"):
        targets[name] = rng.choice([0, 0.5, 2], len(pairs))
    exact = torch.tensor(pairs[:, 0], dtype=torch.float64, requires_grad=True)
    expected, metrics = written_out(loss, zip(targets, exact, exact, strict=True))
    expected.backward()

    unused = (targets["rl_weight"] * targets["advantage"] == 0) & (targets["ce_weight"] + targets["ref_kl_weight"] == 0)
    logprobs = torch.tensor(np.where(unused, np.float32(masked), pairs[:, 0]), requires_grad=True)
    poison(targets, masked)
    step = BatchLoss(LossSpec(TrainerConfig(loss=loss).loss, count_members([Sample(np.zeros(1), targets)])))
    token_loss = step.for_targets(targets, tiny.CPU)
    actual = sum(token_loss(span, logprobs[span]) for span in (slice(0, 1), slice(1, 200), slice(200, len(pairs))))
    actual.backward()
    assert actual.item() == pytest.approx(expected.item(), rel=1e-5)
    metrics["loss"] = metrics.pop("loss/mean")
    assert step.metrics() == pytest.approx(metrics, rel=1e-5)
    assert logprobs.grad.tolist() == pytest.approx(exact.grad.tolist(), rel=2e-5, abs=1e-8)


def test_icepop_includes_its_bounds():
    formula = build_rl_loss(TrainerConfig(loss={"type": "icepop"}).loss)
    logprobs, sampler_logprobs = torch.tensor([[math.log(0.2), 0], [0, -math.log(5)]])
    assert formula(logprobs, sampler_logprobs, torch.ones(2))[0].tolist() == pytest.approx([-0.2, -5])


@pytest.mark.parametrize("sampling_masks", [False, True], ids=["unmasked", "masked"])
@pytest.mark.parametrize("budget", [20, 4096])
def test_a_step_equals_the_formula_on_the_hf_model(model_folder, monkeypatch, loss, budget, sampling_masks):
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 7 * tiny.VOCABULARY)
    samples = mixed_samples(budget, sampling_masks)
    reference = tiny.hf_model(model_folder)
    scored = [item for sample in samples for item in scored_by_hf_model(reference, sample)]
    expected, metrics = written_out(loss, scored)
    expected.backward()
    sampled = [item for item in scored if uses_the_samplers_logprob(item.target)]
    ratios = np.exp([item.log_p.item() - float(item.target["logprob"]) for item in sampled])
    metrics["mismatch_kl/mean"] = (ratios - 1 - np.log(ratios)).mean()
    trained = [item for item in scored if uses_the_samplers_logprob(item.target) or item.target["ce_weight"]]
    metrics["tokens/trained"] = len(trained)

    trainer = StepTrainer(tiny.ramet_model(model_folder), TrainerConfig(loss=loss, micro_batch_tokens=budget))
    actual = trainer.backward(samples)
    assert {key: actual[key] for key in metrics} == pytest.approx(metrics, rel=1e-4)
    assert math.isfinite(actual["entropy/mean"])
    for name, parameter in reference.named_parameters():
        assert tiny.relative_error(trainer.parameters[name].grad, parameter.grad) < 1e-5, name


@pytest.mark.parametrize("masked", [math.nan, math.inf, -math.inf])
def test_unused_fields_change_no_bit_of_a_step(model_folder, masked):
    clean = StepTrainer(tiny.ramet_model(model_folder), TrainerConfig())
    poisoned = StepTrainer(tiny.ramet_model(model_folder), TrainerConfig())
    samples = mixed_samples(0, sampling_masks=True)
    expected = clean.step(1, samples)
    for sample in samples:
        poison(sample.targets, masked)
    assert expected.updated
    assert poisoned.step(1, samples) == expected
    assert all(weight.equal(clean.parameters[name]) for name, weight in poisoned.parameters.items())


def test_a_nan_in_a_field_that_the_loss_reads_skips_the_step(model_folder, loss):
    samples = random_samples(0, count=2)
    samples[0].targets["ce_weight" if loss["type"] == "custom" else "logprob"][0] = math.nan
    result = StepTrainer(tiny.ramet_model(model_folder), TrainerConfig(loss=loss)).step(1, samples)
    assert not result.updated
    assert result.metrics["optim/skipped"] == 1


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_cross_entropy_equals_the_hf_model_with_labels(tiny_folder, family):
    samples = random_samples(3, temperatures=[1.0])
    reference = tiny.hf_model(tiny_folder(family))
    ids = torch.zeros(len(samples), max(len(sample.token_ids) for sample in samples), dtype=torch.int64)
    labels = torch.full_like(ids, -100)
    for row, sample in enumerate(samples):
        sample.targets["rl_weight"] = 0
        sample.targets["ce_weight"] = 1
        positions = sample.targets["index"].tolist()
        ids[row, : len(sample.token_ids)] = torch.as_tensor(sample.token_ids)
        labels[row, positions] = ids[row, positions]
    output = reference(ids, labels=labels)
    output.loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), math.inf)
    entropy = torch.distributions.Categorical(logits=output.logits[:, :-1][labels[:, 1:] >= 0]).entropy().mean()

    trainer = StepTrainer(tiny.ramet_model(tiny_folder(family)), TrainingOptions(micro_batch_tokens=40), "sft")
    metrics = trainer.step(1, samples).metrics
    assert metrics["loss/mean"] == metrics["loss/ce"] == pytest.approx(output.loss.item(), rel=1e-5)
    assert metrics["optim/grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    assert metrics["entropy/mean"] == pytest.approx(entropy.item(), rel=1e-5)
    assert not {"mismatch_kl/mean", "loss/rl", "loss/ref_kl"} & metrics.keys()


@pytest.mark.parametrize("budget", [1, 30, 4096])
def test_scores_come_in_the_order_of_the_samples(model_folder, budget):
    reference = tiny.hf_model(model_folder)
    samples = mixed_samples(1, sampling_masks=True)
    model = tiny.ramet_model(model_folder)
    samples.insert(3, Sample(np.array([5]), np.zeros(0, TARGET)))
    samples += [Sample(sample.token_ids, sample.targets) for sample in samples]  # These have no sampling masks.
    for sample, scores in zip(samples, score_samples(model, samples, budget), strict=True):
        expected = [item.log_p.item() for item in scored_by_hf_model(reference, sample)]
        assert scores.dtype == np.float32
        assert scores.tolist() == pytest.approx(expected, abs=2e-5)
    assert score_samples(model, [], budget) == []


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("summed", r"one loss per token, a tensor of shape \[\d+\], not shape \[\]"),
        ("number", "not a float"),
        ("detached", "no gradient"),
        ("raises", r"(?s)mine\.py\", line \d+, in raises.*KeyError: 'missing'"),
        ("breaks_backward", "(?s)failed.*inplace operation"),
    ],
)
def test_a_faulty_custom_loss_is_the_users_error(model_folder, user_file, name, message):
    config = TrainerConfig(loss={"type": "custom", "import_path": f"{user_file}:{name}"})
    with pytest.raises(UserError, match=message) as caught:
        StepTrainer(tiny.ramet_model(model_folder), config).step(1, random_samples(0))
    assert "ramet/train" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "message"), [("absent", "has no 'absent'"), ("squared", "'beta'"), ("constant", "must be a function")]
)
def test_a_custom_loss_that_cannot_be_called_is_refused_at_the_start(user_file, name, message):
    config = TrainerConfig(loss={"type": "custom", "import_path": f"{user_file}:{name}"})
    with pytest.raises(UserError, match=message):
        ramet.TokenLoss(config.loss)
