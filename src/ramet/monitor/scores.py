"""An evaluation in numbers. They are made from the lines of `episodes.jsonl`, and from nothing else."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np

from ramet.monitor.episode_records import Record, is_cut_off
from ramet.monitor.intervals import mean_interval
from ramet.records import Metrics

Summary = dict[str, Any]
"""Of one source, as in `summary.json`."""

_NAMED_VALUES = {"seats": "seat_rewards", "parts": "parts", "metrics": "metrics"}


def score(record: Record) -> float | None:
    """A timeout is a miss. An error says nothing about the model, and has no score."""
    return {"ok": record["reward"], "timeout": 0.0}.get(record["outcome"])


def place(record: Record) -> tuple[int, int]:
    """The index of the episode's task in its source, and its own among the siblings."""
    _, task, sibling = record["id"].rsplit("-", 2)
    return int(task), int(sibling)


class Scoreboard:
    """Of one source. It keeps 17 bytes of an episode, and takes them in any order."""

    def __init__(self) -> None:
        self._tasks, self._rewards, self._passes = array("q"), array("d"), array("b")
        self._outcomes: Counter[str] = Counter()
        self._causes: Counter[str] = Counter()
        self._models: Counter[str] = Counter()
        self._usage: defaultdict[str | None, Counter[str]] = defaultdict(Counter)  # None is the policy
        self._named_sums: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._named_counts: Counter[tuple[str, str]] = Counter()
        self._cut_off, self._seconds, self._longest = 0, 0.0, 0.0

    def add(self, record: Record) -> None:
        self._count(record)
        if (reward := score(record)) is not None:
            self._tasks.append(place(record)[0])
            self._rewards.append(reward)
            self._passes.append(record["outcome"] == "ok" and bool(record["passed"]))
        for kind, key in _NAMED_VALUES.items():
            for name, value in record[key].items():
                if value is not None:  # the file's form of NaN
                    self._named_sums[kind, name] += value
                    self._named_counts[kind, name] += 1

    def summary(self) -> Summary:
        task = np.unique(self._tasks, return_inverse=True)[1]
        tries, passes = np.bincount(task), np.bincount(task, self._passes).astype(int)
        means = (np.bincount(task, self._rewards) / tries).tolist()
        interval, episodes = mean_interval(means), self._outcomes.total()
        named: dict[str, Metrics] = {kind: {} for kind in _NAMED_VALUES}
        for (kind, name), count in sorted(self._named_counts.items()):
            named[kind][name] = self._named_sums[kind, name] / count
        return {
            "reward": fmean(means) if means else None,
            "interval": interval and list(interval),
            **_pass_rates(Counter(zip(tries.tolist(), passes.tolist(), strict=True))),
            "tasks": len(means),
            "episodes": episodes,
            "errors": self._outcomes["error"],
            "timeouts": self._outcomes["timeout"],
            "cut_off": self._cut_off,
            "failures": dict(self._causes),
            "usage": dict(self._usage[None]),
            "frozen_usage": {model: dict(usage) for model, usage in self._usage.items() if model},
            "seconds": {"mean": self._seconds / max(episodes, 1), "max": self._longest},
            **named,
            "models": dict(self._models),
        }

    def _count(self, record: Record) -> None:
        self._outcomes[record["outcome"]] += 1
        self._models[record["model"]] += 1
        if record["outcome"] != "ok":
            self._causes[record["cause"] or record["outcome"]] += 1
        self._cut_off += is_cut_off(record)
        self._seconds, self._longest = self._seconds + record["seconds"], max(self._longest, record["seconds"])
        for turn in record["turns"]:
            for key in ("prompt_tokens", "completion_tokens"):
                self._usage[turn["model"]][key] += turn[key]


def as_metrics(summaries: Mapping[str, Summary]) -> Metrics:
    """Flat, as `eval/<source>/<key>`."""
    metrics: Metrics = {}
    for source, summary in summaries.items():
        interval = dict(zip(("low", "high"), summary["interval"] or (), strict=False))
        metrics |= _flatten(f"eval/{source}", summary | {"interval": interval, "models": None})
    return metrics


def _flatten(key: str, value: Any) -> Metrics:
    if not isinstance(value, dict):
        return {} if value is None else {key: value}
    return {path: leaf for name, item in value.items() for path, leaf in _flatten(f"{key}/{name}", item).items()}


def _pass_rates(tasks: Counter[tuple[int, int]]) -> Metrics:
    """`tasks` are counted by their n scored episodes and c passes. Each k is over those with n >= k."""
    any_passes, all_pass = {}, {}
    for k in (2**power for power in range(max((n for n, _ in tasks), default=0).bit_length())):
        kinds = [(n, c) for n, c in sorted(tasks) if n >= k]
        weights = [tasks[kind] for kind in kinds]
        any_passes[f"pass@{k}"] = fmean([1 - math.comb(n - c, k) / math.comb(n, k) for n, c in kinds], weights)
        all_pass[f"pass^{k}"] = fmean([math.comb(c, k) / math.comb(n, k) for n, c in kinds], weights)
    return any_passes | all_pass
