"""`--clean`, a resume and the pruning of checkpoints remove only what ramet wrote, and only once that is safe."""

import json
import shutil

import pytest

import ramet
from ramet.rundir import cleanup
from tests.runs import contents, lines, rl_config, saved_steps, sft_config, source, status, steps

USERS_FILES = ("notes.md", "model/README.md", "model/gguf/model.gguf", "logs/mine.log", "plots/loss.png")


def add_users_files(run, names=USERS_FILES):
    for name in names:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text(f"my {name}")


def test_a_clean_run_that_cannot_take_a_step_leaves_the_earlier_one_as_it_was(model_folder, tmp_path):
    run = ramet.run("rl", rl_config(model_folder, tmp_path, max_steps=1))
    add_users_files(run)
    before = contents(run)
    with pytest.raises((ramet.UserError, ramet.RunError), match=r"The earlier run in .* is as it was"):
        ramet.run("rl", rl_config(model_folder, tmp_path, [source("broken", workers=0)]), clean=True)
    assert {name: data for name, data in contents(run).items() if "failed-clean" not in name} == before
    assert status(run / "logs/failed-clean") == "failed"


def test_clean_and_resume_remove_only_what_ramet_wrote(model_folder, tmp_path):
    run = ramet.run("sft", sft_config(model_folder, tmp_path, max_steps=3))
    add_users_files(run, [*USERS_FILES, "checkpoints/step_3/why.txt"])
    weights = (run / "model/model.safetensors").read_bytes()
    ramet.run("sft", sft_config(model_folder, tmp_path, max_steps=4), resume=True)
    assert (run / "model/model.safetensors").read_bytes() != weights
    assert [(run / name).read_text() for name in USERS_FILES] == [f"my {name}" for name in USERS_FILES]

    ramet.run("sft", sft_config(model_folder, tmp_path, max_steps=2), clean=True)
    assert saved_steps(run) == [2]
    assert len(steps(run)) == 2
    assert json.loads((run / "run.json").read_text())["attempt"] == 1
    mine = {name for name, data in contents(run).items() if data.startswith(b"my ")}
    assert mine == {*USERS_FILES, "superseded/checkpoints/step_3/why.txt"}
    assert not (run / "replaced").exists()
    assert not list(run.glob("logs/attempt-2*"))


def test_files_and_copies_under_names_like_ramets_own_are_kept(model_folder, tmp_path):
    config = sft_config(model_folder, tmp_path, max_steps=1, monitors={"tensorboard": {}})
    run = ramet.run("sft", config)
    mine = ("weights/mine.gguf", "tensorboard/loss.png", "job.sh", "summary.json")
    add_users_files(run, mine)
    shutil.copytree(run / "checkpoints/step_1", run / "checkpoints/step_1-best")
    shutil.copytree(run / "model", run / "exports/step_1-patched")
    best = contents(run / "checkpoints/step_1-best")
    patched = contents(run / "exports/step_1-patched")
    shutil.copytree(run / "model", run / "weights/version_1")
    cleanup.remove_weight_updates(run / "weights")
    assert not (run / "weights/version_1").exists()

    ramet.run("sft", config | {"max_steps": 2}, resume=True)
    assert len(list(run.glob("tensorboard/events.*"))) == 1
    for _ in range(2):
        ramet.run("sft", config, clean=True)
    assert [(run / name).read_text() for name in mine] == [f"my {name}" for name in mine]
    assert contents(run / "superseded/checkpoints/step_1-best") == best
    assert contents(run / "exports/step_1-patched") == patched


def test_a_run_that_a_kill_left_aside_outlasts_another_failed_start(model_folder, tmp_path):
    config = sft_config(model_folder, tmp_path, max_steps=1)
    run = ramet.run("sft", config)
    metrics = lines(run, "metrics")
    cleanup.set_run_aside(run)
    with pytest.raises(ramet.UserError, match="no such file"):
        ramet.run("sft", config | {"data": {"name": str(tmp_path / "absent.jsonl")}}, clean=True)
    assert lines(run / "replaced/run-1", "metrics") == metrics
    ramet.run("sft", config, clean=True)
    assert not (run / "replaced").exists()


@pytest.mark.parametrize(
    ("ckpt", "kept"),
    [
        ({}, [6, 7, 8, 9]),
        ({"interval": 4}, [4, 5, 6, 7, 8, 9]),
        ({"keep_interval": 2, "keep_timed": 1}, [2, 4, 6, 8, 9]),
        ({"keep_last": 2}, [8, 9]),
    ],
)
def test_only_the_last_few_timed_checkpoints_are_kept(model_folder, tmp_path, ckpt, kept):
    config = sft_config(model_folder, tmp_path, max_steps=9, ckpt=ckpt | {"interval_minutes": 1e-12})
    assert saved_steps(ramet.run("sft", config)) == kept
