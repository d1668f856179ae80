"""Whatever ends a run, its finished steps are saved, and a resume ends with the weights of an undisturbed run."""

import asyncio
import errno
import json
import os
import re
import signal
import sys
import time
import weakref
from types import SimpleNamespace

import pytest
import torch

import ramet
from ramet.checkpoint.folder import list_checkpoints, verified_state
from ramet.config.loader import load_dict
from ramet.config.schemas import RLConfig, SFTConfig
from ramet.model import tensor_store
from ramet.model.hf import export
from ramet.recipes.sft import Validation
from ramet.recipes.supervision import out_of_memory_message
from ramet.runtime.worker import ModelWorker
from ramet.runtime.worker_group import RankWorkers
from ramet.sample.engine.core import Engine
from ramet.sample.engine.embedded import EmbeddedSampler
from ramet.system import signals as stopping
from ramet.train import optimizers, trainer
from ramet.train.trainer import ForestTrainer
from ramet.train.updater import Updater
from tests.runs import lines, rl_config, same_weights, source, status, steps


def sft_config(model, folder, **more):
    data = {"type": "fake", "size": 40, "batch_size": 2, "seq_len": 20}
    return {
        "output_dir": str(folder),
        "run": {"name": "run"},
        "model": {"name": str(model)},
        "data": data,
        "val": {"interval": 2, "data": data | {"size": 2}},
        "optim": {"lr": 1e-2},
        "max_steps": 4,
    } | more


@pytest.fixture(scope="module")
def whole(tiny_folder, tmp_path_factory):
    return ramet.run("sft", sft_config(tiny_folder(), tmp_path_factory.mktemp("whole")))


@pytest.fixture
def config(model_folder, tmp_path):
    return sft_config(model_folder, tmp_path)


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def exhaust_memory(*_):
    torch.empty(2**60, dtype=torch.uint8)


def before_call(monkeypatch, owner, name, number, act):
    """Run `act` before that call of the function, counted from 1."""
    real = getattr(owner, name)
    calls = []

    def stand_in(*arguments, **options):
        calls.append(None)
        if len(calls) == number:
            act()
        return real(*arguments, **options)

    monkeypatch.setattr(owner, name, stand_in)


def saved(run):
    return list(list_checkpoints(run))


def assert_resumes_to(whole, config):
    run = ramet.run("sft", config, resume=True)
    assert same_weights(run, whole)
    for key in ("loss/mean", "val/loss"):
        ours, theirs = ([(x["step"], x[key]) for x in lines(each, "metrics") if key in x] for each in (run, whole))
        assert ours == theirs


@pytest.mark.parametrize(
    ("owner", "name", "call", "activity", "finished"),
    [
        (trainer, "score_forest", 4, "training step 4", 3),
        (trainer, "clip_gradient", 2, "training step 2", 1),
        (Updater, "_step", 4, "training step 4", 3),
        (ModelWorker, "score", 2, "validating", 2),
        (export, "export", 1, "exporting", 4),
    ],
)
def test_running_out_of_memory_loses_no_step(config, run, whole, monkeypatch, owner, name, call, activity, finished):
    before_call(monkeypatch, owner, name, call, exhaust_memory)
    with pytest.raises(ramet.RunError, match=rf"(?s)out of memory while {activity}.*steps up to {finished} are saved"):
        ramet.run("sft", config)
    assert status(run) == "failed" and saved(run) == [finished]
    assert_resumes_to(whole, config)


def test_every_key_in_the_advice_can_be_set(model_folder, tmp_path):
    for schema, data in (
        (SFTConfig, sft_config(model_folder, tmp_path)),
        (RLConfig, rl_config(model_folder, tmp_path)),
    ):
        advice = out_of_memory_message(MemoryError(), "training", load_dict(schema, data))
        keys = re.findall(r"\b[a-z]+(?:[._][a-z]+)+", advice)
        assert len(keys) >= 5
        for key in keys:
            changed = place = json.loads(json.dumps(data))
            *tables, last = key.split(".")
            for table in tables:
                place = place.setdefault(table, {})
            place[last] = {"optim_cpu_offload": True, "num_train_gpus": 1}.get(last, 512)
            load_dict(schema, changed)


def test_the_failed_step_is_freed_before_the_save(config, monkeypatch):
    activations = []
    alive_at_the_save = []

    def fail():
        activation = torch.ones(8)
        activations.append(weakref.ref(activation))
        raise torch.OutOfMemoryError("CUDA out of memory.")

    before_call(monkeypatch, trainer, "score_forest", 2, fail)
    before_call(monkeypatch, tensor_store, "save", 1, lambda: alive_at_the_save.append(activations[0]() is not None))
    with pytest.raises(ramet.RunError, match="out of memory"):
        ramet.run("sft", config)
    assert alive_at_the_save == [False]


