"""The recipe of `ramet sft`: supervised fine-tuning on the rows of a dataset.

`SFTRecipe.step` is the whole algorithm. `main` builds its parts, and hands it to the training loop.
"""

import asyncio
import math
import time
from collections import Counter
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ramet.config.schemas import SFTConfig
from ramet.data.sft_dataset import open_sft_dataset
from ramet.model import model_files
from ramet.monitor.monitor import Monitor
from ramet.orchestrate.config import ConcurrencyConfig
from ramet.orchestrate.evaluation import OnlineEvaluator, eval_sources
from ramet.orchestrate.overlap import HeldOutTasks, hold_out_eval_tasks
from ramet.orchestrate.sft_loader import SFTBatch, SFTLoader
from ramet.orchestrate.source import Source, running_sources
from ramet.recipes.loop import Measurement, ResumePoint, StepResult, TrainingLoop, open_session
from ramet.recipes.preflight import check_sources, check_template_tokens, check_training_deployment, is_on_the_hub
from ramet.recipes.sft_data import SFTData, check_sample_of_rows, model_limits
from ramet.recipes.supervision import RunContext
from ramet.records import Metrics, Scorer
from ramet.runtime.batches import TokenLoss
from ramet.runtime.model_registry import ModelRegistry
from ramet.runtime.preflight import check_models, starting_folder
from ramet.train.schedule import Schedule

if TYPE_CHECKING:
    from ramet.runtime.async_session import AsyncSession


class SFTRecipe:
    """Trains a session on a dataset. A batch is the next `batch_size` rows, and a dropped row is not replaced."""

    def __init__(
        self,
        config: SFTConfig,
        context: RunContext,
        session: "AsyncSession",
        loader: SFTLoader,
        checked: dict[str, Any],
    ) -> None:
        """`checked` says which rows have been checked. It is kept in checkpoints, so that a resume can skip them."""
        self._config = config
        self._monitor = context.monitor
        self._stop = context.stop
        self._session = session
        self._loader = loader
        self._checked = checked
        self._loss = TokenLoss()  # The loader's targets belong to its cross-entropy part.
        self._row_limit = config.epoch_limit * len(loader.dataset) if config.epoch_limit else None
        self._steps_done = 0
        self._rendering: asyncio.Future[SFTBatch] | None = None
        self.row_counts = SFTBatch().row_counts
        """How many rows have been read, cut and dropped by the steps so far."""

    async def step(self, step: int) -> StepResult | None:
        """Train on the next batch of rows. Return None if the data has run out."""
        batch = await self._stop.unless_stopped(self._next_batch())
        if not batch.row_counts["read"]:
            return None

        self._monitor.set_activity(f"training step {step}")
        metrics = await self._session.forward_backward(batch.samples, self._loss.averaged_over(batch.samples))
        metrics |= await self._session.optim_step(self._schedule(step))

        if not batch.samples:
            del metrics["loss"]  # A mean over no tokens is not a loss of 0.
        return StepResult(metrics | self._finish_batch(step, batch))

    @property
    def total_steps(self) -> int | None:
        if self._row_limit is None:
            return self._config.max_steps
        rows_left = max(0, self._row_limit - self.row_counts["read"])
        last_step = self._steps_done + math.ceil(rows_left / self._config.data.batch_size)
        return min(last_step, self._config.max_steps or last_step)

    async def start(self, state: dict[str, Any] | None) -> None:
        if state:
            self._steps_done = state["steps"]
            self.row_counts = Counter(state["rows"])
        self._schedule = Schedule(self._config.scheduler, self._session.lr, self.total_steps)

    def state(self) -> dict[str, Any]:
        return {
            "version": self._session.version,
            "steps": self._steps_done,
            "rows": self.row_counts,
            "fingerprint": self._loader.dataset.fingerprint,
            "checked": self._checked,
        }

    async def aclose(self) -> None:
        if self._rendering:
            await asyncio.gather(self._rendering, return_exceptions=True)

    async def _next_batch(self) -> SFTBatch:
        """Return the next batch, and start to render the one after it while the trainer works."""
        first_row = self.row_counts["read"]
        batch = await (self._rendering or self._render_from(first_row))
        self._rendering = self._render_from(first_row + batch.row_counts["read"])
        return batch

    def _render_from(self, first_row: int) -> asyncio.Future[SFTBatch]:
        stop = first_row + self._config.data.batch_size
        if self._row_limit is not None:
            stop = min(stop, self._row_limit)
        return asyncio.ensure_future(asyncio.to_thread(self._loader.batch, first_row, stop))

    def _finish_batch(self, step: int, batch: SFTBatch) -> Metrics:
        """Move the run's place in the data past this batch, and return the `data/` metrics."""
        self._steps_done = step
        self.row_counts.update(batch.row_counts)
        metrics = {"data/epoch": self.row_counts["read"] / len(self._loader.dataset)}
        return metrics | {f"data/{name}": count for name, count in batch.row_counts.items()}


