"""vLLM's routes for token ids: POST /inference/v1/generate, and POST /tokenize."""

import asyncio
import base64
import io
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import Self

import numpy as np
from fastapi import Response
from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from ramet.errors import UserError
from ramet.records import Completion, Image, Request
from ramet.sample.engine.scheduler import Client, SequenceState
from ramet.sample.server.admin_routes import version_label
from ramet.sample.server.served_model import (
    MAX_TOP_LOGPROBS,
    UNSUPPORTED_SAMPLING,
    CacheSalt,
    SamplingFields,
    ServedModel,
)
from ramet.system.concurrency import gather_or_cancel
from ramet.web.bodies import Items, json_response, on_a_thread, paced, parse_request
from ramet.web.openai_format import Json, refuse_unsupported, usage
from ramet.web.serving import ApiError

MAX_MASK_IDS = 2**26
"""The ids that the sampling masks of one answer may hold together: 256 MiB."""


class _SamplingParams(SamplingFields):
    model_config = ConfigDict(extra="allow")

    max_tokens: int | None = Field(None, ge=1)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: int | None = Field(None, ge=0)
    """Whatever the number, only the prompt's own tokens are scored."""
    logprob_token_ids: Items[StrictInt] | None = Field(None, min_length=1, max_length=MAX_TOP_LOGPROBS)
    """Tokens to list beside the sampled one, in place of the likeliest."""

    @model_validator(mode="after")
    def _named_tokens_are_scored_as_a_prompt_is(self) -> Self:
        plain = self.temperature in (None, 1) and self.top_p in (None, 1) and (self.top_k or 0) < 1
        if self.logprob_token_ids and not (plain and self.max_tokens == 1):
            raise ValueError("logprob_token_ids needs max_tokens 1 and temperature 1, without top_p or top_k")
        return self


class _PlacedImage(BaseModel):
    url: str = Field(pattern="^data:")
    start: int = Field(ge=0)
    """Where its tokens begin in `token_ids`."""


class _Generate(BaseModel):
    model_config = ConfigDict(extra="allow")

    token_ids: Items[StrictInt]
    sampling_params: _SamplingParams = Field(default_factory=_SamplingParams)
    model: str | None = None
    cache_salt: CacheSalt = None
    return_routed_experts: bool = False
    """Ours. vLLM is told so when it starts."""
    return_sampling_mask: bool = True
    """Likewise."""
    images: Items[_PlacedImage] = Field(default_factory=list)
    """Ours."""
    compact_sampling_mask: bool = False
    """Ours. A wide set then comes as its negated size and the sampled token, and not as a list of its ids."""
    bulk: bool = False
    """Ours. The request is one of a run's many, which are batched in order of arrival and have no fair share."""


class _Tokenize(BaseModel):
    prompt: str
    add_special_tokens: bool = True


async def generate(service: ServedModel, body: bytes) -> Response:
    asked = await parse_request(body, _Generate)
    params = asked.sampling_params
    prompt = asked.token_ids
    model = service.check_model(asked.model)
    refuse_unsupported(dict(asked) | dict(params), UNSUPPORTED_SAMPLING | {"stream": ([False], "use /v1/completions")})
    more = {
        "top_logprobs": params.logprobs or 0,
        "cache_salt": asked.cache_salt or "",
        "return_sampling_mask": asked.return_sampling_mask,
        "full_sampling_mask": not asked.compact_sampling_mask,
    }
    requests = service.requests(prompt, params, params.max_tokens, **more)
    service.check_size(requests, params, params.max_tokens, with_prompts=asked.return_routed_experts)
    service.check_token_ids(prompt + (params.logprob_token_ids or []))
    images = await on_a_thread(partial(_images, service, asked)) if asked.images else ()
    client = None if asked.bulk else service.sampler.new_client()
    jobs = await _run(service, [replace(request, images=images) for request in requests], client)
    if params.logprob_token_ids:
        named = dict.fromkeys(params.logprob_token_ids)
        logprobs = {token: (await service.prompt_logprobs([*prompt, token], client, images))[-1] for token in named}
        for job in jobs:
            job.completion.top_logprobs = [logprobs]
    scored = None
    if params.prompt_logprobs is not None:
        pairs = zip(prompt[1:], await service.prompt_logprobs(prompt, client, images), strict=True)
        scored = chain([None], ({token: {"logprob": logprob}} for token, logprob in pairs))
    choices = [{"index": index} | _choice(asked, job) async for index, job in paced(enumerate(jobs))]
    counts = usage(len(prompt), sum(len(job.completion.token_ids) for job in jobs))
    return await json_response(
        {"model": model, "choices": choices, "prompt_logprobs": scored, "usage": counts, "images": len(images)}
    )


