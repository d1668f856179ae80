"""What the engine pool knows about each of its engines, and the two protocols through which it acts on them.

The pool neither starts processes nor reads the trainer's weights. An `EngineHandle` does the first, and a
`WeightTransport` does the second. `ramet.runtime` implements both.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Protocol

from ramet.records import Load
from ramet.sample.remote.client import EngineClient, ServerInfo

logger = logging.getLogger(__name__)


class EngineHandle(Protocol):
    """Controls the process of one engine, as far as the run owns that process."""

    async def url(self) -> str:
        """Return the engine's URL. If the run owns the engine and it has died, start it again first."""

    async def record_health_check(self, passed: bool) -> None:
        """Take note of a health check, so that an engine that has stopped answering can be restarted."""

    async def terminate(self) -> None:
        """End an engine that still passes its health checks, but no longer computes."""


@dataclass
class ExternalEngine:
    """The `EngineHandle` of a server that somebody else runs, which the run can neither start nor end."""

    address: str
    was_checked: bool = False

    async def url(self) -> str:
        return self.address

    async def record_health_check(self, passed: bool) -> None:
        if not passed and not self.was_checked:
            logger.warning("The engine at %s does not answer yet.", self.address)
        self.was_checked = True

    async def terminate(self) -> None:
        pass


@dataclass(eq=False)
class EngineState:
    """The pool's record of one engine."""

    number: int
    handle: EngineHandle
    client: EngineClient
    server_info: ServerInfo | None = None
    """The result of the latest health check. It is None while the engine is down."""
    version: int | None = None
    """The weight version that the engine acknowledged last. It is None while the engine takes no requests."""
    adapters: list[str] = field(default_factory=list)
    """The names of the LoRA adapters that the engine holds, oldest first."""
    load: Load = field(default_factory=lambda: Load(0.0, 0))
    failed_updates: int = 0
    """How many weight updates in a row have failed."""
    verified: bool = False
    """Whether the engine has been seen to give the trainer's probabilities."""
    departures: int = 0
    """How often the engine has left the pool. If this changes during a call, it may now be another process."""
    departed: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when the engine leaves the pool, to bring its next health check forward."""

    @property
    def adapter_fields(self) -> dict[str, str]:
        """The fields that make a request use the latest adapter. Without LoRA there are none."""
        return {"model": self.adapters[-1]} if self.adapters else {}


WeightLoader = Callable[[EngineState], Awaitable[None]]
"""Loads the staged weights into one paused engine."""


class WeightTransport(Protocol):
    """Carries the trainer's weights to the engines."""

    async def stage(self, version: int) -> None:
        """Prepare to send the trainer's current weights as `version`. The engines are still sampling meanwhile."""

    def transfer(self, engines: Sequence[EngineState], /) -> AbstractAsyncContextManager[WeightLoader | None]:
        """Open a transfer of the staged version, and yield a function that must be called for all engines at once.

        It yields None if that version is no longer available, because the trainer has moved on.
        """
