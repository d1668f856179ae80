"""What a run is doing right now, and the background threads that report it.

`RunStatus` knows the launcher's current activity, and asks the run's components (the rollout runner, the engine pool,
the trainer ranks) for theirs. The watchdog, the gauges and the dashboard's `live.json` all read it. They run as
`PeriodicTasks`, in threads, because they matter most when the event loop is stuck.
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

logger = logging.getLogger(__name__)

LIVE_FILE = "live.json"
# `live.json` holds the oldest running episodes, until it reaches one of these two limits.
MAX_LIVE_EPISODES = 100
MAX_LIVE_CHARACTERS = 1_000_000

MAX_CPU_SHARE = 0.02
"""A slow periodic task is run less often, so that it takes at most this share of the launcher's time."""
MAX_DELAY_SECONDS = 30
"""That rule never stretches a task's interval beyond this."""


class RunStatus:
    """The current activity and progress of a run. The event loop changes it, and other threads read it."""

    def __init__(self) -> None:
        self.components: list[Watched] = []
        self.completed = 0
        """How many steps are done, or episodes for an evaluation."""
        self.total: int | None = None
        """How many there will be, if that is known."""
        self.activity = "starting"
        """Words that complete the sentence "The launcher has been ...", such as "training step 3"."""
        self._activity_started = clock.now()

    def set_activity(self, activity: str) -> None:
        """Record that the launcher starts on something new, which counts as progress."""
        self.activity = activity
        self._activity_started = clock.now()

    @property
    def still_seconds(self) -> float:
        """The seconds since the launcher or any component last made progress."""
        progress_times = [component.moved for component in self.components]
        return clock.now() - max([self._activity_started, *progress_times])

    def waits(self) -> list[str]:
        """Return sentences that say what the launcher and each component are waiting for."""
        seconds = clock.now() - self._activity_started
        sentences = [f"The launcher has been {self.activity} for {seconds:.0f} s."]
        for component in self.components:
            sentences += component.waits()
        return sentences

    def gauges(self, run: Path) -> Metrics:
        """Read the metrics that are sampled by time and not by step. `run` is the run directory."""
        import psutil  # It is slow to import, and a dry run does not need it.

        gauges: Metrics = {}
        for component in self.components:
            gauges |= component.gauges()
        launcher = psutil.Process()
        return gauges | {
            "system/launcher_memory_gb": launcher.memory_info().rss / 1e9,
            "system/free_memory_gb": psutil.virtual_memory().available / 1e9,
            "system/free_disk_gb": shutil.disk_usage(run).free / 1e9,
            "system/open_files": launcher.num_fds(),
        }

    def snapshot(self, token_texts: TokenTexts) -> dict[str, Any]:
        """Return the content of `live.json`."""
        running = [entry for component in self.components for entry in component.running()]
        records = []
        characters = 0
        for group, episode, started in running[:MAX_LIVE_EPISODES]:
            record = episode_record(None, group, episode, token_texts)
            records.append(record | {"outcome": "running", "seconds": round(clock.now() - started, 1)})
            characters += len(to_json_text(record))
            if characters > MAX_LIVE_CHARACTERS:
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


class PeriodicTasks:
    """Runs functions at intervals, each in a thread of its own. A function that raises is logged once, and goes on."""

    def __init__(self) -> None:
        self._closing = threading.Event()
        self._threads: list[threading.Thread] = []

    def every(self, seconds: float, task: Callable[[], None]) -> None:
        """Call `task` every `seconds` until `close`. The first call comes after the first interval."""
        thread = threading.Thread(target=self._repeat, args=(seconds, task), daemon=True)
        self._threads.append(thread)
        thread.start()

    def close(self) -> None:
        """Stop all tasks, and wait for those that are in the middle of a call."""
        self._closing.set()
        for thread in self._threads:
            thread.join()

    def _repeat(self, seconds: float, task: Callable[[], None]) -> None:
        delay = seconds
        has_failed = False
        while not self._closing.wait(delay):
            started = time.thread_time()
            try:
                task()
            except Exception:
                if not has_failed:
                    logger.info("A monitor failed. The run goes on.", exc_info=True)
                has_failed = True
            cpu_seconds = time.thread_time() - started
            delay = max(seconds, min(cpu_seconds / MAX_CPU_SHARE, MAX_DELAY_SECONDS))
