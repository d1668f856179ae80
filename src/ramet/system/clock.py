"""A monotonic clock that stands still while the run is suspended. Every timeout in ramet reads it.

With an ordinary clock, a run that is paused by Ctrl-Z, a frozen container or a laptop's sleep would find all its
timeouts expired when it wakes up. No signal announces such a suspension, so a thread reads the time ten times a second.
A long gap between two of these ticks in which the process used no CPU time was a suspension, and is subtracted. A
process that is merely busy does use CPU time, even while it keeps the ticking thread waiting for the GIL.

The launcher (the process that the user started) owns the clock. Ctrl-Z does not reach environment workers, which
are in a process group of their own, so they read the launcher's clock through shared memory: see `follow_launcher`.

An event loop that `run` starts reads this clock, and therefore so do `asyncio.timeout` and the HTTP clients on it.
"""

import asyncio
import mmap
import os
import tempfile
import threading
import time
from collections.abc import Coroutine
from typing import IO, Any, TypeVar

T = TypeVar("T")

TICK_SECONDS = 0.1
SLACK_SECONDS = 0.3
"""This much of any gap between two ticks counts as running time, so that a late tick is not taken for a suspension."""

# The shared page holds two doubles, at these indices.
_SUSPENDED = 0  # The seconds that the launcher has spent suspended so far.
_LIMIT = 1  # The time at which the workers' clocks stop, unless the launcher ticks again.
_PAGE_BYTES = 16


class _LocalClock:
    """The clock of a process that detects its own suspensions."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # It is reentrant because a signal handler may ask for the time too.
        self._ticker: threading.Thread | None = None
        self._last_tick = time.monotonic()
        self._cpu_time_at_last_tick = time.process_time()
        self._suspended_seconds = 0.0
        self._shared_file: IO[bytes] | None = None
        self._page = memoryview(bytearray(_PAGE_BYTES)).cast("d")

    def now(self) -> float:
        with self._lock:
            moment = time.monotonic()
            if self._ticker is None:
                self._last_tick = moment
                self._ticker = threading.Thread(target=self._keep_ticking, name="clock", daemon=True)
                self._ticker.start()
            if moment - self._last_tick >= TICK_SECONDS:
                self._tick(moment)
            return moment - self._suspended_seconds

    def shared_descriptor(self) -> int:
        """Move the page into a file that other processes can map, and return that file's descriptor."""
        self.now()  # This starts the ticking thread.
        with self._lock:
            if self._shared_file is None:
                file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # It lives as long as the process.
                file.write(bytes(_PAGE_BYTES))
                self._page = memoryview(mmap.mmap(file.fileno(), _PAGE_BYTES)).cast("d")
                self._shared_file = file
                self._tick(time.monotonic())
            return self._shared_file.fileno()

    def _keep_ticking(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            self.now()

    def _tick(self, moment: float) -> None:
        """Count the idle part of the gap since the last tick as suspended, and publish the result."""
        cpu_time = time.process_time()
        busy_seconds = cpu_time - self._cpu_time_at_last_tick
        self._suspended_seconds += max(0.0, moment - self._last_tick - busy_seconds - SLACK_SECONDS)
        self._last_tick = moment
        self._cpu_time_at_last_tick = cpu_time
        self._page[_SUSPENDED] = self._suspended_seconds
        self._page[_LIMIT] = moment - self._suspended_seconds + SLACK_SECONDS


class _LauncherClock:
    """The launcher's clock, as a worker reads it from the shared page."""

    def __init__(self, descriptor: int) -> None:
        self._page = memoryview(mmap.mmap(descriptor, _PAGE_BYTES, access=mmap.ACCESS_READ)).cast("d")
        self.stops_with_launcher = True

    def now(self) -> float:
        limit = self._page[_LIMIT]  # The launcher writes the limit last, so it is read first.
        moment = time.monotonic() - self._page[_SUSPENDED]
        return min(moment, limit) if self.stops_with_launcher else moment


_local_clock = _LocalClock()
_launcher_clock: _LauncherClock | None = None


def now() -> float:
    """Return the time in seconds. As with `time.monotonic`, only differences have a meaning."""
    return (_launcher_clock or _local_clock).now()


def shared_descriptor() -> int:
    """Return a file descriptor that a child process can inherit and pass to `follow_launcher`."""
    return _local_clock.shared_descriptor()


def follow_launcher(inherited: int) -> None:
    """Use the launcher's clock in this worker, so that timeouts in the user's code pause with the launcher too.

    `inherited` is the descriptor that `shared_descriptor` returned in the launcher. It is closed here.
    """
    global _launcher_clock
    _launcher_clock = _LauncherClock(inherited)
    os.close(inherited)


def stop_following_launcher() -> None:
    """Let this worker's clock run on by itself, because the launcher has disconnected and may never tick again."""
    if _launcher_clock:
        _launcher_clock.stops_with_launcher = False


class _EventLoop(asyncio.SelectorEventLoop):
    """An event loop whose timers read this module's clock."""

    def time(self) -> float:
        return now()


def run(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine as `asyncio.run` does, on an event loop that reads this clock."""
    with asyncio.Runner(loop_factory=_new_loop) as runner:
        try:
            return runner.run(work)
        finally:
            asyncio.set_event_loop(None)


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = _EventLoop()
    asyncio.set_event_loop(loop)  # Python 3.11 attaches its watcher of child processes in this call.
    return loop


def _reset_after_fork() -> None:
    """Give a forked child a new clock. It has lost the ticking thread, and must not write to its parent's page."""
    global _local_clock
    _local_clock = _LocalClock()


os.register_at_fork(after_in_child=_reset_after_fork)
