"""The scores of an evaluation, and the comparison of two, against computations by hand and SciPy."""

import json
from itertools import combinations
from statistics import fmean

import pytest
from scipy.stats import binomtest

from ramet.cli.compare import compare_tasks, count_unpaired, source_scores, with_missing_tasks
from ramet.monitor.formatting import format_results
from ramet.monitor.intervals import RewardRange
from ramet.monitor.scores import Scoreboard, summaries_to_metrics
from ramet.records import Episode, Group
from ramet.rollouts import Result
from ramet.rundir.episode_records import episode_record


def records(tasks, edited=()):
    """Yield episode records. `tasks` maps a task's index to the reward, `Result` or outcome of each of its episodes."""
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


def wilson(successes, count):
    return list(binomtest(successes, count).proportion_ci(method="wilson"))


def test_a_summary_matches_a_hand_computation():
    summary = summarise({0: [1, 1, 1, 1], 1: [1, 0, "miss", "timeout"], 2: [1, 1, 0, "error"], 3: ["error"] * 4})
    assert summary["reward"] == 7 / 16 and summary["bounds"]["reward"] == [7 / 16, 12 / 16]
    assert {key: rate for key, rate in summary.items() if key.startswith("pass")} == pytest.approx(
        {"pass@1": 7 / 16, "pass@2": (1 + 3 / 6 + 5 / 6) / 4, "pass@4": 3 / 4}
        | {"pass^1": 7 / 16, "pass^2": (1 + 0 + 1 / 6) / 4, "pass^4": 1 / 4}
    )
    assert summary["bounds"]["pass@4"] == [3 / 4, 1] and summary["bounds"]["pass^4"] == [1 / 4, 2 / 4]
    assert [summary[key] for key in ("tasks", "episodes", "errors", "timeouts", "misses")] == [4, 16, 5, 1, 1]
    assert summary["failures"] == {"some error": 5, "some timeout": 1}
    assert summary["seconds"] == {"mean": 1.5, "max": 3}
    assert summaries_to_metrics({"a": summary})["eval/a/interval/high"] == summary["interval"][1]


def test_errors_widen_the_interval_to_both_bounds():
    summary = summarise(dict(enumerate([[1]] * 4 + [[0]] * 6 + [["error"]] * 10)))
    assert summary["interval"] == pytest.approx([wilson(4, 20)[0], wilson(14, 20)[1]])


@pytest.mark.parametrize("outcome", ["error", "timeout", "miss"])
@pytest.mark.parametrize(("rewards", "lowest"), [((-1, -5), -5), ((1, -1), -1), ((30, 70), 0), ((0.5, 0.7), 0)])
def test_an_episode_without_a_reward_counts_as_the_lowest(outcome, rewards, lowest):
    results = [[Result({"x": reward}, parts={"form": reward}, metrics={"moves": 4})] for reward in rewards]
    summary = summarise(dict(enumerate([*results * 5, *[[outcome]] * 10])))
    expected = pytest.approx((fmean(rewards) + lowest) / 2)
    assert summary["reward"] == summary["seats"]["x"] == summary["parts"]["form"] and summary["reward"] == expected
    assert summary["metrics"] == {"moves": 4} and bool(summary["bounds"]) == (outcome == "error")
    if max(rewards) > 0:
        assert lowest <= summary["interval"][0] < summary["reward"] < summary["interval"][1] <= max(1, *rewards)
    else:
        assert summary["interval"] is None


def test_costs_with_timeouts_are_an_upper_limit_and_have_an_interval_only_where_those_are_rare():
    some, rare = (summarise(dict(enumerate([[-1], [-2]] * 20 + [["timeout"]] * count))) for count in (10, 1))
    assert some["interval"] is None and "at most -1.600\n" in format_results({"a": some})
    assert -2 <= rare["interval"][0] < rare["reward"] < rare["interval"][1] <= -1
    assert "at most" not in format_results({"a": summarise({0: [1], 1: ["timeout"]})})


@pytest.mark.parametrize("outcome", ["timeout", "miss"])
def test_a_few_negative_rewards_among_timeouts_give_no_score(outcome):
    summary = summarise(dict(enumerate([[Result(-1, parts={"cost": -1})]] * 2 + [[outcome]] * 8 + [["error"]])))
    assert (summary["reward"], summary["interval"], summary["parts"], summary["pass@1"]) == (None, None, {}, 0)
    assert "reward" not in summary["bounds"]
    assert summarise(dict(enumerate([[1]] * 2 + [[outcome]] * 8)))["reward"] == 0.2


def test_a_few_negative_rewards_among_errors_give_no_interval():
    summary = summarise(dict(enumerate([[-1]] * 2 + [["error"]] * 8)))
    assert (summary["reward"], summary["interval"]) == (-1, None)


def test_a_later_evaluation_gains_nothing_by_hanging_on_its_worst_tasks():
    before = summarise({0: [-1], 1: [-5]})
    board = Scoreboard(before["range"])
    for record in records({0: [-1], 1: ["timeout"]}):
        board.add(record)
    assert board.summary()["reward"] == before["reward"] == -3
    for record in records({2: ["timeout"], 3: ["timeout"]}):
        board.add(record)
    assert board.summary()["reward"] == -4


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
    assert not {"eval/a/reward", "eval/a/pass@1"} & summaries_to_metrics({"a": summary}).keys()


def paired(first, second, edited=()):
    first = source_scores(records(first))["a-b"]
    second = source_scores(records(second, edited))["a-b"]
    rewards = RewardRange()
    rewards.include(first.rewards.extremes + second.rewards.extremes)
    return compare_tasks(first.tasks, second.tasks, rewards), count_unpaired(first.tasks, second.tasks)


def test_paired_differences_match_a_hand_computation():
    first = {0: [0, 0], 1: [1, "error"], 2: [1, "timeout"], 3: [1], 4: [1], 5: [1]}
    second = {0: [1, 1], 1: [1, 1], 2: [0, 1], 3: ["error"], 4: [0], 6: [0], 7: [0]}
    pairing, unpaired = paired(first, second, edited=[4])
    assert (pairing.baseline, pairing.reward) == ((2 / 4, 2.5 / 4), (2.5 / 4, 3.5 / 4))
    assert pairing.difference == (0, 1.5 / 4)
    assert -1 <= pairing.interval[0] < 0 and 1.5 / 4 < pairing.interval[1] <= 1
    assert unpaired == {"with the same id and other content": 1, "only in the baseline": 1, "not in the baseline": 2}


def test_a_run_that_hangs_on_its_worst_tasks_is_no_better():
    pairing, _ = paired({0: [-1], 1: [-3], 2: [-5]}, {0: [-1], 1: ["timeout"], 2: ["timeout"]})
    assert pairing.difference == pytest.approx((-2 / 3, -2 / 3))


def test_the_tasks_that_an_unfinished_run_lacks_are_errors():
    whole, begun = (source_scores(records(tasks))["a-b"].tasks for tasks in ({0: [1], 1: [0]}, {0: [1]}))
    assert compare_tasks(whole, with_missing_tasks(begun, whole), RewardRange()).reward == (0.5, 1)
