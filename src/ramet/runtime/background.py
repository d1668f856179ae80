"""Runs the tasks that work beside a session's verbs, such as an engine's loop, and reports the first that fails.

A failure here does not close the session. Sampling then raises it, but the weights can still be saved.
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from typing import Any, NoReturn

from ramet.errors import UserError
from ramet.system.signals import Stopped


class Background:
    """A set of tasks that lasts until `aclose`. It must be created on the event loop that runs them."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()
        self._failure: Exception | None = None
        self._must_stop = asyncio.Event()
        self._guarded: set[asyncio.Timeout] = set()

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Start a task. If it raises, that becomes the failure of the whole set."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._on_task_done)
        return task

    def fail_from_thread(self, failure: Exception) -> None:
        """Report a failure that another thread has noticed, such as the death of a rank."""
        self._loop.call_soon_threadsafe(self._fail, failure)

    def stop_from_thread(self) -> None:
        """Report that nothing has failed yet, but that a process is about to be killed."""
        self._loop.call_soon_threadsafe(self._must_stop.set)

    async def raise_on_failure(self) -> NoReturn:
        """Wait until the work cannot go on, and raise the reason."""
        await self._must_stop.wait()
        raise self._failure or Stopped("A trainer rank has reached its limit of processor time.")

    @asynccontextmanager
    async def unless_failed(self) -> AsyncIterator[None]:
        """Guard a wait that a failed task would never end. The wait is then interrupted, and raises the failure."""
        if self._failure:
            raise self._failure
        try:
            # A timeout without a deadline is asyncio's way to cancel one block, and not the whole task.
            async with asyncio.timeout(None) as scope:
                self._guarded.add(scope)
                try:
                    yield
                finally:
                    self._guarded.discard(scope)
        except TimeoutError:
            if self._failure:
                raise self._failure from self._failure.__cause__
            raise

    async def aclose(self) -> None:
        """End the tasks. Whatever is still waiting for one of them then raises."""
        self._fail(UserError("The session was closed before this call had finished."))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        failure = None if task.cancelled() else task.exception()
        if isinstance(failure, Exception):
            self._fail(failure)

    def _fail(self, failure: Exception) -> None:
        if self._failure:
            return
        self._failure = failure
        self._must_stop.set()
        for scope in self._guarded:
            scope.reschedule(self._loop.time())
