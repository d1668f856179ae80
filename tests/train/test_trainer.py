"""The trainer's loss and gradient on a forest equal those of the Hugging Face model on one sequence at a time."""

import math
import pickle
from unittest import mock

import numpy as np
import pytest
import torch

from ramet.errors import UserError
from ramet.model import head, packed_weights, tensor_store
from ramet.model.attention import forest_attention, kernels
from ramet.model.cpu import matmul
from ramet.records import Sample, targets_at
from ramet.train.config import AdamWConfig, TrainerConfig
from ramet.train.forest import pack
from ramet.train.forward import score_forest, score_samples
from tests import tiny
from tests.samples import random_samples
from tests.training import StepTrainer


def hf_backward(folder, samples):
    """Backpropagate the IPO loss through the Hugging Face model, one sequence at a time.

    Return the model, the loss, and each target's log-probability by its temperature and the tokens up to it.
    """
    model = tiny.hf_model(folder)
    loss = 0
    by_path = {}
    for sample in samples:
        targets = sample.targets
        temperature = float(targets["temperature"][0])
        logprobs = tiny.hf_logprobs(model, sample.token_ids, temperature)[targets["index"] - 1]
        p = logprobs.exp()
        q = torch.tensor(targets["logprob"].copy()).exp()
        weights = torch.tensor(targets["advantage"] * targets["rl_weight"])
        in_trust_region = (p - q).abs() <= 0.3
        loss += (-weights * p / q * in_trust_region).sum()
        for index, logprob in zip(targets["index"], logprobs.tolist(), strict=True):
            by_path[temperature, *sample.token_ids[: index + 1]] = logprob
    loss /= sum(len(sample.targets) for sample in samples)
    loss.backward()
    return model, loss.item(), by_path


def assert_equals_hf_model(folder, samples, budget):
    reference, loss, by_path = hf_backward(folder, samples)
    trainer = StepTrainer(tiny.ramet_model(folder), TrainerConfig(micro_batch_tokens=budget))
    packed_weights.swap_linears(trainer.model)
    assert trainer.backward(samples)["loss/mean"] == pytest.approx(loss, rel=1e-5, abs=1e-6)
    for name, parameter in reference.named_parameters():
        assert tiny.relative_error(trainer.parameters[name].grad, parameter.grad) < 1e-5, name
    for forest in pack(samples, budget):
        expected = []
        for target, node, token in zip(forest.targets, forest.target_nodes, forest.target_tokens, strict=True):
            is_on_path = forest.ends[: node + 1] > node
            prefix = forest.tokens[: node + 1][is_on_path]
            expected.append(by_path[float(target["temperature"]), *prefix, token])
        assert score_forest(trainer.model, forest).logprobs.tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("budget", [1, 16, 50, 4096])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_forest_equals_hf_model(tiny_folder, family, budget):
    assert_equals_hf_model(tiny_folder(family), random_samples(seed=budget), budget)


@pytest.mark.parametrize("fused", [True, False], ids=["fused", "portable"])
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
@pytest.mark.parametrize("seed", range(3))
def test_forest_equals_hf_model_over_many_blocks_and_chunks(tiny_folder, monkeypatch, seed, family, fused):
    monkeypatch.setattr(forest_attention, "MAX_BLOCK_KEYS", 7)
    monkeypatch.setattr(forest_attention, "MAX_MERGED_PAIRS", 40)
    monkeypatch.setitem(head.CHUNK_LOGITS, "cpu", 5 * tiny.VOCABULARY)
    monkeypatch.setattr(kernels, "has_fused_kernel", lambda *_: fused)
    assert_equals_hf_model(tiny_folder(family), random_samples(seed, longest_branch=30), 4096)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_forest_equals_hf_model_by_onednn(tiny_folder, monkeypatch, family):
    onednn_linear = mock.Mock(wraps=matmul.onednn_linear)
    monkeypatch.setattr(matmul, "onednn_linear", onednn_linear)
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda features: True)
    monkeypatch.setattr(matmul, "MIN_WEIGHTS", 0)
    monkeypatch.setattr(matmul, "BLOCK_ROWS", 100)
    assert_equals_hf_model(tiny_folder(family), random_samples(2), 50)
    assert onednn_linear.call_count > 50


