"""The program of an environment worker: it runs the user's code, as the jobs that the launcher sends.

The launcher, which is the main process of a run, starts this module with `python -m` (see `process.py`). All jobs run
concurrently on one event loop. A rollout's model calls go back to the launcher, over the socket that `protocol.py`
describes. With `env.workers = 0`, the same `JobRunner` runs inside the launcher instead.
"""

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

from ramet.env.environment import Environment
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
from ramet.env.loading import load_environment
from ramet.env.misses import cause_of_miss
from ramet.env.pickling import unpickle_environment
from ramet.env.policy import Policy
from ramet.env.tasks import TaskReader
from ramet.env.validation import BadReward, checked_result
from ramet.env.workers.diagnostics import (
    NO_JOB,
    ActiveJobMarker,
    JobThreadPool,
    current_job,
    exhausted_resource,
    is_out_of_files,
)
from ramet.env.workers.protocol import Channel, pickling_failure
from ramet.errors import UserError
from ramet.files.json_values import to_jsonable
from ramet.redaction import redact_streams, remember_secrets
from ramet.rollouts import ChatCall, Reply, Result
from ramet.system import clock, code_versions
from ramet.system.reaper import fork_under_reaper
from ramet.system.streams import protect_streams
from ramet.system.user_code import restore_environment, user_traceback

THREAD_GRACE_SECONDS = 10.0
"""A worker asks to be replaced if a thread of a cancelled job is still running after this long."""


class JobRunner:
    """Runs the jobs that arrive on a connection from the launcher, and sends back their results."""

    def __init__(self, threads: JobThreadPool | None = None, environment: Environment | None = None) -> None:
        """Create a runner.

        Args:
            threads: The default executor of a worker process. It is None for a runner inside the launcher, which
                cannot be replaced and so does not report on the health of its process.
            environment: For a runner inside the launcher, an object to run in place of the one that `LoadJob` names.
        """
        self._threads = threads
        self._has_own_process = threads is not None
        self._given_environment = environment
        self._jobs: dict[int, asyncio.Task[JobResult]] = {}
        self._open_calls: dict[int, asyncio.Future[Reply]] = {}
        self._call_numbers = itertools.count()
        self._setup_task: asyncio.Task[None] | None = None
        self._shutting_down = asyncio.Event()

    async def serve(self, connection: socket.socket) -> None:
        """Run jobs until the launcher closes the connection. Then cancel what is left, and exit the `setup` context."""
        self._channel = await Channel.open(connection, self._on_message)
        try:
            await self._channel.closed.wait()
        finally:
            clock.stop_following_launcher()
            self._channel.close()
            for task in self._jobs.values():
                task.cancel()
            await asyncio.gather(*self._jobs.values(), return_exceptions=True)
            self._shutting_down.set()
            if self._setup_task and not self._setup_task.done():
                await self._setup_task

    def _on_message(self, verb: str, number: int, payload: Any) -> None:
        if verb == "start":
            self._start_job(number, payload)
        elif verb == "cancel" and number in self._jobs:
            self._jobs[number].cancel()
            asyncio.get_running_loop().call_later(THREAD_GRACE_SECONDS, self._report_leftover_threads, number)
        elif verb == "reply":
            self._finish_call(number, payload)

    def _start_job(self, number: int, job: WorkerJob) -> None:
        context = copy_context()
        context.run(current_job.set, number)
        task = asyncio.create_task(self._run_and_catch(number, job), context=context)
        task.add_done_callback(partial(self._send_result, number))
        self._jobs[number] = task

    async def _run_and_catch(self, number: int, job: WorkerJob) -> JobResult:
        """Run a job, and turn whatever it raises into a result. Even `sys.exit` ends only the job that calls it."""
        try:
            return JobResult("ok", await self._run(number, job))
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            if self._has_own_process:
                resource = exhausted_resource(error)
                if resource:
                    self._channel.send("limit_hit", number, resource)
            elif isinstance(error, KeyboardInterrupt):
                raise
            result = _result_of_exception(job, error)
            return replace(result, error=to_jsonable(result.error))  # The message may hold lone surrogates.

    async def _run(self, number: int, job: WorkerJob) -> Any:
        match job:
            case LoadJob():
                return await self._load(job)
            case FetchTasksJob(indices):
                return self._tasks.read(indices)
            case ListTaskIdsJob():
                return self._tasks.ids()
            case RolloutJob():
                return await self._rollout(number, job)
            case ScoreGroupJob():
                return await self._score_group(job)

    async def _load(self, job: LoadJob) -> EnvironmentInfo:
        remember_secrets({"args": job.args})
        if self._given_environment is not None:
            self._environment = self._given_environment
        elif job.pickled is not None:
            code_versions.start_tracking()  # Unpickling imports the user's modules that the object refers to.
            self._environment = unpickle_environment(job.pickled)
        else:
            self._environment = load_environment(job.path, job.args)
        if self._environment.setup is not None:
            await self._enter_setup(self._environment.setup)
        self._tasks = TaskReader(self._environment.tasks)
        if self._has_own_process:
            code_versions.mark_environment_loaded()
        return EnvironmentInfo(self._tasks.count, scores_groups=self._environment.score_group is not None)

    async def _enter_setup(self, setup: Any) -> None:
        """Enter the environment's `setup` context, and keep it open until the worker shuts down."""
        entered = asyncio.get_running_loop().create_future()

        # The same task must enter and exit the context, as the cancel scopes of anyio require.
        async def hold_open() -> None:
            context = setup if isinstance(setup, AbstractAsyncContextManager) else setup()
            async with context:
                entered.set_result(None)
                await self._shutting_down.wait()

        self._setup_task = asyncio.create_task(hold_open())
        await asyncio.wait([entered, self._setup_task], return_when=asyncio.FIRST_COMPLETED)
        if self._setup_task.done():
            self._setup_task.result()  # This raises the exception that kept the context from opening.
        self._setup_task.add_done_callback(_log_setup_failure)

    async def _rollout(self, number: int, job: RolloutJob) -> Result:
        policy = Policy(job, partial(self._call_model, number))
        with reporting_to(partial(self._channel.send, "event", number)):
            returned = await _call_async_function("rollout", self._environment.rollout, job.task, policy)
            return checked_result(returned)

    async def _score_group(self, job: ScoreGroupJob) -> list[JobResult]:
        scores = list(await _call_async_function("score_group", self._environment.score_group, job.task, job.episodes))
        if len(scores) != len(job.episodes):
            raise BadReward(f"score_group returned {len(scores)} results for {len(job.episodes)} episodes.")
        return [_result_of_score(score) for score in scores]

    async def _call_model(self, job_number: int, call: ChatCall) -> Reply:
        """Send a model call to the launcher, and wait for the reply."""
        call_number = next(self._call_numbers)
        self._channel.send("call", job_number, (call_number, call))
        self._open_calls[call_number] = asyncio.get_running_loop().create_future()
        try:
            return await self._open_calls[call_number]
        except asyncio.CancelledError:
            self._channel.send("cancel_call", job_number, call_number)
            raise
        finally:
            del self._open_calls[call_number]

    def _finish_call(self, call_number: int, reply: Reply | Exception) -> None:
        future = self._open_calls.get(call_number)
        if future is None or future.done():
            return
        if isinstance(reply, Exception):
            future.set_exception(reply)
        else:
            future.set_result(reply)

    def _send_result(self, number: int, task: asyncio.Task[JobResult]) -> None:
        del self._jobs[number]
        if self._has_own_process:
            self._report_process_state()
        try:
            if task.cancelled():
                result = JobResult("error", cause="CancelledError", error="The rollout raised CancelledError.")
            else:
                result = task.result()
            self._channel.send("end", number, result)
        except Exception as error:
            self._channel.send("end", number, pickling_failure(error))

    def _report_process_state(self) -> None:
        """Tell the launcher which of the user's files are newly loaded, and whether this process is out of files."""
        loaded_files = code_versions.take_unreported()
        if loaded_files:
            self._channel.send("loaded_files", NO_JOB, loaded_files)
        if is_out_of_files():
            self._channel.send("unhealthy", NO_JOB, "has reached its limit of open files")

    def _report_leftover_threads(self, cancelled_job: int) -> None:
        if self._threads and self._threads.has_thread_of(cancelled_job):
            self._channel.send("unhealthy", NO_JOB, "still runs a thread of an episode that is over")


