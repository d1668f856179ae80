"""A source of tasks: an environment, the selection and order of its tasks, and the position reached in that order.

The tasks themselves stay in the environment's worker processes, and a `Source` fetches them by index when needed.
An environment gives its tasks in one of two ways:

- A sequence has a known length. Its selected indices are computed at the start, and can be shuffled for each epoch.
- An iterator may be endless. It is scanned in order, and the config's `select` is applied to each task as it comes.

A checkpoint stores the position, so that a resumed run goes on with the same tasks.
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
from numpy.typing import NDArray

from ramet.env.tasks import task_hash
from ramet.env.workers.pool import WorkerPool
from ramet.errors import UserError
from ramet.orchestrate.config import SelectConfig, SourceConfig, TaskSet
from ramet.records import Ints, Kind
from ramet.rollouts import Task
from ramet.system import code_versions
from ramet.system.concurrency import gather_or_cancel

PREFETCH_TASKS = 64
"""This many tasks are fetched from a worker at a time."""
MAX_CHECKED_TASKS = 64
"""A checkpoint stores the hashes of this many tasks. A resume fetches them again, to notice edited tasks."""


@dataclass(frozen=True)
class TaskInstance:
    """A task, as it comes up in one epoch."""

    epoch: int
    index: int
    """The task's position among all the tasks of its environment, before any selection or shuffle."""
    task: Task
    hash: str
    """A hash of the task's content."""

    @property
    def id(self) -> str | int:
        """The task's "id" field, or its index if it has none."""
        return self.task.get("id", self.index)


