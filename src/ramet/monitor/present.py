"""What a run is doing right now: its activity, who waits for whom, its gauges, and the episodes in flight."""

import shutil
import time
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path
from typing import Any

import psutil

from ramet.monitor.episode_records import episode_record
from ramet.records import Metrics, Watched

LIVE = "live.json"
MAX_RUNNING, MAX_TOKENS = 100, 100_000
"""The oldest episodes in flight are written out, up to either limit."""


class Present:
    """The event loop changes it, and other threads read it."""

    def __init__(self) -> None:
        self.parts: list[Watched] = []
        self.completed = 0
        self.total: int | None = None
        """Steps, or for an eval episodes."""
        self.activity, self._since = "starting", time.monotonic()

    def begin(self, activity: str) -> None:
        self.activity, self._since = activity, time.monotonic()

    @property
    def still_seconds(self) -> float:
        """Since anything last got done."""
        return time.monotonic() - max([self._since, *(part.moved for part in self.parts)])

    def waits(self) -> list[str]:
        own = f"The launcher has been {self.activity} for {time.monotonic() - self._since:.0f} s."
        return [own, *(wait for part in self.parts for wait in part.waits())]

    def gauges(self, run: Path) -> Metrics:
        launcher = psutil.Process()
        return {
            **{key: value for part in self.parts for key, value in part.gauges().items()},
            "system/launcher_memory_gb": launcher.memory_info().rss / 1e9,
            "system/free_memory_gb": psutil.virtual_memory().available / 1e9,
            "system/free_disk_gb": shutil.disk_usage(run).free / 1e9,
            "system/open_files": launcher.num_fds(),
        }

    def snapshot(self, token_text: Callable[[int], str]) -> dict[str, Any]:
        """The content of `live.json`."""
        running = [playing for part in self.parts for playing in part.running()]
        tokens = accumulate(episode.sampled_tokens for _, episode, _ in running[:MAX_RUNNING])
        shown = running[: 1 + sum(total <= MAX_TOKENS for total in tokens)][:MAX_RUNNING]
        records = [
            episode_record(None, group, episode, token_text)
            | {"outcome": "running", "seconds": round(time.monotonic() - started, 1)}
            for group, episode, started in shown
        ]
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
