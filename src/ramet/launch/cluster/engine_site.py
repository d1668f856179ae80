"""An engine that the launcher starts, and starts again when it dies or stops answering."""

import asyncio
import logging
from collections.abc import Callable

from ramet.errors import RunError
from ramet.launch.cluster.nodes import Child

logger = logging.getLogger(__name__)

MAX_FAILED_STARTS = 3
"""In a row, of an engine that has worked. One that never has is not tried again."""
MAX_FAILED_CHECKS = 3


class EngineSite:
    def __init__(self, number: int, host: str, start: Callable[[], Child]) -> None:
        self._number, self._host, self._start = number, host, start
        self.child, self._port = start(), 0
        self._answered, self._starts_left, self._failed_checks = False, 0, 0

    async def url(self) -> str:
        while True:
            if not self._port:
                self._port = await asyncio.to_thread(self.child.read_port)
            if self._port and self.child.exit_code is None:
                return f"http://{self._host}:{self._port}"
            await self.give_up()
            if not self._starts_left:
                raise RunError(
                    f"Engine {self._number} did not start. The end of {self.child.log}:\n{self.child.last_words()}"
                )
            logger.warning("Engine %d has ended, and is started again. See %s.", self._number, self.child.log)
            self.child, self._port, self._answered = self._start(), 0, False
            self._starts_left -= 1

    async def note_check(self, passed: bool) -> None:
        self._failed_checks = 0 if passed else self._failed_checks + 1
        if passed:
            self._answered, self._starts_left = True, MAX_FAILED_STARTS
        elif self._answered and self._failed_checks >= MAX_FAILED_CHECKS:
            await self.give_up()

    async def give_up(self) -> None:
        await asyncio.to_thread(self.child.close)
