"""Where rewards are given by seat, each algorithm compares a seat with the right baseline."""

import pytest

from ramet.algorithms.config import GRPOConfig, HierarchicalGRPOConfig, RAEConfig
from ramet.algorithms.grpo import GRPO, RAE, HierarchicalGRPO
from tests.algorithms.groups import group, seated


async def advantages(algorithm, *episodes):
    samples = await algorithm.samples([group(*episodes)])
    by_seat = [advantage for episode in episodes for advantage in episode.advantages.values()]
    assert sorted(sample.targets["advantage"][0] for sample in samples) == pytest.approx(sorted(by_seat))
    return [episode.advantages for episode in episodes]


async def test_rae_reads_each_seats_average_before_it_updates_it():
    rae = RAE(RAEConfig(decay=0.5))
    assert await advantages(rae, seated(a=1, b=-1), seated(a=1, b=2)) == [{"a": 1, "b": -1}, {"a": 0.5, "b": 2.5}]
    assert await advantages(rae, seated(a=0)) == [{"a": -0.75}]
    assert rae.state == {"source": {"a": 0.375, "b": 0.75}}


async def test_hierarchical_grpo_compares_solvers_within_an_episode_and_proposers_across_them():
    algorithm = HierarchicalGRPO(HierarchicalGRPOConfig(episode_agents=["one", "two"]))
    episodes = seated("x", proposer=3, one=1, two=0), seated("y", proposer=1, one=7, two=7)
    expected = [{"proposer": 1, "one": 0.5, "two": -0.5}, {"proposer": -1, "one": 0, "two": 0}]
    assert await advantages(algorithm, *episodes) == expected


async def test_grpo_takes_one_mean_over_all_seats():
    episodes = seated(a=1, b=0), seated(a=1, b=2)
    assert await advantages(GRPO(GRPOConfig()), *episodes) == [{"a": 0, "b": -1}, {"a": 0, "b": 1}]
