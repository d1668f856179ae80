"""A run survives, or ends cleanly, when its processes die or freeze.

`python -m tests.faults.trial` is the long version of the first test.
"""

import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import ramet
from ramet.cluster.ranks import Ranks
from ramet.env.workers import process
from ramet.recipes import supervision
from tests.faults.faulted_run import FAULT_KINDS, Fault, run_with_faults, undisturbed
from tests.faults.launch import Launch, role_of
from tests.faults.scenarios import SCENARIOS
from tests.faults.trial import plan
from tests.runs import lines, rl_config, same_weights, source, status, steps
from tests.servers import until


@pytest.mark.parametrize(
    ("name", "planned"),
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
            marks=[pytest.mark.slow, pytest.mark.ci],
        ),
    ],
)
def test_a_run_survives_faults(model_folder, tmp_path, name, planned):
    scenario = SCENARIOS[name]
    faults = [Fault(*fault) for fault in planned]
    length = scenario.length_for(len(faults))
    reference = undisturbed(name, model_folder, tmp_path, length) if scenario.exact else None
    run_with_faults(scenario, faults, model_folder, tmp_path / "faulted", length, random.Random(0), reference)
    assert [(fault.name, fault.failure) for fault in faults if fault.failure or not fault.injected] == []


def test_the_trial_gives_each_scenario_every_kind_of_fault_that_applies():
    runs = plan(300, seed=0)
    assert sum(len(run.faults) for run in runs) == 300
    for scenario in SCENARIOS.values():
        planned = {fault.name for run in runs if run.scenario is scenario for fault in run.faults}
        assert planned == {name for name, kind in FAULT_KINDS.items() if kind.role in scenario.roles}


def test_a_killed_worker_changes_no_bit_of_a_deterministic_run(model_folder, tmp_path):
    def run(turn):
        tasks = source("signalled_once", marker=str(tmp_path / f"killed at {turn}"), turn=turn, signal_name="SIGKILL")
        return ramet.run("rl", rl_config(model_folder, tmp_path, [tasks], f"turn{turn}", deterministic=True))

    never_killed = run(-1)
    killed = run(1)
    assert (tmp_path / "killed at 1").exists()
    assert len(list(killed.glob("logs/*.worker-*"))) == 2
    assert same_weights(never_killed, killed)


def test_a_frozen_worker_is_replaced_and_costs_no_episode(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(process, "FROZEN_SECONDS", 1)
    tasks = source("signalled_once", "tasks", marker=str(tmp_path / "frozen"), turn=1, signal_name="SIGSTOP")
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [tasks], max_steps=4))
    assert [episode["outcome"] for episode in lines(run, "episodes")] == ["ok"] * 32
    assert "is replaced" in capsys.readouterr().out
    assert "stopped for 1 s" in (run / "logs/attempt-1.train-tasks.worker-0.log").read_text()


@pytest.fixture
def hanging_source(tmp_path):
    """Return a source in which one episode of task 1 never ends. That episode creates the file `began`."""
    return source("faulty", fault="hang", marker=str(tmp_path / "cleaned"), began=str(tmp_path / "began"))


def test_a_frozen_rank_ends_the_run_by_name_even_while_nobody_calls_it(
    model_folder, tmp_path, hanging_source, monkeypatch
):
    created = []
    create = Ranks.__init__

    def create_and_note(self, *arguments):
        create(self, *arguments)
        created.append(self)

    def freeze_the_rank():
        until((tmp_path / "began").exists, seconds=300)
        descendants = set(psutil.Process().children(recursive=True)) - descendants_before
        (rank,) = [descendant for descendant in descendants if role_of(descendant) == "rank"]
        rank.suspend()
        # The limit becomes short only now, so that a rank that is merely slow to start does not reach it.
        (ranks,) = created
        configured_silence = ranks.silence_seconds
        ranks.silence_seconds = 1
        return descendants, configured_silence

    monkeypatch.setattr(Ranks, "__init__", create_and_note)
    descendants_before = set(psutil.Process().children(recursive=True))
    settings = {"deployment": {"num_infer_devices": 1}, "watchdog": {"rank_silence": 600}}
    with ThreadPoolExecutor(1) as thread, pytest.raises(ramet.RunError, match="Trainer rank 0 has shown no life"):
        freezing = thread.submit(freeze_the_rank)
        ramet.run("rl", rl_config(model_folder, tmp_path, [hanging_source], **settings))
    descendants, configured_silence = freezing.result()
    assert configured_silence == 600
    until(lambda: not any(descendant.is_running() for descendant in descendants))
    assert "Trainer rank 0 has shown no life" in json.loads((tmp_path / "run/run.json").read_text())["error"]


