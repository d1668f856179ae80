"""Running a command's coroutine, and stopping it on SIGINT or SIGTERM at a moment when it can be saved."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

T = TypeVar("T")


class Stopped(Exception):
    pass


class Stop:
    """The first signal interrupts the next wait that may be interrupted. The second ends the process at once."""

    def __init__(self, doing: str = "Saving and stopping.", last_act: Callable[[], None] = lambda: None) -> None:
        self.requested, self._doing, self._last_act = False, doing, last_act
        self.failure: Exception | None = None
        self._waiting: asyncio.Task[Any] | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._previous = {kind: signal.signal(kind, self._on_signal) for kind in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for kind, handler in self._previous.items():
            signal.signal(kind, handler)

    async def unless_stopped(self, work: Coroutine[Any, Any, T]) -> T:
        task = self._waiting = asyncio.create_task(work)
        if self.requested or self.failure:
            task.cancel()
        try:
            return await task
        except asyncio.CancelledError:
            if self.requested or self.failure:
                raise self.failure or Stopped from None
            raise
        finally:
            self._waiting = None

    async def wait(self) -> None:
        await self.unless_stopped(asyncio.Event().wait())

    def fail(self, failure: Exception) -> None:
        """From any thread: interrupt as a signal does, and raise this instead."""
        self.failure = self.failure or failure
        self._interrupt()

    def _on_signal(self, number: int, _frame: object) -> None:
        if self.requested:
            try:
                self._last_act()
            finally:
                os._exit(128 + number)
        self.requested = True
        with suppress(OSError):  # the terminal may be gone
            os.write(2, f"\n{self._doing} A second signal stops at once.\n".encode())
        self._interrupt()

    def _interrupt(self) -> None:
        if task := self._waiting:
            task.get_loop().call_soon_threadsafe(task.cancel)


def run_to_completion(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook, whose own loop is busy with our caller
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, work).result()
    return asyncio.run(work)
