"""The steps of SFT: rows become samples whose marked tokens have a cross-entropy loss."""

import asyncio
import logging
import math
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from ramet.chat.renderer import Marked, Renderer
from ramet.data.config import DataConfig
from ramet.data.examples import Example, Examples
from ramet.errors import UserError
from ramet.image_files import with_data_urls
from ramet.monitor.monitor import Monitor
from ramet.records import Group, Metrics, Sample, Scorer, Trainer, targets_at

logger = logging.getLogger(__name__)


@dataclass
class Batch:
    samples: list[Sample] = field(default_factory=list)
    rows: Counter[str] = field(default_factory=lambda: Counter(read=0, cut=0, dropped=0))
    """A row is cut if `seq_len` takes some of its trained tokens, and dropped if none is left."""


class Feed:
    """The rows of a dataset as samples, numbered through all epochs."""

    def __init__(self, config: DataConfig, examples: Examples, renderer: Renderer) -> None:
        self.config, self.examples, self._renderer = config, examples, renderer
        roles = {role for role, trained in config.loss_mask if trained}
        self._roles = frozenset(roles | {"developer"} if "system" in roles else roles)

    def batch(self, start: int, stop: int) -> Batch:
        batch = Batch()
        for number in range(start, stop):
            sequences = self._render(self.examples.at(*divmod(number, len(self.examples))))
            samples = [sample for sequence in sequences if len((sample := self._cut(sequence)).targets)]
            batch.samples += samples
            batch.rows["read"] += 1
            batch.rows["dropped"] += not samples
            batch.rows["cut"] += bool(samples) and any(any(s.trained[self.config.seq_len :]) for s in sequences)
        return batch

    def preview(self, number: int = 0) -> tuple[str, list[tuple[str, bool]]]:
        """Where a row is from, and its last trained sequence in pieces, each with whether it is trained."""
        example = self.examples.at(0, number)
        samples = [self._cut(sequence) for sequence in self._render(example)]
        sample = ([sample for sample in samples if len(sample.targets)] or samples)[-1]
        trained = set(sample.targets["index"].tolist())
        runs = groupby(enumerate(sample.token_ids.tolist()), key=lambda pair: pair[0] in trained)
        return example.origin, [(self._renderer.decode([token for _, token in run]), is_so) for is_so, run in runs]

    def _render(self, example: Example) -> list[Marked]:
        if example.token_ids is not None:
            return [Marked(example.token_ids, [True] * len(example.token_ids))]
        if example.messages is None:
            return [self._renderer.text_sequence(example.text or "")]
        try:
            return self._renderer.training_sequences(
                with_data_urls(example.messages), example.tools, self._roles, example.template_args
            )
        except UserError as error:
            raise UserError(f"{example.origin}: {error}") from None

    def _cut(self, sequence: Marked) -> Sample:
        seq_len = self.config.seq_len
        indices = 1 + np.flatnonzero(sequence.trained[1:seq_len])  # nothing predicts the first token
        targets = targets_at(indices, temperature=1, ce_weight=1)
        return Sample(np.array(sequence.token_ids[:seq_len], np.int64), targets, images=sequence.images)


class Supervised:
    """The SFT objective. A batch is the next `batch_size` rows, and a dropped row is not replaced."""

    def __init__(self, feed: Feed, max_steps: int | None, epochs: int | None, trainer: Trainer) -> None:
        self._feed, self._max_steps, self._trainer = feed, max_steps, trainer
        self._row_limit = epochs and epochs * len(feed.examples)
        self._steps_done = 0
        self._upcoming: asyncio.Future[Batch] | None = None
        self.rows = Batch().rows

    @property
    def total_steps(self) -> int | None:
        rows_left = self._row_limit and max(0, self._row_limit - self.rows["read"])
        by_rows = None if rows_left is None else self._steps_done + math.ceil(rows_left / self._feed.config.batch_size)
        return min((limit for limit in (self._max_steps, by_rows) if limit is not None), default=None)

    async def prepare(self, step: int) -> bool:
        self._batch = await (self._upcoming or self._render_from(self.rows["read"]))
        if step == 1 and not self._batch.samples:
            raise UserError(
                f"None of the first {self._batch.rows['read']} rows has a token to train within data.seq_len "
                f"({self._feed.config.seq_len}). Raise it, or check data.loss_mask and that rows have assistant turns."
            )
        return self._batch.rows["read"] > 0

    async def train(self, step: int) -> tuple[Metrics, list[Group]]:
        batch = self._batch
        self._upcoming = self._render_from(self.rows["read"] + batch.rows["read"])  # while the trainer works
        result = await self._trainer.step(step, batch.samples)
        for fate in ("cut", "dropped"):
            if batch.rows[fate] and not self.rows[fate]:
                logger.warning("Step %d has the first %s rows: see data/%s in the metrics.", step, fate, fate)
        self.rows.update(batch.rows)
        self._steps_done = step
        progress = {"data/epoch": self.rows["read"] / len(self._feed.examples)}
        progress |= {f"data/{fate}": count for fate, count in batch.rows.items()}
        return result.metrics | result.speed | progress, []

    def state(self) -> dict[str, Any]:
        return {"steps": self._steps_done, "rows": self.rows, "fingerprint": self._feed.examples.fingerprint}

    async def restore(self, state: dict[str, Any]) -> None:
        if state["fingerprint"] != self._feed.examples.fingerprint:
            raise UserError(
                f"The data in {self._feed.config.name} has changed since the checkpoint, so the run's place in it is "
                "lost. Restore it, or start a new run with the checkpoint as model.name."
            )
        self._steps_done, self.rows = state["steps"], Counter(state["rows"])

    async def aclose(self) -> None:
        if self._upcoming:
            await asyncio.gather(self._upcoming, return_exceptions=True)

    def _render_from(self, start: int) -> asyncio.Future[Batch]:
        stop = min(start + self._feed.config.batch_size, self._row_limit or math.inf)
        return asyncio.ensure_future(asyncio.to_thread(self._feed.batch, start, int(stop)))


class Validation:
    name = "val"

    def __init__(self, feed: Feed, interval: int, scorer: Scorer, monitor: Monitor) -> None:
        self._feed, self.interval, self._scorer, self._monitor = feed, interval, scorer, monitor

    async def measure(self, step: int) -> None:
        started, size, count = time.monotonic(), self._feed.config.batch_size, len(self._feed.examples)
        rows, total, tokens = Batch().rows, 0.0, 0
        for start in range(0, count, size):
            self._monitor.doing("validating")
            batch = self._feed.batch(start, min(start + size, count))
            rows.update(batch.rows)
            for logprobs in await self._scorer.score(batch.samples):
                total, tokens = total + float(logprobs.sum(dtype=np.float64)), tokens + len(logprobs)
        if not tokens:
            raise UserError(f"No validation row has a token to score within seq_len ({self._feed.config.seq_len}).")
        metrics = {"val/loss": -total / tokens, "val/cut": rows["cut"], "val/dropped": rows["dropped"]}
        self._monitor.record(step, metrics | {"time/val": time.monotonic() - started})
