"""What every algorithm builds on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from ramet.records import TARGET, Episode, Group, Sample, Turn


class Algorithm(ABC):
    @abstractmethod
    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        """From a step's groups. Episodes that failed have left their group."""


def trained_turns(episodes: Sequence[Episode]) -> list[Turn]:
    return [turn for episode in episodes for turn in episode.turns if turn.train]


def turn_sample(turn: Turn, **fields: ArrayLike) -> Sample:
    """A turn's tokens under the prefix that they were sampled with. The forest merges the turns of an episode."""
    prompt, completion = turn.request.prompt_ids, turn.completion
    targets = np.zeros(len(completion.token_ids), TARGET)
    targets["index"] = len(prompt) + np.arange(len(targets))
    targets["temperature"], targets["logprob"] = turn.request.temperature, completion.logprobs
    for name, value in fields.items():
        targets[name] = value
    return Sample(np.array(prompt + completion.token_ids, np.int64), targets, completion.kept)


def credit(episodes: Sequence[Episode], advantages: Sequence[float]) -> list[Sample]:
    """Give each episode's tokens its advantage."""
    samples = []
    for episode, advantage in zip(episodes, advantages, strict=True):
        episode.advantage = advantage
        samples += [turn_sample(turn, advantage=advantage, rl_weight=1) for turn in trained_turns([episode])]
    return samples
