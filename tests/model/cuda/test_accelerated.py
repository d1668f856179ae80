"""The code for GPUs, as far as a CPU can check it. The tests that are marked `gpu` check the rest."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch._dynamo.testing
from torch.nn.attention.flex_attention import flex_attention

from ramet.cli import main
from ramet.model import language_model
from ramet.model.attention.forest_attention import ForestLayout
from ramet.model.attention.interface import AttentionParams
from ramet.model.config import TrainerModelConfig
from ramet.model.cuda import flex_attention as flex
from ramet.model.hf import load
from ramet.train import forward
from ramet.train.config import TrainerConfig
from ramet.train.forest import pack
from tests import families, tiny, vision_models
from tests.model.helpers import for_training, image_samples, logprob_gap, sample_from
from tests.model.parallel.cases import batch
from tests.samples import random_samples
from tests.training import StepTrainer

CLUSTERS = sorted((Path(__file__).parents[3] / "examples/clusters").glob("*.toml"))


def gradient(model, samples):
    """Return the gradient of the samples' loss, as one flat tensor."""
    trainer = StepTrainer(model, TrainerConfig(micro_batch_tokens=4096))
    trainer.backward(samples)
    flat = torch.cat([weight.grad.flatten().cpu() for weight in trainer.parameters.values()])
    trainer.updater.clear_gradients()
    return flat


def large_forest(seed):
    (forest,) = pack(random_samples(seed, count=10, longest_branch=200), 10_000)
    return forest


@pytest.mark.parametrize("backend", [flex.Backend("TRITON", 16, 16), flex.Backend("FLASH", 32, 16)], ids=str)
@pytest.mark.parametrize("window", [None, 50])
@pytest.mark.parametrize("seed", range(3))
def test_the_block_mask_shows_each_token_its_ancestors_and_no_more(seed, window, backend):
    forest = large_forest(seed)
    length = len(forest.tokens)
    expected = np.zeros((length, length), bool)
    path = []
    for node, depth in enumerate(forest.positions):
        path[depth:] = [node]
        expected[node, path[-(window or length) :]] = True
    mask = flex.block_mask(forest.ends, forest.positions, window, backend, tiny.CPU)
    index = torch.arange(length)

    def pairs(counts, indices):
        listed = np.zeros(indices.shape[2:], bool)
        for row, (count, columns) in enumerate(zip(counts[0, 0], indices[0, 0], strict=True)):
            listed[row, columns[:count].numpy()] = True
        return listed.repeat(backend.queries, 0).repeat(backend.keys, 1)[:length, :length]

    partial = pairs(mask.kv_num_blocks, mask.kv_indices)
    full = pairs(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert np.array_equal(full | (partial & mask.mask_mod(0, 0, index[:, None], index).numpy()), expected)
    assert not (full & partial).any() and (partial | full).sum() < 4 * expected.sum()
    assert full.any() or window


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("window", "sinks"), [(None, None), (50, torch.tensor([0.0, 1, 2, 3]))])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_flex_attention_equals_the_cpu_kernel(window, sinks, compiled, monkeypatch):
    if compiled:
        sinks = None  # the compiled CPU kernel gives no log-sum-exp
    monkeypatch.setattr(
        flex, "_kernel", lambda: torch.compile(flex_attention, dynamic=False) if compiled else flex_attention
    )
    forest = large_forest(0)
    params = AttentionParams(0.3, window, sinks)
    states = [torch.randn(1, heads, len(forest.tokens), 16) for heads in (4, 2, 2)]
    tree = (forest.ends, forest.positions, tiny.CPU)
    ours = flex.FlexLayout(*tree).attend_on(flex.Backend("AUTO"), *states, params)
    assert tiny.relative_error(ours, ForestLayout(*tree).attend(*states, params)) < 1e-5


@pytest.mark.parametrize(("leak", "chosen"), [(False, flex.Backend("TRITON")), (True, None)])
def test_a_backend_is_used_only_if_its_trial_is_right(model_folder, monkeypatch, leak, chosen):
    def kernel(query, key, value, block_mask, scale, **_):
        index = torch.arange(query.shape[2])
        visible = block_mask.mask_mod(0, 0, index[:, None], index) | (leak & (index <= index[:, None]))
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, visible, scale=scale, enable_gqa=True
        )

    monkeypatch.setattr(flex, "_kernel", lambda: kernel)
    flex.best_backend.cache_clear()
    model = for_training(model_folder, ac={})
    samples = random_samples(0, longest_branch=150)
    expected = gradient(model, samples)
    monkeypatch.setattr(forward, "FLEX_DEVICES", ["cpu"])
    assert tiny.relative_error(gradient(model, samples), expected) < 1e-5
    assert flex.best_backend.cache_info().misses == 1
    assert flex.best_backend(tiny.CPU, torch.float32, (4, 2, 8, 8), False) == chosen


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_compiled_blocks_give_the_same_gradient_and_are_not_compiled_again(tmp_path, monkeypatch, family, backend):
    torch.compiler.reset()
    compile_ = torch.compile
    folder = families.save(tmp_path, family)
    counter = torch._dynamo.testing.CompileCounterWithBackend(backend)
    monkeypatch.setattr(torch, "compile", lambda *args, **options: compile_(*args, backend=counter, **options))
    plain = for_training(folder)
    compiled = for_training(folder, compile=True, ac={})
    graphs = []
    for seed in range(4):
        samples = random_samples(seed, count=8 + 3 * seed)
        assert tiny.relative_error(gradient(compiled, samples), gradient(plain, samples)) < 1e-5
        graphs.append(counter.frame_count)
    assert logprob_gap(compiled, sample_from(compiled)) < 1e-5
    assert 0 < graphs[0] == counter.frame_count


