"""The launcher's side of one worker: its process, its jobs, and their deadlines."""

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
from ramet.env.jobs import Attempt, JobResult, WorkerJob
from ramet.env.workers.diagnostics import ActiveJobMarker
from ramet.env.workers.protocol import Channel
from ramet.env.workers.worker import JobRunner
from ramet.errors import RunError, UserError
from ramet.rollouts import ChatCall
from ramet.system import clock, code_versions
from ramet.system.user_code import startup_variables

logger = logging.getLogger(__name__)

GRACE_SECONDS = 5.0
"""For a cancelled job's clean-up, before its worker is killed."""
FROZEN_SECONDS = 30
"""A worker that is stopped for this long is killed."""
BLOCKING_SECONDS = 0.1
POLL_SECONDS = 0.5
MAX_STRAY_CALLS = 1000
"""A worker is replaced once this many calls have come from episodes that are over."""


class Bystander(Exception):
    """The job was lost through no known fault of its own: its worker died, or another job blocked it."""


class LimitHit(Bystander):
    """The job failed on a limit of its process, which earlier jobs may have used up."""

    def __init__(self, limit: str, ending: JobResult) -> None:
        super().__init__(ending.error)
        self.wear = f"has reached its limit of {limit}"
        self.ending = ending


def refuse_edited_code(files: list[str]) -> None:
    if files:
        raise RunError(
            f"Code was edited during the run, and a worker would now use it: {', '.join(files)}\n"
            "The run stops, so as not to mix two versions. What it has done is kept. "
            "--resume goes on with the files as they are then, edited or restored."
        )


