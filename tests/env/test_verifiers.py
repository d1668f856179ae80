"""A verifiers taskset trains through the same records as any environment."""

import os
import sys
from pathlib import Path
from statistics import fmean

import pytest

import ramet
from ramet.env.config import EnvConfig
from ramet.env.loading import load_environment
from ramet.errors import RunError, UserError
from tests.runs import lines, rl_config, steps

TASKSET = {"id": "letter-taskset"}


@pytest.fixture(autouse=True)
def importable_tasksets(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).with_name("tasksets"))


def train(model_folder, tmp_path, top=None, **env):
    source = {"name": "vf", "env": {"taskset": TASKSET, "workers": 0} | env}
    return ramet.run("rl", rl_config(model_folder, tmp_path, [source], **{"max_steps": 1} | (top or {})))


def load(**env):
    return load_environment(*EnvConfig.model_validate({"taskset": TASKSET} | env).target)


def parts_of(episode, turn):
    """Return the reward parts that the taskset should give for a turn, worked out from ramet's record of it."""
    reply = episode["messages"][turn["reply"]]["content"] or ""
    return {"letters": 2 * sum(map(str.isalpha, reply)) / 6, "bonus": int(episode["task_id"].split("-")[1]) / 10}


def test_a_taskset_trains_on_its_own_rewards(model_folder, tmp_path):
    agent = {"harness": {"id": "letter-taskset", "turns": 2}}
    run = train(model_folder, tmp_path, {"max_steps": 2}, agent=agent, workers=1)
    episodes = lines(run, "episodes")
    assert [episode["outcome"] for episode in episodes] == ["ok"] * 16
    assert {episode["task_id"] for episode in episodes} == {f"word-{number}" for number in range(4)}
    for episode in episodes:
        parts = parts_of(episode, episode["turns"][-1])
        assert episode["parts"] == pytest.approx(parts) and episode["reward"] == pytest.approx(sum(parts.values()))
        assert [turn["train"] for turn in episode["turns"]] == [True, True]
        assert episode["metrics"] == {"turns": 2} and episode["info"]["runtime"] == "subprocess"
    assert len(steps(run)) == 2
    for step in steps(run):
        assert step["optim/grad_norm"] > 0 and abs(step["mismatch_kl/mean"]) < 1e-6
        letters = fmean(episode["parts"]["letters"] for episode in lines(run, "episodes", step=step["step"]))
        assert step["train/vf/parts/letters"] == pytest.approx(letters) and step["train/vf/metrics/turns"] == 2


def test_a_failure_in_verifiers_is_an_error_and_has_no_reward(model_folder, tmp_path):
    run = train(model_folder, tmp_path, taskset=TASKSET | {"count": None, "broken": 1})
    failed = lines(run, "episodes", task_id="word-1")
    assert [(e["outcome"], e["reward"], e["cause"]) for e in failed] == [("error", None, "TaskError")] * 4
    assert "no answer" in failed[0]["error"] and steps(run)[0]["failures/vf/TaskError"] == 4
    assert not [name for name in os.environ if name.startswith("RAMET_API_KEY")]


@pytest.mark.parametrize("frozen", [False, True])
def test_each_agent_is_a_seat(model_folder, tmp_path, frozen):
    args = {"id": "duel-env"} | ({"train_right": False, "right": {"model": "rival"}} if frozen else {})
    models = {"rival": {"name": str(model_folder), "sampling": {"max_completion_tokens": 6}}} if frozen else {}
    episodes = lines(train(model_folder, tmp_path, {"models": models}, args=args), "episodes")
    assert len(episodes) == 8
    for episode in episodes:
        left, right = episode["turns"]
        assert [(t["seat"], t["train"]) for t in (left, right)] == [("left", True), ("right", not frozen)]
        rewards = {"left": sum(parts_of(episode, left).values()) + 5}
        rewards |= {} if frozen else {"right": sum(parts_of(episode, right).values())}
        assert episode["seat_rewards"] == pytest.approx(rewards) and episode["parts"]["left/first"] == 5


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ({"id": "best-of-n", "n": 2}, "'agent' ran 2 times in one episode"),
        ({"id": "duel-env", "train_right": False}, "'right' is not to be trained"),
    ],
)
def test_an_agent_that_cannot_be_mapped_to_a_seat_is_refused(model_folder, tmp_path, args, message):
    with pytest.raises(RunError, match=message):
        train(model_folder, tmp_path, {"orchestrator": {"batch_size": 2, "group_size": 2}}, args=args)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"taskset": {"id": "absent"}}, "taskset 'absent' not found"),
        ({"taskset": TASKSET | {"cuont": 1}}, "env.taskset.cuont"),
        ({"agent": {"harness": {"id": "bash"}}}, "runs the model's commands.*env.agent.runtime.type"),
        ({"agent": {"retries": {"max_retries": 1}}}, "env.agent.retries would train a failed attempt"),
        ({"taskset": TASKSET | {"task": {"judges": [{"id": "reference"}]}}}, "env.taskset.task.judges.0.base_url"),
    ],
)
def test_a_bad_or_unsafe_verifiers_config_is_refused_on_loading(env, message):
    with pytest.raises(UserError, match=message):
        load(**env)


@pytest.mark.parametrize(("named", "sent"), [({}, "EMPTY"), ({"api_key_var": "PRIME_API_KEY"}, "made-up")])
def test_primes_key_goes_to_another_host_only_if_it_is_named(named, sent, monkeypatch):
    from verifiers.v1.configs.client import resolve_api_key

    from ramet.env.verifiers_taskset import resolve_config

    monkeypatch.setenv("PRIME_API_KEY", "made-up")
    endpoint = {"base_url": "http://127.0.0.1:1/v1"} | named
    taskset = TASKSET | {"task": {"judges": [{"id": "reference"} | endpoint]}}
    config = resolve_config(
        {"taskset": taskset, "agent": {"harness": {"id": "null"}, "client": endpoint | {"type": "eval"}}}
    )
    assert list(map(resolve_api_key, [config.taskset.task.judges[0], config.agent.client])) == [sent] * 2


def test_a_runtime_and_a_judge_that_are_named_are_accepted():
    task = {"judges": [{"id": "reference", "base_url": "http://127.0.0.1:8000/v1"}]}
    agent = {"harness": {"id": "bash"}, "runtime": {"type": "subprocess"}}
    tasks = load(taskset=TASKSET | {"count": 2, "task": task}, agent=agent).tasks
    assert [(task["id"], task["prompt"]) for task in tasks] == [("word-0", "spell 0"), ("word-1", "spell 1")]


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({}, "Set env.id to an environment"),
        ({"id": "a:b", "taskset": TASKSET}, "not both"),
        ({"id": "a:b", "agent": {"max_turns": 1}}, "env.taskset is not set"),
        ({"taskset": {}}, "env.taskset.id must name"),
        ({"taskset": TASKSET, "args": {"agent": {}}}, "as env.agent"),
    ],
)
def test_a_source_names_exactly_one_environment(env, message):
    with pytest.raises(ValueError, match=message):
        EnvConfig.model_validate(env)


def test_a_missing_extra_says_what_to_install(monkeypatch):
    monkeypatch.delitem(sys.modules, "ramet.env.verifiers_taskset", raising=False)
    monkeypatch.setitem(sys.modules, "verifiers.v1", None)
    with pytest.raises(UserError, match=r"pip install 'ramet\[verifiers\]'"):
        load()
