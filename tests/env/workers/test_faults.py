"""A rollout that raises, hangs or crashes fails only its own episode, and an outage uses up no tasks."""

import asyncio
from pathlib import Path

import pytest

import ramet
from ramet.env.config import TimeoutConfig
from ramet.env.jobs import Attempt, LoadJob, RolloutJob
from ramet.env.workers import process
from ramet.orchestrate import health
from tests.env.deadlines import start_deadlines_when
from tests.runs import lines, rl_config, source, status, steps


@pytest.fixture(autouse=True)
def short_backoff(monkeypatch):
    monkeypatch.setattr(health, "FIRST_BACKOFF_SECONDS", 0.1)


@pytest.fixture
def faulty_source(tmp_path, monkeypatch):
    """Return a function that makes a source whose timeout applies only to its faulty episode, once the fault begins."""
    began = tmp_path / "began"

    def is_at_its_fault(job, attempt):
        return isinstance(job, RolloutJob) and job.episode_id.endswith("-1-0") and began.exists()

    def make(fault, timeout):
        start_deadlines_when(monkeypatch, is_at_its_fault)
        never_yields = fault in ("spin", "block")
        monkeypatch.setattr(process, "GRACE_SECONDS", 0.2 if never_yields else 60)
        return source("faulty", timeout=timeout, fault=fault, marker=str(tmp_path / "cleaned"), began=str(began))

    return make


@pytest.mark.parametrize(
    ("fault", "outcome", "cause"),
    [
        ("raise", "error", "KeyError"),
        ("none", "error", "BadReward"),
        ("nan", "error", "BadReward"),
        ("sys.exit", "error", "SystemExit"),
        ("os._exit", "error", "crash"),
        ("fork and exit", "error", "crash"),
        ("spin", "timeout", "timeout"),
        ("block", "timeout", "timeout"),
        ("hang", "timeout", "timeout"),
    ],
)
def test_a_fault_costs_one_episode(model_folder, tmp_path, faulty_source, fault, outcome, cause):
    faulty = faulty_source(fault, timeout={"rollout": 0.1} if outcome == "timeout" else None)
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [faulty], max_steps=2))
    episodes = lines(run, "episodes")
    (failed,) = [episode for episode in episodes if episode["outcome"] != "ok"]
    reward = 0 if outcome == "timeout" else None  # A timeout stays in its group, and an error leaves it.
    assert (failed["id"], failed["outcome"], failed["reward"]) == ("train-faulty-0-1-0", outcome, reward)
    assert len(episodes) == 16 and steps(run)[0][f"failures/faulty/{cause}"] == 1
    siblings = [e for e in lines(run, "episodes", group_id=failed["group_id"]) if e["reward"] is not None]
    mean = sum(episode["reward"] for episode in siblings) / len(siblings)
    assert [e["advantage"] for e in siblings] == pytest.approx([e["reward"] - mean for e in siblings])
    assert (tmp_path / "cleaned").exists() == (fault == "hang")


BLOCKING_ENVIRONMENT = """
import time
from pathlib import Path

from ramet import Environment


async def rollout(task, policy):
    Path(task["began"]).touch()
    time.sleep(1000)


env = Environment([{}], rollout)
"""


async def test_a_job_that_times_out_behind_a_blocking_one_is_not_blamed(tmp_path, monkeypatch):
    (tmp_path / "blocking.py").write_text(BLOCKING_ENVIRONMENT)
    began = tmp_path / "began"
    job = RolloutJob({"began": str(began)}, "episode", 0, "", "secret")
    worker = process.WorkerProcess(tmp_path / "worker.log")
    await worker.start()
    await worker.run(LoadJob(f"{tmp_path}/blocking.py:env", {}), Attempt(None), TimeoutConfig())
    blocking = asyncio.create_task(worker.run(job, Attempt(None), TimeoutConfig()))
    while not began.exists() and not blocking.done():
        await asyncio.sleep(0.01)

    monkeypatch.setattr(process, "GRACE_SECONDS", 0.1)
    with pytest.raises(process.JobInterrupted, match="another episode blocked its worker"):
        await worker.run(job, Attempt(None), TimeoutConfig(rollout=2 * process.BLOCKING_SECONDS))
    await worker.close()
    await asyncio.gather(blocking, return_exceptions=True)


def test_a_huge_tool_result_ends_only_its_own_turn(model_folder, tmp_path):
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [source("faulty", fault="flood")], max_steps=1))
    (flooded,) = lines(run, "episodes", id="train-faulty-0-1-0")
    assert (flooded["reward"], flooded["turns"][1]["finish_reason"]) == (1, "context")
    assert steps(run)[0]["episodes/ok"] == 8 and steps(run)[0]["episodes/overflowed"] == 1
    assert (run / "episodes.jsonl").stat().st_size < 1_000_000


