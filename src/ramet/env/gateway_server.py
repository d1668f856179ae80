"""The HTTP side of the gateway: an OpenAI request becomes calls of the episode whose key it bears."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from ramet.env.jobs import Attempt, EpisodeOver, PromptTooLong
from ramet.errors import UserError
from ramet.files.images import image_sources, is_web_url
from ramet.rollouts import ChatCall, Reply
from ramet.system.concurrency import gather_or_cancel
from ramet.web.bodies import json_response, on_a_thread_if_large, paced_response, read_body
from ramet.web.openai_format import ChatRequest, completion, context_overflow, event_stream, model_list
from ramet.web.serving import ApiError, bearer_key, json_app, while_connected

if TYPE_CHECKING:
    from ramet.env.gateway import Caller

MAX_BYTES_AT_ONCE = 2**20
"""Each choice renders the prompt on the loop that all episodes share. Past this, one shows first that it fits."""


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
        caller = caller_of(request)
        try:
            body = await read_body(request)
            return await while_connected(request, _answer(caller, body))  # a reply that nobody read is not trained
        except ApiError as refusal:
            # The agent may swallow it, and then nobody would see why its reward is low.
            if refusal.status in (400, 413) and refusal.code != "context_length_exceeded":
                caller.attempt.caught.add_refusal(str(refusal))
            raise

    return app


async def _answer(caller: "Caller", body: bytes) -> Response:
    asked, chat = await on_a_thread_if_large(len(body), partial(_read, caller, body))
    choices = asked.n or 1
    replies = []
    if choices * len(body) > MAX_BYTES_AT_ONCE:
        replies.append(await _reply(caller.attempt, chat))
    replies += await gather_or_cancel(_reply(caller.attempt, chat) for _ in range(choices - len(replies)))
    whole = completion(asked, replies, asked.model or caller.model or "policy")
    if asked.stream:
        return await paced_response(event_stream(asked, whole), "text/event-stream")
    return await json_response(whole)


def _read(caller: "Caller", body: bytes) -> tuple[ChatRequest, ChatCall]:
    asked = ChatRequest.read(body)
    chat = asked.to_call(caller.seat, caller.model)
    if any(map(is_web_url, image_sources(chat.messages))):  # an agent's sandbox must not reach out through us
        raise ApiError(400, "messages: an image must be sent as a data URL.", "invalid_value", "messages")
    return asked, chat


async def _reply(attempt: Attempt, chat: ChatCall) -> Reply:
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
