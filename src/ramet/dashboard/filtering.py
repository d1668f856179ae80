"""The one filter of episodes, as every view sends it."""

import math
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel, Field, NonNegativeInt

from ramet.monitor.episode_records import Record

_SEARCHED = "id", "task_id", "messages", "error", "cause", "info"


class Filter(BaseModel):
    kind: str = ""
    source: str = ""
    outcome: str = ""
    step_min: float = -math.inf
    step_max: float = math.inf
    reward_min: float = -math.inf
    reward_max: float = math.inf
    text: str = ""
    sort: str = Field("-step", pattern="^-?(step|reward|advantage|tokens|seconds)$")
    upto: NonNegativeInt | None = None
    """Only the first so many episodes of the file, so that pages do not shift while it grows."""

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        ranges = {"step": (self.step_min, self.step_max), "reward": (self.reward_min, self.reward_max)}
        return {name: ends for name, ends in ranges.items() if ends != (-math.inf, math.inf)}

    def admits_running(self, record: Record) -> bool:
        """Such an episode has no step and no reward yet."""
        words = all(getattr(self, name) in ("", record[name]) for name in ("kind", "source", "outcome"))
        return words and not self.ranges and holds_text(record, self.text.lower())


def holds_text(record: Record, lower_case: str) -> bool:
    return any(lower_case in text.lower() for text in _texts([record.get(field) for field in _SEARCHED]))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _texts([item for key, item in value.items() if key not in ("role", "type", "image_url")])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)