class Source:
    """Hands out the tasks of one environment, epoch after epoch, and owns the worker pool that runs them.

    Use `running_sources` to start sources, and to stop their workers afterwards.
    """

    def __init__(self, kind: Kind, config: SourceConfig, group_size: int, seed: int, log_stem: Path) -> None:
        """Create a "train" or "eval" source. The paths of its workers' log files begin with `log_stem`."""
        self.kind = kind
        self.config = config
        self.name = config.name
        self.group_size = group_size
        self.seed = seed
        self.pool = WorkerPool(self.name, config.env, Path(f"{log_stem}.{kind}-{self.name}"))
        self.untrained: list[TaskInstance] = []
        """After a resume, these are the tasks that the earlier run had taken and not yet trained on."""

        select = config.select
        self._shuffle_seed = seed if select.seed is None else select.seed
        self._shuffles_each_epoch = (kind == "train") if select.shuffle is None else select.shuffle
        self._selected: Ints | None = None
        """The indices that `select` chose, or None if the tasks come from an iterator."""
        self._checked_hashes: dict[int, str] = {}
        self.rewind()

    async def start(self) -> None:
        """Start the workers, apply `select`, and check that there is at least one task."""
        await self.pool.start()
        select = self.config.select
        task_count = self.pool.task_count
        if task_count is not None:
            ids = await self.pool.task_ids() if select.by_id else ()
            try:
                self._selected = chosen_indices(select, task_count, ids, self._shuffle_seed)
            except UserError as error:
                raise UserError(f"Source {self.name!r}: {error}") from None
        elif select.shuffle:
            raise UserError(
                f"The tasks of source {self.name!r} come from an iterator, which cannot be shuffled. "
                "Leave out select.shuffle, or give the environment a list of tasks."
            )
        self.rewind()
        if not await self._has_next():
            raise UserError(f"Source {self.name!r} has no tasks, or its `select` leaves none.")

    @property
    def size(self) -> int | None:
        """The number of tasks in an epoch, or None if they come from an iterator."""
        return None if self._selected is None else len(self._selected)

    @property
    def first_epoch_indices(self) -> list[int]:
        """The task indices of the first epoch, in order. Read it before taking a task. It is empty for an iterator."""
        return [] if self._order is None else self._order.tolist()

    @property
    def tasks_taken(self) -> int:
        """The number of tasks that were taken in all epochs so far. For an iterator, only this epoch counts."""
        return self._epoch * (self.size or 0) + self._offset

    async def has_finished(self, epochs: int) -> bool:
        """Return whether every task has been taken `epochs` times."""
        if self._epoch == epochs - 1:
            return not await self._has_next()
        return self._epoch >= epochs

    def rewind(self, epoch: int = 0, offset: int = 0) -> None:
        """Move to the position at which `offset` tasks of `epoch` have been taken. The default is the very start."""
        self._epoch = epoch
        self._offset = offset
        self._prefetched: deque[TaskInstance] = deque()

        self._order = self._selected
        # With `select.shuffle`, the selection is already in a random order, and the first epoch keeps that.
        is_shuffled_already = epoch == 0 and self.config.select.shuffle
        if self._selected is not None and self._shuffles_each_epoch and not is_shuffled_already:
            self._order = np.random.default_rng([self._shuffle_seed, epoch]).permutation(self._selected)

        # An iterator is scanned from its start. These count the tasks read, and those that passed the filters.
        self._scanned_count = 0
        self._passed_count = 0

    async def next_task(self, epochs: int | None) -> TaskInstance | None:
        """Take the next task, or return None once `epochs` epochs are over. With None, the epochs never end."""
        may_start_new_epoch = epochs is None or self._epoch + 1 < epochs
        if not await self._has_next() and may_start_new_epoch:
            self.rewind(self._epoch + 1)
            if not await self._has_next():
                raise UserError(
                    f"Source {self.name!r} has no tasks at its second use. "
                    "Its `tasks` function must return a fresh iterator each time it is called."
                )
        if not self._prefetched:
            return None
        instance = self._prefetched.popleft()
        self._offset += 1
        self._remember_hash(instance)
        return instance

    async def preview(self) -> AsyncGenerator[TaskInstance, None]:
        """Yield the tasks of the first epoch, and then rewind. Use it only before any task has been taken."""
        try:
            while await self._has_next():
                self._offset += 1
                yield self._prefetched.popleft()
        finally:
            self.rewind()

    async def read(self, epoch: int, indices: list[int]) -> list[TaskInstance]:
        """Fetch the tasks at these indices from a worker, without changing the position.

        The result may have only the first few of them: it stops at the end of the tasks, and large tasks come a few at
        a time.
        """
        if not indices:
            return []
        tasks = await self.pool.fetch(indices)
        return [TaskInstance(epoch, index, task, task_hash(task)) for index, task in zip(indices, tasks, strict=False)]

    def state(self, untrained: list[TaskInstance]) -> dict[str, Any]:
        """Return what a checkpoint stores. `untrained` has the tasks that were taken and not yet trained on."""
        return {
            "epoch": self._epoch,
            "offset": self._offset,
            "owed": [[instance.epoch, instance.index] for instance in [*untrained, *self.untrained]],
            "task_count": self.pool.task_count,
            "hashes": list(self._checked_hashes.items()),
        }

    async def restore(self, state: dict[str, Any]) -> None:
        """Return to a checkpoint's position. Raise a `UserError` if the tasks have changed since it was saved."""
        self._checked_hashes = dict(state["hashes"])
        current_hashes = await self._read_hashes(sorted(self._checked_hashes))
        if state["task_count"] != self.pool.task_count or current_hashes != self._checked_hashes:
            raise UserError(
                f"The tasks of source {self.name!r} have changed since the checkpoint, so its place in them is lost. "
                "Restore them, or give the source a new name to start it from its first task."
            )
        self.rewind(state["epoch"], state["offset"])
        self.untrained = []
        for epoch, index in state["owed"]:
            self.untrained += await self.read(epoch, [index])

    def _remember_hash(self, instance: TaskInstance) -> None:
        """Keep a task's hash for the checkpoint. When there are too many, the earliest and the latest ones stay."""
        hashes = self._checked_hashes
        if len(hashes) == MAX_CHECKED_TASKS and instance.index not in hashes:
            middle_index = list(hashes)[MAX_CHECKED_TASKS // 2]
            del hashes[middle_index]
        hashes[instance.index] = instance.hash

    async def _read_hashes(self, indices: list[int]) -> dict[int, str]:
        """Return the current hashes of the tasks at these indices, as far as those tasks still exist."""
        hashes: dict[int, str] = {}
        while instances := await self.read(0, indices[len(hashes) :]):
            hashes |= {instance.index: instance.hash for instance in instances}
        return hashes

    async def _has_next(self) -> bool:
        """Return whether this epoch has another task, and fetch more tasks if none is at hand."""
        if self._order is None:
            while not self._prefetched:
                if not await self._scan_iterator():
                    break
        elif not self._prefetched:
            indices = self._order[self._offset : self._offset + PREFETCH_TASKS].tolist()
            self._prefetched += await self.read(self._epoch, indices)
        return bool(self._prefetched)

    async def _scan_iterator(self) -> bool:
        """Read the next few tasks of an iterator, and keep those that are selected. Return False at its end."""
        select = self.config.select
        # These are positions among the tasks that pass the filters. Those before the offset have been taken already.
        end = select.skip + select.limit if select.limit else sys.maxsize
        wanted = range(select.skip + self._offset, end)
        if not wanted:
            return False

        stop = min(self._scanned_count + PREFETCH_TASKS, _last_possible_index(select) + 1)
        instances = await self.read(self._epoch, list(range(self._scanned_count, stop)))
        for instance in instances:
            if _passes_filters(select, instance):
                if self._passed_count in wanted:
                    self._prefetched.append(instance)
                self._passed_count += 1
        self._scanned_count += len(instances)
        return bool(instances)


@asynccontextmanager
async def running_sources(sources: list[Source]) -> AsyncIterator[None]:
    """Start these sources, and stop their workers when the block ends."""
    code_versions.begin_run()
    try:
        await gather_or_cancel(source.start() for source in sources)
        yield
    finally:
        await gather_or_cancel(source.pool.close() for source in sources)


def keyed_seed(*key: object) -> int:
    """Return a seed of 63 bits that depends only on the key.

    Episodes and their calls get their seeds this way, so that no seed depends on the order in which things ran.
    """
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


def chosen_indices(select: SelectConfig, count: int, ids: Sequence[str | int], seed: int) -> Ints:
    """Return the indices that `select` chooses from a sequence of `count` tasks.

    `ids` has the id of every task. It may be empty unless `select.by_id` is true.
    """
    keep = np.ones(count, bool) if select.include is None else _membership_mask(select.include, count, ids)
    if select.exclude:
        keep &= ~_membership_mask(select.exclude, count, ids)
    indices = np.flatnonzero(keep)
    if select.shuffle:
        indices = np.random.default_rng([seed, 0]).permutation(indices)
    return indices[select.skip :][: select.limit]


def _membership_mask(task_set: TaskSet, count: int, ids: Sequence[str | int]) -> NDArray[np.bool_]:
    """Return which of `count` tasks are in the set. Raise a `UserError` if the set names a task that does not exist."""
    for index in task_set.idx:
        if isinstance(index, int) and index >= count:
            raise UserError(f"select names the index {index}, but there are only {count} tasks.")
    wanted_ids = set(map(str, task_set.ids))
    unknown_ids = wanted_ids - set(map(str, ids))
    if unknown_ids:
        raise UserError(f"select names the id {min(unknown_ids)!r}, which no task has.")

    mask = np.array([str(task_id) in wanted_ids for task_id in ids]) if wanted_ids else np.zeros(count, bool)
    for index_slice in task_set.slices:
        mask[index_slice] = True
    return mask


def _passes_filters(select: SelectConfig, instance: TaskInstance) -> bool:
    """Return whether `select.include` and `select.exclude` let a task of an iterator through."""
    if select.include is not None and not _is_member(select.include, instance):
        return False
    return select.exclude is None or not _is_member(select.exclude, instance)


def _is_member(task_set: TaskSet, instance: TaskInstance) -> bool:
    if str(instance.id) in map(str, task_set.ids):
        return True
    return any(instance.index in indices for indices in _index_ranges(task_set))


def _last_possible_index(select: SelectConfig) -> int:
    """Return the highest index that `select.include` can match, so that an endless iterator is not scanned for ever."""
    if select.include is None or select.include.ids:
        return sys.maxsize
    return max((indices.stop for indices in _index_ranges(select.include)), default=0) - 1


def _index_ranges(task_set: TaskSet) -> list[range]:
    """Return the set's slices as ranges over an iterator, whose length is not known."""
    return [range(sys.maxsize)[index_slice] for index_slice in task_set.slices]
