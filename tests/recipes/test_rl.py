"""`ramet rl` on a tiny model: it learns, it is reproducible, it resumes, and it keeps its bound on staleness."""

import json
import signal
import subprocess
import sys
from collections import Counter

import psutil
import pytest

import ramet
from ramet.orchestrate import rollout_buffer
from tests import tiny
from tests.runs import lines, metric_history, rl_config, same_weights, source, status, steps
from tests.servers import until


@pytest.fixture
def sampling_ahead(monkeypatch):
    """Have runs sample as far ahead as their bound allows. Left alone, they decide that from their idle times."""
    monkeypatch.setattr(rollout_buffer, "IDLE_SHARE", -1)


def test_it_learns_and_exports_what_it_trained(model_folder, tmp_path, capsys):
    held_out = {"interval": 10, "sampling": {"max_completion_tokens": 6}, "source": [source("letters", count=16)]}
    config = rl_config(model_folder, tmp_path, max_steps=25, orchestrator={"eval": held_out, "batch_size": 16})
    run = ramet.run("rl", config)
    scores = dict(metric_history(run, "eval/letters/reward"))
    assert list(scores) == [0, 10, 20, 25]
    assert scores[25] > scores[0] + 0.3
    assert status(run) == "done"
    assert [metrics["step"] for metrics in steps(run)] == list(range(1, 26))
    for metrics in steps(run):
        assert metrics["mismatch_kl/mean"] < 1e-9
        assert metrics["tokens/computed"] < metrics["tokens/flat"]
    printed = capsys.readouterr().out
    assert f"{scores[25]:.3f}" in printed
    assert str(run / "model") in printed

    exported = tiny.hf_model(run / "model")
    from_checkpoint = tiny.ramet_model(run / "checkpoints/step_25").hf_model
    assert all(tensor.equal(from_checkpoint.state_dict()[name]) for name, tensor in exported.state_dict().items())
    episode = lines(run, "episodes", kind="eval", step=25)[0]
    prompt = tiny.tokenizer().apply_chat_template(episode["messages"][:1], add_generation_prompt=True)["input_ids"]
    turn = episode["turns"][0]
    expected = tiny.hf_logprobs(exported, prompt + turn["token_ids"])[len(prompt) - 1 :]
    assert turn["logprobs"] == pytest.approx(expected.tolist(), abs=2e-4)


def test_deterministic_runs_agree_bit_for_bit_however_environments_sleep(model_folder, tmp_path):
    def run(name, seed):
        sources = [source("letters", name, workers=2, jitter=0.05, turns=2) for name in "ab"]
        limits = {"concurrency": {"max_inflight": 5}}
        return ramet.run("rl", rl_config(model_folder, tmp_path, sources, name, limits, deterministic=True, seed=seed))

    first = run("first", 0)
    assert same_weights(first, run("second", 0))
    assert not same_weights(first, run("other", 1))


@pytest.mark.parametrize("iterator", [False, True])
def test_resumed_equals_uninterrupted(model_folder, tmp_path, iterator):
    letters = source("letters", count=5, iterator=iterator) | {"select": {"shuffle": None}}
    config = rl_config(model_folder, tmp_path, [letters], max_steps=6, deterministic=True, ckpt={"interval": 2})
    uninterrupted = ramet.run("rl", config)
    config["run"] = {"name": "resumed"}
    resumed = ramet.run("rl", config | {"max_steps": 3})
    (resumed / "checkpoints/step_3").rename(tmp_path / "lost")  # It is as if a kill had come before this save.
    ramet.run("rl", config, resume=True)
    assert same_weights(uninterrupted, resumed)
    assert [metrics["step"] for metrics in steps(resumed)] == [1, 2, 3, 4, 5, 6]
    assert [episode["id"] for episode in lines(uninterrupted, "episodes")] == [
        episode["id"] for episode in lines(resumed, "episodes")
    ]


@pytest.mark.parametrize("bound", [0, 1, 3])
def test_staleness_stays_within_its_bound_and_slow_tasks_are_not_starved(model_folder, tmp_path, sampling_ahead, bound):
    uneven = source("uneven", slow_seconds=0.3, count=20)
    config = rl_config(model_folder, tmp_path, [uneven], orchestrator={"max_off_policy_steps": bound}, max_steps=None)
    episodes = lines(ramet.run("rl", config), "episodes")
    staleness = [episode["step"] - 1 - episode["versions"][0] for episode in episodes]
    assert min(bound, 1) <= max(staleness) <= bound
    assert Counter(episode["task_id"] for episode in episodes) == dict.fromkeys(range(20), 4)


def test_the_slow_half_is_trained_as_often_as_the_fast(model_folder, tmp_path, sampling_ahead):
    uneven = source("uneven", slow_seconds=0.4, count=1000)
    config = rl_config(model_folder, tmp_path, [uneven], orchestrator={"max_off_policy_steps": 4}, max_steps=16)
    episodes = lines(ramet.run("rl", config), "episodes")
    assert Counter(episode["task_id"] % 2 for episode in episodes) == {0: 64, 1: 64}


def test_sources_mix_by_ratio(model_folder, tmp_path):
    sources = [source("letters", "often", workers=0) | {"ratio": 3}, source("letters", "rarely", workers=0)]
    run = ramet.run("rl", rl_config(model_folder, tmp_path, sources, max_steps=4))
    assert Counter(episode["source"] for episode in lines(run, "episodes")) == {"often": 24, "rarely": 8}


def test_steps_without_signal_count_and_say_why(model_folder, tmp_path, capsys):
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [source("constant", reward=0.35)]))
    assert [metrics["tokens/computed"] for metrics in steps(run)] == [0, 0, 0]
    assert "rewards are equal" in capsys.readouterr().out
    assert tiny.hf_model(run / "model").lm_head.weight.equal(tiny.hf_model(model_folder).lm_head.weight)


def test_a_signal_saves_and_stops_and_the_resume_trains_each_task_once(model_folder, tmp_path):
    gate = tmp_path / "gate"  # The second epoch waits for this file, so the run cannot end before the signal.
    uneven = source("uneven", slow_seconds=0.2, count=15, gate=str(gate))
    orchestrator = {"max_off_policy_steps": 2}
    config = rl_config(model_folder, tmp_path, [uneven], orchestrator=orchestrator, max_steps=None, epochs=2)
    run = tmp_path / "run"
    (tmp_path / "rl.json").write_text(json.dumps(config))

    def has_taken_four_steps():
        assert launcher.poll() is None
        return (run / "metrics.jsonl").exists() and len(steps(run)) >= 4

    with subprocess.Popen([sys.executable, "-m", "ramet", "rl", "@", tmp_path / "rl.json"]) as launcher:
        try:
            until(has_taken_four_steps, seconds=300)
            workers = psutil.Process(launcher.pid).children(recursive=True)
            launcher.send_signal(signal.SIGTERM)
            assert launcher.wait(120) == 0
        finally:
            launcher.kill()
    assert status(run) == "stopped"
    assert len(steps(run)) < 15
    assert workers
    assert not any(worker.is_running() for worker in workers)

    gate.touch()
    ramet.run("rl", json.loads((run / "config.json").read_text()), resume=True)
    trained = Counter((episode["epoch"], episode["task_id"]) for episode in lines(run, "episodes"))
    assert trained == {(epoch, task): 4 for epoch in range(2) for task in range(15)}
