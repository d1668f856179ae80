"""Evaluates a model: runs every task of the eval sources once, and records the episodes and their scores.

There are two ways to do so, which differ in what an interruption leaves behind:

- `OnlineEvaluator` runs between the steps of training. It writes nothing until it has finished, so an interrupted
  evaluation simply runs again.
- `StandaloneEvaluator` is for `ramet eval`, which may be long. It writes each group as it finishes, and a resumed run
  does only what is missing.

The scores themselves are computed from the written records, by `ramet.monitor.scores`.
"""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ramet.monitor.monitor import Monitor
from ramet.monitor.scores import EvalSummary, Scoreboard, episode_position, summaries_to_metrics
from ramet.orchestrate.config import EvalSources
from ramet.orchestrate.rollout_runner import RolloutRunner
from ramet.orchestrate.source import Source, TaskInstance
from ramet.records import Group, Metrics, Sampler
from ramet.rundir.episode_records import EpisodeRecord
from ramet.system.concurrency import gather_or_cancel, task_group

STANDALONE_STEP = 0
"""`ramet eval` records its episodes under this step, which is that of a model before any training."""
OPEN_EPISODES_PER_SLOT = 4
"""The unfinished groups of a source hold up to this many times `max_inflight` episodes.

That is enough that no slot is idle while groups wait for their slowest episodes, and it still bounds the memory.
"""
PROGRESS_REPORT_SECONDS = 60


def eval_sources(config: EvalSources | None, seed: int, log_stem: Path) -> list[Source]:
    """Return a `Source`, not yet started, for each eval source of the config."""
    if config is None:
        return []
    return [Source("eval", source, source.group_size, seed, log_stem) for source in config.source]


class OnlineEvaluator:
    """Evaluates the policy during training.

    The caller must not update the weights while `measure` runs, so that all of its episodes come from one version.
    """

    name = "eval"
    """A checkpoint records under this name at which step the policy was last evaluated."""

    def __init__(
        self,
        sources: list[Source],
        interval: int,
        runner: RolloutRunner,
        sampler: Sampler,
        monitor: Monitor,
    ) -> None:
        self.interval = interval
        self._sampler = sampler
        self._sources = sources
        self._runner = runner
        self._monitor = monitor
        self._last_metrics: Metrics | None = None

    async def measure(self, step: int) -> None:
        """Run all the eval tasks, and record their episodes and scores under this step."""
        started = time.monotonic()
        self._monitor.set_activity("evaluating")
        # Sending weights to engines can take minutes, which must not count towards the episodes' timeouts.
        await self._sampler.catch_up()
        groups = await self._run_all_tasks(step)
        seconds = time.monotonic() - started
        for source in self._sources:
            self._runner.health[source].check_ever_worked()

        # Nothing is awaited from here on, so an evaluation that is interrupted writes nothing.
        scoreboards = {source.name: Scoreboard(self._earlier_reward_range(source)) for source in self._sources}
        for record in self._monitor.record_episodes(step, groups):
            scoreboards[record["source"]].add(record)
        summaries = {name: scoreboard.summary() for name, scoreboard in scoreboards.items()}
        self._last_metrics = {"time/eval": seconds} | summaries_to_metrics(summaries)
        self._monitor.record(step, self._last_metrics)
        self._count_errors(step, groups)

    async def _run_all_tasks(self, step: int) -> list[Group]:
        # All the tasks are fetched first, so that their groups start together, as deterministic runs need.
        tasks = []
        for source in self._sources:
            source.rewind()
            while instance := await source.next_task(epochs=1):
                tasks.append((source, instance))
        return await gather_or_cancel(self._run_group(source, instance, step) for source, instance in tasks)

    async def _run_group(self, source: Source, instance: TaskInstance, step: int) -> Group:
        group = await self._runner.run_group(source, instance, step)
        self._monitor.send_heartbeat()
        return group

    def _earlier_reward_range(self, source: Source) -> list[float]:
        """Return the lowest and highest reward that earlier evaluations saw in a source, or nothing if there was none.

        Timeouts count as the lowest reward. Carrying that over means that a model gains nothing by learning to hang on
        its worst tasks.
        """
        if self._last_metrics is None:
            # After a resume, the last evaluation is found in the run's metrics.
            self._last_metrics = {}
            for metrics in self._monitor.read_metrics():
                if "time/eval" in metrics:
                    self._last_metrics = metrics
        keys = [f"eval/{source.name}/range/low", f"eval/{source.name}/range/high"]
        return [self._last_metrics[key] for key in keys if key in self._last_metrics]

    def _count_errors(self, step: int, groups: list[Group]) -> None:
        """Set each source's error tally to the errors of this evaluation.

        Too many errors end the run at once only at step 0. Later on, training continues, and the tally of the last
        evaluation is checked after the model has been saved.
        """
        for source in self._sources:
            errors = self._runner.health[source].errors
            errors.clear()
            for group in groups:
                if group.source == source.name:
                    errors.add(group)
            if step == 0:
                errors.check()


