"""`ramet eval` and `ramet eval compare` give the right scores, through faults, interruptions and resumes.

Most tests evaluate a mock endpoint that echoes its prompt, so that a task's prompt is also its reward.
"""

import json
import re
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest

import ramet
from ramet.cli import compare
from ramet.monitor.intervals import mean_interval
from ramet.web import client
from tests.orchestrate.mock_endpoint import FAULTS, completion, http, mock_endpoint
from tests.runs import lines, rl_config, source, status

ENVIRONMENTS = Path(__file__).with_name("eval_environments.py")
KEY = "sk-made-up-for-this-test"


def prompt(request):
    return request["messages"][0]["content"]


def episode_id(request):
    return request["messages"][0]["name"]


def echo(request):
    return completion(prompt(request))


def ids(run):
    return sorted(episode["id"] for episode in lines(run, "episodes"))


def every_id(tasks, siblings):
    return sorted(f"eval-said-0-{task}-{sibling}" for task in range(tasks) for sibling in range(siblings))


def summary(run, name="said"):
    return json.loads((run / "summary.json").read_text())[name]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setattr(client, "FIRST_BACKOFF_SECONDS", 0.001)
    with mock_endpoint(echo) as server:
        yield server


@pytest.fixture
def configure(server, tmp_path):
    def configure(prompts, name="run", args=None, **top):
        (tmp_path / "tasks.txt").write_text("\n".join(map(str, prompts)))
        env = {"id": f"{ENVIRONMENTS}:said", "args": {"path": str(tmp_path / "tasks.txt"), **(args or {})}}
        return {
            "output_dir": str(tmp_path),
            "run": {"name": name},
            "model": {"name": "mock"},
            "client": {"base_url": server.url, "max_retries": 1, "api_key_var": "OPENAI_API_KEY"},
            "source": [{"name": "said", "env": env}],
        } | top

    return configure


@pytest.mark.parametrize(("ending", "marked"), [(signal.SIGKILL, "running"), (signal.SIGINT, "stopped")])
def test_a_run_that_is_ended_half_way_and_resumed_has_each_episode_once(ending, marked, server, configure, tmp_path):
    config = configure([task % 2 for task in range(40)], group_size=3, concurrency={"max_inflight": 6})
    (tmp_path / "eval.json").write_text(json.dumps(config))
    run = tmp_path / "run"
    ended = threading.Event()

    def answer_only_the_first_half(request):
        task_index = int(episode_id(request).split("-")[-2])
        if task_index >= 20:
            ended.wait()
        return echo(request)

    server.script = answer_only_the_first_half
    with subprocess.Popen([sys.executable, "-m", "ramet", "eval", "@", tmp_path / "eval.json"]) as process:
        try:
            while not (run / "episodes.jsonl").exists() or (run / "episodes.jsonl").read_bytes().count(b"\n") < 60:
                assert process.poll() is None
                time.sleep(0.02)
            process.send_signal(ending)
            process.wait(120)
        finally:
            process.kill()
            ended.set()
    assert status(run) == marked
    assert not (run / "summary.json").exists()
    assert ids(run) == every_id(20, 3)
    written = (run / "episodes.jsonl").read_bytes()[:-30]  # A kill in the middle of a write leaves the file so.
    (run / "episodes.jsonl").write_bytes(written)
    whole = {json.loads(line)["id"] for line in written.splitlines()[:-1]}

    asked_again = []

    def note_and_echo(request):
        asked_again.append(episode_id(request))
        return echo(request)

    server.script = note_and_echo
    ramet.run("eval", config, resume=True)
    assert status(run) == "done"
    assert ids(run) == every_id(40, 3)
    assert set(asked_again) == set(every_id(40, 3)) - whole
    assert (summary(run)["reward"], summary(run)["models"]) == (0.5, {"mock": 120})