async def _call_async_function(name: str, function: Any, *arguments: Any) -> Any:
    """Call and await a function of the environment, with a clear error if it is not async."""
    awaitable = function(*arguments)
    if not inspect.isawaitable(awaitable):
        raise UserError(f"{name} must be an async function: write `async def`.")
    return await awaitable


def _log_setup_failure(task: asyncio.Task[None]) -> None:
    if not task.cancelled() and task.exception():
        context = {"message": "The environment's setup failed.", "exception": task.exception()}
        task.get_loop().call_exception_handler(context)


def _result_of_exception(job: WorkerJob, error: BaseException) -> JobResult:
    if isinstance(error, UserError):
        return JobResult("error", cause=type(error).__name__, error=str(error))
    if isinstance(job, RolloutJob):
        miss = cause_of_miss(error, job.secret)
        if miss:
            return JobResult("miss", cause=miss, error=user_traceback(error))
    return JobResult("error", cause=type(error).__name__, error=user_traceback(error))


def _result_of_score(score: Any) -> JobResult:
    """Check one of the values that `score_group` returned. A bad value fails only its own episode."""
    try:
        return JobResult("ok", checked_result(score))
    except BadReward as error:
        return JobResult("error", cause=BadReward.__name__, error=f"From score_group: {error}")


async def _serve_launcher(socket_descriptor: int, marker_descriptor: int) -> None:
    # A program that the user's code starts must not hold the socket open, or it would hide this process's death.
    os.set_inheritable(socket_descriptor, False)
    os.set_inheritable(marker_descriptor, False)
    loop = asyncio.get_running_loop()
    ActiveJobMarker(marker_descriptor).track_tasks(loop)
    threads = JobThreadPool()
    loop.set_default_executor(threads)
    watch_background_errors()
    await JobRunner(threads).serve(socket.socket(fileno=socket_descriptor))


def main() -> None:
    """Run a worker process, with the arguments that `WorkerProcess` passes on the command line."""
    socket_descriptor, marker_descriptor, clock_descriptor, frozen_seconds = map(int, sys.argv[1:])
    protect_streams()
    restore_environment()
    redact_streams()
    clock.follow_launcher(clock_descriptor)
    if sys.platform == "linux":
        # A worker that is stuck in a loop would not notice that the launcher has died, and neither would its children.
        fork_under_reaper(frozen_seconds=frozen_seconds)
    clock.run(_serve_launcher(socket_descriptor, marker_descriptor))


if __name__ == "__main__":
    main()
