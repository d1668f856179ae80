"""`metrics.jsonl` as a column per key, at 12 bytes a value."""

import math
from array import array
from typing import Any

import numpy as np

from ramet.dashboard.files import Folder, LineIndex
from ramet.monitor.scores import upgrade_format_1_metrics

MAX_POINTS = 500


class Column:
    def __init__(self, gauge: bool) -> None:
        self.gauge = gauge
        self.places, self.values = array("f"), array("d")
        """A place is a step, or for a gauge the seconds since the run was created."""


class MetricIndex(LineIndex):
    def __init__(self, folder: Folder, created: float) -> None:
        self._created = created
        super().__init__(folder, "metrics.jsonl")

    def _clear(self) -> None:
        self.columns: dict[str, Column] = {}

    def _add(self, record: dict[str, Any], offset: int, length: int) -> None:
        step, age = record.pop("step"), record.pop("time") - self._created
        place = age if step is None else float(step)
        for key, value in upgrade_format_1_metrics(record).items():
            if isinstance(value, int | float) and math.isfinite(value):
                column = self.columns.get(key) or self.columns.setdefault(key, Column(step is None))
                column.places.append(place)
                column.values.append(value)

    def between(self, key: str, first: float, last: float) -> tuple[np.ndarray, np.ndarray]:
        """Places and values. A gauge has no steps to limit."""
        column = self.columns.get(key) or Column(False)
        places, values = np.array(column.places), np.array(column.values)
        wanted = column.gauge | ((first <= places) & (places <= last))
        return places[wanted], values[wanted]

    def series(self, key: str, first: float, last: float) -> dict[str, Any]:
        """A long one is cut into buckets. Each has its mean, and its extremes so that no spike is hidden."""
        places, values = self.between(key, first, last)
        series = {"last": values[-1] if len(values) else None}
        if len(values) <= MAX_POINTS:
            return series | {"x": places.tolist(), "y": values.tolist()}
        starts = np.arange(0, len(values), -(-len(values) // MAX_POINTS))
        ends = np.append(starts[1:], len(values))
        return series | {
            "x": places[ends - 1].tolist(),
            "y": (np.add.reduceat(values, starts) / (ends - starts)).tolist(),
            "low": np.minimum.reduceat(values, starts).tolist(),
            "high": np.maximum.reduceat(values, starts).tolist(),
        }
