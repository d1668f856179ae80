"""Whether memory, open files and disk stay flat over a long run of a tiny model, with a trainer rank and an engine."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # for the tests' tiny model

from tests import tiny
from tests.runs import rl_config

PARTS = 5


def disk_bytes(folder: Path) -> int:
    total = 0
    for parent, _, files in os.walk(folder):
        for file in files:
            with suppress(FileNotFoundError):
                total += Path(parent, file).stat().st_size
    return total


def reading(launcher: psutil.Process, run: Path) -> dict[str, float]:
    family = [launcher, *launcher.children(recursive=True)]
    return {
        "launcher MB": launcher.memory_info().rss / 1e6,
        "all processes MB": sum(process.memory_info().rss for process in family) / 1e6,
        "open files": sum(process.num_fds() for process in family),
        "threads": sum(process.num_threads() for process in family),
        "updates kB": disk_bytes(run / "weights") / 1e3,
        "checkpoints kB": disk_bytes(run / "checkpoints") / 1e3,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    steps, peaks = parser.parse_args().steps, {}
    with tempfile.TemporaryDirectory() as scratch:
        folder, settings = Path(scratch), {"deployment": {"num_infer_devices": 1}, "max_steps": steps}
        config = rl_config(tiny.save(folder / "model"), folder, orchestrator={"max_off_policy_steps": 2}, **settings)
        config |= {"trainer": {"optim": {"lr": 1e-5}}, "ckpt": {"interval": 20, "keep_last": 2}}
        (folder / "rl.json").write_text(json.dumps(config))
        command = [sys.executable, "-m", "ramet", "rl", "@", folder / "rl.json"]
        with psutil.Popen(command, stdout=subprocess.DEVNULL) as launcher:
            while launcher.poll() is None:
                time.sleep(0.5)
                with suppress(OSError, psutil.Error):
                    if 0 < (step := json.loads((folder / "run/live.json").read_text())["completed"]) < steps:
                        now, peak = reading(launcher, folder / "run"), peaks.setdefault(PARTS * step // steps, {})
                        peak |= {name: max(value, peak.get(name, 0)) for name, value in now.items()}
        if launcher.returncode:
            raise SystemExit("The run failed.")
    for part, peak in peaks.items():
        print(f"peaks up to step {(part + 1) * steps // PARTS}:", ", ".join(f"{k} {v:.0f}" for k, v in peak.items()))


if __name__ == "__main__":
    main()
