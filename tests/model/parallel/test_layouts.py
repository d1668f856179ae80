"""Every layout of several ranks trains as one process does. The ranks are real processes, on gloo."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests import tiny
from tests.model.parallel.cases import Case, batch

LAYOUTS = {
    "fsdp2": (2, {"ep": 1}),
    "hsdp2x2": (4, {"dp_replicate": 2, "ep": 1}),
    "ep2": (2, {"ep": 2}),
    "fsdp+ep": (4, {"ep": 2}),
    "hsdp+ep": (4, {"dp_replicate": 2, "ep": 2}),
    "cp2": (2, {"cp": 2, "ep": 1}),
    "cp+ep": (4, {"cp": 2, "ep": 2}),
}
EP_LAYOUTS = ["ep2", "fsdp+ep", "cp+ep"]


def assert_close(actual, expected, tolerance=1e-5):
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        assert np.linalg.norm(actual[name] - value) <= tolerance * np.linalg.norm(value), name


def assert_equals_one_process(run_on, layout, case):
    """Assert that a layout gives one process's gradients and metrics, except for metrics that describe the split.

    Return what the one process observed, and what each rank did.
    """
    count, case.layout = LAYOUTS[layout]
    (expected,) = run_on(1, case)
    on_ranks = run_on(count, case)
    for observed in on_ranks:
        assert_close(observed["grads"][0], expected["grads"][0])
        for key in expected["metrics"][0].keys() - {"tokens/computed", "max_vio/mean"}:
            tolerance = 0 if key.startswith("expert_load/") else 1e-5
            assert observed["metrics"][0][key] == pytest.approx(expected["metrics"][0][key], rel=tolerance, abs=0), key
    return expected, on_ranks


@pytest.mark.parametrize("max_norm", [0.01, 0, None])
@pytest.mark.parametrize("recipe", ["rl", "sft"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_gradient_does_not_depend_on_the_layout(run_on, folders, layout, recipe, max_norm):
    case = Case(folders["even"], recipe, optim={"max_norm": max_norm}, batches=[batch(recipe)])
    expected, on_ranks = assert_equals_one_process(run_on, layout, case)
    applied = np.linalg.norm(np.concatenate([grad.ravel() for grad in on_ranks[0]["grads"][0].values()]))
    assert applied == pytest.approx(max_norm or expected["metrics"][0]["optim/grad_norm"], rel=1e-5)
    assert any(".mlp.gate." in name for name in expected["grads"][0]) == (recipe == "sft"), "RL freezes the router"
    assert on_ranks[0]["share"] == pytest.approx(case.layout.get("dp_replicate", 1) / len(on_ranks), rel=0.01)


@pytest.mark.parametrize("targets", ["self_attn", "experts"])
@pytest.mark.parametrize("recipe", ["rl", "sft"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_lora_on_attention_alone_or_on_experts_alone(run_on, folders, layout, recipe, targets):
    model = {"lora": {"rank": 3, "target_modules": [targets]}}
    case = Case(folders["even"], recipe, model=model, optim={"max_norm": 0.01}, batches=[batch(recipe)])
    expected, _ = assert_equals_one_process(run_on, layout, case)
    assert all(targets in name and np.any(grad) for name, grad in expected["grads"][0].items())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_experts_without_tokens_and_ranks_without_samples(run_on, folders, layout):
    (sample,) = batch("sft", count=1)
    targets = sample.targets[:1]
    targets["index"] = 2
    case = Case(folders["even"], batches=[[replace(sample, token_ids=np.array([5, 6, 7]), targets=targets)]])
    expected, _ = assert_equals_one_process(run_on, layout, case)
    assert sum(not np.any(grad) for grad in expected["grads"][0]["model.layers.0.mlp.experts.down_proj"]) >= 4


@pytest.mark.parametrize("model", ["uneven", "sinks"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_tied_weights_uneven_shards_and_sinks_right_after_validation(run_on, folders, layout, model):
    case = Case(folders[model], model={"ac": {"freq": 2}}, batches=[batch("sft")], validate=True)
    expected, on_ranks = assert_equals_one_process(run_on, layout, case)
    assert on_ranks[-1]["scores"] == pytest.approx(expected["scores"], rel=1e-5)
    assert ("lm_head.weight" in on_ranks[0]["grads"][0]) == (model != "uneven")


@pytest.mark.parametrize("recipe", ["rl", "sft"])
def test_bf16_compute_on_fp32_shards_stays_near_fp32(run_on, folders, recipe):
    model = {"force_balanced_routing": True}  # Rounding must not send a token to another expert.
    layout = {"ep": 2}
    case = Case(folders["even"], recipe, layout, model, batches=[batch(recipe, count=1, longest_branch=30)])
    grads = run_on(2, replace(case, compute_dtype=torch.bfloat16))[0]["grads"][0]
    assert all(grad.dtype == np.float32 for grad in grads.values())
    assert_close(grads, run_on(1, case)[0]["grads"][0], tolerance=0.1)


def test_more_context_ranks_than_key_heads_on_a_dense_model(run_on, folders, monkeypatch):
    monkeypatch.setitem(LAYOUTS, "cp4", (4, {"cp": 4}))
    assert_equals_one_process(run_on, "cp4", Case(folders["dense"], "rl", batches=[batch("rl")]))


@pytest.mark.parametrize("layout", EP_LAYOUTS)
def test_replayed_routes_give_the_same_gradient_under_expert_parallelism(run_on, folders, layout):
    samples = batch("rl")
    for sample in samples:
        first = (sample.token_ids[:, None] + np.arange(2)) % 7  # [N, layers]
        sample.routes = np.stack([first, first + 1], axis=-1).astype(np.int16)
    assert_equals_one_process(run_on, layout, Case(folders["even"], "rl", model={"ac": {}}, batches=[samples]))


@pytest.mark.parametrize("layout", ["fsdp2", "hsdp2x2", "fsdp+ep"])
def test_a_nan_on_one_rank_changes_no_weight_on_any(run_on, folders, layout):
    count, degrees = LAYOUTS[layout]
    for observed in run_on(count, Case(folders["even"], layout=degrees, batches=[batch("sft")], nan_rank=1)):
        assert observed["metrics"][0]["optim/skipped"] == 1
        assert_close(observed["after"], observed["before"], tolerance=0)


def change(observed, start=None):
    """Return how far each weight has moved since the beginning of this case, or of the case `start`."""
    return {name: weight - (start or observed)["before"][name] for name, weight in observed["after"].items()}


@pytest.mark.parametrize("layout", ["fsdp2", "ep2", "hsdp2x2", "fsdp+ep", "fsdp4"])
def test_muon_updates_as_on_one_rank(run_on, folders, layout):
    count, degrees = LAYOUTS.get(layout, (4, {"ep": 1}))
    case = Case(folders["uneven"], layout=degrees, optim={"type": "muon"}, batches=[batch("sft", 0), batch("sft", 1)])
    assert_close(change(run_on(count, case)[-1]), change(run_on(1, case)[0]), tolerance=1e-3)


@pytest.mark.parametrize(("optimizer", "offload"), [("adamw", False), ("muon", True)])
def test_a_checkpoint_of_two_ranks_resumes_on_two_four_or_one(run_on, folders, tmp_path, optimizer, offload):
    batches = [batch("sft", seed) for seed in range(4)]
    case = Case(folders["uneven"], layout={"ep": 2}, model={"optim_cpu_offload": offload}, optim={"type": optimizer})
    whole = run_on(2, replace(case, model={}, batches=batches))[0]
    run_on(2, replace(case, batches=batches[:2], save=tmp_path, validate=True))
    for count, tolerance in ((2, 0), (4, 1e-3), (1, 1e-3)):
        resumed = run_on(count, replace(case, batches=batches[2:], resume=tmp_path))[0]
        assert_close(change(resumed, start=whole), change(whole), tolerance)
        for ours, theirs in zip(resumed["metrics"], whole["metrics"][2:], strict=True):
            assert ours["loss/mean"] == pytest.approx(theirs["loss/mean"], rel=1e-5)


@pytest.mark.parametrize("model", [{}, {"lora": {"rank": 3}}], ids=["full", "lora"])
def test_a_sharded_export_has_the_original_names_and_the_trained_logits(run_on, folders, tmp_path, model):
    case = Case(folders["uneven"], layout={"ep": 2}, model=model, batches=[batch("sft")], export=tmp_path / "four")
    run_on(4, case)
    run_on(1, replace(case, export=tmp_path / "one"))
    names = {name for file in (tmp_path / "four").glob("model*.safetensors") for name in load_file(file)}
    assert names == load_file(folders["uneven"] / "model.safetensors").keys()
    tokens = torch.arange(20)[None]
    four, one, base = (
        tiny.hf_model(path)(tokens).logits for path in (tmp_path / "four", tmp_path / "one", case.folder)
    )
    assert tiny.relative_error(four, one) < 1e-4 < 1e-2 < tiny.relative_error(four, base)
