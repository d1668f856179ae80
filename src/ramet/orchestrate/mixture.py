"""Difficulty pools: a task comes round as often as the pool of its last mean reward says.

The training sources together: whose turn it is.
"""

from collections import Counter
from statistics import fmean
from typing import Any

from ramet.orchestrate.config import CurriculumConfig, StoppingStrategy, TrainSourceConfig
from ramet.orchestrate.overlap import HeldOutTasks
from ramet.orchestrate.source import Source, TaskInstance, keyed_seed
from ramet.records import Group, Metrics


class Curriculum:
    def __init__(self, config: CurriculumConfig, seed: int) -> None:
        self._pools, self._seed = sorted(config.pools.items(), key=lambda pool: pool[1].threshold), seed
        self._top_weight = max(pool.weight for pool in config.pools.values())
        self.rewards: dict[int, float] = {}
        """By task index."""
        self.skipped: Counter[str] = Counter()
        """By pool, since they were last reported."""

    def observe(self, index: int, group: Group) -> None:
        if group.scored:
            self.rewards[index] = fmean(episode.reward or 0.0 for episode in group.scored)

    def admits(self, epoch: int, index: int) -> bool:
        if (reward := self.rewards.get(index)) is None:
            return True
        name, pool = next((pool for pool in self._pools if reward <= pool[1].threshold), self._pools[-1])
        admitted = keyed_seed(self._seed, "curriculum", epoch, index) / 2**63 < pool.weight / self._top_weight
        self.skipped[name] += not admitted
        return admitted


class Mixture:
    """Gives the sources turns in proportion to their ratios, evenly and without chance.

    Where the run is counted in epochs, the ratios hold to its end: a source that has done its epochs goes round again
    until the others have too. Where no source has a ratio, none repeats, and each gets turns in proportion to its size.
    """

    def __init__(
        self,
        sources: dict[Source, TrainSourceConfig],
        epochs: int | None,
        stopping_strategy: StoppingStrategy = "all_exhausted",
        held_out: HeldOutTasks | None = None,
    ) -> None:
        self.sources = list(sources)
        self._epochs = epochs
        self._held_out = held_out or HeldOutTasks()
        self._stopping_strategy = stopping_strategy
        self._ratios = {source: config.ratio or 1.0 for source, config in sources.items()}
        if epochs and all(config.ratio is None for config in sources.values()):
            self._stopping_strategy = "all_exhausted_without_replacement"
            if total := self._total_size:
                self._ratios = {source: (source.size or 0) / total for source in sources}
        self._curricula = {
            s: Curriculum(config.curriculum, s.seed) for s, config in sources.items() if config.curriculum
        }
        self._credit = dict.fromkeys(sources, 0.0)
        self._spent: set[Source] = set()

    @property
    def total_episodes(self) -> int | None:
        """At most, since tasks may be passed over. None where the run's length is not known."""
        planned = self._planned_groups()
        return round(sum(groups * source.group_size for source, groups in planned.items())) or None

    async def next_task(self) -> tuple[Source, TaskInstance] | None:
        for source in self.sources:
            if source.owed:  # their turns were counted before the resume
                return source, source.owed.pop(0)
        while live := await self._live_sources():
            chosen = max(live, key=lambda source: self._credit[source] + self._ratios[source])
            instance = await chosen.next_task(None if self._repeats else self._epochs)
            if not instance:
                self._spent.add(chosen)
            elif self._admits(chosen, instance):
                for source in live:
                    self._credit[source] += self._ratios[source]
                    self._credit[chosen] -= self._ratios[source]
                return chosen, instance
        return None

    def _admits(self, source: Source, instance: TaskInstance) -> bool:
        if self._held_out.holds(source, instance):
            return False
        return source not in self._curricula or self._curricula[source].admits(instance.epoch, instance.index)

    @property
    def _repeats(self) -> bool:
        return self._stopping_strategy != "all_exhausted_without_replacement"

    @property
    def _total_size(self) -> int | None:
        """None if a source is an iterator."""
        sizes = [source.size or 0 for source in self.sources]
        return sum(sizes) if all(sizes) else None

    def _planned_groups(self) -> dict[Source, float]:
        """How many groups each source gives. It is empty where that is not known."""
        if not self._epochs or not self._total_size:
            return {}
        groups: dict[Source, float] = {source: (source.size or 0) * self._epochs for source in self.sources}
        if not self._repeats:
            return groups
        deciding = min if self._stopping_strategy == "first_exhausted" else max
        rounds = deciding(groups[source] / self._ratios[source] for source in self.sources)
        return {source: rounds * ratio for source, ratio in self._ratios.items()}

    async def _live_sources(self) -> list[Source]:
        """The sources that still take turns."""
        if self._epochs and self._repeats:
            finished = [await source.has_finished(self._epochs) for source in self.sources]
            exhausted = any(finished) if self._stopping_strategy == "first_exhausted" else all(finished)
            # The deciding source's last turn may come in the middle of a round, which the others then complete.
            turns_left = round(sum(groups - source.drawn for source, groups in self._planned_groups().items()))
            if exhausted and turns_left <= 0:
                return []
        return [source for source in self.sources if source not in self._spent]

    def observe(self, source: Source, instance: TaskInstance, group: Group) -> None:
        if source in self._curricula:
            self._curricula[source].observe(instance.index, group)

    def pop_skip_metrics(self) -> Metrics:
        """Tasks that a curriculum has passed over since the last call."""
        metrics: Metrics = {}
        for source, curriculum in self._curricula.items():
            metrics |= {f"curriculum/{source.name}/skipped/{pool}": count for pool, count in curriculum.skipped.items()}
            curriculum.skipped.clear()
        return metrics

    def state(self, untrained: list[tuple[Source, TaskInstance]]) -> dict[str, Any]:
        state = {}
        for source, credit in self._credit.items():
            rewards = self._curricula[source].rewards if source in self._curricula else {}
            own = source.state([instance for owner, instance in untrained if owner is source])
            state[source.name] = own | {"credit": credit, "rewards": list(rewards.items())}
        return state

    async def restore(self, state: dict[str, Any]) -> None:
        for source in self.sources:
            if own := state.get(source.name):
                await source.restore(own)
                self._credit[source] = own["credit"]
                if source in self._curricula:
                    self._curricula[source].rewards = dict(own["rewards"])
