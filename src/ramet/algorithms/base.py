"""What every algorithm builds on."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike

from ramet.records import Completion, Episode, Group, Ints, Request, Sample, Turn, targets_at
from ramet.rollouts import DEFAULT_SEAT
from ramet.shared_lists import BackingStore, SharedList

_ARRAYS: WeakKeyDictionary[BackingStore[int], Ints] = WeakKeyDictionary()
"""The ids of a conversation as an array, for as long as its episode is kept."""


class Algorithm(ABC):
    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        """JSON, which is checkpointed."""

    @abstractmethod
    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        """From a step's groups. Errors have left their group, and timeouts and misses have the lowest reward."""


@dataclass(frozen=True)
class Trajectory:
    """The policy's turns that one reward is for: a whole episode, or a seat of it where rewards go by seat."""

    episode: Episode
    seat: str
    reward: float
    turns: list[Turn]


def trajectories_of(group: Group) -> list[Trajectory]:
    found = []
    for episode in group.scored:
        assert episode.reward is not None
        own = episode.own_turns
        if not (rewards := episode.seat_rewards):
            found.append(Trajectory(episode, DEFAULT_SEAT, episode.reward, own))
        for seat, reward in rewards.items():
            if any(turn.train for turn in own if turn.seat == seat):
                found.append(Trajectory(episode, seat, reward, [turn for turn in own if turn.seat == seat]))
    return found


def trained_turns(owners: Iterable[Episode | Trajectory]) -> list[Turn]:
    return [turn for owner in owners for turn in owner.turns if turn.train]


def turn_sample(turn: Turn, **fields: ArrayLike) -> Sample:
    """A turn's tokens under the prefix that they were sampled with. The forest merges the turns of an episode."""
    return completion_sample(turn.request, turn.completion, **fields)


def completion_sample(request: Request, completion: Completion, **fields: ArrayLike) -> Sample:
    sampled: dict[str, ArrayLike] = {"temperature": request.temperature, "logprob": completion.logprobs}
    prompt = request.shared_prompt_ids
    targets = targets_at(len(prompt) + np.arange(len(completion.token_ids)), **sampled | fields)
    tokens = token_array(prompt, completion.token_ids)
    return Sample(tokens, targets, completion.sampling_mask, completion.routes, request.images)


def token_array(prompt: Sequence[int], reply: list[int]) -> Ints:
    """Return the ids of a prompt and its reply. The turns of one conversation get views of one array."""
    length = len(prompt) + len(reply)
    if not isinstance(prompt, SharedList) or prompt.store.items[len(prompt) : length] != reply:
        return np.array([*prompt, *reply], np.int64)
    if prompt.store not in _ARRAYS or len(_ARRAYS[prompt.store]) < length:
        _ARRAYS[prompt.store] = np.array(prompt.store.items, np.int64)
    return _ARRAYS[prompt.store][:length]


def credit(played: Sequence[Trajectory], advantages: Sequence[float]) -> list[Sample]:
    """Give the tokens of each play of one group their advantage.

    An unfinished episode gets no more than any finished one. Its low reward alone does not see to that, since it may be
    the shortest under a length penalty, or meet another baseline.
    """
    pairs = list(zip(played, advantages, strict=True))
    lowest = min([0.0, *(advantage for trajectory, advantage in pairs if trajectory.episode.outcome == "ok")])
    samples = []
    for trajectory, advantage in pairs:
        if trajectory.episode.outcome != "ok":
            advantage = min(advantage, lowest)
        trajectory.episode.advantages[trajectory.seat] = advantage
        samples += [turn_sample(turn, advantage=advantage, rl_weight=1) for turn in trained_turns([trajectory])]
    return samples
