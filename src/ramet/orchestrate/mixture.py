"""Mixes the training sources into one stream of tasks.

A source is an environment with its settings, and an epoch is one pass over its tasks.

The `Mixture` decides which source gives the next task, and when a run that is counted in epochs is over. It skips the
tasks that are held out for evaluation, and those that a source's `Curriculum` passes over.
"""

from collections import Counter
from statistics import fmean
from typing import Any

from ramet.orchestrate.config import CurriculumConfig, PoolConfig, StoppingStrategy, TrainSourceConfig
from ramet.orchestrate.overlap import HeldOutTasks
from ramet.orchestrate.source import Source, TaskInstance, keyed_seed
from ramet.records import Group, Metrics


class Mixture:
    """Gives the sources turns in proportion to their ratios, evenly spread and without randomness.

    This is smooth weighted round-robin. At each turn, every source earns its ratio in credit. The source with the most
    credit gives a task, and pays for it with the sum of the ratios.

    If the run is counted in epochs, the ratios hold to its end by default: a source that has done its epochs starts
    again until the others have too. But if no source has a ratio, none repeats, and each gets turns in proportion to
    its size.
    """

    def __init__(
        self,
        sources: dict[Source, TrainSourceConfig],
        epochs: int | None,
        stopping_strategy: StoppingStrategy = "all_exhausted",
        held_out: HeldOutTasks | None = None,
    ) -> None:
        """Mix sources that have been started. If `epochs` is None, the stream of tasks never ends."""
        self.sources = list(sources)
        self._epochs = epochs
        self._stopping_strategy = stopping_strategy
        self._held_out = held_out or HeldOutTasks()
        self._credit = dict.fromkeys(sources, 0.0)
        self._exhausted: set[Source] = set()

        self._ratios = {source: config.ratio or 1.0 for source, config in sources.items()}
        if epochs and all(config.ratio is None for config in sources.values()):
            self._stopping_strategy = "all_exhausted_without_replacement"
            total_size = self._total_size
            if total_size:
                self._ratios = {source: (source.size or 0) / total_size for source in sources}

        self._curricula: dict[Source, Curriculum] = {}
        for source, config in sources.items():
            if config.curriculum:
                self._curricula[source] = Curriculum(config.curriculum, source.seed)

    @property
    def total_episodes(self) -> int | None:
        """The number of episodes in the run, or None if that is not known. Skipped tasks can make the run shorter."""
        episodes = sum(groups * source.group_size for source, groups in self._planned_groups().items())
        return round(episodes) or None

    async def next_task(self) -> tuple[Source, TaskInstance] | None:
        """Return the next task to train on, with its source. Return None when the run's epochs are over."""
        # Tasks that a resumed run has left over come first. Their turns were counted before the checkpoint.
        for source in self.sources:
            if source.untrained:
                return source, source.untrained.pop(0)

        while active := await self._active_sources():
            chosen = max(active, key=lambda source: self._credit[source] + self._ratios[source])
            instance = await chosen.next_task(None if self._sources_repeat else self._epochs)
            if instance is None:
                self._exhausted.add(chosen)
            elif self._admits(chosen, instance):
                for source in active:
                    self._credit[source] += self._ratios[source]
                    self._credit[chosen] -= self._ratios[source]
                return chosen, instance
        return None

    def observe(self, source: Source, instance: TaskInstance, group: Group) -> None:
        """Tell the source's curriculum, if it has one, which rewards a task got."""
        if source in self._curricula:
            self._curricula[source].observe(instance.index, group)

    def pop_skip_metrics(self) -> Metrics:
        """Return how many tasks of each pool the curricula have skipped since the last call."""
        metrics: Metrics = {}
        for source, curriculum in self._curricula.items():
            for pool, count in curriculum.skipped.items():
                metrics[f"curriculum/{source.name}/skipped/{pool}"] = count
            curriculum.skipped.clear()
        return metrics

    def state(self, untrained: list[tuple[Source, TaskInstance]]) -> dict[str, Any]:
        """Return what a checkpoint stores, by source name. `untrained` has the tasks taken and not yet trained on."""
        state = {}
        for source in self.sources:
            source_state = source.state([instance for owner, instance in untrained if owner is source])
            rewards = self._curricula[source].rewards if source in self._curricula else {}
            state[source.name] = source_state | {"credit": self._credit[source], "rewards": list(rewards.items())}
        return state

    async def restore(self, state: dict[str, Any]) -> None:
        """Return to a checkpoint's state. A source that the checkpoint does not know starts from its first task."""
        for source in self.sources:
            source_state = state.get(source.name)
            if not source_state:
                continue
            await source.restore(source_state)
            self._credit[source] = source_state["credit"]
            if source in self._curricula:
                self._curricula[source].rewards = dict(source_state["rewards"])

    @property
    def _sources_repeat(self) -> bool:
        """Whether a source that has done its epochs starts again, so that the ratios keep holding."""
        return self._stopping_strategy != "all_exhausted_without_replacement"

    @property
    def _total_size(self) -> int | None:
        """The number of tasks in one epoch of all sources, or None if a source is an iterator."""
        sizes = [source.size or 0 for source in self.sources]
        return sum(sizes) if all(sizes) else None

    def _admits(self, source: Source, instance: TaskInstance) -> bool:
        if self._held_out.contains(source, instance):
            return False
        return source not in self._curricula or self._curricula[source].admits(instance.epoch, instance.index)

    def _planned_groups(self) -> dict[Source, float]:
        """Return how many groups each source gives in the whole run. The result is empty if that is not known."""
        if not self._epochs or not self._total_size:
            return {}
        groups: dict[Source, float] = {source: (source.size or 0) * self._epochs for source in self.sources}
        if not self._sources_repeat:
            return groups
        # In one round, each source gives as many groups as its ratio.
        rounds_to_finish = [groups[source] / self._ratios[source] for source in self.sources]
        rounds = min(rounds_to_finish) if self._stopping_strategy == "first_exhausted" else max(rounds_to_finish)
        return {source: rounds * ratio for source, ratio in self._ratios.items()}

    async def _active_sources(self) -> list[Source]:
        """Return the sources that still take turns. The list is empty once the stopping strategy ends the run."""
        if self._epochs and self._sources_repeat:
            finished = [await source.has_finished(self._epochs) for source in self.sources]
            should_stop = any(finished) if self._stopping_strategy == "first_exhausted" else all(finished)
            # The source that ends the run may have its last turn in the middle of a round, which the others complete.
            turns_left = sum(groups - source.tasks_taken for source, groups in self._planned_groups().items())
            if should_stop and round(turns_left) <= 0:
                return []
        return [source for source in self.sources if source not in self._exhausted]


