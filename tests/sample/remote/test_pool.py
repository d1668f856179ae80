"""Whole runs whose engines are separate processes: weight updates, staleness, teachers, and lost engines."""

import json
import os
import signal
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import psutil
import pytest

import ramet
from ramet.orchestrate.rollout_buffer import GroupQueue
from tests import tiny
from tests.runs import lines, rl_config, source, status, steps
from tests.servers import KEY, serving, until

MAX_MISMATCH = 1e-9
"""The limit on mismatch_kl, half the squared gap between log-probabilities. A missed update gives over 1e-3."""
STRAGGLER = f"{Path(__file__).with_name('straggler_environment.py')}:straggler"


@pytest.fixture(scope="module")
def server(tiny_folder):
    with serving(tiny_folder()) as client:
        yield client


@pytest.fixture
def on_server(server, model_folder, monkeypatch):
    """Reset the server to the weights in the model's folder, and return the config that makes a run use it."""
    monkeypatch.setenv("RAMET_API_KEY", KEY)
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(model_folder)}}
    server.post("/collective_rpc", json=body).raise_for_status()
    return {"inference": {"base_urls": [f"{server.base_url}/v1"]}}


def trained(run):
    return lines(run, "episodes", kind="train")


def staleness(episode):
    return episode["step"] - 1 - min(episode["versions"])


def assert_the_engines_followed(run, count=3):
    assert [line["mismatch_kl/mean"] < MAX_MISMATCH < line["optim/grad_norm"] for line in steps(run)] == [True] * count
    assert all(episode["outcome"] == "ok" and staleness(episode) == 0 for episode in trained(run))
    assert not (run / "weights").exists()


@pytest.mark.parametrize("transport", ["filesystem", "collective"])
@pytest.mark.parametrize("lora", [None, {"rank": 2, "alpha": 7}])
def test_after_each_update_the_engine_has_the_trainers_probabilities(
    model_folder, tmp_path, on_server, transport, lora
):
    config = rl_config(model_folder, tmp_path, weight_broadcast={"type": transport}, **on_server)
    config["trainer"]["model"] = {"lora": lora}
    config["orchestrator"]["train"]["sampling"] |= {"temperature": 0.7, "top_p": 0.9}
    assert_the_engines_followed(ramet.run("rl", config))


@pytest.mark.slow
@pytest.mark.ci
def test_a_sharded_moe_replays_the_routes_of_two_engines_and_resumes_on_the_other_transport(tiny_folder, tmp_path):
    deployment = {"num_train_devices": 2, "num_infer_gpus": 2}
    config = rl_config(tiny_folder("gpt_oss"), tmp_path, deployment=deployment, weight_broadcast={"type": "nccl"})
    config["trainer"]["model"] = {"router_replay": True, "ep": 2}
    before = set(psutil.Process().children(recursive=True))
    ramet.run("rl", config)
    config |= {
        "max_steps": 5,
        "weight_broadcast": {"type": "filesystem"},
        "deployment": deployment | {"num_infer_gpus": 1},
    }
    run = ramet.run("rl", config, resume=True)
    assert_the_engines_followed(run, count=5)
    assert {turn["engine"] for episode in trained(run) for turn in episode["turns"]} == {0, 1}
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize("bound", [1, pytest.param(4, marks=pytest.mark.slow)])
def test_no_token_is_staler_than_the_bound(server, model_folder, tmp_path, on_server, monkeypatch, bound):
    # A run decides from its idle times how far to sample ahead. Here it always goes as far as it may.
    as_far_as_allowed = property(lambda buffer: bound, lambda buffer, value: None)
    monkeypatch.setattr(GroupQueue, "batches_ahead", as_far_as_allowed, raising=False)
    arguments = {"server_url": str(server.base_url).rstrip("/"), "key": KEY, "version": bound}
    sources = [{"name": "straggler", "env": {"id": STRAGGLER, "args": arguments, "workers": 1}}]
    orchestrator = {"max_off_policy_steps": bound}
    config = rl_config(model_folder, tmp_path, sources, orchestrator=orchestrator, max_steps=16, **on_server)
    episodes = trained(ramet.run("rl", config))
    assert [episode["outcome"] for episode in episodes] == ["ok"] * 16 * 8
    assert max(map(staleness, episodes)) == bound
    assert any(len(episode["versions"]) > 1 for episode in episodes)


@pytest.mark.slow
def test_sft_on_two_ranks_is_evaluated_as_on_one(model_folder, tmp_path, on_server):
    held_out = source("letters", count=6) | {"sampling": {"max_completion_tokens": 6}}
    config = {
        "output_dir": str(tmp_path),
        "model": {"name": str(model_folder)},
        "optim": {"lr": 1e-2},
        "data": {"type": "fake", "size": 16, "batch_size": 4, "seq_len": 40},
        "eval": {"interval": 2, "source": [held_out]},
    }
    runs = [ramet.run("sft", config | more) for more in ({}, on_server | {"deployment": {"num_train_devices": 2}})]
    alone, sharded = ([(e["step"], e["versions"], e["reward"]) for e in lines(run, "episodes")] for run in runs)
    assert sharded == alone
    assert {step for step, _, _ in sharded} == {0, 2, 4}
    assert [reward for step, _, reward in alone if step == 0] != [reward for step, _, reward in alone if step == 4]


