"""vLLM's routes for token ids: `POST /inference/v1/generate` and `POST /tokenize`.

A training run samples and scores through these routes, so that no token id ever passes through text.
`ramet.sample.remote.token_format` is the client's side of them.
"""

import asyncio
import base64
import io
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from typing import Self

import numpy as np
from fastapi import Response
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from ramet.errors import UserError
from ramet.records import Completion, Image, Request
from ramet.sample.engine.scheduler import Client, SequenceState
from ramet.sample.server.admin_routes import version_label
from ramet.sample.server.served_model import (
    MAX_TOP_LOGPROBS,
    UNSUPPORTED_SAMPLING,
    GenerationFields,
    SamplingFields,
    ServedModel,
    check_answer_size,
)
from ramet.system.concurrency import gather_or_cancel
from ramet.web.bodies import FailFastList, json_response, on_a_thread, paced, parse_request
from ramet.web.openai_format import Json, UnsupportedFields, refuse_unsupported, usage
from ramet.web.serving import ApiError

MAX_MASK_IDS = 2**26
"""The limit on the ids in all the sampling masks of one answer. That is 256 MiB."""
_UNSUPPORTED: UnsupportedFields = UNSUPPORTED_SAMPLING | {"stream": ([False], "use /v1/completions")}


class _SamplingParams(SamplingFields):
    """The `sampling_params` of a generate request."""

    model_config = ConfigDict(extra="allow")

    max_tokens: int | None = Field(None, ge=1)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    prompt_logprobs: int | None = Field(None, ge=0)
    """Any number asks for the log-probabilities of the prompt's own tokens. No alternatives are listed."""
    logprob_token_ids: FailFastList[StrictInt] | None = Field(None, min_length=1, max_length=MAX_TOP_LOGPROBS)
    """The tokens to list beside the sampled one, in place of the likeliest."""

    @model_validator(mode="after")
    def _check_logprob_token_ids(self) -> Self:
        """These tokens are scored as the end of a prompt, which is right only for one token from the plain softmax."""
        is_plain = self.temperature in (None, 1) and self.top_p in (None, 1) and (self.top_k or 0) < 1
        if self.logprob_token_ids and not (is_plain and self.max_tokens == 1):
            raise ValueError("logprob_token_ids needs max_tokens 1 and temperature 1, without top_p or top_k")
        return self


class _PromptImage(BaseModel):
    """An image whose tokens are in the prompt, from position `start` on."""

    url: str = Field(pattern="^data:")
    start: int = Field(ge=0)


class GenerateBody(GenerationFields):
    """The body of a generate request. The fields after `sampling_params` are ramet's additions to vLLM's."""

    token_ids: FailFastList[StrictInt]
    sampling_params: _SamplingParams = Field(default_factory=_SamplingParams)
    return_routed_experts: bool = False
    """Whether to return each token's experts. vLLM has a command-line flag for this."""
    return_sampling_mask: bool = True
    """Whether to return the tokens that top-p and top-k allowed. vLLM has a command-line flag for this."""
    images: FailFastList[_PromptImage] = Field(default_factory=list)
    compact_sampling_mask: bool = False
    """Whether a large sampling mask may come as `[-size, sampled token]`, in place of a list of its ids."""
    bulk: bool = False
    """Whether this is one of a run's many requests, which are batched in order of arrival and have no fair share."""


class _TokenizeBody(BaseModel):
    prompt: str
    add_special_tokens: bool = True


async def tokenize(served: ServedModel, raw_body: bytes) -> Response:
    """Return the token ids of a text, and the length of the model's context."""
    body = await parse_request(raw_body, _TokenizeBody)
    tokens = await served.encode(body.prompt, body.add_special_tokens)
    return await json_response({"tokens": tokens, "count": len(tokens), "max_model_len": served.seq_len})


async def generate(served: ServedModel, raw_body: bytes) -> Response:
    """Sample from a prompt of token ids, and score the prompt if that is asked for."""
    body = await parse_request(raw_body, GenerateBody)
    params = body.sampling_params
    prompt = body.token_ids
    model_name = served.check_model(body.model)
    refuse_unsupported(dict(body) | dict(params), _UNSUPPORTED)
    requests = await _build_requests(served, body)
    images = requests[0].images
    client = None if body.bulk else served.sampler.new_client()
    sequences = await _run_within_mask_limit(served, requests, client)

    if params.logprob_token_ids:
        candidates = {}
        for token in dict.fromkeys(params.logprob_token_ids):
            logprobs = await served.prompt_logprobs([*prompt, token], client, images)
            candidates[token] = logprobs[-1]
        for seq in sequences:
            seq.completion.top_logprobs = [candidates]
    prompt_logprobs = None
    if params.prompt_logprobs is not None:
        logprobs = await served.prompt_logprobs(prompt, client, images)
        entries = ({token: {"logprob": logprob}} for token, logprob in zip(prompt[1:], logprobs, strict=True))
        prompt_logprobs = chain([None], entries)

    response = {
        "model": model_name,
        "choices": [{"index": index} | _choice(body, seq) async for index, seq in paced(enumerate(sequences))],
        "prompt_logprobs": prompt_logprobs,
        "usage": usage(len(prompt), sum(len(seq.completion.token_ids) for seq in sequences)),
        # vLLM would ignore the images silently, so the client checks this count.
        "images": len(images),
    }
    return await json_response(response)


