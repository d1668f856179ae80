"""OpenAI's `POST /v1/chat/completions`: renders the messages, samples, and parses each reply into a message."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import ClassVar

import httpx
from fastapi import Response
from pydantic import Field

from ramet.chat.prompts import PromptOptions
from ramet.errors import UserError
from ramet.files.images import image_sources, is_web_url, with_data_urls
from ramet.records import Completion, Image, Request
from ramet.rollouts import ChatCall, Message, check_template_fields
from ramet.sample.server.served_model import (
    MAX_TOP_LOGPROBS,
    UNSUPPORTED_SAMPLING,
    GenerationFields,
    SamplingFields,
    ServedModel,
    check_answer_size,
)
from ramet.sample.server.streaming import EventStream, stream_updates, text_so_far
from ramet.system.concurrency import gather_or_cancel
from ramet.web import openai_format
from ramet.web.bodies import json_response, on_a_thread, on_a_thread_if_large, paced
from ramet.web.openai_format import ChatRequest, Json, UnsupportedFields
from ramet.web.serving import ApiError

_SERVER_ONLY_FIELDS = ("top_logprobs", "add_generation_prompt", "continue_final_message")
"""The server supports these fields, although the gateway for agents, which shares `ChatRequest`, refuses them."""


class ChatBody(GenerationFields, SamplingFields, ChatRequest):
    """The body of a chat request to the server."""

    unsupported: ClassVar[UnsupportedFields] = UNSUPPORTED_SAMPLING | {
        name: rule for name, rule in ChatRequest.unsupported.items() if name not in _SERVER_ONLY_FIELDS
    }

    add_generation_prompt: bool | None = None
    """If this is unset, it is true unless the last message is continued."""
    continue_final_message: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)

    def prompt_options(self, template_args: Json) -> PromptOptions:
        continues = bool(self.continue_final_message)
        opens_reply = not continues if self.add_generation_prompt is None else self.add_generation_prompt
        return PromptOptions(template_args, add_generation_prompt=opens_reply, continue_final_message=continues)


async def chat_completions(served: ServedModel, raw_body: bytes) -> Response:
    """Answer a chat request, whole or as a stream."""
    body, call = await on_a_thread_if_large(len(raw_body), partial(_parse, raw_body))
    model_name = served.check_model(body.model)
    prompt_ids, images = await _render(served, body, call, len(raw_body))
    max_tokens = call.max_completion_tokens
    requests = served.build_requests(
        prompt_ids, body, max_tokens, top_logprobs=body.top_logprobs, cache_salt=body.cache_salt, images=images
    )
    check_answer_size(requests, body, max_tokens)
    tools = call.tools or None
    if body.stream:
        return EventStream(_stream_chunks(served, body, tools, requests, model_name))

    client = served.sampler.new_client()
    sequences = await gather_or_cancel(served.sampler.run(request, client=client) for request in requests)
    replies = [served.renderer.reply(seq.request, seq.completion, tools) async for seq in paced(sequences)]
    response = openai_format.completion(body, replies, model_name)
    for choice, seq in zip(response["choices"], sequences, strict=True):
        choice["logprobs"] = _logprobs(served, seq.completion, slice(None)) if body.logprobs else None
    return await json_response(response)


def _parse(raw_body: bytes) -> tuple[ChatBody, ChatCall]:
    body = ChatBody.read(raw_body)
    return body, body.to_call(seat="", model=None)


async def _render(
    served: ServedModel, body: ChatBody, call: ChatCall, body_size: int
) -> tuple[list[int], tuple[Image, ...]]:
    """Apply the chat template, and return the prompt's token ids and its images."""
    options = body.prompt_options(call.template_args)
    try:
        check_template_fields(call.template_args, served.renderer.reads_argument)
        messages = await _fetch_images(call.messages, served.image_hosts)
        render = partial(served.renderer.prompt, messages, call.tools or None, served.seq_len, options=options)
        # Images always go to a thread, because a file of a few bytes may hold very many pixels.
        if image_sources(messages):
            prompt_ids, images = await on_a_thread(render)
        else:
            prompt_ids, images = await on_a_thread_if_large(body_size, render)
    except UserError as error:
        raise ApiError(400, str(error), "invalid_value", "messages") from None
    if prompt_ids is None:
        raise served.prompt_far_too_long()
    return prompt_ids, images


