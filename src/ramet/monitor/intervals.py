"""The 95% interval of a mean of bounded values: Wilson's score interval, for values between the two ends as well.

What an episode that has no reward counts as. Environments declare no range, so it follows from the rewards seen.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95

Interval = tuple[float, float]


def mean_interval(values: Sequence[float], low: float, high: float) -> Interval | None:
    """Return the interval of the mean of values from `low` to `high`, or None for fewer than two values.

    Wilson's interval holds every mean from which the observed one is within z standard errors, where the variance is
    the one that goes with that mean. Here that is the variance of the sample after some of its weight has moved to an
    end of the range. So the interval allows for a rare extreme value that the sample lacks, and stays in the range.

    If all values are at the ends, as 0 and 1 are, this is exactly Wilson's interval. For other values the variance does
    not follow from the mean. It is estimated, so Student's t takes the place of z.
    """
    from scipy import stats  # It takes a second to import.

    count = len(values)
    if count < 2:
        return None
    mean = min(max(math.fsum(values) / count, low), high)
    squares = math.fsum((value - mean) ** 2 for value in values)
    level = (1 + CONFIDENCE) / 2
    if all(value in (low, high) for value in values):
        variance = squares / count
        quantile = float(stats.norm.ppf(level))
    else:
        variance = squares / (count - 1)
        quantile = float(stats.t.ppf(level, count - 1))
    scale = quantile**2 / count
    return (
        max(low, mean - _margin(mean - low, variance, scale)),
        min(high, mean + _margin(high - mean, variance, scale)),
    )


def _margin(room: float, variance: float, scale: float) -> float:
    """Return how far the interval reaches towards an end of the range that is `room` away from the mean.

    Moving a share w of the weight to that end shifts the mean by m = w room, and makes the variance
    (1 - w) variance + w (1 - w) room². The margin is the m whose square is `scale` times that, a root of a quadratic.
    """
    if room == 0:
        return 0.0
    linear = scale * (room - variance / room)
    return (linear + math.sqrt(linear**2 + 4 * (1 + scale) * scale * variance)) / (2 * (1 + scale))


MIN_TASKS_FOR_AN_OBSERVED_RANGE = 10
"""Among fewer tasks, the lowest and the highest reward say too little about the range to bound an interval."""


@dataclass
class RewardRange:
    """The lowest and the highest reward so far."""

    lowest: float = math.inf
    highest: float = -math.inf

    def include(self, rewards: Iterable[float]) -> None:
        for reward in rewards:
            self.lowest = min(self.lowest, reward)
            self.highest = max(self.highest, reward)

    @property
    def extremes(self) -> list[float]:
        """Both of them, or nothing before the first reward."""
        return [self.lowest, self.highest] if self.lowest <= self.highest else []

    @property
    def is_unit(self) -> bool:
        """Whether all rewards are from 0 to 1. That is then taken to be their whole range."""
        return self.lowest >= 0 and self.highest <= 1

    @property
    def floor(self) -> float:
        """The reward of a timeout or a miss, and the least that an error might have got."""
        return min(0.0, self.lowest)

    @property
    def ceiling(self) -> float:
        """The most that an error might have got."""
        return max(1.0, self.highest) if self._shows_no_range else self.highest

    def limits(self, with_floor: bool) -> Interval:
        """Return the range that an interval stays in. `with_floor` says that some episodes count as the floor."""
        return self.floor if with_floor or self._shows_no_range else self.lowest, self.ceiling

    def supports_interval(self, tasks: int) -> bool:
        """Whether an interval over this many tasks can stay within the range, and still have its coverage."""
        return self.is_unit or tasks >= MIN_TASKS_FOR_AN_OBSERVED_RANGE

    @property
    def _shows_no_range(self) -> bool:
        return self.is_unit or self.lowest == self.highest
