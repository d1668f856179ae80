"""Reading an environment's tasks by index, from a sequence or an iterator."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from ramet.errors import UserError
from ramet.rollouts import Task

_END = object()


class TaskReader:
    def __init__(self, tasks: Any) -> None:
        self._tasks = tasks
        self.count: int | None = None if callable(tasks) else len(tasks)
        self._iterator: Iterator[Any] | None = None
        self._next_index = 0

    def read(self, indices: list[int]) -> list[Task]:
        """Stops at the first index past the end."""
        tasks = []
        for index in indices:
            if (task := self._at(index)) is _END:
                break
            if not isinstance(task, Mapping):
                raise UserError(f"Task {index} is a {type(task).__name__}. A task must be a dict.")
            tasks.append(dict(task))
        return tasks

    def _at(self, index: int) -> Any:
        if self.count is not None:
            return self._tasks[index] if index < self.count else _END
        if self._iterator is None or index < self._next_index:
            self._iterator, self._next_index = iter(self._tasks()), 0
        skipped, self._next_index = index - self._next_index, index + 1
        return next(islice(self._iterator, skipped, None), _END)


def task_hash(task: Task) -> str:
    return hashlib.sha256(json.dumps(_canonical(task)).encode()).hexdigest()[:16]


def _canonical(value: Any) -> Any:
    """The same in every process: no address of an object, and no order of a set or dict."""
    match value:
        case str() | int() | float() | None:
            return value
        case Mapping():
            return dict(sorted({str(key): _canonical(item) for key, item in value.items()}.items()))
        case list() | tuple():
            return [_canonical(item) for item in value]
        case set() | frozenset():
            return sorted(json.dumps(_canonical(item)) for item in value)
        case _ if hasattr(value, "tobytes"):
            return hashlib.sha256(value.tobytes()).hexdigest()
        case _:
            return type(value).__name__ if " at 0x" in str(value) else str(value)
