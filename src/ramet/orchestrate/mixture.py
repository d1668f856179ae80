"""The training sources together: whose turn it is."""

from typing import Any

from ramet.orchestrate.curriculum import Curriculum
from ramet.orchestrate.source import Draw, Source
from ramet.orchestrate.source_config import TrainSourceConfig
from ramet.records import Group, Metrics


class Mixture:
    """Takes turns in proportion to the ratios, evenly and without chance, until every source has done its epochs."""

    def __init__(self, sources: dict[Source, TrainSourceConfig], epochs: int | None) -> None:
        self.sources, self._epochs = list(sources), epochs
        self._ratios = {source: config.ratio for source, config in sources.items()}
        self._curricula = {
            s: Curriculum(config.curriculum, s.seed) for s, config in sources.items() if config.curriculum
        }
        self._credit = dict.fromkeys(sources, 0.0)
        self._spent: set[Source] = set()

    @property
    def total_episodes(self) -> int | None:
        """At most, since a curriculum skips tasks."""
        sizes = [(source.size or 0) * source.group_size for source in self.sources]
        return sum(sizes) * self._epochs if self._epochs and all(sizes) else None

    async def draw(self) -> tuple[Source, Draw] | None:
        for source in self.sources:
            if source.owed:  # their turns were counted before the resume
                return source, source.owed.pop(0)
        while live := [source for source in self.sources if source not in self._spent]:
            chosen = max(live, key=lambda source: self._credit[source] + self._ratios[source])
            if not (draw := await chosen.draw(self._epochs)):
                self._spent.add(chosen)
            elif chosen not in self._curricula or self._curricula[chosen].admits(draw.epoch, draw.index):
                for source in live:
                    self._credit[source] += self._ratios[source]
                    self._credit[chosen] -= self._ratios[source]
                return chosen, draw
        return None

    def learn(self, source: Source, draw: Draw, group: Group) -> None:
        if source in self._curricula:
            self._curricula[source].learn(draw.index, group)

    def skipped(self) -> Metrics:
        """Tasks that a curriculum has passed over since the last call."""
        metrics: Metrics = {}
        for source, curriculum in self._curricula.items():
            metrics |= {f"curriculum/{source.name}/skipped/{pool}": count for pool, count in curriculum.skipped.items()}
            curriculum.skipped.clear()
        return metrics

    def state(self, untrained: list[tuple[Source, Draw]]) -> dict[str, Any]:
        state = {}
        for source, credit in self._credit.items():
            rewards = self._curricula[source].rewards if source in self._curricula else {}
            own = source.state([draw for owner, draw in untrained if owner is source])
            state[source.name] = own | {"credit": credit, "rewards": list(rewards.items())}
        return state

    async def restore(self, state: dict[str, Any]) -> None:
        for source in self.sources:
            if own := state.get(source.name):
                await source.restore(own)
                self._credit[source] = own["credit"]
                if source in self._curricula:
                    self._curricula[source].rewards = dict(own["rewards"])
