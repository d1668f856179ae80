"""Whether ten times the batch, or ten times the context, costs more time or memory than its operations explain.

    python benchmarks/scaling.py [--steps 5]

A step samples groups of 8 replies to random prompts, and trains on them. Each size is a child process of its own, whose
first step is a warm-up. Memory is the peak PSS, less what no size changes: the loaded process, the gradient and AdamW's
state.
"""

import argparse
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from measure import run_for_peak_memory
from side_by_side import MODEL

REPLIES, SEQ_LEN = 8, 4096


class Size(NamedTuple):
    groups: int
    prompt: int
    reply: int

    def counts(self) -> tuple[int, int, float]:
        """Tokens read, tokens predicted, and pairs of a query and a key."""
        read = self.reply - 1
        pairs = self.prompt * (self.prompt + 1) / 2 + REPLIES * read * (self.prompt + (read + 1) / 2)
        return self.groups * (self.prompt + REPLIES * read), self.groups * REPLIES * self.reply, self.groups * pairs


SIZES = {"base": Size(1, 256, 16), "10x batch": Size(10, 256, 16), "10x context": Size(1, 2560, 160)}


def run_steps(size: Size, steps: int) -> dict:
    import numpy as np

    from ramet.model import model_files, packed_weights
    from ramet.model.device import Device
    from ramet.model.hf import load
    from ramet.records import Request, Sample, targets_at
    from ramet.sample.config import EngineConfig
    from ramet.sample.engine.core import Engine
    from ramet.train.config import TrainerConfig
    from ramet.train.trainer import ForestTrainer

    def sample_of(job) -> Sample:
        fields = {"logprob": job.completion.logprobs, "advantage": rng.gauss(), "rl_weight": 1, "temperature": 1}
        return Sample(np.array(job.tokens), targets_at(range(size.prompt, len(job.tokens)), **fields))

    folder, config, rng = model_files.fetch(MODEL), TrainerConfig(), random.Random(0)
    model = load.load_model(
        MODEL, folder, load.load_config(MODEL, folder, SEQ_LEN), Device().torch_device, config.model
    )
    engine, trainer = Engine(model, EngineConfig(), SEQ_LEN, str), ForestTrainer(model, config)
    fixed = psutil.Process().memory_full_info().pss + 3 * sum(weight.nbytes for weight in model.parameters())
    result = {"fixed": fixed, "sampling": [], "training": []}
    for step in range(1, steps + 2):
        prompts = [rng.choices(range(100, 10_000), k=size.prompt) for _ in range(size.groups)]
        started = time.perf_counter()
        engine.publish(step)
        jobs = [engine.add(Request(prompt, size.reply, seed=seed)) for seed, prompt in enumerate(prompts * REPLIES)]
        while engine.busy:
            engine.step()
        packed_weights.drop_trained(model)
        sampled = time.perf_counter()
        assert trainer.step(step, list(map(sample_of, jobs))).updated
        if step > 1:
            result["sampling"].append(sampled - started)
            result["training"].append(time.perf_counter() - sampled)
    return result


def measure(name: str, steps: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        peak = run_for_peak_memory([sys.executable, __file__, "--child", name, "--steps", str(steps)], log)
        result = json.loads(log.read_text().splitlines()[-1])
    seconds = {f"{part} s": median(result[part]) for part in ("sampling", "training")}
    return seconds | {"GB": (peak - result["fixed"]) / 1e9, "GB in all": peak / 1e9}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--child", choices=SIZES, help=argparse.SUPPRESS)
    args, os.environ["CUDA_VISIBLE_DEVICES"] = parser.parse_args(), ""
    if args.child:
        print(json.dumps(run_steps(SIZES[args.child], args.steps)))
        return
    figures = {name: measure(name, args.steps) for name in SIZES}
    from floor import ForwardCost  # only now, as torch in this process would lower the children's PSS

    cost = ForwardCost.of(MODEL)
    for name, size in SIZES.items():
        figures[name] |= {"GFLOP": 4 * cost.flops(*size.counts()) / 1e9, "tokens": size.counts()[0]}
        shown = (f"{value:.2f} {unit} ({value / figures['base'][unit]:.1f}x)" for unit, value in figures[name].items())
        print(f"{name}: {', '.join(shown)}")


if __name__ == "__main__":
    main()
