"""The launcher's side of one worker: its process, its jobs, and their deadlines."""

import asyncio
import contextlib
import itertools
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ramet.env.config import TimeoutConfig
from ramet.env.spotlight import Spotlight
from ramet.env.wire import Channel, Chat, Ending, Job
from ramet.env.worker import JobRunner
from ramet.errors import UserError

GRACE_SECONDS = 5.0
"""For a cancelled job's clean-up, before its worker is killed."""
BLOCKING_SECONDS = 0.1

Answerer = Callable[[Chat], Awaitable[Any]]


class Bystander(Exception):
    """The job was lost through no known fault of its own: its worker died, or another job blocked it."""


@dataclass
class _Running:
    answer: Answerer | None
    ending: asyncio.Future[Ending | None]
    """None if the worker died."""
    last_call: float = field(default_factory=time.monotonic)
    open_calls: set[asyncio.Task[None]] = field(default_factory=set)


class Worker:
    def __init__(self, log: Path | None) -> None:
        """Without a log file of its own, the worker runs in this process."""
        self._log = log
        self._numbers = itertools.count(1)
        self._process: subprocess.Popen[bytes] | None = None
        self._spotlight: Spotlight | None = None
        self.jobs: dict[int, _Running] = {}
        self.dead = False

    async def start(self) -> None:
        ours, theirs = socket.socketpair()
        if self._log is None:
            self._in_process = asyncio.create_task(JobRunner().serve(theirs))
        else:
            with theirs:
                self._spawn(theirs, self._log)
        self._channel = await Channel.open(ours, self._receive)
        self._watch = asyncio.create_task(self._watch_for_death())

    async def run(self, job: Job, timeout: TimeoutConfig, answer: Answerer | None = None) -> Ending:
        if self.dead:
            raise Bystander("its worker had died")
        number = next(self._numbers)
        self._channel.send("start", number, job)
        running = self.jobs[number] = _Running(answer, asyncio.get_running_loop().create_future())
        try:
            if timed_out := await self._wait(running, timeout):
                holder, seconds = self._holder()
                if holder not in (0, number) and seconds > BLOCKING_SECONDS:
                    raise Bystander("another episode blocked its worker")
                return timed_out
            return running.ending.result() or self._blame(number)
        finally:
            for call in running.open_calls:
                call.cancel()
            running.answer = None
            await self._cancel(number, running)

    async def close(self) -> None:
        """Hang up, give the worker time to leave by itself, and then kill whatever is left of it."""
        self._channel.close()
        await self._watch

    def _spawn(self, connection: socket.socket, log: Path) -> None:
        with tempfile.TemporaryFile() as page, log.open("ab") as output:
            page.truncate(Spotlight.SIZE)
            self._spotlight = Spotlight(page.fileno())
            descriptors = connection.fileno(), page.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "ramet.env.worker", *map(str, descriptors)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=descriptors,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)},
                start_new_session=True,  # Ctrl-C goes to us alone, and we can kill it with its children
            )

    async def _wait(self, running: _Running, timeout: TimeoutConfig) -> Ending | None:
        """Until the job ends (None), or a deadline passes."""
        deadline = time.monotonic() + (timeout.rollout or math.inf)
        while not running.ending.done():
            now = time.monotonic()
            idle_deadline = (now if running.open_calls else running.last_call) + timeout.idle
            if now >= deadline:
                return Ending("timeout", None, "timeout", f"It passed env.timeout.rollout ({timeout.rollout:g} s).")
            if now >= idle_deadline:
                return Ending("timeout", None, "idle", f"It was silent for env.timeout.idle ({timeout.idle:g} s).")
            await asyncio.wait([running.ending], timeout=min(deadline, idle_deadline) - now)
        return None

    async def _cancel(self, number: int, running: _Running) -> None:
        try:
            if not running.ending.done():
                self._channel.send("cancel", number, None)
                await asyncio.wait([running.ending], timeout=GRACE_SECONDS)
            if not running.ending.done():
                self._kill()
        finally:
            del self.jobs[number]

    def _blame(self, number: int) -> Ending:
        code = self._process.returncode if self._process else 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        story = f"The worker process {how}; see {self._log}."
        # SIGKILL comes from outside, whoever was running.
        if self._holder()[0] != number or code == -signal.SIGKILL:
            raise Bystander(story)
        return Ending("error", cause="crash", error=story)

    def _holder(self) -> tuple[int, float]:
        return self._spotlight.holder() if self._spotlight else (0, 0.0)

    def _kill(self) -> None:
        if self._process:
            self.dead = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    async def _watch_for_death(self) -> None:
        try:
            await self._channel.closed.wait()
            self.dead = True
            if self._process is None:
                await asyncio.wait([self._in_process], timeout=GRACE_SECONDS)
            deadline = time.monotonic() + GRACE_SECONDS
            while self._process and self._process.poll() is None and time.monotonic() < deadline:
                await asyncio.sleep(0.01)
        finally:
            self._kill()
            if self._process:
                self._process.wait()
            for running in self.jobs.values():
                if not running.ending.done():
                    running.ending.set_result(None)

    def _receive(self, verb: str, number: int, payload: Any) -> None:
        running = self.jobs.get(number)
        if verb == "end":
            if running and not running.ending.done():
                running.ending.set_result(payload)
        elif running and running.answer:
            call = asyncio.create_task(self._answer(running, running.answer, *payload))
            running.open_calls.add(call)
            call.add_done_callback(running.open_calls.discard)
        else:
            self._channel.send("answer", payload[0], UserError("The episode is over, so its policy takes no calls."))

    async def _answer(self, running: _Running, answer: Answerer, question: int, chat: Chat) -> None:
        try:
            self._channel.send("answer", question, await answer(chat))
        except UserError as error:  # the rollout's own mistake, which it may handle
            self._channel.send("answer", question, error)
        except Exception as error:  # ours: it must end the run, and not pass for a failed episode
            if not running.ending.done():
                running.ending.set_exception(error)
        running.last_call = time.monotonic()
