"""POST /v1/chat/completions"""

import asyncio
from collections import defaultdict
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
from ramet.records import Completion, Request
from ramet.rollouts import ChatCall, Message, check_template_fields
from ramet.sample.server.served_model import (
    MAX_TOP_LOGPROBS,
    UNSUPPORTED_SAMPLING,
    CacheSalt,
    SamplingFields,
    ServedModel,
)
from ramet.sample.server.streaming import EventStream, growth, text_so_far
from ramet.system.concurrency import gather_or_cancel
from ramet.web import openai_format
from ramet.web.bodies import json_response, on_a_thread, on_a_thread_if_large, paced
from ramet.web.openai_format import ChatRequest, Json, Unsupported, context_overflow
from ramet.web.serving import ApiError


class _Asked(SamplingFields, ChatRequest):
    unsupported: ClassVar[Unsupported] = UNSUPPORTED_SAMPLING | {
        param: rule
        for param, rule in ChatRequest.unsupported.items()
        if param not in ("top_logprobs", "add_generation_prompt", "continue_final_message")
    }
    add_generation_prompt: bool | None = None
    """Unset, it is true unless the last message is continued."""
    continue_final_message: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    cache_salt: CacheSalt = None

    def prompt_options(self, template_args: Json) -> PromptOptions:
        continues = bool(self.continue_final_message)
        begins = not continues if self.add_generation_prompt is None else self.add_generation_prompt
        return PromptOptions(template_args, add_generation_prompt=begins, continue_final_message=continues)


async def chat_completions(service: ServedModel, body: bytes) -> Response:
    asked, chat = await on_a_thread_if_large(len(body), partial(_read, body))
    model = service.check_model(asked.model)
    tools = chat.tools or None
    options = asked.prompt_options(chat.template_args)
    try:
        check_template_fields(chat.template_args, service.renderer.reads_argument)
        messages = await _with_images_fetched(chat.messages, service.image_hosts)
        render = partial(service.renderer.prompt, messages, tools, service.seq_len, options=options)
        # A file of a few bytes may be an image of many pixels.
        rendering = on_a_thread(render) if image_sources(messages) else on_a_thread_if_large(len(body), render)
        prompt, images = await rendering
    except UserError as error:
        raise ApiError(400, str(error), "invalid_value", "messages") from None
    if prompt is None:
        raise context_overflow(f"It is {service.seq_len} tokens, and the prompt has far more.")
    more = {
        "top_logprobs": asked.top_logprobs or 0,
        "cache_salt": asked.cache_salt or "",
        "return_sampling_mask": False,
    }
    requests = service.requests(prompt, asked, chat.max_completion_tokens, images=images, **more)
    service.check_size(requests, asked, chat.max_completion_tokens)
    if asked.stream:
        return EventStream(_chunks(service, asked, tools, requests, model))
    client = service.sampler.new_client()
    jobs = await gather_or_cancel(service.sampler.run(request, client=client) for request in requests)
    replies = [service.renderer.reply(job.request, job.completion, tools) async for job in paced(jobs)]
    whole = openai_format.completion(asked, replies, model)
    for choice, job in zip(whole["choices"], jobs, strict=True):
        choice["logprobs"] = _logprobs(service, job.completion, slice(None)) if asked.logprobs else None
    return await json_response(whole)


def _read(body: bytes) -> tuple[_Asked, ChatCall]:
    asked = _Asked.read(body)
    return asked, asked.to_call("", None)


async def _with_images_fetched(messages: list[Message], hosts: list[str]) -> list[Message]:
    """Without following a redirect, which could lead to any host."""
    if not (urls := [url for url in image_sources(messages) if is_web_url(url)]):
        return messages
    try:
        allowed = all(httpx.URL(url).host in hosts for url in urls)
    except httpx.InvalidURL:
        allowed = False
    if not allowed:
        raise UserError("An image's URL is fetched only from the hosts in server.image_hosts. Send a data URL.")
    return await asyncio.to_thread(with_data_urls, messages, follow_redirects=False)


async def _chunks(
    service: ServedModel, asked: _Asked, tools: list[Json] | None, requests: list[Request], model: str
) -> AsyncGenerator[Json]:
    header, renderer = openai_format.header("chat.completion.chunk", model), service.renderer
    sent: defaultdict[tuple[int, str], str] = defaultdict(str)
    sampled = 0
    for index in range(len(requests)):  # alone, since OpenAI's client counts a first chunk's log-probabilities twice
        yield header | {
            "choices": [{"index": index, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}]
        }
    async with aclosing(growth(service.sampler, requests)) as growing:
        async for grown in growing:
            request, reason = requests[grown.choice], None
            if grown.finished:
                choice = openai_format.choice_of(asked, renderer.reply(request, grown.completion, tools))
                message, reason, sampled = choice["message"], choice["finish_reason"], sampled + grown.new.stop
            elif asked.tool_choice == "none":  # the whole text is the content if it holds a call, and else it is parsed
                message = {}
            else:
                message = renderer.parse_partial(request.prompt_ids, text_so_far(renderer, request, grown), tools)
            delta: Json = {}
            for key in ("reasoning_content", "content"):
                if rest := _rest(message.get(key) or "", sent[grown.choice, key]):
                    delta[key] = rest
                    sent[grown.choice, key] += rest
            if grown.finished and "tool_calls" in message:
                delta["tool_calls"] = [{"index": number} | call for number, call in enumerate(message["tool_calls"])]
            logprobs = _logprobs(service, grown.completion, grown.new) if asked.logprobs else None
            if delta or logprobs or reason:
                choice = {"index": grown.choice, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
                yield header | {"choices": [choice]}
    if asked.stream_options and asked.stream_options.include_usage:
        yield header | {"choices": [], "usage": openai_format.usage(len(requests[0].prompt_ids), sampled)}


def _rest(text: str, sent: str) -> str:
    """A text's leading white space goes once a call has been split from it, maybe after that space was sent."""
    return text.lstrip()[len(sent.lstrip()) :] if sent else text


def _logprobs(service: ServedModel, completion: Completion, span: slice) -> Json:
    def entry(token: int, logprob: float) -> Json:
        text = service.token_text(token)
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    tokens = completion.token_ids[span]
    likeliest = completion.top_logprobs[span] or [{}] * len(tokens)
    content = (
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in others.items()]}
        for token, logprob, others in zip(tokens, completion.logprobs[span], likeliest, strict=True)
    )
    return {"content": content, "refusal": None}
