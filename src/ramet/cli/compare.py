"""The `ramet eval compare` command, which prints how much each run's mean reward differs from a baseline's.

The comparison is paired: it takes the difference on each task that both runs have, and averages those differences. That
removes the variation between easy and hard tasks, so the interval is usually narrower than the runs' own.

What an episode that ended in an error would have earned is unknown. So every mean here has a lower and an upper bound,
which are equal if there were no errors.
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

USAGE = """usage: ramet eval compare BASELINE RUN...

For each source, print each run's mean reward minus the baseline's, over the tasks that both have, with a 95% interval.
Each argument is a run directory. A training run stands for its last evaluation, and RUN@STEP selects another:

  ramet eval compare outputs/demo@0 outputs/demo"""

_TABLE_HEADER = ["source", "run", "tasks", "baseline", "reward", "difference [95% interval]"]

TaskScores = dict[tuple[str, str], TaskScore]
"""The scores of tasks, keyed by each task's id and the hash of its content."""


@dataclass
class SourceScores:
    """The results of one evaluation on one source."""

    tasks: TaskScores = field(default_factory=lambda: defaultdict(TaskScore))
    rewards: RewardRange = field(default_factory=RewardRange)


class Evaluation(NamedTuple):
    """One evaluation that takes part in the comparison."""

    label: str
    sources: dict[str, SourceScores]
    """The results by source name. Looking up a source that the run lacks gives results with no tasks."""
    finished: bool


@dataclass(frozen=True)
class Comparison:
    """How a run compares with the baseline on the tasks that they share. Each mean is a lower and an upper bound."""

    tasks: int
    baseline: Interval
    reward: Interval
    difference: Interval
    interval: Interval | None
    """The 95% interval of the difference. It holds whatever the episodes with errors would have earned."""


def main(arguments: list[str]) -> None:
    """Compare the runs that the arguments name with the first of them, and print the result."""
    if "-h" in arguments or "--help" in arguments:
        print(USAGE)
        return
    if len(arguments) < 2:
        raise UserError(f"It takes at least two runs to compare.\n{USAGE}")
    runs = [read_evaluation(argument) for argument in arguments]
    baseline, *others = runs

    notes = [f"{run.label} is the baseline itself." for run in others if run.label == baseline.label]
    for run in runs:
        if not run.finished:
            notes.append(f"{run.label} is not finished. The tasks that it lacks count as errors.")
    rows = []
    source_names = dict.fromkeys(source for run in runs for source in run.sources)
    for source in source_names:
        source_rows, source_notes = _compare_source(source, runs)
        rows += source_rows
        notes += source_notes

    if not rows:
        explanation = "The runs share no task. Tasks are paired by their source's name, their id and their content."
        raise UserError("\n".join([explanation, *notes]))
    paragraphs = [f"Baseline: {baseline.label}", format_table([_TABLE_HEADER, *rows]), "\n".join(notes)]
    print(printable("\n\n".join(paragraphs)).rstrip())


def read_evaluation(argument: str) -> Evaluation:
    """Read the evaluation that an argument names: a run directory, optionally followed by `@STEP`."""
    name = argument
    step = None
    # A directory's own name may end in something like "@1", and then the directory wins.
    match = re.fullmatch(r"(.+)@(\d+)", argument)
    if match and not Path(argument).expanduser().exists():
        name = match[1]
        step = int(match[2])

    folder = Path(name).expanduser()
    run = read_run(folder)
    if run is None:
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
    # An evaluation during training is written only once it has finished.
    return Evaluation(f"{name}@{step}", sources, finished=True)


def source_scores(records: Iterable[EpisodeRecord]) -> dict[str, SourceScores]:
    """Add up episode records by source and task."""
    sources: dict[str, SourceScores] = defaultdict(SourceScores)
    for record in records:
        scores = sources[record["source"]]
        scores.tasks[str(record["task_id"]), record["task_hash"]].add(record)
        if record["outcome"] == "ok":
            scores.rewards.include([record["reward"]])
    return sources


def with_missing_tasks(unfinished: TaskScores, other: TaskScores) -> TaskScores:
    """Return an unfinished run's scores, with an error for each task that only the other run has reached.

    Leaving those tasks out would bias the comparison, because they are the run's slowest, and may be its worst.
    """
    reached_ids = {task_id for task_id, _ in unfinished}
    scores = dict(unfinished)
    for task_id, task_hash in other:
        if task_id not in reached_ids:
            scores[task_id, task_hash] = TaskScore(episodes=1, errors=1)
    return scores


