"""Trying a request again, after a pause that grows."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 30.0
MAX_RETRY_AFTER_SECONDS = 3600.0


class Retriable(Exception):
    """A failure that is worth another try."""

    retry_after = 0.0
    """Seconds that the server asked us to wait."""


class Retrier:
    """Warns once of each kind of failure, with `prefix` before the failure's own words."""

    def __init__(self, max_retries: int, prefix: str = "") -> None:
        self._max_retries, self._prefix = max_retries, prefix
        self._causes_shown: set[type] = set()

    async def run(self, call: Callable[[], Awaitable[T]]) -> T:
        backoff = FIRST_BACKOFF_SECONDS
        for _ in range(self._max_retries):
            try:
                return await call()
            except Retriable as error:
                if type(error) not in self._causes_shown:
                    self._causes_shown.add(type(error))
                    why = f"{self._prefix}{error}"
                    logger.warning("%s\nThis request, and any more like it, will be tried again.", why)
                # The jitter keeps the requests that failed together from coming back together.
                pause = error.retry_after + backoff * random.uniform(0.5, 1)
            await asyncio.sleep(pause)
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
        return await call()


def is_retriable(status: int) -> bool:
    return status in (408, 429) or status >= 500


def seconds_to_wait(headers: Mapping[str, str]) -> float:
    """`Retry-After` holds seconds or a date."""
    retry_after = headers.get("Retry-After", "")
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0.0
