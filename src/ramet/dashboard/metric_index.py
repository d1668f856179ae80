"""Holds a run's `metrics.jsonl` in memory as one column for each key, and turns columns into series for charts."""

import math
from array import array
from typing import Any, NamedTuple

import numpy as np

from ramet.dashboard.files import Folder, LineIndex
from ramet.monitor.scores import upgrade_format_1_metrics

MAX_POINTS = 500
"""A longer series is sent to the page as this many buckets at most."""


class Column:
    """All values of one metric, in typed arrays that take 12 bytes for each point."""

    def __init__(self, is_gauge: bool) -> None:
        self.is_gauge = is_gauge
        """Whether the metric is sampled by time, and so has no steps."""
        self.x = array("f")
        """The step of each value or, for a gauge, the seconds since the run was created."""
        self.y = array("d")


class Points(NamedTuple):
    """A selection from a `Column`."""

    x: np.ndarray
    y: np.ndarray


class MetricIndex(LineIndex):
    """The index of `metrics.jsonl`, for a run that was created at the Unix time `created`."""

    def __init__(self, folder: Folder, created: float) -> None:
        self._created = created
        super().__init__(folder, "metrics.jsonl")

    def _clear(self) -> None:
        self.columns: dict[str, Column] = {}

    def _add(self, record: dict[str, Any], offset: int, length: int) -> None:
        step = record.pop("step")
        age = record.pop("time") - self._created
        x = age if step is None else float(step)
        for key, value in upgrade_format_1_metrics(record).items():
            if isinstance(value, int | float) and math.isfinite(value):
                column = self.columns.get(key)
                if column is None:
                    column = Column(is_gauge=step is None)
                    self.columns[key] = column
                column.x.append(x)
                column.y.append(value)

    def points(self, key: str, first_step: float = 0, last_step: float = math.inf) -> Points:
        """Return a metric's points from one step to another, inclusive. For a gauge, return all its points."""
        column = self.columns.get(key) or Column(is_gauge=False)
        x = np.array(column.x)
        y = np.array(column.y)
        if column.is_gauge:
            return Points(x, y)
        in_range = (first_step <= x) & (x <= last_step)
        return Points(x[in_range], y[in_range])

    def series(self, key: str, first_step: float, last_step: float) -> dict[str, Any]:
        """Return a metric's points for a chart, as `x`, `y` and the `last` value.

        A long series is cut into buckets. `y` then has their means, and `low` and `high` their extremes, so that no
        spike is hidden.
        """
        x, y = self.points(key, first_step, last_step)
        last = y[-1] if len(y) else None
        if len(y) <= MAX_POINTS:
            return {"last": last, "x": x.tolist(), "y": y.tolist()}
        starts = np.arange(0, len(y), math.ceil(len(y) / MAX_POINTS))
        ends = np.append(starts[1:], len(y))
        return {
            "last": last,
            "x": x[ends - 1].tolist(),
            "y": (np.add.reduceat(y, starts) / (ends - starts)).tolist(),
            "low": np.minimum.reduceat(y, starts).tolist(),
            "high": np.maximum.reduceat(y, starts).tolist(),
        }
