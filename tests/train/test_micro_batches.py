"""Micro-batches are shared out so that no rank waits long for another."""

import numpy as np
import pytest

from ramet.records import TARGET, Sample
from ramet.train.micro_batches import forest_cost, pack_for_ranks


@pytest.mark.parametrize(("ranks", "budget"), [(2, 100_000), (8, 100_000), (4, 4096)])
def test_ranks_get_about_the_same_compute(ranks, budget):
    rng = np.random.default_rng(0)
    samples = []
    for _ in range(32):
        prompt = rng.integers(1000, size=rng.integers(50, 300))
        for _ in range(8):
            tokens = np.concatenate([prompt, rng.integers(1000, size=rng.integers(20, 500))])
            targets = np.zeros(1, TARGET)
            targets["index"] = len(tokens) - 1
            samples.append(Sample(tokens, targets))
    forests = pack_for_ranks(samples, budget, ranks)
    assert len(forests) % ranks == 0
    assert max(len(forest.tokens) for forest in forests) <= budget
    # In each round, every rank takes one forest. The round lasts as long as its first forest, which is the costliest.
    waited_for = sum(map(forest_cost, forests[::ranks]))
    assert waited_for * ranks < 1.1 * sum(map(forest_cost, forests))
