"""The one training loop. An objective says where a step's samples come from; the rest is the same for all."""

import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Protocol

from ramet.errors import RunError, UserError
from ramet.launch.config import TrainingConfig
from ramet.launch.stopping import Stop, Stopped
from ramet.monitor.checkpoints import Checkpoints
from ramet.monitor.monitor import Monitor
from ramet.records import Group, Metrics


class Objective(Protocol):
    @property
    def total_steps(self) -> int | None: ...

    async def prepare(self, step: int) -> bool:
        """Wait for the step's data, or return False if there is no more. It may be cancelled."""

    async def train(self, step: int) -> tuple[Metrics, list[Group]]:
        """Update the weights. Only here does `state` move past the step's data."""

    def state(self) -> dict[str, Any]: ...

    async def restore(self, state: dict[str, Any]) -> None: ...


class Measurement(Protocol):
    """Taken before the first step, at an interval, and after the last. It never changes training."""

    name: str
    interval: int

    async def measure(self, step: int) -> None: ...


class TrainingLoop:
    def __init__(
        self,
        config: TrainingConfig,
        objective: Objective,
        measurements: list[Measurement],
        save_tensors: Callable[[Path], Awaitable[None]],
        monitor: Monitor,
        stop: Stop,
    ) -> None:
        self._objective, self._measurements, self._save_tensors = objective, measurements, save_tensors
        self._max_steps, self._monitor, self._stop = config.max_steps, monitor, stop
        self._checkpoints = Checkpoints(monitor.run.path, config.ckpt)
        self._measured: dict[str, int] = {}
        self.step = 0
        """The last one done."""

    async def restore(self, state: dict[str, Any] | None) -> None:
        """From a checkpoint's state, or None for the start."""
        if state:
            await self._objective.restore(state["objective"])
            self.step, self._measured = state["step"], state["measured"]
            self._monitor.say(f"Resuming after step {self.step}.")
        self._monitor.rewind(state["monitor"] if state else {})

    async def run(self) -> None:
        self._monitor.begin_recording()
        self._monitor.plan(self._objective.total_steps)
        self._monitor.advance(self.step)
        await self._interruptible(self._measure)
        last_update = time.monotonic()
        while self._max_steps is None or self.step < self._max_steps:
            if not await self._interruptible(lambda: self._objective.prepare(self.step + 1)):
                break
            self._monitor.doing("training")
            try:
                metrics, groups = await self._objective.train(self.step + 1)
            except UserError:  # the user's algorithm or loss, which runs before any weight changes
                await self._save()
                raise
            self.step += 1
            metrics["time/step"], last_update = time.monotonic() - last_update, time.monotonic()
            self._monitor.record(self.step, metrics, groups)
            self._monitor.advance(self.step)
            self._monitor.beat()
            await self._interruptible(self._measure)
            if self._checkpoints.due(self.step):
                await self._save()
        await self._interruptible(lambda: self._measure(last=True))
        await self._save()

    async def _interruptible(self, wait: Callable[[], Any]) -> Any:
        """Between updates the run is in a state that can be saved, so a stop or a failure there loses no step."""
        try:
            return await self._stop.unless_stopped(wait())
        except (Stopped, RunError, UserError):
            await self._save()
            raise

    async def _measure(self, last: bool = False) -> None:
        for measurement in self._measurements:
            if self._measured.get(measurement.name) != self.step and (last or self.step % measurement.interval == 0):
                await measurement.measure(self.step)
                self._measured[measurement.name] = self.step

    async def _save(self) -> None:
        if self.step:
            self._monitor.doing("saving")
            state = {"objective": self._objective.state(), "measured": self._measured, "monitor": self._monitor.state()}
            await self._checkpoints.save(self.step, state, self._save_tensors)
