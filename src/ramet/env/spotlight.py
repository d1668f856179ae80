"""Which job holds a worker's event loop right now, kept where the launcher can read it.

A worker that spins or has died cannot tell us who did it. This page of shared memory can.
"""

import asyncio
import mmap
import struct
import time
from collections.abc import Coroutine, Generator
from contextvars import ContextVar
from typing import Any

current_job: ContextVar[int] = ContextVar("current_job", default=0)

_RECORD = struct.Struct("qd")  # the job's number or 0, and since when


class Spotlight:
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
    def __init__(self, work: Any, spotlight: Spotlight) -> None:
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
