"""The gateway: a local OpenAI-compatible endpoint through which any agent program can call the policy.

It runs in the launcher, the main process of a run. Each episode gets an API key of its own, so the gateway can record
a request as a model call of that episode. This module keeps the keys and the socket. The HTTP routes are in
`gateway_server.py`, which is imported only when a client connects, so that other runs never load a web server.
"""

import asyncio
import base64
import json
import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from ramet.env.jobs import Attempt, Caller
from ramet.errors import RunError
from ramet.web.addresses import LOOPBACK, listen, url_of


class Gateway:
    """Listens on a loopback port, and knows which running episode each API key belongs to."""

    def __init__(self) -> None:
        self._attempts_by_secret: dict[str, Attempt] = {}
        self._listener = listen(LOOPBACK)
        self.base_url = f"{url_of(self._listener)}/v1"
        self._server_task: asyncio.Task[None] | None = None
        self._closing = asyncio.Event()
        self._failure: RunError | None = None

    @contextmanager
    def register(self, attempt: Attempt) -> Iterator[str]:
        """Yield a new secret. Until the block ends, API keys that start with it make calls for this attempt."""
        if self._failure:
            raise self._failure
        if self._server_task is None:
            self._server_task = asyncio.create_task(self._serve())
        secret = secrets.token_hex(16)
        self._attempts_by_secret[secret] = attempt
        try:
            yield secret
        finally:
            del self._attempts_by_secret[secret]

    async def aclose(self) -> None:
        """Stop the server, and free its port."""
        self._closing.set()
        try:
            if self._server_task:
                await self._server_task
        finally:
            self._listener.close()

    def _find_caller(self, api_key: str) -> Caller | None:
        """Return the owner of a key that `Policy.api_key` wrote, or None if the key is wrong or has expired."""
        secret, _, encoded = api_key.partition(".")
        attempt = self._attempts_by_secret.get(secret)
        if attempt is None:
            return None
        try:
            seat_and_model = json.loads(base64.urlsafe_b64decode(encoded))
        except (ValueError, RecursionError):
            return None
        match seat_and_model:
            case [str(seat), str() | None as model] if seat:
                return Caller(attempt, seat, model)
        return None

    async def _serve(self) -> None:
        try:
            await self._wait_for_first_client()
            if not self._closing.is_set():
                from ramet.env.gateway_server import gateway_app
                from ramet.web.serving import serve

                await serve(gateway_app(self._find_caller), self._listener, self._closing)
        except Exception as error:
            # The run must end now. Otherwise every episode would wait for a reply until its timeout.
            self._failure = RunError(f"The episodes' endpoint at {self.base_url} failed: {error!r}")
            for attempt in self._attempts_by_secret.values():
                attempt.fail_run(self._failure)

    async def _wait_for_first_client(self) -> None:
        """Wait until a client connects, or the gateway closes. The client is left in the socket's backlog."""
        loop = asyncio.get_running_loop()
        woken = asyncio.Event()
        closing = asyncio.create_task(self._closing.wait())
        closing.add_done_callback(lambda _: woken.set())
        loop.add_reader(self._listener, woken.set)
        try:
            await woken.wait()
        finally:
            loop.remove_reader(self._listener)
            closing.cancel()
