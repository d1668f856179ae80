"""Saves that fail, checkpoints that are damaged, and the ways to resume."""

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
from ramet.runtime import async_session
from ramet.sample.engine.core import Engine
from ramet.train import checkpoint_writer
from ramet.train.trainer import ForestTrainer
from tests.runs import lines, rl_config, same_weights, source, status, steps


def sft_config(model, folder, name="run", **more):
    data = {"type": "fake", "size": 40, "batch_size": 2, "seq_len": 20}
    places = {"output_dir": str(folder), "run": {"name": name}, "model": {"name": str(model)}}
    return places | {"data": data, "optim": {"lr": 1e-2}, "max_steps": 6, "ckpt": {"interval": 2}} | more


@pytest.fixture(scope="module")
def whole(tiny_folder, tmp_path_factory):
    """A run that nothing befell."""
    return ramet.run("sft", sft_config(tiny_folder(), tmp_path_factory.mktemp("whole")))


@pytest.fixture
def config(model_folder, tmp_path):
    return sft_config(model_folder, tmp_path)


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def saved(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def losses(run):
    return [line["loss/mean"] for line in steps(run)]


def fail_while(monkeypatch, failing, owner, name, error=errno.ENOSPC):
    real = getattr(owner, name)

    def stand_in(*arguments, **options):
        if failing(*arguments):
            raise OSError(error, os.strerror(error))
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, stand_in)


STAGES = {
    "flushing the metrics": (json_lines, "fsync_path"),
    "making the folder": (async_session, "new_draft_folder"),
    "the tokenizer": (export, "write_checkpoint_metadata"),
    "a tensor": (torch, "save"),
    "the tensors' metadata": (filesystem._FileSystemWriter, "finish"),
    "a checksum": (checkpoint_writer, "checksum"),
    "the state": (async_session, "write_state"),
    "the flush": (durable, "fsync_path"),
    "the rename": (Path, "rename"),
}


@pytest.mark.parametrize("error", [errno.ENOSPC, errno.EIO])
@pytest.mark.parametrize("stage", STAGES)
def test_a_failure_at_any_stage_leaves_the_previous_checkpoint_whole(
    config, whole, tmp_path, monkeypatch, capsys, stage, error
):
    config["ckpt"]["keep_last"], run = 1, tmp_path / "run"
    with monkeypatch.context() as patch, pytest.raises(ramet.RunError) as raised:
        fail_while(
            patch,
            lambda *_: (run / "checkpoints/step_2").exists() and "run.json" not in str(_[0]),
            *STAGES[stage],
            error,
        )
        ramet.run("sft", config)
    assert f"step_6 could not be written: [Errno {error}] {os.strerror(error)}" in str(raised.value)
    assert "step_4 could not be written" in capsys.readouterr().out
    assert status(run) == "failed" and saved(run) == ["step_2"]
    assert same_weights(ramet.run("sft", config, resume=True), whole) and losses(run) == losses(whole)


def test_a_run_outlasts_a_passing_failure_and_ends_at_the_third_in_a_row(config, whole, monkeypatch):
    config["ckpt"], doomed = {"interval": 1}, {1, 2, 4, 5}
    fail_while(monkeypatch, lambda folder: int(folder.name[5:]) in doomed, async_session, "new_draft_folder")
    assert saved(run := ramet.run("sft", config)) == ["step_3", "step_6"] and same_weights(run, whole)
    doomed.add(3)
    with pytest.raises(ramet.RunError, match="step_3 could not be written"):
        ramet.run("sft", config, clean=True)


def test_a_sampler_that_crashes_loses_no_step(model_folder, tmp_path, monkeypatch):
    step = Engine.step
    monkeypatch.setattr(Engine, "step", lambda self: step(self) if self.version < 2 else 1 / 0)
    with pytest.raises(ramet.RunError, match="ZeroDivisionError"):
        ramet.run("rl", rl_config(model_folder, tmp_path, [source("letters", workers=0)]))
    assert saved(tmp_path / "run") == ["step_2"]


def test_of_several_resume_switches_the_last_counts():
    arguments = ["--resume", "20", "@", "rl.toml", "--resume"]
    assert main._pop_resume_value(arguments) is True and arguments == ["--resume", "@", "rl.toml", "--resume"]


@pytest.mark.parametrize("room", [2**40, 0])
def test_training_goes_on_while_a_copy_is_written(config, whole, monkeypatch, room):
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
    monkeypatch.setattr(checkpoint_writer, "free_host_memory", lambda: room)
    run = ramet.run("sft", config)
    assert updates_when_written == [4 if room else 2]
    assert same_weights(ramet.run("sft", config, resume=2), whole) and losses(run) == losses(whole)


