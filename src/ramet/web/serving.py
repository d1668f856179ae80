"""Serves a FastAPI app on the running event loop, and answers errors in the form that OpenAI's clients read.

`ramet serve`, the dashboard and the gateway that agents call (`ramet.env.gateway`) are all built on this module.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Iterator
from typing import TypeVar

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

logger = logging.getLogger(__name__)

T = TypeVar("T")

MAX_MESSAGE_CHARACTERS = 1000
KEEP_ALIVE_SECONDS = 60
"""This is longer than clients keep an idle connection, so that the server never closes one just as it is reused."""


class ApiError(Exception):
    """An error that a route raises to answer with `status` and a body in OpenAI's format.

    `code` is a short word that programs can match on, and `param` names the request's field that is at fault.
    """

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        message = _printable_excerpt(message)
        if param:
            param = _printable_excerpt(param)
        super().__init__(message)
        self.status = status
        self.code = code
        error_type = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": error_type, "param": param, "code": code}}


def _printable_excerpt(text: str) -> str:
    """Cut out the middle of a long text, and escape lone surrogates. A message may quote anything from a request."""
    if len(text) > MAX_MESSAGE_CHARACTERS:
        # The start says what is wrong, and the end says what to do.
        end_length = MAX_MESSAGE_CHARACTERS // 4
        text = f"{text[:end_length]} ... {text[-end_length:]}"
    return text.encode(errors="backslashreplace").decode()


def json_app(hint: str) -> FastAPI:
    """Return an app that answers every error as an `ApiError`. `hint` is added to the message for an unknown route."""

    async def respond(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{request.method} {request.url.path} is not served. {hint}")
        elif isinstance(error, ClientDisconnect):
            error = ApiError(499, "The client disconnected.")
        elif not isinstance(error, ApiError):
            logger.error("A request to %s failed.", request.url.path, exc_info=error)
            error = ApiError(500, f"The endpoint failed: {error!r}")
        return JSONResponse(error.body, error.status)

    handled = (ApiError, HTTPException, ClientDisconnect, Exception)
    return FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(handled, respond))


class _ServerWithoutSignals(uvicorn.Server):
    """A uvicorn server that leaves the signal handlers to the command that started it."""

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve(app: FastAPI, listener: socket.socket, closing: asyncio.Event) -> None:
    """Serve `app` on a listening socket until `closing` is set. Open requests then get a second to finish."""
    config = uvicorn.Config(
        app,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="critical",
        backlog=socket.SOMAXCONN,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=1,
    )
    server = _ServerWithoutSignals(config)

    async def exit_when_closing() -> None:
        await closing.wait()
        server.should_exit = True

    watcher = asyncio.create_task(exit_when_closing())
    try:
        await server.serve([listener])
    finally:
        watcher.cancel()


async def serve_while(app: FastAPI, listener: socket.socket, work: Awaitable[None]) -> None:
    """Serve `app` for as long as `work` runs."""
    closing = asyncio.Event()
    serving = asyncio.create_task(serve(app, listener, closing))
    try:
        await work
    finally:
        closing.set()
        await serving


def bearer_key(request: Request) -> str:
    """Return the key in the request's `Authorization: Bearer` header, or an empty string."""
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, but cancel it and raise `ClientDisconnect` if the client leaves first.

    Call this only after the body has been read. The only message that the request can then receive is a disconnect.
    """
    task = asyncio.ensure_future(work)
    disconnect = asyncio.ensure_future(request.receive())
    disconnect.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if disconnect.done() and not disconnect.cancelled():
            raise ClientDisconnect from None
        raise
    finally:
        disconnect.cancel()
