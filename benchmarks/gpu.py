"""Measures the tokens a second of the trainer and of the embedded engine, on random weights of Qwen3-0.6B's shape.

    python benchmarks/gpu.py [--tokens 16384] [--compile] [--fp8] [--ac] [--attn portable]

A training step takes four unrelated sequences, so they share no prefix, and every token but the first is trained.
The engine samples 128 tokens for each request, in groups of 8 that share a prompt of 256 tokens.

This is meant for a GPU. With `--tokens 16 --layers 1 --requests 2` it also runs on a CPU.
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
from bare_trainer import BareTrainer
from common import argument_parser
from transformers import AutoModelForCausalLM, Qwen3Config

from ramet.model.config import TrainerModelConfig
from ramet.model.device import default_device
from ramet.model.hf.training_setup import prepare_for_training
from ramet.model.hf.verify import wrap_and_verify
from ramet.model.language_model import LanguageModel
from ramet.records import Request, Sample, targets_at
from ramet.sample.config import EngineConfig
from ramet.sample.engine.core import Engine
from ramet.train.forward import score_samples

VOCABULARY_SIZE = 151_936
SEQUENCES_PER_STEP = 4
WARM_UP_STEPS = 2
TIMED_STEPS = 5
PROMPT_TOKENS = 256
NEW_TOKENS = 128
GROUP_SIZE = 8


def random_model(args: argparse.Namespace) -> LanguageModel:
    """Return a model with random weights on the default device, set up for training as the flags say."""
    config = Qwen3Config(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=args.layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        tie_word_embeddings=True,
    )
    hf_model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(default_device())
    model = wrap_and_verify("random", hf_model)
    options = TrainerModelConfig(compile=args.compile, fp8=args.fp8, attn=args.attn, ac={} if args.ac else None)
    prepare_for_training(model, "random", Path(), options, seed=0)
    return model


def random_batch(model: LanguageModel, recipe: str, length: int, seed: int) -> list[Sample]:
    """Return random sequences with the model's own log-probabilities, as if it had just sampled them."""
    rng = np.random.default_rng(seed)
    weight = {"rl_weight": 1} if recipe == "rl" else {"ce_weight": 1}
    samples = []
    for _ in range(SEQUENCES_PER_STEP):
        targets = targets_at(np.arange(1, length), temperature=1, advantage=rng.normal(), **weight)
        samples.append(Sample(rng.integers(VOCABULARY_SIZE, size=length), targets))
    for sample, logprobs in zip(samples, score_samples(model, samples, length), strict=True):
        sample.targets["logprob"] = logprobs
    return samples


def sample_all(engine: Engine, requests: int, seed: int) -> None:
    for number in range(requests):
        group_rng = np.random.default_rng([seed, number // GROUP_SIZE])
        prompt = group_rng.integers(VOCABULARY_SIZE, size=PROMPT_TOKENS)
        engine.add(Request(prompt.tolist(), NEW_TOKENS, seed=number))
    while engine.busy:
        engine.step()


def seconds_of(work: Callable[..., None], *arguments: object) -> float:
    """Time a call, up to the end of the work that it has queued on the GPU."""
    started = time.perf_counter()
    work(*arguments)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def parse_arguments() -> argparse.Namespace:
    parser = argument_parser(__doc__)
    parser.add_argument("--tokens", type=int, default=16_384, help="the length of each trained sequence")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--requests", type=int, default=256, help="how many requests the engine gets at once")
    for option in ("compile", "fp8", "ac"):
        parser.add_argument(f"--{option}", action="store_true", help=f"turn on trainer.model.{option}")
    parser.add_argument("--attn", choices=["auto", "portable"], default="auto")
    return parser.parse_args()


def main() -> None:
    args = parse_arguments()
    print(f"On {torch.cuda.get_device_name() if torch.cuda.is_available() else 'a CPU'}:")
    model = random_model(args)

    for recipe in ("rl", "sft"):
        trainer = BareTrainer(model, recipe, micro_batch_tokens=args.tokens)
        step_seconds = []
        for seed in range(WARM_UP_STEPS + TIMED_STEPS):
            samples = random_batch(model, recipe, args.tokens, seed)
            step_seconds.append(seconds_of(trainer.step, samples))
        rate = SEQUENCES_PER_STEP * args.tokens / median(step_seconds[WARM_UP_STEPS:])
        print(f"  {recipe} step: {rate:,.0f} tokens a second", flush=True)

    engine = Engine(model, EngineConfig(), PROMPT_TOKENS + NEW_TOKENS, decode=str)
    engine.publish(0)
    seconds_of(sample_all, engine, args.requests, 0)  # This is a warm-up.
    seconds = seconds_of(sample_all, engine, args.requests, 1)
    print(f"  engine, {args.requests} requests: {args.requests * NEW_TOKENS / seconds:,.0f} new tokens a second")


if __name__ == "__main__":
    main()
