"""Steps a minute at staleness 0 and above, where environments wait as long as a training step takes.

    python benchmarks/asynchronous.py [--steps 12]

A trainer and an engine are separate processes, with half of the cores each. A first run without any wait measures the
training step, and every episode of the two timed runs then waits that long after its reply.
"""

import argparse
import asyncio
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from ramet import Environment
from ramet.rundir.json_lines import read_lines

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WARM_UP = 4
"""Steps, in which the orchestrator also finds how far to run ahead."""


def waiting(seconds: float) -> Environment:
    async def rollout(task, policy):
        reply = await policy.chat([{"role": "user", "content": f"Tell me a story about the number {task['n']}."}])
        await asyncio.sleep(seconds)
        return policy.seed / 2**32 + len(reply.text)  # never ties, so every step trains on every episode

    return Environment([{"n": n} for n in range(10_000)], rollout)


def run(folder: Path, name: str, steps: int, staleness: int, seconds: float) -> list[dict]:
    source = {"name": "waiting", "env": {"id": f"{Path(__file__).resolve()}:waiting", "args": {"seconds": seconds}}}
    config = {
        "max_steps": steps,
        "output_dir": str(folder),
        "run": {"name": name},
        "model": {"name": MODEL},
        "deployment": {"num_infer_devices": 1},
        "orchestrator": {
            "batch_size": 16,
            "max_off_policy_steps": staleness,
            "train": {"sampling": {"max_completion_tokens": 12}, "source": [source]},
        },
    }
    (file := folder / f"{name}.json").write_text(json.dumps(config))
    subprocess.run([sys.executable, "-m", "ramet", "rl", "@", file], check=True, stdout=subprocess.DEVNULL)
    return [line for line in read_lines(folder / name / "metrics.jsonl") if line["step"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=12, help=f"timed steps, after {WARM_UP} that are not")
    steps, rates = parser.parse_args().steps, {}
    with tempfile.TemporaryDirectory(prefix="asynchronous-") as scratch:
        seconds = median(line["time/train"] for line in run(Path(scratch), "measure", WARM_UP, 0, 0)[1:])
        print(f"A training step takes {seconds:.1f} s, with its update of the engine.", flush=True)
        for staleness in (0, 2):
            # The last steps have nothing to sample ahead for, which would flatter them.
            timed = run(Path(scratch), f"s{staleness}", WARM_UP + steps + staleness, staleness, seconds)[WARM_UP:][
                :steps
            ]
            rates[staleness] = 60 * steps / sum(line["time/step"] for line in timed)
            print(f"staleness {staleness}: {rates[staleness]:.1f} steps a minute", flush=True)
    print(f"asynchronous: {rates[2] / rates[0]:.2f}x")


if __name__ == "__main__":
    main()
