"""The HTTP side of the gateway: an OpenAI request becomes calls of the episode whose key it bears."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ramet.env.attempt import Attempt, EpisodeOver, PromptTooLong
from ramet.env.openai_format import ApiError, ChatRequest, completion, context_overflow, event_stream, model_list
from ramet.env.wire import Chat
from ramet.errors import UserError
from ramet.records import Reply

if TYPE_CHECKING:
    from ramet.env.gateway import Caller

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 2**24
KEEP_ALIVE_SECONDS = 60
"""Longer than clients keep an idle connection, so that we do not close one just as it is used again."""

FindCaller = Callable[[str], "Caller | None"]


class _GuestServer(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # they are the launcher's


async def serve(listener: socket.socket, find_caller: FindCaller, closing: asyncio.Event) -> None:
    config = uvicorn.Config(
        _app(find_caller),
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


def _app(find_caller: FindCaller) -> FastAPI:
    handled = (ApiError, HTTPException, ClientDisconnect, Exception)
    app = FastAPI(openapi_url=None, exception_handlers=dict.fromkeys(handled, _error_response))

    def caller_of(request: Request) -> "Caller":
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (caller := find_caller(key.strip())) is None:
            raise ApiError(401, "This key opens no running episode. Use policy.api_key.", "invalid_api_key")
        return caller

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        return JSONResponse(model_list(caller_of(request).model or "policy"))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        attempt, seat, model = caller_of(request)
        asked = ChatRequest.read(await _body(request))
        replies = await _replies(request, attempt, asked.chat(seat, model), asked.n or 1)
        whole = completion(asked, replies, asked.model or model or "policy")
        if asked.stream:
            return Response("".join(event_stream(asked, whole)), media_type="text/event-stream")
        return JSONResponse(whole)

    return app


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(413, f"The request is larger than {MAX_BODY_BYTES >> 20} MiB.", "request_too_large")
    return bytes(body)


async def _replies(request: Request, attempt: Attempt, chat: Chat, count: int) -> list[Reply]:
    """A client that leaves takes its calls with it, so a reply that nobody read is not trained."""
    calls = [asyncio.create_task(_reply(attempt, chat)) for _ in range(count)]
    departure = asyncio.ensure_future(request.receive())  # after the body, nothing else can come
    departure.add_done_callback(lambda _: [call.cancel() for call in calls])
    try:
        return await asyncio.gather(*calls)
    except asyncio.CancelledError:
        if departure.done():
            raise ClientDisconnect from None
        raise
    finally:
        departure.cancel()


async def _reply(attempt: Attempt, chat: Chat) -> Reply:
    try:
        reply = await attempt.chat(chat)
    except EpisodeOver as error:
        raise ApiError(401, str(error), "invalid_api_key") from None
    except PromptTooLong as error:
        raise context_overflow(str(error)) from None
    except UserError as error:
        raise ApiError(400, str(error), type(error).__name__) from None
    if reply.finish_reason == "context" and not (reply.token_ids or reply.text):
        raise context_overflow()
    return reply


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        served = "POST /v1/chat/completions and GET /v1/models"
        error = ApiError(error.status_code, f"{request.method} {request.url.path} is not served. There are {served}.")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(499, "The client left.")
    elif not isinstance(error, ApiError):
        logger.error("The episodes' endpoint failed on a request.", exc_info=error)
        error = ApiError(500, f"The endpoint failed: {error!r}")
    return JSONResponse(error.body, error.status)
