"""The clock of every timeout. It is monotonic, and it stands still while the launcher is suspended.

No signal announces a SIGSTOP, a frozen container or a machine's sleep, so a thread looks at the time every tick.
A long gap between two ticks in which the process used no processor time was a suspension.
A launcher that is merely busy does use processor time, even where it keeps that thread waiting for the GIL.

An event loop that `run` starts reads this clock, and so do `asyncio.timeout` and the HTTP clients on that loop.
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
"""This much of any gap between two ticks counts, so that a late tick is not taken for a suspension."""

# The launcher publishes two doubles for its workers, which Ctrl-Z does not reach.
_SUSPENDED = 0  # The seconds that it has spent suspended.
_LIMIT = 1  # The time at which the workers' clocks stop unless it ticks again.
_PAGE_BYTES = 16


class _OwnClock:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # A signal handler may ask for the time too.
        self._ticker: threading.Thread | None = None
        self._last_tick = time.monotonic()
        self._processor_time = time.process_time()
        self._suspended = 0.0
        self._file: IO[bytes] | None = None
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
            return moment - self._suspended

    def descriptor(self) -> int:
        self.now()
        with self._lock:
            if self._file is None:
                file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  # It lives as long as the process.
                file.write(bytes(_PAGE_BYTES))
                self._page = memoryview(mmap.mmap(file.fileno(), _PAGE_BYTES)).cast("d")
                self._file = file
                self._tick(time.monotonic())
            return self._file.fileno()

    def _keep_ticking(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            self.now()

    def _tick(self, moment: float) -> None:
        processor_time = time.process_time()
        busy = processor_time - self._processor_time
        self._suspended += max(0.0, moment - self._last_tick - busy - SLACK_SECONDS)
        self._last_tick = moment
        self._processor_time = processor_time
        self._page[_SUSPENDED] = self._suspended
        self._page[_LIMIT] = moment - self._suspended + SLACK_SECONDS


class _LaunchersClock:
    """The launcher's clock, as a worker reads it."""

    def __init__(self, descriptor: int) -> None:
        self._page = memoryview(mmap.mmap(descriptor, _PAGE_BYTES, access=mmap.ACCESS_READ)).cast("d")
        self.stops_with_the_launcher = True

    def now(self) -> float:
        limit = self._page[_LIMIT]  # It is written last, so it is read first.
        moment = time.monotonic() - self._page[_SUSPENDED]
        return min(moment, limit) if self.stops_with_the_launcher else moment


_own = _OwnClock()
_launchers: _LaunchersClock | None = None


def now() -> float:
    """Return the time in seconds. As with `time.monotonic`, only differences have a meaning."""
    return (_launchers or _own).now()


def shared_descriptor() -> int:
    """Return a file descriptor that a child process can give to `follow_launcher`."""
    return _own.descriptor()


def follow_launcher(inherited: int) -> None:
    """Read the launcher's clock in this process, so that the timeouts in the user's code wait for it too."""
    global _launchers
    _launchers = _LaunchersClock(inherited)
    os.close(inherited)


def stop_following_launcher() -> None:
    """Go on without the launcher, which has hung up and may never tick again."""
    if _launchers:
        _launchers.stops_with_the_launcher = False


class _EventLoop(asyncio.SelectorEventLoop):
    def time(self) -> float:
        return now()


def run(work: Coroutine[Any, Any, T]) -> T:
    """Do what `asyncio.run` does, on a loop that reads this clock."""
    with asyncio.Runner(loop_factory=_new_loop) as runner:
        try:
            return runner.run(work)
        finally:
            asyncio.set_event_loop(None)


def _new_loop() -> asyncio.AbstractEventLoop:
    loop = _EventLoop()
    asyncio.set_event_loop(loop)  # Python 3.11 attaches the watcher of child processes here.
    return loop


def _start_afresh() -> None:
    """A forked child has lost the thread, and must not write to its parent's page."""
    global _own
    _own = _OwnClock()


os.register_at_fork(after_in_child=_start_afresh)
