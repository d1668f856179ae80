"""Running a command's coroutine, and stopping it on a signal at a moment when it can be saved."""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self, TypeVar

from ramet.system import clock

T = TypeVar("T")

STOP_REQUESTS = signal.SIGINT, signal.SIGTERM, signal.SIGQUIT
"""Someone asks for the end. Whoever asks twice does not want to wait."""
STOP_NOTICES = signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM
"""These would end the process too. They come from a terminal, a scheduler or the kernel, which may repeat them."""
ECHO_SECONDS = 0.05
"""A wrapper such as `timeout` passes one signal on twice. What arrives within this time is the same request."""


class Stopped(Exception):
    pass


class Stop:
    """The first signal interrupts the next wait that may be interrupted. A second request ends the process at once."""

    def __init__(self, doing: str = "Saving and stopping.", last_act: Callable[[], None] = lambda: None) -> None:
        self.requested = False
        self._doing = doing
        self._last_act = last_act
        self._was_asked = False
        self._next_ends_at_once = False
        self.failure: Exception | None = None
        self._waiting: asyncio.Task[Any] | None = None
        self._previous: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for kind in (*STOP_REQUESTS, *STOP_NOTICES):
                # One that is ignored, as under `nohup`, or that the user's program handles, would not end us.
                if kind in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(kind) == signal.SIG_DFL:
                    self._previous[kind] = signal.signal(kind, self._on_signal)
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
            self.raise_if_stopped()
            raise
        finally:
            self._waiting = None

    def raise_if_stopped(self) -> None:
        if self.requested or self.failure:
            raise self.failure or Stopped from None

    async def wait(self) -> None:
        await self.unless_stopped(asyncio.Event().wait())

    def fail(self, failure: Exception) -> None:
        """From any thread: interrupt as a signal does, and raise this instead."""
        self.failure = self.failure or failure
        self._interrupt()

    def request(self) -> None:
        """From any thread: save and stop."""
        if not self.requested:  # A second cancellation would cut the clean-up after the first short.
            self.requested = True
            self._interrupt()

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._next_ends_at_once and number in STOP_REQUESTS:
            try:
                self._last_act()
            finally:
                os._exit(128 + number)
        if number in STOP_REQUESTS and not self._was_asked:
            self._was_asked = True
            self.request()
            time.sleep(ECHO_SECONDS)  # An echo runs this handler again, inside the sleep.
            self._next_ends_at_once = True
            _announce(f"{self._doing} A second signal stops at once.")
        elif not self.requested:
            self.request()
            _announce(self._doing)

    def _interrupt(self) -> None:
        if task := self._waiting:
            task.get_loop().call_soon_threadsafe(task.cancel)


def _announce(text: str) -> None:
    """A signal handler must not use `sys.stderr`, since it may have interrupted a write to it."""
    with suppress(OSError):  # The terminal may be gone.
        os.write(2, f"\n{text}\n".encode())


def leave_signals_to_the_launcher() -> None:
    """For a process that serves a run. Slurm and `pkill` signal every process, and the launcher wants to save first."""
    for kind in (signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(kind, signal.SIG_IGN)


def run_to_completion(work: Coroutine[Any, Any, T]) -> T:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:  # a notebook, whose own loop is busy with our caller
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(clock.run, work).result()
    return clock.run(work)
