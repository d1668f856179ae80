"""The asynchronous front of the engine, for a run that samples in its own process and for `ramet serve`.

Requests arrive on the event loop. `EmbeddedSampler.serve` hands them to the engine between steps, and runs each step
on the device's thread, so that the loop stays free. The trainer uses the same thread and the same weights, so the
sampler is paused while the trainer works. `ramet.model.packed_weights` explains the packed copies that a pause frees.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from ramet.errors import UserError
from ramet.model import packed_weights
from ramet.model.device import Device
from ramet.records import Completion, Load, Request
from ramet.sample.engine.core import Engine
from ramet.sample.engine.scheduler import Client, SequenceState

T = TypeVar("T")
ProgressCallback = Callable[[Completion], None]
"""Called with an unfinished completion after each step. The completion goes on growing, so copy what you need."""


class _Caller(NamedTuple):
    """The coroutine that waits for a sequence."""

    future: asyncio.Future[SequenceState]
    on_progress: ProgressCallback | None


class EmbeddedSampler:
    """A `Sampler` on an engine in this process. It starts paused, and samples only while `serve` is running."""

    def __init__(self, engine: Engine, device: Device) -> None:
        self.engine = engine
        self._device = device
        self._arrivals: list[tuple[Callable[[], SequenceState], _Caller]] = []
        self._callers: dict[SequenceState, _Caller] = {}
        self._engine_lock = asyncio.Lock()
        self._wake = asyncio.Event()
        self._paused = True
        self.throttled_requests = 0
        """How many requests wait outside the engine, because their client already has its share of sequences in it."""
        self._idle_total = 0.0
        self._idle_updated_at = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        """The total time for which the sampler was not paused and had no request."""
        if self._paused or self.open_requests:
            return self._idle_total
        return self._idle_total + (time.monotonic() - self._idle_updated_at)

    @property
    def open_requests(self) -> int:
        """How many requests are in the engine, or will enter it before the next step."""
        return len(self._callers) + len(self._arrivals)

    async def sample(self, request: Request) -> Completion:
        """Sample one completion."""
        seq = await self.run(request)
        return seq.completion

    def new_client(self) -> Client:
        """Return a client to pass to `run`, for requests that are to have one fair share between them."""
        return Client(self.engine.scheduler.share)

    async def run(
        self,
        request: Request,
        on_progress: ProgressCallback | None = None,
        client: Client | None = None,
        targets: Sequence[int] = (),
    ) -> SequenceState:
        """Run a request, and return its finished sequence. If this is cancelled, the sequence frees its cache.

        A client's request may have `targets`, whose log-probabilities become the sequence's `target_logprobs`.
        """
        if client is None:
            return await self._submit(partial(self.engine.add, request), on_progress)
        self.throttled_requests += 1
        try:
            await client.permits.acquire()
        finally:
            self.throttled_requests -= 1
        try:
            return await self._submit(partial(self.engine.add, request, client, targets), on_progress)
        finally:
            client.permits.release()

    def release(self, episode_id: str) -> None:
        """Do nothing: the cache evicts a finished episode's tokens when it needs the room."""

    async def load(self) -> Load:
        """Return how full the KV cache is, and how many preemptions there have been."""
        scheduler = self.engine.scheduler
        return Load(1 - scheduler.cache.available / scheduler.cache.capacity, scheduler.preemptions)

    async def between_steps(self, work: Callable[[], T]) -> T:
        """Run `work` on the device's thread, while the engine is not in a step."""
        async with self._engine_lock:
            return await self._device.run(work)

    async def pause(self) -> None:
        """Stop stepping until `publish` or `resume`, and free the packed copies of the weights that are trained."""
        self._update_idle_time()
        self._paused = True
        async with self._engine_lock:
            packed_weights.drop_trained(self.engine.model)

    async def resume(self) -> None:
        """Go on after a pause in which the weights did not change."""
        await self.between_steps(partial(packed_weights.build_missing, self.engine.model))
        self._update_idle_time()
        self._paused = False
        self._wake.set()

    async def publish(self, version: int) -> None:
        """Sample with the model's current weights from now on, and label them `version`. This ends a pause."""
        await self.between_steps(partial(self.engine.publish, version))
        await self.resume()

    async def serve(self) -> None:
        """Step the engine whenever it has work, until this is cancelled."""
        while True:
            await self._wake.wait()
            async with self._engine_lock:
                self._update_idle_time()
                self._add_arrivals()
                self._remove_cancelled()
                if self._paused or not self.engine.busy:
                    self._wake.clear()
                    continue
                finished = await self._device.run(self.engine.step)
            self._update_idle_time()
            self._notify_callers(finished)

    async def _submit(self, add: Callable[[], SequenceState], on_progress: ProgressCallback | None) -> SequenceState:
        """Have `serve` call `add` before the next step, and wait for the sequence to finish."""
        self._update_idle_time()
        future = asyncio.get_running_loop().create_future()
        self._arrivals.append((add, _Caller(future, on_progress)))
        self._wake.set()
        try:
            return await future
        finally:
            # After a cancellation, `serve` must wake to remove the sequence, even during a pause.
            self._wake.set()

    def _add_arrivals(self) -> None:
        for add, caller in self._arrivals:
            try:
                self._callers[add()] = caller
            except UserError as error:
                # A bad request fails alone, and the engine goes on.
                if not caller.future.done():
                    caller.future.set_exception(error)
        self._arrivals.clear()

    def _remove_cancelled(self) -> None:
        cancelled = [seq for seq, caller in self._callers.items() if caller.future.cancelled()]
        for seq in cancelled:
            self.engine.scheduler.remove(seq)
            del self._callers[seq]

    def _notify_callers(self, finished: list[SequenceState]) -> None:
        for seq in finished:
            future = self._callers.pop(seq).future
            if not future.done():
                future.set_result(seq)
        for seq in self.engine.scheduler.running:
            on_progress = self._callers[seq].on_progress
            if on_progress:
                on_progress(seq.completion)

    def _update_idle_time(self) -> None:
        """Bring the idle time up to date. Call this before anything that changes whether the sampler is idle."""
        self._idle_total = self.idle_seconds
        self._idle_updated_at = time.monotonic()