async def tokenize(service: ServedModel, body: bytes) -> Response:
    asked = await parse_request(body, _Tokenize)
    tokens = await service.encode(asked.prompt, asked.add_special_tokens)
    return await json_response({"tokens": tokens, "count": len(tokens), "max_model_len": service.seq_len})


async def _run(service: ServedModel, requests: list[Request], client: Client | None) -> list[SequenceState]:
    """How many ids top-p keeps is not known beforehand, so a client's masks are counted as they grow."""
    counted_tokens = [0] * len(requests)
    mask_ids = 0

    def count(index: int, completion: Completion) -> None:
        nonlocal mask_ids
        if completion.sampling_mask and mask_ids <= MAX_MASK_IDS:
            mask_ids += sum(map(len, completion.sampling_mask[counted_tokens[index] :]))
            counted_tokens[index] = len(completion.sampling_mask)
            if mask_ids > MAX_MASK_IDS and not running.done():
                running.cancel()

    running = asyncio.ensure_future(
        gather_or_cancel(
            service.sampler.run(request, partial(count, index) if client else None, client)
            for index, request in enumerate(requests)
        )
    )
    try:
        return await running
    except asyncio.CancelledError:
        if mask_ids <= MAX_MASK_IDS:
            raise
    why = (
        f"The sampling masks hold more than {MAX_MASK_IDS:,} ids. "
        "Set return_sampling_mask to false, or compact_sampling_mask to true."
    )
    raise ApiError(400, why, "request_too_large", "return_sampling_mask")


def _images(service: ServedModel, asked: _Generate) -> tuple[Image, ...]:
    images, end = [], 0
    for given in asked.images:
        try:
            images.append(image := replace(service.renderer.image_preparer.prepare(given.url), start=given.start))
        except UserError as error:
            raise ApiError(400, str(error), "invalid_value", "images") from None
        overlaps, end = given.start < end, given.start + len(image.token_ids)
        ends_there = asked.token_ids[end : end + 1] != [service.renderer.image_preparer.token_id] or image.grid is None
        if overlaps or asked.token_ids[given.start : end] != image.token_ids or not ends_there:
            why = "An image takes other tokens here than the prompt has for it. Check renderer.image_processor."
            raise ApiError(400, why, "invalid_value", "images")
    return tuple(images)


def _choice(asked: _Generate, job: SequenceState) -> Json:
    completion, routes = job.completion, None
    likeliest = completion.top_logprobs or [{}] * len(completion.token_ids)
    entries = (
        {
            "token_id": token,
            "logprob": logprob,
            "top_logprobs": [{"token_id": t, "logprob": p} for t, p in others.items()],
        }
        for token, logprob, others in zip(completion.token_ids, completion.logprobs, likeliest, strict=True)
    )
    if asked.return_routed_experts and completion.routes is not None:
        np.save(file := io.BytesIO(), completion.routes)
        routes = base64.b64encode(file.getvalue()).decode()
    spans = zip(completion.versions, pairwise([*job.version_starts, len(completion.token_ids)]), strict=True)
    return {
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
        "logprobs": None if asked.sampling_params.logprobs is None else {"content": entries},
        "weight_versions": [{"version": version_label(v), "start": start, "end": end} for v, (start, end) in spans],
        "sampling_mask": completion.sampling_mask and (ids.tolist() for ids in completion.sampling_mask),
        "routed_experts": routes,
    }
