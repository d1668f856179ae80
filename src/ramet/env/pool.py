"""An environment's workers. A job that loses its worker is run again, and alone if that happens twice."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from ramet.env.attempt import Attempt
from ramet.env.config import EnvConfig, TimeoutConfig
from ramet.env.process import Bystander, Worker
from ramet.env.wire import Ending, Fetch, Job, ListIds, Load
from ramet.errors import UserError
from ramet.rollouts import Task

logger = logging.getLogger(__name__)

SHARED_ATTEMPTS = 2
MAX_SOLO_WORKERS = 4

Begin = Callable[[], AbstractContextManager[tuple[Job, Attempt]]]
"""Called afresh for every attempt at a job."""
Queued = Callable[[], AbstractContextManager[None]]
"""Entered while a job waits for its turn to run alone."""


class DidNotLoad(UserError):
    pass


WORKER_CAUSES = "crash", DidNotLoad.__name__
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
        self._untimed = TimeoutConfig(idle=max(config.timeout.idle, TimeoutConfig().idle))
        self.task_count: int | None = None
        """None for an iterator."""
        self.scores_groups = False

    async def start(self) -> None:
        await self._least_busy()

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self._all))

    async def fetch(self, indices: list[int]) -> list[Task]:
        return await self._read(Fetch(indices))

    async def task_ids(self) -> list[str | int]:
        return await self._read(ListIds())

    async def run_plain(self, job: Job, timeout: TimeoutConfig) -> Ending:
        """For a job that calls no model."""
        return await self.run(lambda: nullcontext((job, Attempt(None))), timeout)

    async def run(self, begin: Begin, timeout: TimeoutConfig | None = None, queued: Queued = nullcontext) -> Ending:
        for _ in range(1 + self._config.retries):
            try:
                ending = await self._run_to_an_end(begin, timeout or self._config.timeout, queued)
            except DidNotLoad as failure:  # it once did, so this may be an outage of something that `setup` opens
                ending = Ending("error", cause=DidNotLoad.__name__, error=str(failure))
            if ending.outcome != "error":
                break
        return ending

    async def _read(self, job: Job) -> Any:
        ending = await self.run_plain(job, self._untimed)
        if ending.outcome != "ok":
            raise UserError(f"The tasks of source {self._name!r} cannot be read. {ending.error}")
        return ending.value

    async def _run_to_an_end(self, begin: Begin, timeout: TimeoutConfig, queued: Queued) -> Ending:
        for _ in range(SHARED_ATTEMPTS):
            worker = await self._least_busy()
            try:
                with begin() as (job, attempt):
                    return await worker.run(job, attempt, timeout)
            except Bystander as loss:
                logger.info("A job of source %r runs again: %s", self._name, loss)
        with queued():
            await self._solo.acquire()
        try:
            return await self._run_alone(begin, timeout)
        finally:
            self._solo.release()

    async def _run_alone(self, begin: Begin, timeout: TimeoutConfig) -> Ending:
        self._spare = [worker for worker in self._spare if not worker.dead]
        worker = self._spare.pop() if self._spare else await self._start_worker()
        try:
            with begin() as (job, attempt):
                return await worker.run(job, attempt, timeout)
        except Bystander as loss:
            return Ending("error", cause="crash", error=str(loss))
        finally:
            self._spare.append(worker)

    async def _least_busy(self) -> Worker:
        async with self._starting:
            for worker in [worker for worker in self._shared if worker.dead]:
                logger.warning("A worker of source %r has ended, and is replaced. See %s.", self._name, worker.log)
                self._shared.remove(worker)
            if missing := max(1, self._config.workers) - len(self._shared):
                self._shared += await asyncio.gather(*(self._start_worker() for _ in range(missing)))
        return min(self._shared, key=lambda worker: len(worker.jobs))

    async def _start_worker(self) -> Worker:
        log = Path(f"{self._log_stem}.worker-{next(self._worker_numbers)}.log")
        worker = Worker(log if self._config.workers else None)
        await worker.start()
        self._all = [*(other for other in self._all if not other.dead), worker]
        try:
            ending = await worker.run(Load(*self._config.target), Attempt(None), self._untimed)
        except Bystander as loss:
            ending = Ending("error", error=str(loss))
        if ending.outcome != "ok":
            await worker.close()
            raise DidNotLoad(f"The environment of source {self._name!r} did not load. {ending.error}")
        self.task_count, self.scores_groups = ending.value.task_count, ending.value.scores_groups
        return worker
