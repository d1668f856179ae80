"""The HTTP client's pool, headers, proxies, TLS and deadlines, against a scripted server on loopback.

Retries are tested through their users, in tests/orchestrate/test_endpoint_client.py.
"""

import asyncio
import base64
import shutil
import ssl
import subprocess
from contextlib import aclosing, asynccontextmanager
from types import SimpleNamespace

import aiohttp
import pytest

from ramet.errors import UserError
from ramet.web import client
from ramet.web.client import HttpClient, TransportError
from ramet.web.config import Credentials

KEY = "made-up-key"
FAR_HOST = "model.invalid"
"""No such host can exist. The tests only ever name it to their own proxy."""


@pytest.fixture(autouse=True)
def no_proxies(monkeypatch):
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@pytest.fixture
async def server():
    """A server that records the head of each request, sets a cookie, and refuses to be a tunnel."""
    state = SimpleNamespace(heads=[], connections=0)

    async def handle(reader, writer):
        state.connections += 1
        try:
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                state.heads.append(head)
                status = 403 if head.startswith("CONNECT") else 200
                writer.write(f"HTTP/1.1 {status} X\r\nSet-Cookie: a=b\r\nContent-Length: 2\r\n\r\n{{}}".encode())
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0) as listener:
        state.address = f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"
        yield state


@asynccontextmanager
async def answering(answer, tls=None):
    """Yield the address of a server that gives every request the same bytes."""

    async def handle(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(handle, "127.0.0.1", 0, ssl=tls) as listener:
        yield f"127.0.0.1:{listener.sockets[0].getsockname()[1]}"


async def get(url, credentials=None):
    async with aclosing(HttpClient(credentials or Credentials(KEY))) as http:
        return await http.request("GET", url)


async def test_a_connection_is_reused_and_no_cookie_is_sent_back(server, monkeypatch):
    monkeypatch.setattr(client, "KEEP_ALIVE_SECONDS", 3600)
    async with aclosing(HttpClient(Credentials())) as http:
        for _ in range(3):
            assert (await http.request("GET", f"http://{server.address}/")).json() == {}
    assert server.connections == 1
    assert "cookie" not in server.heads[-1].lower()


async def test_the_users_header_replaces_ours_in_any_case(server):
    await get(f"http://{server.address}/", Credentials(KEY, secret_headers={"authorization": "Basic mine"}))
    (head,) = server.heads
    assert "Basic mine" in head
    assert KEY not in head


@pytest.mark.parametrize(("charset", "encoding"), [("ISO-8859-1", "latin-1"), ("no-such-charset", "utf-8")])
async def test_a_body_is_read_in_the_charset_that_the_server_names(charset, encoding):
    head = f"HTTP/1.1 400 X\r\nContent-Type: text/plain; charset={charset}\r\n\r\n"
    async with answering(head.encode() + "refusé".encode(encoding)) as address:
        assert (await get(f"http://{address}/")).text == "refusé"


async def test_an_answer_that_is_not_http_is_not_reported_as_a_status():
    async with answering(b"junk\r\n\r\n") as address:
        with pytest.raises(TransportError, match="junk") as failure:
            await get(f"http://{address}/")
    assert "400" not in str(failure.value)
    assert "\n" not in str(failure.value)


@pytest.mark.skipif(not shutil.which("openssl"), reason="openssl makes the certificate")
async def test_https_works_only_once_the_certificate_is_trusted(tmp_path, monkeypatch):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    )
    await asyncio.to_thread(subprocess.run, command.split(), cwd=tmp_path, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "certificate.pem", tmp_path / "key.pem")
    monkeypatch.setattr(client, "_tls_context", client._tls_context.__wrapped__)  # This bypasses its cache.

    async with answering(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}", tls) as address:
        with pytest.raises(TransportError, match="CERTIFICATE_VERIFY_FAILED"):
            await get(f"https://{address}/")
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate.pem"))
        assert (await get(f"https://{address}/")).json() == {}


@pytest.mark.parametrize("variable", ["http_proxy", "ALL_PROXY"])
async def test_a_request_to_another_host_goes_through_the_proxy(server, monkeypatch, variable):
    monkeypatch.setenv(variable, server.address)
    await get(f"http://{FAR_HOST}/v1/models")
    assert server.heads[0].startswith(f"GET http://{FAR_HOST}/v1/models ")


async def test_an_https_proxy_gets_its_own_password_and_no_secret_of_the_endpoint(server, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://me:proxy-password@{server.address}")
    with pytest.raises(TransportError, match="403") as failure:
        await get(f"https://{FAR_HOST}/v1/models", Credentials(KEY, secret_headers={"api-key": KEY}))
    (head,) = server.heads
    assert head.startswith(f"CONNECT {FAR_HOST}:443 ")
    assert base64.b64encode(b"me:proxy-password").decode() in head
    assert KEY not in head
    assert "proxy-password" not in str(failure.value)


@pytest.mark.parametrize(
    ("no_proxy", "is_bypassed"),
    [
        ("*", True),
        ("localhost, *", True),
        (FAR_HOST, True),
        ("a, .invalid", True),
        (f"{FAR_HOST}:8000", True),
        (f"http://{FAR_HOST}", True),
        (f"http://{FAR_HOST}:8000/", True),
        (f"https://{FAR_HOST}", False),
        ("other.invalid", False),
    ],
)
def test_no_proxy_is_honoured(monkeypatch, no_proxy, is_bypassed):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (client._find_proxy(f"http://{FAR_HOST}:8000/v1") is None) == is_bypassed


def test_a_socks_proxy_is_refused(monkeypatch):
    monkeypatch.setenv("all_proxy", "socks5://127.0.0.1:1")
    with pytest.raises(UserError, match="not an HTTP proxy"):
        client._find_proxy(f"http://{FAR_HOST}/v1")


async def test_a_connection_that_is_never_made_is_not_taken_for_the_callers_timeout(server, monkeypatch):
    async def never_connect(*arguments, **keywords):
        await asyncio.Event().wait()

    monkeypatch.setattr(aiohttp.TCPConnector, "_create_connection", never_connect)
    monkeypatch.setattr(client, "CONNECT_SECONDS", 0.01)
    with pytest.raises(TransportError, match="Timeout"):
        await get(f"http://{server.address}/")
