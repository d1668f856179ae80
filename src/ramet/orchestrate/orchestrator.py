"""The steps of RL.

Groups play as tasks of their own, which wait for a slot (`dispatch`), their worker and the sampler. A step starts as
many as may run ahead, waits for a batch of them (`backlog`), then for the trainer, and publishes the new weights.
"""

import asyncio
import logging
import math
import time
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from ramet.algorithms.base import Algorithm
from ramet.monitor.monitor import Monitor
from ramet.orchestrate.config import OrchestratorConfig
from ramet.orchestrate.mixture import Mixture
from ramet.orchestrate.reward_floors import RewardFloors
from ramet.orchestrate.rollout_buffer import BufferEntry, RolloutBuffer
from ramet.orchestrate.rollout_runner import RolloutRunner
from ramet.orchestrate.train_metrics import explain_no_signal, train_metrics
from ramet.records import Group, Metrics, Sampler, Trainer

logger = logging.getLogger(__name__)

EXPLAIN_NO_SIGNAL_AT = 3
HIGH_MISMATCH_KL = 0.1


class FailedAfterStep(Exception):
    """The step is finished, and can be saved. What failed is handing its weights to the sampler."""

    def __init__(self, cause: BaseException, metrics: Metrics, groups: list[Group]) -> None:
        super().__init__(str(cause))
        self.cause = cause
        self.metrics = metrics
        self.groups = groups


