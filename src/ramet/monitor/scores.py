"""Counting the errors that did not end their episodes, under the same names in training and in evaluation.

An evaluation in numbers. They are made from the lines of `episodes.jsonl`, and from nothing else.

Every episode counts. A timeout or a miss has the lowest reward. What an error would have got is unknown, so it gives
each score two bounds, and the score that is reported is the lower one.

Reading the scores in a `metrics.jsonl` of format 1, whose means leave failed episodes out.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ramet.caught_errors import TOOL_KINDS
from ramet.monitor.intervals import CONFIDENCE, Interval, RewardRange, mean_interval
from ramet.records import Metrics
from ramet.rundir.episode_records import EpisodeRecord, is_cut_off


class CaughtCounts:
    def __init__(self) -> None:
        self._kinds: Counter[str] = Counter()
        self._tool_successes = 0
        self.by_cause: Counter[str] = Counter()
        """The keys are `<kind>/<cause>`, or `<kind>/<tool>/<cause>`."""

    def add(self, record: Mapping[str, Any]) -> None:
        """Take a line of `episodes.jsonl`. Those of format 1 have neither field."""
        self._tool_successes += sum(record.get("tool_successes", {}).values())
        for error in record.get("caught_errors", ()):
            self._kinds[error["kind"]] += error["count"]
            self.by_cause["/".join(filter(None, (error["kind"], error["tool"], error["cause"])))] += error["count"]

    def totals(self) -> dict[str, int]:
        """Return the counts of tools if any was called, and that of the other errors if there are any."""
        tool_errors = sum(self._kinds[kind] for kind in TOOL_KINDS)
        other_errors = self._kinds.total() - tool_errors
        totals = {}
        if self._tool_successes or tool_errors:
            totals["tool_calls"] = self._tool_successes + tool_errors
            totals["tool_errors"] = tool_errors
            totals["tool_bugs"] = self._kinds["tool_bug"]
        if other_errors:
            totals["other_errors"] = other_errors
        return totals


EvalSummary = dict[str, Any]
"""The result of one source, as `summary.json` holds it."""

_NAMED_VALUES = {"seats": "seat_rewards", "parts": "parts", "metrics": "metrics"}


def episode_position(record: EpisodeRecord) -> tuple[int, int]:
    """The index of the episode's task in its source, and its own among the siblings."""
    _, task, sibling = record["id"].rsplit("-", 2)
    return int(task), int(sibling)


@dataclass(slots=True)
class TaskScore:
    """The episodes of one task, added up."""

    episodes: int = 0
    finished: int = 0
    errors: int = 0
    passes: int = 0
    total_reward: float = 0.0
    """Of the finished episodes."""

    def add(self, record: EpisodeRecord) -> None:
        self.episodes += 1
        self.errors += record["outcome"] == "error"
        if record["outcome"] == "ok":
            self.finished += 1
            self.passes += bool(record["passed"])
            self.total_reward += record["reward"]

    def bounds(self, rewards: RewardRange) -> Interval:
        """Return the mean reward if the errors had all got the least, and if they had all got the most."""
        low = self.total_reward + (self.episodes - self.finished) * rewards.floor
        high = low + self.errors * (rewards.ceiling - rewards.floor)
        return low / self.episodes, high / self.episodes


def mean_bounds(bounds: Sequence[Interval]) -> Interval:
    return fmean(low for low, _ in bounds), fmean(high for _, high in bounds)


def interval_around(bounds: Sequence[Interval], low: float, high: float) -> Interval | None:
    """Return the 95% interval of the mean of values that are each known only to lie within their `bounds`."""
    lower = mean_interval([own[0] for own in bounds], low, high)
    upper = mean_interval([own[1] for own in bounds], low, high)
    return lower and upper and (lower[0], upper[1])


