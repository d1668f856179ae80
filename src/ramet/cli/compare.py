"""The difference between two evaluations of a source, task by task, which takes the tasks' own spread out of it.

`ramet eval compare`: paired differences between evaluations.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ramet.errors import UserError
from ramet.monitor.formatting import format_bounds, format_table, format_with_interval, printable
from ramet.monitor.intervals import Interval, RewardRange
from ramet.monitor.scores import TaskScore, interval_around, mean_bounds
from ramet.rundir.episode_records import EpisodeRecord
from ramet.rundir.json_lines import read_lines
from ramet.rundir.run_directory import read_run

TaskScores = dict[tuple[str, str], TaskScore]
"""By a task's id and hash."""


@dataclass
class SourceScores:
    """What one evaluation found on one source."""

    tasks: TaskScores = field(default_factory=lambda: defaultdict(TaskScore))
    rewards: RewardRange = field(default_factory=RewardRange)


@dataclass(frozen=True)
class Pairing:
    """Each value is a lower and an upper bound, which differ only where episodes ended in errors."""

    tasks: int
    baseline: Interval
    reward: Interval
    difference: Interval
    interval: Interval | None
    """The 95% interval of the difference, whatever the errors would have got."""


def source_scores(records: Iterable[EpisodeRecord]) -> dict[str, SourceScores]:
    sources: dict[str, SourceScores] = defaultdict(SourceScores)
    for record in records:
        scores = sources[record["source"]]
        scores.tasks[str(record["task_id"]), record["task_hash"]].add(record)
        if record["outcome"] == "ok":
            scores.rewards.include([record["reward"]])
    return sources


def with_missing_tasks(unfinished: TaskScores, other: TaskScores) -> TaskScores:
    """Add the tasks that an unfinished run has not got to, as errors. They are its slowest, and may be its worst."""
    played = {task_id for task_id, _ in unfinished}
    return unfinished | {task: TaskScore(episodes=1, errors=1) for task in other if task[0] not in played}


def compare_tasks(first: TaskScores, second: TaskScores, rewards: RewardRange) -> Pairing | None:
    """Return None if no task is shared. `rewards` spans both runs, so that a timeout costs the same in each."""
    shared = [task for task in first if task in second]
    if not shared:
        return None
    before = [first[task].bounds(rewards) for task in shared]
    after = [second[task].bounds(rewards) for task in shared]
    differences = [(new[0] - old[1], new[1] - old[0]) for old, new in zip(before, after, strict=True)]
    with_floor = any(scores[task].finished < scores[task].episodes for scores in (first, second) for task in shared)
    low, high = rewards.limits(with_floor)
    interval = interval_around(differences, low - high, high - low)
    return Pairing(len(shared), mean_bounds(before), mean_bounds(after), mean_bounds(differences), interval)


def count_unpaired(first: TaskScores, second: TaskScores) -> Counter[str]:
    """Count the tasks that have no pair, by the reason."""
    only_first = Counter(task_id for task_id, _ in first.keys() - second.keys())
    only_second = Counter(task_id for task_id, _ in second.keys() - first.keys())
    reasons = {
        "with the same id and other content": (only_first & only_second).total(),
        "only in the baseline": (only_first - only_second).total(),
        "not in the baseline": (only_second - only_first).total(),
    }
    return +Counter(reasons)


USAGE = """usage: ramet eval compare BASELINE RUN...

Per source, each run's mean reward minus the baseline's, over the tasks that both have, with a 95% interval.
Each is a run directory. A training run stands for its last evaluation, and RUN@STEP for another:

  ramet eval compare outputs/demo@0 outputs/demo"""


class Evaluation(NamedTuple):
    label: str
    sources: dict[str, SourceScores]
    """A source that it lacks has no tasks."""
    finished: bool


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return
    if len(arguments) < 2:
        raise UserError(f"It takes at least two runs to compare.\n{USAGE}")
    runs = [read_evaluation(argument) for argument in arguments]
    baseline, *others = runs
    notes = [f"{run.label} is the baseline itself." for run in others if run.label == baseline.label]
    notes += [
        f"{run.label} is not finished. The tasks that it lacks count as errors." for run in runs if not run.finished
    ]
    rows = []
    for source in dict.fromkeys(source for run in runs for source in run.sources):
        rewards = RewardRange()
        for run in runs:
            rewards.include(run.sources[source].rewards.extremes)
        for run in others:
            first = baseline.sources[source].tasks
            second = run.sources[source].tasks
            if not baseline.finished:
                first = with_missing_tasks(first, second)
            if not run.finished:
                second = with_missing_tasks(second, first)
            if pairing := compare_tasks(first, second, rewards):
                rows.append([source, run.label, *_cells(pairing)])
            if unpaired := count_unpaired(first, second):
                reasons = "; ".join(f"{count:,} {reason}" for reason, count in unpaired.items())
                notes.append(f"Tasks of {source} left out for {run.label}: {reasons}.")
        for run in runs:
            notes += _unfinished_episodes(run, source, rewards)
    if not rows:
        raise UserError("\n".join(["The runs share no task. Tasks pair by source, id and content.", *notes]))
    header = ["source", "run", "tasks", "baseline", "reward", "difference [95% interval]"]
    print(
        printable(
            "\n\n".join([f"Baseline: {baseline.label}", format_table([header, *rows]), "\n".join(notes)])
        ).rstrip()
    )


def read_evaluation(argument: str) -> Evaluation:
    name, step = argument, None
    if not Path(argument).expanduser().exists() and (match := re.fullmatch(r"(.+)@(\d+)", argument)):
        name, step = match[1], int(match[2])
    folder = Path(name).expanduser()
    if (run := read_run(folder)) is None:
        raise UserError(f"{name} is not a run directory.")
    steps = sorted({record["step"] for record in _eval_records(folder)})
    if not steps:
        raise UserError(f"The run {name} has no evaluation.")
    if step is None:
        step = steps[-1]
    elif step not in steps:
        raise UserError(f"The run {name} has no evaluation at step {step}, only at {', '.join(map(str, steps))}.")
    sources = source_scores(record for record in _eval_records(folder) if record["step"] == step)
    if run["kind"] == "eval":
        return Evaluation(name, sources, finished=(folder / "summary.json").exists())
    return Evaluation(f"{name}@{step}", sources, finished=True)


def _eval_records(folder: Path) -> Iterator[EpisodeRecord]:
    if (file := folder / "episodes.jsonl").exists():
        yield from (record for record in read_lines(file) if record["kind"] == "eval")


def _cells(pairing: Pairing) -> list[str]:
    difference = format_with_interval(format_bounds(*pairing.difference, "+.3f"), pairing.interval, "+.3f")
    return [f"{pairing.tasks:,}", format_bounds(*pairing.baseline), format_bounds(*pairing.reward), difference]


def _unfinished_episodes(run: Evaluation, source: str, rewards: RewardRange) -> Iterator[str]:
    """Say what the episodes without a reward have been counted as."""
    tasks = run.sources[source].tasks.values()
    errors = sum(task.errors for task in tasks)
    misses = sum(task.episodes - task.finished for task in tasks) - errors
    if errors:
        bounds = f"{rewards.floor:g} to {rewards.ceiling:g}"
        yield f"Errors of {source} in {run.label}: {errors:,}. Each counts as anything from {bounds}."
    if misses:
        yield f"Timeouts and misses of {source} in {run.label}: {misses:,}. Each counts as {rewards.floor:g}."