class Validation:
    """Measures the mean loss over all tokens of the validation rows."""

    name = "val"

    def __init__(self, loader: SFTLoader, interval: int, scorer: Scorer, monitor: Monitor) -> None:
        self.interval = interval
        self._loader = loader
        self._scorer = scorer
        self._monitor = monitor

    async def measure(self, step: int) -> None:
        started = time.monotonic()
        batch_size = self._loader.config.batch_size
        row_count = len(self._loader.dataset)
        row_counts = SFTBatch().row_counts
        total_logprob = 0.0
        tokens = 0
        for start in range(0, row_count, batch_size):
            self._monitor.set_activity("validating")  # This also tells the watchdog that the run is moving.
            batch = self._loader.batch(start, min(start + batch_size, row_count))
            row_counts.update(batch.row_counts)
            for logprobs in await self._scorer.score(batch.samples):
                total_logprob += float(logprobs.sum(dtype=np.float64))
                tokens += len(logprobs)
        metrics = {
            "val/loss": -total_logprob / tokens,
            "val/cut": row_counts["cut"],
            "val/dropped": row_counts["dropped"],
            "time/val": time.monotonic() - started,
        }
        self._monitor.record(step, metrics)


async def main(config: SFTConfig, context: RunContext) -> None:
    """Check the data, open the session, train, and export the model."""
    monitor = context.monitor
    stop = context.stop
    resume = ResumePoint(context)
    monitor.set_activity("reading the data")
    data = SFTData(config)
    model_folder = starting_folder(config.model.name, resume.checkpoint)
    limits = model_limits(config, model_folder)
    checked = await stop.unless_stopped(data.check(model_folder, resume.recipe_state, monitor))
    held_out = eval_sources(config.eval, config.seed, monitor.run.log_stem)
    runner = None

    async with AsyncExitStack() as stack:
        await stop.unless_stopped(stack.enter_async_context(running_sources(held_out)))
        held_out_tasks = await stop.unless_stopped(hold_out_eval_tasks(held_out))
        await stop.unless_stopped(asyncio.to_thread(held_out_tasks.check_examples, data.train))
        session = await open_session(config, context, resume, stack)
        loader = SFTLoader(config.data, data.train, session.renderer, limits)
        preview = loader.preview() if config.data.type != "fake" else None
        if preview:
            monitor.console.print_first_row(*preview)

        measurements: list[Measurement] = []
        if config.val and data.val:
            val_loader = SFTLoader(config.val.data, data.val, session.renderer, limits)
            measurements.append(Validation(val_loader, config.val.interval, session, monitor))
        if config.eval:
            registry = ModelRegistry(config, stack, ConcurrencyConfig(), session)
            runner = await registry.rollout_runner(dict.fromkeys(held_out, await registry.policy_client(session)))
            monitor.add_component(runner)
            measurements.append(OnlineEvaluator(held_out, config.eval.interval, runner, session.sampler, monitor))

        recipe = await stack.enter_async_context(aclosing(SFTRecipe(config, context, session, loader, checked)))
        loop = TrainingLoop(config, context, session, recipe, measurements)
        await loop.run(resume)
        rows = recipe.row_counts
        monitor.announce(
            f"Of {rows['read']} rows, seq_len cut {rows['cut']}, and {rows['dropped']} had nothing to train."
        )
        await loop.export()

    monitor.print_summary(monitor.run.path / "model")
    if runner:
        runner.check_errors()  # The model has been saved by now, so a failure here loses nothing.


def check(config: SFTConfig, offline: bool, thorough: bool) -> list[str]:
    """Refuse a config that cannot run, and return the checks that were skipped. See `launch.Command`."""

    def build_sources(log_stem: Path) -> list[Source]:
        return eval_sources(config.eval, config.seed, log_stem)

    def refuse_eval_tasks_in_data(held_out: HeldOutTasks) -> None:
        is_out_of_reach = offline and config.data.name and is_on_the_hub(config.data.name)
        if held_out.has_prompts and not is_out_of_reach:
            held_out.check_examples(open_sft_dataset(config.data, config.seed))

    skipped = check_training_deployment(config)
    if thorough:
        skipped += check_sources(build_sources, offline, refuse_eval_tasks_in_data)
    if not offline:
        model_limits(config, model_files.fetch(config.model.name, weights=False))  # This may lower `config.context`.
    skipped += check_models([config.model.name, *config.local_frozen_models], config.context, offline)
    if config.eval and not offline:
        check_template_tokens(config)
    if thorough:
        skipped += check_sample_of_rows(config, offline)
    return skipped
