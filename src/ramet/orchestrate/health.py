"""Telling a bad task from a broken source.

Ending a run in which too many episodes fail, with the traceback that most of them share.

Printing the first traceback of each cause of error in a source.
"""

import asyncio
import logging
import re
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Hashable
from statistics import fmean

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
"""A source has failed from the start when every episode of its first groups, this many, has failed."""
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 1.0, 60.0


def shows_life(episode: Episode) -> bool:
    """Whether the source worked in this episode, however the policy did."""
    return episode.outcome in ("ok", "miss") or episode.cause == OVER_BUDGET


class SourceHealth:
    """When a whole group fails, a task that once worked is tried again. If that fails too, the source is down."""

    def __init__(self, source: Source, play: Callable[[TaskInstance, Episode | None], Awaitable[Episode]]) -> None:
        """`play` plays a task, with the replies of an earlier episode if it is given one."""
        self._source, self._play = source, play
        self.known_good: TaskInstance | None = None
        self._good_episode: Episode | None = None  # It is of `known_good`, and is not kept over a resume.
        self.errors = ErrorTally(source.name, source.config.env.max_error_share)
        """Whoever records a group adds it here, so a group that is repeated after an outage counts once."""
        self._probe: asyncio.Task[bool] | None = None
        self._started = self._failed_trials = 0
        self._first_failures = Failures()
        self.tracebacks = TracebackLogger()

    def next_group_number(self) -> int:
        self._started += 1
        return self._started

    def note(self, instance: TaskInstance, episode: Episode) -> None:
        self.tracebacks.show(episode)
        if episode.outcome == "ok":
            self.known_good = instance
            self._good_episode = episode
        elif episode.outcome == "miss":
            self.known_good = self.known_good or instance
        elif self.known_good is None:
            self._first_failures.add(episode)

    async def should_repeat(self, group: Group, number: int) -> bool:
        """For a finished group: if it fell into an outage, wait until that is over and return True."""
        if any(episode.outcome in ("ok", "miss") for episode in group.episodes):
            return False
        if self.known_good is None:
            trials = TRIAL_GROUPS[self._source.kind]
            self._failed_trials += number <= trials
            if self._failed_trials == trials:
                self.check_ever_worked()
            return False
        if any(map(shows_life, group.episodes)):
            return False
        if self._probe is None or self._probe.done():
            # Where the model did answer, the probe reuses replies that worked. Otherwise a reward that raises on most
            # replies would pass for an outage, and groups would be drawn again until they had a score.
            answered = all(episode.unanswered is None for episode in group.episodes)
            self._probe = asyncio.create_task(self._outlast_outage(replay=answered))
        return await asyncio.shield(self._probe)

    def waits(self) -> list[str]:
        if self._probe is None or self._probe.done():
            return []
        patience = self._source.config.env.max_outage
        return [f"Source {self._source.name!r} waits for a task to work again (env.max_outage is {patience:g} s)."]

    def check_ever_worked(self) -> None:
        if self.known_good is None and self._first_failures.count:
            raise self._first_failures.as_exception(f"Every episode of source {self._source.name!r} has failed.")

    async def close(self) -> None:
        if self._probe:
            self._probe.cancel()
            await asyncio.gather(self._probe, return_exceptions=True)

    async def _outlast_outage(self, replay: bool) -> bool:
        """Return whether the source was down. Its workers are replaced twice: at the start, and before giving up."""
        name = self._source.name
        patience = self._source.config.env.max_outage
        deadline = clock.now() + patience
        failure = await self._try_known_good(replay)
        if failure is None:
            return False
        logger.warning("Source %r is paused, as a task that worked now fails:\n%s", name, failure.error)
        await self._source.pool.try_fresh_workers()
        backoff = FIRST_BACKOFF_SECONDS
        while failure and clock.now() < deadline:
            await asyncio.sleep(min(backoff, deadline - clock.now()))
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
            failure = await self._try_known_good(replay)
        if failure:
            self._source.pool.retire_workers()
            failure = await self._try_known_good(replay)
        if failure:
            raise RunError(f"Source {name!r} has been failing for env.max_outage ({patience:g} s):\n{failure.error}")
        logger.warning("Source %r works again.", name)
        return True

    async def _try_known_good(self, replay: bool) -> Episode | None:
        """Play the task that worked last, and return its episode if that fails."""
        assert self.known_good
        episode = await self._play(self.known_good, self._good_episode if replay else None)
        model_is_back = not replay and episode.turns and episode.unanswered is None
        return None if model_is_back or shows_life(episode) else episode


