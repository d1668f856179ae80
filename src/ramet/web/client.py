"""HTTP requests to one server, thousands at a time.

Trying a request again, after a pause that grows.
"""

import asyncio
import logging
import random
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from email.utils import parsedate_to_datetime
from functools import cache
from typing import TypeVar

import httpx

from ramet.web.addresses import is_loopback
from ramet.web.config import Credentials

CONNECT_SECONDS = 30.0
LIMITS = httpx.Limits(keepalive_expiry=2)
"""vLLM closes a connection that is idle for 5 s, and a request sent at that moment would fail."""


class HttpClient:
    """A client per connection, since httpx walks all of a pool's connections at every request, many times over."""

    def __init__(self, credentials: Credentials, proxies: bool = True) -> None:
        self._credentials = credentials
        self._proxies = proxies
        self._clients: list[httpx.AsyncClient] = []
        self._idle: list[httpx.AsyncClient] = []

    async def request(self, method: str, url: httpx.URL | str, body: str | None = None) -> httpx.Response:
        """Only connecting has a deadline: the rest is the caller's to set."""
        if not self._idle:
            self._clients.append(self._new_client(httpx.URL(url).host))
            self._idle.append(self._clients[-1])
        client = self._idle.pop()
        try:
            return await client.request(method, url, content=body)
        finally:
            self._idle.append(client)

    def quote(self, text: str) -> str:
        """A server's words, fit for a message. Some repeat a secret in their errors."""
        # A header's secret may follow a scheme, as in "Basic ...".
        secrets = [value.split()[-1] for value in self._credentials.secret_headers.values()]
        for secret in filter(None, [self._credentials.key, *secrets]):
            text = text.replace(secret, "[key]")
        return text[:1000]

    def advice(self, response: httpx.Response) -> str:
        """Return a line that says what to do about a refused key or a redirect, or else nothing."""
        if response.status_code in (401, 403) and self._credentials.advice:
            return f"\n{self._credentials.advice}"
        if response.has_redirect_location:
            target = self.quote(response.headers["location"])
            return f"\nIt redirects to {target}. ramet follows no redirect, so set the new address if you trust it."
        return ""

    async def aclose(self) -> None:
        for client in self._clients:
            await client.aclose()

    def _new_client(self, host: str) -> httpx.AsyncClient:
        headers = httpx.Headers({"Content-Type": "application/json"})
        if self._credentials.key:
            headers["Authorization"] = f"Bearer {self._credentials.key}"
        headers.update(self._credentials.headers)
        headers.update(self._credentials.secret_headers)
        return httpx.AsyncClient(
            headers=headers,
            timeout=httpx.Timeout(None, connect=CONNECT_SECONDS),
            limits=LIMITS,
            verify=_tls(),
            # A redirect, or a proxy on the way to this very machine, would show the secrets to another host.
            follow_redirects=False,
            trust_env=self._proxies and not is_loopback(host),
        )


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


logger = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 0.5, 30.0
MAX_RETRY_AFTER_SECONDS = 3600.0


class Retriable(Exception):
    """A failure that is worth another try."""

    retry_after = 0.0
    """Seconds that the server asked us to wait."""


class Retrier:
    """Warns once of each kind of failure, with `prefix` before the failure's own words."""

    def __init__(self, max_retries: int, prefix: str = "") -> None:
        self._max_retries, self._prefix = max_retries, prefix
        self._causes_shown: set[type] = set()

    async def run(self, call: Callable[[], Awaitable[T]]) -> T:
        backoff = FIRST_BACKOFF_SECONDS
        for _ in range(self._max_retries):
            try:
                return await call()
            except Retriable as error:
                if type(error) not in self._causes_shown:
                    self._causes_shown.add(type(error))
                    why = f"{self._prefix}{error}"
                    logger.warning("%s\nThis request, and any more like it, will be tried again.", why)
                # The jitter keeps the requests that failed together from coming back together.
                pause = error.retry_after + backoff * random.uniform(0.5, 1)
            await asyncio.sleep(pause)
            backoff = min(2 * backoff, MAX_BACKOFF_SECONDS)
        return await call()


def is_retriable(status: int) -> bool:
    return status in (408, 429) or status >= 500


def seconds_to_wait(headers: Mapping[str, str]) -> float:
    """`Retry-After` holds seconds or a date."""
    retry_after = headers.get("Retry-After", "")
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0.0
    return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0.0