def test_a_stall_says_who_waits_for_whom_and_ends_with_a_checkpoint(
    model_folder, tmp_path, hanging_source, monkeypatch, capsys
):
    check = supervision._Watchdog.check

    def check_only_during_the_stall(self):
        """Keep the short limits away from the start and from the last save, which take as long as they take."""
        running = [episode for component in self._monitor.status.components for episode in component.running()]
        if (tmp_path / "began").exists() and len(running) == 1 and not self._stop.failure:
            check(self)

    monkeypatch.setattr(supervision._Watchdog, "check", check_only_during_the_stall)
    watchdog = {"warn_after": 0.2, "fail_after": 0.5}
    config = rl_config(model_folder, tmp_path, [hanging_source], orchestrator={"batch_size": 4}, watchdog=watchdog)
    report = (
        r"(?s)launcher has been sampling for step 2.*'faulty' that wait for their own code.*: 1.*train-faulty-0-1-0"
    )
    with pytest.raises(ramet.RunError, match=report):
        ramet.run("rl", config)
    assert "train-faulty-0-1-0, began" in capsys.readouterr().out
    assert (tmp_path / "run/checkpoints/step_1").is_dir()


STUCK_LOSSES = """
import time

from ramet.monitor.status import RunStatus
from ramet.recipes import supervision

def forever(*_):
    print("stuck", flush=True)
    time.sleep(9999)

def forever_and_for_a_day_already(*_):
    RunStatus.still_seconds = 86_400
    supervision.LAST_SAVE_SECONDS = 0.1
    forever()
"""


def stuck_config(model_folder, tmp_path, loss):
    """Return a run whose first step never ends, in a function of `STUCK_LOSSES`, where nothing can interrupt it."""
    (tmp_path / "mine.py").write_text(STUCK_LOSSES)
    config = rl_config(model_folder, tmp_path)
    config["trainer"]["loss"] = {"type": "custom", "import_path": f"{tmp_path}/mine.py:{loss}"}
    return config


def test_a_second_signal_stops_at_once_and_a_second_launcher_is_kept_out(model_folder, tmp_path):
    config = stuck_config(model_folder, tmp_path, "forever")
    with Launch.of("rl", config) as launch:
        launch.until(lambda: "stuck" in launch.printed)
        with pytest.raises(ramet.UserError, match="Another ramet is running"):
            ramet.run("rl", config, resume=True)
        assert launch.find("worker")
        launch.process.send_signal(signal.SIGINT)
        assert launch.until(lambda: "A second signal" in launch.printed)
        launch.process.send_signal(signal.SIGINT)
        assert launch.wait() == 130
        assert status(launch.run) == "stopped"
        launch.wait_for_descendants()


def test_a_launcher_that_is_stuck_itself_still_ends(model_folder, tmp_path):
    with Launch.of("rl", stuck_config(model_folder, tmp_path, "forever_and_for_a_day_already")) as launch:
        assert launch.wait() == 1
        assert status(launch.run) == "failed"
    assert "The launcher has been training step 1" in launch.printed


@pytest.mark.slow
def test_two_default_runs_share_a_machine(model_folder, tmp_path):
    def launch(name):
        deployment = {"num_train_devices": 2, "num_infer_devices": 1}
        return Launch.of("rl", rl_config(model_folder, tmp_path, name=name, deployment=deployment, max_steps=20))

    with launch("first") as first, launch("second") as second:
        assert first.wait() == second.wait() == 0
    assert len(steps(first.run)) == len(steps(second.run)) == 20