class Curriculum:
    """Skips some of a source's tasks at random, depending on how hard each one was the last time.

    A task's last mean reward puts it in a *pool*, such as "hard" or "easy". When the task's turn comes, the chance that
    it is taken is its pool's weight divided by the largest weight. A task that has no reward yet is always taken.
    """

    def __init__(self, config: CurriculumConfig, seed: int) -> None:
        self._pools = sorted(config.pools.items(), key=lambda item: item[1].threshold)
        self._max_weight = max(pool.weight for pool in config.pools.values())
        self._seed = seed
        self.rewards: dict[int, float] = {}
        """The last mean reward of each task, by the task's index."""
        self.skipped: Counter[str] = Counter()
        """How many tasks of each pool were skipped since these counts were last reported."""

    def observe(self, index: int, group: Group) -> None:
        """Record the mean reward that the task at this index got in a group."""
        if group.scored:
            self.rewards[index] = fmean(episode.reward or 0.0 for episode in group.scored)

    def admits(self, epoch: int, index: int) -> bool:
        """Decide whether the task at this index is taken in this epoch, and count it if it is skipped."""
        if index not in self.rewards:
            return True
        name, pool = self._pool_for(self.rewards[index])
        # A keyed random number gives the same decision after a resume, with no generator to save.
        uniform = keyed_seed(self._seed, "curriculum", epoch, index) / 2**63
        admitted = uniform < pool.weight / self._max_weight
        # Adding 0 makes the pool appear in the metrics.
        self.skipped[name] += 0 if admitted else 1
        return admitted

    def _pool_for(self, reward: float) -> tuple[str, PoolConfig]:
        """Return the first pool whose threshold the reward does not exceed, or else the last pool, with its name."""
        for name, pool in self._pools:
            if reward <= pool.threshold:
                return name, pool
        return self._pools[-1]
