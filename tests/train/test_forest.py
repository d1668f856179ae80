"""Packing samples into forests keeps every target, computes a shared prefix once, and keeps to the token budget."""

from collections import Counter

import numpy as np
import pytest

from ramet.records import TARGET, Sample
from ramet.train.forest import pack
from tests.samples import random_samples


def path_to(forest, node):
    """Return the tokens from a node's root down to the node."""
    return tuple(forest.tokens[key] for key in range(node + 1) if node < forest.ends[key])


def sample_with_last_target(tokens):
    targets = np.zeros(1, TARGET)
    targets["index"] = len(tokens) - 1
    return Sample(np.array(tokens), targets)


@pytest.mark.parametrize("budget", [1, 20, 45, 10_000])
@pytest.mark.parametrize("seed", range(10))
def test_every_target_appears_once_under_its_own_prefix(seed, budget):
    samples = random_samples(seed, count=20)
    forests = pack(samples, budget)
    expected = Counter()
    for sample in samples:
        expected.update(tuple(sample.token_ids[: index + 1]) for index in sample.targets["index"])
    packed = Counter(
        (*path_to(forest, node), token)
        for forest in forests
        for node, token in zip(forest.target_nodes, forest.target_tokens, strict=True)
    )
    assert packed == expected
    for forest in forests:
        paths = [path_to(forest, node) for node in range(len(forest.tokens))]
        assert len(set(paths)) == len(paths), "a prefix appears twice"
        assert [len(path) - 1 for path in paths] == forest.positions.tolist()
        assert len(paths) <= budget or len(paths[-1]) == len(paths), "only a single path may exceed the budget"


def test_the_order_of_samples_does_not_matter():
    samples = random_samples(0, count=30)
    for first, second in zip(pack(samples, 40), pack(samples[::-1], 40), strict=True):
        assert first.tokens.tolist() == second.tokens.tolist()
        assert first.targets.tobytes() == second.targets.tobytes()


def test_a_split_falls_between_groups_rather_than_inside_one():
    samples = [sample_with_last_target([group] * 50 + [reply] * 11) for group in (1, 2) for reply in range(10, 14)]
    assert [len(forest.tokens) for forest in pack(samples, 160)] == [90, 90]
