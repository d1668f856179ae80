"""A user's bug is printed once, counted, recorded and shown, also where it ends no episode."""

import json
import re
from pathlib import Path

import pytest

import ramet
from ramet.caught_errors import MAX_CAUSES, CaughtError, CaughtErrors, ToolSuccess
from ramet.check.environments import check_caught_errors
from ramet.dashboard.files import Folder
from ramet.dashboard.findings import training_findings
from ramet.dashboard.metric_index import MetricIndex
from ramet.monitor.console import ConsoleView
from ramet.monitor.intervals import RewardRange
from ramet.orchestrate.health import MAX_SHOWN, TracebackLogger
from ramet.orchestrate.sdk_tool_errors import count_sdk_tool_errors
from ramet.orchestrate.train_metrics import train_metrics
from ramet.records import Completion, Episode, Group, Request, Turn
from tests.env.deadlines import start_deadlines_when
from tests.orchestrate.mock_endpoint import completion, mock_endpoint
from tests.runs import lines

ENVIRONMENT = Path(__file__).with_name("buggy_environment.py")
LOOKUP = {"type": "function", "function": {"name": "lookup"}}
BUG = CaughtError("tool_bug", "NameError", "lookup", "env.py:3", "the bug's traceback")
REJECTED = CaughtError("tool_error", "ValueError", "lookup", "env.py:2", "the rejection's traceback")
DOWN = CaughtError("tool_error", "RuntimeError", "lookup", "env.py:1", "the outage's traceback")
BAD_CALL = CaughtError("bad_call", "BadArguments", "lookup")
WORKED = ToolSuccess("lookup")


