"""The `Algorithm` interface, and the helpers with which algorithms build samples.

A *group* holds the episodes of one task. Each model call of an episode is a *turn*, and each agent in it is a *seat*.
Every trained turn becomes a `Sample` of its own: its prompt, its reply, and a target for each token of the reply. The
trainer later merges the prefixes that samples share, so nothing here has to stitch the turns of an episode together.
"""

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

_TOKEN_ARRAYS: WeakKeyDictionary[BackingStore[int], Ints] = WeakKeyDictionary()
"""A cache of each conversation's token ids as an array. An entry lasts as long as its episode."""


class Algorithm(ABC):
    """A rule that turns the groups of one training step into samples for the trainer."""

    def __init__(self) -> None:
        self.state: dict[str, Any] = {}
        """What the algorithm carries from step to step. It is saved in checkpoints, so it must be plain JSON."""

    @abstractmethod
    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        """Return the training samples for a step's groups.

        An episode that ended in an error has no reward, and must be left out. An unfinished episode is one that timed
        out, or whose reply an agent SDK could not use (a *miss*). It has already been given the lowest reward, unless
        the config says not to train on such episodes.
        """


@dataclass(frozen=True)
class Trajectory:
    """The policy's turns that earned one reward.

    That is a whole episode, or one seat of an episode whose rollout returned a reward for each seat.
    """

    episode: Episode
    seat: str
    reward: float
    turns: list[Turn]


def trajectories_of(group: Group) -> list[Trajectory]:
    """Return the trajectories of the group's episodes that have a reward. A seat with no trained turn has none."""
    trajectories = []
    for episode in group.scored:
        assert episode.reward is not None
        policy_turns = episode.own_turns
        if not episode.seat_rewards:
            trajectories.append(Trajectory(episode, DEFAULT_SEAT, episode.reward, policy_turns))
        for seat, reward in episode.seat_rewards.items():
            seat_turns = [turn for turn in policy_turns if turn.seat == seat]
            if any(turn.train for turn in seat_turns):
                trajectories.append(Trajectory(episode, seat, reward, seat_turns))
    return trajectories


def trained_turns(episodes: Iterable[Episode | Trajectory]) -> list[Turn]:
    """Return the turns of these episodes or trajectories that are marked for training."""
    return [turn for episode in episodes for turn in episode.turns if turn.train]


def assign_advantages(trajectories: Sequence[Trajectory], advantages: Sequence[float]) -> list[Sample]:
    """Return samples in which every token of each of one group's trajectories has that trajectory's advantage.

    The advantages are also recorded on the episodes, for logging.
    """
    pairs = list(zip(trajectories, advantages, strict=True))

    # An unfinished episode must never be preferred to a finished one. Its low reward does not guarantee that, because
    # it may be the shortest under a length penalty, or be compared with another baseline.
    finished_advantages = [advantage for trajectory, advantage in pairs if trajectory.episode.outcome == "ok"]
    unfinished_limit = min([0.0, *finished_advantages])

    samples = []
    for trajectory, advantage in pairs:
        if trajectory.episode.outcome != "ok":
            advantage = min(advantage, unfinished_limit)
        trajectory.episode.advantages[trajectory.seat] = advantage
        for turn in trained_turns([trajectory]):
            samples.append(turn_sample(turn, advantage=advantage, rl_weight=1))
    return samples


def turn_sample(turn: Turn, **target_fields: ArrayLike) -> Sample:
    """Return a sample that trains a turn's reply, after the exact prompt that it was sampled with."""
    return completion_sample(turn.request, turn.completion, **target_fields)


def completion_sample(request: Request, completion: Completion, **target_fields: ArrayLike) -> Sample:
    """Return a sample whose targets are the tokens of a completion.

    `target_fields` are fields of `records.TARGET`, each given once for all tokens or once per token. The temperature
    and the log-probabilities default to those that the tokens were sampled with.
    """
    defaults: dict[str, ArrayLike] = {"temperature": request.temperature, "logprob": completion.logprobs}
    prompt = request.shared_prompt_ids
    reply_positions = len(prompt) + np.arange(len(completion.token_ids))
    targets = targets_at(reply_positions, **(defaults | target_fields))
    token_ids = token_array(prompt, completion.token_ids)
    return Sample(token_ids, targets, completion.sampling_mask, completion.routes, request.images)


def token_array(prompt: Sequence[int], reply: list[int]) -> Ints:
    """Return the token ids of a prompt and its reply as an array.

    The turns of one conversation get views of a single array, so that memory does not grow with the square of the
    number of turns. That works wherever the next turn's prompt goes on with exactly this reply.
    """
    length = len(prompt) + len(reply)
    if not isinstance(prompt, SharedList) or prompt.store.items[len(prompt) : length] != reply:
        return np.array([*prompt, *reply], np.int64)
    store = prompt.store
    if store not in _TOKEN_ARRAYS or len(_TOKEN_ARRAYS[store]) < length:
        _TOKEN_ARRAYS[store] = np.array(store.items, np.int64)
    return _TOKEN_ARRAYS[store][:length]
