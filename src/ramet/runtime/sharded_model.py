"""The `Trainer` of a run on ranks apart from the launcher. Each method is a function that runs on all of them."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from ramet.cluster.rank import Notice, Rank
from ramet.cluster.ranks import Ranks
from ramet.config.schemas import TrainingConfig
from ramet.errors import RunError, UserError
from ramet.model import model_files
from ramet.model.hf import export, load
from ramet.model.hf.load_sharded import load_sharded
from ramet.model.hf.source_files import read_source_files
from ramet.model.parallel.dims import plan_parallelism
from ramet.model.parallel.mesh import mesh_for
from ramet.records import Sample, StepResult
from ramet.redaction import remember_secrets
from ramet.runtime.local_model import load_renderer, run_start
from ramet.system.concurrency import uninterrupted
from ramet.train.checkpoint_writer import CheckpointWriter, checksums_of
from ramet.train.forward import score_samples
from ramet.train.trainer import ForestTrainer
from ramet.weights.broadcast import Rendezvous
from ramet.weights.sender import WeightSender
from ramet.weights.vllm_adapters import vllm_refusal

logger = logging.getLogger(__name__)

T = TypeVar("T")


class ShardedModel:
    device = None
    """It has none in this process."""

    def __init__(self, ranks: Ranks, config: TrainingConfig, origin: Path) -> None:
        self.name, self._ranks, self._config, self.origin = config.model.name, ranks, config, origin
        self._total_steps: int | None = None
        self.renderer = load_renderer(config.model.name, origin, config.renderer, config.context)
        self.routed_blocks: tuple[int, ...] = ()
        """With router replay, the blocks that have experts."""
        self.vllm_refusal: str | None = None
        """Why vLLM could not sample from the adapter that is trained."""
        self.updates = 0
        self.between_steps = asyncio.Lock()
        """While it is held, the weights and `updates` do not change."""

    async def start(self, checkpoint: Path | None) -> None:
        self.routed_blocks = await self._call(
            _start, self._config, self.origin, checkpoint, self.renderer.tokenizer, self.renderer.stop_ids
        )
        if self._config.has_engines:
            self.vllm_refusal = await self._call(_vllm_refusal)
        if self.vllm_refusal and self._config.inference.vllm is not None:
            raise UserError(self.vllm_refusal)

    def plan(self, total_steps: int | None) -> None:
        self._total_steps = total_steps

    async def step(self, step: int, samples: Sequence[Sample]) -> StepResult:
        async with self.between_steps:
            call = partial(self._ranks.call, _step, step, self._total_steps, samples)
            result = (await uninterrupted(asyncio.get_running_loop().run_in_executor(None, call)))[0]
            self.updates += result.updated
        if result.metrics["optim/skipped"]:
            logger.warning("Step %d is skipped: its gradient is not finite.", step)
        return result

    async def score(self, samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
        return await self._call(_score, samples)

    async def save(self, folder: Path, copied: Callable[[], None] | None) -> Mapping[str, int]:
        await asyncio.to_thread(self._begin_save, folder, copied is not None)
        if copied:
            copied()
        return checksums_of(await asyncio.to_thread(self._ranks.notices))

    async def export(self, folder: Path) -> None:
        tokenizer, stop_ids = self.renderer.tokenizer, self.renderer.stop_ids
        await self._call(_export, tokenizer, self.origin, folder, self._config.export.dtype, stop_ids)

    async def write_weights(self, folder: Path) -> None:
        if failure := await self._call(_send, WeightSender.write, folder):
            raise RunError(f"The weights for the engines could not be written to {folder}: {failure}")

    async def rendezvous_address(self, engine_host: str) -> tuple[str, int]:
        return await self._call(_send, WeightSender.rendezvous_address, engine_host)

    async def broadcast(self, rendezvous: Rendezvous) -> None:
        await self._call(_send, WeightSender.broadcast, rendezvous)

    def _begin_save(self, folder: Path, in_background: bool) -> None:
        with self._ranks.call_lock:
            try:
                if self._ranks.failed_rank is None:
                    self._ranks.call(_begin_save, folder, in_background, 0)
                else:
                    # Only the rank that failed is known to have left the model, so it is the one that describes it.
                    self._ranks.call_after_failure(_begin_save, folder, False, self._ranks.failed_rank)
            except Exception:
                self._ranks.failed_rank = None  # Some ranks may be left in this save, so another one would hang.
                raise

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        return (await asyncio.to_thread(self._ranks.call, function, *arguments))[0]


def sharded_trainer(
    device: torch.device, config: TrainingConfig, origin: Path, checkpoint: Path | None = None
) -> ForestTrainer:
    """On every rank, together."""
    name, options = config.model.name, config.training_model
    description = load.load_config(name, origin, config.context)
    start = run_start(config, origin, checkpoint, renderer=None)
    if (ranks := config.deployment.ranks) == 1:
        model = load.load_model(name, origin, description, device, options, config.seed, start)
    else:
        mesh = mesh_for(device, plan_parallelism(ranks, options, model_files.read_config(origin)))
        model = load_sharded(name, origin, description, mesh, options, config.seed, start)
    return ForestTrainer(model, config.training, config.objective, options.optim_cpu_offload)


def _start(
    rank: Rank, config: TrainingConfig, origin: Path, checkpoint: Path | None, tokenizer: Any, stop_ids: frozenset[int]
) -> tuple[int, ...]:
    remember_secrets(config.model_dump(mode="json"))
    trainer = rank.state["trainer"] = sharded_trainer(rank.device, config, origin, checkpoint)
    source = rank.state["source"] = None if trainer.model.mesh.rank else read_source_files(origin)
    describe = partial(
        export.write_checkpoint_metadata, trainer.model, tokenizer, origin, stop_ids=stop_ids, source=source
    )
    rank.state["writer"] = CheckpointWriter(trainer, describe, config.deployment.num_train_devices)
    if checkpoint:
        trainer.load(checkpoint)
    rank.state["sender"], routing = WeightSender(trainer.model), trainer.model.routing
    return tuple(routing.block_indices) if routing.records_routes else ()


def _vllm_refusal(rank: Rank) -> str | None:
    return vllm_refusal(rank.state["trainer"].model)


def _step(rank: Rank, step: int, total_steps: int | None, samples: Sequence[Sample]) -> StepResult:
    rank.state["trainer"].total_steps = total_steps
    return rank.state["trainer"].step(step, samples)


def _score(rank: Rank, samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
    return score_samples(rank.state["trainer"].model, samples, rank.state["trainer"].budget)


def _begin_save(rank: Rank, folder: Path, in_background: bool, describing_rank: int) -> None:
    rank.state["writer"].begin(folder, in_background, describing_rank)
    rank.state["writer"].written.add_done_callback(lambda done: rank.notify(Notice(done.exception() or done.result())))


def _export(rank: Rank, tokenizer: Any, origin: Path, folder: Path, dtype: str, stop_ids: frozenset[int]) -> None:
    export.export(rank.state["trainer"].model, tokenizer, origin, folder, dtype, stop_ids, rank.state["source"])


def _send(rank: Rank, method: Callable[..., Any], argument: Any) -> Any:
    return method(rank.state["sender"], argument)
