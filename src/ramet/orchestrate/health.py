"""Watches the failures of a source's episodes, and decides whether to go on, pause the source, or end the run.

A source is an environment with its settings, and a group is the episodes of one of its tasks. A failed episode can have
three kinds of cause, and each needs a different response:

- A bad task or an odd reply is normal. `TracebackLogger` prints the first failure of each cause, and the run goes on.
- An outage, such as a sandbox service that is down, is temporary. `SourceHealth` pauses the source until it works
  again, so that no tasks are wasted.
- A broken environment stays broken. The run ends if the source never worked, or if `ErrorTally` counts too many
  errors.

The `RolloutRunner` keeps one `SourceHealth` for each source, which owns that source's `TracebackLogger` and
`ErrorTally`. A *miss* (see `ramet.env.misses`) is the model's fault, so it shows that the source works.
"""

import asyncio
import logging
import re
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Hashable
from statistics import fmean
from typing import NamedTuple

from ramet.caught_errors import ErrorKind, error_location, truncate_middle
from ramet.env.jobs import PromptTooLong
from ramet.errors import RunError, UserError
from ramet.monitor.formatting import printable
from ramet.monitor.intervals import mean_interval
from ramet.orchestrate.budget import OVER_BUDGET
from ramet.orchestrate.source import Source, TaskInstance
from ramet.records import Episode, Group
from ramet.system import clock

logger = logging.getLogger(__name__)

TRIAL_GROUPS = {"train": 8, "eval": 64}
"""If every episode fails in this many groups at the start of a source, the source has never worked and the run ends."""
FIRST_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 60.0
RECENT_GROUPS = 64
"""During training, the share of errors is measured over this many of a source's latest groups."""
MAX_SHOWN = 10
"""At most this many tracebacks are printed for each kind of error, so that the model's mistakes cannot hide a bug."""

_TRACEBACK_FRAME = re.compile(r'^ *File ".*", line \d+', re.MULTILINE)

_OUTCOME_DESCRIPTIONS = {
    "error": "failed",
    "timeout": "timed out",
    "miss": "ended because the agent's SDK could not use the model's reply",
}
_CAUGHT_ERROR_DESCRIPTIONS: dict[ErrorKind, str] = {
    "bad_call": "the model made a tool call that could not be run, and was told why",
    "tool_error": "the tool {tool} failed, perhaps for the input that the model gave it. The model got the error",
    "tool_bug": "the tool {tool} failed with what looks like a bug in its code. The model got the error",
    "background": "a background task or thread of the environment failed",
    "logged": "the environment logged an exception",
    "refused": "the episode's endpoint refused a request of the agent",
    "retried": "an attempt failed, and was run again under env.retries",
}


def environment_worked(episode: Episode) -> bool:
    """Return whether the environment did its part in this episode, however badly the policy did."""
    return episode.outcome in ("ok", "miss") or episode.cause == OVER_BUDGET


