"""Inside a worker process: runs the user's code, as jobs that the launcher sends."""

import asyncio
import inspect
import itertools
import os
import socket
import sys
from contextlib import AbstractAsyncContextManager
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any

from ramet.env.environment import load_environment
from ramet.env.error_reports import reporting_to, watch_background_errors
from ramet.env.jobs import (
    EnvironmentInfo,
    FetchTasksJob,
    JobResult,
    ListTaskIdsJob,
    LoadJob,
    RolloutJob,
    ScoreGroupJob,
    WorkerJob,
)
from ramet.env.misses import cause_of_miss
from ramet.env.policy import Policy
from ramet.env.tasks import TaskReader
from ramet.env.validation import BadReward, checked_result, unwritable
from ramet.env.workers.diagnostics import ActiveJobMarker, JobThreads, current_job, is_out_of_files, limit_behind
from ramet.env.workers.protocol import Channel, not_plain_data
from ramet.errors import UserError
from ramet.files.json_values import to_jsonable
from ramet.redaction import redact_streams, remember_secrets
from ramet.rollouts import ChatCall, Reply, Result
from ramet.system import clock, code_versions
from ramet.system.reaper import fork_under_reaper
from ramet.system.streams import protect_streams
from ramet.system.user_code import restore_environment, user_traceback

THREAD_GRACE_SECONDS = 10.0
"""A worker is replaced if a thread of a cancelled job is still running after this long."""


class JobRunner:
    def __init__(self, threads: JobThreads | None = None) -> None:
        """A worker with a process of its own has `threads`. One that runs in the launcher cannot be replaced."""
        self._threads = threads
        self._jobs: dict[int, asyncio.Task[JobResult]] = {}
        self._questions: dict[int, asyncio.Future[Reply]] = {}
        self._question_numbers = itertools.count()
        self._setup: asyncio.Task[None] | None = None
        self._leaving = asyncio.Event()

    async def serve(self, connection: socket.socket) -> None:
        """Until the launcher hangs up."""
        self._channel = await Channel.open(connection, self._receive)
        try:
            await self._channel.closed.wait()
        finally:
            clock.stop_following_launcher()
            self._channel.close()
            for job in self._jobs.values():
                job.cancel()
            await asyncio.gather(*self._jobs.values(), return_exceptions=True)
            self._leaving.set()
            if self._setup and not self._setup.done():
                await self._setup

    def _receive(self, verb: str, number: int, payload: Any) -> None:
        if verb == "start":
            context = copy_context()
            context.run(current_job.set, number)
            self._jobs[number] = asyncio.create_task(self._guarded(number, payload), context=context)
            self._jobs[number].add_done_callback(partial(self._report, number))
        elif verb == "cancel" and number in self._jobs:
            self._jobs[number].cancel()
            asyncio.get_running_loop().call_later(THREAD_GRACE_SECONDS, self._look_for_threads, number)
        elif verb == "answer" and (question := self._questions.get(number)) and not question.done():
            question.set_exception(payload) if isinstance(payload, Exception) else question.set_result(payload)

    def _report(self, number: int, job: asyncio.Task[JobResult]) -> None:
        del self._jobs[number]
        if self._threads:
            self._report_on_the_process()
        cancelled = JobResult("error", cause="CancelledError", error="The rollout raised CancelledError.")
        try:
            self._channel.send("end", number, cancelled if job.cancelled() else job.result())
        except Exception as error:
            self._channel.send("end", number, not_plain_data(error))

    def _report_on_the_process(self) -> None:
        if files := code_versions.take_unreported():
            self._channel.send("code", 0, files)
        if is_out_of_files():
            self._channel.send("worn", 0, "has reached its limit of open files")

    def _look_for_threads(self, cancelled: int) -> None:
        if self._threads and self._threads.is_working_for(cancelled):
            self._channel.send("worn", 0, "still runs a thread of an episode that is over")

    async def _guarded(self, number: int, job: WorkerJob) -> JobResult:
        try:
            return JobResult("ok", await self._run(number, job))
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            if not self._threads and isinstance(error, KeyboardInterrupt):
                raise
            if self._threads and (limit := limit_behind(error)):
                self._channel.send("limit", number, limit)
            ending = _failure(job, error)
            return replace(ending, error=to_jsonable(ending.error))  # A message may hold lone surrogates.

    async def _run(self, number: int, job: WorkerJob) -> Any:
        match job:
            case LoadJob(path, args):
                remember_secrets({"args": args})
                self._environment = load_environment(path, args)
                await self._set_up(self._environment.setup)
                self._tasks = TaskReader(self._environment.tasks)
                if self._threads:
                    code_versions.mark_environment_loaded()
                return EnvironmentInfo(self._tasks.count, self._environment.score_group is not None)
            case FetchTasksJob(indices):
                return self._tasks.read(indices)
            case ListTaskIdsJob():
                return [self._tasks.read([index])[0].get("id", index) for index in range(self._tasks.count or 0)]
            case RolloutJob(task):
                policy = Policy(job, partial(self._ask, number))
                with reporting_to(partial(self._channel.send, "report", number)):
                    return _writable_result(await _called("rollout", self._environment.rollout, task, policy))
            case ScoreGroupJob(task, episodes):
                results = list(await _called("score_group", self._environment.score_group, task, episodes))
                if len(results) != len(episodes):
                    raise BadReward(f"score_group returned {len(results)} results for {len(episodes)} episodes.")
                return [_result_or_failure(result) for result in results]

    async def _set_up(self, setup: Any) -> None:
        """One task enters and leaves it, as cancel scopes require."""
        entered = asyncio.get_running_loop().create_future()

        async def hold() -> None:
            async with setup if isinstance(setup, AbstractAsyncContextManager) else setup():
                entered.set_result(None)
                await self._leaving.wait()

        if setup is not None:
            self._setup = asyncio.create_task(hold())
            await asyncio.wait([entered, self._setup], return_when=asyncio.FIRST_COMPLETED)
            if self._setup.done():
                self._setup.result()
            self._setup.add_done_callback(_log_failure_of_setup)

    async def _ask(self, job: int, chat: ChatCall) -> Reply:
        number = next(self._question_numbers)
        self._channel.send("ask", job, (number, chat))
        self._questions[number] = asyncio.get_running_loop().create_future()
        try:
            return await self._questions[number]
        except asyncio.CancelledError:
            self._channel.send("withdraw", job, number)
            raise
        finally:
            del self._questions[number]