async def _build_requests(served: ServedModel, body: GenerateBody) -> list[Request]:
    """Check the body, and return an engine request for each choice. The images come last, since they cost most."""
    params = body.sampling_params
    requests = served.build_requests(
        body.token_ids, params, params.max_tokens, top_logprobs=params.logprobs, cache_salt=body.cache_salt
    )
    check_answer_size(requests, params, params.max_tokens, with_prompts=body.return_routed_experts)
    if params.logprob_token_ids:
        served.check_token_ids(params.logprob_token_ids)
    images = await on_a_thread(partial(_prepare_images, served, body)) if body.images else ()
    return [
        replace(
            request,
            images=images,
            return_sampling_mask=body.return_sampling_mask,
            full_sampling_mask=not body.compact_sampling_mask,
        )
        for request in requests
    ]


def _prepare_images(served: ServedModel, body: GenerateBody) -> tuple[Image, ...]:
    """Process the request's images, and check that the prompt has exactly their tokens where it says."""
    preparer = served.renderer.image_preparer
    images = []
    previous_end = 0
    for given in body.images:
        try:
            image = replace(preparer.prepare(given.url), start=given.start)
        except UserError as error:
            raise ApiError(400, str(error), "invalid_value", "images") from None
        end = image.start + len(image.token_ids)
        has_its_tokens = image.start >= previous_end and body.token_ids[image.start : end] == image.token_ids
        # If the client's processor made a larger grid, the check above passes, but more image tokens follow.
        has_more_tokens = image.grid is not None and body.token_ids[end : end + 1] == [preparer.token_id]
        if not has_its_tokens or has_more_tokens:
            message = "An image takes other tokens here than the prompt has for it. Check renderer.image_processor."
            raise ApiError(400, message, "invalid_value", "images")
        images.append(image)
        previous_end = end
    return tuple(images)


async def _run_within_mask_limit(
    served: ServedModel, requests: list[Request], client: Client | None
) -> list[SequenceState]:
    """Run the requests, but cancel a client's once their sampling masks hold more than `MAX_MASK_IDS` ids.

    How many ids top-p allows cannot be known beforehand, so the masks are counted as they grow.
    """
    counted_masks = [0] * len(requests)
    mask_ids = 0

    def count_masks(index: int, completion: Completion) -> None:
        nonlocal mask_ids
        if completion.sampling_mask and mask_ids <= MAX_MASK_IDS:
            mask_ids += sum(map(len, completion.sampling_mask[counted_masks[index] :]))
            counted_masks[index] = len(completion.sampling_mask)
            if mask_ids > MAX_MASK_IDS:
                sampling.cancel()

    runs = (
        served.sampler.run(request, partial(count_masks, index) if client else None, client)
        for index, request in enumerate(requests)
    )
    sampling = asyncio.ensure_future(gather_or_cancel(runs))
    try:
        return await sampling
    except asyncio.CancelledError:
        if mask_ids <= MAX_MASK_IDS:
            raise
    message = (
        f"The sampling masks hold more than {MAX_MASK_IDS:,} ids. "
        "Set return_sampling_mask to false, or compact_sampling_mask to true."
    )
    raise ApiError(400, message, "request_too_large", "return_sampling_mask")


def _choice(body: GenerateBody, seq: SequenceState) -> Json:
    """Return an item of `choices`, without its index. Its long lists are made lazily, as they are sent."""
    completion = seq.completion
    logprobs = None
    if body.sampling_params.logprobs is not None:
        top_logprobs = completion.top_logprobs or [{}] * len(completion.token_ids)
        logprobs = {"content": map(_logprob_entry, completion.token_ids, completion.logprobs, top_logprobs)}
    sampling_mask = None
    if completion.sampling_mask:
        sampling_mask = (mask.tolist() for mask in completion.sampling_mask)
    routed_experts = None
    if body.return_routed_experts and completion.routes is not None:
        routed_experts = _as_base64_npy(completion.routes)
    version_bounds = pairwise([*seq.version_starts, len(completion.token_ids)])
    weight_versions = [
        {"version": version_label(version), "start": start, "end": end}
        for version, (start, end) in zip(completion.versions, version_bounds, strict=True)
    ]
    return {
        "token_ids": completion.token_ids,
        "finish_reason": completion.finish_reason,
        "logprobs": logprobs,
        "weight_versions": weight_versions,
        "sampling_mask": sampling_mask,
        "routed_experts": routed_experts,
    }


def _logprob_entry(token: int, logprob: float, alternatives: dict[int, float]) -> Json:
    top_logprobs = [{"token_id": other, "logprob": value} for other, value in alternatives.items()]
    return {"token_id": token, "logprob": logprob, "top_logprobs": top_logprobs}


def _as_base64_npy(array: NDArray[np.int16]) -> str:
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getvalue()).decode()
