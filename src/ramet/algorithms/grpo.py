"""GRPO and its relatives: the algorithms whose advantage is a reward minus a baseline.

They differ in the baseline. `GRPO`, `Echo` and `MaxRL` use the mean reward of the group, which is the episodes of one
task. `RAE` and `HierarchicalGRPO` are for multi-agent episodes, in which some seats (agents) tend to get higher rewards
than others, so they keep a baseline for each seat. docs/algorithms.md has the formulas.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from statistics import fmean, stdev

import numpy as np

from ramet.algorithms.base import Algorithm, Trajectory, assign_advantages, token_array, trained_turns, trajectories_of
from ramet.algorithms.config import (
    EchoConfig,
    GroupBaselineConfig,
    HierarchicalGRPOConfig,
    LengthPenaltyConfig,
    RAEConfig,
)
from ramet.chat.renderer import Renderer
from ramet.records import Episode, Group, Sample, Turn, targets_at
from ramet.shared_lists import shared_prefix_length

STD_EPSILON = 1e-4
"""This is added to a group's standard deviation before dividing by it. TRL uses the same value."""


class GRPO(Algorithm):
    """Group Relative Policy Optimization, whose advantage is the reward minus the group's mean reward."""

    def __init__(self, config: GroupBaselineConfig) -> None:
        super().__init__()
        self._config = config

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        samples_by_group = []
        for group in groups:
            trajectories = trajectories_of(group)
            if trajectories:
                samples_by_group.append(assign_advantages(trajectories, self._advantages(trajectories)))
        if self._config.loss_aggregation == "prompt":
            _weigh_groups_equally(samples_by_group)
        return list(chain.from_iterable(samples_by_group))

    def _advantages(self, trajectories: list[Trajectory]) -> list[float]:
        """Return the advantage of each trajectory of one group."""
        config = self._config
        rewards = [trajectory.reward for trajectory in trajectories]
        if config.length_penalty:
            # The penalty scales with the absolute mean, because a negative mean must not turn it into a bonus.
            scale = abs(fmean(rewards))
            costs = _length_costs(config.length_penalty, trajectories)
            rewards = [reward - scale * cost for reward, cost in zip(rewards, costs, strict=True)]

        lengths = [_count_output_tokens(trajectory) for trajectory in trajectories]
        weights = lengths if config.length_weighted_baseline and any(lengths) else None
        advantages = _subtract_mean(rewards, weights)

        if config.scale == "std" and len(rewards) > 1:
            deviation = stdev(rewards) + STD_EPSILON
            return [advantage / deviation for advantage in advantages]
        return advantages


class Echo(GRPO):
    """GRPO, plus a cross-entropy loss that teaches the policy to predict the environment's messages."""

    def __init__(self, config: EchoConfig, renderer: Renderer) -> None:
        super().__init__(config)
        self._roles = config.roles
        self._renderer = renderer

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        echo_samples: list[Sample] = []
        for group in groups:
            for episode in group.scored:
                echo_samples += self._echo_samples(episode)
        return await super().samples(groups) + echo_samples

    def _echo_samples(self, episode: Episode) -> Iterator[Sample]:
        """Yield samples that train the messages which follow a seat's reply, in the first prompt that has them."""
        seats_that_replied: set[str] = set()
        seen_prompts: set[bytes] = set()
        for turn in trained_turns([episode]):
            prompt = token_array(turn.request.shared_prompt_ids, [])
            digest = hashlib.sha256(prompt.data).digest()
            if turn.seat in seats_that_replied and digest not in seen_prompts:
                for role, options in self._roles.items():
                    positions = self._renderer.latest_content_positions(turn, role)
                    if positions:
                        targets = targets_at(positions, temperature=1, ce_weight=options.alpha)
                        yield Sample(prompt, targets, routes=turn.completion.routes, images=turn.request.images)
            seats_that_replied.add(turn.seat)
            seen_prompts.add(digest)


class MaxRL(Algorithm):
    """An algorithm whose advantage is (reward - mean) / mean, which gives more weight to tasks that are rarely solved.

    A group whose mean reward is not positive gives no signal.
    """

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        samples = []
        for group in groups:
            trajectories = trajectories_of(group)
            if not trajectories:
                continue
            rewards = [trajectory.reward for trajectory in trajectories]
            mean = fmean(rewards)
            # A mean that is positive only through rounding, like that of 0.1, 0.2 and -0.3, must count as 0.
            if mean > 1e-9 * max(map(abs, rewards)):
                advantages = [difference / mean for difference in _subtract_mean(rewards)]
            else:
                advantages = [0.0] * len(rewards)
            samples += assign_advantages(trajectories, advantages)
        return samples


