"""Whatever ends a run, its finished steps are saved, and a resume ends with the weights of an undisturbed run."""

import asyncio
import copy
import errno
import os
import re
import signal
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch

import ramet
from ramet.checkpoint.folder import list_checkpoints, verified_state
from ramet.checkpoint.manager import CheckpointManager
from ramet.config.loader import load_dict
from ramet.config.schemas import RLConfig, SFTConfig
from ramet.model import tensor_store
from ramet.model.hf import export
from ramet.recipes.sft import Validation
from ramet.recipes.supervision import out_of_memory_message
from ramet.runtime.async_session import AsyncSession
from ramet.runtime.worker import ModelWorker
from ramet.runtime.worker_group import RankWorkers
from ramet.sample.engine.core import Engine
from ramet.sample.engine.embedded import EmbeddedSampler
from ramet.system import signals as stopping
from ramet.train import optimizers, trainer
from ramet.train.trainer import ForestTrainer
from ramet.train.updater import Updater
from tests.runs import (
    fake_data,
    metric_history,
    rl_config,
    same_weights,
    saved_steps,
    sft_config,
    source,
    status,
    steps,
)


def validated_config(model, folder):
    """Return the config of four SFT steps, with a validation at every second step."""
    return sft_config(model, folder, max_steps=4, val={"interval": 2, "data": fake_data(size=2)})


@pytest.fixture(scope="module")
def undisturbed(tiny_folder, tmp_path_factory):
    return ramet.run("sft", validated_config(tiny_folder(), tmp_path_factory.mktemp("undisturbed")))


@pytest.fixture
def config(model_folder, tmp_path):
    return validated_config(model_folder, tmp_path)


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


def assert_resumes_to(undisturbed, config):
    run = ramet.run("sft", config, resume=True)
    assert same_weights(run, undisturbed)
    for key in ("loss/mean", "val/loss"):
        assert metric_history(run, key) == metric_history(undisturbed, key)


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
def test_running_out_of_memory_loses_no_step(
    config, run, undisturbed, monkeypatch, owner, name, call, activity, finished
):
    before_call(monkeypatch, owner, name, call, exhaust_memory)
    with pytest.raises(ramet.RunError, match=rf"(?s)out of memory while {activity}.*steps up to {finished} are saved"):
        ramet.run("sft", config)
    assert status(run) == "failed"
    assert saved_steps(run) == [finished]
    assert_resumes_to(undisturbed, config)


def test_every_key_in_the_advice_can_be_set(model_folder, tmp_path):
    for schema, data in (
        (SFTConfig, validated_config(model_folder, tmp_path)),
        (RLConfig, rl_config(model_folder, tmp_path)),
    ):
        advice = out_of_memory_message(MemoryError(), "training", load_dict(schema, data))
        keys = re.findall(r"\b[a-z]+(?:[._][a-z]+)+", advice)
        assert len(keys) >= 5
        for key in keys:
            changed = copy.deepcopy(data)
            *table_names, last = key.split(".")
            table = changed
            for name in table_names:
                table = table.setdefault(name, {})
            table[last] = {"optim_cpu_offload": True, "num_train_gpus": 1}.get(last, 512)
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
    assert saved_steps(ramet.run("sft", config | {"ckpt": {"interval": 1}})) == [1, 2, 3, 4]


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
def test_half_updated_weights_are_never_saved(config, run, monkeypatch, capsys, optimizer):
    config |= {"optim": {"type": optimizer}, "ckpt": {"interval": 2}}
    fused_adamw = torch._fused_adamw_

    def update_and_then_fail(*arguments, **options):
        fused_adamw(*arguments, **options)
        exhaust_memory()

    def sabotage():
        if optimizer == "muon":
            before_call(monkeypatch, optimizers, "orthogonalise", 4, exhaust_memory)
        else:
            monkeypatch.setattr(torch, "_fused_adamw_", update_and_then_fail)

    before_call(monkeypatch, ForestTrainer, "forward_backward", 4, sabotage)
    with pytest.raises(ramet.RunError, match="steps up to 2 are saved"):
        ramet.run("sft", config)
    assert saved_steps(run) == [2]
    assert "the weights are those of no step" in capsys.readouterr().out


def test_any_exception_saves_and_reaches_the_caller_escaped(config, run, monkeypatch):
    before_call(monkeypatch, trainer, "score_forest", 2, lambda: sys.exit("\x1b[2J"))
    with pytest.raises(ramet.RunError, match=r"SystemExit: \\x1b\[2J") as raised:
        ramet.run("sft", config)
    assert raised.value.__suppress_context__
    assert raised.value.__cause__ is None
    assert status(run) == "failed"
    assert saved_steps(run) == [1]


def fail_the_sampler_at_the_second_update(patch):
    publish = Engine.publish

    def publish_or_fail(self, version):
        if version == 2:
            exhaust_memory()
        return publish(self, version)

    patch.setattr(Engine, "publish", publish_or_fail)


def fail_the_sampler_during_the_second_step(patch):
    serve = EmbeddedSampler.serve
    step_has_begun = threading.Event()
    sampler_has_failed = threading.Event()

    async def serve_until_the_step(self):
        serving = asyncio.create_task(serve(self))
        while not step_has_begun.is_set():
            await asyncio.sleep(0.001)
        serving.cancel()
        sampler_has_failed.set()
        raise MemoryError

    def hold_the_step():
        step_has_begun.set()
        sampler_has_failed.wait()

    patch.setattr(EmbeddedSampler, "serve", serve_until_the_step)
    before_call(patch, ForestTrainer, "forward_backward", 2, hold_the_step)


