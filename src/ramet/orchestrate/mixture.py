"""The training sources together: whose turn it is."""

from typing import Any

from ramet.orchestrate.source import Draw, Source


class Mixture:
    """Takes turns in proportion to the ratios, evenly and without chance, until every source has done its epochs."""

    def __init__(self, ratios: dict[Source, float], epochs: int | None) -> None:
        self._ratios, self._epochs = ratios, epochs
        self.sources = list(ratios)
        self._credit = dict.fromkeys(ratios, 0.0)
        self._spent: set[Source] = set()

    @property
    def total_episodes(self) -> int | None:
        sizes = [(source.size or 0) * source.group_size for source in self.sources]
        return sum(sizes) * self._epochs if self._epochs and all(sizes) else None

    async def draw(self) -> tuple[Source, Draw] | None:
        while live := [source for source in self.sources if source not in self._spent]:
            chosen = max(live, key=lambda source: self._credit[source] + self._ratios[source])
            if draw := await chosen.draw(self._epochs):
                for source in live:
                    self._credit[source] += self._ratios[source]
                    self._credit[chosen] -= self._ratios[source]
                return chosen, draw
            self._spent.add(chosen)
        return None

    def state(self, untrained: list[tuple[Source, Draw]]) -> dict[str, Any]:
        return {
            source.name: source.state([draw for owner, draw in untrained if owner is source]) | {"credit": credit}
            for source, credit in self._credit.items()
        }

    async def restore(self, state: dict[str, Any]) -> None:
        for source in self.sources:
            if source.name in state:
                await source.restore(state[source.name])
                self._credit[source] = state[source.name]["credit"]
