"""An engine of the pool, and what the pool needs from those who run engines and carry weights."""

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
    """Where an engine runs."""

    async def url(self) -> str:
        """If the engine is ours to start and is not running, it is started."""

    async def record_health_check(self, passed: bool) -> None:
        """So that one that has stopped answering can be ended."""

    async def terminate(self) -> None:
        """It answers its checks, and computes nothing."""


@dataclass(eq=False)
class EngineState:
    number: int
    site: EngineHandle
    client: EngineClient
    server_info: ServerInfo | None = None
    """None while it fails its health checks."""
    version: int | None = None
    """The one that it acknowledged last. None while it takes no requests."""
    adapters: list[str] = field(default_factory=list)
    """Those that it holds under a name, oldest first."""
    load: Load = field(default_factory=lambda: Load(0.0, 0))
    failed_updates: int = 0
    probed: bool = False
    departures: int = 0
    lost: asyncio.Event = field(default_factory=asyncio.Event)


WeightLoader = Callable[[EngineState], Awaitable[None]]


class WeightTransport(Protocol):
    """Carries the trainer's weights to engines."""

    async def stage(self, version: int) -> None:
        """The trainer's weights are now `version`. What can be done while the engines still sample is done here."""

    def transfer(self, members: Sequence[EngineState]) -> AbstractAsyncContextManager[WeightLoader | None]:
        """Yields what loads the staged version into a member. It must be called for all of them at once.

        None if that version is no longer to be had, because the trainer has moved on.
        """


@dataclass
class ExternalEngine:
    """A server that somebody else runs."""

    address: str
    checked: bool = False

    async def url(self) -> str:
        return self.address

    async def record_health_check(self, passed: bool) -> None:
        if not (passed or self.checked):
            logger.warning("The engine at %s does not answer yet.", self.address)
        self.checked = True

    async def terminate(self) -> None:
        pass
