"""The HTTP routes of the gateway, the OpenAI-compatible endpoint of episodes (see `gateway.py`).

A chat completion request becomes one model call for each choice that it asks for, in the episode whose API key it
carries. `ramet.web.openai_format` parses the request and writes the response.
"""

from collections.abc import Callable
from functools import partial

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from ramet.env.jobs import Attempt, Caller, EpisodeOver, PromptTooLong
from ramet.errors import UserError
from ramet.files.images import image_sources, is_web_url
from ramet.rollouts import ChatCall, Reply
from ramet.system.concurrency import gather_or_cancel
from ramet.web.bodies import json_response, on_a_thread_if_large, paced_response, read_body
from ramet.web.openai_format import ChatRequest, completion, context_overflow, event_stream, model_list
from ramet.web.serving import ApiError, bearer_key, json_app, while_connected

MAX_BYTES_AT_ONCE = 2**20
"""If a request's size times its choices exceeds this, one choice is sampled first, to show that the prompt fits.

Every choice renders the prompt on the event loop that all episodes share, which is wasted on a prompt that is too long.
"""


def gateway_app(find_caller: Callable[[str], Caller | None]) -> FastAPI:
    """Return the gateway's web application. `find_caller` looks up the owner of an API key."""
    app = json_app("There are POST /v1/chat/completions and GET /v1/models.")

    def authenticate(request: Request) -> Caller:
        caller = find_caller(bearer_key(request))
        if caller is None:
            raise ApiError(401, "This API key belongs to no running episode. Use policy.api_key.", "invalid_api_key")
        return caller

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        return JSONResponse(model_list(authenticate(request).model or "policy"))

    @app.post("/v1/chat/completions")
    async def chat_completions(request: Request) -> Response:
        caller = authenticate(request)
        try:
            body = await read_body(request)
            # A client that disconnects cancels its call, so that a reply which nobody read is not trained on.
            return await while_connected(request, _complete(caller, body))
        except ApiError as error:
            # The agent may swallow this error, and then nobody would see why its reward is low.
            if error.status in (400, 413) and error.code != "context_length_exceeded":
                caller.attempt.caught.add_refusal(str(error))
            raise

    return app


async def _complete(caller: Caller, body: bytes) -> Response:
    """Answer a chat completion request. Even a streamed response is sampled whole before its first chunk is sent."""
    request, call = await on_a_thread_if_large(len(body), partial(_parse_request, caller, body))
    choices = request.n or 1
    replies = []
    if choices * len(body) > MAX_BYTES_AT_ONCE:
        replies.append(await _sample_reply(caller.attempt, call))
    remaining = choices - len(replies)
    replies += await gather_or_cancel(_sample_reply(caller.attempt, call) for _ in range(remaining))

    response = completion(request, replies, request.model or caller.model or "policy")
    if request.stream:
        return await paced_response(event_stream(request, response), "text/event-stream")
    return await json_response(response)


def _parse_request(caller: Caller, body: bytes) -> tuple[ChatRequest, ChatCall]:
    request = ChatRequest.read(body)
    call = request.to_call(caller.seat, caller.model)
    # If the gateway fetched URLs, an agent could use it to reach outside its sandbox.
    if any(map(is_web_url, image_sources(call.messages))):
        raise ApiError(400, "messages: an image must be sent as a data URL.", "invalid_value", "messages")
    return request, call


async def _sample_reply(attempt: Attempt, call: ChatCall) -> Reply:
    """Make one model call, and turn its failure into the error that OpenAI's API would give."""
    try:
        reply = await attempt.chat(call)
    except EpisodeOver as error:
        raise ApiError(401, str(error), "invalid_api_key") from None
    except PromptTooLong as error:
        raise context_overflow(str(error)) from None
    except UserError as error:
        raise ApiError(400, str(error), type(error).__name__) from None
    if reply.finish_reason == "context" and not (reply.token_ids or reply.text):
        raise context_overflow()
    return reply
