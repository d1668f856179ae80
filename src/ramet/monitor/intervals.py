"""The 95% confidence interval of a mean reward, and the range of rewards that it has to stay in.

Environments declare no range for their rewards, so `RewardRange` infers one from the rewards seen. That range also
decides what an episode without a reward counts as. `mean_interval` is Wilson's score interval, extended from rewards of
0 and 1 to any rewards within a range.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95
MIN_TASKS_FOR_AN_OBSERVED_RANGE = 10
"""With fewer tasks, the lowest and the highest reward say too little about the true range to bound an interval."""

Interval = tuple[float, float]
"""A lower and an upper end."""


@dataclass
class RewardRange:
    """The lowest and the highest reward seen so far, and what they imply about the rewards that are possible."""

    lowest: float = math.inf
    highest: float = -math.inf

    def include(self, rewards: Iterable[float]) -> None:
        """Widen the range to cover these rewards."""
        for reward in rewards:
            self.lowest = min(self.lowest, reward)
            self.highest = max(self.highest, reward)

    @property
    def extremes(self) -> list[float]:
        """The list `[lowest, highest]`, or an empty list before the first reward."""
        return [self.lowest, self.highest] if self.lowest <= self.highest else []

    @property
    def is_unit(self) -> bool:
        """Whether all rewards so far lie between 0 and 1. If so, 0 to 1 is taken to be their true range."""
        return self.lowest >= 0 and self.highest <= 1

    @property
    def floor(self) -> float:
        """The reward that a timeout or an unusable reply counts as, and the least that an error might have got."""
        return min(0.0, self.lowest)

    @property
    def ceiling(self) -> float:
        """The most that an episode which ended in an error might have got."""
        return max(1.0, self.highest) if self._assumes_range else self.highest

    def limits(self, with_floor: bool) -> Interval:
        """Return the range that an interval must stay in. `with_floor` says that some episodes count as the floor."""
        low = self.floor if with_floor or self._assumes_range else self.lowest
        return low, self.ceiling

    def supports_interval(self, tasks: int) -> bool:
        """Return whether an interval over this many tasks can stay within the range and still cover the true mean."""
        return self.is_unit or tasks >= MIN_TASKS_FOR_AN_OBSERVED_RANGE

    @property
    def _assumes_range(self) -> bool:
        """Whether the range is widened to cover 0 and 1, because the rewards lie between those, or are all equal."""
        return self.is_unit or self.lowest == self.highest


def mean_interval(values: Sequence[float], low: float, high: float) -> Interval | None:
    """Return the 95% interval of the mean of values that lie from `low` to `high`, or None for fewer than two values.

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
    mean = min(max(math.fsum(values) / count, low), high)  # Rounding must not push the mean out of the range.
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


def _margin(distance: float, variance: float, scale: float) -> float:
    """Return how far the interval reaches towards an end of the range that is `distance` away from the mean.

    Moving a share w of the weight to that end shifts the mean by m = w distance, and makes the variance
    (1 - w) variance + w (1 - w) distance². The margin is the m whose square is `scale` times that new variance, which
    is a root of a quadratic.
    """
    if distance == 0:
        return 0.0
    linear = scale * (distance - variance / distance)
    return (linear + math.sqrt(linear**2 + 4 * (1 + scale) * scale * variance)) / (2 * (1 + scale))