def test_an_episode_that_succeeds_on_a_retry_is_recorded_once(model_folder, tmp_path):
    flaky = source("flaky")
    flaky["env"]["retries"] = 1
    episodes = lines(ramet.run("rl", rl_config(model_folder, tmp_path, [flaky], max_steps=1)), "episodes")
    assert [(episode["outcome"], len(episode["turns"])) for episode in episodes] == [("ok", 1)] * 8


def test_silence_is_a_timeout_even_without_a_rollout_deadline(model_folder, tmp_path, faulty_source):
    silent = faulty_source("hang", timeout={"idle": 0.1})
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [silent], max_steps=1))
    assert [episode["cause"] for episode in lines(run, "episodes", outcome="timeout")] == ["idle"]


@pytest.mark.parametrize("max_steps", [1, 100])
def test_a_source_that_never_works_ends_the_run_with_the_users_traceback(model_folder, tmp_path, max_steps):
    with pytest.raises(ramet.RunError, match=r"(?s)environments\.py.*no such key") as raised:
        ramet.run("rl", rl_config(model_folder, tmp_path, [source("broken")], max_steps=max_steps))
    assert "worker.py" not in str(raised.value)
    assert status(tmp_path / "run") == "failed" and len(steps(tmp_path / "run")) <= 4


def test_an_outage_uses_up_no_tasks(model_folder, tmp_path):
    judged = source("judged", down_file=str(tmp_path / "down"), down_at=2, failed_probes=8)
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [judged]))
    assert [episode["task_id"] for episode in lines(run, "episodes", outcome="ok")] == sorted([*range(6)] * 4)


def test_an_endless_outage_ends_the_run_with_a_checkpoint(model_folder, tmp_path):
    judged = source("judged", down_file=str(tmp_path / "down"), down_at=2, failed_probes=1000)
    judged["env"]["max_outage"] = 0.5
    with pytest.raises(ramet.RunError, match=r"(?s)max_outage.*the judge is down"):
        ramet.run("rl", rl_config(model_folder, tmp_path, [judged]))
    assert (tmp_path / "run/checkpoints/step_1").is_dir()
    assert len(list(tmp_path.glob("run/logs/*.worker-*.log"))) == 3  # A new one at the start, and one at the end.
    (tmp_path / "down").write_bytes(b"x" * (1000 - 8))  # The resumed run starts while the judge is still down.
    judged["env"]["max_outage"] = 60
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [judged]), resume=True)
    assert [episode["task_id"] for episode in lines(run, "episodes", outcome="ok")] == sorted([*range(6)] * 4)


def test_a_rollout_that_fails_on_some_replies_is_no_outage(model_folder, tmp_path):
    picky = source("picky")
    picky["env"]["max_outage"] = 0.01
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [picky], max_steps=2))
    assert [metrics["episodes/ok"] for metrics in steps(run)] == [6, 3]


def test_a_deterministic_run_survives_crashes_that_queue_episodes_for_solo_workers(model_folder, tmp_path):
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [source("crashing")], max_steps=1, deterministic=True))
    assert (steps(run)[0]["episodes/ok"], steps(run)[0]["failures/crashing/crash"]) == (6, 2)


def mostly_failing(name):
    return {"name": name, "env": {"id": f"{Path(__file__).with_name('failing_environment.py')}:env", "workers": 0}}


@pytest.mark.parametrize("max_steps", [1, 100])
def test_a_run_in_which_most_episodes_fail_says_so_and_keeps_its_work(model_folder, tmp_path, capsys, max_steps):
    config = rl_config(model_folder, tmp_path, [mostly_failing("most")], max_steps=max_steps)
    with pytest.raises(ramet.RunError, match=r"(?s)max_error_share.*failing_environment\.py.*ValueError"):
        ramet.run("rl", config)
    run = tmp_path / "run"
    last = steps(run)[-1]
    assert (last["reward/mean"], last["reward/upper_bound"], last["train/most/reward"]) == (0.25, 1, 0.25)
    assert "reward 0.250 to 1.000" in capsys.readouterr().out
    assert status(run) == "failed" and last["step"] < 20 and (run / f"checkpoints/step_{last['step']}").is_dir()
    assert (run / "model").is_dir() == (max_steps == 1)


def test_a_first_evaluation_that_mostly_fails_is_recorded_and_ends_the_run(model_folder, tmp_path):
    held_out = {"group_size": 4, "select": {"limit": 2}, "source": [mostly_failing("held")]}
    with pytest.raises(ramet.RunError, match="6 of 8 episodes"):
        ramet.run("rl", rl_config(model_folder, tmp_path, orchestrator={"eval": held_out}))
    (metrics,) = lines(tmp_path / "run", "metrics")
    assert (metrics["eval/held/reward"], metrics["eval/held/bounds/reward/high"]) == (0.25, 1)
