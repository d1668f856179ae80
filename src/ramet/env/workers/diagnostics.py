"""Which job holds a worker's event loop right now, kept where the launcher can read it.

A worker that spins or has died cannot tell us who did it. This page of shared memory can.

Signs, seen from inside a worker, that it should make way for a fresh one.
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
from typing import Any

current_job: ContextVar[int] = ContextVar("current_job", default=0)

_RECORD = struct.Struct("qd")  # the job's number or 0, and since when


class ActiveJobMarker:
    SIZE = _RECORD.size

    def __init__(self, descriptor: int) -> None:
        self._memory = mmap.mmap(descriptor, self.SIZE)

    def holder(self) -> tuple[int, float]:
        """The job's number (0 for none), and for how many seconds it has not let go."""
        job, since = _RECORD.unpack(self._memory[:])
        return job, time.monotonic() - since

    def show(self, job: int) -> None:
        _RECORD.pack_into(self._memory, 0, job, time.monotonic())

    def follow(self, loop: asyncio.AbstractEventLoop) -> None:
        """Follow every task that a job starts, at any depth."""
        loop.set_task_factory(lambda loop, work, **options: asyncio.Task(_Followed(work, self), loop=loop, **options))


class _Followed(Coroutine[Any, Any, Any]):
    def __init__(self, work: Any, spotlight: ActiveJobMarker) -> None:
        self._work, self._spotlight = work, spotlight

    def send(self, value: Any) -> Any:
        return self._resume(self._work.send, value)

    def throw(self, *error: Any) -> Any:
        return self._resume(self._work.throw, *error)

    def close(self) -> None:
        self._work.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._work.__await__()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)  # anyio and debuggers inspect a task's coroutine

    def _resume(self, resume: Any, *arguments: Any) -> Any:
        self._spotlight.show(current_job.get())
        try:
            return resume(*arguments)
        finally:
            self._spotlight.show(0)


_LIMITS_BY_ERRNO = {
    errno.EMFILE: "open files",
    errno.ENFILE: "open files",
    errno.ENOMEM: "memory",
    errno.EAGAIN: "processes",
}
_LIMITS_BY_PHRASE = {
    "Too many open files": "open files",
    "can't start new thread": "threads",
    "can't allocate memory": "memory",  # torch
    "Cannot allocate memory": "memory",
    "CUDA out of memory": "memory",
}


def limit_behind(error: BaseException) -> str | None:
    """Name the limit of the process that caused this error, however a library has wrapped it."""
    pending: list[BaseException | None] = [error]
    seen: set[int] = set()
    while pending:
        link = pending.pop()
        if link is None or id(link) in seen:
            continue
        seen.add(id(link))
        if limit := _limit_named_by(link):
            return limit
        pending += [link.__cause__, link.__context__]
        if isinstance(link, BaseExceptionGroup):
            pending += link.exceptions
    return None


def _limit_named_by(error: BaseException) -> str | None:
    if isinstance(error, MemoryError):
        return "memory"
    if isinstance(error, OSError) and error.errno in _LIMITS_BY_ERRNO:
        return _LIMITS_BY_ERRNO[error.errno]
    message = " ".join(argument for argument in error.args if isinstance(argument, str))
    return next((limit for phrase, limit in _LIMITS_BY_PHRASE.items() if phrase in message), None)


def is_out_of_files() -> bool:
    """A rollout may swallow the error, as one does that shows a tool's errors to the model."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno == errno.EMFILE
    return False


class JobThreads(ThreadPoolExecutor):
    """The executor of `asyncio.to_thread`, which knows whose threads are running, since none can be cancelled."""

    def __init__(self) -> None:
        super().__init__()
        self._jobs: dict[Future[Any], int] = {}

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(function, *args, **kwargs)
        self._jobs[future] = current_job.get()
        future.add_done_callback(self._jobs.pop)
        return future

    def is_working_for(self, job: int) -> bool:
        return job in list(self._jobs.values())