def test_forest_equals_hf_model_on_long_branches(model_folder):
    assert_equals_hf_model(model_folder, random_samples(1, count=6, longest_branch=900), 1500)


@pytest.mark.parametrize(("setting", "computed"), [("auto", 1300 + 8 * 19), (1280, 8 * 1319)])
def test_a_prompt_over_the_budget_is_computed_once_unless_the_budget_was_set(model_folder, setting, computed):
    targets = targets_at(range(1300, 1320), temperature=1, ce_weight=1)
    samples = [Sample(np.repeat([5, 10 + reply], [1300, 20]), targets) for reply in range(8)]
    trainer = StepTrainer(tiny.ramet_model(model_folder), TrainerConfig(micro_batch_tokens=setting))
    assert trainer.backward(samples)["tokens/computed"] == computed
    scored = []
    trainer.model.register_forward_pre_hook(lambda _, inputs: scored.append(len(inputs[0])))
    score_samples(trainer.model, samples, setting)
    assert sum(scored) == computed


def test_attention_follows_the_tree_and_not_the_square_of_the_batch():
    def pairs(groups):
        """Count the query-key pairs of groups that each have a prompt of 200 tokens and 8 replies of 100."""
        ends_of_one_group = np.repeat([1000, *range(300, 1001, 100)], [200] + [100] * 8)
        ends = np.concatenate([ends_of_one_group + 1000 * group for group in range(groups)])
        layout = forest_attention.ForestLayout(ends, np.zeros_like(ends), tiny.CPU)
        blocks = layout.blocks(None, torch.float32)
        return sum((queries.stop - queries.start) * (keys.stop - keys.start) for queries, keys, _ in blocks)

    assert pairs(1) == 200 * 1000 + 8 * 100 * 100
    assert pairs(50) == 50 * pairs(1)


@pytest.mark.parametrize("max_norm", [0.01, 1e6, None, 0, math.inf, -1])
def test_the_norm_is_logged_and_clipped_by_the_rules(model_folder, max_norm):
    samples = random_samples(0)
    reference, _, _ = hf_backward(model_folder, samples)
    norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.01 if max_norm == 0.01 else math.inf)
    trainer = StepTrainer(tiny.ramet_model(model_folder), TrainerConfig(optim=AdamWConfig(max_norm=max_norm)))
    applied = {}
    trainer.optimizer.register_step_pre_hook(
        lambda *_: applied.update({name: weight.grad.clone() for name, weight in trainer.parameters.items()})
    )
    assert trainer.step(1, samples).metrics["optim/grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    for name, parameter in reference.named_parameters():
        assert tiny.relative_error(applied[name], parameter.grad) < 1e-5


def test_max_norm_refuses_nan():
    with pytest.raises(ValueError, match="NaN"):
        AdamWConfig(max_norm=math.nan)


def test_a_non_finite_gradient_changes_nothing(model_folder):
    trainer = StepTrainer(tiny.ramet_model(model_folder), TrainerConfig())
    before = {name: weight.clone() for name, weight in trainer.parameters.items()}
    samples = random_samples(0, count=2)
    samples[0].targets["advantage"] = math.inf
    result = trainer.step(1, samples)
    assert not result.updated
    assert result.metrics["optim/skipped"] == 1
    assert all(weight.equal(before[name]) for name, weight in trainer.parameters.items())


def test_zero_advantages_cost_nothing(model_folder):
    samples = random_samples(0)
    for sample in samples:
        sample.targets["advantage"] = 0
        sample.targets["logprob"] = math.nan
    result = StepTrainer(tiny.ramet_model(model_folder), TrainerConfig()).step(1, samples)
    assert not result.updated
    assert result.metrics["tokens/computed"] == 0


def test_a_checkpoint_runs_no_code(model_folder, tmp_path):
    trainer = StepTrainer(tiny.ramet_model(model_folder), TrainerConfig())
    tensor_store.save(tmp_path, trainer.tensors())
    (tmp_path / "tensors" / ".metadata").write_bytes(pickle.dumps(print))
    with pytest.raises(UserError, match=r"builtins\.print"):
        trainer.load(tmp_path)
