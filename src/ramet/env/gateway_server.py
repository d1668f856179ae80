"""The HTTP side of the gateway: an OpenAI request becomes calls of the episode whose key it bears."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from ramet.env.attempt import Attempt, EpisodeOver, PromptTooLong
from ramet.env.openai_format import ChatRequest, completion, context_overflow, event_stream, model_list
from ramet.env.wire import Chat
from ramet.errors import UserError
from ramet.image_files import image_sources, is_web_url
from ramet.rollouts import Reply
from ramet.web.api_error import ApiError
from ramet.web.serving import bearer_key, json_app, read_body, while_connected

if TYPE_CHECKING:
    from ramet.env.gateway import Caller


def gateway_app(find_caller: Callable[[str], "Caller | None"]) -> FastAPI:
    app = json_app("There are POST /v1/chat/completions and GET /v1/models.")

    def caller_of(request: Request) -> "Caller":
        if (caller := find_caller(bearer_key(request))) is None:
            raise ApiError(401, "This key opens no running episode. Use policy.api_key.", "invalid_api_key")
        return caller

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        return JSONResponse(model_list(caller_of(request).model or "policy"))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        attempt, seat, model = caller_of(request)
        asked = ChatRequest.read(await read_body(request))
        chat = asked.chat(seat, model)
        if any(map(is_web_url, image_sources(chat.messages))):  # an agent's sandbox must not reach out through us
            raise ApiError(400, "messages: an image must be sent as a data URL.", "invalid_value", "messages")
        calls = (_reply(attempt, chat) for _ in range(asked.n or 1))
        replies = await while_connected(request, asyncio.gather(*calls))  # a reply that nobody read is not trained
        whole = completion(asked, replies, asked.model or model or "policy")
        if asked.stream:
            return Response("".join(event_stream(asked, whole)), media_type="text/event-stream")
        return JSONResponse(whole)

    return app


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
