"""An episode that timed out or was a miss is trained with its group, and is never preferred to a finished one."""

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
    """Return a group in which the unfinished episodes have been given their reward, as in a training step."""
    floors = floors or RewardFloors()
    mixed_group = group(*episodes)
    floors.observe(mixed_group)
    floors.score_unfinished(mixed_group)
    return mixed_group


@pytest.mark.parametrize("outcome", ["timeout", "miss"])
async def test_an_unfinished_episode_is_trained_as_a_wrong_answer_and_an_error_is_left_out(outcome):
    mixed_group = scored(episode(1.0), episode(0.0), unfinished(episode(0.0), outcome), episode(None))
    samples = await GRPO(GRPOConfig()).samples([mixed_group])
    assert [sample.targets["advantage"][0] for sample in samples] == pytest.approx([2 / 3, -1 / 3, -1 / 3])


@pytest.mark.parametrize("name", ALGORITHMS)
@pytest.mark.parametrize("rewards", [(1.0, 0.0), (-1.0, -5.0), (-3.0, -3.0), (7.0, -2.0)])
@pytest.mark.parametrize("place", [0, 2])
async def test_an_unfinished_episode_never_has_the_higher_advantage(name, rewards, place, tmp_path):
    episodes = [episode(reward, 9) for reward in rewards]
    episodes.insert(place, unfinished(episode(0.0, 1)))  # It is the shortest.
    await ALGORITHMS[name](tmp_path).samples([scored(*episodes)])
    assert episodes[place].advantage == min(member.advantage for member in episodes) <= 0


@pytest.mark.parametrize("name", ALGORITHMS)
async def test_no_seat_gains_from_an_unfinished_episode(name, tmp_path):
    episodes = seated("x", a=5, b=-1), seated("y", a=4, b=-2), unfinished(seated("z", a=0, b=0))
    await ALGORITHMS[name](tmp_path).samples([scored(*episodes)])
    assert episodes[2].advantages.keys() == {"a", "b"}
    assert max(episodes[2].advantages.values()) <= min(min(other.advantages.values()) for other in episodes[:2])


def test_an_unfinished_episode_gets_the_lowest_reward_of_the_run_even_after_a_resume():
    before = RewardFloors()
    before.observe(group(episode(-1.0), episode(-5.0)))
    floors = RewardFloors()
    floors.restore(**before.state())
    mixed_group = scored(episode(-1.0), unfinished(episode(0.0)), episode(None), episode(None), floors=floors)
    assert [episode.reward for episode in mixed_group.scored] == [-1, -5]
    metrics = train_metrics([mixed_group], 0, {"source": floors.rewards})
    assert (metrics["reward/mean"], metrics["reward/upper_bound"]) == (-16 / 4, -8 / 4)


def test_a_task_that_mostly_times_out_is_not_taken_for_an_easy_one():
    curriculum = Curriculum(CurriculumConfig(), seed=0)
    curriculum.observe(0, scored(episode(1.0), *(unfinished(episode(0.0)) for _ in range(3))))
    assert curriculum.rewards == {0: 0.25}
