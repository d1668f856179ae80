"""Tokens a second of the trainer and of the embedded engine, on random weights of Qwen3-0.6B's shape.

    python benchmarks/gpu.py [--tokens 16384] [--compile] [--fp8] [--ac] [--attn portable]

A step is four unrelated sequences of that length, so nothing is shared, and every token but the first is a target.
It is meant for a GPU. With `--tokens 16 --layers 1 --requests 2` it runs on a CPU.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from transformers import AutoModelForCausalLM, Qwen3Config

from ramet.model.config import TrainerModelConfig
from ramet.model.hf import verify
from ramet.model.hf.training_setup import prepare_for_training
from ramet.records import TARGET, Request, Sample
from ramet.sample.config import EngineConfig
from ramet.sample.engine.core import Engine
from ramet.train.config import TrainerConfig
from ramet.train.forward import score_samples
from ramet.train.trainer import ForestTrainer

SHAPE = {"vocab_size": 151_936, "hidden_size": 1024, "intermediate_size": 3072, "tie_word_embeddings": True}
HEADS = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
SEQUENCES, WARM_UP, STEPS = 4, 2, 5
PROMPT_TOKENS, NEW_TOKENS, GROUP_SIZE = 256, 128, 8


def seconds_of(work, *arguments) -> float:
    started = time.perf_counter()
    work(*arguments)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def batch(model, objective: str, length: int, seed: int) -> list[Sample]:
    rng, samples = np.random.default_rng(seed), []
    for _ in range(SEQUENCES):
        targets = np.zeros(length - 1, TARGET)
        targets["index"], targets["temperature"], targets["advantage"] = np.arange(1, length), 1, rng.normal()
        targets["rl_weight" if objective == "rl" else "ce_weight"] = 1
        samples.append(Sample(rng.integers(SHAPE["vocab_size"], size=length), targets))
    for sample, logprobs in zip(samples, score_samples(model, samples, length), strict=True):
        sample.targets["logprob"] = logprobs
    return samples


def sample_all(engine: Engine, requests: int, seed: int) -> None:
    for number in range(requests):
        prompt = np.random.default_rng([seed, number // GROUP_SIZE]).integers(SHAPE["vocab_size"], size=PROMPT_TOKENS)
        engine.add(Request(prompt.tolist(), NEW_TOKENS, seed=number))
    while engine.busy:
        engine.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"tokens": 16_384, "layers": 28, "requests": 256}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    for switch in ("compile", "fp8", "ac"):
        parser.add_argument(f"--{switch}", action="store_true")
    parser.add_argument("--attn", choices=["auto", "portable"], default="auto")
    args, device = parser.parse_args(), torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print(f"On {torch.cuda.get_device_name() if device.type == 'cuda' else 'a CPU'}:")

    config = Qwen3Config(**SHAPE, **HEADS, num_hidden_layers=args.layers)
    model = verify.wrap_and_verify("random", AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device))
    options = TrainerModelConfig(compile=args.compile, fp8=args.fp8, attn=args.attn, ac={} if args.ac else None)
    prepare_for_training(model, "random", Path(), options, seed=0)
    for objective in ("rl", "sft"):
        trainer = ForestTrainer(model, TrainerConfig(micro_batch_tokens=args.tokens), objective)
        times = [seconds_of(trainer.step, 1, batch(model, objective, args.tokens, n)) for n in range(WARM_UP + STEPS)]
        print(
            f"  {objective} step: {SEQUENCES * args.tokens / median(times[WARM_UP:]):,.0f} tokens a second", flush=True
        )

    engine = Engine(model, EngineConfig(), PROMPT_TOKENS + NEW_TOKENS, str)
    engine.publish(0)
    seconds = [seconds_of(sample_all, engine, args.requests, seed) for seed in range(2)][-1]
    print(f"  engine, {args.requests} requests: {args.requests * NEW_TOKENS / seconds:,.0f} new tokens a second")


if __name__ == "__main__":
    main()
