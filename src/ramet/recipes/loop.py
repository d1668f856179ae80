"""The training loop that RL and SFT share. A recipe says what one step does, and this loop does everything else.

It records each step's metrics, takes evaluations at their intervals, and saves checkpoints.
Whatever ends a run, be it a signal, an error or the last step, the steps that have finished are saved first.
"""

import asyncio
import inspect
import logging
import math
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ramet.checkpoint.folder import CheckpointState, latest_checkpoint
from ramet.checkpoint.manager import CheckpointManager
from ramet.config.schemas import TrainingConfig
from ramet.errors import RunError
from ramet.files.durable import remove_folder
from ramet.recipes.supervision import RunContext
from ramet.records import Group, Metrics
from ramet.rundir.cleanup import remove_replaced_runs, replacing_model
from ramet.system import code_versions
from ramet.system.concurrency import background_tasks, uninterrupted
from ramet.system.signals import Stopped

if TYPE_CHECKING:
    from ramet.runtime.async_session import AsyncSession

logger = logging.getLogger(__name__)

MAX_SKIPPED_STEPS = 10
"""A run ends once this many steps in a row have had a gradient that is not finite."""


class StepResult(NamedTuple):
    """What one training step gives to be recorded."""

    metrics: Metrics
    groups: Sequence[Group] = ()
    """In RL, the episodes that the step trained on."""


class Recipe(Protocol):
    """One kind of training, such as RL or SFT."""

    @property
    def total_steps(self) -> int | None:
        """The number of the run's last step, if that is known."""

    async def start(self, state: dict[str, Any] | None) -> None:
        """Get ready for the first step. A resumed run passes what `state` returned for its checkpoint."""

    async def step(self, step: int) -> StepResult | None:
        """Train one step, counted from 1. Return None if the data has run out.

        `state` must move past the step's data only after the update, and nothing may be awaited from then on.
        """

    def state(self) -> dict[str, Any]:
        """Return, as JSON, what is needed to go on after the latest step that has finished."""


class Measurement(Protocol):
    """An evaluation or a validation. It is taken before the first step, at its interval, and after the last step."""

    name: str
    interval: int

    async def measure(self, step: int) -> None: ...


class ResumePoint:
    """The latest checkpoint of a run directory. A new run has none."""

    def __init__(self, context: RunContext) -> None:
        self.checkpoint: Path | None
        self.state: CheckpointState | None
        self.checkpoint, self.state = latest_checkpoint(context.monitor.run.path)

    @property
    def step(self) -> int:
        return self.state["step"] if self.state else 0

    @property
    def recipe_state(self) -> dict[str, Any] | None:
        return self.state["objective"] if self.state else None


async def open_session(
    config: TrainingConfig, context: RunContext, resume: ResumePoint, stack: AsyncExitStack
) -> "AsyncSession":
    """Open the run's session on the weights of its latest checkpoint. It stays open as long as `stack`."""
    # These imports are slow, and a dry run does without them.
    import torch

    from ramet.runtime.async_session import AsyncSession

    monitor = context.monitor
    monitor.set_activity(f"loading {config.model.name}")
    torch.manual_seed(config.seed)  # ramet keys its own randomness, but a user's loss may use torch's.
    session = AsyncSession(
        config.session_config(),
        checkpoint=resume.checkpoint,
        version=(resume.recipe_state or {}).get("version", resume.step),
        work_dir=monitor.run.path,
        log_name=monitor.run.log_stem.name,
    )
    monitor.add_component(session)
    await context.stop.unless_stopped(stack.enter_async_context(session))
    monitor.set_token_decoder(session.renderer.decode)

    async def stop_on_failure() -> None:
        try:
            await session.raise_on_failure()
        except Exception as failure:
            context.stop.fail(failure)

    await stack.enter_async_context(background_tasks(stop_on_failure()))
    return session


