"""`ramet sft`: putting the parts together."""

import asyncio
import math
import time
from collections import Counter
from contextlib import AsyncExitStack, aclosing
from typing import Any

import numpy as np

from ramet.checkpoint.folder import latest_checkpoint
from ramet.config.schemas import SFTConfig
from ramet.data.sft_dataset import open_sft_dataset
from ramet.model import model_files
from ramet.monitor.monitor import Monitor
from ramet.orchestrate.config import ConcurrencyConfig
from ramet.orchestrate.evaluation import OnlineEvaluator, eval_sources
from ramet.orchestrate.overlap import HeldOutTasks, hold_out_eval_tasks
from ramet.orchestrate.sft_loader import SFTBatch, SFTLoader
from ramet.orchestrate.source import running_sources
from ramet.recipes.loop import Measurement, TrainingLoop
from ramet.recipes.preflight import (
    check_deployment,
    check_layout,
    check_models,
    check_sources,
    check_template_tokens,
    is_on_the_hub,
)
from ramet.recipes.sft_data import SFTData, model_limits
from ramet.records import Group, Metrics, Scorer, Trainer
from ramet.runtime.model_registry import ModelRegistry
from ramet.system.signals import Stop


def check(config: SFTConfig, offline: bool, thorough: bool) -> list[str]:
    def compare(held_out: HeldOutTasks) -> None:
        if held_out.has_prompts and not (offline and config.data.name and is_on_the_hub(config.data.name)):
            held_out.check_examples(open_sft_dataset(config.data, config.seed))

    skipped = check_deployment(config) + check_layout(config)
    if thorough:
        skipped += check_sources(lambda logs: eval_sources(config.eval, config.seed, logs), offline, compare)
    if not offline:
        model_limits(config, model_files.fetch(config.model.name, weights=False))
    skipped += check_models([config.model.name, *config.local_frozen_models], config.context, offline)
    if config.eval and not offline:
        check_template_tokens(config)
    if thorough:
        skipped += _check_rows(config, offline)
    return skipped


def _check_rows(config: SFTConfig, offline: bool) -> list[str]:
    """Check a sample of the rows, and return the checks that were skipped."""
    names = [config.data.name, config.val and config.val.data.name]
    if offline and (on_the_hub := [name for name in names if name and is_on_the_hub(name)]):
        return [f"the rows of {on_the_hub[0]}, which is on the hub"]
    data = SFTData(config)
    model = config.model.name
    if not offline or model_files.local_folder(model):
        return data.check_sample(model_files.fetch(model, weights=False))
    cached = model_files.local_or_cached_folder(model)
    if cached and (model_files.tokenizer_folder(cached) / "tokenizer_config.json").exists():
        return data.check_sample(cached)
    data.check_shapes()
    return [f"the rows' tokens, since {model} has not been downloaded"]


async def main(config: SFTConfig, monitor: Monitor, stop: Stop) -> None:
    # These bring in torch, which help and mistakes do without.
    from ramet.runtime.deploy import deploy
    from ramet.runtime.local_model import trained_origin

    run = monitor.run
    checkpoint, state = latest_checkpoint(run.path)
    monitor.set_activity("reading the data")
    data = SFTData(config)
    origin = trained_origin(config, checkpoint)
    limits = model_limits(config, origin)
    checked = await stop.unless_stopped(data.check(origin, state and state["objective"], monitor))
    held_out = eval_sources(config.eval, config.seed, run.log_stem)
    runner = None
    async with AsyncExitStack() as stack:
        await stop.unless_stopped(stack.enter_async_context(running_sources(held_out)))
        held_out_tasks = await stop.unless_stopped(hold_out_eval_tasks(held_out))
        await stop.unless_stopped(asyncio.to_thread(held_out_tasks.check_examples, data.train))
        model, sampler = await deploy(config, checkpoint, stack, monitor, stop)
        monitor.set_token_decoder(model.renderer.decode)
        loader = SFTLoader(config.data, data.train, model.renderer, limits)
        if config.data.type != "fake" and (preview := loader.preview()):
            monitor.console.print_first_row(*preview)

        objective = Supervised(loader, config.max_steps, config.epoch_limit, model, checked)
        await stack.enter_async_context(aclosing(objective))
        measurements: list[Measurement] = []
        if config.val and data.val:
            val_loader = SFTLoader(config.val.data, data.val, model.renderer, limits)
            measurements.append(Validation(val_loader, config.val.interval, model, monitor))
        if config.eval and sampler:
            registry = ModelRegistry(config, stack, ConcurrencyConfig(), model.device)
            runner = await registry.rollout_runner(
                dict.fromkeys(held_out, await registry.policy(model.name, model.renderer, sampler))
            )
            monitor.add_component(runner)
            measurements.append(OnlineEvaluator(held_out, config.eval.interval, runner, monitor, sampler.publish))

        loop = TrainingLoop(config, objective, measurements, model, monitor, stop)
        await loop.restore(state)
        model.plan(objective.total_steps)
        await loop.run()
        rows = objective.rows
        monitor.announce(
            f"Of {rows['read']} rows, seq_len cut {rows['cut']}, and {rows['dropped']} had nothing to train."
        )
        await loop.export(model.export)
    monitor.print_summary(run.path / "model")
    if runner:
        runner.check_errors()  # The model is saved first, so that a failure here loses nothing.


