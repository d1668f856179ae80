"""Computes an evaluation's results from the records in `episodes.jsonl`: mean reward, pass@k, and counts of errors.

Start at `Scoreboard`. It reads nothing but those records, so a resumed evaluation and the dashboard get the same
numbers as an undisturbed run. Each *source*, which is an environment with its tasks, is scored on its own.

Every episode counts, so that a model gains nothing by failing on its hardest tasks. An episode has one of four
outcomes. If it is "ok", the episode has a reward. A "timeout", and a "miss" (a reply that the agent's code could not
use), count as the lowest reward. What an "error" would have got is unknown, so errors give each score two bounds, and
the lower one is reported as the score. docs/evaluation.md has the details.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from ramet.caught_errors import TOOL_KINDS
from ramet.monitor.intervals import CONFIDENCE, Interval, RewardRange, mean_interval
from ramet.records import Metrics
from ramet.rundir.episode_records import EpisodeRecord, is_cut_off

EvalSummary = dict[str, Any]
"""The results of one source, as `summary.json` holds them."""

_NAMED_FIELDS = {"seats": "seat_rewards", "parts": "parts", "metrics": "metrics"}
"""For each table of named means in a summary, the field of an episode record that it averages."""


class Scoreboard:
    """The results of one source. It takes episodes in any order, and keeps only a few numbers for each task."""

    def __init__(self, earlier_rewards: Iterable[float] = ()) -> None:
        """`earlier_rewards` come from the run's earlier evaluations. They only widen the range of rewards."""
        self._range = RewardRange()
        self._range.include(earlier_rewards)
        self._has_earlier_rewards = bool(self._range.extremes)
        self._tasks: defaultdict[int, TaskScore] = defaultdict(TaskScore)
        self._outcomes: Counter[str] = Counter()
        self._failure_causes: Counter[str] = Counter()
        self._caught = CaughtCounts()
        self._models: Counter[str] = Counter()
        self._token_usage: defaultdict[str | None, Counter[str]] = defaultdict(Counter)  # The key None is the policy.
        self._named_means = NamedMeans()
        self._cut_off = 0
        self._total_seconds = 0.0
        self._longest_seconds = 0.0

    @property
    def episodes(self) -> int:
        """How many episodes have been added."""
        return self._outcomes.total()

    def add(self, record: EpisodeRecord) -> None:
        """Count one episode."""
        self._add_counts(record)
        task_index, _ = episode_position(record)
        self._tasks[task_index].add(record)
        if record["outcome"] == "ok":
            self._range.include([record["reward"]])
            for kind, field in _NAMED_FIELDS.items():
                self._named_means.add(kind, record[field])

    def summary(self) -> EvalSummary:
        """Return the results over the episodes so far."""
        named_means = self._named_means.means(self._unfinished)
        if self._reward_may_be_too_high:
            named_means |= {"seats": {}, "parts": {}}
        return {
            **self._scores(),
            "range": self._range.extremes or None,
            "tasks": len(self._tasks),
            "episodes": self.episodes,
            "errors": self._outcomes["error"],
            "timeouts": self._outcomes["timeout"],
            "misses": self._outcomes["miss"],
            "cut_off": self._cut_off,
            "failures": dict(self._failure_causes),
            **self._caught.totals(),
            "caught": dict(self._caught.by_cause),
            "usage": dict(self._token_usage[None]),
            "frozen_usage": {model: dict(usage) for model, usage in self._token_usage.items() if model},
            "seconds": {"mean": self._total_seconds / max(self.episodes, 1), "max": self._longest_seconds},
            **named_means,
            "models": dict(self._models),
        }

    def _add_counts(self, record: EpisodeRecord) -> None:
        self._outcomes[record["outcome"]] += 1
        self._models[record["model"]] += 1
        if record["outcome"] in ("error", "timeout"):
            self._failure_causes[record["cause"] or record["outcome"]] += 1
        self._caught.add(record)
        self._cut_off += is_cut_off(record)
        self._total_seconds += record["seconds"]
        self._longest_seconds = max(self._longest_seconds, record["seconds"])
        for turn in record["turns"]:
            for key in ("prompt_tokens", "completion_tokens"):
                self._token_usage[turn["model"]][key] += turn[key]

    def _scores(self) -> EvalSummary:
        """Return the summary's mean reward, its interval, the pass rates, and their bounds if there were errors."""
        if not self._tasks or not (self._range.extremes or self._outcomes["miss"]):
            return {"reward": None, "interval": None, "bounds": {}}  # Nothing shows where the rewards lie.
        tasks = self._tasks.values()
        task_bounds = [task.bounds(self._range) for task in tasks]
        low, high = mean_bounds(task_bounds)
        rates = _pass_rates(_PassCount(task.episodes, task.passes) for task in tasks)

        bounds = {}
        if self._outcomes["error"]:
            best_rates = _pass_rates(_PassCount(task.episodes, task.passes + task.errors) for task in tasks)
            bounds["reward"] = [low, high]
            bounds |= {key: [rate, best_rates[key]] for key, rate in rates.items()}

        if self._reward_may_be_too_high:
            bounds.pop("reward", None)
            return {"reward": None, "interval": None, **rates, "bounds": bounds}
        return {"reward": low, "interval": self._interval(task_bounds), **rates, "bounds": bounds}

    def _interval(self, task_bounds: Sequence[Interval]) -> list[float] | None:
        """Return the 95% interval of the mean reward over tasks, or None if the rewards' range is too uncertain."""
        if not self._range.supports_interval(len(task_bounds)) or self._floor_is_too_uncertain:
            return None
        low, high = self._range.limits(with_floor=self._unfinished > 0)
        interval = interval_around(task_bounds, low, high)
        return list(interval) if interval else None

    @property
    def _unfinished(self) -> int:
        """How many episodes have no reward."""
        return self.episodes - self._outcomes["ok"]

    @property
    def _floor_is_too_uncertain(self) -> bool:
        """Whether too many episodes count as a negative floor, which is only the lowest reward that was seen.

        If no reward is positive, the rewards are costs, and a slow episode probably costs more than any that finished.
        Far fewer such episodes are tolerated then.
        """
        tolerated_share = 1 - CONFIDENCE if self._range.highest <= 0 else 0.5
        return self._range.floor < 0 and self._unfinished > tolerated_share * self.episodes

    @property
    def _reward_may_be_too_high(self) -> bool:
        """Whether so many episodes timed out or missed that no mean reward should be reported.

        Those episodes count as the lowest reward that was seen. If that is negative, and only the few easy episodes
        that finished have set it, their true rewards are probably lower.
        """
        timeouts_and_misses = self._outcomes["timeout"] + self._outcomes["miss"]
        return self._range.floor < 0 and timeouts_and_misses > self._outcomes["ok"] and not self._has_earlier_rewards


