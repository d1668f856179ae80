"""`ramet eval compare`: paired differences between evaluations."""

import re
from collections.abc import Iterator
from pathlib import Path

from ramet.errors import UserError
from ramet.monitor.episode_records import Record
from ramet.monitor.json_lines import read_lines
from ramet.monitor.run_directory import read_run
from ramet.monitor.tables import table, with_interval
from ramet.monitor.texts import printable
from ramet.orchestrate.pairing import Pairing, TaskScores, pair, task_scores

USAGE = """usage: ramet eval compare BASELINE RUN...

Per source, each run's mean reward minus the baseline's, over the tasks that both scored, with a 95% interval.
Each is a run directory. A training run stands for its last evaluation, and RUN@STEP for another:

  ramet eval compare outputs/demo@0 outputs/demo"""


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return
    if len(arguments) < 2:
        raise UserError(f"It takes at least two runs to compare.\n{USAGE}")
    notes: list[str] = []
    (first, baseline), *others = [read_evaluation(argument, notes) for argument in arguments]
    notes += [f"{label} is the baseline itself." for label, _ in others if label == first]
    rows = []
    for source in dict.fromkeys([*baseline, *(source for _, other in others for source in other)]):
        for label, other in others:
            pairing = pair(baseline.get(source, {}), other.get(source, {}))
            if pairing.pairs:
                rows.append([source, label, *_cells(pairing)])
            if pairing.left_out:
                reasons = "; ".join(f"{count:,} {reason}" for reason, count in pairing.left_out.items())
                notes.append(f"Tasks of {source} left out for {label}: {reasons}.")
    if not rows:
        raise UserError("\n".join(["The runs share no scored task. Tasks pair by source, id and content.", *notes]))
    header = ["source", "run", "tasks", "baseline", "reward", "difference [95% interval]"]
    print(printable("\n\n".join([f"Baseline: {first}", table([header, *rows]), "\n".join(notes)])).rstrip())


def read_evaluation(argument: str, notes: list[str]) -> tuple[str, dict[str, TaskScores]]:
    """Its label, and its scores by source. What the reader should know about it is added to `notes`."""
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
    if run["kind"] == "eval" and run["status"] != "done":
        notes.append(f"{name} is not finished (it is marked {run['status']}), so it may lack its slowest tasks.")
    scores = task_scores(record for record in _eval_records(folder) if record["step"] == step)
    return name if run["kind"] == "eval" else f"{name}@{step}", scores


def _eval_records(folder: Path) -> Iterator[Record]:
    if (file := folder / "episodes.jsonl").exists():
        yield from (record for record in read_lines(file) if record["kind"] == "eval")


def _cells(pairing: Pairing) -> list[str]:
    means = (f"{mean:.3f}" for mean in pairing.means)
    return [f"{len(pairing.pairs):,}", *means, with_interval(pairing.difference, pairing.interval, "+.3f")]
