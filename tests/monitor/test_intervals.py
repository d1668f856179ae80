"""Intervals against SciPy's, and their coverage in seeded simulations."""

import numpy as np
import pytest
from scipy import stats

from ramet.monitor.intervals import RewardRange, mean_interval

TRIALS = 400
LEAST_COVERAGE = 0.95 - 2.5 * (0.95 * 0.05 / TRIALS) ** 0.5
"""A simulation of an exact interval falls below this once in 160 times."""


@pytest.mark.parametrize(("successes", "count"), [(19, 20), (0, 5), (5, 5), (4, 20), (1, 2), (333, 1000)])
def test_rewards_of_0_and_1_get_wilsons_interval(successes, count):
    expected = stats.binomtest(successes, count).proportion_ci(method="wilson")
    assert mean_interval([1] * successes + [0] * (count - successes), 0, 1) == pytest.approx(tuple(expected))


def test_a_large_sample_gets_about_students_interval():
    values = np.random.default_rng(0).beta(2, 5, 20_000)
    expected = np.array(stats.ttest_1samp(values, 0).confidence_interval())
    assert mean_interval(values, 0, 1) - values.mean() == pytest.approx(expected - values.mean(), rel=0.05)


def test_equal_values_leave_room_for_others():
    low, high = mean_interval([0.35] * 8, 0, 1)
    assert 0 < low < 0.35 < high < 1


def assert_covered(intervals, mean, lowest, highest):
    lows, highs = np.transpose(intervals)
    assert lowest <= lows.min() and highs.max() <= highest
    assert np.mean((lows <= mean) & (mean <= highs)) >= LEAST_COVERAGE


@pytest.mark.parametrize(
    ("sample", "tasks", "mean", "limits"),
    [
        pytest.param(lambda rng, n: rng.binomial(4, rng.beta(0.3, 2, n)) / 4, 20, 0.3 / 2.3, (0, 1), id="groups of 4"),
        pytest.param(lambda rng, n: rng.binomial(8, 0.97, n) / 8, 5, 0.97, (0, 1), id="nearly all right"),
        pytest.param(lambda rng, n: rng.beta(0.2, 3, n), 10, 0.2 / 3.2, (0, 1), id="skewed fractions"),
        pytest.param(lambda rng, n: 0.9 * (rng.random(n) > 0.1), 15, 0.81, (0, 1), id="often all equal"),
        pytest.param(lambda rng, n: rng.uniform(-5, -1, n), 10, -3, (-5, -1), id="negative"),
        pytest.param(lambda rng, n: -rng.exponential(1, n), 30, -1, (-np.inf, 0), id="unbounded"),
    ],
)
def test_an_interval_stays_in_the_range_and_covers_the_mean(sample, tasks, mean, limits):
    rng = np.random.default_rng(0)
    intervals = []
    for _ in range(TRIALS):
        values = sample(rng, tasks).tolist()
        rewards = RewardRange()
        rewards.include(values)
        intervals.append(mean_interval(values, *rewards.limits(with_floor=False)))
    assert_covered(intervals, mean, *limits)


@pytest.mark.parametrize(("tasks", "worse", "better"), [(5, 0.0, 0.3), (20, 0.0, 0.1), (50, 0.1, 0.2)])
def test_the_interval_of_paired_differences_covers_the_gain(tasks, worse, better):
    differences = np.random.default_rng(0).choice([-1, 0, 1], (TRIALS, tasks), p=[worse, 1 - worse - better, better])
    assert_covered([mean_interval(trial.tolist(), -1, 1) for trial in differences], better - worse, -1, 1)
