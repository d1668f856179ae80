"""Stops a command cleanly when a signal arrives, at a moment when its work can be saved.

A command marks the waits that may be interrupted with `Stop.unless_stopped`. Everything else, such as an optimizer
step or a save, runs to its end. A failure in another part of the run interrupts the command in the same way.
"""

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
"""With these signals, someone asks the command to end. Whoever asks twice does not want to wait for a save."""
STOP_NOTICES = signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU, signal.SIGALRM
"""These would end the process too. A terminal, a scheduler or the kernel sends them, and may do so repeatedly."""
ECHO_SECONDS = 0.05
"""A wrapper such as `timeout` passes one signal on twice. What arrives within this time counts as the same request."""


class Stopped(Exception):
    """Raised at a wait that a request to stop has interrupted."""


class Stop:
    """Handles signals for as long as it is entered.

    The first signal interrupts the current or the next interruptible wait. A second request ends the process at once.
    """

    def __init__(
        self, message: str = "Saving and stopping.", before_forced_exit: Callable[[], None] = lambda: None
    ) -> None:
        """`message` is printed when the first signal arrives."""
        self.requested = False
        self.failure: Exception | None = None
        self._message = message
        self._before_forced_exit = before_forced_exit
        self._has_had_request = False
        self._next_request_exits = False
        self._waiting: asyncio.Task[Any] | None = None
        self._previous_handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self  # Python lets only the main thread handle signals.
        for kind in (*STOP_REQUESTS, *STOP_NOTICES):
            # A signal that is ignored, as under `nohup`, or that the user's program handles, is left as it is.
            if kind in (signal.SIGINT, signal.SIGTERM) or signal.getsignal(kind) == signal.SIG_DFL:
                self._previous_handlers[kind] = signal.signal(kind, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        for kind, handler in self._previous_handlers.items():
            signal.signal(kind, handler)

    async def unless_stopped(self, work: Coroutine[Any, Any, T]) -> T:
        """Return the result of `work`. If a stop comes first, cancel the work and raise `Stopped` or the failure."""
        task = asyncio.create_task(work)
        self._waiting = task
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
        """Wait until the command is stopped, and raise as `unless_stopped` does."""
        await self.unless_stopped(asyncio.Event().wait())

    def request(self) -> None:
        """Ask the command to save and stop, as a signal does. Any thread may call this."""
        if not self.requested:  # A second cancellation would cut short the clean-up after the first.
            self.requested = True
            self._interrupt()

    def fail(self, failure: Exception) -> None:
        """Interrupt the command, and have it raise this failure. Any thread may call this."""
        self.failure = self.failure or failure
        self._interrupt()

    def _on_signal(self, number: int, _frame: object) -> None:
        if self._next_request_exits and number in STOP_REQUESTS:
            try:
                self._before_forced_exit()
            finally:
                os._exit(128 + number)
        if number in STOP_REQUESTS and not self._has_had_request:
            self._has_had_request = True
            self.request()
            time.sleep(ECHO_SECONDS)  # An echo of the signal runs this handler again during the sleep, to no effect.
            self._next_request_exits = True
            _print_from_handler(f"{self._message} A second signal stops at once.")
        elif not self.requested:
            self.request()
            _print_from_handler(self._message)

    def _interrupt(self) -> None:
        task = self._waiting
        if task:
            task.get_loop().call_soon_threadsafe(task.cancel)


def _print_from_handler(text: str) -> None:
    """Write to standard error directly. A signal may have interrupted a write to `sys.stderr`, which holds its lock."""
    with suppress(OSError):  # The terminal may be gone.
        os.write(2, f"\n{text}\n".encode())


def leave_signals_to_the_launcher() -> None:
    """Ignore the stop signals in a helper process. Slurm signals every process, and the launcher must save first."""
    for kind in (signal.SIGTERM, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(kind, signal.SIG_IGN)


def run_to_completion(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on a new event loop, even where this thread already runs one, as it does in a notebook."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        has_running_loop = False
    else:
        has_running_loop = True
    if not has_running_loop:
        return clock.run(work)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(clock.run, work).result()
