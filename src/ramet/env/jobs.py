"""One run of a job, as the launcher sees it: the model calls that it has open, by whichever way they came."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from ramet.caught_errors import CaughtErrors
from ramet.errors import UserError
from ramet.rollouts import ChatCall, Outcome, Reply, Task, Transcript
from ramet.system import clock


@dataclass(frozen=True)
class LoadJob:
    """The first job of every worker. Its value is `EnvironmentInfo`."""

    path: str
    args: dict[str, Any]


@dataclass(frozen=True)
class EnvironmentInfo:
    task_count: int | None
    """None for an iterator."""
    scores_groups: bool


@dataclass(frozen=True)
class FetchTasksJob:
    """Its value is the tasks at these indices, up to the first that does not exist. Of large tasks it has fewer."""

    indices: list[int]


@dataclass(frozen=True)
class ListTaskIdsJob:
    """Its value is the id of every task."""


@dataclass(frozen=True)
class RolloutJob:
    """Its value is a `Result`."""

    task: Task
    episode_id: str
    seed: int
    base_url: str
    secret: str
    """Opens this episode, and no other, at `base_url`."""


@dataclass(frozen=True)
class ScoreGroupJob:
    """Its value is an `JobResult` per episode."""

    task: Task
    episodes: list[Transcript]


WorkerJob = LoadJob | FetchTasksJob | ListTaskIdsJob | RolloutJob | ScoreGroupJob


@dataclass(frozen=True)
class JobResult:
    outcome: Outcome
    value: Any = None
    cause: str | None = None
    error: str | None = None


Answerer = Callable[[ChatCall], Awaitable[Reply]]


class PromptTooLong(UserError):
    pass


class EpisodeOver(UserError):
    def __init__(self, message: str = "The episode is over, so its policy takes no more calls.") -> None:
        super().__init__(message)


class Attempt:
    def __init__(self, answer: Answerer | None, caught: CaughtErrors | None = None) -> None:
        self.caught = caught or CaughtErrors()
        self.caught.begin_attempt()
        self._answer = answer
        self._open_calls: set[asyncio.Future[Reply]] = set()
        self._last_call = clock.now()
        self.ending: asyncio.Future[JobResult | None] = asyncio.get_running_loop().create_future()
        """None if the worker died."""
        self.verdict: asyncio.Future[JobResult] = asyncio.get_running_loop().create_future()
        """How it ends if the launcher cuts it short, whatever the rollout does afterwards."""

    @property
    def silent_since(self) -> float:
        return clock.now() if self._open_calls else self._last_call

    async def chat(self, chat: ChatCall) -> Reply:
        """Raises only `UserError`, which is the caller's to handle."""
        if self._answer is None:
            raise EpisodeOver
        call = asyncio.ensure_future(self._answer(chat))
        self._open_calls.add(call)
        try:
            return await call
        except UserError:
            raise
        except asyncio.CancelledError:
            if self._answer is None:
                raise EpisodeOver from None
            raise
        except Exception as error:  # ours: it must end the run, and not pass for a failed episode
            if not self.ending.done():
                self.ending.set_exception(error)
            raise EpisodeOver from None
        finally:
            self._open_calls.discard(call)
            self._last_call = clock.now()

    def end(self, ending: JobResult | None) -> None:
        if not self.ending.done():
            if ending and ending.outcome == "error" and self._answer:  # and not that of a job that we cancelled
                self.caught.attempt_failed(ending.cause, ending.error)
            self.ending.set_result(ending)

    def end_early(self, ending: JobResult) -> None:
        self._answer = None
        if not self.verdict.done():
            self.verdict.set_result(ending)

    def refuse_calls(self) -> None:
        self._answer = None
        for call in self._open_calls:
            call.cancel()
