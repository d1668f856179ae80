"""Evaluation during training. The caller holds back the next update, so all of it is on one policy version.

What a resumed evaluation has done, and what it still owes. `episodes.jsonl` is its only state.

One pass over some sources, of any length: groups are played through a window, and written as they finish.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable
from functools import cache
from pathlib import Path

from ramet.monitor.monitor import Monitor
from ramet.monitor.scores import EvalSummary, Scoreboard, episode_position, summaries_to_metrics
from ramet.orchestrate.config import EvalSources
from ramet.orchestrate.rollout_runner import RolloutRunner
from ramet.orchestrate.source import Source, TaskInstance
from ramet.records import Group, Metrics
from ramet.rundir.episode_records import EpisodeRecord
from ramet.system.concurrency import gather_or_cancel, task_group


def eval_sources(config: EvalSources | None, seed: int, log_stem: Path) -> list[Source]:
    return [Source("eval", source, source.group_size, seed, log_stem) for source in config.source] if config else []


class OnlineEvaluator:
    name = "eval"

    def __init__(
        self,
        sources: list[Source],
        interval: int,
        runner: RolloutRunner,
        monitor: Monitor,
        publish: Callable[[int], Awaitable[None]] | None = None,
    ) -> None:
        """`publish` brings the sampler up to a step, where training does not."""
        self._publish = publish
        self._sources, self.interval, self._runner, self._monitor = sources, interval, runner, monitor
        self._last_metrics: Metrics | None = None

    async def measure(self, step: int) -> None:
        started = time.monotonic()
        self._monitor.set_activity("evaluating")
        if self._publish:
            await self._publish(step)
        draws = []
        for source in self._sources:
            source.rewind()
            while instance := await source.next_task(epochs=1):
                draws.append((source, instance))
        groups: list[Group] = await gather_or_cancel(self._play(source, instance, step) for source, instance in draws)
        seconds = time.monotonic() - started
        for source in self._sources:
            self._runner.health[source].check_ever_worked()
        # Nothing is awaited from here on, so an evaluation that is interrupted writes nothing.
        boards = {source.name: Scoreboard(self._earlier_rewards(source)) for source in self._sources}
        for record in self._monitor.record_episodes(step, groups):
            boards[record["source"]].add(record)
        summaries = {name: board.summary() for name, board in boards.items()}
        self._last_metrics = {"time/eval": seconds} | summaries_to_metrics(summaries)
        self._monitor.record(step, self._last_metrics)
        for source in self._sources:
            errors = self._runner.health[source].errors
            errors.clear()
            for group in groups:
                if group.source == source.name:
                    errors.add(group)
            if step == 0:  # Later on, training goes on, and the last evaluation is checked once the model is saved.
                errors.check()

    def _earlier_rewards(self, source: Source) -> list[float]:
        """Return the range of the rewards so far. A model that learns to hang on its worst tasks must gain nothing."""
        if self._last_metrics is None:
            self._last_metrics = {}
            for line in self._monitor.read_metrics():
                if "time/eval" in line:
                    self._last_metrics = line
        keys = (f"eval/{source.name}/range/{end}" for end in ("low", "high"))
        return [self._last_metrics[key] for key in keys if key in self._last_metrics]

    async def _play(self, source: Source, instance: TaskInstance, step: int) -> Group:
        group = await self._runner.run_group(source, instance, step)
        self._monitor.send_heartbeat()
        return group


class EvalProgress:
    """A set of siblings is held as the bits of an integer."""

    def __init__(self, model: str) -> None:
        """`model` is the one that is evaluated. A run of format 1 may hold episodes that another has made."""
        self._is_the_model = cache(lambda name: Path(name).resolve() == Path(model).resolve())
        self._done: defaultdict[str, dict[int, int]] = defaultdict(dict)  # by source and task index
        self.known_good: dict[Source, TaskInstance] = {}
        """A task that has had a successful episode."""
        self.planned: dict[Source, int | None] = {}
        """Episodes, done or owed. None for an iterator that has not been read."""

    async def reconcile(self, sources: list[Source], records: Iterable[EpisodeRecord]) -> None:
        """An episode is done if it is no error, the config still asks for it, and its task and model are the same."""
        scored: defaultdict[tuple[str, int, str], int] = defaultdict(int)
        worked = set()
        for record in records:
            if record["outcome"] != "error" and self._is_the_model(record["model"]):
                index, sibling = episode_position(record)
                scored[task := (record["source"], index, record["task_hash"])] |= 1 << sibling
                if record["outcome"] in ("ok", "miss"):
                    worked.add(task)
        for source in sources:
            size, whole = source.size, (1 << source.group_size) - 1
            if scored:
                size = 0
                while instance := await source.next_task(epochs=1):
                    size += 1
                    siblings = scored.get(task := (source.name, instance.index, instance.hash), 0)
                    # What score_group said of an episode holds only among the siblings that it saw.
                    if siblings == whole or (siblings and not source.pool.scores_groups):
                        self._done[source.name][instance.index] = siblings & whole
                    if task in worked:
                        self.known_good[source] = instance
                source.rewind()
            self.planned[source] = size and size * source.group_size

    def is_done(self, record: EpisodeRecord) -> bool:
        index, sibling = episode_position(record)
        return bool(self._done[record["source"]].get(index, 0) >> sibling & 1)

    def owed(self, source: Source, instance: TaskInstance) -> list[int]:
        done = self._done[source.name].get(instance.index, 0)
        return [sibling for sibling in range(source.group_size) if not done >> sibling & 1]


STANDALONE_STEP = 0
"""That of a model before any training."""
WINDOW = 4
"""Open groups hold up to this many times `max_inflight` episodes, so that waiting for a slow one idles no slot."""
REPORT_SECONDS = 60


class StandaloneEvaluator:
    def __init__(self, sources: list[Source], monitor: Monitor, model: str) -> None:
        self._sources, self._monitor = sources, monitor
        self._ledger = EvalProgress(model)
        self._boards = {source.name: Scoreboard() for source in sources}
        self._finished, self._last_report = 0, time.monotonic()
        self._planned: int | None = None

    @property
    def complete(self) -> bool:
        return self._finished == self._planned

    @property
    def summaries(self) -> dict[str, EvalSummary]:
        return {name: board.summary() for name, board in self._boards.items()}

    async def load_progress(self) -> None:
        """Leave in the file only the episodes that are done, so that with those still owed it has each once."""
        await self._ledger.reconcile(self._sources, self._monitor.read_episodes())
        self._monitor.retain_episodes(self._ledger.is_done)
        for record in self._monitor.read_episodes():
            self._boards[record["source"]].add(record)
            self._finished += 1
        planned = self._ledger.planned.values()
        self._planned = None if None in planned else sum(filter(None, planned))
        self._monitor.begin_recording()
        self._monitor.set_total(self._planned)
        self._monitor.set_completed(self._finished)
        if self._finished:
            self._monitor.announce(f"Resuming with {self._progress} done.")

    async def run(self, runner: RolloutRunner, max_inflight: int) -> None:
        self._monitor.set_activity("evaluating")
        for source, instance in self._ledger.known_good.items():
            # Or a resume that owes only tasks which always fail would pass for a source that never worked.
            runner.health[source].known_good = instance
        for source in self._sources:  # The episodes that a resume has kept count too, and none of them is an error.
            runner.health[source].errors.episodes = self._boards[source.name].episodes
        await gather_or_cancel(self._play_source(runner, source, max_inflight) for source in self._sources)

    async def _play_source(self, runner: RolloutRunner, source: Source, max_inflight: int) -> None:
        window = asyncio.Semaphore(min(max_inflight, math.ceil(WINDOW * max_inflight / source.group_size)))

        async def play(instance: TaskInstance, siblings: list[int]) -> None:
            group = await runner.run_group(source, instance, STANDALONE_STEP, siblings)
            for record in self._monitor.record_episodes(STANDALONE_STEP, [group]):
                self._boards[source.name].add(record)
            runner.health[source].errors.add(group)
            self._advance(len(group.episodes))
            window.release()

        async with task_group() as playing:
            while instance := await source.next_task(epochs=1):
                if siblings := self._ledger.owed(source, instance):
                    await window.acquire()
                    playing.create_task(play(instance, siblings))

    def _advance(self, episodes: int) -> None:
        self._finished += episodes
        self._monitor.set_completed(self._finished)
        self._monitor.send_heartbeat()
        if time.monotonic() - self._last_report >= REPORT_SECONDS:  # a log has no progress bar
            self._last_report = time.monotonic()
            self._monitor.announce(f"{self._progress} done.")

    @property
    def _progress(self) -> str:
        return f"{self._finished:,}{f' of {self._planned:,}' if self._planned else ''} episodes"