def test_offloaded_activations_give_the_same_gradient(model_folder, monkeypatch):
    offloaded = []
    save_on_cpu = torch.autograd.graph.save_on_cpu

    def watched(pin_memory):
        hooks = save_on_cpu(pin_memory)
        pack = hooks.pack_hook
        hooks.pack_hook = lambda tensor: offloaded.append(tensor.shape) or pack(tensor)
        return hooks

    monkeypatch.setattr(torch.autograd.graph, "save_on_cpu", watched)
    samples = random_samples(0)
    assert gradient(for_training(model_folder, ac={"offload": True}), samples).equal(
        gradient(for_training(model_folder), samples)
    )
    assert [shape[-1] for shape in offloaded if shape[-1]] == [32, 32], "each block's input, and nothing else"


def test_fp8_is_near_fp32_in_the_trainer_and_leaves_the_sampler_exact(model_folder):
    exact = for_training(model_folder)
    model = for_training(model_folder, fp8=True)
    samples = random_samples(0)
    assert 1e-3 < tiny.relative_error(gradient(model, samples), gradient(exact, samples)) < 0.25
    assert logprob_gap(exact, sample_from(model)) < 1e-5
    assert model.hf_model.state_dict().keys() == exact.hf_model.state_dict().keys()


@pytest.mark.parametrize("backend", ["grouped_mm", "batched_mm"])
def test_an_experts_backend_of_transformers_gives_the_same_gradient(tmp_path, backend):
    folder = families.save(tmp_path, "qwen3_moe")
    samples = random_samples(0)
    theirs = gradient(for_training(folder, experts_backend=backend), samples)
    assert tiny.relative_error(theirs, gradient(for_training(folder), samples)) < 1e-5


@pytest.mark.parametrize("fp32", [False, True])
def test_under_bf16_the_head_is_exact_only_if_asked(model_folder, fp32):
    head = for_training(model_folder, fp32_lm_head=fp32).head
    hidden = torch.randn(5, 32).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        logits = head.logits(hidden)
    assert (tiny.relative_error(logits, hidden.float() @ head.linear.weight.T) < 1e-6) == fp32


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5", "nemotron_h", "qwen3_vl"])
def test_bf16_with_an_fp32_head_is_as_near_to_fp32_as_the_hf_model(tmp_path, monkeypatch, family):
    folder = (vision_models if family == "qwen3_vl" else families).save(tmp_path, family)
    samples = image_samples(folder) if family == "qwen3_vl" else batch("sft", temperatures=[1.0])
    model = for_training(folder, fp32_lm_head=True)
    expected = gradient(model, samples)
    hf_model = tiny.hf_model(folder)
    count = sum(len(sample.targets) for sample in samples)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        for sample in samples:
            logprobs = vision_models.hf_logprobs(hf_model, folder, sample.token_ids, sample.images)
            sample_loss = -logprobs[sample.targets["index"] - 1].sum()
            (sample_loss / count).backward()
    trained = [name for name, weight in model.hf_model.named_parameters() if weight.requires_grad]
    hf_error = tiny.relative_error(
        torch.cat([hf_model.get_parameter(name).grad.flatten() for name in trained]), expected
    )
    monkeypatch.setattr(language_model, "compute_dtype", lambda _: torch.bfloat16)
    assert 1e-4 < tiny.relative_error(gradient(model, samples), expected) < 1.5 * hf_error < 0.4
    assert logprob_gap(model, sample_from(model)) < 0.15


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_vl"])
def test_a_whole_step_makes_no_tensor_on_the_default_device(tmp_path, family, optimizer):
    folder = (vision_models if family == "qwen3_vl" else families).save(tmp_path, family)
    results = []
    for default in ("cpu", "meta"):
        model = for_training(folder, router_replay=True)
        with torch.device(default):
            samples = sample_from(model) + (image_samples(folder) if model.vision else [])
            for sample in samples:
                sample.targets["advantage"] = sample.targets["rl_weight"] = 1
            trainer = StepTrainer(model, TrainerConfig(optim={"type": optimizer, "lr": 1e-3}))
            results.append((trainer.step(1, samples), [sample.token_ids.tolist() for sample in sample_from(model)]))
    assert results[0] == results[1] and results[0][0].updated


@pytest.mark.parametrize("file", CLUSTERS, ids=lambda file: file.stem)
def test_a_clusters_example_passes_a_dry_run(file, capsys):
    main._dispatch(["sft" if "sft" in file.stem else "rl", "@", str(file), "--dry-run"])
    assert "The config is valid." in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(
    ("family", "options"),
    [(family, {}) for family in ("qwen3", "mistral", "gpt_oss", "qwen3_moe", "qwen3_5")]
    + [("qwen3", options) for options in ({"attn": "portable"}, {"compile": True}, {"fp8": True})]
    + [("qwen3", {"ac": {"offload": True}, "fp32_lm_head": True}), ("qwen3_moe", {"experts_backend": "grouped_mm"})],
    ids=str,
)
def test_a_gpu_stays_near_the_cpu(tmp_path, family, options):
    folder = tiny.save(tmp_path, family, **families.FAMILIES[family] | {"head_dim": 32 if "5" in family else 64})
    config = load.load_config(family, folder, 64)
    samples = batch("sft", longest_branch=200)
    model = load.load_model(family, folder, config, torch.device("cuda", 0), TrainerModelConfig(**options))
    reference = for_training(folder)
    assert tiny.relative_error(gradient(model, samples), gradient(reference, samples)) < (
        0.3 if "fp8" in options else 0.15
    )
    assert logprob_gap(model, sample_from(model)) < (0.5 if "fp8" in options else 0.15)
    assert flex.best_backend(model.device, torch.bfloat16, (4, 2, 64, 64), family == "gpt_oss")