class SourceHealth:
    """Tells whether a group that failed completely had a bad task, or fell into an outage of its source.

    It finds out with a *probe*: it runs a task that has worked before. If that fails too, the source is down, and the
    probe is repeated with back-off until it succeeds or `env.max_outage` has passed.
    """

    def __init__(self, source: Source, run_probe: Callable[[TaskInstance, Episode | None], Awaitable[Episode]]) -> None:
        """Watch a source. `run_probe` runs a task, and reuses the replies of an earlier episode if it is given one."""
        self._source = source
        self._run_probe = run_probe
        self.known_good: TaskInstance | None = None
        """A task that has worked, which probes use. It is None for as long as the source has never worked."""
        self.errors = ErrorTally(source.name, source.config.env.max_error_share)
        """The source's errors. The code that uses a group adds it, so a group repeated after an outage counts once."""
        self._known_good_episode: Episode | None = None
        """A successful episode of `known_good`. Unlike the task, it is not restored on resume."""
        self._outage_check: asyncio.Task[bool] | None = None
        self._started_groups = 0
        self._failed_trial_groups = 0
        self._failures_before_success = _FailureCounts()
        self._tracebacks = TracebackLogger()

    def next_group_number(self) -> int:
        """Count a group that is starting, and return its number. The first is 1."""
        self._started_groups += 1
        return self._started_groups

    def record(self, instance: TaskInstance, episode: Episode) -> None:
        """Take note of a finished episode, and print its errors if their causes are new."""
        self._tracebacks.show(episode)
        if episode.outcome == "ok":
            self.known_good = instance
            self._known_good_episode = episode
        elif episode.outcome == "miss":
            self.known_good = self.known_good or instance
        elif self.known_good is None:
            self._failures_before_success.add(episode)

    async def should_repeat(self, group: Group, group_number: int) -> bool:
        """Return whether a finished group failed because of an outage. If so, first wait until the outage is over.

        Raises if the source has never worked, or if the outage lasts longer than `env.max_outage`.
        """
        if any(episode.outcome in ("ok", "miss") for episode in group.episodes):
            return False
        if self.known_good is None:
            self._count_failed_trial(group_number)
            return False
        if any(environment_worked(episode) for episode in group.episodes):
            return False

        # All the groups that fail during one outage wait for the same check.
        if self._outage_check is None or self._outage_check.done():
            # If the model did answer, the probe reuses replies that worked. Otherwise a reward function that raises on
            # most replies would look like an outage, and groups would be sampled again until they had a score.
            model_answered = all(episode.unanswered is None for episode in group.episodes)
            self._outage_check = asyncio.create_task(self._wait_out_outage(replay=model_answered))
        return await asyncio.shield(self._outage_check)

    def check_ever_worked(self) -> None:
        """Raise if the source has had failed episodes and none that worked."""
        if self.known_good is None and self._failures_before_success.total:
            summary = f"Every episode of source {self._source.name!r} has failed."
            raise self._failures_before_success.to_exception(summary)

    def waits(self) -> list[str]:
        """Return a sentence that says that the source is paused, or nothing if it is not."""
        if self._outage_check is None or self._outage_check.done():
            return []
        max_outage = self._source.config.env.max_outage
        return [f"Source {self._source.name!r} waits for a task to work again (env.max_outage is {max_outage:g} s)."]

    async def close(self) -> None:
        """Stop probing, if an outage is still going on."""
        if self._outage_check:
            self._outage_check.cancel()
            await asyncio.gather(self._outage_check, return_exceptions=True)

    def _count_failed_trial(self, group_number: int) -> None:
        """Count a failed group of a source that has not worked yet, and raise once all of its first groups have failed.

        Only the groups that started first count, since failures tend to finish sooner than successes.
        """
        trial_groups = TRIAL_GROUPS[self._source.kind]
        if group_number <= trial_groups:
            self._failed_trial_groups += 1
        if self._failed_trial_groups == trial_groups:
            self.check_ever_worked()

    async def _wait_out_outage(self, replay: bool) -> bool:
        """Probe the source until it works, and return whether it was down at first.

        The fault may lie in the workers' own state, so they are replaced at the start, and again before giving up.
        """
        name = self._source.name
        max_outage = self._source.config.env.max_outage
        deadline = clock.now() + max_outage
        failure = await self._probe(replay)
        if failure is None:
            return False

        logger.warning("Source %r is paused, as a task that worked now fails:\n%s", name, failure.error)
        await self._source.pool.try_fresh_workers()
        backoff = FIRST_BACKOFF_SECONDS
        while failure and clock.now() < deadline:
            await asyncio.sleep(min(backoff, deadline - clock.now()))
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
            failure = await self._probe(replay)

        if failure:
            self._source.pool.retire_workers()
            failure = await self._probe(replay)
        if failure:
            raise RunError(f"Source {name!r} has been failing for env.max_outage ({max_outage:g} s):\n{failure.error}")
        logger.warning("Source %r works again.", name)
        return True

    async def _probe(self, replay: bool) -> Episode | None:
        """Run the known good task. Return its episode if the source is still down, and None if it works."""
        assert self.known_good
        episode = await self._run_probe(self.known_good, self._known_good_episode if replay else None)
        # A probe has no replay when the model itself was down. That outage is over as soon as the model answers.
        model_is_back = not replay and bool(episode.turns) and episode.unanswered is None
        if model_is_back or environment_worked(episode):
            return None
        return episode


