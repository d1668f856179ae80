"""Calls a session's model workers from the event loop, wherever they run.

`LocalWorkers` has one worker, on a thread of this process. `RankWorkers` has one in each rank process of a sharded
trainer. Both take a method of `ModelWorker` and its arguments, so the session is written once for either.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from ramet.chat.renderer import Renderer
from ramet.cluster.rank import Notice, Rank
from ramet.cluster.ranks import Ranks
from ramet.config.schemas import SessionConfig
from ramet.errors import UserError
from ramet.model.device import Device
from ramet.records import Floats, Metrics, Sample
from ramet.redaction import remember_secrets
from ramet.runtime.worker import ModelInfo, ModelWorker, WorkerSpec
from ramet.sample.engine.core import Engine
from ramet.sample.engine.embedded import EmbeddedSampler
from ramet.system.concurrency import uninterrupted
from ramet.train.checkpoint_writer import WriteResult, merge_checksums
from ramet.train.forward import logprobs_by_sample
from ramet.train.loss_parts import LossSpec
from ramet.train.micro_batches import RankBatch
from ramet.train.trainer import OptimResult

T = TypeVar("T")
Arguments = tuple[Any, ...]


class WorkerGroup(ABC):
    """The workers that hold one model between them."""

    info: ModelInfo
    """This is set by `start`."""

    def __init__(self, size: int) -> None:
        self._size = size
        self.weight_changes = 0
        """How often the weights have changed since they were first loaded."""
        self.weights_lock = asyncio.Lock()
        """While this is held, neither the weights nor `weight_changes` change."""

    async def start(self, spec: WorkerSpec) -> None:
        """Load the model."""
        await self._create_workers(spec)
        self.info = await self.call(ModelWorker.describe_model)

    async def call(self, method: Callable[..., T], *arguments: Any) -> T:
        """Call a method of `ModelWorker` on every worker, and return the first worker's result."""
        results = await self._submit(method, [arguments] * self._size)
        return results[0]

    async def score(self, samples: Sequence[Sample]) -> list[Floats]:
        """Return the log-probabilities of each sample's targets."""
        batches = await asyncio.to_thread(self.info.packer.for_scoring, samples)
        results = await self._submit(ModelWorker.score, [(batch,) for batch in batches])
        return logprobs_by_sample(samples, results)

    async def forward_backward(self, batches: Sequence[RankBatch], loss: LossSpec) -> Metrics:
        """Give each worker its share of a batch to take the gradient of. Once begun, this is not cancelled."""
        arguments = [(batch, loss) for batch in batches]
        results = await uninterrupted(self._submit(ModelWorker.forward_backward, arguments))
        return results[0]

    async def optim_step(self, lr: float) -> OptimResult:
        """Update the weights. Once begun, this is not cancelled."""
        async with self.weights_lock:
            results = await uninterrupted(self._submit(ModelWorker.optim_step, [(lr,)] * self._size))
            self.weight_changes += results[0].updated
        return results[0]

    async def load(self, checkpoint: Path) -> None:
        """Replace the weights and the optimizer's state. Once begun, this is not cancelled."""
        async with self.weights_lock:
            self.weight_changes += 1
            await uninterrupted(self._submit(ModelWorker.load, [(checkpoint,)] * self._size))

    async def write_checkpoint(self, folder: Path, on_copied: Callable[[], None] | None) -> dict[str, int]:
        """Write the workers' files of a checkpoint, and return their checksums.

        With `on_copied`, they are written from a copy, and it is called as soon as the weights may change again.
        """
        await self._begin_save(folder, in_background=on_copied is not None)
        if on_copied:
            on_copied()
        return merge_checksums(await self._finish_save())

    @abstractmethod
    async def _create_workers(self, spec: WorkerSpec) -> None: ...

    @abstractmethod
    def _submit(self, method: Callable[..., T], arguments: Sequence[Arguments]) -> asyncio.Future[list[T]]:
        """Start a call on every worker, each with its own arguments."""

    @abstractmethod
    async def _begin_save(self, folder: Path, in_background: bool) -> None: ...

    @abstractmethod
    async def _finish_save(self) -> list[WriteResult]: ...


