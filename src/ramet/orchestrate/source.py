"""A source: an environment's tasks in a chosen order, and a place in that order that can be checkpointed."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ramet.env.pool import WorkerPool
from ramet.env.tasks import task_hash
from ramet.errors import UserError
from ramet.orchestrate.concurrently import together
from ramet.orchestrate.source_config import SourceConfig
from ramet.records import Ints, Kind, Task

READ_AHEAD = 64
WITNESSES = 64
"""How many tasks a resume reads again, to notice an edited file."""


@dataclass(frozen=True)
class Draw:
    """One use of one task."""

    epoch: int
    index: int
    task: Task
    hash: str


class Source:
    def __init__(self, kind: Kind, config: SourceConfig, group_size: int, seed: int, log_stem: Path) -> None:
        self.kind, self.config, self.name, self.group_size, self.seed = kind, config, config.name, group_size, seed
        self.pool = WorkerPool(self.name, config.env, Path(f"{log_stem}.{kind}-{self.name}"))
        self._witnesses: dict[int, str] = {}
        self._owed: list[Draw] = []
        self.rewind()

    async def start(self) -> None:
        await self.pool.start()
        if self.pool.task_count is None and self.config.select.shuffle:
            raise UserError(f"The tasks of source {self.name!r} come from an iterator, which cannot be shuffled.")
        if not await self.peek():
            raise UserError(f"Source {self.name!r} has no tasks, or its `select` leaves none.")

    @property
    def size(self) -> int | None:
        """Tasks per epoch. None for an iterator."""
        return None if self.pool.task_count is None else len(self._order(0))

    def rewind(self) -> None:
        self._epoch, self._offset = 0, 0
        self._ahead: list[Draw] = []
        self._ordered: tuple[int, Ints] | None = None

    async def peek(self) -> Draw | None:
        """The next task of this epoch, if there is one."""
        if not self._ahead:
            indices = self._next_indices()
            self._ahead = await self._read(self._epoch, indices)
        return self._ahead[0] if self._ahead else None

    async def draw(self, epochs: int | None) -> Draw | None:
        """None once `epochs` are over."""
        if self._owed:
            return self._owed.pop(0)
        if not await self.peek() and (epochs is None or self._epoch + 1 < epochs):
            self._epoch, self._offset = self._epoch + 1, 0
            if not await self.peek():
                raise UserError(f"Source {self.name!r} has no tasks at its second use: return a fresh iterator.")
        if not self._ahead:
            return None
        draw = self._ahead.pop(0)
        self._offset += 1
        if len(self._witnesses) == WITNESSES and draw.index not in self._witnesses:
            del self._witnesses[list(self._witnesses)[WITNESSES // 2]]  # the first ones stay, and the latest
        self._witnesses[draw.index] = draw.hash
        return draw

    def state(self, untrained: list[Draw]) -> dict[str, Any]:
        """`untrained` were drawn and not yet trained on: a resumed run draws them first."""
        return {
            "epoch": self._epoch,
            "offset": self._offset,
            "owed": [[draw.epoch, draw.index] for draw in [*untrained, *self._owed]],
            "task_count": self.pool.task_count,
            "hashes": list(self._witnesses.items()),
        }

    async def restore(self, state: dict[str, Any]) -> None:
        self._witnesses = dict(state["hashes"])
        now = {draw.index: draw.hash for draw in await self._read(0, sorted(self._witnesses))}
        if state["task_count"] != self.pool.task_count or now != self._witnesses:
            raise UserError(
                f"The tasks of source {self.name!r} have changed since the checkpoint, so its place in them is lost. "
                "Restore them, or give the source a new name to start it from its first task."
            )
        self._epoch, self._offset, self._ahead = state["epoch"], state["offset"], []
        self._owed = [draw for epoch, index in state["owed"] for draw in await self._read(epoch, [index])]

    async def _read(self, epoch: int, indices: list[int]) -> list[Draw]:
        tasks = await self.pool.fetch(indices) if indices else []
        return [Draw(epoch, index, task, task_hash(task)) for index, task in zip(indices, tasks, strict=False)]

    def _next_indices(self) -> list[int]:
        select, stop = self.config.select, self._offset + READ_AHEAD
        if self.pool.task_count is not None:
            return self._order(self._epoch)[self._offset : stop].tolist()
        return [select.skip + offset for offset in range(self._offset, min(stop, select.limit or stop))]

    def _order(self, epoch: int) -> Ints:
        if self._ordered is None or self._ordered[0] != epoch:
            select, order = self.config.select, np.arange(self.pool.task_count or 0)
            seed = self.seed if select.seed is None else select.seed
            if select.shuffle:
                order = np.random.default_rng([seed, 0]).permutation(order)
            order = order[select.skip :][: select.limit]
            if select.shuffle and epoch:
                order = np.random.default_rng([seed, epoch]).permutation(order)
            self._ordered = epoch, order
        return self._ordered[1]


@asynccontextmanager
async def started(sources: list[Source]) -> AsyncIterator[None]:
    try:
        await together(source.start() for source in sources)
        yield
    finally:
        await together(source.pool.close() for source in sources)
