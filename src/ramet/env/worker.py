"""Inside a worker process: runs the user's code, as jobs that the launcher sends."""

import asyncio
import ctypes
import inspect
import itertools
import math
import os
import signal
import socket
import sys
from contextvars import copy_context
from functools import partial
from typing import Any, SupportsFloat

from ramet.env.environment import load_environment
from ramet.env.policy import Policy
from ramet.env.spotlight import Spotlight, current_job
from ramet.env.tasks import TaskReader
from ramet.env.wire import Channel, Chat, Ending, Fetch, Job, Load, Rollout
from ramet.errors import UserError
from ramet.user_code import user_traceback

_PR_SET_PDEATHSIG = 1


class BadReward(UserError):
    pass


class JobRunner:
    def __init__(self) -> None:
        self._jobs: dict[int, asyncio.Task[Ending]] = {}
        self._questions: dict[int, asyncio.Future[Any]] = {}
        self._question_numbers = itertools.count()

    async def serve(self, connection: socket.socket) -> None:
        """Until the launcher hangs up."""
        self._channel = await Channel.open(connection, self._receive)
        try:
            await self._channel.closed.wait()
        finally:
            self._channel.close()
            for job in self._jobs.values():
                job.cancel()

    def _receive(self, verb: str, number: int, payload: Any) -> None:
        if verb == "start":
            context = copy_context()
            context.run(current_job.set, number)
            self._jobs[number] = asyncio.create_task(self._guarded(number, payload), context=context)
            self._jobs[number].add_done_callback(partial(self._report, number))
        elif verb == "cancel" and number in self._jobs:
            self._jobs[number].cancel()
        elif verb == "answer" and (question := self._questions.get(number)) and not question.done():
            (question.set_exception if isinstance(payload, Exception) else question.set_result)(payload)

    def _report(self, number: int, job: asyncio.Task[Ending]) -> None:
        del self._jobs[number]
        cancelled = Ending("error", cause="CancelledError", error="The rollout raised CancelledError.")
        try:
            self._channel.send("end", number, cancelled if job.cancelled() else job.result())
        except Exception as error:
            self._channel.send("end", number, Ending("error", None, "pickle", f"It is not plain data: {error}"))

    async def _guarded(self, number: int, job: Job) -> Ending:
        try:
            return Ending("ok", await self._run(number, job))
        except UserError as error:
            return Ending("error", cause=type(error).__name__, error=str(error))
        except (Exception, SystemExit) as error:
            return Ending("error", cause=type(error).__name__, error=user_traceback(error))

    async def _run(self, number: int, job: Job) -> Any:
        match job:
            case Load(path, args):
                self._environment = load_environment(path, args)
                self._tasks = TaskReader(self._environment.tasks)
                return self._tasks.count
            case Fetch(indices):
                return self._tasks.read(indices)
            case Rollout(task, episode_id, seed):
                playing = self._environment.rollout(task, Policy(episode_id, seed, partial(self._ask, number)))
                if not inspect.isawaitable(playing):
                    raise UserError("rollout must be an async function: write `async def`.")
                return _reward(await playing)

    async def _ask(self, job: int, chat: Chat) -> Any:
        number = next(self._question_numbers)
        self._channel.send("ask", job, (number, chat))
        self._questions[number] = asyncio.get_running_loop().create_future()
        try:
            return await self._questions[number]
        finally:
            del self._questions[number]


def _reward(returned: Any) -> float:
    if not isinstance(returned, SupportsFloat) or not math.isfinite(returned):
        raise BadReward(f"The rollout returned {returned!r:.80}. A reward must be a finite number.")
    return float(returned)


async def _main(connection: int, spotlight: int) -> None:
    for descriptor in (connection, spotlight):  # or a child of the user's would hide this process's death
        os.set_inheritable(descriptor, False)
    Spotlight(spotlight).follow(asyncio.get_running_loop())
    await JobRunner().serve(socket.socket(fileno=connection))


if __name__ == "__main__":
    if sys.platform == "linux":  # a worker that spins would not notice that the launcher has gone
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    asyncio.run(_main(int(sys.argv[1]), int(sys.argv[2])))
