"""GRPO, MaxRL and custom algorithms give the advantages that the manual's formulas say."""

import numpy as np
import pytest

from ramet.algorithms.config import CustomAlgorithmConfig, GRPOConfig, LengthPenaltyConfig
from ramet.algorithms.custom import CustomAlgorithm
from ramet.algorithms.grpo import GRPO, MaxRL
from ramet.errors import UserError
from tests.algorithms.groups import episode, group


async def advantages(algorithm, *episodes):
    """Return each episode's advantage in one group, after checking that all its tokens have that advantage."""
    samples = await algorithm.samples([group(*episodes)])
    on_tokens = [advantage for sample in samples for advantage in sample.targets["advantage"]]
    assert on_tokens == pytest.approx(
        [e.advantage for e in episodes if e.outcome == "ok" for _ in range(e.sampled_tokens)]
    )
    return [e.advantage for e in episodes]


def grpo(**options):
    return GRPO(GRPOConfig(**options))


async def test_an_error_is_left_out_of_its_group():
    assert await advantages(grpo(), episode(1.0), episode(0.0), episode(None)) == [0.5, -0.5, None]


@pytest.mark.parametrize("algorithm", [grpo(), grpo(length_weighted_baseline=True), grpo(scale="std"), MaxRL()])
@pytest.mark.parametrize(("reward", "count"), [(0.35, 8), (0.1, 3), (0.7, 1)])
async def test_equal_rewards_give_exactly_zero(algorithm, reward, count):
    assert await advantages(algorithm, *(episode(reward, n + 1) for n in range(count))) == [0] * count


@pytest.mark.parametrize("seed", range(12))
async def test_grpo_options_match_their_formulas(seed):
    rng = np.random.default_rng(seed)
    # The seed's bits choose the options, so that every combination of them is tried.
    penalty = seed % 2
    weighted = seed // 2 % 2
    scaled = seed // 4 % 2
    rewards = rng.normal(size=5)
    replies = [rng.integers(1, 9, rng.integers(1, 4)) for _ in range(5)]
    episodes = [episode(reward, *lengths) for reward, lengths in zip(rewards.tolist(), replies, strict=True)]
    output = np.array([sum(lengths) for lengths in replies])
    turns = np.array([len(lengths) for lengths in replies])
    inputs = 3 + 2 * (turns - 1)
    cost = 0.25 * output / output.max() + 0.1 * inputs / inputs.max() + 0.1 * turns / turns.max()
    rewards = rewards - penalty * abs(rewards.mean()) * cost
    expected = rewards - ((output * rewards).sum() / output.sum() if weighted else rewards.mean())
    expected /= rewards.std(ddof=1) + 1e-4 if scaled else 1
    algorithm = grpo(
        length_penalty=LengthPenaltyConfig() if penalty else None,
        length_weighted_baseline=bool(weighted),
        scale="std" if scaled else "none",
    )
    assert await advantages(algorithm, *episodes) == pytest.approx(expected.tolist())


async def test_prompt_aggregation_is_the_mean_of_the_groups_means():
    groups = [group(episode(1.0, 2), episode(0.0, 4)), group(episode(3.0, 9), episode(0.0, 1)), group(episode(1.0, 5))]
    targets = np.concatenate([sample.targets for sample in await grpo(loss_aggregation="prompt").samples(groups)])
    with_advantage = targets[targets["advantage"] != 0]
    expected = ((2 * 0.5 - 4 * 0.5) / 6 + (9 * 1.5 - 1.5) / 10) / 2
    assert (with_advantage["advantage"] * with_advantage["rl_weight"]).mean() == pytest.approx(expected)


async def test_max_rl_divides_by_a_positive_mean():
    assert await advantages(MaxRL(), *map(episode, [1.0, 0.0, 0.0, 0.0])) == [3, -1, -1, -1]
    assert await advantages(MaxRL(), *map(episode, [1.0, -2.0])) == [0, 0]
    assert await advantages(MaxRL(), *map(episode, [0.1, 0.2, -0.3])) == [0, 0, 0]


def custom(tmp_path, body, **kwargs):
    (tmp_path / "mine.py").write_text(f"def advantages(episodes, factor=1):\n    return {body}\n")
    return CustomAlgorithm(CustomAlgorithmConfig(import_path=f"{tmp_path}/mine.py:advantages", kwargs=kwargs))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("[factor * e.reward for e in episodes]", [[2, 2], [2], [6]]),
        ("[[len(r.token_ids) for r in e.replies] for e in episodes]", [[2, 2], [1], [1]]),
        ("[[[4, 5], 6], 7]", [[4, 5], [6], [7]]),
    ],
)
async def test_a_custom_algorithm_credits_episodes_replies_or_tokens(tmp_path, body, expected):
    samples = await custom(tmp_path, body, factor=2).samples([group(episode(1.0, 2, 1), episode(None), episode(3.0))])
    assert [sample.targets["advantage"].tolist() for sample in samples] == expected


@pytest.mark.parametrize(
    ("body", "cause"),
    [("1", "for 2 episodes"), ("[[1, 2], 1]", "for 1 replies"), ("[None, 1]", "finite"), ("1 / 0", "ZeroDivision")],
)
async def test_a_custom_algorithms_mistake_is_named(tmp_path, body, cause):
    with pytest.raises(UserError, match=cause):
        await custom(tmp_path, body).samples([group(episode(1.0), episode(0.0))])
