"""A refusal, in the form that OpenAI's clients read.

Serving an app on the running event loop.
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

MAX_MESSAGE_CHARACTERS = 1000


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        message = _shortened(message)
        super().__init__(message)
        self.status = status
        self.code = code
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param and _shortened(param), "code": code}}


def _shortened(text: str) -> str:
    """A message may quote the request, at any length. Its two ends say what is wrong and what to do."""
    if len(text) > MAX_MESSAGE_CHARACTERS:
        end = MAX_MESSAGE_CHARACTERS // 4
        text = f"{text[:end]} ... {text[-end:]}"
    return text.encode(errors="backslashreplace").decode()


logger = logging.getLogger(__name__)

T = TypeVar("T")

KEEP_ALIVE_SECONDS = 60
"""Longer than clients keep an idle connection, so that we do not close one just as it is used again."""


class _GuestServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the command's


async def serve(app: FastAPI, listener: socket.socket, closing: asyncio.Event) -> None:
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
    server = _GuestServer(config)
    closed = asyncio.create_task(closing.wait())
    closed.add_done_callback(lambda _: setattr(server, "should_exit", True))
    try:
        await server.serve([listener])
    finally:
        closed.cancel()


async def serve_while(app: FastAPI, listener: socket.socket, work: Awaitable[None]) -> None:
    closing = asyncio.Event()
    serving = asyncio.create_task(serve(app, listener, closing))
    try:
        await work
    finally:
        closing.set()
        await serving


def json_app(hint: str) -> FastAPI:
    """Every error is answered as an `ApiError`. `hint` follows the refusal of an unknown route."""

    async def respond(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{request.method} {request.url.path} is not served. {hint}")
        elif isinstance(error, ClientDisconnect):
            error = ApiError(499, "The client left.")
        elif not isinstance(error, ApiError):
            logger.error("A request to %s failed.", request.url.path, exc_info=error)
            error = ApiError(500, f"The endpoint failed: {error!r}")
        return JSONResponse(error.body, error.status)

    handled = (ApiError, HTTPException, ClientDisconnect, Exception)
    return FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(handled, respond))


def bearer_key(request: Request) -> str:
    scheme, _, key = request.headers.get("authorization", "").partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """A client that leaves takes its work with it. Call this after the body has been read."""
    task, departure = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    departure.add_done_callback(lambda _: task.cancel())
    try:
        return await task
    except asyncio.CancelledError:
        if departure.done() and not departure.cancelled():
            raise ClientDisconnect from None
        raise
    finally:
        departure.cancel()
