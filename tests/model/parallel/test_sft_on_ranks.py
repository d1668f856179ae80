"""Whole runs of `ramet sft` on several ranks, and the layouts that a dry run refuses."""

import threading

import psutil
import pytest

import ramet
from ramet.config.loader import load_dict
from ramet.config.schemas import SFTConfig
from ramet.recipes.launch import launch
from tests import tiny
from tests.runs import lines, status, steps
from tests.servers import until


def sft_config(folder, tmp_path, ranks, name="run", **model):
    data = {"type": "fake", "size": 12, "batch_size": 3, "seq_len": 21}
    return {
        "output_dir": str(tmp_path),
        "run": {"name": name},
        "model": {"name": str(folder)} | model,
        "deployment": {"num_train_gpus": ranks},
        "optim": {"lr": 1e-3},
        "data": data,
        "val": {"interval": 2, "data": data | {"size": 2}},
    }


def test_a_run_on_two_ranks_resumes_on_one_and_equals_a_run_on_one(folders, tmp_path):
    alone = ramet.run("sft", sft_config(folders["even"], tmp_path, 1, "alone"))
    run = ramet.run("sft", sft_config(folders["even"], tmp_path, 2) | {"max_steps": 2})
    exported = tiny.hf_model(run / "model").state_dict()
    saved = tiny.ramet_model(run / "checkpoints/step_2").hf_model.state_dict()
    assert all(tensor.equal(saved[name]) for name, tensor in exported.items())
    ramet.run("sft", sft_config(folders["even"], tmp_path, 1), resume=True)
    for key in ("loss/mean", "optim/grad_norm", "val/loss", "expert_load/cv/mean"):
        ours, theirs = ([line[key] for line in lines(each, "metrics") if key in line] for each in (run, alone))
        assert len(ours) >= 3 and ours == pytest.approx(theirs, rel=1e-5)


def test_a_dead_rank_ends_the_run_by_name_and_leaves_no_process(folders, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    started = []

    def kill_rank_one():
        until(lambda: (tmp_path / "run/metrics.jsonl").exists() and steps(tmp_path / "run"), seconds=600)
        started.extend(set(psutil.Process().children(recursive=True)) - before)
        next(process for process in started if process.environ().get("RANK") == "1").kill()

    threading.Thread(target=kill_rank_one, daemon=True).start()
    with pytest.raises(ramet.RunError, match=r"rank 1 died.*rank-1\.log"):
        ramet.run("sft", sft_config(folders["even"], tmp_path, 2) | {"max_steps": 100_000})
    assert status(tmp_path / "run") == "failed" and not psutil.wait_procs(started, timeout=120)[1]


@pytest.mark.parametrize(
    ("model", "ranks", "layout", "numbers"),
    [
        ("even", 4, {"dp_replicate": 3}, r"dp_replicate \(3\) must divide the trainer's devices \(4\)"),
        ("even", 4, {"dp_replicate": 2, "ep": 4}, r"ep \(4\) must divide the shard group \(2\)"),
        ("even", 6, {"ep": 3}, r"ep \(3\) must divide the model's experts \(8\)"),
        ("even", 8, {"cp": 8}, r"cp \(8\) must divide the model's attention heads \(4\)"),
        ("even", 1, {"cp": 2}, r"cp \(2\) must divide the shard group \(1\)"),
        ("dense", 2, {"ep": 2}, "has no experts"),
    ],
)
def test_a_dry_run_refuses_an_impossible_layout(folders, tmp_path, model, ranks, layout, numbers):
    config = load_dict(SFTConfig, sft_config(folders[model], tmp_path, ranks, **layout))
    with pytest.raises(ramet.UserError, match=numbers):
        launch("sft", config, resume=False, clean=False, dry_run=True)
