"""The one training loop. An objective says where a step's samples come from; the rest is the same for all."""

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Protocol

from ramet.checkpoint.manager import CheckpointManager
from ramet.config.schemas import TrainingConfig
from ramet.errors import RunError
from ramet.monitor.monitor import Monitor
from ramet.orchestrate.orchestrator import FailedAfterStep
from ramet.records import Group, Metrics, Trainer
from ramet.rundir.cleanup import remove_replaced_runs, replacing_model
from ramet.system import code_versions
from ramet.system.concurrency import background_tasks, uninterrupted
from ramet.system.signals import Stop, Stopped

logger = logging.getLogger(__name__)


class Objective(Protocol):
    @property
    def total_steps(self) -> int | None: ...

    async def prepare(self, step: int) -> bool:
        """Wait for the step's data, or return False if there is no more. It may be cancelled."""

    async def train(self, step: int) -> tuple[Metrics, list[Group]]:
        """Update the weights. Only here does `state` move past the step's data, right after the trainer's step."""

    def state(self) -> dict[str, Any]: ...

    async def restore(self, state: dict[str, Any]) -> None: ...


class Measurement(Protocol):
    """Taken before the first step, at an interval, and after the last. It never changes training."""

    name: str
    interval: int

    async def measure(self, step: int) -> None: ...


class CountingTrainer(Trainer, Protocol):
    updates: int
    """How often the weights have changed since they were loaded."""


class TrainingLoop:
    def __init__(
        self,
        config: TrainingConfig,
        objective: Objective,
        measurements: list[Measurement],
        trainer: CountingTrainer,
        monitor: Monitor,
        stop: Stop,
    ) -> None:
        self._config, self._objective, self._measurements = config, objective, measurements
        self._monitor, self._stop = monitor, stop
        self._checkpoints = CheckpointManager(monitor.run.path, config.ckpt, trainer.save)
        self._measured: dict[str, int] = {}
        self._last_update = time.monotonic()
        self._trainer = trainer
        self._finished_updates = trainer.updates
        self.step = 0
        """The last one done."""

    async def restore(self, state: dict[str, Any] | None) -> None:
        """From a checkpoint's state, or None for the start."""
        if state:
            code_versions.warn_about_edits(state.get("code"))
            await self._objective.restore(state["objective"])
            self.step, self._measured = state["step"], state["measured"]
            self._monitor.announce(f"Resuming after step {self.step}.")
        self._monitor.rewind(state["monitor"] if state else {})

    async def run(self) -> None:
        self._monitor.begin_recording()
        self._monitor.set_total(self._objective.total_steps)
        self._monitor.set_completed(self.step)
        try:
            await self._steps()
        except Stopped:
            await self._save()
            raise
        except BaseException as cause:  # A part that fails beside us cancels us.
            activity = self._monitor.status.activity
            try:
                await self._save()
            except Exception as failure:
                if str(failure) != str(cause):
                    logger.warning("The run could not be saved. %s", failure)
            self._monitor.set_activity(activity)  # The report of the failure names it.
            raise

    async def export(self, write: Callable[[Path], Awaitable[None]]) -> None:
        """Have the final model written, and put it in `model/`, beside whatever the user keeps there."""
        self._monitor.set_activity("exporting")
        with replacing_model(self._monitor.run) as folder:
            await write(folder)

    async def _steps(self) -> None:
        last_step = self._config.max_steps or math.inf
        await self._measure(self._due_measurements())
        self._last_update = time.monotonic()
        while self.step < last_step and await self._stop.unless_stopped(self._objective.prepare(self.step + 1)):
            await self._train()
            if self.step < last_step:
                await self._save_and_measure()
        self._stop.raise_if_stopped()
        await self._save()
        await self._measure(self._unmeasured())
        await self._checkpoints.wait_for_save()

    async def _train(self) -> None:
        self._monitor.set_activity(f"training step {self.step + 1}")
        try:
            metrics, groups = await self._objective.train(self.step + 1)
        except FailedAfterStep as failure:
            self._finish_step(failure.metrics, failure.groups)
            raise failure.cause from None
        self._finish_step(metrics, groups)
        if metrics["tokens/trained"]:
            await asyncio.to_thread(remove_replaced_runs, self._monitor.run.path)

    def _finish_step(self, metrics: Metrics, groups: list[Group]) -> None:
        self.step += 1
        self._finished_updates = self._trainer.updates
        now = time.monotonic()
        metrics["time/step"] = now - self._last_update
        self._last_update = now
        self._monitor.record(self.step, metrics, groups)
        self._monitor.set_completed(self.step)
        self._monitor.send_heartbeat()

    async def _save_and_measure(self) -> None:
        """A checkpoint comes first, since a measurement may take hours, and the run may be killed during it."""
        measurements = self._due_measurements()
        data_is_used_up = self.step == self._objective.total_steps
        if self._checkpoints.is_due(self.step) or (measurements and data_is_used_up):
            self._monitor.set_activity(f"saving step {self.step}")
            await self._checkpoints.save_in_background(self.step, self._state)
        await self._measure(measurements)
        await self._checkpoints.raise_if_given_up()

    def _unmeasured(self) -> list[Measurement]:
        return [measurement for measurement in self._measurements if self._measured.get(measurement.name) != self.step]

    def _due_measurements(self) -> list[Measurement]:
        return [measurement for measurement in self._unmeasured() if self.step % measurement.interval == 0]

    async def _measure(self, measurements: list[Measurement]) -> None:
        for measurement in measurements:
            await self._checkpoints.wait_for_save()
            async with background_tasks(self._save_when_the_clock_says()):
                await self._stop.unless_stopped(self._take(measurement))
            await self._checkpoints.wait_for_save()
            if self._checkpoints.exists(
                self.step
            ):  # Its state is written again, so that a resume does not repeat this.
                await self._checkpoints.save_in_background(self.step, self._state)

    async def _take(self, measurement: Measurement) -> None:
        await measurement.measure(self.step)
        self._measured[measurement.name] = self.step

    async def _save_when_the_clock_says(self) -> None:
        if self.step and not self._checkpoints.exists(self.step):
            await asyncio.sleep(self._checkpoints.seconds_until_due)
            await self._checkpoints.save_in_background(self.step, self._state)

    async def _save(self) -> None:
        """Save the finished steps. Nothing that fails meanwhile interrupts this."""
        if self._trainer.updates != self._finished_updates:
            await self._checkpoints.wait_for_save()
            raise RunError(f"The weights already hold the update of step {self.step + 1}, which did not finish.")
        if self.step:
            self._monitor.set_activity(f"saving step {self.step}")
            await uninterrupted(asyncio.create_task(self._checkpoints.save(self.step, self._state)))

    def _state(self) -> dict[str, Any]:
        return {
            "kind": self._config.objective,
            "first_format": self._monitor.run.first_format,
            "objective": self._objective.state(),
            "measured": self._measured,
            "monitor": self._monitor.sync_files(),
            "code": code_versions.loaded_versions(),
            "config": self._config.stored(),
        }
