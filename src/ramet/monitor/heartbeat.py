"""A GET as the run makes progress, for a service that raises an alarm when they stop."""

import logging
import math
import threading
import time

import httpx

logger = logging.getLogger(__name__)

MIN_SECONDS = 30.0
TIMEOUT_SECONDS = 10.0
THREAD = "heartbeat"

logging.getLogger("httpx").addFilter(lambda record: record.threadName != THREAD)  # it logs each URL


class Heartbeat:
    def __init__(self, url: str) -> None:
        self._url, self._last, self._failing = url, -math.inf, False
        self._in_flight = threading.Lock()

    def beat(self) -> None:
        if time.monotonic() - self._last >= MIN_SECONDS and self._in_flight.acquire(blocking=False):
            self._last = time.monotonic()
            threading.Thread(target=self._send, name=THREAD, daemon=True).start()

    def _send(self) -> None:
        """The URL is a secret, and httpx's errors may quote it."""
        try:
            with httpx.stream("GET", self._url, timeout=TIMEOUT_SECONDS, follow_redirects=True) as response:
                failure = f"status {response.status_code}" if response.is_error else ""
        except Exception as error:
            failure = type(error).__name__
        if failure and not self._failing:
            logger.warning("The heartbeat did not get through (%s). The run goes on.", failure)
        self._failing = bool(failure)
        self._in_flight.release()
