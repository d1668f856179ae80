"""An environment's workers. A job that loses its worker is run again, and alone if that happens twice."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from pathlib import Path

from ramet.env.config import EnvConfig, TimeoutConfig
from ramet.env.process import Answerer, Bystander, Worker
from ramet.env.wire import Ending, Fetch, Job, Load
from ramet.errors import UserError
from ramet.records import Task

logger = logging.getLogger(__name__)

SHARED_ATTEMPTS = 2
MAX_SOLO_WORKERS = 4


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

    async def start(self) -> None:
        await self._least_busy()

    async def close(self) -> None:
        await asyncio.gather(*(worker.close() for worker in self._all))

    async def fetch(self, indices: list[int]) -> list[Task]:
        ending = await self.run(Fetch(indices), timeout=self._untimed)
        if ending.outcome != "ok":
            raise UserError(f"The tasks of source {self._name!r} cannot be read. {ending.error}")
        return ending.value

    async def run(
        self, job: Job, begin: Callable[[], Answerer | None] = lambda: None, timeout: TimeoutConfig | None = None
    ) -> Ending:
        """`begin` is called at every attempt, and gives what answers that attempt's model calls."""
        timeout = timeout or self._config.timeout
        for _ in range(SHARED_ATTEMPTS):
            try:
                return await (await self._least_busy()).run(job, timeout, begin())
            except Bystander as loss:
                logger.info("A job of source %r runs again: %s", self._name, loss)
        async with self._solo:
            self._spare = [worker for worker in self._spare if not worker.dead]
            worker = self._spare.pop() if self._spare else await self._start_worker()
            try:
                return await worker.run(job, timeout, begin())
            except Bystander as loss:
                return Ending("error", cause="crash", error=str(loss))
            finally:
                self._spare.append(worker)

    async def _least_busy(self) -> Worker:
        async with self._starting:
            self._shared = [worker for worker in self._shared if not worker.dead]
            if missing := max(1, self._config.workers) - len(self._shared):
                self._shared += await asyncio.gather(*(self._start_worker() for _ in range(missing)))
        return min(self._shared, key=lambda worker: len(worker.jobs))

    async def _start_worker(self) -> Worker:
        log = Path(f"{self._log_stem}.worker-{next(self._worker_numbers)}.log")
        worker = Worker(log if self._config.workers else None)
        await worker.start()
        self._all = [*(other for other in self._all if not other.dead), worker]
        try:
            ending = await worker.run(Load(self._config.id, self._config.args), self._untimed)
        except Bystander as loss:
            ending = Ending("error", error=str(loss))
        if ending.outcome != "ok":
            raise UserError(f"The environment of source {self._name!r} did not load. {ending.error}")
        self.task_count = ending.value
        return worker
