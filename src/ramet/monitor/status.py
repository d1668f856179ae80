"""What a run is doing right now: its activity, who waits for whom, its gauges, and the episodes in flight.

What is done by the clock, and not by the step. It has a thread, so it goes on when the event loop is stuck.
"""

import logging
import shutil
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ramet.files.json_values import to_json_text
from ramet.records import Metrics, Watched
from ramet.rundir.episode_records import TokenTexts, episode_record
from ramet.system import clock

LIVE_FILE = "live.json"
MAX_RUNNING, MAX_CHARACTERS = 100, 1_000_000
"""The oldest episodes in flight are written out, up to either limit."""


class RunStatus:
    """The event loop changes it, and other threads read it."""

    def __init__(self) -> None:
        self.components: list[Watched] = []
        self.completed = 0
        self.total: int | None = None
        """Steps, or for an eval episodes."""
        self.activity, self._since = "starting", clock.now()

    def begin(self, activity: str) -> None:
        self.activity, self._since = activity, clock.now()

    @property
    def still_seconds(self) -> float:
        """Since anything last got done."""
        return clock.now() - max([self._since, *(part.moved for part in self.components)])

    def waits(self) -> list[str]:
        own = f"The launcher has been {self.activity} for {clock.now() - self._since:.0f} s."
        return [own, *(wait for part in self.components for wait in part.waits())]

    def gauges(self, run: Path) -> Metrics:
        import psutil  # which a dry run does without

        launcher = psutil.Process()
        return {
            **{key: value for part in self.components for key, value in part.gauges().items()},
            "system/launcher_memory_gb": launcher.memory_info().rss / 1e9,
            "system/free_memory_gb": psutil.virtual_memory().available / 1e9,
            "system/free_disk_gb": shutil.disk_usage(run).free / 1e9,
            "system/open_files": launcher.num_fds(),
        }

    def snapshot(self, token_texts: TokenTexts) -> dict[str, Any]:
        """The content of `live.json`."""
        running = [playing for part in self.components for playing in part.running()]
        records, room = [], MAX_CHARACTERS
        for group, episode, started in running[:MAX_RUNNING]:
            record = episode_record(None, group, episode, token_texts)
            records.append(record | {"outcome": "running", "seconds": round(clock.now() - started, 1)})
            if (room := room - len(to_json_text(record))) < 0:
                break
        return {
            "time": time.time(),
            "activity": self.activity,
            "completed": self.completed,
            "total": self.total,
            "still_seconds": self.still_seconds,
            "waits": self.waits(),
            "in_flight": len(running),
            "episodes": records,
        }


logger = logging.getLogger(__name__)

MAX_DELAY_SECONDS = 30
MAX_SHARE = 0.02
"""A chore that is slow is done less often, so that it takes no more than this of the launcher's time."""


class PeriodicTasks:
    def __init__(self) -> None:
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []

    def every(self, seconds: float, chore: Callable[[], None]) -> None:
        self._threads.append(threading.Thread(target=self._repeat, args=(seconds, chore), daemon=True))
        self._threads[-1].start()

    def close(self) -> None:
        self._closing.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, seconds: float, chore: Callable[[], None]) -> None:
        cost, failed = 0.0, False
        while not self._closing.wait(max(seconds, min(cost / MAX_SHARE, MAX_DELAY_SECONDS))):
            started = time.thread_time()
            try:
                chore()
            except Exception:
                if not failed:
                    logger.info("A monitor failed. The run goes on.", exc_info=True)
                failed = True
            cost = time.thread_time() - started