class Supervised:
    """The SFT objective. A batch is the next `batch_size` rows, and a dropped row is not replaced."""

    def __init__(
        self, loader: SFTLoader, max_steps: int | None, epochs: int | None, trainer: Trainer, checked: dict[str, Any]
    ) -> None:
        """`checked` says which rows have been checked. It is kept in checkpoints, so that a resume need not do so."""
        self._loader = loader
        self._max_steps = max_steps
        self._trainer = trainer
        self._checked = checked
        self._row_limit = epochs and epochs * len(loader.dataset)
        self._steps_done = 0
        self._upcoming: asyncio.Future[SFTBatch] | None = None
        self.rows = SFTBatch().row_counts

    @property
    def total_steps(self) -> int | None:
        rows_left = self._row_limit and max(0, self._row_limit - self.rows["read"])
        by_rows = (
            None if rows_left is None else self._steps_done + math.ceil(rows_left / self._loader.config.batch_size)
        )
        return min((limit for limit in (self._max_steps, by_rows) if limit is not None), default=None)

    async def prepare(self, step: int) -> bool:
        self._batch = await (self._upcoming or self._render_from(self.rows["read"]))
        return self._batch.row_counts["read"] > 0

    async def train(self, step: int) -> tuple[Metrics, list[Group]]:
        batch = self._batch
        self._upcoming = self._render_from(self.rows["read"] + batch.row_counts["read"])  # while the trainer works
        result = await self._trainer.step(step, batch.samples)
        self.rows.update(batch.row_counts)
        self._steps_done = step
        progress = {"data/epoch": self.rows["read"] / len(self._loader.dataset)}
        progress |= {f"data/{fate}": count for fate, count in batch.row_counts.items()}
        # A mean over no token is not a loss of 0.
        metrics = {key: value for key, value in result.metrics.items() if batch.samples or not key.startswith("loss/")}
        return metrics | result.speed | progress, []

    def state(self) -> dict[str, Any]:
        fingerprint = self._loader.dataset.fingerprint
        return {"steps": self._steps_done, "rows": self.rows, "fingerprint": fingerprint, "checked": self._checked}

    async def restore(self, state: dict[str, Any]) -> None:
        self._steps_done, self.rows = state["steps"], Counter(state["rows"])

    async def aclose(self) -> None:
        if self._upcoming:
            await asyncio.gather(self._upcoming, return_exceptions=True)

    def _render_from(self, start: int) -> asyncio.Future[SFTBatch]:
        stop = min(start + self._loader.config.batch_size, self._row_limit or math.inf)
        return asyncio.ensure_future(asyncio.to_thread(self._loader.batch, start, int(stop)))


class Validation:
    name = "val"

    def __init__(self, loader: SFTLoader, interval: int, scorer: Scorer, monitor: Monitor) -> None:
        self._loader, self.interval, self._scorer, self._monitor = loader, interval, scorer, monitor

    async def measure(self, step: int) -> None:
        started, size, count = time.monotonic(), self._loader.config.batch_size, len(self._loader.dataset)
        rows, total, tokens = SFTBatch().row_counts, 0.0, 0
        for start in range(0, count, size):
            self._monitor.set_activity("validating")
            batch = self._loader.batch(start, min(start + size, count))
            rows.update(batch.row_counts)
            for logprobs in await self._scorer.score(batch.samples):
                total, tokens = total + float(logprobs.sum(dtype=np.float64)), tokens + len(logprobs)
        metrics = {"val/loss": -total / tokens, "val/cut": rows["cut"], "val/dropped": rows["dropped"]}
        self._monitor.record(step, metrics | {"time/val": time.monotonic() - started})
