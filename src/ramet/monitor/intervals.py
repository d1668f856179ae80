"""The 95% interval of a mean, by Student's t."""

import math
from collections.abc import Sequence

import numpy as np

CONFIDENCE = 0.95


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """None for fewer than two values, which show no spread."""
    count = len(values)
    if count < 2:
        return None
    mean = math.fsum(values) / count
    variance = math.fsum((value - mean) ** 2 for value in values) / (count - 1)
    margin = critical_t(count - 1) * math.sqrt(variance / count)
    return mean - margin, mean + margin


def critical_t(freedom: int) -> float:
    """The t for which [-t, t] holds 95% of the distribution.

    Newton's method on the density's integral. That is concave, so from below the steps never overshoot.
    """
    peak = math.exp(math.lgamma((freedom + 1) / 2) - math.lgamma(freedom / 2)) / math.sqrt(freedom * math.pi)
    nodes, weights = np.polynomial.legendre.leggauss(48)  # on [-1, 1]
    t = 1.95
    for _ in range(12):
        points = t * np.append((nodes + 1) / 2, 1)
        density = peak * (1 + points**2 / freedom) ** (-(freedom + 1) / 2)
        t += float(CONFIDENCE - t * (weights @ density[:-1])) / float(2 * density[-1])
    return t
