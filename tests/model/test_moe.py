"""Mixture-of-experts layers on one rank: grouped matmuls, router replay, load metrics, LoRA and export."""

from dataclasses import replace

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file

from ramet.model import language_model, tensor_store
from ramet.model.config import TrainerModelConfig
from ramet.model.hf import export
from ramet.model.parallel.dims import plan_parallelism
from ramet.records import TARGET, Sample
from ramet.train.config import TrainerConfig
from ramet.train.forest import pack
from ramet.train.forward import score_samples
from tests import tiny
from tests.model.helpers import for_training, logprob_gap, sample_from
from tests.samples import random_samples
from tests.train.test_trainer import assert_equals_hf_model
from tests.training import StepTrainer

FAMILIES = {
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 16},
    "granitemoe": {"num_local_experts": 6},
    "gpt_oss": {"num_local_experts": 6},
    "glm4_moe": {"n_routed_experts": 6, "moe_intermediate_size": 10, "first_k_dense_replace": 0},
}


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    sizes = FAMILIES[request.param] | {"num_experts_per_tok": 2}
    return tiny.save(tmp_path_factory.mktemp(request.param), request.param, **sizes)


def test_grouped_experts_equal_the_hf_model(folder):
    assert_equals_hf_model(folder, random_samples(0), 50)


def test_replay_takes_the_samplers_experts_with_the_trainers_gate_weights(folder):
    model = for_training(folder, router_replay=True, freeze_moe_router=False)
    samples = sample_from(model)
    assert samples[0].routes.shape == (20, 2, 2) and logprob_gap(model, samples) < 1e-5
    with torch.no_grad():
        for layer in model.routing.layers:
            layer.router.weight.neg_()
    score_samples(model, samples[:1], 50)
    assert model.routing.last_routes().tolist() == samples[0].routes.tolist()
    assert logprob_gap(model, samples) > 1e-4, "the gate weights are the trainer's own"
    score_samples(model, [replace(samples[0], routes=None)], 50)
    assert model.routing.last_routes().sort().values.tolist() != samples[0].routes.tolist()


def test_shared_prefixes_merge_only_where_their_routes_agree():
    targets = np.zeros(1, TARGET)
    targets["index"] = 5
    routes = np.ones((5, 2, 2), np.int16)
    other = routes.copy()
    other[3, 1, 0] = 0
    (forest,) = pack([Sample(np.arange(6), targets, routes=each) for each in (routes, routes, other, None)], 100)
    assert len(forest.tokens) == 5 + 2 + 5 and (forest.routes == -1).all((1, 2)).sum() == 5


def test_the_load_metrics_match_a_count_of_the_hf_routers_choices(folder):
    (sample,) = random_samples(3, count=1, longest_branch=40)
    hf_model = tiny.hf_model(folder)
    counts = []
    for name, module in hf_model.named_modules():
        if name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, args: counts.append(np.bincount(args[1].ravel(), minlength=6)))
    hf_model(torch.tensor(sample.token_ids[None, : sample.targets["index"].max()]))
    loads = np.array(counts) / np.mean(counts, axis=1, keepdims=True)
    metrics = StepTrainer(for_training(folder), TrainerConfig()).backward([sample])
    assert metrics["max_vio/mean"] == pytest.approx(loads.max() - 1)
    assert metrics["expert_load/cv/mean"] == pytest.approx(loads.std(1).mean())
    assert metrics["expert_load/max_mean/max"] == pytest.approx(loads.max())
    assert metrics["expert_load/cold_frac/mean"] == pytest.approx((loads < 0.1).mean())


def test_forced_balance_gives_every_expert_the_same_load(folder):
    (sample,) = random_samples(0, count=1)
    targets = sample.targets[:1]
    targets["index"] = 12
    trainer = StepTrainer(for_training(folder, force_balanced_routing=True), TrainerConfig())
    assert trainer.backward([Sample(np.arange(13), targets)])["expert_load/max_mean/max"] == 1


@pytest.mark.parametrize("targets", [["experts"], ["experts.down_proj"], None])
def test_peft_loads_an_adapter_on_experts_and_all_agree_on_the_logits(folder, tmp_path, targets):
    model = for_training(folder, lora={"rank": 4, "alpha": 6, "target_modules": targets})
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.1 * weight.requires_grad)
    export.export(model, tiny.tokenizer(), folder, tmp_path / "model")
    sample = sample_from(model)[0]
    assert logprob_gap(model, [sample]) < 1e-5
    adapted = peft.PeftModel.from_pretrained(tiny.hf_model(folder), tmp_path / "model/adapter")
    for reference, agrees in (
        (adapted, True),
        (tiny.hf_model(tmp_path / "model"), True),
        (tiny.hf_model(folder), False),
    ):
        logprobs = tiny.hf_logprobs(reference, sample.token_ids)[10:].tolist()
        assert (logprobs == pytest.approx(sample.targets["logprob"], abs=2e-5)) == agrees


@pytest.mark.parametrize(("ranks", "experts", "ep"), [(16, 128, 8), (12, 18, 6), (4, 7, 1), (4, None, 1)])
def test_auto_ep_is_the_largest_degree_up_to_eight_that_divides_ranks_and_experts(ranks, experts, ep):
    assert plan_parallelism(ranks, TrainerModelConfig(), {"text_config": {"num_experts": experts}}).ep == ep


def test_bf16_compute_stays_near_fp32(folder, monkeypatch):
    exact = for_training(folder, router_replay=True)
    monkeypatch.setattr(language_model, "compute_dtype", lambda _: torch.bfloat16)
    model = for_training(folder, router_replay=True)
    samples = sample_from(model)
    assert logprob_gap(model, samples) < 0.05
    monkeypatch.undo()
    assert 1e-5 < logprob_gap(exact, samples) < 0.05


def test_a_layer_that_another_size_of_the_model_skips_is_exported_as_trained(tmp_path):
    origin = tiny.save(tmp_path / "origin", "glm4_moe", **FAMILIES["glm4_moe"], num_experts_per_tok=2)
    model = tiny.ramet_model(origin)
    model.hf_model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.1.*"]
    model.routing.layers[1].experts.down_proj.data += 1
    export.export(model, tiny.tokenizer(), origin, tmp_path / "model")
    assert tiny.hf_model(tmp_path / "model").model.layers[1].mlp.experts.down_proj.mean() > 0.9


@pytest.mark.parametrize("per_expert", [True, False])
def test_a_checkpoints_export_has_the_originals_names_however_it_stored_its_experts(tmp_path, per_expert):
    origin = tiny.save(tmp_path / "origin", "qwen3_moe", **FAMILIES["qwen3_moe"], num_experts_per_tok=2)
    tiny.hf_model(origin).save_pretrained(origin, save_original_format=per_expert)
    model = tiny.ramet_model(origin)
    tensor_store.save(tmp_path / "checkpoint", StepTrainer(model, TrainerConfig()).tensors())
    export.write_checkpoint_metadata(model, tiny.tokenizer(), origin, tmp_path / "checkpoint/base")
    export.export_checkpoint(tmp_path / "checkpoint", tmp_path / "model", "float32")
    names = load_file(tmp_path / "model/model.safetensors").keys()
    assert names == load_file(origin / "model.safetensors").keys()
    assert ("model.layers.0.mlp.experts.down_proj" in names) != per_expert