@pytest.mark.parametrize("sabotage", [fail_the_sampler_at_the_second_update, fail_the_sampler_during_the_second_step])
def test_a_sampler_that_fails_beside_a_step_keeps_that_step(model_folder, tmp_path, monkeypatch, sabotage):
    def config(name):
        return rl_config(model_folder, tmp_path, [source("letters", workers=0)], name, deterministic=True)

    undisturbed = ramet.run("rl", config("undisturbed"))
    with monkeypatch.context() as patch, pytest.raises(ramet.RunError, match="kv_cache_tokens"):
        sabotage(patch)
        ramet.run("rl", config("run"))
    assert saved_steps(tmp_path / "run") == [2]
    run = ramet.run("rl", config("run"), resume=True)
    assert same_weights(run, undisturbed)
    assert [line["step"] for line in steps(run)] == [1, 2, 3]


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
            signal.raise_signal(kind)  # This is the main thread, so the handler has run when the call returns.

    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under `nohup`.
    before_call(monkeypatch, AsyncSession, "forward_backward", 3, send)
    try:
        ramet.run("sft", config)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert status(run) == "stopped"
    assert saved_steps(run) == [3]


def test_only_a_second_request_ends_the_process_at_once(monkeypatch):
    exits = []
    monkeypatch.setattr(os, "_exit", exits.append)
    with stopping.Stop() as stop:
        signal.raise_signal(signal.SIGUSR1)
        with monkeypatch.context() as patch:  # `timeout` sends its signal to the command, and then to its group.
            patch.setattr(stopping, "time", SimpleNamespace(sleep=lambda _: signal.raise_signal(signal.SIGTERM)))
            signal.raise_signal(signal.SIGTERM)
        assert stop.requested
        assert not exits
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


def test_a_run_in_a_program_whose_output_fails_goes_to_its_end(config, undisturbed, monkeypatch):
    with open("/dev/full", "w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        run = ramet.run("sft", config)
        with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):  # The program's own writes are as they were.
            full.buffer.raw.write(b"text")
    assert status(run) == "done"
    assert same_weights(run, undisturbed)


@pytest.mark.parametrize(("ckpt", "step"), [({"interval": 2}, 2), ({}, 4)])
def test_a_checkpoint_comes_before_a_validation_which_a_resume_then_runs_once(
    config, run, undisturbed, monkeypatch, ckpt, step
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
    assert_resumes_to(undisturbed, config)


def test_a_checkpoint_that_falls_due_during_a_validation_does_not_wait_for_it(config, run, monkeypatch):
    measure = Validation.measure

    async def slow_measure(self, step):
        async with asyncio.timeout(60):
            while step == 2 and 2 not in list_checkpoints(run):
                await asyncio.sleep(0.01)
        await measure(self, step)

    monkeypatch.setattr(Validation, "measure", slow_measure)
    monkeypatch.setattr(CheckpointManager, "is_due", lambda self, step: False)  # None falls due between two steps.
    assert 2 in saved_steps(ramet.run("sft", config | {"ckpt": {"interval_minutes": 0.001}}))


def exhaust_memory_on_rank_one(rank):
    """Have rank 1 fail in the backward pass of step 4, so that rank 0 is left waiting in a collective."""
    worker = rank.state["worker"]
    passes = []

    def count(_module, _inputs, output):
        if torch.is_grad_enabled():
            passes.append(None)
            if len(passes) == 4:
                output.register_hook(exhaust_memory)

    if worker.model.mesh.rank == 1:
        worker.model.decoder.layers[-1].mlp.register_forward_hook(count)


def test_running_out_of_memory_on_one_of_two_ranks_loses_no_step(config, run, undisturbed, monkeypatch):
    start = RankWorkers.start

    async def start_and_sabotage(self, spec):
        await start(self, spec)
        await asyncio.to_thread(self._ranks.call, exhaust_memory_on_rank_one)

    monkeypatch.setattr(RankWorkers, "start", start_and_sabotage)
    with pytest.raises(ramet.RunError, match=r"(?s)out of memory while training step 4: On trainer rank 1"):
        ramet.run("sft", config | {"deployment": {"num_train_gpus": 2}})
    assert status(run) == "failed"
    assert saved_steps(run) == [3]
    ramet.run("sft", config, resume=True)
    expected = [(step, pytest.approx(loss, rel=1e-5)) for step, loss in metric_history(undisturbed, "val/loss")]
    assert metric_history(run, "val/loss") == expected


LOSS_THAT_FAILS_AT_STEP_3 = """
import os
from pathlib import Path

def loss(logprobs, sampler_logprobs, advantages, metrics):
    if os.environ["RANK"] == "1" and Path(metrics).read_text().count("time/step") == 2:
        raise NameError("the loss has a bug")
    return -logprobs * advantages
"""


@pytest.mark.slow
@pytest.mark.ci
def test_an_error_in_the_loss_on_one_of_two_ranks_loses_no_step(model_folder, tmp_path, run):
    (tmp_path / "loss.py").write_text(LOSS_THAT_FAILS_AT_STEP_3)
    loss = {"type": "custom", "import_path": f"{tmp_path}/loss.py:loss", "kwargs": {"metrics": f"{run}/metrics.jsonl"}}
    deployment = {"num_train_gpus": 2, "num_infer_gpus": 1}
    config = rl_config(model_folder, tmp_path, trainer={"loss": loss}, deployment=deployment)
    with pytest.raises(ramet.UserError, match="NameError: the loss has a bug"):
        ramet.run("rl", config)
    assert status(run) == "failed"
    assert saved_steps(run) == [2]
    assert verified_state(list_checkpoints(run)[2])["objective"]["version"] == 2
