"""The rollout buffer, from which each RL step takes its batch. It keeps the sampler busy while the trainer works.

A group is the sibling episodes of one task. Groups are started ahead of the step that trains on them, so they may be
sampled from older weights. `max_off_policy_steps` bounds that staleness, and a bound of 0 is synchronous RL.

The bound is kept by deadlines. With a bound of `k`, a group started before step `s` must be trained by step `s + k`.
Taking the groups strictly in order would always meet every deadline. A new group is started, and a slow one is
overtaken, only while that stays true. No group therefore goes stale, and none has to be dropped.
"""

import asyncio
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ramet.orchestrate.config import OrchestratorConfig
from ramet.orchestrate.mixture import Mixture
from ramet.orchestrate.reward_floors import RewardFloors
from ramet.orchestrate.rollout_runner import RolloutRunner
from ramet.orchestrate.source import Source, TaskInstance
from ramet.orchestrate.train_metrics import train_metrics
from ramet.records import Group, Metrics, Sampler

IDLE_SHARE = 0.1
"""The buffer runs one batch further ahead when both the sampler and the trainer were idle for this share of a step."""


class RolloutBuffer:
    """Starts groups of episodes, and hands them out in batches.

    A step calls `next_batch`, trains, and then calls `finish_batch`. Until that call, `state` counts the batch's tasks
    as untrained, so a run that fails in between takes them again when it resumes.
    """

    def __init__(
        self,
        config: OrchestratorConfig,
        max_steps: int | None,
        mixture: Mixture,
        runner: RolloutRunner,
        sampler: Sampler,
    ) -> None:
        self._batch_size = config.batch_size
        self._max_steps = max_steps
        self._mixture = mixture
        self._runner = runner
        self._sampler = sampler
        self._queue = GroupQueue(config.batch_size, config.max_off_policy_steps)
        self._floors = {source.name: RewardFloors() for source in mixture.sources}
        self._batch: list[QueuedGroup] = []
        self._wait_started = 0.0
        self._wait_ended = 0.0
        self._sampler_idle_before = 0.0

    @property
    def total_steps(self) -> int | None:
        """The run's last step, if `max_steps` or the number of tasks sets one."""
        episodes = self._mixture.total_episodes
        if not episodes:
            return self._max_steps
        steps = math.ceil(episodes / self._batch_size)
        return min(steps, self._max_steps or steps)

    async def next_batch(self, step: int) -> list[Group]:
        """Start as many groups as may run ahead, and wait for a batch of them. It is empty once the tasks run out."""
        for source in self._mixture.sources:
            # A source that fails too often ends the run here, after the episodes that show it have been recorded.
            self._runner.health[source].errors.check_recent()
        self._wait_started = time.monotonic()
        self._sampler_idle_before = self._sampler.idle_seconds
        if self._queue.entries:
            # The batch may be ready at once. The new groups would then wait for their weights until it is trained.
            await self._sampler.catch_up()
        else:
            # With an empty cache, a step samples the same whether an evaluation or a resume came before it.
            await self._sampler.reset_prefix_cache()
        await self._start_groups(step)
        self._batch = await self._queue.next_batch(step)
        self._wait_ended = time.monotonic()
        self._score_unfinished_episodes()
        return [entry.group for entry in self._batch]

    def batch_metrics(self, version: int) -> Metrics:
        """Return the rewards, lengths and staleness of the batch, which is about to train that policy version."""
        groups = [entry.group for entry in self._batch]
        reward_ranges = {name: floors.rewards for name, floors in self._floors.items()}
        return train_metrics(groups, version, reward_ranges) | self._mixture.pop_skip_metrics()

    def finish_batch(self) -> Metrics:
        """Note that the batch has been trained on, and return how the step's time was spent."""
        self._queue.remove(self._batch)
        for entry in self._batch:
            self._mixture.observe(entry.source, entry.instance, entry.group)
            self._runner.health[entry.source].errors.add(entry.group)

        wait_seconds = self._wait_ended - self._wait_started
        train_seconds = time.monotonic() - self._wait_ended
        idle_seconds = self._sampler.idle_seconds - self._sampler_idle_before
        self._queue.pace(wait_seconds + train_seconds, wait_seconds, idle_seconds)
        return {"time/wait": wait_seconds, "time/train": train_seconds, "time/sampler_idle": idle_seconds}

    def state(self) -> dict[str, Any]:
        """Return, as JSON, each source's place in its tasks and what has been learnt about it."""
        untrained = [(entry.source, entry.instance) for entry in self._queue.entries]
        known_good = {}
        for source in self._mixture.sources:
            instance = self._runner.health[source].known_good
            if instance:
                known_good[source.name] = instance.index
        return {
            "sources": self._mixture.state(untrained),
            "floors": {name: floors.state() for name, floors in self._floors.items()},
            "known_good": known_good,
        }

    async def restore(self, state: dict[str, Any]) -> None:
        """Go on from what `state` returned in an earlier attempt of the run."""
        for name, floors in self._floors.items():
            stored = state.get("floors", {}).get(name)
            if stored:
                floors.restore(**stored)
        await self._mixture.restore(state["sources"])
        for source in self._mixture.sources:
            # With a task that is known to work, a run that resumes during an outage waits, and uses up no tasks.
            if source.name in state["known_good"]:
                (instance,) = await source.read(0, [state["known_good"][source.name]])
                self._runner.health[source].known_good = instance

    async def aclose(self) -> None:
        """Cancel the groups that are still running."""
        tasks = [entry.task for entry in self._queue.entries if entry.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _start_groups(self, step: int) -> None:
        steps_left = self._max_steps - step + 1 if self._max_steps else None
        while self._queue.has_room(steps_left):
            next_task = await self._mixture.next_task()
            if next_task is None:
                break
            source, instance = next_task
            self._queue.add(source, instance, step)
        # The groups start together, with no wait in between, so that a deterministic run forms the same batches.
        for entry in self._queue.entries:
            if entry.task is None:
                rollouts = self._runner.run_group(entry.source, entry.instance, entry.instance.epoch)
                entry.task = asyncio.create_task(rollouts)

    def _score_unfinished_episodes(self) -> None:
        """Give timeouts and misses the lowest reward of their source, so that the policy gains nothing by them."""
        for entry in self._batch:
            self._floors[entry.source.name].observe(entry.group)
        for entry in self._batch:
            if entry.source.config.env.train_unfinished:
                self._floors[entry.source.name].score_unfinished(entry.group)


@dataclass(eq=False)
class QueuedGroup:
    """A group that has been admitted, and has not been trained on yet."""

    source: Source
    instance: TaskInstance
    deadline: int
    """The last step that may train on it."""
    task: asyncio.Task[Group] | None = None

    @property
    def is_finished(self) -> bool:
        return self.task is not None and self.task.done()

    @property
    def group(self) -> Group:
        assert self.task
        return self.task.result()


class GroupQueue:
    """Holds the groups in the order of their admission, and chooses batches that meet every deadline."""

    def __init__(self, batch_size: int, max_staleness: int) -> None:
        self._batch_size = batch_size
        self._max_staleness = max_staleness
        self.entries: list[QueuedGroup] = []
        self.batches_ahead = 0
        """How many batches are started beyond the next one. It is never above the staleness bound."""

    def has_room(self, steps_left: int | None) -> bool:
        """Tell whether another group may start. No group is started for a step that the run will not take."""
        wanted = self.batches_ahead + 1
        if steps_left is not None:
            wanted = min(wanted, steps_left)
        return self._count_full_batches(self.entries) < wanted

    def add(self, source: Source, instance: TaskInstance, next_step: int) -> None:
        self.entries.append(QueuedGroup(source, instance, deadline=next_step + self._max_staleness))

    async def next_batch(self, step: int) -> list[QueuedGroup]:
        """Wait until the oldest finished groups fill a batch that may go first. They stay queued until `remove`."""
        one_finished = asyncio.Event()

        def wake(_task: object) -> None:
            one_finished.set()

        tasks = [entry.task for entry in self.entries if entry.task]
        for task in tasks:
            task.add_done_callback(wake)
        try:
            while True:
                batch = self._choose_batch(step)
                if batch is not None:
                    return batch
                await one_finished.wait()
                one_finished.clear()
        finally:
            for task in tasks:
                task.remove_done_callback(wake)

    def remove(self, batch: list[QueuedGroup]) -> None:
        self.entries = self._entries_without(batch)

    def pace(self, step_seconds: float, trainer_idle: float, sampler_idle: float) -> None:
        """Run only as far ahead as keeps the devices busy. Any more would add staleness, and no speed."""
        finished = [entry for entry in self.entries if entry.is_finished]
        if min(trainer_idle, sampler_idle) > IDLE_SHARE * step_seconds:
            self.batches_ahead = min(self.batches_ahead + 1, self._max_staleness)
        elif self._count_full_batches(finished) >= 2:
            self.batches_ahead = max(self.batches_ahead - 1, 0)

    def _choose_batch(self, step: int) -> list[QueuedGroup] | None:
        """Return the batch of this step, or None if it has to wait for more groups."""
        finished = [entry for entry in self.entries if entry.is_finished]
        for entry in finished:
            _ = entry.group  # A group that has raised ends the run now, and not when its turn comes.
        batch = next(self._split_into_batches(finished), [])
        if not self._is_full(batch) and len(finished) < len(self.entries):
            return None
        later_batches = self._split_into_batches(self._entries_without(batch))
        for later_step, later_batch in enumerate(later_batches, step + 1):
            if later_batch[0].deadline < later_step:
                return None
        return batch

    def _entries_without(self, batch: list[QueuedGroup]) -> list[QueuedGroup]:
        taken = set(batch)
        return [entry for entry in self.entries if entry not in taken]

    def _split_into_batches(self, entries: Sequence[QueuedGroup]) -> Iterator[list[QueuedGroup]]:
        """Yield consecutive groups with at least `batch_size` episodes. The last batch may have fewer."""
        batch = []
        episodes = 0
        for entry in entries:
            batch.append(entry)
            episodes += entry.source.group_size
            if episodes >= self._batch_size:
                yield batch
                batch = []
                episodes = 0
        if batch:
            yield batch

    def _count_full_batches(self, entries: Sequence[QueuedGroup]) -> int:
        return sum(self._is_full(batch) for batch in self._split_into_batches(entries))

    def _is_full(self, batch: list[QueuedGroup]) -> bool:
        return sum(entry.source.group_size for entry in batch) >= self._batch_size
