"""Measures the steps a minute of synchronous and of asynchronous RL, when episodes wait as long as a training step.

    python benchmarks/asynchronous.py [--steps 12] [--model NAME]

The trainer and the engine are separate processes, with half of the cores each. A first run, whose episodes do not wait,
measures the training step. Two timed runs follow, with `max_off_policy_steps` at 0 and at 2. Each of their episodes
waits for the length of that training step after its reply.
"""

import asyncio
import subprocess
import tempfile
from pathlib import Path
from statistics import median

from common import MODEL, argument_parser, ramet_command

from ramet import Environment
from ramet.rundir.json_lines import read_lines

WARM_UP_STEPS = 4
"""These steps are not timed. In them, the run also finds out how far to sample ahead."""
ASYNCHRONOUS_STALENESS = 2


def waiting(seconds: float) -> Environment:
    """Return an environment whose episodes get one reply, and then wait."""

    async def rollout(task, policy):
        reply = await policy.chat([{"role": "user", "content": f"Tell me a story about the number {task['n']}."}])
        await asyncio.sleep(seconds)
        return policy.seed / 2**32 + len(reply.text)  # Rewards never tie, so every step trains on every episode.

    return Environment([{"n": n} for n in range(10_000)], rollout)


def train(model: str, steps: int, staleness: int, wait_seconds: float) -> list[dict]:
    """Run `ramet rl`, and return the metrics of each step."""
    env = {"id": f"{Path(__file__).resolve()}:waiting", "args": {"seconds": wait_seconds}}
    with tempfile.TemporaryDirectory(prefix="asynchronous-") as folder:
        config = {
            "max_steps": steps,
            "output_dir": folder,
            "run": {"name": "run"},
            "model": {"name": model},
            "deployment": {"num_infer_devices": 1},
            "orchestrator": {
                "batch_size": 16,
                "max_off_policy_steps": staleness,
                "train": {"sampling": {"max_completion_tokens": 12}, "source": [{"name": "waiting", "env": env}]},
            },
        }
        subprocess.run(ramet_command("rl", config, Path(folder, "rl.json")), check=True, stdout=subprocess.DEVNULL)
        return [line for line in read_lines(Path(folder, "run", "metrics.jsonl")) if line["step"]]


def steps_a_minute(model: str, steps: int, staleness: int, wait_seconds: float) -> float:
    # A run's last steps have nothing to sample ahead for, which would flatter them. So they are run, but not timed.
    lines = train(model, WARM_UP_STEPS + steps + staleness, staleness, wait_seconds)
    timed = lines[WARM_UP_STEPS : WARM_UP_STEPS + steps]
    return 60 * steps / sum(line["time/step"] for line in timed)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=12, help=f"timed steps, after {WARM_UP_STEPS} that are not")
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()

    lines = train(args.model, WARM_UP_STEPS, staleness=0, wait_seconds=0)
    train_seconds = median(line["time/train"] for line in lines[1:])
    print(f"A training step takes {train_seconds:.1f} s, with its update of the engine.", flush=True)
    rates = {}
    for staleness in (0, ASYNCHRONOUS_STALENESS):
        rates[staleness] = steps_a_minute(args.model, args.steps, staleness, train_seconds)
        print(f"staleness {staleness}: {rates[staleness]:.1f} steps a minute", flush=True)
    print(f"asynchronous: {rates[ASYNCHRONOUS_STALENESS] / rates[0]:.2f}x")


if __name__ == "__main__":
    main()
