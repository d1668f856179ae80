"""The `Trainer` of a run on several ranks. Each method is a function that runs on all of them."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ramet.errors import UserError
from ramet.launch.config import TrainingConfig
from ramet.launch.local_model import load_renderer, trained_origin
from ramet.launch.rank import Rank
from ramet.launch.ranks import Ranks
from ramet.model import export, files, load
from ramet.model.layout import plan_layout
from ramet.model.load_sharded import load_sharded
from ramet.model.mesh import mesh_for
from ramet.records import Sample, StepResult
from ramet.train.forward import score_samples
from ramet.train.trainer import ForestTrainer

logger = logging.getLogger(__name__)

T = TypeVar("T")


class ShardedModel:
    def __init__(self, ranks: Ranks, config: TrainingConfig, origin: Path) -> None:
        self._ranks, self._export_dtype, self._origin = ranks, config.export.dtype, origin
        self._total_steps: int | None = None
        self.renderer = load_renderer(config.model.name, origin, config.renderer, config.context)

    def plan(self, total_steps: int | None) -> None:
        self._total_steps = total_steps

    async def step(self, step: int, samples: Sequence[Sample]) -> StepResult:
        result = await self._call(_step, step, self._total_steps, samples)
        if result.metrics["optim/skipped"]:
            logger.warning("Step %d is skipped: its gradient is not finite.", step)
        return result

    async def score(self, samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
        return await self._call(_score, samples)

    async def save(self, folder: Path) -> None:
        await self._call(_save, folder, self.renderer.tokenizer, self._origin, self.renderer.stop_ids)

    async def export(self, folder: Path) -> None:
        tokenizer, stop_ids = self.renderer.tokenizer, self.renderer.stop_ids
        await self._call(_export, tokenizer, self._origin, folder, self._export_dtype, stop_ids)

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        return (await asyncio.to_thread(self._ranks.call, function, *arguments))[0]


@asynccontextmanager
async def sharded_model(config: TrainingConfig, checkpoint: Path | None, log_stem: Path) -> AsyncIterator[ShardedModel]:
    count = config.deployment.num_train_devices
    if 0 < torch.cuda.device_count() < count:
        raise UserError(f"deployment.num_train_devices is {count}, and this machine has {torch.cuda.device_count()}.")
    origin = trained_origin(config, checkpoint)  # downloaded once, before the ranks start
    ranks = await asyncio.to_thread(Ranks, count, log_stem)
    try:
        model = ShardedModel(ranks, config, origin)
        await asyncio.to_thread(ranks.call, _start, config, origin, checkpoint)
        yield model
    finally:
        ranks.close()


def sharded_trainer(device: torch.device, config: TrainingConfig, origin: Path) -> ForestTrainer:
    """On every rank, together."""
    name, options = config.model.name, config.training_model
    description = load.load_config(name, origin, config.context)
    mesh = mesh_for(device, plan_layout(config.deployment.num_train_devices, options, files.read_config(origin)))
    model = load_sharded(name, origin, description, mesh, options, config.objective, config.seed)
    return ForestTrainer(model, config.training, config.objective, options.optim_cpu_offload)


def _start(rank: Rank, config: TrainingConfig, origin: Path, checkpoint: Path | None) -> None:
    trainer = rank.held["trainer"] = sharded_trainer(rank.device, config, origin)
    if checkpoint:
        trainer.load(checkpoint)


def _step(rank: Rank, step: int, total_steps: int | None, samples: Sequence[Sample]) -> StepResult:
    rank.held["trainer"].total_steps = total_steps
    return rank.held["trainer"].step(step, samples)


def _score(rank: Rank, samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
    return score_samples(rank.held["trainer"].model, samples, rank.held["trainer"].budget)


def _save(rank: Rank, folder: Path, tokenizer: Any, origin: Path, stop_ids: frozenset[int]) -> None:
    trainer = rank.held["trainer"]
    trainer.save(folder)
    if trainer.model.mesh.rank == 0:
        export.describe(trainer.model, tokenizer, origin, folder / files.DESCRIPTION, stop_ids)


def _export(rank: Rank, *arguments: Any) -> None:
    export.export(rank.held["trainer"].model, *arguments)
