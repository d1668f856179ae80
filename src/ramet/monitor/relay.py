"""Monitors outside the run directory's own files. Each has a thread, so one that fails or hangs never stops a run."""

import logging
import queue
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

logger = logging.getLogger(__name__)

MAX_BACKLOG = 10_000
CLOSE_SECONDS = 60

Line = dict[str, Any]
"""Of `metrics.jsonl`."""
Destination = AbstractContextManager[Callable[[Line], None]]


def values_of(line: Line) -> dict[str, float]:
    return {key: value for key, value in line.items() if key not in ("step", "time") and value is not None}


class Relay:
    def __init__(self, name: str, destination: Destination) -> None:
        self._name, self._destination = name, destination
        self._lines: queue.SimpleQueue[Line | None] = queue.SimpleQueue()
        self._warned: set[str] = set()
        self._thread = threading.Thread(target=self._pass_on, name=name, daemon=True)
        self._thread.start()

    def send(self, line: Line) -> None:
        if self._lines.qsize() >= MAX_BACKLOG:
            self._warn_once(f"is {MAX_BACKLOG:,} lines behind, and misses new ones")
        elif self._thread.is_alive():
            self._lines.put(line)

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._warn_once(f"has not finished in {CLOSE_SECONDS} s, and may lack the last lines")

    def _pass_on(self) -> None:
        try:
            with self._destination as write:
                while line := self._lines.get():
                    try:
                        write(line)
                    except Exception as error:
                        self._warn_once("did not take a line", error)
        except Exception as error:
            self._warn_once("has failed, and is left out", error)

    def _warn_once(self, what: str, error: Exception | None = None) -> None:
        if what not in self._warned:
            self._warned.add(what)
            cause = f" ({type(error).__name__}: {error})" if error else ""
            logger.warning("%s %s%s. metrics.jsonl has everything.", self._name, what, cause)
