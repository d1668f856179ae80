"""A timeout or a miss is a member of its group, and never the better one."""

from dataclasses import replace

import pytest

from ramet.algorithms.config import GRPOConfig, HierarchicalGRPOConfig, LengthPenaltyConfig, RAEConfig
from ramet.algorithms.grpo import GRPO, RAE, HierarchicalGRPO, MaxRL
from ramet.orchestrate.config import CurriculumConfig
from ramet.orchestrate.mixture import Curriculum
from ramet.orchestrate.reward_floors import RewardFloors
from ramet.orchestrate.train_metrics import train_metrics
from tests.algorithms.groups import episode, group, seated
from tests.algorithms.test_advantages import custom

ALGORITHMS = {
    "grpo": lambda _: GRPO(GRPOConfig()),
    "std": lambda _: GRPO(GRPOConfig(scale="std", length_weighted_baseline=True)),
    "length penalty": lambda _: GRPO(GRPOConfig(length_penalty=LengthPenaltyConfig())),
    "max_rl": lambda _: MaxRL(),
    "rae": lambda _: RAE(RAEConfig(decay=0.5)),
    "hierarchical": lambda _: HierarchicalGRPO(HierarchicalGRPOConfig(episode_agents=["a", "b"])),
    "custom": lambda folder: custom(folder, "[e.reward - len(e.replies[-1].token_ids) for e in episodes]"),
}


def unfinished(finished, outcome="timeout"):
    return replace(finished, outcome=outcome, result=None)


def scored(*episodes, floors=None):
    floors = floors or RewardFloors()
    own = group(*episodes)
    floors.observe(own)
    floors.score_unfinished(own)
    return own


@pytest.mark.parametrize("outcome", ["timeout", "miss"])
async def test_it_is_trained_as_a_wrong_answer_and_an_error_is_left_out(outcome):
    own = scored(episode(1.0), episode(0.0), unfinished(episode(0.0), outcome), episode(None))
    samples = await GRPO(GRPOConfig()).samples([own])
    assert [sample.targets["advantage"][0] for sample in samples] == pytest.approx([2 / 3, -1 / 3, -1 / 3])


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("rewards", [(1.0, 0.0), (-1.0, -5.0), (-3.0, -3.0), (7.0, -2.0)])
@pytest.mark.parametrize("place", [0, 2])
async def test_it_never_has_the_higher_advantage(name, rewards, place, tmp_path):
    episodes = [episode(reward, 9) for reward in rewards]
    episodes.insert(place, unfinished(episode(0.0, 1)))  # It is the shortest.
    await ALGORITHMS[name](tmp_path).samples([scored(*episodes)])
    assert episodes[place].advantage == min(own.advantage for own in episodes) <= 0


@pytest.mark.parametrize("name", ALGORITHMS)
async def test_no_seat_gains_by_it(name, tmp_path):
    episodes = seated("x", a=5, b=-1), seated("y", a=4, b=-2), unfinished(seated("z", a=0, b=0))
    await ALGORITHMS[name](tmp_path).samples([scored(*episodes)])
    assert episodes[2].advantages.keys() == {"a", "b"}
    assert max(episodes[2].advantages.values()) <= min(min(own.advantages.values()) for own in episodes[:2])


def test_its_reward_is_the_lowest_of_the_run_even_after_a_resume():
    before = RewardFloors()
    before.observe(group(episode(-1.0), episode(-5.0)))
    floors = RewardFloors()
    floors.restore(**before.state())
    own = scored(episode(-1.0), unfinished(episode(0.0)), episode(None), episode(None), floors=floors)
    assert [episode.reward for episode in own.scored] == [-1, -5]
    metrics = train_metrics([own], 0, {"source": floors.rewards})
    assert (metrics["reward/mean"], metrics["reward/upper_bound"]) == (-16 / 4, -8 / 4)


def test_a_task_that_mostly_times_out_is_not_taken_for_an_easy_one():
    curriculum = Curriculum(CurriculumConfig(), seed=0)
    curriculum.observe(0, scored(episode(1.0), *(unfinished(episode(0.0)) for _ in range(3))))
    assert curriculum.rewards == {0: 0.25}
