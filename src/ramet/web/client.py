"""The HTTP client for engines, teachers and OpenAI-compatible endpoints, and the policy for retrying its requests.

A run has thousands of requests open at a time, so the client is built on aiohttp. httpx walks its whole connection
pool many times for each request, which makes it tens of times slower with only a hundred requests open.

aiohttp is imported at the first request, so that commands that send none start without it. It has no blocking API, so
ramet's few blocking requests, for images and the heartbeat, use httpx.
"""

import io
import json
import logging
import random
import ssl
import time
import urllib.request
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import SplitResult, urlsplit

import tenacity

from ramet.errors import UserError
from ramet.web.addresses import is_loopback
from ramet.web.config import Credentials

if TYPE_CHECKING:
    import aiohttp

logger = logging.getLogger(__name__)

T = TypeVar("T")

CONNECT_SECONDS = 30.0
KEEP_ALIVE_SECONDS = 2.0
"""vLLM closes a connection that is idle for 5 s, and a request sent at that moment would fail."""
MAX_HEADER_BYTES = 2**16
MAX_QUOTED_CHARACTERS = 1000

FIRST_BACKOFF_SECONDS = 0.5
MAX_BACKOFF_SECONDS = 30.0
MAX_RETRY_AFTER_SECONDS = 3600.0


@dataclass(frozen=True)
class HttpResponse:
    """A response whose body has been read to its end."""

    status_code: int
    body: bytes
    headers: Mapping[str, str] = field(default_factory=dict)
    charset: str | None = None
    """The encoding that the `Content-Type` header names, if it names one."""

    @property
    def text(self) -> str:
        """The body as text. It is read as UTF-8 unless the server names another encoding that Python knows."""
        try:
            return self.body.decode(self.charset or "utf-8", errors="replace")
        except (LookupError, ValueError):
            return self.body.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.body)

    @property
    def is_success(self) -> bool:
        return 200 <= self.status_code < 300

    @property
    def is_retriable(self) -> bool:
        """Whether the status says that the same request may succeed later."""
        return self.status_code in (408, 429) or self.status_code >= 500

    @property
    def retry_after(self) -> float:
        """The seconds that the `Retry-After` header asks for, or 0. The header holds a number or a date."""
        header = self.headers.get("Retry-After", "")
        try:
            seconds = float(header)
        except ValueError:
            try:
                seconds = parsedate_to_datetime(header).timestamp() - time.time()
            except (ValueError, OverflowError):
                return 0.0
        return min(seconds, MAX_RETRY_AFTER_SECONDS) if seconds > 0 else 0.0


class TransportError(Exception):
    """A request got no complete response, because its connection could not be made or broke off."""


class HttpClient:
    """Sends JSON requests with one server's credentials, over a pool of connections that has no size limit.

    If `proxies` is true, the usual variables apply: HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY.
    """

    def __init__(self, credentials: Credentials, proxies: bool = True) -> None:
        self._credentials = credentials
        # These are not the session's default headers, which aiohttp would also show to the proxy of an HTTPS request.
        self._headers = _request_headers(credentials)
        self._uses_proxies = proxies
        self._proxy_by_url: dict[str, str | None] = {}
        self._session: aiohttp.ClientSession | None = None

    async def request(self, method: str, url: str, body: str | None = None) -> HttpResponse:
        """Send a request, and return the response whatever its status. Raise a `TransportError` if none comes.

        Only connecting has a deadline here. Use `asyncio.timeout` to limit the whole request.
        """
        import aiohttp

        if self._session is None:
            self._session = _open_session()
        # aiohttp sends a file object in chunks, so that a large body does not stall the event loop.
        data = None if body is None else io.BytesIO(body.encode())
        if self._uses_proxies and url not in self._proxy_by_url:
            self._proxy_by_url[url] = _find_proxy(url)
        proxy = self._proxy_by_url.get(url)
        try:
            # Following a redirect could show the secrets to another host.
            async with self._session.request(
                method, url, data=data, headers=self._headers, proxy=proxy, allow_redirects=False
            ) as response:
                return HttpResponse(response.status, await response.read(), response.headers, response.charset)
        except (aiohttp.ClientError, OSError) as error:
            raise TransportError(self.quote(f"{type(error).__name__}: {_failure_reason(error)}")) from None

    async def aclose(self) -> None:
        """Close every connection."""
        if self._session is not None:
            await self._session.close()

    def quote(self, text: str) -> str:
        """Return a server's text for use in a message: shortened, and without any secret that the server repeats."""
        # A header's secret may follow a scheme, as in "Basic ...".
        header_secrets = [value.split()[-1] for value in self._credentials.secret_headers.values()]
        for secret in [self._credentials.key, *header_secrets]:
            if secret:
                text = text.replace(secret, "[key]")
        return text[:MAX_QUOTED_CHARACTERS]

    def advice(self, response: HttpResponse) -> str:
        """Return a line to append to a message, on what to do about a refused key or a redirect. It may be empty."""
        if response.status_code in (401, 403) and self._credentials.advice:
            return f"\n{self._credentials.advice}"
        if response.status_code in (301, 302, 303, 307, 308) and "Location" in response.headers:
            target = self.quote(response.headers["Location"])
            return f"\nIt redirects to {target}. ramet follows no redirect, so set the new address if you trust it."
        return ""


