"""Finds out what has gone wrong in an environment worker, and which job is to blame.

A job is a piece of work, usually a rollout, that the launcher (the main process of a run) gives to a worker process.
Many jobs share a worker's event loop, so one job can harm the others in three ways:

- It blocks the loop or crashes the process. `ActiveJobMarker` lets the launcher see which job was running.
- It leaves a thread running after it was cancelled. `JobThreadPool` knows which job each thread belongs to.
- It uses up a resource of the process, such as open files. `exhausted_resource` recognises the errors that follow.
"""

import asyncio
import errno
import mmap
import os
import struct
import time
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

NO_JOB = 0
"""Job numbers start at 1."""

current_job: ContextVar[int] = ContextVar("current_job", default=NO_JOB)
"""The number of the job that the running code belongs to. Tasks that a job starts inherit it."""


class ActiveJob(NamedTuple):
    """The job whose code is running on a worker's event loop."""

    number: int
    seconds: float
    """How long it has run without yielding the loop."""


class ActiveJobMarker:
    """A few bytes of shared memory in which a worker keeps the number of the job that holds its event loop.

    A worker that is stuck or dead can send no message, but the launcher can still read this memory.
    """

    _LAYOUT = struct.Struct("qd")  # These are the job's number, and the time at which it took the loop.
    SIZE = _LAYOUT.size

    def __init__(self, descriptor: int) -> None:
        """Map a file of `SIZE` bytes that both processes have open."""
        self._memory = mmap.mmap(descriptor, self.SIZE)

    def read(self) -> ActiveJob:
        """Return the job that holds the loop. Its number is `NO_JOB` if the loop is free."""
        number, since = self._LAYOUT.unpack(self._memory[:])
        return ActiveJob(number, time.monotonic() - since)

    def write(self, job_number: int) -> None:
        """Record that this job holds the loop from now on."""
        self._LAYOUT.pack_into(self._memory, 0, job_number, time.monotonic())

    def track_tasks(self, loop: asyncio.AbstractEventLoop) -> None:
        """Make every new task on `loop` write its job's number here while it runs."""

        def make_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
            return asyncio.Task(_TrackedCoroutine(coroutine, self), loop=loop, **options)

        loop.set_task_factory(make_task)


class _TrackedCoroutine(Coroutine[Any, Any, Any]):
    """Wraps a task's coroutine, and marks its job as active from each resumption until the next suspension."""

    def __init__(self, coroutine: Any, marker: ActiveJobMarker) -> None:
        self._coroutine = coroutine
        self._marker = marker

    def send(self, value: Any) -> Any:
        return self._resume(self._coroutine.send, value)

    def throw(self, *error: Any) -> Any:
        return self._resume(self._coroutine.throw, *error)

    def close(self) -> None:
        self._coroutine.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._coroutine.__await__()

    def __getattr__(self, name: str) -> Any:
        # anyio and debuggers inspect a task's coroutine.
        return getattr(self._coroutine, name)

    def _resume(self, resume: Any, *arguments: Any) -> Any:
        self._marker.write(current_job.get())
        try:
            return resume(*arguments)
        finally:
            self._marker.write(NO_JOB)


class JobThreadPool(ThreadPoolExecutor):
    """A worker's executor for `asyncio.to_thread`. It tracks each thread's job, since a thread cannot be cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self._job_by_future: dict[Future[Any], int] = {}

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(function, *args, **kwargs)
        self._job_by_future[future] = current_job.get()
        future.add_done_callback(self._job_by_future.pop)
        return future

    def has_thread_of(self, job_number: int) -> bool:
        """Tell whether a function that this job submitted has not returned yet."""
        # The values are copied first, because other threads remove entries.
        return job_number in list(self._job_by_future.values())


_RESOURCE_BY_ERRNO = {
    errno.EMFILE: "open files",
    errno.ENFILE: "open files",
    errno.ENOMEM: "memory",
    errno.EAGAIN: "processes",
}
_RESOURCE_BY_PHRASE = {
    "Too many open files": "open files",
    "can't start new thread": "threads",
    "can't allocate memory": "memory",  # This is PyTorch's wording.
    "Cannot allocate memory": "memory",
    "CUDA out of memory": "memory",
}


def exhausted_resource(error: BaseException) -> str | None:
    """Return the resource whose limit caused this error, however a library has wrapped it, or None if none did."""
    pending: list[BaseException | None] = [error]
    seen: set[int] = set()
    while pending:
        exception = pending.pop()
        if exception is None or id(exception) in seen:
            continue
        seen.add(id(exception))
        resource = _resource_named_by(exception)
        if resource:
            return resource
        pending += [exception.__cause__, exception.__context__]
        if isinstance(exception, BaseExceptionGroup):
            pending += exception.exceptions
    return None


def _resource_named_by(error: BaseException) -> str | None:
    if isinstance(error, MemoryError):
        return "memory"
    if isinstance(error, OSError) and error.errno in _RESOURCE_BY_ERRNO:
        return _RESOURCE_BY_ERRNO[error.errno]
    message = " ".join(argument for argument in error.args if isinstance(argument, str))
    return next((resource for phrase, resource in _RESOURCE_BY_PHRASE.items() if phrase in message), None)


def is_out_of_files() -> bool:
    """Tell whether this process can open no more files.

    Looking at exceptions is not enough, because a rollout may swallow them, as when it shows them to the model.
    """
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno == errno.EMFILE
    return False
