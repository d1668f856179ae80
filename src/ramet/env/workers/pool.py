"""The pool of worker processes that runs one source's environment. The rest of ramet reaches workers only through it.

A source is an environment with its settings, and a job (see `ramet.env.jobs`) is usually one of its rollouts.

Jobs normally run on shared workers, many at a time. A job that loses its worker, or fails on a resource limit of the
process, may be the victim of another job, so it is run again. If that happens twice, it runs alone on a solo worker,
where any failure is its own. Workers that have died or become unhealthy are replaced.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ramet.env.config import EnvConfig, TimeoutConfig
from ramet.env.jobs import (
    Attempt,
    EnvironmentInfo,
    FetchTasksJob,
    JobResult,
    ListTaskIdsJob,
    LoadJob,
    RolloutJob,
    WorkerJob,
)
from ramet.env.objects import check_object_is_given
from ramet.env.workers.process import JobInterrupted, ResourceLimitHit, WorkerProcess, refuse_edited_code
from ramet.errors import RunError, UserError
from ramet.rollouts import Task
from ramet.system import code_versions

logger = logging.getLogger(__name__)

SHARED_ATTEMPTS = 2
"""How many times a job may be interrupted on a shared worker before it is run alone."""
MAX_SOLO_WORKERS = 4
"""How many jobs of one source may run alone at the same time."""

BeginAttempt = Callable[[], AbstractContextManager[tuple[WorkerJob, Attempt]]]
"""Returns a context that spans one attempt at a job, and gives the job and its `Attempt`."""
WhileQueued = Callable[[], AbstractContextManager[None]]
"""Returns a context that is open while a job waits for a solo worker."""


class DidNotLoad(UserError):
    """A worker could not load the environment."""


WORKER_FAILURE_CAUSES = ("crash", DidNotLoad.__name__)
"""The values of `JobResult.cause` which mean that the whole worker failed, and not just one job."""


class WorkerPool:
    """Starts the workers of one source, spreads jobs over them, and replaces them as needed."""

    def __init__(self, name: str, config: EnvConfig, log_stem: Path) -> None:
        """Create the pool of the source `name`. Each worker will write its output to `<log_stem>.worker-<n>.log`."""
        self._name = name
        self._config = config
        self._log_stem = log_stem
        self.task_count: int | None = None
        """The number of tasks once the pool has started, or None if they come from an iterator."""
        self.scores_groups = False
        """Whether the environment has a `score_group` function."""

        self._shared_workers: list[WorkerProcess] = []
        self._idle_solo_workers: list[WorkerProcess] = []
        self._all_workers: list[WorkerProcess] = []
        self._worker_numbers = itertools.count()
        self._starting_workers = asyncio.Lock()
        self._solo_slots = asyncio.Semaphore(MAX_SOLO_WORKERS)
        # Loading the environment and reading its tasks may take much longer than an episode is allowed to.
        self._loading_timeout = TimeoutConfig(rollout=None, idle=max(config.timeout.idle, TimeoutConfig().idle))
        self._loaded_code: code_versions.Versions = {}
        self._has_loaded = False
        self._last_load_failure: DidNotLoad | None = None
        self._succeeded_since_replacement = False

    async def start(self) -> None:
        """Start the shared workers, and wait until they have loaded the environment."""
        check_object_is_given(self._name, self._config)
        await self._least_busy_worker()

    async def close(self) -> None:
        """Stop all workers."""
        await asyncio.gather(*(worker.close() for worker in self._all_workers))

    async def fetch(self, indices: list[int]) -> list[Task]:
        """Return the tasks at `indices`. The list stops short at the end of the tasks, or if the tasks are large."""
        return await self._read_tasks(FetchTasksJob(indices))

    async def task_ids(self) -> list[str | int]:
        """Return the id of every task."""
        return await self._read_tasks(ListTaskIdsJob())

    async def run(
        self, begin: BeginAttempt, timeout: TimeoutConfig | None = None, queued: WhileQueued = nullcontext
    ) -> JobResult:
        """Run a job, and run it again after an error as often as `env.retries` allows.

        `begin` is called for every attempt, so that each starts from a clean state.
        """
        for _ in range(1 + self._config.retries):
            try:
                result = await self._run_despite_interruptions(begin, timeout or self._config.timeout, queued)
            except DidNotLoad as failure:
                # The environment has loaded before, so this may be a passing outage of something that `setup` opens.
                result = JobResult("error", cause=DidNotLoad.__name__, error=str(failure))
            if result.outcome != "error":
                break
        return result

    async def run_without_model(self, job: WorkerJob, timeout: TimeoutConfig) -> JobResult:
        """Run a job that makes no model calls."""
        return await self.run(lambda: nullcontext((job, Attempt(None))), timeout)

    def retire_workers(self) -> None:
        """Let the present workers exit once their jobs have ended, so that later jobs go to new ones."""
        if self._config.workers:
            for worker in (*self._shared_workers, *self._idle_solo_workers):
                worker.retire()

    async def try_fresh_workers(self) -> None:
        """Replace the workers, in case their state makes the source fail. Keep them if a new worker cannot load."""
        if not self._config.workers or code_versions.edited_since(self._loaded_code):
            return
        async with self._starting_workers:
            with suppress(DidNotLoad):
                fresh_worker = await self._start_worker()
                self.retire_workers()
                self._shared_workers.append(fresh_worker)

    async def _read_tasks(self, job: WorkerJob) -> Any:
        result = await self.run_without_model(job, self._loading_timeout)
        if result.outcome != "ok":
            raise UserError(f"The tasks of source {self._name!r} cannot be read. {result.error}")
        return result.value

    async def _run_despite_interruptions(
        self, begin: BeginAttempt, timeout: TimeoutConfig, queued: WhileQueued
    ) -> JobResult:
        """Try the job on the shared workers, and run it alone if it keeps being interrupted there."""
        for attempt_number in range(SHARED_ATTEMPTS):
            worker = await self._least_busy_worker()
            try:
                # A job that hits a resource limit for the second time has probably done so by itself.
                return await self._run_on(worker, begin, timeout, blame_worker_for_limit=attempt_number == 0)
            except JobInterrupted as interruption:
                logger.info("A job of source %r runs again: %s", self._name, interruption)
        with queued():
            await self._solo_slots.acquire()
        try:
            return await self._run_alone(begin, timeout)
        finally:
            self._solo_slots.release()

    async def _run_alone(self, begin: BeginAttempt, timeout: TimeoutConfig) -> JobResult:
        """Run the job on a worker that runs nothing else, so that a crash is the job's own error."""
        while True:
            self._idle_solo_workers = [worker for worker in self._idle_solo_workers if _is_usable(worker)]
            is_reused = bool(self._idle_solo_workers)
            worker = self._idle_solo_workers.pop() if is_reused else await self._start_worker()
            try:
                return await self._run_on(worker, begin, timeout, blame_worker_for_limit=is_reused)
            except ResourceLimitHit as hit:
                # On a reused worker, earlier jobs may have used up the resource. The job then gets another worker.
                if not (is_reused and worker.retired):
                    return hit.result
            except JobInterrupted as interruption:
                return JobResult("error", cause="crash", error=str(interruption))
            finally:
                self._idle_solo_workers.append(worker)

    async def _run_on(
        self, worker: WorkerProcess, begin: BeginAttempt, timeout: TimeoutConfig, blame_worker_for_limit: bool
    ) -> JobResult:
        """Make one attempt at a job. With `blame_worker_for_limit`, hitting a limit marks the worker as unhealthy."""
        try:
            with begin() as (job, attempt):
                result = await worker.run(job, attempt, timeout)
            if isinstance(job, RolloutJob) and result.outcome == "ok":
                self._succeeded_since_replacement = True
            return result
        except ResourceLimitHit as hit:
            if blame_worker_for_limit:
                worker.health_problem = f"has reached its limit of {hit.resource_name}"
            raise
        finally:
            self._loaded_code |= worker.loaded_code
            self._retire_if_unhealthy(worker)

    def _retire_if_unhealthy(self, worker: WorkerProcess) -> None:
        if not worker.health_problem or worker.retired or not self._config.workers:
            return
        # Each replacement needs a success first, so that a source which never works does not start workers forever.
        if not self._succeeded_since_replacement:
            return
        logger.warning(
            "A worker of source %r %s, and is replaced. See %s.", self._name, worker.health_problem, worker.log
        )
        self._succeeded_since_replacement = False
        worker.retire()

    async def _least_busy_worker(self) -> WorkerProcess:
        """Return the shared worker with the fewest jobs, after starting any workers that are missing."""
        failure_before_waiting = self._last_load_failure
        async with self._starting_workers:
            if self._last_load_failure is not failure_before_waiting:
                # The jobs that waited for one start share its failure, instead of each trying again in turn.
                raise DidNotLoad(str(self._last_load_failure))
            await self._remove_unusable_workers()
            missing = max(1, self._config.workers) - len(self._shared_workers)
            if missing:
                try:
                    self._shared_workers += await asyncio.gather(*(self._start_worker() for _ in range(missing)))
                except DidNotLoad as failure:
                    self._last_load_failure = failure
                    raise
        return min(self._shared_workers, key=lambda worker: (worker.retired, len(worker.jobs)))

    async def _remove_unusable_workers(self) -> None:
        for worker in [worker for worker in self._shared_workers if not _is_usable(worker)]:
            self._shared_workers.remove(worker)
            if not worker.retired:
                logger.warning("A worker of source %r has ended, and is replaced. See %s.", self._name, worker.log)
            elif not worker.jobs:
                await worker.close()  # Its `setup` may hold a port or a lock that the next worker needs.

    async def _start_worker(self) -> WorkerProcess:
        """Start a worker, and check that it loads the same code and finds as many tasks as the earlier ones."""
        refuse_edited_code(code_versions.edited_since(self._loaded_code))
        worker = self._new_worker()
        await worker.start()
        self._all_workers = [other for other in self._all_workers if not other.dead]
        self._all_workers.append(worker)

        info = await self._load_environment(worker)
        if self._has_loaded and info.task_count != self.task_count:
            raise RunError(
                f"The tasks of source {self._name!r} have changed during the run: a new worker finds "
                f"{info.task_count} where there were {self.task_count}. Restore them, and use --resume."
            )
        self._has_loaded = True
        self._loaded_code |= worker.loaded_code
        self.task_count = info.task_count
        self.scores_groups = info.scores_groups
        return worker

    def _new_worker(self) -> WorkerProcess:
        if self._config.workers:
            return WorkerProcess(log=Path(f"{self._log_stem}.worker-{next(self._worker_numbers)}.log"))
        given = self._config.given_object
        return WorkerProcess(log=None, environment=given.environment if given else None)

    async def _load_environment(self, worker: WorkerProcess) -> EnvironmentInfo:
        path, args = self._config.target
        given = self._config.given_object
        job = LoadJob(path, args, pickled=given.pickled if given else None)
        try:
            result = await worker.run(job, Attempt(None), self._loading_timeout)
        except JobInterrupted as interruption:
            result = JobResult("error", error=str(interruption))
        if result.outcome != "ok":
            await worker.close()
            raise DidNotLoad(f"The environment of source {self._name!r} did not load. {result.error}")
        return result.value


def _is_usable(worker: WorkerProcess) -> bool:
    return not worker.dead and not worker.retired
