"""Reads, copies and hashes an environment's tasks.

The run's main process decides the order of the tasks, and asks a worker process to read them by index. Each rollout
gets its own copy of its task. The hashes serve to notice changed tasks on resume, and to find eval tasks among the
training tasks.
"""

import copy
import hashlib
import json
import pickle
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from ramet.errors import UserError
from ramet.rollouts import Task

FETCH_BYTES = 8_000_000
"""A read stops early once the tasks that it has collected amount to this many pickled bytes."""

_PAST_THE_END = object()
_IMMUTABLE_TYPES = frozenset({str, bytes, int, float, bool, type(None)})


class TaskReader:
    """Gives access by index to `Environment.tasks`, whether that is a sequence or a function that makes an iterator."""

    def __init__(self, tasks: Any) -> None:
        self._tasks = tasks
        self.count: int | None = None if callable(tasks) else len(tasks)
        """The number of tasks, or None if they come from an iterator."""
        self._iterator: Iterator[Any] | None = None
        self._next_index = 0

    def read(self, indices: list[int]) -> list[Task]:
        """Return the tasks at `indices`, stopping at an index past the end or once they amount to `FETCH_BYTES`."""
        tasks = []
        total_bytes = 0
        for index in indices:
            task = self._task_at(index)
            if task is _PAST_THE_END:
                break
            if not isinstance(task, Mapping):
                raise UserError(f"Task {index} is a {type(task).__name__}. A task must be a dict.")
            tasks.append(dict(task))
            if len(indices) > 1:
                total_bytes += _pickled_size(tasks[-1])
            if total_bytes >= FETCH_BYTES:
                break
        return tasks

    def ids(self) -> list[str | int]:
        """Return the id of every task, which is its "id" or else its index. The list is empty for an iterator."""
        return [self.read([index])[0].get("id", index) for index in range(self.count or 0)]

    def _task_at(self, index: int) -> Any:
        if self.count is not None:
            return self._tasks[index] if index < self.count else _PAST_THE_END
        if self._iterator is None or index < self._next_index:
            self._iterator = iter(self._tasks())
            self._next_index = 0
        to_skip = index - self._next_index
        self._next_index = index + 1
        return next(islice(self._iterator, to_skip, None), _PAST_THE_END)


def _pickled_size(task: Task) -> int:
    try:
        return len(pickle.dumps(task))
    except Exception:  # Sending the task will fail too, with a message that tasks must be plain data.
        return 0


def copy_task(task: Task) -> Task:
    """Return a copy that a rollout may change. Strings, bytes and numbers are immutable, and so are shared."""
    return _fast_deepcopy(task, {})


def _fast_deepcopy(value: Any, memo: dict[int, Any]) -> Any:
    """Do what `copy.deepcopy` does, but copy a list or dict of immutable values in one step, which is much faster."""
    if type(value) in _IMMUTABLE_TYPES:
        return value
    if id(value) in memo:
        return memo[id(value)]
    if type(value) not in (list, dict):
        return copy.deepcopy(value, memo)

    duplicate = value.copy()
    memo[id(value)] = duplicate
    is_dict = type(value) is dict
    items = value.values() if is_dict else value
    if not _IMMUTABLE_TYPES.issuperset(map(type, items)):
        entries = value.items() if is_dict else enumerate(value)
        for key, item in entries:
            duplicate[key] = _fast_deepcopy(item, memo)
    return duplicate


def task_hash(task: Task) -> str:
    """Return a short hash of a task's content, which is the same in every process."""
    text = json.dumps(_canonical(task))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _canonical(value: Any) -> Any:
    """Return a JSON value that depends neither on an object's address nor on the order of a set or dict."""
    match value:
        case str() | int() | float() | None:
            return value
        case Mapping():
            entries = {str(key): _canonical(item) for key, item in value.items()}
            return dict(sorted(entries.items()))
        case list() | tuple():
            return [_canonical(item) for item in value]
        case set() | frozenset():
            return sorted(json.dumps(_canonical(item)) for item in value)
        case _ if hasattr(value, "tobytes"):  # This covers arrays and images.
            return hashlib.sha256(value.tobytes()).hexdigest()
        case _:
            return type(value).__name__ if " at 0x" in str(value) else str(value)