def call(name, arguments):
    return {"id": "c0", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def look_up_capitalised_prompts(request):
    prompt = request["messages"][0]["content"]
    if len(request["messages"]) > 1 or prompt.islower():
        return completion("Done.")
    odd_calls = {"Unknown": call("search", {}), "Arguments": call("lookup", {"town": "Rome"})}
    return completion("", "tool_calls", tool_calls=[odd_calls.get(prompt, call("lookup", {"city": prompt}))])


def evaluate(tmp_path, prompts, **env):
    with mock_endpoint(look_up_capitalised_prompts) as server:
        config = {
            "output_dir": str(tmp_path),
            "model": {"name": "mock"},
            "client": {"base_url": server.url},
            "group_size": 2,
            "concurrency": {"max_inflight": 1},
            "source": [{"name": "mine", "env": {"id": f"{ENVIRONMENT}:env", "args": {"prompts": prompts}, **env}}],
        }
        run = ramet.run("eval", config)
    return run, json.loads((run / "summary.json").read_text())["mine"]


def episode_with(*reports, turns=None):
    episode = Episode("episode", 0, turns or [turn_of([])], outcome="ok", result=ramet.Result(0.0))
    for report in reports:
        episode.caught.add(report)
    return episode


def turn_of(messages):
    reply = ramet.Reply("", {"role": "assistant", "content": ""}, "stop", [], [], [])
    return Turn(messages, [LOOKUP], Request([], 1), Completion(finish_reason="stop"), reply, train=True)


def test_an_evaluation_prints_counts_and_records_each_cause(tmp_path, capsys):
    prompts = ["first line", "second line", "Rome", "Oslo", "Paris", "Atlantis", "Unknown", "Arguments"]
    run, summary = evaluate(tmp_path, [*prompts, "task", "awaited", "thread", "logged", "refused", "flaky"], retries=1)
    assert summary["caught"] == {
        "tool_bug/lookup/NameError": 4,
        "tool_error/lookup/ValueError": 2,
        "bad_call/UnknownTool": 2,
        "bad_call/lookup/BadArguments": 2,
        "background/KeyError": 4,
        "logged/KeyError": 2,
        "refused/BadRequest": 2,
        "retried/KeyError": 6,
    }
    totals = [summary[key] for key in ("errors", "tool_calls", "tool_errors", "tool_bugs", "other_errors")]
    assert totals == [4, 12, 10, 4, 14]

    printed = capsys.readouterr().out
    assert printed.count("NameError: name 'populations' is not defined") == 1
    assert 'buggy_environment.py", line 18, in lookup' in printed and "tool_loop.py" not in printed
    assert printed.count("ValueError: There is no \\x1b[31mAtlantis.") == 1 and "\x1b" not in printed
    assert re.findall(r"Episode (\S+) failed", printed) == ["eval-mine-0-0-0", "eval-mine-0-1-0"]
    assert printed.count("a background task or thread of the environment failed") == 1
    assert "errors 4  tool errors 10  tool bugs 4  other errors 14" in printed
    assert ["caught/tool_bug/lookup/NameError", "4"] in [line.split() for line in printed.splitlines()]

    assert [e["caught_errors"][0]["kind"] for e in lines(run, "episodes", task_id=8)] == ["background"] * 2
    (rome,) = lines(run, "episodes", id="eval-mine-0-2-0")
    assert rome["outcome"] == "ok" and "return populations[city]" in rome["caught_errors"][0]["error"]
    assert rome["messages"][2]["content"] == "Error: lookup raised NameError: name 'populations' is not defined"


def test_a_tools_bug_is_kept_when_its_episode_then_times_out(tmp_path, monkeypatch):
    start_deadlines_when(monkeypatch, lambda job, attempt: attempt.caught.counts)
    _, summary = evaluate(tmp_path, ["Hang", "Paris"], timeout={"idle": 0.1}, retries=1)
    assert summary["timeouts"] == 2 and summary["caught"] == {"tool_bug/lookup/NameError": 2}


def test_a_step_shows_its_counts_on_its_line_and_in_the_dashboard(tmp_path, capsys):
    def step(*episodes):
        group = Group("group", "train", "mine", {}, 0, "", 0, list(episodes))
        return train_metrics([group], 0, {"mine": RewardRange()}) | {"time/step": 1.0}

    healthy = step(episode_with(WORKED))
    broken = step(episode_with(BUG, BUG, WORKED), episode_with(BUG, BAD_CALL))
    assert (broken["episodes/tool_calls"], broken["caught/mine/tool_bug/lookup/NameError"]) == (5, 3)
    console = ConsoleView()
    console.print_metrics(1, healthy)
    console.print_metrics(2, broken)
    console.close()
    assert capsys.readouterr().out.splitlines() == ["step    1  1.0 s", "step    2  1.0 s  tool errors 4  tool bugs 3"]

    def findings(*records):
        text = "".join(json.dumps({"step": number, "time": 0} | record) + "\n" for number, record in records)
        (tmp_path / "metrics.jsonl").write_text(text)
        with MetricIndex(Folder(tmp_path), 0).current() as index:
            return {finding.title: finding.text for finding in training_findings(index)}

    assert findings((1, healthy)) == {}
    assert "3 such errors. The commonest is NameError, in the tool lookup." in findings((1, broken))["A tool is broken"]
    evaluation = {"time/eval": 1, "eval/held-out/caught/tool_bug/lookup/NameError": 7}
    assert "at step 1, held-out had 7" in findings((1, healthy), (1, evaluation))["A tool is broken"]
    assert findings((0, evaluation), (1, healthy), (1, {"time/eval": 1})) == {}


def test_many_distinct_errors_are_capped_but_do_not_hide_a_bug(caplog):
    rejections = [CaughtError("tool_error", "ValueError", "lookup", f"env.py:{line}", "text") for line in range(100)]
    tracebacks = TracebackLogger()
    for error in [*rejections, BUG]:
        tracebacks.show(episode_with(error))
    assert len(caplog.records) == MAX_SHOWN + 1 and BUG.text in caplog.text

    counts = episode_with(*rejections, BUG).caught.counts
    assert counts.total() == 101 and len(counts) == MAX_CAUSES + 2 and list(counts)[-1].text == BUG.text


def test_an_attempt_that_lost_its_worker_is_not_counted():
    caught = CaughtErrors()
    for _ in range(2):
        caught.begin_attempt()
        caught.add(BUG)
        caught.add(WORKED)
    assert (caught.counts, caught.tool_successes) == ({BUG: 1}, {"lookup": 1})


@pytest.mark.parametrize(
    ("reports", "verdict", "words"),
    [
        ([WORKED, REJECTED, REJECTED, BAD_CALL], "pass", "2 of 3 calls failed, 0 by a bug"),
        ([BUG], "fail", BUG.text),
        ([DOWN], "fail", DOWN.text),
        ([REJECTED] * 4, "fail", REJECTED.text),
        ([WORKED, REJECTED, REJECTED, BUG], "fail", BUG.text),
        ([REJECTED], "skipped", "too few calls"),
        ([], "skipped", "the model never called it"),
        ([BAD_CALL] * 2, "skipped", "2 calls all had wrong arguments"),
    ],
)
def test_ramet_check_judges_a_tool_by_its_failures(reports, verdict, words):
    (finding,) = check_caught_errors("mine", [episode_with(), *map(episode_with, reports)])
    assert (finding.name, finding.verdict) == ("tool lookup (mine)", verdict) and words in str(finding)


def test_the_check_fails_where_background_tasks_keep_dying():
    died = episode_with(CaughtError("background", "KeyError", text="its traceback"))
    _, finding = check_caught_errors("mine", [died, episode_with()])
    assert finding.verdict == "fail" and "its traceback" in str(finding)


def episode_with_results(*texts):
    messages = [{"role": "user", "content": "Go."}]
    turns = [turn_of(messages)]
    for text in texts:
        asked = {"role": "assistant", "content": "", "tool_calls": [call("lookup", {})]}
        messages = [*messages, asked, {"role": "tool", "tool_call_id": "c0", "content": text}]
        turns += [turn_of(messages), turn_of(messages)]
    episode = episode_with(turns=turns)
    count_sdk_tool_errors(episode)
    return episode


async def test_the_errors_that_an_mcp_server_swallows_are_read_from_its_messages():
    from mcp import Client
    from mcp.server.mcpserver import MCPServer

    from tests.env.buggy_environment import lookup

    server = MCPServer("cities")
    server.tool()(lookup)
    async with Client(server) as client:
        results = [await client.call_tool("lookup", given) for given in ({"city": "Rome"}, {}, {"city": "Paris"})]
    broken, bad, good = (result.content[0].text for result in results)

    caught = episode_with_results(broken, bad, good, broken).caught
    assert {error.kind: count for error, count in caught.counts.items()} == {"tool_error": 2, "bad_call": 1}
    assert caught.tool_successes == {"lookup": 1}
    (finding,) = check_caught_errors("mine", [episode_with_results(broken)])
    assert finding.verdict == "fail" and "name 'populations' is not defined" in str(finding)
    (finding,) = check_caught_errors("mine", [episode_with_results(good)])
    assert finding.verdict == "skipped" and "outside ramet.tool_loop" in str(finding)
