"""`ramet.run` takes an `Environment` object, such as one made in a notebook cell, in place of an import path."""

import copy
import json
import linecache
import os
import pickle
import subprocess
import sys
import threading
from functools import partial
from types import ModuleType

import pytest

import ramet
from ramet.config.loader import load_dict
from ramet.config.schemas import EvalConfig
from ramet.env.objects import load_with_objects
from tests.orchestrate.mock_endpoint import completion, mock_endpoint
from tests.runs import lines, rl_config, same_weights, steps

HELLO = [{"role": "user", "content": "Hello?"}]


def reporting_its_process(reward=1.0, first_task=0):
    """Return an environment made of a closure and a lambda, which no process could import."""

    async def solve(task, policy):
        reply = await policy.chat(HELLO, max_completion_tokens=4)
        return ramet.Result(reward + sum(reply.token_ids) % 7, info={"pid": os.getpid()})

    return ramet.Environment(lambda: ({"number": first_task + number} for number in range(8)), solve)


def eval_config(tmp_path, env, base_url="http://127.0.0.1:1/v1"):
    return {
        "output_dir": str(tmp_path / "outputs"),
        "run": {"name": "run"},
        "model": {"name": "mock"},
        "client": {"base_url": base_url},
        "source": [{"name": "mine", "env": env}],
    }


@pytest.fixture
def endpoint():
    with mock_endpoint(lambda request: completion("Hi.")) as server:
        yield server.url


@pytest.mark.parametrize("workers", [None, 2, 0])
def test_an_object_runs_in_workers_and_is_stored_as_a_marker(tmp_path, endpoint, workers):
    environment = reporting_its_process()
    env = environment if workers is None else {"id": environment, "workers": workers}
    config = eval_config(tmp_path, env, endpoint) | {"env": {"retries": 1}}
    before = copy.deepcopy(config)
    run = ramet.run("eval", config)

    episodes = lines(run, "episodes")
    assert [episode["reward"] for episode in episodes] == [1] * 8
    assert all((episode["info"]["pid"] == os.getpid()) == (workers == 0) for episode in episodes)
    assert config == before and config["source"][0]["env"] is env
    assert json.loads((run / "config.json").read_text())["source"][0]["env"]["id"] == "<Environment object: solve>"


def test_a_run_resumes_with_the_object_and_not_from_the_command_line(model_folder, tmp_path):
    def config(name, max_steps):
        held_out = {"source": [{"name": "held-out", "env": reporting_its_process(first_task=100)}]}
        sources = [{"name": "mine", "env": reporting_its_process()}]
        settings = {"orchestrator": {"eval": held_out}, "max_steps": max_steps, "deterministic": True}
        return rl_config(model_folder, tmp_path, sources, name=name, **settings)

    uninterrupted = ramet.run("rl", config("uninterrupted", 2))
    assert all(step["optim/grad_norm"] > 0 for step in steps(uninterrupted))
    assert lines(uninterrupted, "episodes", source="held-out", outcome="ok")
    run = ramet.run("rl", config("resumed", 1))

    command = [sys.executable, "-m", "ramet", "rl", "@", str(run / "config.json"), "--resume", "--max-steps", "2"]
    refused = subprocess.run(command, capture_output=True, text=True)
    assert refused.returncode and "was a Python object that was passed to ramet.run" in refused.stderr
    assert "Traceback" not in refused.stderr

    assert same_weights(uninterrupted, ramet.run("rl", config("resumed", 2), resume=True))


def test_the_eval_of_an_sft_run_takes_an_object(model_folder, tmp_path):
    row = {"messages": [*HELLO, {"role": "assistant", "content": "Hi."}]}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row) + "\n")
    config = {
        "output_dir": str(tmp_path),
        "model": {"name": str(model_folder)},
        "max_steps": 1,
        "data": {"name": str(tmp_path / "rows.jsonl"), "batch_size": 1},
        "eval": {"source": [{"name": "mine", "env": reporting_its_process()}]},
    }
    episodes = lines(ramet.run("sft", config), "episodes")
    assert episodes and all(episode["info"]["pid"] != os.getpid() for episode in episodes)


def test_slurm_is_refused(model_folder, tmp_path):
    config = rl_config(model_folder, tmp_path, [{"name": "mine", "env": reporting_its_process()}], slurm={})
    with pytest.raises(ramet.UserError, match="a Slurm job cannot get one"):
        ramet.run("rl", config)
    assert not (tmp_path / "run").exists()


