"""Processes that die or freeze. `python -m tests.faults.trial` is the long version."""

import json
import os
import random
import signal
import threading
import time

import psutil
import pytest

import ramet
from ramet.env.workers import process
from tests.faults.launch import Launch
from tests.faults.scenarios import SCENARIOS
from tests.faults.struck_run import KINDS, Fault, StruckRun, undisturbed
from tests.faults.trial import plan
from tests.runs import lines, rl_config, same_weights, source, status, steps


@pytest.mark.parametrize(
    ("name", "blows"),
    [
        (
            "rl-deterministic",
            [
                ("kill a worker", "any"),
                ("suspend by Ctrl-Z", "any"),
                ("kill the launcher", "save"),
                ("move the run", "any"),
                ("close the pipe", "any"),
                ("out of memory, sampler", "any"),
            ],
        ),
        (
            "sft",
            [
                ("kill the launcher", "save"),
                ("close the terminal", "any"),
                ("copy the run", "any"),
                ("Ctrl-C on a pipeline", "any"),
                ("out of memory, forward", "any"),
                ("out of memory, backward", "any"),
            ],
        ),
        pytest.param(
            "rl-engine",
            [("kill an engine", "update"), ("kill a worker", "any"), ("kill a rank", "save")],
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_run_survives_faults(model_folder, tmp_path, name, blows):
    scenario = SCENARIOS[name]
    faults = [Fault(*blow) for blow in blows]
    length = scenario.length_for(len(faults))
    reference = undisturbed(name, model_folder, tmp_path, length) if scenario.exact else None
    StruckRun(scenario, faults, model_folder, tmp_path / "struck", length, random.Random(0)).survive(reference)
    assert [(fault.name, fault.failure) for fault in faults if fault.failure or not fault.landed] == []


def test_the_trial_gives_each_scenario_every_kind_of_fault_that_applies():
    batches = plan(300, seed=0)
    assert sum(len(batch.faults) for batch in batches) == 300
    planned = {(batch.scenario.name, fault.name) for batch in batches for fault in batch.faults}
    possible = {(own.name, name) for own in SCENARIOS.values() for name in KINDS if KINDS[name].role in own.roles}
    assert planned == possible


def test_a_killed_worker_changes_no_bit_of_a_deterministic_run(model_folder, tmp_path):
    def run(turn):
        fatal = source("fatal_once", marker=str(tmp_path / f"killed at {turn}"), turn=turn)
        return ramet.run("rl", rl_config(model_folder, tmp_path, [fatal], f"turn{turn}", deterministic=True))

    spared, struck = run(-1), run(1)
    assert (tmp_path / "killed at 1").exists() and len(list(struck.glob("logs/*.worker-*"))) == 2
    assert same_weights(spared, struck)


def test_a_frozen_worker_is_replaced_and_costs_no_episode(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(process, "FROZEN_SECONDS", 1)

    def freeze():
        while not (tmp_path / "run/metrics.jsonl").exists() or not steps(tmp_path / "run"):
            time.sleep(0.01)
        (guard,) = [child for child in psutil.Process().children() if "ramet.env.workers.worker" in child.cmdline()]
        os.killpg(guard.pid, signal.SIGSTOP)

    threading.Thread(target=freeze, daemon=True).start()
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [source("paced", seconds=0.1)], max_steps=4))
    assert [episode["outcome"] for episode in lines(run, "episodes")] == ["ok"] * 32
    assert "is replaced" in capsys.readouterr().out
    assert "stopped for 1 s" in (run / "logs/attempt-1.train-paced.worker-0.log").read_text()


def test_a_frozen_rank_ends_the_run_by_name_even_while_nobody_calls_it(model_folder, tmp_path):
    hanging = source("faulty", fault="hang", marker=str(tmp_path / "cleaned"))
    watchdog = {"rank_silence": 4}
    config = rl_config(model_folder, tmp_path, [hanging], deployment={"num_infer_devices": 1}, watchdog=watchdog)
    with Launch.of("rl", config) as launch:
        live = launch.run / "live.json"
        launch.until(lambda: live.exists() and json.loads(live.read_text())["in_flight"] == 1)
        launch.find("rank")[0].suspend()
        assert launch.wait(60) == 1
        launch.wait_for_descendants()
    assert "Trainer rank 0 has shown no life" in json.loads((launch.run / "run.json").read_text())["error"]


def test_a_stall_says_who_waits_for_whom_and_ends_with_a_checkpoint(model_folder, tmp_path, capsys):
    hanging = source("faulty", fault="hang", marker=str(tmp_path / "cleaned"))
    config = rl_config(model_folder, tmp_path, [hanging], orchestrator={"batch_size": 4})
    report = (
        r"(?s)launcher has been sampling for step 2.*'faulty' that wait for their own code.*: 1.*train-faulty-0-1-0"
    )
    with pytest.raises(ramet.RunError, match=report):
        ramet.run("rl", config | {"watchdog": {"warn_after": 2, "fail_after": 5}})
    assert "train-faulty-0-1-0, began" in capsys.readouterr().out and (tmp_path / "run/checkpoints/step_1").is_dir()


@pytest.fixture
def stuck(model_folder, tmp_path):
    """A run whose first step never ends, where nothing can interrupt it."""
    (tmp_path / "mine.py").write_text(
        "import time\ndef forever(*_):\n    print('stuck', flush=True)\n    time.sleep(999)"
    )
    config = rl_config(model_folder, tmp_path)
    config["trainer"]["loss"] = {"type": "custom", "import_path": f"{tmp_path}/mine.py:forever"}
    return config


def test_a_second_signal_stops_at_once_and_a_second_launcher_is_kept_out(stuck):
    with Launch.of("rl", stuck) as launch:
        launch.until(lambda: "stuck" in launch.said)
        with pytest.raises(ramet.UserError, match="Another ramet is running"):
            ramet.run("rl", stuck, resume=True)
        assert launch.find("worker")
        launch.process.send_signal(signal.SIGINT)
        assert launch.until(lambda: "A second signal" in launch.said)
        launch.process.send_signal(signal.SIGINT)
        assert launch.wait(30) == 130 and status(launch.run) == "stopped"
        launch.wait_for_descendants()


@pytest.mark.slow
def test_a_launcher_that_is_stuck_itself_still_ends(stuck):
    with Launch.of("rl", stuck | {"watchdog": {"fail_after": 20}}) as launch:
        assert launch.wait(120) == 1 and status(launch.run) == "failed"
    assert "The launcher has been training step 1" in launch.said


@pytest.mark.slow
def test_two_default_runs_share_a_machine(model_folder, tmp_path):
    deployment = {"num_train_devices": 2, "num_infer_devices": 1}
    configs = (rl_config(model_folder, tmp_path, name=name, deployment=deployment, max_steps=20) for name in "ab")
    with Launch.of("rl", next(configs)) as first, Launch.of("rl", next(configs)) as second:
        assert first.wait(300) == second.wait(300) == 0
    assert len(steps(first.run)) == len(steps(second.run)) == 20
