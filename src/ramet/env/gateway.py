"""The OpenAI-compatible endpoint of episodes: its address, and which episode a key opens."""

import asyncio
import base64
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ramet.env.jobs import Attempt
from ramet.errors import RunError
from ramet.web.addresses import LOOPBACK, listen, url_of


class Caller(NamedTuple):
    attempt: Attempt
    seat: str
    model: str | None


class Gateway:
    """Until a client connects it is only a listening socket, so a run that never calls it imports no server."""

    def __init__(self) -> None:
        self._attempts: dict[str, Attempt] = {}
        self._listener = listen(LOOPBACK)
        self.base_url = f"{url_of(self._listener)}/v1"
        self._serving: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._failure: RunError | None = None

    @contextmanager
    def register(self, attempt: Attempt) -> Iterator[str]:
        """Yields a secret that opens this attempt until the block ends."""
        if self._failure:
            raise self._failure
        self._serving = self._serving or asyncio.create_task(self._serve())
        secret = secrets.token_hex(16)
        self._attempts[secret] = attempt
        try:
            yield secret
        finally:
            del self._attempts[secret]

    async def aclose(self) -> None:
        self._closing.set()
        try:
            if self._serving:
                await self._serving
        finally:
            self._listener.close()

    def _caller(self, api_key: str) -> Caller | None:
        """Reads what `Policy.api_key` writes."""
        secret, _, encoded_seat = api_key.partition(".")
        if (attempt := self._attempts.get(secret)) is None:
            return None
        try:
            named = json.loads(base64.urlsafe_b64decode(encoded_seat))
        except (ValueError, RecursionError):
            return None
        match named:
            case [str(seat), str() | None as model] if seat:
                return Caller(attempt, seat, model)
        return None

    async def _serve(self) -> None:
        try:
            await self._first_client_or_close()
            if not self._closing.is_set():
                from ramet.env.gateway_server import gateway_app
                from ramet.web.serving import serve

                await serve(gateway_app(self._caller), self._listener, self._closing)
        except Exception as error:  # it must end the run, or every episode would wait for its timeout
            self._failure = RunError(f"The episodes' endpoint at {self.base_url} failed: {error!r}")
            for attempt in self._attempts.values():
                if not attempt.ending.done():
                    attempt.ending.set_exception(self._failure)

    async def _first_client_or_close(self) -> None:
        loop, woken = asyncio.get_running_loop(), asyncio.Event()
        closing = asyncio.create_task(self._closing.wait())
        closing.add_done_callback(lambda _: woken.set())
        loop.add_reader(self._listener, woken.set)  # the client waits in the backlog until the server accepts it
        try:
            await woken.wait()
        finally:
            loop.remove_reader(self._listener)
            closing.cancel()
