"""An episode that never stops, passes bad arguments or exhausts its worker does not harm the other episodes.

A run also never mixes two versions of the user's code.
"""

from collections import Counter

import pytest

import ramet
from ramet.env.workers import process
from ramet.orchestrate import health
from tests.env.workers import unruly_environments
from tests.runs import lines, rl_config, status, steps


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(process, "GRACE_SECONDS", 0.2)
    monkeypatch.setattr(health, "FIRST_BACKOFF_SECONDS", 0.01)


def unruly(function, env=None, **args):
    return {"name": "s", "env": {"id": f"{unruly_environments.__file__}:{function}", "args": args} | (env or {})}


def workers_started(run):
    return len(list((run / "logs").glob("*.worker-*.log")))


@pytest.mark.parametrize(
    ("how", "budget", "outcome", "cause", "limit"),
    [
        ("grow", {}, "timeout", "budget", "overflows"),
        ("repeat", {"calls": 5}, "timeout", "budget", "calls"),
        ("claim_a_reward", {"tokens": 20}, "timeout", "budget", "tokens"),
        ("through_the_gateway", {}, "timeout", "budget", "overflows"),
        ("flood", {"tokens": 5000}, "timeout", "budget", "tokens"),
        ("retry_a_bad_call", {"calls": 5}, "error", "BadCall", "calls"),
        ("retry_a_bad_argument", {"calls": 5}, "error", "BadCall", "calls"),
    ],
)
def test_a_runaway_episode_ends_alone(model_folder, tmp_path, caplog, how, budget, outcome, cause, limit):
    sources = [unruly("runaway", {"budget": budget}, how=how)]
    config = rl_config(model_folder, tmp_path, sources, max_steps=1, orchestrator={"batch_size": 4, "group_size": 2})
    run = ramet.run("rl", config)
    assert [episode["outcome"] for episode in lines(run, "episodes", task_id=0)] == ["ok"] * 2
    runaways = lines(run, "episodes", task_id=1)
    assert [(episode["outcome"], episode["cause"]) for episode in runaways] == [(outcome, cause)] * 2
    assert all(f"env.budget.{limit}" in episode["error"] for episode in runaways)
    assert [episode["reward"] for episode in runaways] == [0 if outcome == "timeout" else None] * 2
    if outcome == "timeout" and limit == "calls":
        assert [len(episode["turns"]) for episode in runaways] == [5, 5]
    assert "paused" not in caplog.text


def test_a_game_of_200_turns_is_within_the_budget_even_past_its_context(model_folder, tmp_path):
    config = rl_config(
        model_folder, tmp_path, [unruly("long_game")], max_steps=1, orchestrator={"batch_size": 2, "group_size": 2}
    )
    episodes = lines(ramet.run("rl", config), "episodes")
    assert [(episode["outcome"], len(episode["turns"])) for episode in episodes] == [("ok", 200)] * 2


def test_bad_text_and_arguments_cost_one_episode(model_folder, tmp_path):
    count = len(unruly_environments.ODD_CALLS)
    settings = {"batch_size": 2 * count, "group_size": 2}
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [unruly("odd_calls")], max_steps=1, orchestrator=settings))
    outcomes = {episode["id"]: episode["outcome"] for episode in lines(run, "episodes")}
    assert [outcomes[f"train-s-0-{task}-1"] for task in range(count)] == ["ok"] * count
    expected = ["error"] * len(unruly_environments.REFUSED) + ["ok"] * len(unruly_environments.ACCEPTED)
    assert [outcomes[f"train-s-0-{task}-0"] for task in range(len(expected))] == expected
    assert workers_started(run) == 1


@pytest.mark.parametrize("what", ["files", "a pool"])
def test_a_worker_that_has_used_something_up_is_replaced(model_folder, tmp_path, what):
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [unruly("leaking", what=what)], max_steps=3))
    assert [metrics["episodes/ok"] for metrics in steps(run)] == [8, 8, 8]
    assert workers_started(run) == 2


def test_an_episode_that_hits_a_limit_by_itself_is_an_error(model_folder, tmp_path):
    settings = {"batch_size": 4, "group_size": 2}
    config = rl_config(model_folder, tmp_path, [unruly("leaking", what="nothing")], max_steps=2, orchestrator=settings)
    run = ramet.run("rl", config)
    assert Counter(episode["task_id"] for episode in lines(run, "episodes", outcome="error")) == {1: 2}
    assert workers_started(run) <= 5


EDITED_ENVIRONMENT = """
import os
from pathlib import Path
from ramet import Environment
{at_the_top}

async def rollout(task, policy):
    import bonus
    await policy.chat([{{"role": "user", "content": "hi"}}])
    file = Path(bonus.__file__)
    if policy.episode_id.endswith("-4-0") and "100" not in file.read_text():
        file.write_text("BONUS = 100")
        os._exit(1)
    return bonus.BONUS + policy.seed % 2

env = Environment([{{"i": i}} for i in range(20)], rollout)
"""


@pytest.mark.parametrize("at_the_top", ["import bonus", ""])
def test_a_run_stops_before_edited_code_and_resumes_with_it(model_folder, tmp_path, caplog, at_the_top):
    (tmp_path / "env.py").write_text(EDITED_ENVIRONMENT.format(at_the_top=at_the_top))
    (tmp_path / "bonus.py").write_text("BONUS = 0")
    config = rl_config(model_folder, tmp_path, [{"name": "s", "env": {"id": f"{tmp_path}/env.py:env"}}])
    with pytest.raises(ramet.RunError, match=r"edited during the run.*/bonus\.py\n"):
        ramet.run("rl", config)
    run = tmp_path / "run"
    assert status(run) == "failed" and (run / "checkpoints/step_2").is_dir()
    assert max(episode["reward"] for episode in lines(run, "episodes")) == 1
    ramet.run("rl", config, resume=True)
    assert [metrics["reward/mean"] // 100 for metrics in steps(run)] == [0, 0, 1]
    assert f"came from an earlier version of: {tmp_path}/bonus.py\n" in caplog.text