def test_a_checkpoint_is_written_without_a_copy_if_that_does_not_fit(config, run, monkeypatch):
    monkeypatch.setattr(tensor_store, "host_copy", exhaust_memory)
    assert saved(ramet.run("sft", config | {"ckpt": {"interval": 1}})) == [1, 2, 3, 4]


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_half_updated_weights_are_never_saved(config, run, monkeypatch, capsys, optimizer):
    config |= {"optim": {"type": optimizer}, "ckpt": {"interval": 2}}

    def sabotage():
        if optimizer == "muon":
            before_call(monkeypatch, optimizers, "orthogonalise", 4, exhaust_memory)
        else:
            fused = torch._fused_adamw_
            monkeypatch.setattr(torch, "_fused_adamw_", lambda *a, **k: exhaust_memory(fused(*a, **k)))

    before_call(monkeypatch, ForestTrainer, "forward_backward", 4, sabotage)
    with pytest.raises(ramet.RunError, match="steps up to 2 are saved"):
        ramet.run("sft", config)
    assert saved(run) == [2] and "the weights are those of no step" in capsys.readouterr().out


def test_any_exception_saves_and_reaches_the_caller_escaped(config, run, monkeypatch):
    before_call(monkeypatch, trainer, "score_forest", 2, lambda: sys.exit("\x1b[2J"))
    with pytest.raises(ramet.RunError, match=r"SystemExit: \\x1b\[2J") as raised:
        ramet.run("sft", config)
    assert raised.value.__suppress_context__ and raised.value.__cause__ is None
    assert status(run) == "failed" and saved(run) == [1]


@pytest.mark.parametrize("moment", ["publishing", "training"])
def test_a_sampler_that_fails_beside_a_step_keeps_that_step(model_folder, tmp_path, monkeypatch, moment):
    def config(name):
        return rl_config(model_folder, tmp_path, [source("letters", workers=0)], name, deterministic=True)

    whole = ramet.run("rl", config("whole"))
    with monkeypatch.context() as patch, pytest.raises(ramet.RunError, match="kv_cache_tokens"):
        if moment == "publishing":
            publish = Engine.publish
            patch.setattr(Engine, "publish", lambda self, v: exhaust_memory() if v == 2 else publish(self, v))
        else:
            serve = EmbeddedSampler.serve
            stepping = []

            async def serve_until_the_step(self):
                serving = asyncio.create_task(serve(self))
                while not stepping:
                    await asyncio.sleep(0.001)
                serving.cancel()
                stepping.clear()
                raise MemoryError

            def hold_the_step():
                stepping.append(True)
                while stepping:
                    time.sleep(0.001)

            patch.setattr(EmbeddedSampler, "serve", serve_until_the_step)
            before_call(patch, ForestTrainer, "forward_backward", 2, hold_the_step)
        ramet.run("rl", config("run"))
    assert saved(tmp_path / "run") == [2]
    run = ramet.run("rl", config("run"), resume=True)
    assert same_weights(run, whole) and [line["step"] for line in steps(run)] == [1, 2, 3]


@pytest.mark.parametrize(
    "signals",
    [
        [signal.SIGHUP, signal.SIGHUP, signal.SIGTERM],
        [signal.SIGINT, signal.SIGHUP],
        [signal.SIGXCPU, signal.SIGXCPU],
        [signal.SIGUSR1],
    ],
)
def test_a_signal_saves_and_stops(config, run, monkeypatch, signals):
    def send():
        for kind in signals:
            os.kill(os.getpid(), kind)
            time.sleep(2 * stopping.ECHO_SECONDS)

    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under `nohup`.
    before_call(monkeypatch, ForestTrainer, "forward_backward", 3, send)
    try:
        ramet.run("sft", config)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert status(run) == "stopped" and saved(run) == [3]


def test_only_a_second_request_ends_the_process_at_once(monkeypatch):
    exits = []
    monkeypatch.setattr(os, "_exit", exits.append)
    with stopping.Stop() as stop:
        signal.raise_signal(signal.SIGUSR1)
        with monkeypatch.context() as patch:  # `timeout` sends its signal to the command, and then to its group.
            patch.setattr(stopping, "time", SimpleNamespace(sleep=lambda _: signal.raise_signal(signal.SIGTERM)))
            signal.raise_signal(signal.SIGTERM)
        assert stop.requested and not exits
        signal.raise_signal(signal.SIGINT)
    assert exits == [130]


