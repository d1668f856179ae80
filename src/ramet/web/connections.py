"""HTTP requests to one server, thousands at a time."""

import ssl
from functools import cache

import httpx

CONNECT_SECONDS = 30.0
LIMITS = httpx.Limits(keepalive_expiry=2)
"""vLLM closes a connection that is idle for 5 s, and a request sent at that moment would fail."""


class Connections:
    """A client per connection, since httpx walks all of a pool's connections at every request, many times over."""

    def __init__(self, key: str, proxies: bool = True) -> None:
        self._key, self._proxies = key, proxies
        self._clients: list[httpx.AsyncClient] = []
        self._idle: list[httpx.AsyncClient] = []

    async def request(self, method: str, url: httpx.URL | str, body: str | None = None) -> httpx.Response:
        """Only connecting has a deadline: the rest is the caller's to set."""
        if not self._idle:
            headers = {"Content-Type": "application/json"}
            headers |= {"Authorization": f"Bearer {self._key}"} if self._key else {}
            timeout = httpx.Timeout(None, connect=CONNECT_SECONDS)
            self._clients.append(
                httpx.AsyncClient(
                    headers=headers, timeout=timeout, limits=LIMITS, verify=_tls(), trust_env=self._proxies
                )
            )
            self._idle.append(self._clients[-1])
        client = self._idle.pop()
        try:
            return await client.request(method, url, content=body)
        finally:
            self._idle.append(client)

    def quote(self, text: str) -> str:
        """A server's words, fit for a message. Some repeat the key in their errors."""
        return (text.replace(self._key, "[key]") if self._key else text)[:1000]

    async def aclose(self) -> None:
        for client in self._clients:
            await client.aclose()


@cache
def _tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