def _open_session() -> "aiohttp.ClientSession":
    import aiohttp

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS, ssl=_tls_context()),
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_SECONDS),
        # A load balancer's cookie would pin all requests to one of its servers.
        cookie_jar=aiohttp.DummyCookieJar(),
        max_field_size=MAX_HEADER_BYTES,
    )


def _failure_reason(error: Exception) -> str:
    """Say why a request failed. Some of aiohttp's own texts are avoided, since they may show a proxy's password."""
    import aiohttp

    if isinstance(error, aiohttp.ClientHttpProxyError):
        return f"the proxy answered {error.status} {error.message}"
    if isinstance(error, aiohttp.ClientResponseError):
        # The answer was not HTTP. The error's status of 400 comes from aiohttp's parser, and not from the server.
        return " ".join(error.message.split())
    if isinstance(error, aiohttp.InvalidURL):
        return "the URL of the server or of its proxy is malformed"
    return str(error)


def _request_headers(credentials: Credentials) -> dict[str, str]:
    """Return the headers of every request. The user's headers replace ours, in whichever case they are spelled."""
    headers = {"Content-Type": "application/json"}
    if credentials.key:
        headers["Authorization"] = f"Bearer {credentials.key}"
    headers |= credentials.headers | credentials.secret_headers
    last_spellings = {name.lower(): name for name in headers}
    return {name: headers[name] for name in last_spellings.values()}


def _find_proxy(url: str) -> str | None:
    """Return the URL of the proxy that the environment sets for `url`, if there is one.

    aiohttp's own `trust_env` is not used, because it also sends the passwords in ~/.netrc, and ignores ALL_PROXY.
    """
    parts = urlsplit(url)
    host = parts.hostname or ""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    # A request to this machine needs no proxy, and using one would show the secrets to another host.
    if not proxy or is_loopback(host):
        return None
    if _is_exempt_from_proxy(parts, no_proxy=proxies.get("no", "")):
        return None
    if "://" not in proxy:
        return f"http://{proxy}"
    if not proxy.lower().startswith(("http://", "https://")):
        raise UserError(f"The proxy for {host} is not an HTTP proxy. Set one that is, or add the host to NO_PROXY.")
    return proxy


def _is_exempt_from_proxy(url: SplitResult, no_proxy: str) -> bool:
    """Return whether NO_PROXY covers the URL's host, which it may name with or without a port or a scheme."""
    entries = {entry.strip().rstrip("/").lower() for entry in no_proxy.split(",")}
    for address in (url.hostname or "", url.netloc.lower()):
        if urllib.request.proxy_bypass(address) or f"{url.scheme}://{address}" in entries:
            return True
    # The standard library understands a `*` only if it is the variable's whole value.
    return "*" in entries


@cache
def _tls_context() -> ssl.SSLContext:
    """Trust the same authorities as ramet's other requests do: certifi's, or SSL_CERT_FILE, or SSL_CERT_DIR."""
    import httpx

    return httpx.create_ssl_context()


class RetriableError(Exception):
    """A failure that is worth another try."""

    retry_after = 0.0
    """The seconds that the server asked the client to wait."""


class Retrier:
    """Repeats calls that raise a `RetriableError`, with exponential back-off.

    It logs one warning for each class of error, however many calls meet it. `prefix` is put before the error's text.
    """

    def __init__(self, max_retries: int, prefix: str = "") -> None:
        self._max_retries = max_retries
        self._prefix = prefix
        self._warned_of: set[type] = set()

    async def run(self, call: Callable[[], Awaitable[T]]) -> T:
        """Return the result of `call`, or raise its last error once the retries are used up."""

        @tenacity.retry(
            retry=tenacity.retry_if_exception_type(RetriableError),
            stop=tenacity.stop_after_attempt(1 + self._max_retries),
            wait=_seconds_before_retry,
            before_sleep=self._warn_once,
            reraise=True,
        )
        async def attempt() -> T:
            return await call()

        return await attempt()

    def _warn_once(self, state: tenacity.RetryCallState) -> None:
        error = _last_error(state)
        if type(error) not in self._warned_of:
            self._warned_of.add(type(error))
            logger.warning("%s\nThis request, and any more like it, will be tried again.", f"{self._prefix}{error}")


def _seconds_before_retry(state: tenacity.RetryCallState) -> float:
    """Return the wait that the server asked for, plus a back-off that doubles with each attempt."""
    backoff = tenacity.wait_exponential(multiplier=FIRST_BACKOFF_SECONDS, max=MAX_BACKOFF_SECONDS)(state)
    # The jitter keeps requests that failed together from coming back together.
    return _last_error(state).retry_after + backoff * random.uniform(0.5, 1)


def _last_error(state: tenacity.RetryCallState) -> RetriableError:
    error = state.outcome.exception() if state.outcome else None
    assert isinstance(error, RetriableError)
    return error
