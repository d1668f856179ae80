"""Algorithms whose baseline is the group's mean reward.

GRPO, and learning to predict what the environment answers.

Baselines for episodes with several agents, whose seats need not be equally well paid.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise, takewhile
from operator import eq
from statistics import fmean, stdev

from ramet.algorithms.base import Algorithm, Trajectory, credit, token_array, trajectories_of
from ramet.algorithms.config import (
    EchoConfig,
    GroupBaselineConfig,
    HierarchicalGRPOConfig,
    LengthPenaltyConfig,
    RAEConfig,
)
from ramet.chat.renderer import Renderer
from ramet.records import Episode, Group, Sample, targets_at
from ramet.shared_lists import shared_prefix_length

STD_EPSILON = 1e-4  # TRL's


class GRPO(Algorithm):
    def __init__(self, config: GroupBaselineConfig) -> None:
        super().__init__()
        self._config = config

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        by_group = [credit(played, self._advantages(played)) for group in groups if (played := trajectories_of(group))]
        if self._config.loss_aggregation == "prompt":
            _weigh_groups_alike(by_group)
        return [sample for samples in by_group for sample in samples]

    def _advantages(self, played: list[Trajectory]) -> list[float]:
        config, rewards = self._config, [trajectory.reward for trajectory in played]
        if config.length_penalty:
            # The mean's size, since a negative mean must not reward length.
            size, costs = abs(fmean(rewards)), _length_costs(config.length_penalty, played)
            rewards = [reward - size * cost for reward, cost in zip(rewards, costs, strict=True)]
        lengths = [_output_tokens(trajectory) for trajectory in played]
        advantages = centred(rewards, lengths if config.length_weighted_baseline and any(lengths) else None)
        if config.scale == "std" and len(rewards) > 1:
            deviation = stdev(rewards) + STD_EPSILON
            return [advantage / deviation for advantage in advantages]
        return advantages


class MaxRL(Algorithm):
    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        samples = []
        for played in filter(None, map(trajectories_of, groups)):
            mean = fmean(rewards := [trajectory.reward for trajectory in played])
            positive = mean > 1e-9 * max(map(abs, rewards))  # and not just by rounding, as for 0.1, 0.2 and -0.3
            samples += credit(played, [gap / mean if positive else 0.0 for gap in centred(rewards)])
        return samples


def centred(rewards: Sequence[float], weights: Sequence[int] | None = None) -> list[float]:
    """Each reward minus the mean. As a mean of differences it is exactly 0 for equal rewards."""
    weights = weights or [1] * len(rewards)
    return [
        math.fsum(weight * (reward - other) for other, weight in zip(rewards, weights, strict=True)) / sum(weights)
        for reward in rewards
    ]


def _length_costs(config: LengthPenaltyConfig, played: Sequence[Trajectory]) -> list[float]:
    terms = [
        (config.num_output_tokens_weight, [_output_tokens(trajectory) for trajectory in played]),
        (config.num_input_tokens_weight, [_input_tokens(trajectory) for trajectory in played]),
        (config.num_turns_weight, [len(trajectory.turns) for trajectory in played]),
    ]
    return [sum(weight * counts[n] / max(1, *counts) for weight, counts in terms) for n in range(len(played))]


def _output_tokens(trajectory: Trajectory) -> int:
    return sum(turn.completion_tokens for turn in trajectory.turns)


def _input_tokens(trajectory: Trajectory) -> int:
    """What each prompt adds to the turn before it."""
    count = sum(len(turn.request.shared_prompt_ids) for turn in trajectory.turns[:1])
    for before, turn in pairwise(trajectory.turns):
        earlier = before.request.shared_prompt_ids
        prompt = turn.request.shared_prompt_ids
        known = shared_prefix_length(earlier, prompt)
        equal = map(eq, chain(earlier[known:], before.completion.token_ids), prompt[known:])
        count += len(prompt) - known - sum(takewhile(bool, equal))
    return count


def _weigh_groups_alike(by_group: list[list[Sample]]) -> None:
    """The trainer divides by the count of tokens with an advantage. This makes that a mean of the groups' means."""
    counts = [sum(int((sample.targets["advantage"] != 0).sum()) for sample in samples) for samples in by_group]
    mean_count = fmean([count for count in counts if count] or [0])
    for samples, count in zip(by_group, counts, strict=True):
        for sample in samples:
            sample.targets["rl_weight"] *= mean_count / max(count, 1)


class Echo(GRPO):
    def __init__(self, config: EchoConfig, renderer: Renderer) -> None:
        super().__init__(config)
        self._roles, self._renderer = config.roles, renderer

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        echoes = [sample for group in groups for episode in group.scored for sample in self._echoes(episode)]
        return await super().samples(groups) + echoes

    def _echoes(self, episode: Episode) -> Iterator[Sample]:
        """The messages since the seat's last reply, in the prompt that first showed them."""
        replied: set[str] = set()
        seen: set[bytes] = set()
        for turn in (turn for turn in episode.turns if turn.train):
            prompt = token_array(turn.request.shared_prompt_ids, [])
            digest = hashlib.sha256(prompt.data).digest()
            if turn.seat in replied and digest not in seen:
                for role, options in self._roles.items():
                    if indices := self._renderer.latest_content_positions(turn, role):
                        targets = targets_at(indices, temperature=1, ce_weight=options.alpha)
                        yield Sample(prompt, targets, None, turn.completion.routes, turn.request.images)
            replied.add(turn.seat)
            seen.add(digest)


class RAE(Algorithm):
    """The baseline is a moving average per source and seat."""

    def __init__(self, config: RAEConfig) -> None:
        super().__init__()
        self._decay = config.decay

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        samples = []
        for group in groups:
            baselines = self.state.setdefault(group.source, {})
            played = trajectories_of(group)
            advantages = []
            for trajectory in played:
                baseline = baselines.get(trajectory.seat, 0.0)
                advantages.append(trajectory.reward - baseline)
                baselines[trajectory.seat] = self._decay * baseline + (1 - self._decay) * trajectory.reward
            samples += credit(played, advantages)
        return samples


class HierarchicalGRPO(Algorithm):
    """The seats in `episode_agents` are compared with each other in their episode, and any other with itself."""

    def __init__(self, config: HierarchicalGRPOConfig) -> None:
        super().__init__()
        self._episode_agents = set(config.episode_agents)

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        samples = []
        for played in map(trajectories_of, groups):
            peers: dict[tuple[str, str], list[Trajectory]] = defaultdict(list)
            for trajectory in played:
                among = (
                    ("episode", trajectory.episode.id)
                    if trajectory.seat in self._episode_agents
                    else ("seat", trajectory.seat)
                )
                peers[among].append(trajectory)
            in_order = [trajectory for own in peers.values() for trajectory in own]
            advantages = [
                advantage for own in peers.values() for advantage in centred([trajectory.reward for trajectory in own])
            ]
            samples += credit(in_order, advantages)
        return samples
