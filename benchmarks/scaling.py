"""Measures whether ten times the batch, or ten times the context, costs more time or memory than its FLOPs explain.

    python benchmarks/scaling.py [--steps 5] [--prompt-tokens 256] [--reply-tokens 16]

A step samples groups of 8 replies to random prompts, and trains on them. Each size runs in a child process of its own,
whose first step is a warm-up. Memory is the peak PSS, less the part that no size changes: the loaded process, the
gradient and AdamW's state.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from common import MODEL, argument_parser, hide_gpus
from measure import run_for_peak_memory

GROUP_SIZE = 8
SEQ_LEN = 4096
PASSES_PER_STEP = 4
"""A step costs four forward passes: one to sample, one to train, and two for the backward pass."""


class Size(NamedTuple):
    """The shape of a step's batch."""

    groups: int
    prompt_tokens: int
    reply_tokens: int

    @property
    def reply_inputs(self) -> int:
        """How many tokens of a reply the model reads. The last one is only predicted."""
        return self.reply_tokens - 1

    @property
    def tokens(self) -> int:
        """How many tokens the model reads, if it reads each prompt once."""
        return self.groups * (self.prompt_tokens + GROUP_SIZE * self.reply_inputs)

    @property
    def targets(self) -> int:
        """How many tokens the model predicts."""
        return self.groups * GROUP_SIZE * self.reply_tokens

    @property
    def attended_pairs(self) -> float:
        """How many pairs of a query and a key attention computes."""
        per_prompt = self.prompt_tokens * (self.prompt_tokens + 1) / 2
        per_reply = self.reply_inputs * (self.prompt_tokens + (self.reply_inputs + 1) / 2)
        return self.groups * (per_prompt + GROUP_SIZE * per_reply)


def run_steps(size: Size, steps: int) -> dict:
    """In the child, run the steps. Return their seconds, and the bytes of memory that do not depend on the size."""
    import numpy as np
    from bare_trainer import BareTrainer

    from ramet.model import model_files, packed_weights
    from ramet.model.config import TrainerModelConfig
    from ramet.model.device import Device
    from ramet.model.hf import load
    from ramet.records import Request, Sample, targets_at
    from ramet.sample.config import EngineConfig
    from ramet.sample.engine.core import Engine
    from ramet.sample.engine.scheduler import SequenceState

    rng = random.Random(0)

    def with_random_advantage(sequence: SequenceState) -> Sample:
        reply = range(size.prompt_tokens, len(sequence.tokens))
        logprobs = sequence.completion.logprobs
        targets = targets_at(reply, logprob=logprobs, advantage=rng.gauss(), rl_weight=1, temperature=1)
        return Sample(np.array(sequence.tokens), targets)

    folder = model_files.fetch(MODEL)
    hf_config = load.load_config(MODEL, folder, SEQ_LEN)
    model = load.load_model(MODEL, folder, hf_config, Device().torch_device, TrainerModelConfig())
    engine = Engine(model, EngineConfig(), SEQ_LEN, decode=str)
    trainer = BareTrainer(model, "rl")
    # The gradient and AdamW's two moments do not exist yet. Each will be as large as the weights.
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    fixed_bytes = psutil.Process().memory_full_info().pss + 3 * weight_bytes

    sampling_seconds = []
    training_seconds = []
    for step in range(1, steps + 2):
        prompts = [rng.choices(range(100, 10_000), k=size.prompt_tokens) for _ in range(size.groups)]
        started = time.perf_counter()
        engine.publish(step)
        sequences = []
        for seed, prompt in enumerate(prompts * GROUP_SIZE):
            sequences.append(engine.add(Request(prompt, size.reply_tokens, seed=seed)))
        while engine.busy:
            engine.step()
        packed_weights.drop_trained(model)  # A session also frees the engine's copies before it trains.
        sampled = time.perf_counter()
        trainer.step([with_random_advantage(sequence) for sequence in sequences])
        training_seconds.append(time.perf_counter() - sampled)
        sampling_seconds.append(sampled - started)
    return {"fixed_bytes": fixed_bytes, "sampling": sampling_seconds[1:], "training": training_seconds[1:]}


def measure(size: Size, steps: int) -> dict[str, float]:
    """Run one size in a child process, and return its figures by their units."""
    command = [sys.executable, __file__, "--steps", str(steps), "--child", *map(str, size)]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        peak_bytes = run_for_peak_memory(command, log)
        result = json.loads(log.read_text().splitlines()[-1])
    return {
        "sampling s": median(result["sampling"]),
        "training s": median(result["training"]),
        "GB": (peak_bytes - result["fixed_bytes"]) / 1e9,
        "GB in all": peak_bytes / 1e9,
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after one warm-up")
    parser.add_argument("--prompt-tokens", type=int, default=256, help="the length of a prompt at the base size")
    parser.add_argument("--reply-tokens", type=int, default=16, help="the length of a reply at the base size")
    parser.add_argument("--child", type=int, nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    hide_gpus()
    if args.child:
        print(json.dumps(run_steps(Size(*args.child), args.steps)))
        return

    sizes = {
        "base": Size(1, args.prompt_tokens, args.reply_tokens),
        "10x batch": Size(10, args.prompt_tokens, args.reply_tokens),
        "10x context": Size(1, 10 * args.prompt_tokens, 10 * args.reply_tokens),
    }
    figures = {name: measure(size, args.steps) for name, size in sizes.items()}

    from floor import ForwardCost  # With torch in this process earlier, the children's PSS would have been lower.

    cost = ForwardCost.of(MODEL)
    for name, size in sizes.items():
        figures[name]["GFLOP"] = PASSES_PER_STEP * cost.flops(size.tokens, size.targets, size.attended_pairs) / 1e9
        figures[name]["tokens"] = size.tokens
        cells = [f"{value:.2f} {unit} ({value / figures['base'][unit]:.1f}x)" for unit, value in figures[name].items()]
        print(f"{name}: {', '.join(cells)}")


if __name__ == "__main__":
    main()
