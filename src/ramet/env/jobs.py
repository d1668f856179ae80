"""The jobs that the launcher gives to an environment's workers, and the launcher's record of a running job.

The launcher is the main process of a run. It runs none of an environment's code itself: loading the environment,
reading its tasks, running a rollout and scoring a group are all jobs, and each ends in a `JobResult`. A job may be run
more than once, for example after its worker has died, and each run of it is an `Attempt`.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from ramet.caught_errors import CaughtErrors
from ramet.errors import UserError
from ramet.rollouts import ChatCall, Outcome, Reply, Task, Transcript
from ramet.system import clock


@dataclass(frozen=True)
class LoadJob:
    """Loads the environment, and returns an `EnvironmentInfo`. This is the first job of every worker."""

    path: str
    args: dict[str, Any]
    pickled: bytes | None = None
    """The environment itself, if it was given to `ramet.run` as an object. `path` is then only a label."""


@dataclass(frozen=True)
class EnvironmentInfo:
    """What the launcher needs to know about a loaded environment."""

    task_count: int | None
    """The number of tasks, or None if they come from an iterator."""
    scores_groups: bool
    """Whether the environment has a `score_group` function."""


@dataclass(frozen=True)
class FetchTasksJob:
    """Returns the tasks at these indices. It stops early at the end of the tasks, or once they have grown large."""

    indices: list[int]


@dataclass(frozen=True)
class ListTaskIdsJob:
    """Returns the id of every task."""


@dataclass(frozen=True)
class RolloutJob:
    """Runs one episode, and returns a `Result`."""

    task: Task
    episode_id: str
    seed: int
    base_url: str
    """The address of the OpenAI-compatible gateway."""
    secret: str
    """The part of an API key that identifies this episode to the gateway."""


@dataclass(frozen=True)
class ScoreGroupJob:
    """Calls the environment's `score_group`, and returns a `JobResult` for each episode."""

    task: Task
    episodes: list[Transcript]


WorkerJob = LoadJob | FetchTasksJob | ListTaskIdsJob | RolloutJob | ScoreGroupJob


@dataclass(frozen=True)
class JobResult:
    """How a job ended."""

    outcome: Outcome
    value: Any = None
    """What the job returned, if its outcome is "ok"."""
    cause: str | None = None
    """The name under which a failure is counted in the metrics, which is usually the exception's type."""
    error: str | None = None
    """The traceback or message of a failure."""


class PromptTooLong(UserError):
    """The first prompt of an episode leaves no room for a reply."""


class EpisodeOver(UserError):
    """A model call came from an episode that has already ended."""

    def __init__(self, message: str = "The episode is over, so its policy takes no more calls.") -> None:
        super().__init__(message)


CallHandler = Callable[[ChatCall], Awaitable[Reply]]


class Attempt:
    """One run of a job, as the launcher sees it.

    Every model call of the job passes through `chat`, whether it came over the worker's socket or through the gateway.
    That lets the attempt tell how long the job has been idle, and cancel its open calls when it ends.
    """

    def __init__(self, handle_call: CallHandler | None, caught: CaughtErrors | None = None) -> None:
        """Start an attempt whose model calls `handle_call` answers. With None, the job may make no calls."""
        self.caught = caught or CaughtErrors()
        self.caught.begin_attempt()
        self._handle_call = handle_call
        self._open_calls: set[asyncio.Future[Reply]] = set()
        self._last_call_ended = clock.now()
        loop = asyncio.get_running_loop()
        self.result: asyncio.Future[JobResult | None] = loop.create_future()
        """The result that the worker sent, or None if the worker died."""
        self.forced_result: asyncio.Future[JobResult] = loop.create_future()
        """The result that `end_early` imposes, whatever the rollout does afterwards."""

    @property
    def idle_since(self) -> float:
        """The time since which the job has had no model call in progress."""
        return clock.now() if self._open_calls else self._last_call_ended

    async def chat(self, call: ChatCall) -> Reply:
        """Answer one model call of the job. A failure is always a `UserError`, which the rollout may handle."""
        if self._handle_call is None:
            raise EpisodeOver
        pending = asyncio.ensure_future(self._handle_call(call))
        self._open_calls.add(pending)
        try:
            return await pending
        except UserError:
            raise
        except asyncio.CancelledError:
            if self._handle_call is None:
                raise EpisodeOver from None
            raise
        except Exception as error:
            # Any other error is ramet's own. It must end the run, and not pass for a failed episode.
            self.fail_run(error)
            raise EpisodeOver from None
        finally:
            self._open_calls.discard(pending)
            self._last_call_ended = clock.now()

    def end(self, result: JobResult | None) -> None:
        """Record the result that the worker sent, or None if the worker has died."""
        if self.result.done():
            return
        # If calls are already refused, the launcher has cancelled the job, and the error is only a result of that.
        if result and result.outcome == "error" and self._handle_call:
            self.caught.attempt_failed(result.cause, result.error)
        self.result.set_result(result)

    def end_early(self, result: JobResult) -> None:
        """End the job with `result` and take no more calls, as when the episode has used up its budget."""
        self._handle_call = None
        if not self.forced_result.done():
            self.forced_result.set_result(result)

    def fail_run(self, error: Exception) -> None:
        """Raise `error` in the code that waits for this attempt, which ends the whole run."""
        if not self.result.done():
            self.result.set_exception(error)

    def refuse_calls(self) -> None:
        """Cancel the open model calls, and take no more."""
        self._handle_call = None
        for pending in self._open_calls:
            pending.cancel()


class Caller(NamedTuple):
    """The owner of one of the gateway's API keys: one seat (agent) of one running episode."""

    attempt: Attempt
    seat: str
    model: str | None
    """The name of the frozen model that answers for the seat, or None for the policy."""