class LocalWorkers(WorkerGroup):
    """One worker in this process. An embedded engine can sample from the very same weights."""

    def __init__(self, device: Device) -> None:
        super().__init__(size=1)
        self._device = device

    async def build_sampler(self, config: SessionConfig, renderer: Renderer) -> EmbeddedSampler:
        """Return a sampler on this worker's model. It starts paused, and works while its `serve` runs."""
        highest_token = max(renderer.tokenizer.get_vocab().values())
        arguments = (self.worker.model, config.inference, config.context, renderer.decode, highest_token)
        return EmbeddedSampler(await self._device.run(Engine, *arguments), self._device)

    async def _create_workers(self, spec: WorkerSpec) -> None:
        self.worker = await self._device.run(ModelWorker, self._device.torch_device, spec)

    def _submit(self, method: Callable[..., T], arguments: Sequence[Arguments]) -> asyncio.Future[list[T]]:
        return self._device.submit(lambda: [method(self.worker, *arguments[0])])

    async def _begin_save(self, folder: Path, in_background: bool) -> None:
        self._written = await self.call(ModelWorker.begin_save, folder, in_background, 0)

    async def _finish_save(self) -> list[WriteResult]:
        return [await asyncio.wrap_future(self._written)]


class RankWorkers(WorkerGroup):
    """One worker in each of the trainer's rank processes."""

    def __init__(self, ranks: Ranks, size: int) -> None:
        super().__init__(size)
        self._ranks = ranks

    async def start(self, spec: WorkerSpec) -> None:
        await super().start(spec)
        if self.info.vllm_refusal and spec.config.inference.vllm is not None:
            raise UserError(self.info.vllm_refusal)

    async def _create_workers(self, spec: WorkerSpec) -> None:
        await asyncio.to_thread(self._ranks.call, _start, spec)

    def _submit(self, method: Callable[..., T], arguments: Sequence[Arguments]) -> asyncio.Future[list[T]]:
        loop = asyncio.get_running_loop()
        return loop.run_in_executor(None, self._ranks.call_each, _WorkerMethod(method.__name__), arguments)

    async def _begin_save(self, folder: Path, in_background: bool) -> None:
        await asyncio.to_thread(self._begin_save_on_ranks, folder, in_background)

    async def _finish_save(self) -> list[WriteResult]:
        return await asyncio.to_thread(self._ranks.notices)

    def _begin_save_on_ranks(self, folder: Path, in_background: bool) -> None:
        """Start a save, even after a call has failed on one rank and left the others waiting in a collective."""
        ranks = self._ranks
        with ranks.call_lock:
            try:
                if ranks.failed_rank is None:
                    ranks.call(_begin_save, folder, in_background, 0)
                else:
                    # Only the rank that failed is known to have left the model, so that one writes the metadata.
                    ranks.call_after_failure(_begin_save, folder, False, ranks.failed_rank)
            except Exception:
                ranks.failed_rank = None  # Some ranks may be stuck in this save, so another attempt would hang.
                raise


# What follows runs in the rank processes.


class _WorkerMethod:
    """Calls one method of a rank's worker. It has that method's name, which shows when a run says what it waits for."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, rank: Rank, *arguments: Any) -> Any:
        return getattr(rank.state["worker"], self.__name__)(*arguments)


def _start(rank: Rank, spec: WorkerSpec) -> None:
    remember_secrets(spec.config.model_dump(mode="json"))
    rank.state["worker"] = ModelWorker(rank.device, spec)


def _begin_save(rank: Rank, folder: Path, in_background: bool, metadata_rank: int) -> None:
    written = rank.state["worker"].begin_save(folder, in_background, metadata_rank)
    written.add_done_callback(lambda done: rank.notify(Notice(done.exception() or done.result())))