def compare_tasks(baseline: TaskScores, run: TaskScores, rewards: RewardRange) -> Comparison | None:
    """Compare a run with the baseline on the tasks that they share. Return None if they share none.

    `rewards` must span the rewards of both, so that a timeout costs the same in each.
    """
    shared = [task for task in baseline if task in run]
    if not shared:
        return None
    baseline_bounds = [baseline[task].bounds(rewards) for task in shared]
    run_bounds = [run[task].bounds(rewards) for task in shared]
    differences = []
    for (baseline_low, baseline_high), (run_low, run_high) in zip(baseline_bounds, run_bounds, strict=True):
        differences.append((run_low - baseline_high, run_high - baseline_low))

    shared_scores = [scores[task] for scores in (baseline, run) for task in shared]
    has_unfinished_episodes = any(score.finished < score.episodes for score in shared_scores)
    lowest, highest = rewards.limits(has_unfinished_episodes)
    return Comparison(
        tasks=len(shared),
        baseline=mean_bounds(baseline_bounds),
        reward=mean_bounds(run_bounds),
        difference=mean_bounds(differences),
        interval=interval_around(differences, lowest - highest, highest - lowest),
    )


def count_unpaired(baseline: TaskScores, run: TaskScores) -> Counter[str]:
    """Count the tasks that could not be paired, by the reason. A reason that applies to no task is left out."""
    baseline_ids = Counter(task_id for task_id, _ in baseline.keys() - run.keys())
    run_ids = Counter(task_id for task_id, _ in run.keys() - baseline.keys())
    counts = {
        "with the same id and other content": (baseline_ids & run_ids).total(),
        "only in the baseline": (baseline_ids - run_ids).total(),
        "not in the baseline": (run_ids - baseline_ids).total(),
    }
    return Counter({reason: count for reason, count in counts.items() if count})


def _compare_source(source: str, runs: list[Evaluation]) -> tuple[list[list[str]], list[str]]:
    """Compare the runs with the first one on a source. Return the rows for the table, and the notes to go below it."""
    rewards = RewardRange()
    for run in runs:
        rewards.include(run.sources[source].rewards.extremes)

    baseline, *others = runs
    rows = []
    notes = []
    for run in others:
        baseline_tasks = baseline.sources[source].tasks
        run_tasks = run.sources[source].tasks
        if not baseline.finished:
            baseline_tasks = with_missing_tasks(baseline_tasks, run_tasks)
        if not run.finished:
            run_tasks = with_missing_tasks(run_tasks, baseline_tasks)

        comparison = compare_tasks(baseline_tasks, run_tasks, rewards)
        if comparison:
            rows.append([source, run.label, *_format_cells(comparison)])
        unpaired = count_unpaired(baseline_tasks, run_tasks)
        if unpaired:
            reasons = "; ".join(f"{count:,} {reason}" for reason, count in unpaired.items())
            notes.append(f"Some tasks of {source} are left out for {run.label}: {reasons}.")
    for run in runs:
        notes += _describe_unscored_episodes(run, source, rewards)
    return rows, notes


def _format_cells(comparison: Comparison) -> list[str]:
    difference = format_bounds(*comparison.difference, "+.3f")
    return [
        f"{comparison.tasks:,}",
        format_bounds(*comparison.baseline),
        format_bounds(*comparison.reward),
        format_with_interval(difference, comparison.interval, "+.3f"),
    ]


def _describe_unscored_episodes(run: Evaluation, source: str, rewards: RewardRange) -> Iterator[str]:
    """Yield notes that say what a run's episodes without a reward were counted as."""
    tasks = run.sources[source].tasks.values()
    errors = sum(task.errors for task in tasks)
    timeouts_and_misses = sum(task.episodes - task.finished for task in tasks) - errors
    if errors:
        bounds = f"{rewards.floor:g} to {rewards.ceiling:g}"
        yield f"{run.label} has {errors:,} error(s) in {source}. Each counts as anything from {bounds}."
    if timeouts_and_misses:
        count = f"{timeouts_and_misses:,} timeout(s) or miss(es)"
        yield f"{run.label} has {count} in {source}. Each counts as {rewards.floor:g}."


def _eval_records(folder: Path) -> Iterator[EpisodeRecord]:
    """Yield the records of a run directory's evaluation episodes."""
    file = folder / "episodes.jsonl"
    if file.exists():
        yield from (record for record in read_lines(file) if record["kind"] == "eval")
