"""Telling a bad task from a broken source."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable

from ramet.env.attempt import PromptTooLong
from ramet.errors import RunError, UserError
from ramet.orchestrate.source import Draw, Source
from ramet.records import Episode, Group

logger = logging.getLogger(__name__)

TRIAL_GROUPS = 8
"""A source has failed from the start when its first groups, this many, have no successful episode."""
FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 1.0, 60.0


class SourceHealth:
    """When a whole group fails, a task that once worked is tried again. If that fails too, the source is down."""

    def __init__(self, source: Source, play: Callable[[Draw], Awaitable[Episode]]) -> None:
        self._source, self._play = source, play
        self.known_good: Draw | None = None
        self._probe: asyncio.Task[bool] | None = None
        self._started = self._failed_trials = 0
        self._first_failure: Episode | None = None
        self._causes_shown: set[str | None] = set()

    def next_group_number(self) -> int:
        self._started += 1
        return self._started

    def note(self, draw: Draw, episode: Episode) -> None:
        if episode.outcome == "ok":
            self.known_good = draw
            return
        self._first_failure = self._first_failure or episode
        if episode.cause not in self._causes_shown and self.known_good:
            self._causes_shown.add(episode.cause)
            logger.warning("Episode %s failed. More like it are only counted.\n%s", episode.id, episode.error)

    async def should_repeat(self, group: Group, number: int) -> bool:
        """For a finished group: if it fell into an outage, wait until that is over and return True."""
        if group.successful:
            return False
        if self.known_good is None:
            self._failed_trials += number <= TRIAL_GROUPS
            if self._failed_trials == TRIAL_GROUPS:
                self.check_ever_worked()
            return False
        if self._probe is None or self._probe.done():
            self._probe = asyncio.create_task(self._outlast_outage())
        return await asyncio.shield(self._probe)

    def waits(self) -> list[str]:
        if self._probe is None or self._probe.done():
            return []
        patience = self._source.config.env.max_outage
        return [f"Source {self._source.name!r} waits for a task to work again (env.max_outage is {patience:g} s)."]

    def check_ever_worked(self) -> None:
        if self.known_good is None and (failure := self._first_failure):
            kind = UserError if failure.cause == PromptTooLong.__name__ else RunError
            raise kind(f"Every episode of source {self._source.name!r} has failed. The first:\n{failure.error}")

    async def close(self) -> None:
        if self._probe:
            self._probe.cancel()
            await asyncio.gather(self._probe, return_exceptions=True)

    async def _outlast_outage(self) -> bool:
        name, patience = self._source.name, self._source.config.env.max_outage
        deadline, backoff, was_down = time.monotonic() + patience, FIRST_BACKOFF_SECONDS, False
        while self.known_good and (episode := await self._play(self.known_good)).outcome != "ok":
            if time.monotonic() >= deadline:
                raise RunError(
                    f"Source {name!r} has been failing for env.max_outage ({patience:g} s):\n{episode.error}"
                )
            if not was_down:
                logger.warning("Source %r is paused, as a task that worked now fails:\n%s", name, episode.error)
            await asyncio.sleep(min(backoff, deadline - time.monotonic()))
            backoff, was_down = min(2 * backoff, MAX_BACKOFF_SECONDS), True
        if was_down:
            logger.warning("Source %r works again.", name)
        return was_down