def test_an_ignored_hang_up_stays_ignored():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stopping.Stop() as stop:
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert not stop.requested


def test_a_run_in_a_program_whose_output_fails_goes_to_its_end(config, whole, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        run = ramet.run("sft", config)
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):  # The program's own writes are as they were.
            full.buffer.raw.write(b"text")
    assert status(run) == "done" and same_weights(run, whole)


@pytest.mark.parametrize(("ckpt", "step"), [({"interval": 2}, 2), ({}, 4)])
def test_a_checkpoint_comes_before_a_validation_which_a_resume_then_runs_once(
    config, run, whole, monkeypatch, ckpt, step
):
    config["ckpt"] = ckpt
    measure = Validation.measure
    states = {}

    async def noting_measure(self, at):
        if at == step:
            states[at] = (list_checkpoints(run)[at] / "state.json").read_bytes()
        await measure(self, at)

    with monkeypatch.context() as patch:
        patch.setattr(Validation, "measure", noting_measure)
        ramet.run("sft", config)
    checkpoint = list_checkpoints(run)[step]
    assert verified_state(checkpoint)["measured"] == {"val": step}
    (checkpoint / "state.json").write_bytes(states[step])  # This is what a kill during the validation leaves.
    ramet.run("sft", config, resume=step)
    assert_resumes_to(whole, config)


def test_a_checkpoint_that_falls_due_during_a_validation_does_not_wait_for_it(config, run, monkeypatch):
    measure = Validation.measure

    async def slow_measure(self, step):
        async with asyncio.timeout(60):
            while step == 2 and 2 not in saved(run):
                await asyncio.sleep(0.01)
        await measure(self, step)

    monkeypatch.setattr(Validation, "measure", slow_measure)
    assert 2 in saved(ramet.run("sft", config | {"ckpt": {"interval_minutes": 0.01}}))


def exhaust_memory_on_rank_one(rank):
    """In the backward pass of step 4, when rank 0 is left waiting in a collective."""
    own = rank.state["worker"]
    passes = []

    def count(_module, _inputs, output):
        if torch.is_grad_enabled():
            passes.append(None)
            if len(passes) == 4:
                output.register_hook(exhaust_memory)

    if own.model.mesh.rank == 1:
        own.model.decoder.layers[-1].mlp.register_forward_hook(count)


def test_running_out_of_memory_on_one_of_two_ranks_loses_no_step(config, run, whole, monkeypatch):
    start = RankWorkers.start

    async def start_and_sabotage(self, spec):
        await start(self, spec)
        await asyncio.to_thread(self._ranks.call, exhaust_memory_on_rank_one)

    monkeypatch.setattr(RankWorkers, "start", start_and_sabotage)
    with pytest.raises(ramet.RunError, match=r"(?s)out of memory while training step 4: On trainer rank 1"):
        ramet.run("sft", config | {"deployment": {"num_train_gpus": 2}})
    assert status(run) == "failed" and saved(run) == [3]
    ramet.run("sft", config, resume=True)
    ours, theirs = ([x["val/loss"] for x in lines(each, "metrics") if "val/loss" in x] for each in (run, whole))
    assert ours == pytest.approx(theirs, rel=1e-5)


LOSS = """
import os
from pathlib import Path

def loss(logprobs, sampler_logprobs, advantages, metrics):
    if os.environ["RANK"] == "1" and Path(metrics).read_text().count("time/step") == 2:
        raise NameError("the loss has a bug")
    return -logprobs * advantages
"""


@pytest.mark.slow
def test_an_error_in_the_loss_on_one_of_two_ranks_loses_no_step(model_folder, tmp_path, run):
    (tmp_path / "loss.py").write_text(LOSS)
    loss = {"type": "custom", "import_path": f"{tmp_path}/loss.py:loss", "kwargs": {"metrics": f"{run}/metrics.jsonl"}}
    deployment = {"num_train_gpus": 2, "num_infer_gpus": 1}
    config = rl_config(model_folder, tmp_path, trainer={"loss": loss}, deployment=deployment)
    with pytest.raises(ramet.UserError, match="NameError: the loss has a bug"):
        ramet.run("rl", config)
    assert status(run) == "failed" and saved(run) == [2]
    assert verified_state(list_checkpoints(run)[2])["objective"]["version"] == 2