def test_an_object_that_cannot_be_pickled_is_refused_and_runs_without_workers(tmp_path, endpoint):
    lock = threading.Lock()
    seen = []

    async def rollout(task, policy):
        with lock:
            seen.append(task)
        return 1

    environment = ramet.Environment([{"number": 0}], rollout)
    with pytest.raises(ramet.UserError, match=r'(?s)its `rollout` holds.*_thread\.lock.*"workers": 0'):
        ramet.run("eval", eval_config(tmp_path, environment, endpoint))
    assert not (tmp_path / "outputs").exists()
    ramet.run("eval", eval_config(tmp_path, {"id": environment, "workers": 0}, endpoint))
    assert seen == [{"number": 0}]


def test_an_object_that_a_worker_cannot_unpickle_says_what_to_do(tmp_path, endpoint, monkeypatch):
    module = ModuleType("only_in_this_process")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("async def rollout(task, policy): return 1", vars(module))
    with pytest.raises(ramet.UserError, match=r'(?s)only_in_this_process.*"workers": 0'):
        ramet.run("eval", eval_config(tmp_path, ramet.Environment([{}], module.rollout), endpoint))


def test_args_are_refused(tmp_path):
    with pytest.raises(ramet.UserError, match=r"sets env\.args"):
        ramet.run("eval", eval_config(tmp_path, {"id": reporting_its_process(), "args": {"size": 3}}))


def test_sources_share_a_target_only_if_they_share_the_object_and_ranks_get_no_object(tmp_path):
    first = reporting_its_process()
    objects = {"a": first, "b": first, "c": reporting_its_process()}
    data = eval_config(tmp_path, None) | {"source": [{"name": name, "env": env} for name, env in objects.items()]}
    config = load_with_objects(partial(load_dict, EvalConfig), data)
    a, b, c = (source.env for source in config.model_copy(deep=True).sources)
    assert a.target == b.target != c.target
    assert pickle.loads(pickle.dumps(config)).sources[0].env.given_object is None


CELL = """
import ramet

async def rollout(task, policy):
    return {0: 1.0}[task["number"]]

env = ramet.Environment([{"number": 0}, {"number": 0}, {"number": 1}], rollout)
"""


def test_a_traceback_shows_the_lines_of_a_cell_that_is_in_no_file(tmp_path, endpoint, monkeypatch):
    filename = "<ipython-input-3-0123456789ab>"
    monkeypatch.setitem(linecache.cache, filename, (len(CELL), None, CELL.splitlines(keepends=True), filename))
    namespace = {"__name__": "__main__"}
    exec(compile(CELL, filename, "exec"), namespace)
    run = ramet.run("eval", eval_config(tmp_path, namespace["env"], endpoint))
    (failed,) = lines(run, "episodes", outcome="error")
    assert f'File "{filename}", line 5, in rollout\n    return {{0: 1.0}}[task["number"]]' in failed["error"]


UNGUARDED_SCRIPT = '''
from __future__ import annotations

import json
import sys
from typing import Literal

import pydantic

import ramet

with open("starts", "a") as starts:
    starts.write("x")


class Place(pydantic.BaseModel):
    city: str


def forecast(place: Place, unit: Literal["C", "F"] = "C"):
    """Look up the weather."""
    return f"20 {unit} in {place.city}"


async def rollout(task, policy):
    messages = await ramet.tool_loop(policy, [{"role": "user", "content": "Weather?"}], [forecast], max_turns=2)
    return float(messages[2]["content"] == "20 C in Oslo")


config = json.loads(sys.argv[1])
config["source"][0]["env"] = ramet.Environment([{"id": 0}, {"id": 1}], rollout)
ramet.run("eval", config | {"group_size": int(sys.argv[2])}, resume=True)
'''


def test_a_script_without_a_main_guard_runs_once_and_resumes_in_a_new_process(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    function = {"name": "forecast", "arguments": json.dumps({"place": {"city": "Oslo"}})}
    reply = completion("", "tool_calls", tool_calls=[{"id": "1", "type": "function", "function": function}])
    with mock_endpoint(lambda request: reply) as server:
        config = json.dumps(eval_config(tmp_path, None, server.url))
        for group_size in ("1", "2"):
            subprocess.run([sys.executable, "script.py", config, group_size], cwd=tmp_path, check=True)
        assert len(server.requests) == 4 * 2, "the second process ran only the two episodes that were missing"
    assert (tmp_path / "starts").read_text() == "xx"
    assert [episode["reward"] for episode in lines(tmp_path / "outputs/run", "episodes")] == [1] * 4