@pytest.mark.parametrize("algorithm", ["opd", "sft"])
def test_a_teacher_at_a_url_teaches_as_one_loaded_here(server, model_folder, tmp_path, on_server, algorithm):
    student = tiny.save(tmp_path / "student", seed=1)
    losses = []
    for place in ({}, {"base_url": f"{server.base_url}/v1", "api_key_var": "RAMET_API_KEY"}):
        algo = {"type": algorithm, "teacher": {"name": str(model_folder)} | place}
        config = rl_config(student, tmp_path, name=f"run{len(place)}", orchestrator={"algo": algo}, max_steps=1)
        (step,) = steps(ramet.run("rl", config))
        losses.append((step["loss/mean"], step["optim/grad_norm"]))
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_a_server_with_another_model_is_refused_by_the_tensors_name(tiny_folder, tmp_path, on_server):
    with pytest.raises(ramet.RunError, match=r"has the tensor model.layers.0.self_attn.k_norm"):
        ramet.run("rl", rl_config(tiny_folder("qwen3"), tmp_path, **on_server))


def test_under_lora_a_server_with_another_base_is_refused(tmp_path, on_server):
    config = rl_config(tiny.save(tmp_path / "other", seed=1), tmp_path, **on_server)
    config["trainer"]["model"] = {"lora": {"rank": 4}}
    with pytest.raises(ramet.RunError, match="has other weights than"):
        ramet.run("rl", config)
    assert not steps(tmp_path / "run")


def test_an_update_that_cannot_be_written_costs_no_step(model_folder, tmp_path, on_server):
    (tmp_path / "mine.py").write_text(
        "import pathlib\n"
        "def blocking(episodes):\n"
        f"    pathlib.Path({str(tmp_path)!r}, 'run/weights/version_2').touch()\n"
        "    return list(range(len(episodes)))\n"
    )
    algo = {"type": "custom", "import_path": f"{tmp_path}/mine.py:blocking"}
    with pytest.raises(ramet.RunError, match="weights for the engines could not be written"):
        ramet.run("rl", rl_config(model_folder, tmp_path, orchestrator={"algo": algo}, **on_server))
    assert (tmp_path / "run/checkpoints/step_2").exists()


def test_an_engine_that_cannot_start_ends_the_run_with_the_end_of_its_log(model_folder, tmp_path):
    inference = {"vllm": {}, "vllm_command": [sys.executable, "-c", "raise SystemExit('out of memory')"]}
    with pytest.raises(ramet.RunError, match=r"Engine 0 did not start.*engine-0.log:\nout of memory"):
        ramet.run("rl", rl_config(model_folder, tmp_path, inference=inference, deployment={"num_infer_devices": 1}))


@pytest.mark.parametrize(
    ("transport", "fatal_signal"),
    [("collective", signal.SIGKILL), pytest.param("filesystem", signal.SIGSTOP, marks=pytest.mark.slow)],
)
def test_a_lost_engine_costs_no_episode_and_comes_back_with_the_current_weights(
    model_folder, tmp_path, transport, fatal_signal
):
    more = {"deployment": {"num_infer_devices": 2}, "weight_broadcast": {"type": transport}, "max_steps": 10_000}
    config = rl_config(model_folder, tmp_path, [source("letters", turns=3, jitter=0.2)], **more)
    config["trainer"]["optim"]["lr"] = 1e-3
    config["inference"] = {"health_interval": 1}
    (tmp_path / "rl.json").write_text(json.dumps(config))
    run = tmp_path / "run"

    def engines_by_step():
        found = defaultdict(set)
        for episode in trained(run) if (run / "episodes.jsonl").exists() else []:
            found[episode["step"]] |= {turn["engine"] for turn in episode["turns"]}
        return list(found.values())

    # A healthy engine must not be taken for lost on a slow machine. Only a frozen one has to outlast the check.
    check_timeout = 30 if fatal_signal == signal.SIGSTOP else 600
    program = (
        "import runpy; from ramet.sample.remote import pool; "
        f"pool.MIN_CHECK_TIMEOUT = {check_timeout}; runpy.run_module('ramet', run_name='__main__')"
    )
    with subprocess.Popen([sys.executable, "-c", program, "rl", "@", tmp_path / "rl.json"]) as launcher:
        try:
            until(lambda: len(engines_by_step()) >= 2, seconds=300)
            family = psutil.Process(launcher.pid).children(recursive=True)
            os.kill(next(process.pid for process in family if "serve" in process.cmdline()), fatal_signal)
            until(lambda: any(len(engines) == 1 for engines in engines_by_step()[:-1]))
            until(lambda: engines_by_step()[-3:] == [{0, 1}] * 3, seconds=300)
            family += psutil.Process(launcher.pid).children(recursive=True)
        finally:
            launcher.kill()
    assert not psutil.wait_procs(family, timeout=120)[1], "processes outlived the launcher"

    done = steps(run)
    episodes = [episode for episode in trained(run) if episode["step"] <= len(done)]
    assert len(episodes) == 8 * len(done)
    assert {episode["outcome"] for episode in episodes} == {"ok"}
    assert max(line["mismatch_kl/mean"] for line in done) < MAX_MISMATCH
    assert max(map(staleness, episodes)) == 0
    moved = {episode["step"] for episode in episodes if len({turn["engine"] for turn in episode["turns"]}) > 1}
    assert len(moved) <= 1, "only the step that lost its engine may have episodes on both"
    assert status(run) == "running"
