"""The difference between two evaluations of a source, task by task, which takes the tasks' own spread out of it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean

from ramet.monitor.episode_records import Record
from ramet.monitor.intervals import mean_interval
from ramet.monitor.scores import score

TaskScores = dict[tuple[str, str], list[float]]
"""By a task's id and hash. A task whose episodes were all errors has an empty list."""


@dataclass(frozen=True)
class Pairing:
    pairs: list[tuple[float, float]]
    """The two mean rewards of each task that both scored."""
    left_out: Counter[str]
    """The other tasks, by the reason."""

    @property
    def means(self) -> tuple[float, float]:
        return fmean(first for first, _ in self.pairs), fmean(second for _, second in self.pairs)

    @property
    def difference(self) -> float:
        return fmean(second - first for first, second in self.pairs)

    @property
    def interval(self) -> tuple[float, float] | None:
        return mean_interval([second - first for first, second in self.pairs])


def task_scores(records: Iterable[Record]) -> dict[str, TaskScores]:
    """By source."""
    sources: dict[str, TaskScores] = {}
    for record in records:
        scores = sources.setdefault(record["source"], {}).setdefault((str(record["task_id"]), record["task_hash"]), [])
        if (reward := score(record)) is not None:
            scores.append(reward)
    return sources


def pair(first: TaskScores, second: TaskScores) -> Pairing:
    shared = [task for task in first if task in second]
    pairs = [(fmean(first[task]), fmean(second[task])) for task in shared if first[task] and second[task]]
    only_first = Counter(task_id for task_id, _ in first.keys() - second.keys())
    only_second = Counter(task_id for task_id, _ in second.keys() - first.keys())
    reasons = {
        "with the same id and other content": (only_first & only_second).total(),
        "only in the baseline": (only_first - only_second).total(),
        "not in the baseline": (only_second - only_first).total(),
        "with only errors in one of the runs": len(shared) - len(pairs),
    }
    return Pairing(pairs, +Counter(reasons))
