"""Looks for leaks: it shows whether memory, open files, threads and disk stay flat over a long RL run.

    python benchmarks/endurance.py [--steps 2000]

The run trains the tests' tiny model with one trainer rank and one engine. It updates the engine's weights at each step,
and saves a checkpoint every 20 steps. The report has the peaks of each fifth of the run.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil
from common import argument_parser, ramet_command

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # This makes the tests' helpers importable.

from tests import tiny
from tests.runs import rl_config

PARTS = 5
POLL_SECONDS = 0.5

Usage = dict[str, float]
"""Amounts of the things that could leak, by their names in the report."""


def disk_bytes(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for file in files:
            with suppress(FileNotFoundError):
                total += Path(parent, file).stat().st_size
    return total


def read_usage(launcher: psutil.Process, run: Path) -> Usage:
    processes = [launcher, *launcher.children(recursive=True)]
    return {
        "launcher MB": launcher.memory_info().rss / 1e6,
        "all processes MB": sum(process.memory_info().rss for process in processes) / 1e6,
        "open files": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
        "updates kB": disk_bytes(run / "weights") / 1e3,
        "checkpoints kB": disk_bytes(run / "checkpoints") / 1e3,
    }


def watch(launcher: psutil.Popen, run: Path, steps: int) -> dict[int, Usage]:
    """Wait for the run to end, and return the peaks of each of its parts, which are counted from 0."""
    peaks: dict[int, Usage] = defaultdict(dict)
    while launcher.poll() is None:
        time.sleep(POLL_SECONDS)
        with suppress(OSError, psutil.Error):  # The run may not have its files yet, or a process may just have ended.
            step = json.loads((run / "live.json").read_text())["completed"]
            if 0 < step < steps:
                usage = read_usage(launcher, run)
                peak = peaks[PARTS * step // steps]
                for name, value in usage.items():
                    peak[name] = max(value, peak.get(name, 0))
    return peaks


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = rl_config(
            tiny.save(folder / "model"),
            folder,
            max_steps=steps,
            deployment={"num_infer_devices": 1},
            orchestrator={"max_off_policy_steps": 2},
        )
        config["trainer"] = {"optim": {"lr": 1e-5}}
        config["ckpt"] = {"interval": 20, "keep_last": 2}
        with psutil.Popen(ramet_command("rl", config, folder / "rl.json"), stdout=subprocess.DEVNULL) as launcher:
            peaks = watch(launcher, folder / "run", steps)
        if launcher.returncode:
            raise SystemExit("The run failed.")
    for part, peak in peaks.items():
        amounts = ", ".join(f"{name} {value:.0f}" for name, value in peak.items())
        print(f"peaks up to step {(part + 1) * steps // PARTS}: {amounts}")


if __name__ == "__main__":
    main()