def test_a_faulty_endpoint_is_retried_or_counted_and_never_scored(server, configure, tmp_path):
    tries = Counter()

    def script(request):
        how_often, _, fault = prompt(request).partition(" ")
        tries[prompt(request)] += 1
        if fault == "401":
            return http(401, f"bad key {KEY}")
        if how_often == "always" or (fault and tries[prompt(request)] == 1):
            return FAULTS[fault][1]
        return completion(".5")

    server.script = script
    passing = [f"once {fault}" for fault in FAULTS]
    lasting = [f"always {fault}" for fault in FAULTS]
    config = configure(["never", *passing, *lasting, "always 401"], concurrency={"max_inflight": 1})
    run = ramet.run("eval", config)
    result = summary(run)
    answered = len(passing) + 1
    assert (result["reward"], result["tasks"], result["errors"]) == (0.25, 2 * answered, answered)
    assert result["failures"] == Counter(cause for cause, _ in FAULTS.values()) + Counter(RequestRefused=1)
    assert result["usage"] == {"prompt_tokens": 7 * answered, "completion_tokens": 3 * answered}
    assert not any(KEY in file.read_text() for file in run.rglob("*") if file.is_file())

    # Every episode that is left fails again, which is no reason to fail the run.
    ramet.run("eval", config, resume=True)
    assert (status(run), summary(run)["errors"]) == ("done", result["errors"])
    server.script = lambda _: completion(".5")
    server.requests.clear()
    ramet.run("eval", config, resume=True)
    assert [prompt(request) for request in server.requests] == [*lasting, "always 401"]
    assert (summary(run)["errors"], ids(run)) == (0, every_id(result["episodes"], 1))
    assert len(lines(run, "metrics")) == 1


@pytest.mark.parametrize("iterator", [False, True])
def test_a_resume_follows_edited_tasks_and_overrides(iterator, server, configure):
    def asked(prompts, **overrides):
        server.requests.clear()
        run = ramet.run("eval", configure(prompts, args={"iterator": iterator}, **overrides), resume=True)
        return run, sorted(episode_id(request)[-3:] for request in server.requests)

    assert asked([0, 0, 0])[1] == ["0-0", "1-0", "2-0"]
    run, again = asked([0, 1, 0, 1], group_size=2)
    assert again == ["0-1", "1-0", "1-1", "2-1", "3-0", "3-1"]
    assert (ids(run), summary(run)["reward"]) == (every_id(4, 2), 0.5)
    run, again = asked([0, 1, 0, 1], select={"limit": 3})
    assert (again, ids(run), summary(run)["reward"]) == ([], every_id(3, 1), pytest.approx(1 / 3))


def test_a_partial_group_that_is_scored_as_one_runs_again_whole(server, configure):
    config = configure([0, 0], args={"grouped": True}, group_size=3)
    server.script = lambda request: http(500, "") if episode_id(request).endswith("1-2") else echo(request)
    assert summary(ramet.run("eval", config))["bounds"]["reward"] == pytest.approx([13 / 6, 16 / 6])
    server.script = echo
    server.requests.clear()
    run = ramet.run("eval", config, resume=True)
    assert sorted(map(episode_id, server.requests)) == every_id(2, 3)[3:]
    assert (summary(run)["reward"], ids(run)) == (3, every_id(2, 3))


def test_an_endpoint_that_refuses_everything_fails_the_run(server, configure, tmp_path):
    server.script = lambda _: http(404, "no such model")
    with pytest.raises(ramet.RunError, match="no such model"):
        ramet.run("eval", configure([1, 1]))
    assert status(tmp_path / "run") == "failed"


def test_errors_bound_the_score_and_too_many_fail_the_command(configure, tmp_path, capsys):
    config = configure([f"word {number}" for number in range(16)] + [1] * 4, concurrency={"max_inflight": 1})
    with pytest.raises(ramet.RunError, match=r"(?s)16 of 20 episodes.*eval_environments\.py.*could not convert"):
        ramet.run("eval", config)
    run = tmp_path / "run"
    assert (status(run), ids(run)) == ("failed", every_id(20, 1))
    assert (summary(run)["reward"], summary(run)["pass@1"], summary(run)["bounds"]["reward"]) == (0.2, 0.2, [0.2, 1])
    assert lines(run, "metrics")[0]["eval/said/reward"] == 0.2
    assert "0.200 to 1.000 [0.081, 1.000]" in capsys.readouterr().out
    compare.main([str(run), str(run)])
    assert "-0.800 to +0.800" in capsys.readouterr().out
    assert status(ramet.run("eval", config | {"env": {"max_error_share": 0.8}}, resume=True)) == "done"


def test_a_reply_that_the_reward_raises_on_is_not_sampled_again(server, configure):
    server.script = lambda _: completion("1" if len(server.requests) % 5 == 1 else "no number")
    config = configure(range(20), concurrency={"max_inflight": 1}, env={"max_error_share": 1})
    assert summary(ramet.run("eval", config))["reward"] == 0.2
    assert len(server.requests) == 20


