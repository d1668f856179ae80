"""What the benchmarks beside TRL share: their flags, their data, and how two runs are compared. Imports no torch."""

import argparse
import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import median

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass(frozen=True)
class Run:
    warm_up: dict
    steps: list[dict]  # lines of metrics.jsonl, without the warm-up
    peak_bytes: int

    @classmethod
    def read(cls, metrics: Path, steps: int, peak_bytes: int) -> "Run":
        by_step: dict[int | None, dict] = {}
        for line in map(json.loads, metrics.read_text().splitlines()):
            by_step.setdefault(line["step"], {}).update(line)
        return cls(by_step[1], [by_step[step] for step in range(2, steps + 2)], peak_bytes)

    def values(self, key: str) -> list[float]:
        return [step[key] for step in self.steps]


def parse_arguments(
    description: str, workloads: list[str], batch_size: int, micro_batches: list[int]
) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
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
        parser.error("--steps must be at least 1")
    if args.data and not (args.data / "train.jsonl").is_file():
        parser.error(f"--data: there is no train.jsonl in {args.data}")
    return args


def read_gsm8k(folder: Path | None, count: int) -> list[dict[str, str]]:
    if folder is None:
        from datasets import load_dataset

        rows = load_dataset("openai/gsm8k", "main", split=f"train[:{count}]").to_list()
    else:
        with (folder / "train.jsonl").open() as file:
            rows = [json.loads(line) for line in islice(file, count)]
    if len(rows) < count:
        raise SystemExit(f"These steps need {count} rows of GSM8K, and the data has {len(rows)}.")
    return rows


def listed(numbers: list[float], digits: int = 1) -> str:
    return ", ".join(f"{number:.{digits}f}" for number in numbers)


def print_comparison(runs: dict[str, Run], memory_peer: str | None = None) -> None:
    """The fastest of the other runs is the peer for time, and for memory too unless one is named."""
    peers = [name for name in runs if name != "ramet"]
    if "ramet" not in runs or not peers:
        return
    ours = runs["ramet"]
    fastest = min(peers, key=lambda name: median(runs[name].values("time/step")))
    ratios = [
        theirs["time/step"] / step["time/step"] for theirs, step in zip(runs[fastest].steps, ours.steps, strict=True)
    ]
    print(f"  speed: {median(ratios):.2f}x that of {fastest} (the median of {listed(ratios, 2)})")
    memory_peer = memory_peer or fastest
    if memory_peer in runs:
        print(f"  memory: {ours.peak_bytes / runs[memory_peer].peak_bytes:.2f}x that of {memory_peer}")
