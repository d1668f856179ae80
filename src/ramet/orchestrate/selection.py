"""`select`: which of an environment's tasks a source takes, and in which order."""

import sys
from collections.abc import Sequence

import numpy as np

from ramet.errors import UserError
from ramet.orchestrate.source_config import SelectConfig, TaskSet
from ramet.records import Ints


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
