"""Seats, frozen models, results, group scores and per-source settings, in whole runs on a tiny model."""

import asyncio

import pytest

import ramet
from tests import tiny
from tests.runs import lines, rl_config, same_weights, source, steps


def test_both_seats_are_trained_and_reported_and_rae_resumes(model_folder, tmp_path):
    settings = {"algo": {"type": "rae"}}
    config = rl_config(model_folder, tmp_path, [source("duel")], orchestrator=settings, deterministic=True)
    run = ramet.run("rl", config)
    first = steps(run)[0]
    episode = lines(run, "episodes")[0]
    assert first["tokens/trained"] == first["tokens/sampled"]
    assert first["train/duel/seats/first"] + first["train/duel/seats/second"] == pytest.approx(5)
    assert (first["train/duel/parts/gap"], first["train/duel/metrics/two"]) == (0.5, 2)
    assert episode["seat_advantages"] == episode["seat_rewards"] and episode["passed"] and episode["info"]["note"]
    config["run"] = {"name": "resumed"}
    ramet.run("rl", config | {"max_steps": 1})
    assert same_weights(run, ramet.run("rl", config, resume=True))


def test_a_frozen_seat_is_never_trained(model_folder, tmp_path):
    rival = tiny.save(tmp_path / "rival", seed=1)
    models = {"rival": {"name": str(rival), "sampling": {"max_completion_tokens": 3}}}
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [source("duel", opponent="rival")], models=models))
    episodes = lines(run, "episodes", step=3)
    turns = [(episode, turn) for episode in episodes for turn in episode["turns"]]
    assert steps(run)[2]["tokens/trained"] == sum(len(turn["token_ids"]) for _, turn in turns if not turn["model"])
    assert all(episode["reward"] == episode["seat_rewards"]["first"] for episode in episodes)
    episode, turn = next(pair for pair in turns if pair[1]["model"] == "rival")
    prompt = tiny.tokenizer().apply_chat_template(episode["messages"][:1], add_generation_prompt=True)["input_ids"]
    expected = tiny.hf_logprobs(tiny.hf_model(rival), prompt + turn["token_ids"])[len(prompt) - 1 :]
    assert turn["logprobs"] == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize(
    ("args", "cause"), [({"opponent": "absent"}, r"no \[models.absent\]"), ({"paid": ["first"]}, "seat 'second'")]
)
def test_a_seat_without_its_model_or_its_reward_is_named(model_folder, tmp_path, args, cause):
    with pytest.raises(ramet.RunError, match=cause):
        ramet.run("rl", rl_config(model_folder, tmp_path, [source("duel", **args)], max_steps=1))


def test_score_group_sees_the_successful_episodes_and_setup_spans_each_worker(model_folder, tmp_path):
    ranked = source("ranked", workers=2, log=str(tmp_path / "log"))
    run = ramet.run("rl", rl_config(model_folder, tmp_path, [ranked], max_steps=1))
    episodes = lines(run, "episodes", task_id=0, outcome="ok")
    assert [e["reward"] for e in sorted(episodes, key=lambda e: e["turns"][0]["token_ids"])] == [0, 1, 2]
    assert episodes[0]["metrics"] == {"kept": 1}
    events = (tmp_path / "log").read_text().splitlines()
    assert len(set(events)) == 4 and [event.split()[0] for event in events] == ["enter", "enter", "leave", "leave"]


def test_each_source_has_its_own_algorithm_and_group_size(model_folder, tmp_path):
    sources = [source("letters", "plain"), source("letters", "own") | {"algo": {"type": "max_rl"}, "group_size": 2}]
    run = ramet.run("rl", rl_config(model_folder, tmp_path, sources, max_steps=1))
    for name, size in (("plain", 4), ("own", 2)):
        episodes = lines(run, "episodes", source=name, task_id=0)
        mean = sum(episode["reward"] for episode in episodes) / size
        expected = [(episode["reward"] - mean) / (mean if name == "own" else 1) for episode in episodes]
        assert len(episodes) == size and [episode["advantage"] for episode in episodes] == pytest.approx(expected)


def test_echo_trains_the_bodies_of_tool_messages_after_the_first_reply(model_folder, tmp_path):
    config = rl_config(model_folder, tmp_path, [source("with_feedback")], max_steps=1, seq_len=200)
    config["orchestrator"]["algo"] = {"type": "echo"}
    run = ramet.run("rl", config)
    tokenizer = tiny.tokenizer()
    model = tiny.hf_model(model_folder)
    logprobs = []
    for episode in lines(run, "episodes"):
        tokens = tokenizer.apply_chat_template(episode["messages"][:2], add_generation_prompt=True)["input_ids"]
        for turn, body in zip(episode["turns"], ("zzz", "qq"), strict=False):
            reply = turn["token_ids"] + [tiny.END] * (turn["token_ids"][-1] != tiny.END)
            tokens += reply + tokenizer.encode(f"\n<|start|>tool\n{body}")
            logprobs += tiny.hf_logprobs(model, tokens)[-len(body) :].tolist()
            tokens += tokenizer.encode("<|end|>\n<|start|>assistant\n")
    assert steps(run)[0]["loss/mean"] == pytest.approx(-0.1 * sum(logprobs) / len(logprobs), rel=1e-5)


def test_tasks_per_minute_spaces_the_groups(model_folder, tmp_path, monkeypatch):
    day = 24 * 60 * 60
    skipped_waits = []
    sleep = asyncio.sleep

    async def skip_long_sleeps(seconds):
        if seconds > day / 2:
            skipped_waits.append(round(seconds / day))
            seconds = 0
        await sleep(seconds)

    monkeypatch.setattr(asyncio, "sleep", skip_long_sleeps)
    ramet.run("rl", rl_config(model_folder, tmp_path, orchestrator={"tasks_per_minute": 60 / day}, max_steps=1))
    assert skipped_waits == [1], "the first of the step's two groups starts at once, and the second a day later"
