"""Models on this process's device. The trainer and the sampler share one set of weights there, and take turns."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from ramet.chat.config import RendererConfig
from ramet.chat.renderer import Renderer, build_renderer
from ramet.config.schemas import CommandConfig, ModelUseConfig, TrainingConfig
from ramet.model import model_files
from ramet.model.architecture import supports_images
from ramet.model.config import TrainerModelConfig
from ramet.model.device import Device
from ramet.model.hf import export, load
from ramet.model.hf.image_processor import ImageProcessor
from ramet.model.hf.peft_config import trained_lora_config
from ramet.model.hf.source_files import read_source_files
from ramet.model.hf.training_setup import NEW_RUN, RunStart
from ramet.model.lora.adapter import AdapterRecord
from ramet.records import Sample, StepResult
from ramet.runtime.tokenizer import check_embedding, template_tokens
from ramet.sample.engine.core import Engine
from ramet.sample.engine.embedded import EmbeddedSampler
from ramet.system.concurrency import background_tasks, uninterrupted
from ramet.train.checkpoint_writer import CheckpointWriter, checksums_of
from ramet.train.forward import score_samples
from ramet.train.trainer import ForestTrainer


def trained_origin(config: TrainingConfig, checkpoint: Path | None) -> Path:
    """The folder of the model that a run starts from. A checkpoint's adapter must go back on the very same weights."""
    adapter = AdapterRecord.read(checkpoint) if checkpoint else None
    if checkpoint and adapter and not adapter.continued:
        return adapter.find_base(checkpoint)
    return model_files.fetch(config.model.name)


def run_start(config: TrainingConfig, origin: Path, checkpoint: Path | None, renderer: Renderer | None) -> RunStart:
    """The renderer is loaded if it is needed and not given."""
    if checkpoint or not trained_lora_config(config.training_model, origin):
        return RunStart(checkpoint)
    renderer = renderer or load_renderer(config.model.name, origin, config.renderer)
    return RunStart(template_tokens=template_tokens(config, origin, renderer))


def load_renderer(name: str, origin: Path, config: RendererConfig, context: int | None = None) -> Renderer:
    description = load.load_config(name, origin, context)
    preparer = partial(ImageProcessor, origin, description) if supports_images(description) else None
    return build_renderer(config, load.load_tokenizer(name, origin), load.load_stop_ids(origin, description), preparer)


class LocalModel:
    """Samples and scores. Build it on the device's thread."""

    def __init__(
        self,
        device: Device,
        config: ModelUseConfig,
        name: str,
        renderer: RendererConfig,
        training: TrainerModelConfig | None = None,
        origin: Path | None = None,
        checkpoint: Path | None = None,
    ) -> None:
        self.name, self.device, self._origin = name, device, origin or model_files.fetch(name)
        description = load.load_config(name, self._origin, config.context)
        self.renderer = load_renderer(name, self._origin, renderer, config.context)
        seed = config.seed if isinstance(config, TrainingConfig) else 0
        start = NEW_RUN
        if training and isinstance(config, TrainingConfig):
            start = run_start(config, self._origin, checkpoint, self.renderer)
        else:
            check_embedding(name, self._origin, self.renderer)
        is_served = not isinstance(config, CommandConfig)
        self.language_model = load.load_model(
            name,
            self._origin,
            description,
            device.torch_device,
            training,
            seed,
            start,
            takes_updates=is_served,
        )
        if training is None:
            self.language_model.requires_grad_(False)
        self._budget = config.training.micro_batch_tokens if isinstance(config, TrainingConfig) else "auto"
        highest_token = max(self.renderer.tokenizer.get_vocab().values())
        engine = Engine(self.language_model, config.inference, config.context, self.renderer.decode, highest_token)
        self.sampler = EmbeddedSampler(engine, device)

    async def score(self, samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
        return await self.device.run(score_samples, self.language_model, samples, self._budget)


class TrainedModel(LocalModel):
    """The `Trainer` of a run. Its sampler is paused from the start of a step until the result is published."""

    def __init__(self, device: Device, config: TrainingConfig, checkpoint: Path | None) -> None:
        torch.manual_seed(config.seed)
        options = config.training_model
        super().__init__(
            device, config, config.model.name, config.renderer, options, trained_origin(config, checkpoint), checkpoint
        )
        self.updates = 0
        self._export_dtype = config.export.dtype
        self._trainer = ForestTrainer(self.language_model, config.training, config.objective, options.optim_cpu_offload)
        tokenizer, stop_ids = self.renderer.tokenizer, self.renderer.stop_ids
        self._source = read_source_files(self._origin)
        describe = partial(
            export.write_checkpoint_metadata,
            self.language_model,
            tokenizer,
            self._origin,
            stop_ids=stop_ids,
            source=self._source,
        )
        self._writer = CheckpointWriter(self._trainer, describe)
        if checkpoint:
            self._trainer.load(checkpoint)

    def plan(self, total_steps: int | None) -> None:
        self._trainer.total_steps = total_steps

    async def step(self, step: int, samples: Sequence[Sample]) -> StepResult:
        await self.sampler.pause()
        result = await uninterrupted(self.device.submit(self._trainer.step, step, samples))
        self.updates += result.updated
        if not result.updated:
            await self.sampler.resume()
        return result

    async def save(self, folder: Path, copied: Callable[[], None] | None) -> Mapping[str, int]:
        await self.device.run(self._writer.begin, folder, copied is not None)
        if copied:
            copied()
        return checksums_of([await asyncio.wrap_future(self._writer.written)])

    async def export(self, folder: Path) -> None:
        arguments = self.language_model, self.renderer.tokenizer, self._origin, folder, self._export_dtype
        await self.device.run(export.export, *arguments, stop_ids=self.renderer.stop_ids, source=self._source)


@asynccontextmanager
async def local_model(config: TrainingConfig, checkpoint: Path | None) -> AsyncIterator[TrainedModel]:
    device = Device()
    try:
        model = await device.run(TrainedModel, device, config, checkpoint)
        async with background_tasks(model.sampler.serve()):
            yield model
    finally:
        device.close()


@asynccontextmanager
async def frozen_model(
    device: Device, config: ModelUseConfig, name: str, renderer: RendererConfig | None
) -> AsyncIterator[LocalModel]:
    model = await device.run(LocalModel, device, config, name, renderer or RendererConfig())
    await model.sampler.resume()
    async with background_tasks(model.sampler.serve()):
        yield model
