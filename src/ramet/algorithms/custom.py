"""Advantages from the user's function."""

import inspect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from ramet.algorithms.base import Algorithm, turn_sample
from ramet.algorithms.config import CustomAlgorithmConfig
from ramet.errors import UserError
from ramet.records import Episode, Group, Sample
from ramet.system.user_code import import_object, user_traceback


class CustomAlgorithm(Algorithm):
    def __init__(self, config: CustomAlgorithmConfig) -> None:
        super().__init__()
        self._config, self._function = config, import_object(config.import_path)

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        samples = []
        for group in groups:
            if group.successful:
                samples += await self._group_samples(group)
        return samples

    async def _group_samples(self, group: Group) -> list[Sample]:
        samples = []
        episodes = group.successful
        advantages = self._each(await self._call(group), len(episodes), "episodes", spread=False)
        for episode, advantage in zip(episodes, advantages, strict=True):
            samples += self._credit(episode, advantage)
        # The function is not shown a timeout or a miss, which has no result of the rollout's and may have no reply.
        lowest = min([0.0, *(advantage for episode in episodes for advantage in episode.advantages.values())])
        for episode in group.scored:
            if episode.outcome != "ok":
                samples += self._credit(episode, lowest)
        return samples

    async def _call(self, group: Group) -> Any:
        try:
            returned = self._function([e.transcript(group.task) for e in group.successful], **self._config.kwargs)
            return await returned if inspect.isawaitable(returned) else returned
        except Exception as error:
            raise UserError(f"The algorithm {self._config.import_path} failed:\n{user_traceback(error)}") from None

    def _credit(self, episode: Episode, advantage: Any) -> list[Sample]:
        samples, turns = [], episode.own_turns
        by_seat: dict[str, list[float]] = defaultdict(list)
        for turn, of_turn in zip(turns, self._each(advantage, len(turns), "replies"), strict=True):
            of_tokens = self._each(of_turn, len(turn.completion.token_ids), "tokens")
            if not all(hasattr(value, "__float__") and np.isfinite(float(value)) for value in of_tokens):
                raise UserError(f"{self._config.import_path} returned {of_turn!r:.80}. Advantages are finite numbers.")
            if turn.train:
                samples.append(turn_sample(turn, advantage=of_tokens, rl_weight=1))
                by_seat[turn.seat] += of_tokens
        episode.advantages = {seat: float(np.mean(values)) for seat, values in by_seat.items()}
        return samples

    def _each(self, value: Any, count: int, things: str, spread: bool = True) -> list[Any]:
        """One value for each of `count` things. With `spread`, a single one stands for all."""
        value = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(value, list | tuple) and spread:
            return [value] * count
        if not isinstance(value, list | tuple) or len(value) != count:
            raise UserError(f"{self._config.import_path} returned {value!r:.80} for {count} {things}.")
        return list(value)