async def _fetch_images(messages: list[Message], allowed_hosts: list[str]) -> list[Message]:
    """Return the messages with each image's web URL replaced by a data URL."""
    urls = [url for url in image_sources(messages) if is_web_url(url)]
    if not urls:
        return messages
    try:
        # The host is read by httpx, which also fetches the image, so the two cannot disagree about it.
        are_allowed = all(httpx.URL(url).host in allowed_hosts for url in urls)
    except httpx.InvalidURL:
        are_allowed = False
    if not are_allowed:
        raise UserError("An image's URL is fetched only from the hosts in server.image_hosts. Send a data URL.")
    # A redirect could lead to any host.
    return await asyncio.to_thread(with_data_urls, messages, follow_redirects=False)


async def _stream_chunks(
    served: ServedModel, body: ChatBody, tools: list[Json] | None, requests: list[Request], model_name: str
) -> AsyncGenerator[Json]:
    """Yield the chunks of a streamed response. Tool calls come whole, in a choice's last chunk."""
    header = openai_format.response_header("chat.completion.chunk", model_name)
    renderer = served.renderer
    # The role has a chunk of its own, because OpenAI's client counts a first chunk's log-probabilities twice.
    for index in range(len(requests)):
        opening = {"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
        yield header | {"choices": [opening]}

    sent_texts = [{"reasoning_content": "", "content": ""} for _ in requests]
    completion_tokens = 0
    async with aclosing(stream_updates(served.sampler, requests)) as updates:
        async for update in updates:
            request = requests[update.choice]
            finish_reason = None
            if update.finished:
                choice = openai_format.chat_choice(body, renderer.reply(request, update.completion, tools))
                message = choice["message"]
                finish_reason = choice["finish_reason"]
                completion_tokens += update.new_tokens.stop
            elif body.tool_choice == "none":
                # Nothing can be sent yet: the content will be the raw text if that holds a call, and parsed otherwise.
                message = {}
            else:
                message = renderer.parse_partial(request.prompt_ids, text_so_far(renderer, request, update), tools)

            delta = _take_new_text(message, sent_texts[update.choice])
            if update.finished and "tool_calls" in message:
                delta["tool_calls"] = [{"index": index} | call for index, call in enumerate(message["tool_calls"])]
            logprobs = _logprobs(served, update.completion, update.new_tokens) if body.logprobs else None
            if delta or logprobs or finish_reason:
                choice = {"index": update.choice, "delta": delta, "logprobs": logprobs, "finish_reason": finish_reason}
                yield header | {"choices": [choice]}
    if body.stream_options and body.stream_options.include_usage:
        yield header | {"choices": [], "usage": openai_format.usage(len(requests[0].prompt_ids), completion_tokens)}


def _take_new_text(message: Message, sent_texts: dict[str, str]) -> Json:
    """Return what each text field of `message` adds to `sent_texts`, and record that as sent."""
    delta = {}
    for key, sent in sent_texts.items():
        text = message.get(key) or ""
        # The parser strips leading white space once it finds a tool call, perhaps after that space has been sent.
        new_text = text.lstrip()[len(sent.lstrip()) :] if sent else text
        if new_text:
            delta[key] = new_text
            sent_texts[key] = sent + new_text
    return delta


def _logprobs(served: ServedModel, completion: Completion, span: slice) -> Json:
    """Return the `logprobs` field for a span of the completion's tokens. Its list is made lazily, as it is sent."""

    def describe(token: int, logprob: float) -> Json:
        text = served.token_text(token)
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    def entry(token: int, logprob: float, alternatives: dict[int, float]) -> Json:
        return describe(token, logprob) | {"top_logprobs": [describe(*item) for item in alternatives.items()]}

    tokens = completion.token_ids[span]
    top_logprobs = completion.top_logprobs[span] or [{}] * len(tokens)
    return {"content": map(entry, tokens, completion.logprobs[span], top_logprobs), "refusal": None}
