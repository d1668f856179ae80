"""The launcher's handle on one environment worker: it starts the process, runs jobs on it, and enforces deadlines.

The launcher is the main process of a run. When a job hangs or the process dies, this module decides whether the job
itself is to blame. If it is not, `JobInterrupted` tells the pool (`pool.py`) to run the job again.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ramet.env.config import TimeoutConfig
from ramet.env.environment import Environment
from ramet.env.jobs import Attempt, JobResult, WorkerJob
from ramet.env.workers.diagnostics import NO_JOB, ActiveJob, ActiveJobMarker
from ramet.env.workers.protocol import Channel
from ramet.env.workers.worker import JobRunner
from ramet.errors import RunError, UserError
from ramet.rollouts import ChatCall
from ramet.system import clock, code_versions
from ramet.system.user_code import startup_variables

logger = logging.getLogger(__name__)

GRACE_SECONDS = 5.0
"""How long a cancelled job, or a worker that is told to exit, may take to clean up before the worker is killed."""
FROZEN_SECONDS = 30
"""A worker that stays stopped (as by SIGSTOP) for this long is killed."""
BLOCKING_SECONDS = 0.1
"""A job that has held the worker's event loop for this long is blamed when another job times out."""
POLL_SECONDS = 0.5
"""How often the launcher checks that the process is alive."""
MAX_STRAY_CALLS = 1000
"""A worker is replaced once this many model calls have come from its episodes after they ended."""


class JobInterrupted(Exception):
    """A job was lost through no known fault of its own: its worker died, or another job blocked the worker."""


class ResourceLimitHit(JobInterrupted):
    """A job failed on a resource limit of its process, such as open files, which earlier jobs may have used up."""

    def __init__(self, resource_name: str, result: JobResult) -> None:
        super().__init__(result.error)
        self.resource_name = resource_name
        self.result = result


def refuse_edited_code(files: list[str]) -> None:
    """Raise `RunError` unless `files` is empty. It lists the user's files that changed after the run loaded them."""
    if files:
        raise RunError(
            f"Code was edited during the run, and a worker would now use it: {', '.join(files)}\n"
            "The run stops, so as not to mix two versions. What it has done is kept. "
            "--resume goes on with the files as they are then, edited or restored."
        )