async def _called(name: str, function: Any, *arguments: Any) -> Any:
    if not inspect.isawaitable(running := function(*arguments)):
        raise UserError(f"{name} must be an async function: write `async def`.")
    return await running


def _log_failure_of_setup(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and task.exception():
        context = {"message": "The environment's setup failed.", "exception": task.exception()}
        task.get_loop().call_exception_handler(context)


def _failure(job: WorkerJob, error: BaseException) -> JobResult:
    if isinstance(error, UserError):
        return JobResult("error", cause=type(error).__name__, error=str(error))
    if isinstance(job, RolloutJob) and (cause := cause_of_miss(error, job.secret)):
        return JobResult("miss", cause=cause, error=user_traceback(error))
    return JobResult("error", cause=type(error).__name__, error=user_traceback(error))


def _writable_result(returned: Any) -> Result:
    result = checked_result(returned)
    for name, value in vars(result).items():
        if fault := unwritable(value):
            raise BadReward(f"The result's {name} cannot be recorded: {fault}.")
    return result


def _result_or_failure(returned: Any) -> JobResult:
    try:
        return JobResult("ok", _writable_result(returned))
    except BadReward as error:
        return JobResult("error", cause=BadReward.__name__, error=f"From score_group: {error}")


async def _main(connection: int, spotlight: int) -> None:
    for descriptor in (connection, spotlight):  # or a child of the user's would hide this process's death
        os.set_inheritable(descriptor, False)
    ActiveJobMarker(spotlight).follow(asyncio.get_running_loop())
    threads = JobThreads()
    asyncio.get_running_loop().set_default_executor(threads)
    watch_background_errors()
    await JobRunner(threads).serve(socket.socket(fileno=connection))


if __name__ == "__main__":
    protect_streams()
    restore_environment()
    redact_streams()
    clock.follow_launcher(int(sys.argv[3]))
    if sys.platform == "linux":  # a worker that spins would not notice that the launcher has gone, nor its children
        fork_under_reaper(frozen_seconds=int(sys.argv[4]))
    clock.run(_main(int(sys.argv[1]), int(sys.argv[2])))
