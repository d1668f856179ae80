"""Which engine an episode goes to. Bookkeeping only.

A new episode goes to the engine with the fewest open episodes, and stays there, where its history is cached. The
episodes of a group follow the first, to share its prompt.
"""

from collections import Counter


class Router:
    def __init__(self) -> None:
        self.open_episodes: dict[int, int] = {}
        """By engine, for those that take requests."""
        self._episodes: dict[str, tuple[int, str]] = {}  # with the group
        self._groups: dict[str, int] = {}
        self._group_sizes: Counter[str] = Counter()

    def join(self, engine: int) -> None:
        self.open_episodes.setdefault(engine, 0)

    def leave(self, engine: int) -> None:
        """Its episodes are placed anew at their next request."""
        for episode in [episode for episode, (own, _) in self._episodes.items() if own == engine]:
            self.release(episode)
        self.open_episodes.pop(engine, None)

    def place(self, episode: str, group: str) -> int | None:
        """None while there is no engine."""
        if episode not in self._episodes and self.open_episodes:
            if group not in self._groups:
                self._groups[group] = min(self.open_episodes, key=self.open_episodes.__getitem__)
            self._episodes[episode] = self._groups[group], group
            self._group_sizes[group] += 1
            self.open_episodes[self._groups[group]] += 1
        return self._episodes[episode][0] if episode in self._episodes else None

    def release(self, episode: str) -> None:
        if episode in self._episodes:
            engine, group = self._episodes.pop(episode)
            self.open_episodes[engine] -= 1
            self._group_sizes[group] -= 1
            if not self._group_sizes[group]:
                del self._group_sizes[group], self._groups[group]