@pytest.mark.skipif(bool(subprocess.run(["sh", "-c", "unshare -rm true"]).returncode), reason="cannot mount a disk")
def test_a_disk_that_really_fills_up(model_folder, tmp_path):
    program = [sys.executable, "-m", "tests.faults.full_disk", model_folder, tmp_path]
    subprocess.run(["unshare", "-rm", *program], check=True)


def test_any_damage_is_named_and_the_checkpoint_before_is_offered(config, run, whole):
    chance, last = random.Random(0), run / "checkpoints/step_6"
    for file in sorted(file for file in last.rglob("*") if file.is_file()):
        content = file.read_bytes()
        place = chance.choice([place for place, byte in enumerate(content) if chr(byte).isdigit()] or [0])
        for damaged in (None, content[:-2], content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]):
            file.unlink() if damaged is None else file.write_bytes(damaged)
            with pytest.raises(ramet.UserError, match=rf"(?s)step_6 is damaged: \S*{file.name} .*--resume 4"):
                verified_state(last)
        file.write_bytes(content)
    (tensors := last / "tensors/__0_0.distcp").write_bytes(tensors.read_bytes()[::-1])
    for attempt in ({}, {"run": {"name": "other"}, "model": {"name": str(last)}}):
        with pytest.raises(ramet.UserError, match="step_6 is damaged"):
            ramet.run("sft", config | attempt, resume=True)
    assert status(run) == "done" and same_weights(ramet.run("sft", config, resume=4), whole)


class Planted:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return os.mkdir, (self.marker,)


@pytest.mark.parametrize("where", [".metadata", "__0_0.distcp"])
def test_loading_unpickles_nothing_but_what_a_checkpoint_needs(tmp_path, monkeypatch, where):
    planted, weights = Planted(str(tmp_path / "ran")), {"weight": torch.ones(2)}
    with monkeypatch.context() as patch:
        save = torch.save
        patch.setattr(torch, "save", lambda tensor, stream: save(planted, stream))
        tensor_store.save(tmp_path / "foreign", weights)
    if where == ".metadata":
        (tmp_path / "foreign/tensors/.metadata").write_bytes(pickle.dumps(planted))
    with pytest.raises(ramet.UserError, match=r"mkdir|posix"):
        tensor_store.load_into(tmp_path / "foreign", weights)
    assert not (tmp_path / "ran").exists()


def test_a_resume_from_an_earlier_step_keeps_the_later_checkpoints_aside(config, run, whole):
    with pytest.raises(ramet.UserError, match=r"no checkpoint at step 3. It has: \[2, 4, 6\]"):
        ramet.run("sft", config, resume=3)
    ramet.run("sft", config | {"max_steps": 3, "optim": {"lr": 1e-3}}, resume=2)
    assert saved(run) == ["step_2", "step_3"] and [line["optim/lr"] for line in steps(run)] == [1e-2, 1e-2, 1e-3]
    (aside,) = run.glob("superseded/*/step_4")
    again = ramet.run("sft", config | {"run": {"name": "again"}}, resume=aside)
    assert same_weights(again, whole) and losses(again) == losses(whole)[4:]


def test_a_refused_resume_puts_the_later_checkpoints_back(model_folder, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"text": "some text"}\n' * 20)
    config = sft_config(model_folder, tmp_path, data={"name": str(rows), "batch_size": 2, "seq_len": 20})
    run = ramet.run("sft", config)
    rows.write_text('{"text": "other text"}\n' * 20)
    with pytest.raises(ramet.UserError, match="has changed"):
        ramet.run("sft", config, resume=2)
    assert saved(run) == ["step_2", "step_4", "step_6"] and status(run) == "done"


def test_a_resume_from_another_run_takes_its_history_and_leaves_it_alone(config, whole, tmp_path):
    before = {file: file.read_bytes() for file in whole.rglob("*") if file.is_file()}
    (file := tmp_path / "sft.json").write_text(json.dumps(config))
    for flags in (["--max_steps", "4"], []):  # the second time, it must not go back to step 2
        main._dispatch(["sft", "--resume", str(whole / "checkpoints/step_2"), "@", str(file), *flags])
    run = tmp_path / "run"
    assert same_weights(run, whole) and losses(run) == losses(whole) and not list(run.glob("logs/*rewound*"))
    assert lines(run, "metrics")[:2] == lines(whole, "metrics")[:2]
    assert before == {file: file.read_bytes() for file in whole.rglob("*") if file.is_file()}
    refusals = {
        "checkpoints of its own": (config, whole / "checkpoints/step_4"),
        "seed: 0 -> 1": (config | {"seed": 1, "run": {"name": "new"}}, whole),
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
