import json
import math
from itertools import combinations
from statistics import fmean

import pytest

from ramet.monitor.episode_records import episode_record
from ramet.monitor.intervals import critical_t
from ramet.monitor.scores import Scoreboard, as_metrics
from ramet.orchestrate.pairing import pair, task_scores
from ramet.records import Episode, Group
from ramet.rollouts import Result


def records(tasks, edited=()):
    """`tasks` has, by index, each episode's reward, `Result` or outcome."""
    for index, endings in tasks.items():
        group = Group(f"eval-a-b-0-{index}", "eval", "a-b", {}, index, f"hash {index in edited}", 0, [])
        for sibling, ending in enumerate(endings):
            episode = Episode(f"{group.id}-{sibling}", 0, seconds=sibling)
            if isinstance(ending, str):
                episode.outcome, episode.cause = ending, f"some {ending}"
            else:
                episode.outcome, episode.result = "ok", ending if isinstance(ending, Result) else Result(ending)
            yield json.loads(json.dumps(episode_record(0, group, episode, str)))


def summarise(tasks):
    board = Scoreboard()
    for record in sorted(records(tasks), key=lambda record: record["id"][::-1]):  # the groups are interleaved
        board.add(record)
    return board.summary()


@pytest.mark.parametrize(
    ("freedom", "expected"),
    [
        (1, math.tan(0.475 * math.pi)),  # closed forms
        (2, 0.95 * math.sqrt(2 / (1 - 0.95**2))),
        (3, 3.182446),  # printed tables
        (10, 2.228139),
        (100, 1.983972),
        (10_000_000, 1.959964),  # the normal distribution
    ],
)
def test_critical_values_of_t(freedom, expected):
    assert critical_t(freedom) == pytest.approx(expected, abs=1e-6)


def test_a_summary_matches_a_hand_computation():
    summary = summarise({0: [1, 1, 1, 1], 1: [1, 0, 0, "timeout"], 2: [1, 1, 0, "error"], 3: ["error"] * 4})
    # The task means are 1, 1/4 and 2/3: in 36ths, 23 + 13, 23 - 14 and 23 + 1.
    margin = 4.302653 * math.sqrt((13**2 + 14**2 + 1**2) / 2 / 3) / 36
    assert summary["reward"] == pytest.approx(23 / 36)
    assert summary["interval"] == pytest.approx([23 / 36 - margin, 23 / 36 + margin])
    assert {key: rate for key, rate in summary.items() if key.startswith("pass")} == pytest.approx(
        {"pass@1": 23 / 36, "pass@2": (1 + 3 / 6 + 1) / 3, "pass@4": 1}
        | {"pass^1": 23 / 36, "pass^2": (1 + 0 + 1 / 3) / 3, "pass^4": 1 / 2}
    )
    assert [summary[key] for key in ("tasks", "episodes", "errors", "timeouts")] == [3, 16, 5, 1]
    assert summary["failures"] == {"some error": 5, "some timeout": 1}
    assert summary["seconds"] == {"mean": 1.5, "max": 3}
    assert as_metrics({"a": summary})["eval/a/interval/high"] == summary["interval"][1]


def test_pass_rates_are_those_of_every_subset():
    tasks = {passes: [1] * passes + [0] * (9 - passes) for passes in (0, 1, 3, 3, 8, 9)}
    summary = summarise(tasks)
    for k in (1, 2, 4, 8):
        subsets = [subset for rewards in tasks.values() for subset in combinations(rewards, k)]
        assert summary[f"pass@{k}"] == pytest.approx(fmean(map(any, subsets)))
        assert summary[f"pass^{k}"] == pytest.approx(fmean(map(all, subsets)))


def test_a_result_decides_what_passed_and_names_its_means():
    first = Result({"x": 0.5, "o": 0.1}, parts={"form": 1}, metrics={"moves": 4}, passed=True)
    summary = summarise({0: [first, Result(2.0, metrics={"moves": 7}, passed=False)]})
    assert (summary["reward"], summary["pass@1"], summary["interval"]) == (pytest.approx(1.15), 0.5, None)
    assert [summary[kind] for kind in ("seats", "parts", "metrics")] == [
        {"x": 0.5, "o": 0.1},
        {"form": 1},
        {"moves": 5.5},
    ]


def test_errors_alone_give_no_reward():
    summary = summarise({0: ["error"]})
    assert (summary["reward"], summary["errors"]) == (None, 1)
    assert not {"eval/a/reward", "eval/a/pass@1"} & as_metrics({"a": summary}).keys()


def test_paired_differences_match_a_hand_computation():
    first = {0: [0, 0], 1: [1, 0], 2: [1, "timeout"], 3: [1], 4: [1], 5: [1]}
    second = {0: [1, 1], 1: [1, "error"], 2: [0, 1], 3: ["error"], 4: [0], 6: [0], 7: [0]}
    pairing = pair(task_scores(records(first))["a-b"], task_scores(records(second, edited=[4]))["a-b"])
    margin = 4.302653 * 0.5 / math.sqrt(3)  # the differences are 1, 1/2 and 0
    assert (*pairing.means, pairing.difference) == pytest.approx((1 / 3, 5 / 6, 0.5))
    assert pairing.interval == pytest.approx((0.5 - margin, 0.5 + margin))
    assert pairing.left_out == {
        "with the same id and other content": 1,
        "only in the baseline": 1,
        "not in the baseline": 2,
        "with only errors in one of the runs": 1,
    }
