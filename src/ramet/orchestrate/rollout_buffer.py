"""Groups that have been started and not yet trained on, and the staleness bound.

A group that starts after `s` steps is sampled by those weights or newer ones, so it is within the bound `k` if it is
trained by step `s + k + 1`: its deadline. The invariant is that taking groups strictly in order meets every deadline.
A group is admitted, and a slow one is overtaken, only while that stays true. So nothing goes stale, or is dropped.
"""

import asyncio
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ramet.orchestrate.source import Source, TaskInstance
from ramet.records import Group

IDLE_SHARE = 0.1
"""Run further ahead when both sampler and trainer were idle for this share of a step."""


@dataclass(eq=False)
class BufferEntry:
    source: Source
    instance: TaskInstance
    deadline: int
    running: asyncio.Task[Group] | None = None

    @property
    def finished(self) -> bool:
        return self.running is not None and self.running.done()

    @property
    def group(self) -> Group:
        assert self.running
        return self.running.result()


class RolloutBuffer:
    def __init__(self, batch_size: int, bound: int) -> None:
        self._batch_size, self._bound = batch_size, bound
        self.entries: list[BufferEntry] = []
        self.batches_ahead = 0
        """How many batches are started beyond the next."""

    def has_room(self, steps_left: int | None) -> bool:
        batches = self.batches_ahead + 1 if steps_left is None else min(self.batches_ahead + 1, steps_left)
        return sum(map(self._is_full, self._batches(self.entries))) < batches

    def add(self, source: Source, instance: TaskInstance, step: int) -> None:
        """`step` is the next one to be trained."""
        self.entries.append(BufferEntry(source, instance, deadline=step + self._bound))

    async def next_batch(self, step: int) -> list[BufferEntry]:
        """The oldest finished groups, as soon as they fill a batch and leave the others time. They stay listed."""
        changed = asyncio.Event()

        def wake(_: object) -> None:
            changed.set()

        tasks = [entry.running for entry in self.entries if entry.running]
        for task in tasks:
            task.add_done_callback(wake)
        try:
            while (batch := self._choose(step)) is None:
                await changed.wait()
                changed.clear()
        finally:
            for task in tasks:
                task.remove_done_callback(wake)
        return batch

    def remove(self, batch: list[BufferEntry]) -> None:
        taken = set(batch)
        self.entries = [entry for entry in self.entries if entry not in taken]

    def pace(self, step_seconds: float, waited: float, sampler_idle: float) -> None:
        """Run only as far ahead as keeps the devices busy: more would add staleness and no speed."""
        ready = sum(map(self._is_full, self._batches([entry for entry in self.entries if entry.finished])))
        if min(waited, sampler_idle) > IDLE_SHARE * step_seconds:
            self.batches_ahead = min(self.batches_ahead + 1, self._bound)
        elif ready >= 2:
            self.batches_ahead = max(self.batches_ahead - 1, 0)

    def _choose(self, step: int) -> list[BufferEntry] | None:
        finished = [entry for entry in self.entries if entry.finished]
        for entry in finished:
            _ = entry.group  # a group that raised ends the run now, and not when its turn comes
        batch = next(self._batches(finished), [])
        if not self._is_full(batch) and len(finished) < len(self.entries):
            return None
        taken = set(batch)
        later = enumerate(self._batches([entry for entry in self.entries if entry not in taken]), step + 1)
        return batch if all(entries[0].deadline >= due for due, entries in later) else None

    def _batches(self, entries: Sequence[BufferEntry]) -> Iterator[list[BufferEntry]]:
        start = episodes = 0
        for stop, entry in enumerate(entries, 1):
            episodes += entry.source.group_size
            if episodes >= self._batch_size or stop == len(entries):
                yield list(entries[start:stop])
                start, episodes = stop, 0

    def _is_full(self, batch: list[BufferEntry]) -> bool:
        return sum(entry.source.group_size for entry in batch) >= self._batch_size