class Orchestrator:
    """The RL objective: where a step's samples come from."""

    def __init__(
        self,
        config: OrchestratorConfig,
        max_steps: int | None,
        mixture: Mixture,
        algorithms: Mapping[str, Algorithm],
        runner: RolloutRunner,
        sampler: Sampler,
        trainer: Trainer,
        monitor: Monitor,
    ) -> None:
        self._config, self._max_steps, self._mixture, self._runner = config, max_steps, mixture, runner
        self._algorithms, self._sampler, self._trainer, self._monitor = algorithms, sampler, trainer, monitor
        self._buffer = RolloutBuffer(config.batch_size, config.max_off_policy_steps)
        self._batch: list[BufferEntry] = []
        self._waited = self._sampler_idle = 0.0
        self._steps_without_signal = self._steps_with_mismatch = 0
        self._algorithm_states: dict[str, Any] = {}  # as of the last step that was completed
        self._floors = {source.name: RewardFloors() for source in mixture.sources}
        self.version = 0
        """How many updates the weights have had."""

    @property
    def total_steps(self) -> int | None:
        episodes = self._mixture.total_episodes
        limits = [self._max_steps, episodes and math.ceil(episodes / self._config.batch_size)]
        return min(filter(None, limits), default=None)

    async def prepare(self, step: int) -> bool:
        """Wait for the step's batch. False if the tasks have run out."""
        for source in self._mixture.sources:  # Only now, so that the last step's episodes are on disk.
            self._runner.health[source].errors.check_recent()
        started, idle_before = time.monotonic(), self._sampler.idle_seconds
        self._monitor.set_activity(f"sampling for step {step}")
        if not self._buffer.entries:
            # Empties the cache. A step then samples alike whether an evaluation or a resume came before it.
            await self._sampler.publish(self.version)
        await self._admit(step)
        self._batch = await self._buffer.next_batch(step)
        self._waited, self._sampler_idle = time.monotonic() - started, self._sampler.idle_seconds - idle_before
        return bool(self._batch)

    async def train(self, step: int) -> tuple[Metrics, list[Group]]:
        started, idle_before = time.monotonic(), self._sampler.idle_seconds
        groups = [entry.group for entry in self._batch]
        self._score_unfinished()
        samples = []
        for algorithm in dict.fromkeys(self._algorithms.values()):
            if own := [group for group in groups if self._algorithms[group.source] is algorithm]:
                samples += await algorithm.samples(own)
        ranges = {name: floors.rewards for name, floors in self._floors.items()}
        metrics = train_metrics(groups, self.version, ranges) | self._mixture.pop_skip_metrics()
        result = await self._trainer.step(step, samples)
        self.version += result.updated
        self._buffer.remove(self._batch)
        self._algorithm_states = deepcopy({name: algorithm.state for name, algorithm in self._algorithms.items()})
        for entry in self._batch:
            self._mixture.observe(entry.source, entry.instance, entry.group)
            self._runner.health[entry.source].errors.add(entry.group)
        if result.updated:
            stepped = time.monotonic()
            try:
                await self._sampler.publish(self.version)
            except (Exception, asyncio.CancelledError) as cause:
                raise FailedAfterStep(cause, metrics | result.metrics | result.speed, groups) from cause
            metrics["time/publish"] = time.monotonic() - stepped
        trained = time.monotonic() - started
        idle = self._sampler_idle + self._sampler.idle_seconds - idle_before
        self._buffer.pace(self._waited + trained, self._waited, idle)
        self._warn_without_signal(step, groups, result.metrics["tokens/trained"] > 0)
        self._warn_of_mismatch(result.metrics.get("mismatch_kl/mean", 0.0))
        times = {"time/wait": self._waited, "time/train": trained, "time/sampler_idle": idle}
        return metrics | result.metrics | result.speed | times, groups

    def state(self) -> dict[str, Any]:
        untrained = [(entry.source, entry.instance) for entry in self._buffer.entries]
        worked = {source.name: self._runner.health[source].known_good for source in self._mixture.sources}
        return {
            "version": self.version,
            "sources": self._mixture.state(untrained),
            "algorithms": self._algorithm_states,
            "floors": {name: floors.state() for name, floors in self._floors.items()},
            "known_good": {name: instance.index for name, instance in worked.items() if instance},
        }

    async def restore(self, state: dict[str, Any]) -> None:
        self.version = state["version"]
        for name, algorithm in self._algorithms.items():
            algorithm.state |= deepcopy(state["algorithms"].get(name, {}))
        self._algorithm_states = state["algorithms"]
        for name, floors in self._floors.items():
            if stored := state.get("floors", {}).get(name):
                floors.restore(**stored)
        await self._mixture.restore(state["sources"])
        for source in self._mixture.sources:  # so that a resume during an outage waits, and uses up no tasks
            if source.name in state["known_good"]:
                (self._runner.health[source].known_good,) = await source.read(0, [state["known_good"][source.name]])

    async def aclose(self) -> None:
        running = [entry.running for entry in self._buffer.entries if entry.running]
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    async def _admit(self, step: int) -> None:
        steps_left = self._max_steps and self._max_steps - step + 1
        while self._buffer.has_room(steps_left) and (drawn := await self._mixture.next_task()):
            self._buffer.add(*drawn, step)
        for entry in self._buffer.entries:  # all at once, as lockstep needs
            if entry.running is None:
                entry.running = asyncio.create_task(
                    self._runner.run_group(entry.source, entry.instance, entry.instance.epoch)
                )

    def _score_unfinished(self) -> None:
        for entry in self._batch:
            self._floors[entry.source.name].observe(entry.group)
        for entry in self._batch:
            if entry.source.config.env.train_unfinished:
                self._floors[entry.source.name].score_unfinished(entry.group)

    def _warn_without_signal(self, step: int, groups: list[Group], had_signal: bool) -> None:
        streak = self._steps_without_signal = 0 if had_signal else self._steps_without_signal + 1
        if streak % 25 == EXPLAIN_NO_SIGNAL_AT:
            logger.warning("%d steps in a row have had no signal: %s.", streak, explain_no_signal(groups))
        elif streak:
            logger.warning("Step %d had no signal, and updated nothing.", step)

    def _warn_of_mismatch(self, mismatch: float) -> None:
        streak = self._steps_with_mismatch = self._steps_with_mismatch + 1 if mismatch > HIGH_MISMATCH_KL else 0
        if streak % 25 == 3:
            logger.warning(
                "mismatch_kl has been above %g for %d steps. The sampler may not have the trainer's weights, "
                "or they move too far within max_off_policy_steps.",
                HIGH_MISMATCH_KL,
                streak,
            )