@dataclass(slots=True)
class TaskScore:
    """The sums over the episodes of one task."""

    episodes: int = 0
    finished: int = 0
    """How many episodes have a reward."""
    errors: int = 0
    passes: int = 0
    total_reward: float = 0.0
    """The sum of the finished episodes' rewards."""

    def add(self, record: EpisodeRecord) -> None:
        """Count one episode of the task."""
        self.episodes += 1
        if record["outcome"] == "error":
            self.errors += 1
        elif record["outcome"] == "ok":
            self.finished += 1
            self.passes += bool(record["passed"])
            self.total_reward += record["reward"]

    def bounds(self, rewards: RewardRange) -> Interval:
        """Return the task's mean reward if its errors had all got the least, and if they had all got the most."""
        low = self.total_reward + (self.episodes - self.finished) * rewards.floor
        high = low + self.errors * (rewards.ceiling - rewards.floor)
        return low / self.episodes, high / self.episodes


class NamedMeans:
    """Running means of an episode's named values, which are of three kinds.

    "seats" are the rewards of the roles in a multi-agent episode, "parts" are the components of a reward, and
    "metrics" are any other numbers that the environment reports.
    """

    def __init__(self) -> None:
        self._totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._counts: Counter[tuple[str, str]] = Counter()
        self._ranges: defaultdict[tuple[str, str], RewardRange] = defaultdict(RewardRange)

    def add(self, kind: str, values: Mapping[str, float | None]) -> None:
        """Add one episode's values of one kind. None, which is how a record holds NaN, is skipped."""
        for name, value in values.items():
            if value is not None:
                self._totals[kind, name] += value
                self._counts[kind, name] += 1
                self._ranges[kind, name].include([value])

    def means(self, unfinished: int) -> dict[str, Metrics]:
        """Return the means by kind and name, given how many episodes have no reward.

        Seats and parts are rewards, so those episodes count as their lowest value. A metric has no worse end, so they
        are left out of its mean.
        """
        means: dict[str, Metrics] = {kind: {} for kind in _NAMED_FIELDS}
        for (kind, name), count in sorted(self._counts.items()):
            missing = 0 if kind == "metrics" else unfinished
            total = self._totals[kind, name] + missing * self._ranges[kind, name].floor
            means[kind][name] = total / (count + missing)
        return means


