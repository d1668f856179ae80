"""Counts the tokens that the trainer computes in one step of a four-turn agent.

    python benchmarks/agent_step.py

The count is compared with that of a trainer which takes each turn, with its whole prompt, as a sample of its own.
"""

import tempfile

from common import HERE, MODEL, argument_parser

import ramet
from ramet.rundir.json_lines import read_lines

SOURCE = {"name": "agent", "env": {"id": f"{HERE / 'episode_envs.py'}:four_turns"}}
CONFIG = {
    "max_steps": 1,
    "model": {"name": MODEL},
    "orchestrator": {
        "batch_size": 8,
        "group_size": 4,
        "train": {"sampling": {"max_completion_tokens": 16}, "source": [SOURCE]},
    },
}


def main() -> None:
    argument_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        run = ramet.run("rl", CONFIG | {"output_dir": folder})
        step = next(line for line in read_lines(run / "metrics.jsonl") if line["step"])
    flat = step["tokens/flat"]
    computed = step["tokens/computed"]
    print(f"\n{computed} tokens computed, against {flat} with one sample per turn: {flat / computed:.1f}x fewer")
    print(f"{step['tokens/trained']} tokens trained, at a mismatch_kl of {step['mismatch_kl/mean']:.0e}")


if __name__ == "__main__":
    main()