class NamedMeans:
    """The means of the seats' rewards, the parts of the reward, and the metrics."""

    def __init__(self) -> None:
        self._totals: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._counts: Counter[tuple[str, str]] = Counter()
        self._ranges: defaultdict[tuple[str, str], RewardRange] = defaultdict(RewardRange)

    def add(self, kind: str, values: Mapping[str, float | None]) -> None:
        for name, value in values.items():
            if value is not None:  # the file's form of NaN
                self._totals[kind, name] += value
                self._counts[kind, name] += 1
                self._ranges[kind, name].include([value])

    def means(self, unfinished: int) -> dict[str, Metrics]:
        """Seats and parts are scores, so `unfinished` episodes count as their lowest. A metric has no worse end."""
        means: dict[str, Metrics] = {kind: {} for kind in _NAMED_VALUES}
        for (kind, name), count in sorted(self._counts.items()):
            missing = 0 if kind == "metrics" else unfinished
            total = self._totals[kind, name] + missing * self._ranges[kind, name].floor
            means[kind][name] = total / (count + missing)
        return means


class Scoreboard:
    """The scores of one source. It takes episodes in any order, and keeps five numbers for each task."""

    def __init__(self, earlier_rewards: Iterable[float] = ()) -> None:
        """`earlier_rewards` are from the run's earlier evaluations, and only widen the range."""
        self._range = RewardRange()
        self._range.include(earlier_rewards)
        self._has_earlier_rewards = bool(self._range.extremes)
        self._tasks: defaultdict[int, TaskScore] = defaultdict(TaskScore)
        self._outcomes: Counter[str] = Counter()
        self._causes: Counter[str] = Counter()
        self._caught = CaughtCounts()
        self._models: Counter[str] = Counter()
        self._usage: defaultdict[str | None, Counter[str]] = defaultdict(Counter)  # None is the policy
        self._named = NamedMeans()
        self._cut_off = 0
        self._seconds = 0.0
        self._longest = 0.0

    def add(self, record: EpisodeRecord) -> None:
        self._count(record)
        self._tasks[episode_position(record)[0]].add(record)
        if record["outcome"] == "ok":
            self._range.include([record["reward"]])
            for kind, key in _NAMED_VALUES.items():
                self._named.add(kind, record[key])

    @property
    def episodes(self) -> int:
        return self._outcomes.total()

    def summary(self) -> EvalSummary:
        episodes = self.episodes
        named = self._named.means(unfinished=episodes - self._outcomes["ok"])
        if self._timeouts_may_flatter:
            named |= {"seats": {}, "parts": {}}
        return {
            **self._scores(),
            "range": self._range.extremes or None,
            "tasks": len(self._tasks),
            "episodes": episodes,
            "errors": self._outcomes["error"],
            "timeouts": self._outcomes["timeout"],
            "misses": self._outcomes["miss"],
            "cut_off": self._cut_off,
            "failures": dict(self._causes),
            **self._caught.totals(),
            "caught": dict(self._caught.by_cause),
            "usage": dict(self._usage[None]),
            "frozen_usage": {model: dict(usage) for model, usage in self._usage.items() if model},
            "seconds": {"mean": self._seconds / max(episodes, 1), "max": self._longest},
            **named,
            "models": dict(self._models),
        }

    def _scores(self) -> EvalSummary:
        if not self._tasks or not (self._range.extremes or self._outcomes["miss"]):
            return {"reward": None, "interval": None, "bounds": {}}  # Nothing shows where the rewards lie.
        tasks = self._tasks.values()
        task_bounds = [task.bounds(self._range) for task in tasks]
        low, high = mean_bounds(task_bounds)
        interval = None
        if self._range.supports_interval(len(tasks)) and not self._rests_on_a_guess:
            with_floor = self._outcomes["ok"] < self.episodes
            interval = interval_around(task_bounds, *self._range.limits(with_floor))
        rates = _pass_rates(Counter((task.episodes, task.passes) for task in tasks))
        bounds = {}
        if self._outcomes["error"]:
            at_best = _pass_rates(Counter((task.episodes, task.passes + task.errors) for task in tasks))
            bounds = {"reward": [low, high]} | {key: [rate, at_best[key]] for key, rate in rates.items()}
        if self._timeouts_may_flatter:
            bounds.pop("reward", None)
            return {"reward": None, "interval": None, **rates, "bounds": bounds}
        return {"reward": low, "interval": interval and list(interval), **rates, "bounds": bounds}

    @property
    def _rests_on_a_guess(self) -> bool:
        """Whether too many episodes count as a negative floor, which is only the lowest reward seen.

        Where no reward is positive they are costs, and a slow episode is likely to cost more than any that finished.
        """
        unfinished = self.episodes - self._outcomes["ok"]
        tolerated_share = 1 - CONFIDENCE if self._range.highest <= 0 else 0.5
        return self._range.floor < 0 and unfinished > tolerated_share * self.episodes

    @property
    def _timeouts_may_flatter(self) -> bool:
        """Whether most of the score would be a negative floor that only the easiest episodes have set."""
        unfinished = self._outcomes["timeout"] + self._outcomes["miss"]
        return self._range.floor < 0 and unfinished > self._outcomes["ok"] and not self._has_earlier_rewards

    def _count(self, record: EpisodeRecord) -> None:
        self._outcomes[record["outcome"]] += 1
        self._models[record["model"]] += 1
        if record["outcome"] in ("error", "timeout"):
            self._causes[record["cause"] or record["outcome"]] += 1
        self._caught.add(record)
        self._cut_off += is_cut_off(record)
        self._seconds += record["seconds"]
        self._longest = max(self._longest, record["seconds"])
        for turn in record["turns"]:
            for key in ("prompt_tokens", "completion_tokens"):
                self._usage[turn["model"]][key] += turn[key]