class CaughtCounts:
    """Counts the errors that did not end their episodes, such as a tool that raised. Training uses it too."""

    def __init__(self) -> None:
        self.by_cause: Counter[str] = Counter()
        """The counts by `<kind>/<cause>`, or by `<kind>/<tool>/<cause>` for an error in a tool."""
        self._by_kind: Counter[str] = Counter()
        self._tool_successes = 0

    def add(self, record: Mapping[str, Any]) -> None:
        """Count an episode record's `caught_errors` and `tool_successes`. A record of format 1 has neither."""
        self._tool_successes += sum(record.get("tool_successes", {}).values())
        for error in record.get("caught_errors", ()):
            labels = [label for label in (error["kind"], error["tool"], error["cause"]) if label]
            self.by_cause["/".join(labels)] += error["count"]
            self._by_kind[error["kind"]] += error["count"]

    def totals(self) -> dict[str, int]:
        """Return the counts for tools if any tool was called, and the count of other errors if there are any."""
        tool_errors = sum(self._by_kind[kind] for kind in TOOL_KINDS)
        other_errors = self._by_kind.total() - tool_errors
        totals = {}
        if self._tool_successes or tool_errors:
            totals["tool_calls"] = self._tool_successes + tool_errors
            totals["tool_errors"] = tool_errors
            totals["tool_bugs"] = self._by_kind["tool_bug"]
        if other_errors:
            totals["other_errors"] = other_errors
        return totals


def episode_position(record: EpisodeRecord) -> tuple[int, int]:
    """Return the index of an episode's task in its source, and the index of the episode in its group."""
    _, task_index, index_in_group = record["id"].rsplit("-", 2)
    return int(task_index), int(index_in_group)


def mean_bounds(bounds: Sequence[Interval]) -> Interval:
    """Return the mean of the lower bounds and the mean of the upper bounds."""
    return fmean(low for low, _ in bounds), fmean(high for _, high in bounds)


def interval_around(bounds: Sequence[Interval], low: float, high: float) -> Interval | None:
    """Return the 95% interval of the mean of values that are each known only to lie within their `bounds`.

    All values lie from `low` to `high`. With fewer than two values, the result is None.
    """
    worst_case = mean_interval([lower for lower, _ in bounds], low, high)
    best_case = mean_interval([upper for _, upper in bounds], low, high)
    if worst_case is None or best_case is None:
        return None
    return worst_case[0], best_case[1]