class TrainingLoop:
    """Runs a recipe from its resume point to its last step."""

    def __init__(
        self,
        config: TrainingConfig,
        context: RunContext,
        session: "AsyncSession",
        recipe: Recipe,
        measurements: Sequence[Measurement],
    ) -> None:
        self._config = config
        self._monitor = context.monitor
        self._stop = context.stop
        self._on_step = context.on_step
        self._session = session
        self._recipe = recipe
        self._measurements = measurements
        self._checkpoints = CheckpointManager(self._monitor.run.path, config.ckpt, session.save)
        self._step = 0
        """The latest step that has finished."""
        self._version_after_step = session.version
        self._step_started = time.monotonic()
        self._measured_at: dict[str, int] = {}
        """The step at which each measurement was last taken."""
        self._skipped_steps = 0

    async def run(self, resume: ResumePoint) -> None:
        """Train until the last step, and save the finished steps however the training ends."""
        await self._start(resume)
        try:
            await self._train()
        except Stopped:
            await self._save_now()
            raise
        except BaseException as cause:  # This includes a cancellation, by a background task that has failed.
            await self._save_after_failure(cause)
            raise

    async def export(self) -> None:
        """Write the final model to `model/` in the run directory, beside whatever the user keeps there."""
        self._monitor.set_activity("exporting")
        with replacing_model(self._monitor.run) as draft:
            remove_folder(draft)  # An attempt that was killed may have left one.
            await self._session.export(draft)

    async def _start(self, resume: ResumePoint) -> None:
        if resume.state:
            code_versions.warn_about_edits(resume.state.get("code"))
        await self._recipe.start(resume.recipe_state)
        if resume.state:
            self._step = resume.step
            self._measured_at = resume.state["measured"]
            self._monitor.announce(f"Resuming after step {self._step}.")
        self._monitor.rewind(resume.state["monitor"] if resume.state else {})
        self._monitor.begin_recording()
        self._monitor.set_total(self._recipe.total_steps)
        self._monitor.set_completed(self._step)

    async def _train(self) -> None:
        last_step = self._config.max_steps or math.inf
        await self._measure(self._due_measurements())
        self._step_started = time.monotonic()
        while self._step < last_step:
            result = await self._recipe.step(self._step + 1)
            if result is None:
                break
            await self._finish_step(result)
            if self._step < last_step:
                await self._save_and_measure_if_due()
        self._stop.raise_if_stopped()
        await self._save_now()
        await self._measure(self._outdated_measurements())
        await self._checkpoints.wait_for_save()

    async def _finish_step(self, result: StepResult) -> None:
        self._step += 1
        self._version_after_step = self._session.version
        now = time.monotonic()
        # The recipes average their losses, so a run's files have the loss under that name.
        metrics = {"loss/mean" if key == "loss" else key: value for key, value in result.metrics.items()}
        metrics["time/step"] = now - self._step_started
        self._step_started = now
        self._monitor.record(self._step, metrics, result.groups)
        self._monitor.set_completed(self._step)
        self._monitor.send_heartbeat()

        self._count_skipped_steps(metrics)
        if metrics["tokens/trained"]:  # The new run works, so the run that `--clean` set aside can go.
            await asyncio.to_thread(remove_replaced_runs, self._monitor.run.path)
        if self._on_step:
            returned = self._on_step(self._step, dict(metrics))
            if inspect.isawaitable(returned):
                await returned

    def _count_skipped_steps(self, metrics: Metrics) -> None:
        if metrics["optim/skipped"]:
            self._skipped_steps += 1
        elif metrics["tokens/trained"]:
            self._skipped_steps = 0
        if self._skipped_steps >= MAX_SKIPPED_STEPS:
            raise RunError(
                f"The gradient was not finite at {MAX_SKIPPED_STEPS} steps in a row, up to step {self._step}."
            )

    # Measurements

    async def _save_and_measure_if_due(self) -> None:
        """Save first, since a measurement may take hours, and the run may be killed during it."""
        measurements = self._due_measurements()
        is_last_step = self._step == self._recipe.total_steps
        if self._checkpoints.is_due(self._step) or (measurements and is_last_step):
            self._monitor.set_activity(f"saving step {self._step}")
            await self._save_in_background()
        await self._measure(measurements)
        await self._checkpoints.raise_if_given_up()

    def _outdated_measurements(self) -> list[Measurement]:
        return [item for item in self._measurements if self._measured_at.get(item.name) != self._step]

    def _due_measurements(self) -> list[Measurement]:
        return [item for item in self._outdated_measurements() if self._step % item.interval == 0]

    async def _measure(self, measurements: list[Measurement]) -> None:
        for measurement in measurements:
            await self._checkpoints.wait_for_save()
            async with background_tasks(self._save_when_time_is_up()):
                await self._stop.unless_stopped(self._take(measurement))
            await self._checkpoints.wait_for_save()
            if self._checkpoints.exists(self._step):
                await self._save_in_background()  # This updates its state, so a resume does not measure again.

    async def _take(self, measurement: Measurement) -> None:
        await measurement.measure(self._step)
        self._measured_at[measurement.name] = self._step

    # Checkpoints

    async def _save_when_time_is_up(self) -> None:
        """Save during a long measurement, if `ckpt.interval_minutes` runs out before it ends."""
        if self._step and not self._checkpoints.exists(self._step):
            await asyncio.sleep(self._checkpoints.seconds_until_due)
            await self._save_in_background()

    async def _save_in_background(self) -> None:
        await self._checkpoints.save_in_background(self._step, self._state)

    async def _save_now(self) -> None:
        """Save the steps that have finished, and wait for it. Nothing that fails meanwhile interrupts this."""
        if self._session.version != self._version_after_step:
            await self._checkpoints.wait_for_save()
            raise RunError(f"The weights already hold the update of step {self._step + 1}, which did not finish.")
        if self._step:
            self._monitor.set_activity(f"saving step {self._step}")
            await uninterrupted(asyncio.create_task(self._checkpoints.save(self._step, self._state)))

    async def _save_after_failure(self, cause: BaseException) -> None:
        activity = self._monitor.status.activity
        try:
            await self._save_now()
        except Exception as failure:
            if str(failure) != str(cause):
                logger.warning("The run could not be saved. %s", failure)
        self._monitor.set_activity(activity)  # The report of the failure says what the run was doing.

    def _state(self) -> CheckpointState:
        return {
            "kind": self._config.command,
            "first_format": self._monitor.run.first_format,
            "objective": self._recipe.state(),
            "measured": self._measured_at,
            "monitor": self._monitor.sync_files(),
            "code": code_versions.loaded_versions(),
            "config": self._config.stored(),
        }
