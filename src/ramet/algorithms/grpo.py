"""GRPO: an episode's advantage is its reward minus the mean of its group."""

import math

import numpy as np

from ramet.records import TARGET, Group, Sample, Turn


def grpo(group: Group) -> list[Sample]:
    """Sets each successful episode's advantage. Failed ones have left the group."""
    episodes = group.successful
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    samples = []
    for episode, reward in zip(episodes, rewards, strict=True):
        # The mean of differences, which is exactly 0 for equal rewards. A difference of means is not.
        episode.advantage = math.fsum(reward - other for other in rewards) / len(rewards)
        samples += [_sample(turn, episode.advantage) for turn in episode.turns if turn.train]
    return samples


def _sample(turn: Turn, advantage: float) -> Sample:
    """A turn's tokens under the prefix that they were sampled with. The forest merges the turns of an episode."""
    prompt, completion = turn.request.prompt_ids, turn.completion
    targets = np.zeros(len(completion.token_ids), TARGET)
    targets["index"] = len(prompt) + np.arange(len(targets))
    targets["temperature"], targets["logprob"] = turn.request.temperature, completion.logprobs
    targets["advantage"], targets["rl_weight"] = advantage, 1
    return Sample(np.array(prompt + completion.token_ids, np.int64), targets)