class StandaloneEvaluator:
    """Runs `ramet eval`: one pass over sources of any length. Call `load_progress` first, and then `run`."""

    def __init__(self, sources: list[Source], monitor: Monitor, model: str) -> None:
        self._sources = sources
        self._monitor = monitor
        self._progress = EvalProgress(model)
        self._scoreboards = {source.name: Scoreboard() for source in sources}
        self._finished_episodes = 0
        self._total_episodes: int | None = None
        self._last_report = time.monotonic()

    @property
    def complete(self) -> bool:
        """Whether it is known that no episode is left to run."""
        return self._finished_episodes == self._total_episodes

    @property
    def summaries(self) -> dict[str, EvalSummary]:
        """The scores so far, by source name."""
        return {name: scoreboard.summary() for name, scoreboard in self._scoreboards.items()}

    async def load_progress(self) -> None:
        """Score the episodes that an earlier attempt has done, and take all other records out of `episodes.jsonl`.

        Once the missing episodes have been run, the file then has each episode exactly once.
        """
        await self._progress.load(self._sources, self._monitor.read_episodes())
        self._monitor.retain_episodes(self._progress.is_done)
        for record in self._monitor.read_episodes():
            self._scoreboards[record["source"]].add(record)
            self._finished_episodes += 1
        self._total_episodes = self._progress.total_episodes

        self._monitor.begin_recording()
        self._monitor.set_total(self._total_episodes)
        self._monitor.set_completed(self._finished_episodes)
        if self._finished_episodes:
            self._monitor.announce(f"Resuming with {self._describe_progress()} done.")

    async def run(self, runner: RolloutRunner, max_inflight: int) -> None:
        """Run all the episodes that are not done yet."""
        self._monitor.set_activity("evaluating")
        # The kept episodes count towards each source's health. Otherwise a resume whose remaining tasks always fail
        # would look like a source that has never worked, or whose episodes are mostly errors.
        for source, instance in self._progress.known_good.items():
            runner.health[source].known_good = instance
        for source in self._sources:
            runner.health[source].errors.episodes = self._scoreboards[source.name].episodes
        await gather_or_cancel(self._run_source(runner, source, max_inflight) for source in self._sources)

    async def _run_source(self, runner: RolloutRunner, source: Source, max_inflight: int) -> None:
        """Run a source's missing episodes, with a bounded number of groups open at a time."""
        max_open_groups = math.ceil(OPEN_EPISODES_PER_SLOT * max_inflight / source.group_size)
        open_groups = asyncio.Semaphore(min(max_inflight, max_open_groups))

        async def run_group(instance: TaskInstance, siblings: list[int]) -> None:
            group = await runner.run_group(source, instance, STANDALONE_STEP, siblings)
            for record in self._monitor.record_episodes(STANDALONE_STEP, [group]):
                self._scoreboards[source.name].add(record)
            runner.health[source].errors.add(group)
            self._report_finished(len(group.episodes))
            open_groups.release()

        async with task_group() as running:
            while instance := await source.next_task(epochs=1):
                siblings = self._progress.missing_siblings(source, instance)
                if siblings:
                    await open_groups.acquire()
                    running.create_task(run_group(instance, siblings))

    def _report_finished(self, episodes: int) -> None:
        self._finished_episodes += episodes
        self._monitor.set_completed(self._finished_episodes)
        self._monitor.send_heartbeat()
        # A log file has no progress bar, so the progress is also printed now and then.
        if time.monotonic() - self._last_report >= PROGRESS_REPORT_SECONDS:
            self._last_report = time.monotonic()
            self._monitor.announce(f"{self._describe_progress()} done.")

    def _describe_progress(self) -> str:
        if self._total_episodes:
            return f"{self._finished_episodes:,} of {self._total_episodes:,} episodes"
        return f"{self._finished_episodes:,} episodes"


