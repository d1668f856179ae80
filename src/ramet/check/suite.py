"""Runs the checks of `ramet check` in order, and chooses the token sequences that they work on.

The checks that need no weights come first: the SFT rows, the memory estimate and a custom loss. Then the model is
loaded on one device, to run episodes and to compare the sampler, the trainer and plain transformers. Last, real ranks
are started if the config trains on several devices.
"""

import asyncio
import gc
import tempfile
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from ramet.check import environments, gradients, mismatch
from ramet.check.dataset import check_rows
from ramet.check.memory import MemoryEstimate
from ramet.check.numerics import perturb_weights
from ramet.check.report import Report, skipped
from ramet.cluster.config import DeploymentConfig
from ramet.config.schemas import RLConfig, SessionConfig, SFTConfig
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
from ramet.train.config import CustomLossConfig

T = TypeVar("T")

MIN_SEQUENCES = 6
"""The checks of the model use at least this many sequences."""
RANDOM_SEQUENCE_TOKENS = 48
"""The length of the random sequences that are used if the config gives no real ones."""


async def run_checks(config: RLConfig | SFTConfig, report: Report, log_stem: Path) -> None:
    """Run every check, and add its findings to the report. The log files of other processes start with `log_stem`."""
    name = config.model.name
    device = default_device()
    dtype = compute_dtype(device)
    report.print(f"Checking {name} on {device.type}, in {str(dtype).removeprefix('torch.')}.\n")

    sequences: list[Ints] = []
    if isinstance(config, SFTConfig):
        folder = model_files.fetch(name)
        limits = model_limits(config, folder)
        renderer = load_renderer(name, folder, config.renderer, config.context)
        sequences = [sample.token_ids for sample in check_rows(config, renderer, limits, report)]
    memory = MemoryEstimate(config, device, longest=max([config.context, *map(len, sequences)]))
    report.add(memory.finding())
    if isinstance(config, RLConfig) and isinstance(config.trainer.loss, CustomLossConfig):
        report.add(gradients.check_custom_loss(config.trainer.loss, device))

    with tempfile.TemporaryDirectory() as scratch_name:
        scratch = Path(scratch_name)
        is_shrunken = not memory.fits_the_checks(_sequence_count(config))
        if is_shrunken:
            report.print("\nThe model does not fit one device, so the other checks use a shrunken, random copy of it.")
            config = _with_shrunken_model(config, scratch / "shrunken")
        reference = await _check_on_one_device(config, is_shrunken, sequences, report, log_stem)
        # Rank 0 is about to use this device, so the model must be gone from it.
        gc.collect()
        torch.cuda.empty_cache()
        report.add(await asyncio.to_thread(gradients.check_layout, config, reference, dtype, scratch, log_stem))


async def _check_on_one_device(
    config: RLConfig | SFTConfig, is_shrunken: bool, sequences: list[Ints], report: Report, log_stem: Path
) -> gradients.ReferenceGradient:
    """Run the checks that need the unsharded model, and return its gradient for the ranks to be compared with.

    `sequences` are the rows of an SFT config. An RL config gets its sequences from its episodes.
    """
    count = _sequence_count(config)
    requests: list[Request] = []
    async with AsyncSession(_one_device_config(config)) as session:
        assert session.device
        model = session.local_worker.model

        if isinstance(config, RLConfig) and is_shrunken:
            report.add(*(skipped(name, "it needs the replies of the whole model") for name in environments.CHECK_NAMES))
        elif isinstance(config, RLConfig):
            turns = _pick_pairs(await environments.check_episodes(config, session, report, log_stem), count)
            requests = [turn.request for turn in turns]
            sequences = [np.array(turn.request.prompt_ids + turn.completion.token_ids) for turn in turns]
        sequences = _pick_pairs(sequences, count) or _random_sequences(count, config.context)
        # Random tokens, and real tokens in a shrunken model, may lie outside the vocabulary.
        vocabulary_size = model.hf_model.get_input_embeddings().num_embeddings
        sequences = [tokens % vocabulary_size for tokens in sequences]

        # Either branch perturbs the weights exactly once, as the ranks of the layout check will do.
        if config.samples:
            requests = requests or [_continuation_request(tokens, seed) for seed, tokens in enumerate(sequences)]
            report.add(await mismatch.check_sampler(session, model, requests))
        else:
            report.add(skipped(mismatch.CHECK_NAME, "without [eval], SFT samples nothing"))
            await session.device.run(perturb_weights, model)

        async with session.trainers_turn():
            trainer = session.local_worker.trainer
            finding, reference = await session.device.run(gradients.check_forest, trainer, config, sequences)
    report.add(finding)
    return reference


def _one_device_config(config: RLConfig | SFTConfig) -> SessionConfig:
    """Return the run's session config, changed to hold the unsharded model and its sampler in this process."""
    session_config = config.session_config()
    unsharded = session_config.trainer.model.model_copy(update={"dp_replicate": 1, "cp": 1, "ep": "auto"})
    changes = {
        "trainer": session_config.trainer.model_copy(update={"model": unsharded}),
        "deployment": DeploymentConfig(),
        "inference": InferenceConfig(kv_cache_tokens=config.inference.kv_cache_tokens),
    }
    return session_config.model_copy(update=changes)


def _with_shrunken_model(config: RLConfig | SFTConfig, folder: Path) -> RLConfig | SFTConfig:
    """Save a small random model of the same architecture in `folder`, and return the config with that as its model."""
    name = config.model.name
    original_folder = model_files.fetch(name)
    hf_config = load.load_config(name, original_folder, config.context)
    shrunken_model(hf_config, config.seed).save_pretrained(folder)
    load.load_tokenizer(name, original_folder).save_pretrained(folder)
    # The renderer needs the stop ids of the original generation config.
    generation_config = load.load_generation_config(original_folder)
    if generation_config:
        generation_config.to_json_file(folder / "generation_config.json")
    return config.model_copy(update={"model": config.model.model_copy(update={"name": str(folder)})})


def _sequence_count(config: RLConfig | SFTConfig) -> int:
    """Return how many sequences the checks use, which is enough for every rank to get one."""
    return max(MIN_SEQUENCES, config.deployment.ranks)


def _pick_pairs(items: list[T], count: int) -> list[T]:
    """Return about `count` items from all over the list, in pairs of neighbours, which are likely to share a prefix."""
    if len(items) <= count:
        return items
    pair_starts = np.linspace(0, len(items) - 2, (count + 1) // 2).astype(int)
    return [item for start in pair_starts for item in items[start : start + 2]]


def _random_sequences(count: int, context: int) -> list[Ints]:
    """Return sequences of random tokens, in pairs that share their first half."""
    length = max(2, min(RANDOM_SEQUENCE_TOKENS, context))
    tokens = np.random.default_rng(0).integers(2**20, size=(count, length))
    half = length // 2
    tokens[1::2, :half] = tokens[: count - 1 : 2, :half]
    return list(tokens)


def _continuation_request(tokens: Ints, seed: int) -> Request:
    """Return a request to sample a continuation of the sequence's first half."""
    prompt = tokens[: min(len(tokens) // 2, gradients.SEQUENCE_TOKENS)]
    return Request(prompt.tolist(), max_tokens=len(tokens) - len(prompt), seed=seed)
