"""Runs whose engines are processes of their own."""

import json
import os
import signal
import subprocess
import sys
from collections import defaultdict

import psutil
import pytest

import ramet
from tests import tiny
from tests.runs import lines, rl_config, source, status, steps
from tests.servers import KEY, serving, until

SAME = 1e-9
"""Of mismatch_kl, which is half the squared gap between two log-probabilities. A missed update gives over 1e-3."""


@pytest.fixture(scope="module")
def server(tiny_folder):
    with serving(tiny_folder()) as client:
        yield client


@pytest.fixture
def given(server, model_folder, monkeypatch):
    """The config of a run on the running server, whose weights are those of the model's folder."""
    monkeypatch.setenv("RAMET_API_KEY", KEY)
    body = {"method": "reload_weights", "kwargs": {"weights_path": str(model_folder)}}
    server.post("/collective_rpc", json=body).raise_for_status()
    return {"inference": {"base_urls": [f"{server.base_url}/v1"]}}


def trained(run):
    return lines(run, "episodes", kind="train")


def staleness(episode):
    return episode["step"] - 1 - min(episode["versions"])


def assert_the_engines_followed(run, count=3):
    assert [line["mismatch_kl/mean"] < SAME < line["optim/grad_norm"] for line in steps(run)] == [True] * count
    assert all(episode["outcome"] == "ok" and staleness(episode) == 0 for episode in trained(run))
    assert not (run / "weights").exists()


@pytest.mark.parametrize("transport", ["filesystem", "collective"])
@pytest.mark.parametrize("lora", [None, {"rank": 2, "alpha": 7}])
def test_after_each_update_the_engine_has_the_trainers_probabilities(model_folder, tmp_path, given, transport, lora):
    config = rl_config(model_folder, tmp_path, weight_broadcast={"type": transport}, **given)
    config["trainer"]["model"] = {"lora": lora}
    config["orchestrator"]["train"]["sampling"] |= {"temperature": 0.7, "top_p": 0.9}
    assert_the_engines_followed(ramet.run("rl", config))


@pytest.mark.slow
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
def test_by_the_engines_record_no_token_is_staler_than_the_bound(model_folder, tmp_path, given, bound):
    slow = [source("paced", seconds=0.6)]
    config = rl_config(
        model_folder, tmp_path, slow, orchestrator={"max_off_policy_steps": bound}, max_steps=16, **given
    )
    episodes = trained(ramet.run("rl", config))
    assert len(episodes) == 16 * 8 and max(map(staleness, episodes)) == bound
    assert any(len(episode["versions"]) > 1 for episode in episodes)


@pytest.mark.slow
def test_sft_on_two_ranks_is_evaluated_as_on_one(model_folder, tmp_path, given):
    held_out = source("letters", count=6) | {"sampling": {"max_completion_tokens": 6}}
    config = {
        "output_dir": str(tmp_path),
        "model": {"name": str(model_folder)},
        "optim": {"lr": 1e-2},
        "data": {"type": "fake", "size": 16, "batch_size": 4, "seq_len": 40},
        "eval": {"interval": 2, "source": [held_out]},
    }
    runs = [ramet.run("sft", config | more) for more in ({}, given | {"deployment": {"num_train_devices": 2}})]
    alone, sharded = ([(e["step"], e["versions"], e["reward"]) for e in lines(run, "episodes")] for run in runs)
    assert sharded == alone and {step for step, _, _ in sharded} == {0, 2, 4}
    assert [reward for step, _, reward in alone if step == 0] != [reward for step, _, reward in alone if step == 4]


@pytest.mark.parametrize("algorithm", ["opd", "sft"])
def test_a_teacher_at_a_url_teaches_as_one_loaded_here(server, model_folder, tmp_path, given, algorithm):
    student, losses = tiny.save(tmp_path / "student", seed=1), []
    for place in ({}, {"base_url": f"{server.base_url}/v1", "api_key_var": "RAMET_API_KEY"}):
        algo = {"type": algorithm, "teacher": {"name": str(model_folder)} | place}
        config = rl_config(student, tmp_path, name=f"run{len(place)}", orchestrator={"algo": algo}, max_steps=1)
        (step,) = steps(ramet.run("rl", config))
        losses.append((step["loss/mean"], step["optim/grad_norm"]))
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)


