"""Sends a GET request as the run makes progress, to an uptime service that raises an alarm when the requests stop.

Whoever has the URL can silence the alarm, so it is treated as a secret, and never logged.
"""

import logging
import math
import threading
import time

import httpx

logger = logging.getLogger(__name__)

MIN_SECONDS = 30.0
"""The shortest time between two requests."""
TIMEOUT_SECONDS = 10.0
_THREAD_NAME = "heartbeat"

# httpx logs the URL of every request.
logging.getLogger("httpx").addFilter(lambda record: record.threadName != _THREAD_NAME)


class Heartbeat:
    """Sends requests to one URL from a background thread, so that a slow or broken service never delays the run."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._last_sent = -math.inf
        self._is_failing = False
        self._in_flight = threading.Lock()

    def send(self) -> None:
        """Start a request, unless the previous one is too recent or has not ended yet."""
        if time.monotonic() - self._last_sent < MIN_SECONDS:
            return
        if self._in_flight.acquire(blocking=False):
            self._last_sent = time.monotonic()
            threading.Thread(target=self._request, name=_THREAD_NAME, daemon=True).start()

    def _request(self) -> None:
        """Make the request, and warn at the first of a series of failures."""
        try:
            with httpx.stream("GET", self._url, timeout=TIMEOUT_SECONDS, follow_redirects=True) as response:
                failure = f"status {response.status_code}" if response.is_error else ""
        except Exception as error:
            failure = type(error).__name__  # The error's message may quote the URL.
        if failure and not self._is_failing:
            logger.warning("The heartbeat did not get through (%s). The run goes on.", failure)
        self._is_failing = bool(failure)
        self._in_flight.release()
