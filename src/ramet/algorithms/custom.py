"""The `custom` algorithm, which gets its advantages from a function that the user wrote.

The function takes the transcripts of a group's successful episodes, and returns one entry for each. An entry is a
number, a list with a number for each reply, or a list of lists with a number for each token.
"""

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
    """An algorithm that calls the user's function on each group, and checks what the function returns."""

    def __init__(self, config: CustomAlgorithmConfig) -> None:
        super().__init__()
        self._config = config
        self._function = import_object(config.import_path)

    async def samples(self, groups: Sequence[Group]) -> list[Sample]:
        samples = []
        for group in groups:
            if group.successful:
                samples += await self._group_samples(group)
        return samples

    async def _group_samples(self, group: Group) -> list[Sample]:
        episodes = group.successful
        returned = await self._call_function(group)
        advantages = self._require_list(_to_python(returned), len(episodes), "episodes")
        samples = []
        for episode, advantage in zip(episodes, advantages, strict=True):
            samples += self._episode_samples(episode, advantage)

        # The function never sees an unfinished episode, such as a timeout, which has no result and may have no reply.
        # Such an episode gets the group's lowest advantage, so that it is never preferred to a finished one.
        finished_advantages = [advantage for episode in episodes for advantage in episode.advantages.values()]
        lowest = min([0.0, *finished_advantages])
        for episode in group.scored:
            if episode.outcome != "ok":
                samples += self._episode_samples(episode, lowest)
        return samples

    async def _call_function(self, group: Group) -> Any:
        """Call the user's function, which may be async, and report a failure with the user's traceback."""
        try:
            transcripts = [episode.transcript(group.task) for episode in group.successful]
            returned = self._function(transcripts, **self._config.kwargs)
            return await returned if inspect.isawaitable(returned) else returned
        except Exception as error:
            raise UserError(f"The algorithm {self._config.import_path} failed:\n{user_traceback(error)}") from None

    def _episode_samples(self, episode: Episode, advantage: Any) -> list[Sample]:
        """Return an episode's samples for the function's entry, and record each seat's mean advantage for logging."""
        turns = episode.own_turns
        turn_advantages = self._broadcast(advantage, len(turns), "replies")
        samples = []
        advantages_by_seat: dict[str, list[float]] = defaultdict(list)
        for turn, turn_advantage in zip(turns, turn_advantages, strict=True):
            token_advantages = self._broadcast(turn_advantage, len(turn.completion.token_ids), "tokens")
            if not all(map(_is_finite_number, token_advantages)):
                raise UserError(
                    f"{self._config.import_path} returned {turn_advantage!r:.80}, "
                    "but advantages must be finite numbers."
                )
            if turn.train:
                samples.append(turn_sample(turn, advantage=token_advantages, rl_weight=1))
                advantages_by_seat[turn.seat] += token_advantages
        episode.advantages = {seat: float(np.mean(values)) for seat, values in advantages_by_seat.items()}
        return samples

    def _broadcast(self, value: Any, count: int, unit: str) -> list[Any]:
        """Return one value for each of `count` replies or tokens. A value that is not a list applies to them all."""
        value = _to_python(value)
        if isinstance(value, list | tuple):
            return self._require_list(value, count, unit)
        return [value] * count

    def _require_list(self, value: Any, count: int, unit: str) -> list[Any]:
        """Return `value` as a list, or raise unless it has exactly `count` items. `unit` names them in the message."""
        if not isinstance(value, list | tuple) or len(value) != count:
            raise UserError(
                f"{self._config.import_path} returned {value!r:.80} for {count} {unit}. "
                "Return a list with one entry for each."
            )
        return list(value)


def _to_python(value: Any) -> Any:
    """Convert an array or a tensor to plain lists and numbers, and leave any other value as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _is_finite_number(value: Any) -> bool:
    return hasattr(value, "__float__") and bool(np.isfinite(float(value)))
