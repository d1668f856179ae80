"""The tokens that a step of a four-turn agent runs through the trainer, against one sample per turn.

python benchmarks/agent_step.py
"""

import tempfile
from pathlib import Path

import ramet
from ramet.rundir.json_lines import read_lines

SOURCE = {"name": "agent", "env": {"id": f"{Path(__file__).with_name('episode_envs.py')}:four_turns"}}
CONFIG = {
    "max_steps": 1,
    "model": {"name": "HuggingFaceTB/SmolLM2-135M-Instruct"},
    "orchestrator": {
        "batch_size": 8,
        "group_size": 4,
        "train": {"sampling": {"max_completion_tokens": 16}, "source": [SOURCE]},
    },
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lines = read_lines(ramet.run("rl", CONFIG | {"output_dir": folder}) / "metrics.jsonl")
        step = next(line for line in lines if line["step"])
    flat, computed = step["tokens/flat"], step["tokens/computed"]
    print(f"\n{computed} tokens computed, against {flat} with one sample per turn: {flat / computed:.1f}x fewer")
    print(f"{step['tokens/trained']} tokens trained, at a mismatch_kl of {step['mismatch_kl/mean']:.0e}")