def _allow_many_connections() -> None:
    """An episode may hold a connection in the launcher and in its worker, and the usual limit is 1,024 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))


def _worker_environment() -> dict[str, str]:
    # With one hash seed, tasks that are made by going through a set are the same in every worker and every run.
    return os.environ | startup_variables({"PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED", "0")})


class Worker:
    def __init__(self, log: Path | None) -> None:
        """Without a log file of its own, the worker runs in this process."""
        self.log = log
        self._numbers = itertools.count(1)
        self._process: subprocess.Popen[bytes] | None = None
        self._spotlight: ActiveJobMarker | None = None
        self.jobs: dict[int, Attempt] = {}
        self._answering: dict[int, asyncio.Task[None]] = {}
        self.dead = False
        self.wear: str | None = None
        """Why a fresh worker should take its place, as the rest of a sentence about it."""
        self.retired = False
        self.code: code_versions.Versions = {}
        self._edited_code: list[str] = []
        self._limits_hit: dict[int, str] = {}
        self._stray_calls = 0

    async def start(self) -> None:
        _allow_many_connections()
        ours, theirs = socket.socketpair()
        if self.log is None:
            self._in_process = asyncio.create_task(JobRunner().serve(theirs))
        else:
            with theirs:
                self._spawn(theirs, self.log)
        self._channel = await Channel.open(ours, self._receive)
        self._watch = asyncio.create_task(self._watch_for_death())

    async def run(self, job: WorkerJob, attempt: Attempt, timeout: TimeoutConfig) -> JobResult:
        if self.dead:
            raise Bystander("its worker had died")
        number = next(self._numbers)
        self._channel.send("start", number, job)
        self.jobs[number] = attempt
        try:
            timed_out = await self._wait(attempt, timeout)
            refuse_edited_code(self._edited_code)
            if attempt.verdict.done():
                return attempt.verdict.result()
            if timed_out:
                holder, seconds = self._holder()
                if holder not in (0, number) and seconds > BLOCKING_SECONDS:
                    raise Bystander("another episode blocked its worker")
                return timed_out
            ending = attempt.ending.result() or self._blame(number)
            if number in self._limits_hit:
                raise LimitHit(self._limits_hit[number], ending)
            return ending
        finally:
            await self._cancel(number, attempt)

    def retire(self) -> None:
        """Have it leave as soon as its jobs have ended."""
        self.retired = True
        if not self.jobs:
            self._channel.close()

    async def close(self) -> None:
        """Hang up, give the worker time to leave by itself, and then kill whatever is left of it."""
        was_alive = not self.dead
        self._channel.close()
        await asyncio.shield(self._watch)  # a caller that is cancelled must not leave the worker unwatched
        if was_alive and self._process and self._process.returncode > 0:
            logger.warning("A worker failed while it closed its environment. The traceback is in %s.", self.log)

    def _spawn(self, connection: socket.socket, log: Path) -> None:
        with tempfile.TemporaryFile() as page, log.open("ab") as output:
            page.truncate(ActiveJobMarker.SIZE)
            self._spotlight = ActiveJobMarker(page.fileno())
            descriptors = connection.fileno(), page.fileno(), clock.shared_descriptor()
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-u",
                    "-P",
                    "-m",
                    "ramet.env.workers.worker",
                    *map(str, (*descriptors, FROZEN_SECONDS)),
                ],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                env=_worker_environment(),
                start_new_session=True,  # Ctrl-C goes to us alone, and we can kill it with its children
            )

    async def _wait(self, attempt: Attempt, timeout: TimeoutConfig) -> JobResult | None:
        """Wait until the job ends or is cut short, and return None, or until a deadline passes."""
        deadline = clock.now() + (timeout.rollout or math.inf)
        while not (attempt.ending.done() or attempt.verdict.done()):
            now = clock.now()
            idle_deadline = attempt.silent_since + timeout.idle
            if now >= deadline:
                return JobResult("timeout", None, "timeout", f"It passed env.timeout.rollout ({timeout.rollout:g} s).")
            if now >= idle_deadline:
                return JobResult("timeout", None, "idle", f"It was silent for env.timeout.idle ({timeout.idle:g} s).")
            either: list[asyncio.Future[Any]] = [attempt.ending, attempt.verdict]
            await asyncio.wait(either, timeout=min(deadline, idle_deadline) - now, return_when=asyncio.FIRST_COMPLETED)
        return None

    async def _cancel(self, number: int, attempt: Attempt) -> None:
        try:
            if not attempt.ending.done():
                self._channel.send("cancel", number, None)
            attempt.refuse_calls()
            if not attempt.ending.done():
                await asyncio.wait([attempt.ending], timeout=GRACE_SECONDS)
            if not attempt.ending.done():
                self._kill()
        finally:
            del self.jobs[number]
            self._limits_hit.pop(number, None)
            if self.retired:
                self.retire()

    def _blame(self, number: int) -> JobResult:
        code = self._process.returncode if self._process else 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        story = f"The worker process {how}; see {self.log}."
        # SIGKILL comes from outside, whoever was running.
        if self._holder()[0] != number or code == -signal.SIGKILL:
            raise Bystander(story)
        return JobResult("error", cause="crash", error=story)

    def _holder(self) -> tuple[int, float]:
        return self._spotlight.holder() if self._spotlight else (0, 0.0)

    def _kill(self) -> None:
        if self._process:
            self.dead = True
            self._process.terminate()  # its guard, which kills it with all its descendants
            self._channel.close()

    async def _watch_for_death(self) -> None:
        try:
            # The socket alone does not tell: a process that the environment has forked holds it open.
            while not self._channel.closed.is_set() and (self._process is None or self._process.poll() is None):
                if self._process:
                    self._process.send_signal(signal.SIGCONT)  # a guard that is stopped too could not watch its worker
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._channel.closed.wait(), POLL_SECONDS)
            self.dead = True
            self._channel.close()
            if self._process is None:
                await asyncio.wait([self._in_process], timeout=GRACE_SECONDS)
            deadline = clock.now() + GRACE_SECONDS
            while self._process and self._process.poll() is None and clock.now() < deadline:
                await asyncio.sleep(0.01)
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

    def _receive(self, verb: str, number: int, payload: Any) -> None:
        attempt = self.jobs.get(number) or Attempt(None)
        if verb == "end":
            attempt.end(payload)
        elif verb == "ask":
            question, chat = payload
            self._stray_calls += number not in self.jobs
            if self._stray_calls > MAX_STRAY_CALLS:
                self.wear = "still makes calls for an episode that is over"
            self._answering[question] = asyncio.create_task(self._answer(attempt, question, chat))
            self._answering[question].add_done_callback(lambda _: self._answering.pop(question))
        elif verb == "withdraw" and payload in self._answering:
            self._answering[payload].cancel()
        elif verb == "report":
            attempt.caught.add(payload)
        elif verb == "limit":
            self._limits_hit[number] = payload
        elif verb == "worn":
            self.wear = payload
        elif verb == "code":
            self._note_code(payload)

    def _note_code(self, files: list[code_versions.LoadedFile]) -> None:
        for file in files:
            if not code_versions.register_worker_file(file):
                self._edited_code.append(file.path)
            elif not file.recent:
                self.code[file.path] = file.digest

    async def _answer(self, attempt: Attempt, question: int, chat: ChatCall) -> None:
        try:
            self._channel.send("answer", question, await attempt.chat(chat))
        except UserError as error:  # the rollout may handle it
            self._channel.send("answer", question, error)