RECENT_GROUPS = 64

_FRAME = re.compile(r'^ *File ".*", line \d+', re.MULTILINE)


class Failures:
    """Failed episodes, counted by their cause and the lines of their traceback. The message differs with the reply."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str | None, ...]] = Counter()
        self._examples: dict[tuple[str | None, ...], str | None] = {}

    @property
    def count(self) -> int:
        return self._counts.total()

    def add(self, episode: Episode) -> None:
        kind = episode.cause, *_FRAME.findall(episode.error or "")
        self._counts[kind] += 1
        self._examples.setdefault(kind, episode.error)

    def as_exception(self, opening: str) -> Exception:
        kind, count = self._counts.most_common(1)[0]
        exception = UserError if kind[0] == PromptTooLong.__name__ else RunError
        return exception(f"{opening} The commonest failure ({count:,} of {self.count:,}):\n{self._examples[kind]}")


class ErrorTally:
    """Holds the errors of one source against its `env.max_error_share`. Timeouts and misses are not errors."""

    def __init__(self, source: str, max_share: float) -> None:
        self._source = source
        self._max_share = max_share
        self.clear()

    def clear(self) -> None:
        self.episodes = 0
        self._errors = Failures()
        self._recent_shares: deque[float] = deque(maxlen=RECENT_GROUPS)

    def add(self, group: Group) -> None:
        errors = [episode for episode in group.episodes if episode.outcome == "error"]
        for episode in errors:
            self._errors.add(episode)
        self.episodes += len(group.episodes)
        self._recent_shares.append(len(errors) / len(group.episodes))

    def check(self) -> None:
        """Raise if too many of all the episodes have failed."""
        if self._errors.count > self._max_share * self.episodes:
            raise self._exception(f"{self._errors.count:,} of {self.episodes:,} episodes")

    def check_recent(self) -> None:
        """Raise if too many of the latest episodes have failed, by more than a few bad tasks in a row explain."""
        shares = self._recent_shares
        if not shares or fmean(shares) <= self._max_share:
            return
        interval = mean_interval(shares, 0, 1)
        if interval and interval[0] > self._max_share:
            raise self._exception(f"{fmean(shares):.0%} of the episodes in the last {len(shares)} groups")

    def _exception(self, how_many: str) -> Exception:
        return self._errors.as_exception(
            f"In source {self._source!r}, {how_many} ended in an error, which is more than env.max_error_share "
            f"({self._max_share:g}). If the model is at fault, let the rollout return a low reward instead of raising. "
            "What the run has done is kept, and --resume goes on from there."
        )


MAX_SHOWN = 10
"""For each kind of error on its own, so that the model's mistakes cannot use up the room for a bug."""

_FAILURES = {
    "error": "failed",
    "timeout": "timed out",
    "miss": "ended because the agent's SDK could not use the model's reply",
}
_CAUGHT: dict[ErrorKind, str] = {
    "bad_call": "the model made a tool call that could not be run, and was told why",
    "tool_error": "the tool {tool} failed, perhaps for the input that the model gave it. The model got the error",
    "tool_bug": "the tool {tool} failed with what looks like a bug in its code. The model got the error",
    "background": "a background task or thread of the environment failed",
    "logged": "the environment logged an exception",
    "refused": "the episode's endpoint refused a request of the agent",
    "retried": "an attempt failed, and was run again under env.retries",
}


class TracebackLogger:
    """A cause is the tool, the exception's type, and the line that raised it."""

    def __init__(self) -> None:
        self._shown: dict[str, set[Hashable]] = {}

    def show(self, episode: Episode) -> None:
        for error in episode.caught.counts:
            if error.text:
                headline = f"In episode {episode.id}, {_CAUGHT[error.kind].format(tool=error.tool)}."
                self._show_once(error.kind, error, headline, error.text)
        if episode.outcome in _FAILURES:
            text = episode.error or ""
            headline = f"Episode {episode.id} {_FAILURES[episode.outcome]}."
            self._show_once(episode.outcome, (episode.cause, error_location(text)), headline, truncate_middle(text))

    def _show_once(self, kind: str, cause: Hashable, headline: str, text: str) -> None:
        shown = self._shown.setdefault(kind, set())
        if cause in shown or len(shown) == MAX_SHOWN:
            return
        shown.add(cause)
        rest = "More like it are only counted."
        if len(shown) == MAX_SHOWN:
            rest = "From now on, other causes too are only counted, and kept in episodes.jsonl."
        logger.warning("%s", printable(f"{headline} {rest}\n{text}"))