def summaries_to_metrics(summaries: Mapping[str, EvalSummary]) -> Metrics:
    """Flatten the summaries to keys like `eval/<source>/reward`. A pair becomes `low` and `high`."""
    metrics: Metrics = {}
    for source, summary in summaries.items():
        metrics |= _flatten(f"eval/{source}", summary | {"models": None})
    return metrics


def _flatten(key: str, value: Any) -> Metrics:
    if isinstance(value, list):
        value = dict(zip(("low", "high"), value, strict=True))
    if not isinstance(value, dict):
        return {} if value is None else {key: value}
    return {path: leaf for name, item in value.items() for path, leaf in _flatten(f"{key}/{name}", item).items()}


def _pass_rates(tasks: Counter[tuple[int, int]]) -> Metrics:
    """`tasks` are counted by their n episodes and c passes. Each k is over those with n >= k."""
    any_passes, all_pass = {}, {}
    for k in (2**power for power in range(max((n for n, _ in tasks), default=0).bit_length())):
        kinds = [(n, c) for n, c in sorted(tasks) if n >= k]
        weights = [tasks[kind] for kind in kinds]
        any_passes[f"pass@{k}"] = fmean([1 - math.comb(n - c, k) / math.comb(n, k) for n, c in kinds], weights)
        all_pass[f"pass^{k}"] = fmean([math.comb(c, k) / math.comb(n, k) for n, c in kinds], weights)
    return any_passes | all_pass


def upgrade_format_1_metrics(line: dict[str, Any]) -> dict[str, Any]:
    """Return the line with its mean rewards and pass@1 as bounds over every episode. Only format 1 has no `misses`.

    The line has the counts but not the rewards, so the bounds take the mean itself for the range of the rewards.
    """
    line = dict(line)
    if line.get("reward/mean") is not None and "episodes/ok" in line and "episodes/misses" not in line:
        errors = line["episodes/errors"]
        timeouts = line["episodes/timeouts"]
        line["reward/mean"], high = _bounds(line["reward/mean"], line["episodes/ok"], errors, timeouts)
        if errors:
            line["reward/upper_bound"] = high
    for key in list(line):
        match = re.fullmatch(r"(eval/[^/]+)/(reward|pass@1)", key)
        if not match:
            continue
        source, name = match.groups()
        errors = line.get(f"{source}/errors")
        if errors and f"{source}/misses" not in line:
            low, high = _bounds(line[key], line[f"{source}/episodes"] - errors, errors)
            line |= {key: low, f"{source}/bounds/{name}/low": low, f"{source}/bounds/{name}/high": high}
            line.pop(f"{source}/interval/low", None)
            line.pop(f"{source}/interval/high", None)
    return line


def _bounds(mean: float, counted: int, errors: int, timeouts: int = 0) -> tuple[float, float]:
    rewards = RewardRange(mean, mean)
    total = counted + errors + timeouts
    low = mean + (rewards.floor - mean) * (errors + timeouts) / total
    return low, low + (rewards.ceiling - rewards.floor) * errors / total
