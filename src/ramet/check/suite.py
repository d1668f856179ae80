"""The order of the checks: what needs no weights, then the model on one device, then the ranks."""

import asyncio
import gc
import tempfile
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from ramet.check import environments, gradients, mismatch
from ramet.check.dataset import check_rows
from ramet.check.memory import Memory
from ramet.check.numerics import perturb_weights
from ramet.check.report import Report, skipped
from ramet.cluster.config import DeploymentConfig
from ramet.config.schemas import RLConfig, SFTConfig
from ramet.model import model_files
from ramet.model.device import default_device
from ramet.model.hf import load
from ramet.model.hf.verify import shrunken_model
from ramet.model.language_model import compute_dtype
from ramet.recipes.sft_data import model_limits
from ramet.records import Ints, Request
from ramet.runtime.async_session import AsyncSession
from ramet.runtime.tokenizer import load_renderer
from ramet.sample.config import InferenceConfig

T = TypeVar("T")

SEQUENCES = 6
MADE_UP_TOKENS = 48


async def try_out(config: RLConfig | SFTConfig, report: Report, log_stem: Path) -> None:
    name, device = config.model.name, default_device()
    report.say(f"Checking {name} on {device.type}, in {str(compute_dtype(device)).removeprefix('torch.')}.\n")
    sequences: list[Ints] = []
    if isinstance(config, SFTConfig):
        origin = model_files.fetch(name)
        limits = model_limits(config, origin)
        renderer = load_renderer(name, origin, config.renderer, config.context)
        sequences = [sample.token_ids for sample in check_rows(config, renderer, limits, report)]
    memory = Memory(config, device, longest=max([config.context, *map(len, sequences)]))
    report.add(memory.finding())
    with tempfile.TemporaryDirectory() as scratch:
        if not (whole := memory.fits_the_checks(_sequence_count(config))):
            report.say("\nThe whole model does not fit one device. What follows is on a shrunken, random copy of it.")
            config = _with_a_shrunken_model(config, Path(scratch, "shrunken"))
        alone = await _on_one_device(config, whole, sequences, report, log_stem)
        gc.collect()  # rank 0 is about to take this device
        torch.cuda.empty_cache()
        arguments = config, alone, compute_dtype(device), Path(scratch), log_stem
        report.add(await asyncio.to_thread(gradients.check_layout, *arguments))


async def _on_one_device(
    config: RLConfig | SFTConfig, whole: bool, sequences: list[Ints], report: Report, log_stem: Path
) -> gradients.Backward:
    count, requests = _sequence_count(config), list[Request]()
    inference = InferenceConfig(kv_cache_tokens=config.inference.kv_cache_tokens)
    one_device = config.session_config().model_copy(update={"deployment": DeploymentConfig(), "inference": inference})
    # The model is whole here, whatever the parallelism of the run.
    one_device.trainer.model = one_device.trainer.model.model_copy(update={"dp_replicate": 1, "cp": 1, "ep": "auto"})
    async with AsyncSession(one_device) as session:
        assert session.device
        model = session.local_worker.model
        if isinstance(config, RLConfig) and whole:
            turns = _spread(await environments.check_episodes(config, session, report, log_stem), count)
            requests = [turn.request for turn in turns]
            sequences = [np.array(turn.request.prompt_ids + turn.completion.token_ids) for turn in turns]
        elif isinstance(config, RLConfig):
            report.add(*(skipped(name, "it needs the replies of the whole model") for name in environments.NAMES))
        vocabulary = model.hf_model.get_input_embeddings().num_embeddings
        sequences = [tokens % vocabulary for tokens in _spread(sequences, count) or _made_up(count, config.context)]

        if config.samples:
            requests = requests or [_continuation(tokens, seed) for seed, tokens in enumerate(sequences)]
            report.add(await mismatch.check_sampler(session, model, requests))
        else:
            report.add(skipped(mismatch.NAME, "without [eval], SFT samples nothing"))
            await session.device.run(perturb_weights, model)
        async with session.trainers_turn():
            trainer = session.local_worker.trainer
            finding, alone = await session.device.run(gradients.check_forest, trainer, config, sequences)
    report.add(finding)
    return alone


def _sequence_count(config: RLConfig | SFTConfig) -> int:
    """Enough for every rank to have one."""
    return max(SEQUENCES, config.deployment.ranks)


def _spread(items: list[T], count: int) -> list[T]:
    """Pairs of neighbours, which are likely to share a prefix, from all over the list."""
    if len(items) <= count:
        return items
    starts = np.linspace(0, len(items) - 2, (count + 1) // 2).astype(int)
    return [item for start in starts for item in items[start : start + 2]]


def _made_up(count: int, context: int) -> list[Ints]:
    """For when there are no real ones: random tokens, in pairs that share their first half."""
    tokens = np.random.default_rng(0).integers(2**20, size=(count, max(2, min(MADE_UP_TOKENS, context))))
    half = tokens.shape[1] // 2
    tokens[1::2, :half] = tokens[: count - 1 : 2, :half]
    return list(tokens)


def _continuation(tokens: Ints, seed: int) -> Request:
    prompt = tokens[: min(len(tokens) // 2, gradients.SEQUENCE_TOKENS)]
    return Request(prompt.tolist(), max_tokens=len(tokens) - len(prompt), seed=seed)


def _with_a_shrunken_model(config: RLConfig | SFTConfig, folder: Path) -> RLConfig | SFTConfig:
    name, origin = config.model.name, model_files.fetch(config.model.name)
    shrunken_model(load.load_config(name, origin, config.context), config.seed).save_pretrained(folder)
    load.load_tokenizer(name, origin).save_pretrained(folder)
    if generation := load.load_generation_config(origin):  # it has the stop ids, which the renderer looks for
        generation.to_json_file(folder / "generation_config.json")
    return config.model_copy(update={"model": config.model.model_copy(update={"name": str(folder)})})