def test_a_model_that_hangs_is_no_better_where_rewards_are_negative(server, configure, capsys):
    tasks = [-1] + [-3] * 4
    # An episode that uses up its budget of calls is a timeout, just as one that passes a deadline is.
    settings = {"env": {"budget": {"calls": 2}}}
    steady = ramet.run("eval", configure(tasks, "steady", **settings))
    server.script = lambda request: echo(request) if prompt(request) == "-1" else completion("wait")
    hanging = ramet.run("eval", configure(tasks, "hanging", **settings))
    assert summary(hanging)["timeouts"] == 4
    assert (summary(steady)["reward"], summary(hanging)["reward"]) == (-2.6, None)
    assert "has no score" in capsys.readouterr().out
    compare.main([str(steady), str(hanging)])
    assert re.search(r"5 +-2\.600 +-2\.600 +\+0\.000 ", capsys.readouterr().out)


def test_a_resume_reruns_the_episodes_of_another_model(server, configure):
    run = ramet.run("eval", configure([0, 1]))
    file = run / "episodes.jsonl"
    file.write_text(file.read_text().replace('"model": "mock"', '"model": "other"', 1))  # Format 1 allowed this.
    server.requests.clear()
    ramet.run("eval", configure([0, 1]), resume=True)
    assert len(server.requests) == 1
    assert summary(run)["models"] == {"mock": 2}


def test_endpoints_need_no_torch_and_a_frozen_model_is_counted_apart(server, configure, tmp_path):
    judge = {"name": "big", "base_url": server.url}
    config = configure([], source=[{"name": "said", "env": {"id": f"{ENVIRONMENTS}:judged"}}], models={"judge": judge})
    code = (
        f"import sys, ramet; ramet.run('eval', {config!r}); assert not {{'torch', 'transformers'}} & set(sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", code], check=True, stdout=subprocess.PIPE, text=True).stdout
    assert re.search(r"reward \[95% interval\] +0\.250", shown)
    assert [request["model"] for request in server.requests] == ["big"]
    assert summary(tmp_path / "run")["frozen_usage"] == {"judge": {"prompt_tokens": 7, "completion_tokens": 3}}


def test_compare_pairs_tasks_and_says_what_it_left_out(server, configure, capsys):
    first = ramet.run("eval", configure([0.1, 0.2, 0.3, 0.4, 0.5], "first"))
    server.script = lambda request: completion(str(2 * float(prompt(request))))
    second = ramet.run("eval", configure([0.1, 0.2, 0.3, 0.9], "second@1"))
    capsys.readouterr()
    compare.main([str(first), str(second)])
    shown = capsys.readouterr().out
    assert re.search(r"said +\S+second@1 +3 +0\.200 +0\.400 +\+0\.200 \[-[\d.]+, \+[\d.]+\]", shown)
    assert "1 with the same id and other content; 1 only in the baseline" in shown
    third = ramet.run("eval", configure([7], "third"))
    mistakes = {
        "at least two": [],
        "not a run": ["nowhere"],
        "only at 0": [f"{first}@3"],
        "share no task": [str(third)],
    }
    for message, others in mistakes.items():
        with pytest.raises(ramet.UserError, match=message):
            compare.main([str(first), *others])


def test_a_local_model_scores_as_it_did_during_training(model_folder, tmp_path, capsys):
    held_out = {"group_size": 2, "sampling": {"max_completion_tokens": 6}, "source": [source("letters", count=11)]}
    trained = ramet.run("rl", rl_config(model_folder, tmp_path, orchestrator={"eval": held_out}))
    online = next(metrics for metrics in lines(trained, "metrics", step=3) if "time/eval" in metrics)
    interval = [online[f"eval/letters/interval/{end}"] for end in ("low", "high")]
    assert capsys.readouterr().out.count("[{:.3f}, {:.3f}]".format(*interval)) == 2  # At the step, and at the end.

    model = {"name": str(trained / "model")}
    alone = ramet.run("eval", held_out | {"output_dir": str(tmp_path), "model": model, "seq_len": 96})
    assert summary(alone, "letters")["reward"] == pytest.approx(online["eval/letters/reward"])
    assert summary(alone, "letters")["interval"] == pytest.approx(interval)

    def mean(step, task):
        return fmean(e["reward"] for e in lines(trained, "episodes", kind="eval", step=step, task_id=task))

    gains = [mean(3, task) - mean(0, task) for task in range(11)]
    low, high = mean_interval(gains, -1, 1)
    compare.main([f"{trained}@0", str(trained), str(alone)])
    assert capsys.readouterr().out.count(f"{fmean(gains):+.3f} [{low:+.3f}, {high:+.3f}]") == 2