class _PassCount(NamedTuple):
    """How many episodes a task had, and how many of them passed."""

    episodes: int
    passes: int

    def chance_that_any_passes(self, k: int) -> float:
        return 1 - math.comb(self.episodes - self.passes, k) / math.comb(self.episodes, k)

    def chance_that_all_pass(self, k: int) -> float:
        return math.comb(self.passes, k) / math.comb(self.episodes, k)


def _pass_rates(tasks: Iterable[_PassCount]) -> Metrics:
    """Return `pass@k` and `pass^k` for k = 1, 2, 4 and so on, each over the tasks that have at least k episodes.

    They are the chances that any, and that all, of k episodes pass, when those are chosen at random from a task's.
    """
    frequencies = Counter(tasks)
    most_episodes = max((count.episodes for count in frequencies), default=0)
    any_passes = {}
    all_pass = {}
    for power in range(most_episodes.bit_length()):
        k = 2**power
        counts = [count for count in sorted(frequencies) if count.episodes >= k]
        weights = [frequencies[count] for count in counts]
        any_passes[f"pass@{k}"] = fmean([count.chance_that_any_passes(k) for count in counts], weights)
        all_pass[f"pass^{k}"] = fmean([count.chance_that_all_pass(k) for count in counts], weights)
    return any_passes | all_pass


# Scores as lines of `metrics.jsonl`


def summaries_to_metrics(summaries: Mapping[str, EvalSummary]) -> Metrics:
    """Flatten each source's summary to keys such as `eval/<source>/reward`. A pair becomes `low` and `high`."""
    metrics: Metrics = {}
    for source, summary in summaries.items():
        metrics |= _flatten(f"eval/{source}", summary | {"models": None})  # The models' names are not metrics.
    return metrics


def _flatten(key: str, value: Any) -> Metrics:
    if value is None:
        return {}
    if isinstance(value, list):
        value = dict(zip(("low", "high"), value, strict=True))
    if not isinstance(value, dict):
        return {key: value}
    metrics: Metrics = {}
    for name, item in value.items():
        metrics |= _flatten(f"{key}/{name}", item)
    return metrics


def upgrade_format_1_metrics(line: dict[str, Any]) -> dict[str, Any]:
    """Return a line of `metrics.jsonl` whose mean rewards and pass@1 cover every episode, as they do in format 2.

    Format 1, the run directory of earlier releases, left failed episodes out of its means. Its lines are recognised by
    having no count of `misses`. Their means are turned into bounds with the counts that they do have. A line of format
    2 is returned unchanged.
    """
    line = dict(line)
    if line.get("reward/mean") is not None and "episodes/ok" in line and "episodes/misses" not in line:
        errors = line["episodes/errors"]
        low, high = _format_1_bounds(line["reward/mean"], line["episodes/ok"], errors, line["episodes/timeouts"])
        line["reward/mean"] = low
        if errors:
            line["reward/upper_bound"] = high

    for key in list(line):
        match = re.fullmatch(r"(eval/[^/]+)/(reward|pass@1)", key)
        if not match:
            continue
        prefix, name = match.groups()
        errors = line.get(f"{prefix}/errors")
        if errors and f"{prefix}/misses" not in line:
            low, high = _format_1_bounds(line[key], line[f"{prefix}/episodes"] - errors, errors)
            line |= {key: low, f"{prefix}/bounds/{name}/low": low, f"{prefix}/bounds/{name}/high": high}
            line.pop(f"{prefix}/interval/low", None)
            line.pop(f"{prefix}/interval/high", None)
    return line


def _format_1_bounds(mean: float, counted: int, errors: int, timeouts: int = 0) -> Interval:
    """Return the bounds over all episodes, given the `mean` of the `counted` ones."""
    rewards = RewardRange(mean, mean)  # The line does not hold the rewards, so their mean stands in for their range.
    total = counted + errors + timeouts
    low = mean + (rewards.floor - mean) * (errors + timeouts) / total
    return low, low + (rewards.ceiling - rewards.floor) * errors / total
