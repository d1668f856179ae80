"""Decides which engine of the pool serves each episode. It only keeps count, and calls no engine.

A new group (the episodes of one task) goes to the engine with the fewest open episodes. All of its episodes go there
too, so that they share the cached prompt. They stay there from turn to turn, where their history is cached.
"""

from collections import Counter
from typing import NamedTuple


class _Assignment(NamedTuple):
    engine: int
    group_id: str


class Router:
    """Assigns episodes to engines, which it knows by their numbers."""

    def __init__(self) -> None:
        self.open_episodes: dict[int, int] = {}
        """The number of open episodes on each engine that takes requests."""
        self._assignments: dict[str, _Assignment] = {}
        self._engine_by_group: dict[str, int] = {}
        self._open_episodes_by_group: Counter[str] = Counter()

    def join(self, engine: int) -> None:
        """Let an engine take episodes. Nothing changes if it already does."""
        self.open_episodes.setdefault(engine, 0)

    def leave(self, engine: int) -> None:
        """Stop using an engine. Each of its episodes is assigned anew at its next request."""
        for episode_id, assignment in list(self._assignments.items()):
            if assignment.engine == engine:
                self.release(episode_id)
        self.open_episodes.pop(engine, None)

    def place(self, episode_id: str, group_id: str) -> int:
        """Return the episode's engine, and choose one if it has none. There must be at least one engine."""
        if episode_id in self._assignments:
            return self._assignments[episode_id].engine
        if group_id not in self._engine_by_group:
            self._engine_by_group[group_id] = min(self.open_episodes, key=self.open_episodes.__getitem__)
        engine = self._engine_by_group[group_id]
        self._assignments[episode_id] = _Assignment(engine, group_id)
        self._open_episodes_by_group[group_id] += 1
        self.open_episodes[engine] += 1
        return engine

    def release(self, episode_id: str) -> None:
        """Forget an episode, if it was assigned."""
        if episode_id not in self._assignments:
            return
        engine, group_id = self._assignments.pop(episode_id)
        self.open_episodes[engine] -= 1
        self._open_episodes_by_group[group_id] -= 1
        if not self._open_episodes_by_group[group_id]:
            del self._open_episodes_by_group[group_id]
            del self._engine_by_group[group_id]