class ErrorTally:
    """Counts the errors of one source, and raises if their share exceeds `env.max_error_share`.

    Timeouts and misses do not count as errors, because they are the policy's doing and get a reward.
    """

    def __init__(self, source_name: str, max_share: float) -> None:
        self._source_name = source_name
        self._max_share = max_share
        self.clear()

    def clear(self) -> None:
        """Forget all the episodes that have been counted."""
        self.episodes = 0
        self._errors = _FailureCounts()
        self._recent_shares: deque[float] = deque(maxlen=RECENT_GROUPS)

    def add(self, group: Group) -> None:
        """Count a finished group's episodes, and the errors among them."""
        errors = [episode for episode in group.episodes if episode.outcome == "error"]
        for episode in errors:
            self._errors.add(episode)
        self.episodes += len(group.episodes)
        self._recent_shares.append(len(errors) / len(group.episodes))

    def check(self) -> None:
        """Raise if too many of all the episodes have failed."""
        if self._errors.total > self._max_share * self.episodes:
            raise self._too_many_errors(f"{self._errors.total:,} of {self.episodes:,} episodes")

    def check_recent(self) -> None:
        """Raise if too many of the latest episodes have failed.

        The whole confidence interval of their share must be over the limit, so that a few bad tasks in a row do not end
        the run.
        """
        shares = self._recent_shares
        if not shares or fmean(shares) <= self._max_share:
            return
        interval = mean_interval(shares, 0, 1)
        if interval and interval[0] > self._max_share:
            raise self._too_many_errors(f"{fmean(shares):.0%} of the episodes in the last {len(shares)} groups")

    def _too_many_errors(self, how_many: str) -> Exception:
        return self._errors.to_exception(
            f"In source {self._source_name!r}, {how_many} ended in an error, which is more than env.max_error_share "
            f"({self._max_share:g}). If the model is at fault, let the rollout return a low reward instead of raising. "
            "The run's progress is kept, and --resume continues from there."
        )


class _FailureKey(NamedTuple):
    """What makes two failures the same. The message is left out, because it often quotes the model's reply."""

    cause: str | None
    frames: tuple[str, ...]


class _FailureCounts:
    """Counts failed episodes by their cause and traceback, so that the most common failure can be shown."""

    def __init__(self) -> None:
        self._counts: Counter[_FailureKey] = Counter()
        self._first_errors: dict[_FailureKey, str | None] = {}

    @property
    def total(self) -> int:
        return self._counts.total()

    def add(self, episode: Episode) -> None:
        frames = _TRACEBACK_FRAME.findall(episode.error or "")
        key = _FailureKey(episode.cause, tuple(frames))
        self._counts[key] += 1
        self._first_errors.setdefault(key, episode.error)

    def to_exception(self, summary: str) -> Exception:
        """Return the exception that ends the run. Its message is the summary, followed by the most common failure."""
        key, count = self._counts.most_common(1)[0]
        message = f"{summary} The commonest failure ({count:,} of {self.total:,}):\n{self._first_errors[key]}"
        # Prompts that are too long are a mistake in the config.
        if key.cause == PromptTooLong.__name__:
            return UserError(message)
        return RunError(message)


class TracebackLogger:
    """Prints the first traceback of each cause of error in a source, whether or not the error ended its episode.

    Two errors have the same cause if they agree in the tool, the exception's type, and the line that raised it.
    """

    def __init__(self) -> None:
        self._shown_by_kind: dict[str, set[Hashable]] = {}

    def show(self, episode: Episode) -> None:
        """Print those errors of a finished episode whose causes have not been printed yet."""
        for error in episode.caught.counts:
            if error.text:
                description = _CAUGHT_ERROR_DESCRIPTIONS[error.kind].format(tool=error.tool)
                self._show_once(error.kind, error, f"In episode {episode.id}, {description}.", error.text)
        if episode.outcome in _OUTCOME_DESCRIPTIONS:
            traceback = episode.error or ""
            cause = (episode.cause, error_location(traceback))
            headline = f"Episode {episode.id} {_OUTCOME_DESCRIPTIONS[episode.outcome]}."
            self._show_once(episode.outcome, cause, headline, truncate_middle(traceback))

    def _show_once(self, kind: str, cause: Hashable, headline: str, traceback: str) -> None:
        shown = self._shown_by_kind.setdefault(kind, set())
        if cause in shown or len(shown) == MAX_SHOWN:
            return
        shown.add(cause)
        if len(shown) == MAX_SHOWN:
            note = "From now on, other causes too are only counted, and kept in episodes.jsonl."
        else:
            note = "More like it are only counted."
        logger.warning("%s", printable(f"{headline} {note}\n{traceback}"))
