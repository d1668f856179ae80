"""Runs a benchmark's child process, and finds the peak memory of that process and all its descendants.

Memory is PSS, the proportional set size, in which a page that several processes share counts once between them.
This module does not import torch, since a parent that shares torch's pages would lower its children's PSS.
"""

import subprocess
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

# Reading PSS walks a process's page tables, which takes tens of milliseconds at several GB and so slows the child.
# RSS is a counter and costs next to nothing, so it is polled often, and decides when PSS is worth reading.
POLL_SECONDS = 0.1
RSS_GROWTH = 1.01
"""PSS is read when RSS has grown by this factor, so the peak can read up to 1% low."""
PSS_SECONDS = 20.0
"""PSS is also read at this interval, whatever RSS does."""
FIND_CHILDREN_SECONDS = 2.0


class PeakMemory:
    """The peak of the summed PSS of a process and its descendants. Call `poll` for as long as they run."""

    def __init__(self, pid: int) -> None:
        self.bytes = 0
        self._root = psutil.Process(pid)
        self._tree = [self._root]
        self._highest_rss = 0
        self._pss_due_at = 0.0
        self._search_due_at = 0.0

    def poll(self) -> None:
        if time.monotonic() >= self._search_due_at:
            with suppress(psutil.NoSuchProcess):
                self._tree = [self._root, *self._root.children(recursive=True)]
            self._search_due_at = time.monotonic() + FIND_CHILDREN_SECONDS
        rss = self._total(lambda process: process.memory_info().rss)
        if rss > self._highest_rss * RSS_GROWTH or time.monotonic() >= self._pss_due_at:
            pss = self._total(lambda process: process.memory_full_info().pss)
            self.bytes = max(self.bytes, pss)
            self._highest_rss = max(self._highest_rss, rss)
            self._pss_due_at = time.monotonic() + PSS_SECONDS

    def _total(self, size_of: Callable[[psutil.Process], int]) -> int:
        total = 0
        for process in self._tree:
            with suppress(psutil.NoSuchProcess):
                total += size_of(process)
        return total


def run_for_peak_memory(command: list[str], log: Path) -> int:
    """Run `command` with its output in `log`, and return its peak PSS in bytes. If it fails, end the benchmark."""
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT) as child:
        peak = PeakMemory(child.pid)
        try:
            while child.poll() is None:
                peak.poll()
                time.sleep(POLL_SECONDS)
        finally:
            child.terminate()  # This does nothing unless the benchmark was interrupted.
    if child.returncode != 0:
        tail = "\n".join(log.read_text().splitlines()[-30:])
        raise SystemExit(f"{tail}\n\n`{' '.join(command)}` exited with status {child.returncode}.")
    return peak.bytes


def memory_status_bytes(pid: int, field: str) -> int:
    """Return a size that Linux keeps for a process: `VmRSS` for its resident memory, or `VmHWM` for the peak of that.

    A process that has ended and has not been waited for has no sizes, and gives 0.
    """
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith(f"{field}:"):
            return 1024 * int(line.split()[1])
    return 0
