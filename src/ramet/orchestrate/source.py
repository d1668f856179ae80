"""A source: an environment's tasks in a chosen order, and a place in that order that can be checkpointed.

`select`: which of an environment's tasks a source takes, and in which order.
"""

import hashlib
import sys
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ramet.env.tasks import task_hash
from ramet.env.workers.pool import WorkerPool
from ramet.errors import UserError
from ramet.orchestrate.config import SelectConfig, SourceConfig, TaskSet
from ramet.records import Ints, Kind
from ramet.rollouts import Task
from ramet.system import code_versions
from ramet.system.concurrency import gather_or_cancel

READ_AHEAD = 64
WITNESSES = 64
"""How many tasks a resume reads again, to notice an edited file."""


@dataclass(frozen=True)
class TaskInstance:
    """One use of one task."""

    epoch: int
    index: int
    task: Task
    hash: str

    @property
    def id(self) -> str | int:
        return self.task.get("id", self.index)


class Source:
    def __init__(self, kind: Kind, config: SourceConfig, group_size: int, seed: int, log_stem: Path) -> None:
        self.kind, self.config, self.name, self.group_size, self.seed = kind, config, config.name, group_size, seed
        self.pool = WorkerPool(self.name, config.env, Path(f"{log_stem}.{kind}-{self.name}"))
        self.owed: list[TaskInstance] = []
        """Drawn before a resume, and not trained on."""
        self._shuffle_seed = seed if config.select.seed is None else config.select.seed
        self._chosen: Ints | None = None  # None for an iterator
        self._shuffles = kind == "train" if config.select.shuffle is None else config.select.shuffle
        self._witnesses: dict[int, str] = {}
        self.rewind()

    async def start(self) -> None:
        await self.pool.start()
        select, count = self.config.select, self.pool.task_count
        if count is not None:
            ids = await self.pool.task_ids() if select.by_id else ()
            try:
                self._chosen = chosen_indices(select, count, ids, self._shuffle_seed)
            except UserError as error:
                raise UserError(f"Source {self.name!r}: {error}") from None
        elif select.shuffle:
            raise UserError(f"The tasks of source {self.name!r} come from an iterator, which cannot be shuffled.")
        self.rewind()
        if not await self._peek():
            raise UserError(f"Source {self.name!r} has no tasks, or its `select` leaves none.")

    @property
    def size(self) -> int | None:
        """Tasks per epoch. None for an iterator."""
        return None if self._chosen is None else len(self._chosen)

    @property
    def first_epoch_indices(self) -> list[int]:
        """The indices of the tasks in the order of the first epoch, before any is drawn. Empty for an iterator."""
        return [] if self._order is None else self._order.tolist()

    @property
    def drawn(self) -> int:
        """How many tasks have been drawn, over all epochs. An iterator counts only those of this epoch."""
        return self._epoch * (self.size or 0) + self._offset

    async def has_finished(self, epochs: int) -> bool:
        """Whether every task has been drawn `epochs` times."""
        return self._epoch >= epochs or (self._epoch == epochs - 1 and not await self._peek())

    def rewind(self, epoch: int = 0, offset: int = 0) -> None:
        """To where `offset` tasks of `epoch` have been drawn."""
        self._epoch, self._offset = epoch, offset
        self._ahead: deque[TaskInstance] = deque()
        self._order = self._chosen
        was_chosen_at_random = epoch == 0 and self.config.select.shuffle
        if self._chosen is not None and self._shuffles and not was_chosen_at_random:
            self._order = np.random.default_rng([self._shuffle_seed, epoch]).permutation(self._chosen)
        self._scanned = self._passed = 0  # of an iterator's tasks: how many were read, and passed the filters

    async def next_task(self, epochs: int | None) -> TaskInstance | None:
        """None once `epochs` are over."""
        if not await self._peek() and (epochs is None or self._epoch + 1 < epochs):
            self.rewind(self._epoch + 1)
            if not await self._peek():
                raise UserError(f"Source {self.name!r} has no tasks at its second use: return a fresh iterator.")
        if not self._ahead:
            return None
        instance = self._ahead.popleft()
        self._offset += 1
        if len(self._witnesses) == WITNESSES and instance.index not in self._witnesses:
            del self._witnesses[list(self._witnesses)[WITNESSES // 2]]  # the first ones stay, and the latest
        self._witnesses[instance.index] = instance.hash
        return instance

    async def survey(self) -> AsyncGenerator[TaskInstance, None]:
        """Yield the tasks of the first epoch. It is for a source that has not been drawn from, and leaves it so."""
        try:
            while await self._peek():
                self._offset += 1
                yield self._ahead.popleft()
        finally:
            self.rewind()

    def state(self, untrained: list[TaskInstance]) -> dict[str, Any]:
        """`untrained` were drawn and not yet trained on: a resumed run owes them."""
        return {
            "epoch": self._epoch,
            "offset": self._offset,
            "owed": [[instance.epoch, instance.index] for instance in [*untrained, *self.owed]],
            "task_count": self.pool.task_count,
            "hashes": list(self._witnesses.items()),
        }

    async def restore(self, state: dict[str, Any]) -> None:
        self._witnesses = dict(state["hashes"])
        now: dict[int, str] = {}
        indices = sorted(self._witnesses)
        while draws := await self.read(0, indices[len(now) :]):  # Large tasks come a few at a time.
            now |= {instance.index: instance.hash for instance in draws}
        if state["task_count"] != self.pool.task_count or now != self._witnesses:
            raise UserError(
                f"The tasks of source {self.name!r} have changed since the checkpoint, so its place in them is lost. "
                "Restore them, or give the source a new name to start it from its first task."
            )
        self.rewind(state["epoch"], state["offset"])
        self.owed = [instance for epoch, index in state["owed"] for instance in await self.read(epoch, [index])]

    async def _peek(self) -> bool:
        """Whether this epoch has another task."""
        if not self._ahead and self._order is not None:
            self._ahead += await self.read(self._epoch, self._order[self._offset :][:READ_AHEAD].tolist())
        while not self._ahead and self._order is None and await self._scan():
            pass
        return bool(self._ahead)

    async def _scan(self) -> bool:
        """Read on in an iterator. False at its end."""
        select = self.config.select
        wanted = range(select.skip + self._offset, select.skip + select.limit if select.limit else sys.maxsize)
        stop = min(self._scanned + READ_AHEAD, last_possible_index(select) + 1)
        draws = await self.read(self._epoch, list(range(self._scanned, stop))) if wanted else []
        for instance in draws:
            if passes_filters(select, instance.index, instance.id):
                if self._passed in wanted:
                    self._ahead.append(instance)
                self._passed += 1
        self._scanned += len(draws)
        return bool(draws)

    async def read(self, epoch: int, indices: list[int]) -> list[TaskInstance]:
        """Read the first of these tasks, and as many more as one fetch holds. None are read past the end."""
        tasks = await self.pool.fetch(indices) if indices else []
        return [TaskInstance(epoch, index, task, task_hash(task)) for index, task in zip(indices, tasks, strict=False)]


@asynccontextmanager
async def running_sources(sources: list[Source]) -> AsyncIterator[None]:
    code_versions.begin_run()
    try:
        await gather_or_cancel(source.start() for source in sources)
        yield
    finally:
        await gather_or_cancel(source.pool.close() for source in sources)


def chosen_indices(select: SelectConfig, count: int, ids: Sequence[str | int], seed: int) -> Ints:
    """Of a sequence of `count` tasks. `ids` are needed only where `select.by_id`."""
    keep = np.ones(count, bool) if select.include is None else _members(select.include, count, ids)
    if select.exclude:
        keep &= ~_members(select.exclude, count, ids)
    order = np.flatnonzero(keep)
    if select.shuffle:
        order = np.random.default_rng([seed, 0]).permutation(order)
    return order[select.skip :][: select.limit]


def passes_filters(select: SelectConfig, index: int, task_id: str | int) -> bool:
    """For a task of an iterator, whose length is not known."""

    def member(tasks: TaskSet) -> bool:
        return str(task_id) in map(str, tasks.ids) or any(index in range(sys.maxsize)[s] for s in tasks.slices)

    return (select.include is None or member(select.include)) and not (select.exclude and member(select.exclude))


def last_possible_index(select: SelectConfig) -> int:
    """So that an endless iterator is not searched for ever."""
    if select.include is None or select.include.ids:
        return sys.maxsize
    return max((range(sys.maxsize)[part].stop for part in select.include.slices), default=0) - 1


def _members(tasks: TaskSet, count: int, ids: Sequence[str | int]) -> np.ndarray:
    if beyond := [index for index in tasks.idx if isinstance(index, int) and index >= count]:
        raise UserError(f"select names the index {beyond[0]}, and there are only {count} tasks.")
    wanted = set(map(str, tasks.ids))
    if unknown := wanted - set(map(str, ids)):
        raise UserError(f"select names the id {min(unknown)!r}, which no task has.")
    members = np.array([str(task_id) in wanted for task_id in ids]) if wanted else np.zeros(count, bool)
    for part in tasks.slices:
        members[part] = True
    return members


def keyed_seed(*key: object) -> int:
    """63 bits that depend on the key alone, and never on what ran first."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1
