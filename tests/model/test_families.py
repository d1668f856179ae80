"""Every model family that docs/models.md lists is trained, sampled and exported as the Hugging Face model would be."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from ramet.errors import UserError
from ramet.model.hf import export
from ramet.model.hf.weight_reader import tensor_files
from ramet.model.model_files import read_config
from ramet.model.parallel.dims import count_experts
from ramet.records import TARGET, Request, Sample
from ramet.sample.config import EngineConfig
from ramet.sample.engine.core import Engine
from ramet.train.config import TrainerConfig
from ramet.train.forward import score_samples
from tests import families, tiny
from tests.model.helpers import assert_same_gradients, for_training, gradients, logprob_gap, sample_from
from tests.model.parallel.cases import Case, batch
from tests.samples import random_samples
from tests.train.test_trainer import hf_backward
from tests.training import StepTrainer

MANUAL = Path(__file__).parents[2] / "docs/models.md"
SHAPE = {"count": 6, "longest_branch": 24}


@pytest.fixture(scope="module", params=families.FAMILIES)
def folder(request, tmp_path_factory):
    return families.save(tmp_path_factory.mktemp(request.param, numbered=False), request.param)


def test_the_forest_equals_the_hf_model(folder):
    samples = random_samples(1, **SHAPE)
    model = tiny.ramet_model(folder)
    assert max(len(sample.token_ids) for sample in samples) > 24
    reference, _, by_path = hf_backward(folder, samples)
    StepTrainer(model, TrainerConfig()).backward(samples)
    assert_same_gradients(gradients(model.hf_model), gradients(reference))
    for sample, scores in zip(samples, score_samples(model, samples, 4096), strict=True):
        paths = ((float(t["temperature"]), *sample.token_ids[: t["index"] + 1]) for t in sample.targets)
        assert scores.tolist() == pytest.approx([by_path[path] for path in paths], rel=1e-5)


def test_the_engine_equals_the_trainer_and_computes_each_token_once(folder):
    model = tiny.ramet_model(folder)
    pass_sizes = []
    engine = Engine(model, EngineConfig(), 64, str)
    engine.publish(0)
    embedding = model.hf_model.get_input_embeddings()
    hook = embedding.register_forward_pre_hook(lambda _, ids: pass_sizes.append(ids[0].numel()))
    jobs = [engine.add(Request([20 + seed, *range(40, 44 + 7 * seed)], 24, seed=seed)) for seed in range(3)]
    while engine.busy:
        engine.step()
    hook.remove()
    assert sum(pass_sizes) == sum(len(job.tokens) - 1 for job in jobs)
    for job in jobs:
        targets = np.zeros(24, TARGET)
        targets["index"] = len(job.request.prompt_ids) + np.arange(24)
        targets["logprob"] = job.completion.logprobs
        assert logprob_gap(model, [Sample(np.array(job.tokens), targets)]) < 2e-5


def test_an_adapter_is_sampled_under_preemption_replayed_and_exported_with_every_tensor(folder, tmp_path):
    model = for_training(folder, lora={"rank": 2}, router_replay=True)
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(torch.randn_like(weight), alpha=0.01)
    samples = sample_from(model)
    assert logprob_gap(model, samples) < 2e-5
    export.export(model, tiny.tokenizer(), folder, tmp_path / "model")
    original, exported = (load_file(each / "model.safetensors") for each in (folder, tmp_path / "model"))
    assert {name: t.shape for name, t in exported.items()} == {name: t.shape for name, t in original.items()}
    for each, agrees in ((tmp_path / "model", True), (folder, False)):
        logprobs = tiny.hf_logprobs(tiny.hf_model(each), samples[0].token_ids)[10:].tolist()
        assert (logprobs == pytest.approx(samples[0].targets["logprob"], abs=2e-5)) == agrees


def test_two_ranks_equal_one_and_the_manual_says_so(folder, run_on, tmp_path):
    model = tiny.ramet_model(folder)
    layout = {"ep": 2} if model.routing.layers else {}
    case = Case(folder, layout=layout, batches=[batch("sft", **SHAPE)])
    (expected,) = run_on(1, case)
    case.export = tmp_path / "model"
    for observed in run_on(2, case):
        assert_same_gradients(observed["grads"][0], expected["grads"][0])
    assert tensor_files(case.export).keys() == tensor_files(folder).keys()

    (row,) = [line for line in MANUAL.read_text().splitlines() if line.startswith("| ") and f"`{folder.name}`" in line]
    shared, layouts = row.split(" | ")[-2:]
    assert shared == ("yes" if model.shares_prefixes else "no")
    assert layouts.removesuffix(" |") == ("FSDP with EP" if layout else "FSDP")


def test_the_manual_lists_no_family_that_is_not_tested():
    listed = [
        name for line in MANUAL.read_text().splitlines() if "| FSDP" in line for name in re.findall("`(.+?)`", line)
    ]
    assert sorted(listed) == sorted(families.FAMILIES)


def test_an_experts_backend_of_transformers_works_under_expert_parallelism(run_on, tmp_path):
    case = Case(families.save(tmp_path, "qwen3_moe"), layout={"ep": 2}, batches=[batch("sft")])
    (expected,) = run_on(1, case)
    case.model = {"experts_backend": "batched_mm", "ac": {"offload": True}}
    for observed in run_on(2, case):
        assert_same_gradients(observed["grads"][0], expected["grads"][0])


def test_a_bf16_export_keeps_in_fp32_what_the_hf_model_does(tmp_path):
    folder = families.save(tmp_path / "base", "glm4_moe")
    export.export(tiny.ramet_model(folder), tiny.tokenizer(), folder, tmp_path / "model", "bfloat16")
    wide = [name for name, t in load_file(tmp_path / "model/model.safetensors").items() if t.dtype != torch.bfloat16]
    assert wide == [f"model.layers.1.mlp.gate.{name}" for name in ("e_score_correction_bias", "weight")]


def test_a_nemotron_without_expert_layers_is_dense(tmp_path):
    sizes = families.FAMILIES["nemotron_h"] | {"layers_block_type": ["linear_attention", "mlp"], "num_hidden_layers": 2}
    assert count_experts(read_config(tiny.save(tmp_path, "nemotron_h", **sizes))) == 0


def test_context_parallelism_through_a_recurrent_layer_is_refused(run_on, tmp_path):
    with pytest.raises(UserError, match="through the linear_attention layers"):
        run_on(2, Case(families.save(tmp_path, "qwen3_5"), layout={"cp": 2}))