class WorkerProcess:
    """One worker, which runs any number of jobs concurrently."""

    def __init__(self, log: Path | None, environment: Environment | None = None) -> None:
        """Create a worker, which `start` then starts.

        Args:
            log: The file that receives the process's output. With None there is no process, and the jobs run on the
                launcher's own event loop.
            environment: For a worker without a process, an `Environment` object to run as it is, without pickling.
        """
        self.log = log
        self.jobs: dict[int, Attempt] = {}
        """The running jobs, by number."""
        self.dead = False
        self.retired = False
        """Whether the worker is to exit as soon as its running jobs have ended."""
        self.health_problem: str | None = None
        """Why the worker should be replaced, as words that complete the sentence "A worker ..."."""
        self.loaded_code: code_versions.Versions = {}
        """The version of each of the user's files that the worker has loaded."""
        self._environment = environment
        self._process: subprocess.Popen[bytes] | None = None
        self._marker: ActiveJobMarker | None = None
        self._job_numbers = itertools.count(NO_JOB + 1)
        self._call_tasks: dict[int, asyncio.Task[None]] = {}
        self._edited_files: list[str] = []
        self._exhausted_resource_by_job: dict[int, str] = {}
        self._stray_calls = 0

    async def start(self) -> None:
        """Start the process and connect to it. Its first job must then be a `LoadJob`."""
        _raise_open_file_limit()
        launcher_end, worker_end = socket.socketpair()
        if self.log is None:
            self._in_process_runner = asyncio.create_task(JobRunner(environment=self._environment).serve(worker_end))
        else:
            with worker_end:
                self._spawn(worker_end, self.log)
        self._channel = await Channel.open(launcher_end, self._on_message)
        self._watcher = asyncio.create_task(self._watch_until_exit())

    async def run(self, job: WorkerJob, attempt: Attempt, timeout: TimeoutConfig) -> JobResult:
        """Run a job and return its result, which may be an error or a timeout.

        Raises `JobInterrupted` if the job was lost and may not be to blame.
        """
        if self.dead:
            raise JobInterrupted("its worker had died")
        number = next(self._job_numbers)
        self._channel.send("start", number, job)
        self.jobs[number] = attempt
        try:
            timeout_result = await _wait_for_end(attempt, timeout)
            refuse_edited_code(self._edited_files)
            if attempt.forced_result.done():
                return attempt.forced_result.result()
            if timeout_result:
                active = self._active_job()
                if active.number not in (NO_JOB, number) and active.seconds > BLOCKING_SECONDS:
                    raise JobInterrupted("another episode blocked its worker")
                return timeout_result
            result = attempt.result.result() or self._result_after_crash(number)
            if number in self._exhausted_resource_by_job:
                raise ResourceLimitHit(self._exhausted_resource_by_job[number], result)
            return result
        finally:
            await self._clean_up_job(number, attempt)

    def retire(self) -> None:
        """Make the worker exit as soon as its running jobs have ended."""
        self.retired = True
        if not self.jobs:
            self._channel.close()

    async def close(self) -> None:
        """Close the connection, give the worker time to exit by itself, and then kill whatever is left of it."""
        was_alive = not self.dead
        self._channel.close()
        # The watcher is shielded, because it must still kill the worker if this coroutine is cancelled.
        await asyncio.shield(self._watcher)
        if was_alive and self._process and self._process.returncode > 0:
            logger.warning("A worker failed while it closed its environment. The traceback is in %s.", self.log)

    def _spawn(self, connection: socket.socket, log: Path) -> None:
        # With a fixed hash seed, tasks that are made by iterating over a set are the same in every worker and run.
        variables = startup_variables({"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")})
        with tempfile.TemporaryFile() as marker_file, log.open("ab") as output:
            marker_file.truncate(ActiveJobMarker.SIZE)
            self._marker = ActiveJobMarker(marker_file.fileno())
            descriptors = (connection.fileno(), marker_file.fileno(), clock.shared_descriptor())
            arguments = map(str, (*descriptors, FROZEN_SECONDS))
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "ramet.env.workers.worker", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                env=os.environ | variables,
                # In its own session, the worker does not get Ctrl-C, and can be killed together with its children.
                start_new_session=True,
            )

    async def _clean_up_job(self, number: int, attempt: Attempt) -> None:
        """Cancel a job if it is still running, and kill the worker if the job does not stop in time."""
        try:
            if not attempt.result.done():
                self._channel.send("cancel", number, None)
            attempt.refuse_calls()
            if not attempt.result.done():
                await asyncio.wait([attempt.result], timeout=GRACE_SECONDS)
            if not attempt.result.done():
                self._kill()
        finally:
            del self.jobs[number]
            self._exhausted_resource_by_job.pop(number, None)
            if self.retired and not self.jobs:
                self._channel.close()

    def _result_after_crash(self, number: int) -> JobResult:
        """Return an error if this job's code was running when the process died, and else raise `JobInterrupted`."""
        exit_code = self._process.returncode if self._process else 0
        if exit_code < 0:
            message = f"The worker process was killed by {signal.Signals(-exit_code).name}; see {self.log}."
        else:
            message = f"The worker process exited with code {exit_code}; see {self.log}."
        # SIGKILL comes from outside, as from the out-of-memory killer, so it says nothing about the running job.
        if self._active_job().number != number or exit_code == -signal.SIGKILL:
            raise JobInterrupted(message)
        return JobResult("error", cause="crash", error=message)

    def _active_job(self) -> ActiveJob:
        return self._marker.read() if self._marker else ActiveJob(NO_JOB, 0.0)

    def _has_exited(self) -> bool:
        return self._process is not None and self._process.poll() is not None

    def _kill(self) -> None:
        if self._process:
            self.dead = True
            # This signals the worker's reaper (`ramet.system.reaper`), which kills the worker and all its descendants.
            self._process.terminate()
            self._channel.close()

    async def _watch_until_exit(self) -> None:
        """Wait until the worker dies or is closed, make sure that it is gone, and end the jobs that it still had."""
        try:
            await self._wait_for_disconnect_or_exit()
            self.dead = True
            self._channel.close()
            await self._wait_for_clean_exit()
        finally:
            self._kill()
            if self._process:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(1)
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
            for attempt in self.jobs.values():
                attempt.end(None)

    async def _wait_for_disconnect_or_exit(self) -> None:
        # The socket alone is not enough, because a process that the environment has forked holds it open.
        while not self._channel.closed.is_set() and not self._has_exited():
            if self._process:
                # If the reaper has been stopped together with the worker, it must run again to watch the worker.
                self._process.send_signal(signal.SIGCONT)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._channel.closed.wait(), POLL_SECONDS)

    async def _wait_for_clean_exit(self) -> None:
        if self._process is None:
            await asyncio.wait([self._in_process_runner], timeout=GRACE_SECONDS)
            return
        deadline = clock.now() + GRACE_SECONDS
        while not self._has_exited() and clock.now() < deadline:
            await asyncio.sleep(0.01)

    def _on_message(self, verb: str, number: int, payload: Any) -> None:
        """Handle a message from the worker. `protocol.py` lists the verbs."""
        # A job that is over gets a stand-in, which refuses its calls and discards the rest.
        attempt = self.jobs.get(number) or Attempt(None)
        if verb == "end":
            attempt.end(payload)
        elif verb == "call":
            if number not in self.jobs:
                self._count_stray_call()
            call_number, call = payload
            task = asyncio.create_task(self._answer_call(attempt, call_number, call))
            task.add_done_callback(lambda _: self._call_tasks.pop(call_number))
            self._call_tasks[call_number] = task
        elif verb == "cancel_call" and payload in self._call_tasks:
            self._call_tasks[payload].cancel()
        elif verb == "event":
            attempt.caught.add(payload)
        elif verb == "limit_hit":
            self._exhausted_resource_by_job[number] = payload
        elif verb == "unhealthy":
            self.health_problem = payload
        elif verb == "loaded_files":
            self._record_loaded_files(payload)

    async def _answer_call(self, attempt: Attempt, call_number: int, call: ChatCall) -> None:
        try:
            self._channel.send("reply", call_number, await attempt.chat(call))
        except UserError as error:  # The error is raised in the rollout, which may handle it.
            self._channel.send("reply", call_number, error)

    def _count_stray_call(self) -> None:
        self._stray_calls += 1
        if self._stray_calls > MAX_STRAY_CALLS:
            self.health_problem = "still makes calls for an episode that is over"

    def _record_loaded_files(self, files: list[code_versions.LoadedFile]) -> None:
        for file in files:
            if not code_versions.register_worker_file(file):
                self._edited_files.append(file.path)
            elif not file.recent:
                self.loaded_code[file.path] = file.digest


async def _wait_for_end(attempt: Attempt, timeout: TimeoutConfig) -> JobResult | None:
    """Wait until the attempt has a result and return None, or until a deadline passes and return a timeout result."""
    deadline = clock.now() + (timeout.rollout or math.inf)
    results: list[asyncio.Future[Any]] = [attempt.result, attempt.forced_result]
    while not any(result.done() for result in results):
        now = clock.now()
        idle_deadline = attempt.idle_since + timeout.idle
        if now >= deadline:
            message = f"The time limit env.timeout.rollout ({timeout.rollout:g} s) was reached."
            return JobResult("timeout", cause="timeout", error=message)
        if now >= idle_deadline:
            message = f"No model call was made within env.timeout.idle ({timeout.idle:g} s)."
            return JobResult("timeout", cause="idle", error=message)
        await asyncio.wait(results, timeout=min(deadline, idle_deadline) - now, return_when=asyncio.FIRST_COMPLETED)
    return None


def _raise_open_file_limit() -> None:
    """Allow more than the usual 1,024 open files, since each episode may hold a connection to the gateway."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = max(soft_limit, min(hard_limit, 65_536))
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