def test_a_server_with_another_model_is_refused_by_the_tensors_name(tiny_folder, tmp_path, given):
    with pytest.raises(ramet.RunError, match=r"has the tensor model.layers.0.self_attn.k_norm"):
        ramet.run("rl", rl_config(tiny_folder("qwen3"), tmp_path, **given))


def test_under_lora_a_server_with_another_base_is_refused(tmp_path, given):
    config = rl_config(tiny.save(tmp_path / "other", seed=1), tmp_path, **given)
    config["trainer"]["model"] = {"lora": {"rank": 4}}
    with pytest.raises(ramet.RunError, match="has other weights than"):
        ramet.run("rl", config)
    assert not steps(tmp_path / "run")


def test_an_update_that_cannot_be_written_costs_no_step(model_folder, tmp_path, given):
    (tmp_path / "mine.py").write_text(
        "import pathlib\n"
        "def blocking(episodes):\n"
        f"    pathlib.Path({str(tmp_path)!r}, 'run/weights/version_2').touch()\n"
        "    return list(range(len(episodes)))\n"
    )
    algo = {"type": "custom", "import_path": f"{tmp_path}/mine.py:blocking"}
    with pytest.raises(ramet.RunError, match="weights for the engines could not be written"):
        ramet.run("rl", rl_config(model_folder, tmp_path, orchestrator={"algo": algo}, **given))
    assert (tmp_path / "run/checkpoints/step_2").exists()


def test_an_engine_that_cannot_start_ends_the_run_with_its_last_words(model_folder, tmp_path):
    inference = {"vllm": {}, "vllm_command": [sys.executable, "-c", "raise SystemExit('out of memory')"]}
    with pytest.raises(ramet.RunError, match=r"Engine 0 did not start.*engine-0.log:\nout of memory"):
        ramet.run("rl", rl_config(model_folder, tmp_path, inference=inference, deployment={"num_infer_devices": 1}))


@pytest.mark.parametrize(
    ("transport", "blow"),
    [("collective", signal.SIGKILL), pytest.param("filesystem", signal.SIGSTOP, marks=pytest.mark.slow)],
)
def test_a_lost_engine_costs_no_episode_and_comes_back_with_the_current_weights(
    model_folder, tmp_path, transport, blow
):
    more = {"deployment": {"num_infer_devices": 2}, "weight_broadcast": {"type": transport}, "max_steps": 10_000}
    config = rl_config(model_folder, tmp_path, [source("letters", turns=3, jitter=0.2)], **more)
    config["trainer"]["optim"]["lr"], config["inference"] = 1e-3, {"health_interval": 1}
    (tmp_path / "rl.json").write_text(json.dumps(config))
    run = tmp_path / "run"

    def engines_by_step():
        found = defaultdict(set)
        for episode in trained(run) if (run / "episodes.jsonl").exists() else []:
            found[episode["step"]] |= {turn["engine"] for turn in episode["turns"]}
        return list(found.values())

    with subprocess.Popen([sys.executable, "-m", "ramet", "rl", "@", tmp_path / "rl.json"]) as launcher:
        try:
            until(lambda: len(engines_by_step()) >= 2)
            family = psutil.Process(launcher.pid).children(recursive=True)
            os.kill(next(process.pid for process in family if "serve" in process.cmdline()), blow)
            until(lambda: any(len(engines) == 1 for engines in engines_by_step()[:-1]))
            until(lambda: engines_by_step()[-3:] == [{0, 1}] * 3)
            family += psutil.Process(launcher.pid).children(recursive=True)
        finally:
            launcher.kill()
    assert not psutil.wait_procs(family, timeout=10)[1], "processes outlived the launcher"

    done = steps(run)
    episodes = [episode for episode in trained(run) if episode["step"] <= len(done)]
    assert len(episodes) == 8 * len(done) and {episode["outcome"] for episode in episodes} == {"ok"}
    assert max(line["mismatch_kl/mean"] for line in done) < SAME and max(map(staleness, episodes)) == 0
    moved = {episode["step"] for episode in episodes if len({turn["engine"] for turn in episode["turns"]}) > 1}
    assert len(moved) <= 1, "only the step that lost its engine may have episodes on both"
    assert status(run) == "running"
