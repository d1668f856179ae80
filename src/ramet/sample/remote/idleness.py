"""How long a pool of engines had too little to do."""

import time

BUSY_SHARE = 0.25
"""A step of a few requests takes about as long as one of many. Below this share of the peak, engines count as idle."""


class Idleness:
    def __init__(self) -> None:
        self._open = self._peak = 0
        self._total, self._since = 0.0, time.monotonic()

    @property
    def seconds(self) -> float:
        return self._total + (self._open <= BUSY_SHARE * self._peak) * (time.monotonic() - self._since)

    def count(self, requests: int) -> None:
        """Positive for those that open, and negative for those that close."""
        self._total, self._since = self.seconds, time.monotonic()
        self._open += requests
        self._peak = max(self._peak, self._open)

    def forget_peak(self) -> None:
        self.count(0)
        self._peak = self._open