class _TaskKey(NamedTuple):
    """What a recorded episode must share with a task of the current run, in order to count for it."""

    source: str
    task_index: int
    task_hash: str


class EvalProgress:
    """Works out from `episodes.jsonl` which episodes of a resumed evaluation are done. No other state is needed.

    An episode is done if it did not end in an error, the config still asks for it, and neither its task nor the model
    has changed. The episodes of one task, its *siblings*, are numbered from 0. To save memory, a set of siblings is
    held as the bits of an integer.
    """

    def __init__(self, model: str) -> None:
        # A run directory of format 1 may also hold episodes that another model has made.
        self._is_evaluated_model = cache(lambda name: Path(name).resolve() == Path(model).resolve())
        self._done_siblings: defaultdict[str, dict[int, int]] = defaultdict(dict)
        """The siblings that are done, by source name and task index."""
        self.known_good: dict[Source, TaskInstance] = {}
        """For each source that has worked before, a task on which it did."""
        self.total_episodes: int | None = None
        """The number of episodes, whether done or missing. It is None if a source's iterator has not been read."""

    async def load(self, sources: list[Source], records: Iterable[EpisodeRecord]) -> None:
        """Match the recorded episodes with the sources' current tasks."""
        scored_siblings: defaultdict[_TaskKey, int] = defaultdict(int)
        tasks_that_worked: set[_TaskKey] = set()
        for record in records:
            if record["outcome"] == "error" or not self._is_evaluated_model(record["model"]):
                continue
            index, sibling = episode_position(record)
            key = _TaskKey(record["source"], index, record["task_hash"])
            scored_siblings[key] |= 1 << sibling
            if record["outcome"] in ("ok", "miss"):
                tasks_that_worked.add(key)

        self.total_episodes = 0
        for source in sources:
            task_count = source.size
            # Without any records there is nothing to match, so the tasks are not read.
            if scored_siblings:
                task_count = await self._match_tasks(source, scored_siblings, tasks_that_worked)
            if task_count is None or self.total_episodes is None:
                self.total_episodes = None
            else:
                self.total_episodes += task_count * source.group_size

    def is_done(self, record: EpisodeRecord) -> bool:
        """Tell whether the episode of this record has been done already."""
        index, sibling = episode_position(record)
        return self._is_done(record["source"], index, sibling)

    def missing_siblings(self, source: Source, instance: TaskInstance) -> list[int]:
        """Return the numbers of a task's episodes that still have to be run."""
        siblings = range(source.group_size)
        return [sibling for sibling in siblings if not self._is_done(source.name, instance.index, sibling)]

    def _is_done(self, source_name: str, task_index: int, sibling: int) -> bool:
        done = self._done_siblings[source_name].get(task_index, 0)
        return bool(done & (1 << sibling))

    async def _match_tasks(
        self, source: Source, scored_siblings: dict[_TaskKey, int], tasks_that_worked: set[_TaskKey]
    ) -> int:
        """Go through a source's tasks, note which of their episodes are done, and return the number of tasks."""
        whole_group = (1 << source.group_size) - 1
        task_count = 0
        while instance := await source.next_task(epochs=1):
            task_count += 1
            key = _TaskKey(source.name, instance.index, instance.hash)
            siblings = scored_siblings.get(key, 0)
            # A reward from `score_group` depends on the other episodes, so it is kept only if the group is the same.
            if siblings == whole_group or (siblings and not source.pool.scores_groups):
                self._done_siblings[source.name][instance.index] = siblings & whole_group
            if key in tasks_that_worked:
                self.known_good[source] = instance
        source.rewind()
        return task_count
