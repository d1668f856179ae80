"""The trainer and the sampler on one device, where they share one set of weights and take turns."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import torch

from ramet.chat.renderer import Renderer
from ramet.launch.config import TrainingConfig
from ramet.model import export, files, load
from ramet.model.device import Device
from ramet.records import Sample, StepResult
from ramet.sample.embedded import EmbeddedSampler
from ramet.sample.engine import Engine
from ramet.train.config import TrainerConfig
from ramet.train.trainer import ForestTrainer


class LocalModel:
    """The `Trainer` of a run. Its `sampler` is paused from the start of a step until the result is published."""

    def __init__(
        self, device: Device, config: TrainingConfig, trainer: TrainerConfig, seq_len: int, checkpoint: Path | None
    ) -> None:
        torch.manual_seed(config.seed)
        self._device, self._config, name = device, config, config.model.name
        self._origin = files.fetch(name)
        description = load.load_config(name, self._origin, seq_len)
        self.renderer = Renderer(load.load_tokenizer(name, self._origin), load.load_stop_ids(self._origin, description))
        self._model = load.load_model(name, self._origin, description, device.torch)
        self._trainer = ForestTrainer(self._model, trainer)
        if checkpoint:
            self._trainer.load(checkpoint)
        self.sampler = EmbeddedSampler(Engine(self._model, config.inference, seq_len, self.renderer.decode), device)

    async def step(self, step: int, samples: Sequence[Sample]) -> StepResult:
        await self.sampler.pause()
        result = await self._device.run(self._trainer.step, step, samples)
        if not result.updated:
            await self.sampler.resume()
        return result

    async def save(self, folder: Path) -> None:
        await self._device.run(self._trainer.save, folder)
        await self._device.run(
            export.describe, self._model, self.renderer.tokenizer, self._origin, folder / files.DESCRIPTION
        )

    async def export(self, folder: Path) -> None:
        dtype = self._config.export.dtype
        await self._device.run(export.export, self._model, self.renderer.tokenizer, self._origin, folder, dtype)


@asynccontextmanager
async def local_model(
    config: TrainingConfig, trainer: TrainerConfig, seq_len: int, checkpoint: Path | None
) -> AsyncIterator[LocalModel]:
    """With its sampler serving. If that fails, so does the block."""
    device = Device()
    try:
        model = await device.run(LocalModel, device, config, trainer, seq_len, checkpoint)
        async with asyncio.TaskGroup() as group:
            serving = group.create_task(model.sampler.serve())
            yield model
            serving.cancel()
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    finally:
        device.close()
