"""An environment's workers, and their replacement when they die or wear out.

A job that loses its worker, or fails on one of its limits, is run again, and alone if that happens twice.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from ramet.env.config import EnvConfig, TimeoutConfig
from ramet.env.jobs import Attempt, FetchTasksJob, JobResult, ListTaskIdsJob, LoadJob, RolloutJob, WorkerJob
from ramet.env.workers.process import Bystander, LimitHit, Worker, refuse_edited_code
from ramet.errors import RunError, UserError
from ramet.rollouts import Task
from ramet.system import code_versions

logger = logging.getLogger(__name__)

SHARED_ATTEMPTS = 2
MAX_SOLO_WORKERS = 4

Begin = Callable[[], AbstractContextManager[tuple[WorkerJob, Attempt]]]
"""Called afresh for every attempt at a job."""
Queued = Callable[[], AbstractContextManager[None]]
"""Entered while a job waits for its turn to run alone."""


class DidNotLoad(UserError):
    pass


WORKER_FAILURE_CAUSES = "crash", DidNotLoad.__name__
"""Of an ending that befell the whole process."""


class WorkerPool:
    def __init__(self, name: str, config: EnvConfig, log_stem: Path) -> None:
        self._name, self._config, self._log_stem = name, config, log_stem
        self._shared: list[Worker] = []
        self._spare: list[Worker] = []
        self._all: list[Worker] = []
        self._worker_numbers = itertools.count()
        self._starting = asyncio.Lock()
        self._solo = asyncio.Semaphore(MAX_SOLO_WORKERS)
        self._untimed = TimeoutConfig(rollout=None, idle=max(config.timeout.idle, TimeoutConfig().idle))
        self._code: code_versions.Versions = {}
        self._has_loaded = False
        self._load_failure: DidNotLoad | None = None
        # A worn worker is replaced only after a success, so a source that never works starts no stream of them.
        self._worked_since_replacement = False
        self.task_count: int | None = None
        """None for an iterator."""
        self.scores_groups = False

    async def start(self) -> None:
        await self._least_busy()

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self._all))

    async def try_fresh_workers(self) -> None:
        """In case the source fails because of what its workers have been through. They stay if no others load."""
        if not self._config.workers or code_versions.edited_since(self._code):
            return
        async with self._starting:
            with suppress(DidNotLoad):
                fresh = await self._start_worker()
                self.retire_workers()
                self._shared.append(fresh)

    def retire_workers(self) -> None:
        """Give later jobs to new workers, which start once the idle ones have left."""
        if self._config.workers:
            for worker in (*self._shared, *self._spare):
                worker.retire()

    async def fetch(self, indices: list[int]) -> list[Task]:
        return await self._read(FetchTasksJob(indices))

    async def task_ids(self) -> list[str | int]:
        return await self._read(ListTaskIdsJob())

    async def run_without_model(self, job: WorkerJob, timeout: TimeoutConfig) -> JobResult:
        """For a job that calls no model."""
        return await self.run(lambda: nullcontext((job, Attempt(None))), timeout)

    async def run(self, begin: Begin, timeout: TimeoutConfig | None = None, queued: Queued = nullcontext) -> JobResult:
        for _ in range(1 + self._config.retries):
            try:
                ending = await self._run_to_an_end(begin, timeout or self._config.timeout, queued)
            except DidNotLoad as failure:  # it once did, so this may be an outage of something that `setup` opens
                ending = JobResult("error", cause=DidNotLoad.__name__, error=str(failure))
            if ending.outcome != "error":
                break
        return ending

    async def _read(self, job: WorkerJob) -> Any:
        ending = await self.run_without_model(job, self._untimed)
        if ending.outcome != "ok":
            raise UserError(f"The tasks of source {self._name!r} cannot be read. {ending.error}")
        return ending.value

    async def _run_to_an_end(self, begin: Begin, timeout: TimeoutConfig, queued: Queued) -> JobResult:
        for number in range(SHARED_ATTEMPTS):
            worker = await self._least_busy()
            try:
                # A job that hits a limit for the second time has probably done so by itself.
                return await self._run_on(worker, begin, timeout, blame_worker=number == 0)
            except Bystander as loss:
                logger.info("A job of source %r runs again: %s", self._name, loss)
        with queued():
            await self._solo.acquire()
        try:
            return await self._run_alone(begin, timeout)
        finally:
            self._solo.release()

    async def _run_alone(self, begin: Begin, timeout: TimeoutConfig) -> JobResult:
        while True:
            self._spare = [worker for worker in self._spare if not (worker.dead or worker.retired)]
            used = bool(self._spare)
            worker = self._spare.pop() if used else await self._start_worker()
            try:
                return await self._run_on(worker, begin, timeout, blame_worker=used)
            except LimitHit as hit:
                if not (used and worker.retired):
                    return hit.ending
            except Bystander as loss:
                return JobResult("error", cause="crash", error=str(loss))
            finally:
                self._spare.append(worker)

    async def _run_on(self, worker: Worker, begin: Begin, timeout: TimeoutConfig, blame_worker: bool) -> JobResult:
        """With `blame_worker`, a limit that the job hits is taken for the wear of the worker."""
        try:
            with begin() as (job, attempt):
                ending = await worker.run(job, attempt, timeout)
            if isinstance(job, RolloutJob) and ending.outcome == "ok":
                self._worked_since_replacement = True
            return ending
        except LimitHit as hit:
            if blame_worker:
                worker.wear = hit.wear
            raise
        finally:
            self._code |= worker.code
            if worker.wear and self._config.workers and self._worked_since_replacement and not worker.retired:
                logger.warning(
                    "A worker of source %r %s, and is replaced. See %s.", self._name, worker.wear, worker.log
                )
                self._worked_since_replacement = False
                worker.retire()

    async def _least_busy(self) -> Worker:
        earlier_failure = self._load_failure
        async with self._starting:
            if self._load_failure and self._load_failure is not earlier_failure:
                raise DidNotLoad(str(self._load_failure))  # The jobs that waited for one start share its failure.
            await self._drop_the_departed()
            if missing := max(1, self._config.workers) - len(self._shared):
                try:
                    self._shared += await asyncio.gather(*(self._start_worker() for _ in range(missing)))
                except DidNotLoad as failure:
                    self._load_failure = failure
                    raise
        return min(self._shared, key=lambda worker: (worker.retired, len(worker.jobs)))

    async def _drop_the_departed(self) -> None:
        for worker in [worker for worker in self._shared if worker.dead or worker.retired]:
            self._shared.remove(worker)
            if not worker.retired:
                logger.warning("A worker of source %r has ended, and is replaced. See %s.", self._name, worker.log)
            elif not worker.jobs:
                await worker.close()  # Its `setup` may hold a port or a lock that the next one needs.

    async def _start_worker(self) -> Worker:
        refuse_edited_code(code_versions.edited_since(self._code))
        log = Path(f"{self._log_stem}.worker-{next(self._worker_numbers)}.log")
        worker = Worker(log if self._config.workers else None)
        await worker.start()
        self._all = [*(other for other in self._all if not other.dead), worker]
        try:
            ending = await worker.run(LoadJob(*self._config.target), Attempt(None), self._untimed)
        except Bystander as loss:
            ending = JobResult("error", error=str(loss))
        if ending.outcome != "ok":
            await worker.close()
            raise DidNotLoad(f"The environment of source {self._name!r} did not load. {ending.error}")
        if self._has_loaded and ending.value.task_count != self.task_count:
            raise RunError(
                f"The tasks of source {self._name!r} have changed during the run: a new worker finds "
                f"{ending.value.task_count} where there were {self.task_count}. Restore them, and use --resume."
            )
        self._has_loaded = True
        self._code |= worker.code
        self.task_count = ending.value.task_count
        self.scores_groups = ending.value.scores_groups
        return worker
