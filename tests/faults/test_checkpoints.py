"""A failed save or a damaged checkpoint never costs the checkpoint before it, and every way to resume works."""

import errno
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch.distributed.checkpoint import filesystem

import ramet
from ramet.checkpoint.folder import verified_state
from ramet.cli import main
from ramet.files import durable
from ramet.model import tensor_store
from ramet.model.hf import export
from ramet.rundir import json_lines
from ramet.runtime import saves
from ramet.sample.engine.core import Engine
from ramet.train import checkpoint_writer
from ramet.train.trainer import ForestTrainer
from tests.runs import contents, lines, losses, rl_config, same_weights, saved_steps, sft_config, source, status, steps


def six_step_config(model, folder):
    return sft_config(model, folder, max_steps=6, ckpt={"interval": 2})


@pytest.fixture(scope="module")
def undisturbed(tiny_folder, tmp_path_factory):
    """Return a finished run without faults, for the others to be compared with."""
    return ramet.run("sft", six_step_config(tiny_folder(), tmp_path_factory.mktemp("undisturbed")))


@pytest.fixture
def config(model_folder, tmp_path):
    return six_step_config(model_folder, tmp_path)


@pytest.fixture
def run(undisturbed, tmp_path):
    """Return a copy of the undisturbed run, in the place that `config` names."""
    return shutil.copytree(undisturbed, tmp_path / "run")


def fail_while(monkeypatch, failing, owner, name, error=errno.ENOSPC):
    """Make `owner.name` raise that OS error whenever `failing` returns true for its arguments."""
    real = getattr(owner, name)

    def stand_in(*arguments, **options):
        if failing(*arguments):
            raise OSError(error, os.strerror(error))
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, stand_in)


STAGES = {
    "flushing the metrics": (json_lines, "fsync_path"),
    "making the folder": (saves, "new_draft_folder"),
    "the tokenizer": (export, "write_checkpoint_metadata"),
    "a tensor": (torch, "save"),
    "the tensors' metadata": (filesystem._FileSystemWriter, "finish"),
    "a checksum": (checkpoint_writer, "checksum"),
    "the state": (saves, "write_state"),
    "the flush": (durable, "fsync_path"),
    "the rename": (Path, "rename"),
}


@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EIO])
@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_at_any_stage_leaves_the_previous_checkpoint_whole(
    config, undisturbed, tmp_path, monkeypatch, capsys, stage, error
):
    config["ckpt"]["keep_last"] = 1
    run = tmp_path / "run"

    def is_after_the_first_checkpoint(first_argument, *_):
        return (run / "checkpoints/step_2").exists() and "run.json" not in str(first_argument)

    with monkeypatch.context() as patch, pytest.raises(ramet.RunError) as raised:
        fail_while(patch, is_after_the_first_checkpoint, *STAGES[stage], error)
        ramet.run("sft", config)
    assert f"step_6 could not be written: [Errno {error}] {os.strerror(error)}" in str(raised.value)
    assert "step_4 could not be written" in capsys.readouterr().out
    assert status(run) == "failed"
    assert saved_steps(run) == [2]
    assert same_weights(ramet.run("sft", config, resume=True), undisturbed)
    assert losses(run) == losses(undisturbed)


def test_a_run_outlasts_a_passing_failure_and_ends_at_the_third_in_a_row(config, undisturbed, monkeypatch):
    config["ckpt"] = {"interval": 1}
    failing_steps = {1, 2, 4, 5}

    def is_failing(folder):
        return int(folder.name.removeprefix("step_")) in failing_steps

    fail_while(monkeypatch, is_failing, saves, "new_draft_folder")
    run = ramet.run("sft", config)
    assert saved_steps(run) == [3, 6]
    assert same_weights(run, undisturbed)
    failing_steps.add(3)
    with pytest.raises(ramet.RunError, match="step_3 could not be written"):
        ramet.run("sft", config, clean=True)


def test_a_sampler_that_crashes_loses_no_step(model_folder, tmp_path, monkeypatch):
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: step(self) if self.version < 2 else 1 / 0)
    with pytest.raises(ramet.RunError, match="ZeroDivisionError"):
        ramet.run("rl", rl_config(model_folder, tmp_path, [source("letters", workers=0)]))
    assert saved_steps(tmp_path / "run") == [2]


def test_of_several_resume_switches_the_last_counts():
    arguments = ["--resume", "20", "@", "rl.toml", "--resume"]
    assert main._pop_resume_value(arguments) is True
    assert arguments == ["--resume", "@", "rl.toml", "--resume"]


@pytest.mark.parametrize("free_memory", [2**40, 0])
def test_training_goes_on_while_a_copy_is_written(config, undisturbed, monkeypatch, free_memory):
    save = tensor_store.save
    optim_step = ForestTrainer.optim_step
    updates = []
    fourth_step_done = threading.Event()
    updates_when_written = []

    def held_save(folder, *rest):
        if "step_2" in folder.name:
            if threading.current_thread().name.startswith("checkpoint"):
                assert fourth_step_done.wait(60)
            updates_when_written.append(len(updates))
        save(folder, *rest)

    def counted_step(self, lr):
        updates.append(optim_step(self, lr))
        if len(updates) == 4:
            fourth_step_done.set()
        return updates[-1]

    monkeypatch.setattr(tensor_store, "save", held_save)
    monkeypatch.setattr(ForestTrainer, "optim_step", counted_step)
    monkeypatch.setattr(checkpoint_writer, "free_host_memory", lambda: free_memory)
    run = ramet.run("sft", config)
    assert updates_when_written == [4 if free_memory else 2]
    assert same_weights(ramet.run("sft", config, resume=2), undisturbed)
    assert losses(run) == losses(undisturbed)


