"""What the benchmarks against other libraries share: their flags, their data, and how two runs are compared.

Each library in a comparison is called a side. This module does not import torch.
"""

import argparse
import json
import sys
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Self

from common import HERE, argument_parser, format_numbers, ramet_command
from measure import run_for_peak_memory


@dataclass(frozen=True)
class Run:
    """The measurements of one side's training run."""

    warm_up: dict
    """The metrics of the first step, which is not timed."""
    steps: list[dict]
    """The metrics of each later step."""
    peak_bytes: int

    @classmethod
    def read(cls, metrics_file: Path, timed_steps: int, peak_bytes: int) -> Self:
        """Read a `metrics.jsonl`, in which a step may have several lines."""
        by_step: dict[int | None, dict] = {}
        for text in metrics_file.read_text().splitlines():
            line = json.loads(text)
            by_step.setdefault(line["step"], {}).update(line)
        steps = [by_step[step] for step in range(2, timed_steps + 2)]
        return cls(by_step[1], steps, peak_bytes)

    def values(self, key: str) -> list[float]:
        """Return one metric of each timed step."""
        return [step[key] for step in self.steps]


def run_ramet(command: str, config: dict, folder: Path, timed_steps: int) -> Run:
    """Run `ramet <command>` in a child process, for a warm-up step and the timed steps."""
    config = config | {"max_steps": timed_steps + 1, "output_dir": str(folder), "run": {"name": "ramet"}}
    peak_bytes = run_for_peak_memory(ramet_command(command, config, folder / "ramet.json"), folder / "ramet.log")
    return Run.read(folder / "ramet" / "metrics.jsonl", timed_steps, peak_bytes)


def run_trl(script: str, job: dict, folder: Path, timed_steps: int, micro_batch: int) -> Run:
    """Run one of the TRL scripts in a child process, for a warm-up step and the timed steps."""
    output = folder / f"trl-{micro_batch}"
    output.mkdir()
    job = job | {"max_steps": timed_steps + 1, "output_dir": str(output), "micro_batch": micro_batch}
    job_file = output / "job.json"
    job_file.write_text(json.dumps(job))
    peak_bytes = run_for_peak_memory([sys.executable, str(HERE / script), str(job_file)], output / "log")
    return Run.read(output / "metrics.jsonl", timed_steps, peak_bytes)


def parse_arguments(
    description: str, workloads: list[str], batch_size: int, micro_batches: list[int]
) -> argparse.Namespace:
    """Parse the flags of a comparison with TRL. `micro_batches` are the sizes that TRL is run at by default."""
    parser = argument_parser(description)
    parser.add_argument(
        "--data", type=Path, help="a folder with GSM8K's train.jsonl (default: openai/gsm8k on the hub)"
    )
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=workloads)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one warm-up (default: 5)")
    parser.add_argument(
        "--trl-micro-batches",
        nargs="+",
        type=int,
        choices=[size for size in range(1, batch_size + 1) if batch_size % size == 0],
        default=micro_batches,
        help=f"each is a run of its own (default: {' '.join(map(str, micro_batches))})",
    )
    parser.add_argument("--only", choices=["ramet", "trl"], help="run one side alone")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1.")
    if args.data and not (args.data / "train.jsonl").is_file():
        parser.error(f"--data must be a folder with a train.jsonl, and {args.data} has none.")
    return args


def read_gsm8k(folder: Path | None, count: int) -> list[dict[str, str]]:
    """Return the first rows of GSM8K's training set, from a folder or else from the hub."""
    if folder is None:
        from datasets import load_dataset

        rows = load_dataset("openai/gsm8k", "main", split=f"train[:{count}]").to_list()
    else:
        with (folder / "train.jsonl").open() as file:
            rows = [json.loads(line) for line in islice(file, count)]
    if len(rows) < count:
        raise SystemExit(f"These steps need {count} rows of GSM8K, and the data has {len(rows)}.")
    return rows


def rows_of_step(rows: list, step: int, rows_per_step: int) -> list:
    """Return the rows that a step takes, if the steps are counted from 1 and take the rows in order."""
    return rows[(step - 1) * rows_per_step : step * rows_per_step]


def print_comparison(runs: dict[str, Run], memory_baseline: str | None = None) -> None:
    """Compare ramet with the fastest of the other runs. `memory_baseline` may name another run to compare memory to."""
    others = [name for name in runs if name != "ramet"]
    if "ramet" not in runs or not others:
        return
    fastest = min(others, key=lambda name: median(runs[name].values("time/step")))
    step_times = zip(runs[fastest].values("time/step"), runs["ramet"].values("time/step"), strict=True)
    speedups = [theirs / ours for theirs, ours in step_times]
    print(f"  speed: {median(speedups):.2f}x that of {fastest} (the median of {format_numbers(speedups, 2)})")
    memory_baseline = memory_baseline or fastest
    if memory_baseline in runs:
        ratio = runs["ramet"].peak_bytes / runs[memory_baseline].peak_bytes
        print(f"  memory: {ratio:.2f}x that of {memory_baseline}")


def print_share_of_floor(title: str, run: Run, floor_seconds: list[float]) -> None:
    """Print how near a run's steps came to their floors, which `floor.py` describes."""
    shares = [floor / seconds for floor, seconds in zip(floor_seconds, run.values("time/step"), strict=True)]
    print(f"  {title}: {median(shares):.0%} (floors of {format_numbers(floor_seconds)} s)")
