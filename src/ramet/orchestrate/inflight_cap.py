"""How many episodes may run at a time: as many as the KV cache holds without preempting them."""

from ramet.orchestrate.config import ConcurrencyConfig
from ramet.records import Load

HIGH_USAGE, AIMED_USAGE = 0.8, 0.7
MAX_GROWTH = 0.2
"""Per turnover, which is as many finished episodes as the cap."""


class InflightCap:
    def __init__(self, config: ConcurrencyConfig) -> None:
        self._config = config
        self._cap = float(config.initial_inflight or config.max_inflight)
        self.load = Load(kv_usage=0.0, preemptions=0)

    @property
    def episodes(self) -> int:
        return int(self._cap)

    def note_finished(self) -> None:
        growth = 1 + MAX_GROWTH * max(0.0, 1 - self.load.kv_usage / HIGH_USAGE)
        self._cap = min(self._cap * growth ** (1 / self._cap), self._config.max_inflight)

    def observe(self, load: Load, inflight: int) -> None:
        preempted, self.load = load.preemptions > self.load.preemptions, load
        if inflight and (preempted or load.kv_usage > HIGH_USAGE):
            # A preemption shows that the cache was full, although it may have drained since.
            fitting = inflight * AIMED_USAGE / max(load.kv_usage, HIGH_USAGE)
            self._cap = max(min(self._cap, fitting), self._config.min_inflight)
