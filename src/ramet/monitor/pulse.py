"""What is done by the clock, and not by the step. It has a thread, so it goes on when the event loop is stuck."""

import logging
import threading
import time
from collections.abc import Callable

logger = logging.getLogger(__name__)

MAX_DELAY_SECONDS = 30
MAX_SHARE = 0.02
"""A chore that is slow is done less often, so that it takes no more than this of the launcher's time."""


class Pulse:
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