@pytest.mark.skipif(bool(subprocess.run(["sh", "-c", "unshare -rm true"]).returncode), reason="cannot mount a disk")
def test_a_disk_that_really_fills_up(model_folder, tmp_path):
    program = [sys.executable, "-m", "tests.faults.full_disk", model_folder, tmp_path]
    subprocess.run(["unshare", "-rm", *program], check=True)


def test_any_damage_is_named_and_the_checkpoint_before_is_offered(config, run, undisturbed):
    rng = random.Random(0)
    last = run / "checkpoints/step_6"
    for file in sorted(file for file in last.rglob("*") if file.is_file()):
        content = file.read_bytes()
        # A changed digit leaves a JSON file valid, so that only its checksum can tell.
        digit_positions = [position for position, byte in enumerate(content) if chr(byte).isdigit()]
        one_bit_flipped = bytearray(content)
        one_bit_flipped[rng.choice(digit_positions or [0])] ^= 1
        for damaged in (None, content[:-2], one_bit_flipped):
            if damaged is None:
                file.unlink()
            else:
                file.write_bytes(damaged)
            with pytest.raises(ramet.UserError, match=rf"(?s)step_6 is damaged: \S*{file.name} .*--resume 4"):
                verified_state(last)
        file.write_bytes(content)

    tensors = last / "tensors/__0_0.distcp"
    tensors.write_bytes(tensors.read_bytes()[::-1])
    for attempt in ({}, {"run": {"name": "other"}, "model": {"name": str(last)}}):
        with pytest.raises(ramet.UserError, match="step_6 is damaged"):
            ramet.run("sft", config | attempt, resume=True)
    assert status(run) == "done"
    assert same_weights(ramet.run("sft", config, resume=4), undisturbed)


class CodeInAPickle:
    """An object that creates a folder when it is unpickled."""

    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (self.marker,)


@pytest.mark.parametrize("where", [".metadata", "__0_0.distcp"])
def test_loading_unpickles_nothing_but_what_a_checkpoint_needs(tmp_path, monkeypatch, where):
    planted = CodeInAPickle(str(tmp_path / "ran"))
    weights = {"weight": torch.ones(2)}
    with monkeypatch.context() as patch:
        save = torch.save
        patch.setattr(torch, "save", lambda tensor, stream: save(planted, stream))
        tensor_store.save(tmp_path / "foreign", weights)
    if where == ".metadata":
        (tmp_path / "foreign/tensors/.metadata").write_bytes(pickle.dumps(planted))
    with pytest.raises(ramet.UserError, match=r"mkdir|posix"):
        tensor_store.load_into(tmp_path / "foreign", weights)
    assert not (tmp_path / "ran").exists()


def test_a_resume_from_an_earlier_step_keeps_the_later_checkpoints_aside(config, run, undisturbed):
    with pytest.raises(ramet.UserError, match=r"no checkpoint at step 3. It has: \[2, 4, 6\]"):
        ramet.run("sft", config, resume=3)
    ramet.run("sft", config | {"max_steps": 3, "optim": {"lr": 1e-3}}, resume=2)
    assert saved_steps(run) == [2, 3]
    assert [line["optim/lr"] for line in steps(run)] == [1e-2, 1e-2, 1e-3]
    (aside,) = run.glob("superseded/*/step_4")
    again = ramet.run("sft", config | {"run": {"name": "again"}}, resume=aside)
    assert same_weights(again, undisturbed)
    assert losses(again) == losses(undisturbed)[4:]


def test_a_refused_resume_puts_the_later_checkpoints_back(config, tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"text": "some text"}\n' * 20)
    config["data"] = {"name": str(rows), "batch_size": 2, "seq_len": 20}
    run = ramet.run("sft", config)
    rows.write_text('{"text": "other text"}\n' * 20)
    with pytest.raises(ramet.UserError, match="has changed"):
        ramet.run("sft", config, resume=2)
    assert saved_steps(run) == [2, 4, 6]
    assert status(run) == "done"


def test_a_resume_from_another_run_takes_its_history_and_leaves_it_alone(config, undisturbed, tmp_path):
    before = contents(undisturbed)
    file = tmp_path / "sft.json"
    file.write_text(json.dumps(config))
    for flags in (["--max_steps", "4"], []):  # The second time, the run must not go back to step 2.
        main._dispatch(["sft", "--resume", str(undisturbed / "checkpoints/step_2"), "@", str(file), *flags])
    run = tmp_path / "run"
    assert same_weights(run, undisturbed)
    assert losses(run) == losses(undisturbed)
    assert not list(run.glob("logs/*rewound*"))
    assert lines(run, "metrics")[:2] == lines(undisturbed, "metrics")[:2]
    assert before == contents(undisturbed)
    refusals = {
        "checkpoints of its own": (config, undisturbed / "checkpoints/step_4"),
        "seed: 0 -> 1": (config | {"seed": 1, "run": {"name": "new"}}, undisturbed),
        "is none of them": (config | {"run": {"name": "new"}}, tmp_path),
    }
    for cause, (refused, origin) in refusals.items():
        with pytest.raises(ramet.UserError, match=cause):
            ramet.run("sft", refused, resume=origin)
    assert not (tmp_path / "new").exists()


def test_what_a_kill_leaves_of_a_new_run_is_no_obstacle(config, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/.run.json.draft").write_text("{")
    assert status(ramet.run("sft", config, resume=True)) == "done"