class RAE(Algorithm):
    """Role-conditioned advantage estimation, whose baseline is a moving average of rewards for each source and seat."""

    def __init__(self, config: RAEConfig) -> None:
        super().__init__()
        self._decay = config.decay

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        samples = []
        for group in groups:
            baselines = self.state.setdefault(group.source, {})
            trajectories = trajectories_of(group)
            advantages = []
            for trajectory in trajectories:
                baseline = baselines.get(trajectory.seat, 0.0)
                advantages.append(trajectory.reward - baseline)
                baselines[trajectory.seat] = self._decay * baseline + (1 - self._decay) * trajectory.reward
            samples += assign_advantages(trajectories, advantages)
        return samples


class HierarchicalGRPO(Algorithm):
    """GRPO in which each trajectory is compared only with its peers.

    The seats in `episode_agents` are compared with each other within their episode, such as several solvers of one
    proposed problem. Every other seat is compared with the same seat in the group's other episodes.
    """

    def __init__(self, config: HierarchicalGRPOConfig) -> None:
        super().__init__()
        self._episode_agents = set(config.episode_agents)

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        samples = []
        for group in groups:
            trajectories = []
            advantages = []
            for peers in self._split_into_peers(group):
                trajectories += peers
                advantages += _subtract_mean([trajectory.reward for trajectory in peers])
            samples += assign_advantages(trajectories, advantages)
        return samples

    def _split_into_peers(self, group: Group) -> list[list[Trajectory]]:
        """Split a group's trajectories into the sets that share a baseline."""
        peers: dict[tuple[str, str], list[Trajectory]] = defaultdict(list)
        for trajectory in trajectories_of(group):
            if trajectory.seat in self._episode_agents:
                peers["episode", trajectory.episode.id].append(trajectory)
            else:
                peers["seat", trajectory.seat].append(trajectory)
        return list(peers.values())


def _subtract_mean(rewards: Sequence[float], weights: Sequence[int] | None = None) -> list[float]:
    """Return each reward minus the mean of all of them, which may be a weighted mean.

    This averages the differences instead of subtracting the average, so that equal rewards give exactly 0.
    """
    weights = weights or [1] * len(rewards)
    total_weight = sum(weights)
    centred = []
    for reward in rewards:
        differences = (weight * (reward - other) for other, weight in zip(rewards, weights, strict=True))
        centred.append(math.fsum(differences) / total_weight)
    return centred


def _weigh_groups_equally(samples_by_group: list[list[Sample]]) -> None:
    """Rescale the samples' loss weights in place, so that every group counts equally however many tokens it has.

    The loss is later divided by the number of tokens that have an advantage. With these weights, that mean over tokens
    equals the mean over groups of each group's mean.
    """
    token_counts = []
    for samples in samples_by_group:
        token_counts.append(sum(int(np.count_nonzero(sample.targets["advantage"])) for sample in samples))
    counts_with_signal = [count for count in token_counts if count]
    mean_count = fmean(counts_with_signal) if counts_with_signal else 0.0
    for samples, count in zip(samples_by_group, token_counts, strict=True):
        for sample in samples:
            sample.targets["rl_weight"] *= mean_count / max(count, 1)


def _length_costs(config: LengthPenaltyConfig, trajectories: Sequence[Trajectory]) -> list[float]:
    """Return each trajectory's length cost: a weighted sum of three counts, each relative to the group's largest."""
    terms = [
        (config.num_output_tokens_weight, [_count_output_tokens(trajectory) for trajectory in trajectories]),
        (config.num_input_tokens_weight, [_count_input_tokens(trajectory) for trajectory in trajectories]),
        (config.num_turns_weight, [len(trajectory.turns) for trajectory in trajectories]),
    ]
    costs = []
    for index in range(len(trajectories)):
        costs.append(sum(weight * counts[index] / max(1, *counts) for weight, counts in terms))
    return costs


def _count_output_tokens(trajectory: Trajectory) -> int:
    return sum(turn.completion_tokens for turn in trajectory.turns)


def _count_input_tokens(trajectory: Trajectory) -> int:
    """Count the tokens of the first prompt, and the tokens that each later prompt adds to the turn before it."""
    if not trajectory.turns:
        return 0
    count = len(trajectory.turns[0].request.shared_prompt_ids)
    for previous, turn in pairwise(trajectory.turns):
        count += len(turn.request.shared_prompt_ids) - _count_repeated_tokens(previous, turn)
    return count


def _count_repeated_tokens(previous: Turn, turn: Turn) -> int:
    """Count the tokens at the start of a turn's prompt that repeat the previous turn's prompt and reply."""
    previous_prompt = previous.request.shared_prompt_ids
    prompt = turn.request.shared_prompt_ids
    # Tokens that the two prompts store together are equal, so only the rest has to be compared.
    count = shared_prefix_length(previous_prompt, prompt)
    previous_rest = chain(previous_prompt[count:], previous.completion.token_ids)
    for previous_token, token in zip(previous_rest, prompt[count:], strict=False):
        if previous_token != token:
            break
        count += 1
    return count
