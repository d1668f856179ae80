"""Runs a benchmark's child process and finds the peak memory of its whole process tree. Imports no torch."""

import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil

# Reading PSS walks a process's page tables, which takes tens of milliseconds at several GB and so slows the child.
# RSS is a counter and costs next to nothing, so it is polled often, and decides when PSS is worth reading.
POLL_SECONDS = 0.1
RSS_GROWTH = 1.01  # so the peak can read up to 1% low
PSS_SECONDS = 20.0
FIND_CHILDREN_SECONDS = 2.0


class PeakMemory:
    """The peak summed PSS of a process and its descendants, in which shared pages count once."""

    def __init__(self, pid: int) -> None:
        self.bytes = 0
        self._root = psutil.Process(pid)
        self._tree = [self._root]
        self._highest_rss = 0
        self._pss_due = self._search_due = 0.0

    def sample(self) -> None:
        if time.monotonic() >= self._search_due:
            with suppress(psutil.NoSuchProcess):
                self._tree = [self._root, *self._root.children(recursive=True)]
            self._search_due = time.monotonic() + FIND_CHILDREN_SECONDS
        rss = self._total(lambda process: process.memory_info().rss)
        if rss > self._highest_rss * RSS_GROWTH or time.monotonic() >= self._pss_due:
            self.bytes = max(self.bytes, self._total(lambda process: process.memory_full_info().pss))
            self._highest_rss = max(self._highest_rss, rss)
            self._pss_due = time.monotonic() + PSS_SECONDS

    def _total(self, size) -> int:
        total = 0
        for process in self._tree:
            with suppress(psutil.NoSuchProcess):
                total += size(process)
        return total


def run_for_peak_memory(command: list[str], log: Path) -> int:
    """Runs `command` to its end with its output in `log`, and returns its peak PSS in bytes. Exits if it fails."""
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as child:
        peak = PeakMemory(child.pid)
        try:
            while child.poll() is None:
                peak.sample()
                time.sleep(POLL_SECONDS)
        finally:
            child.terminate()  # does nothing unless we were interrupted
    if child.returncode != 0:
        tail = "\n".join(log.read_text().splitlines()[-30:])
        raise SystemExit(f"{tail}\n\n`{' '.join(command)}` exited with status {child.returncode}.")
    return peak.bytes
