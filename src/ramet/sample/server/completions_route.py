"""OpenAI's `POST /v1/completions`: continues one or several prompts, given as text or as token ids.

With `echo` and `logprobs`, it also scores the prompts, which is how evaluation harnesses use it.
"""

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from itertools import accumulate, chain, islice, repeat
from typing import Annotated, Any

from fastapi import Response
from pydantic import Discriminator, Field, StrictInt, Tag

from ramet.records import Completion, Request
from ramet.sample.engine.scheduler import Client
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
from ramet.web.bodies import FailFastList, json_response, paced, parse_request
from ramet.web.openai_format import Json, StreamOptions, UnsupportedFields, refuse_unsupported, response_header, usage
from ramet.web.serving import ApiError

MAX_CHOICES = 256
_UNSUPPORTED: UnsupportedFields = UNSUPPORTED_SAMPLING | {
    "suffix": ([""], "text is only continued"),
    "best_of": ([1], "use n"),
    "prompt_logprobs": ([], "use echo with logprobs"),
}


def _prompt_form(prompt: Any) -> str:
    """Tell the form of `prompt` from its first item, so that the rest is validated against only that form.

    Each tag has a space in it, which keeps it out of the field's name in an error message.
    """
    if not isinstance(prompt, list):
        return "a text"
    if prompt and isinstance(prompt[0], str):
        return "several texts"
    if prompt and isinstance(prompt[0], list):
        return "several lists"
    return "token ids"


_Prompt = Annotated[
    Annotated[str, Tag("a text")]
    | Annotated[FailFastList[StrictInt], Tag("token ids")]
    | Annotated[FailFastList[str], Field(max_length=MAX_CHOICES), Tag("several texts")]
    | Annotated[FailFastList[FailFastList[StrictInt]], Field(max_length=MAX_CHOICES), Tag("several lists")],
    Discriminator(_prompt_form),
]


class CompletionsBody(GenerationFields, SamplingFields):
    """The body of a completions request."""

    prompt: _Prompt
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool | None = None
    add_special_tokens: bool = True
    stream: bool | None = None
    stream_options: StreamOptions | None = None


async def completions(served: ServedModel, raw_body: bytes) -> Response:
    """Answer a completions request, whole or as a stream."""
    body = await parse_request(raw_body, CompletionsBody)
    refuse_unsupported(dict(body), _UNSUPPORTED)
    if body.stream and (body.echo or body.max_tokens == 0):
        raise ApiError(400, "A stream takes no echo, and needs max_tokens above 0.", "unsupported_parameter", "stream")
    header = response_header("text_completion", served.check_model(body.model))
    requests_by_prompt = await _build_requests(served, body)
    requests = list(chain.from_iterable(requests_by_prompt))
    check_answer_size(requests, body, body.max_tokens, with_prompts=bool(body.echo))
    prompts = [siblings[0].prompt_ids for siblings in requests_by_prompt]
    prompt_tokens = sum(map(len, prompts))
    if body.stream:
        return EventStream(_stream_chunks(served, body, requests, header, prompt_tokens))

    client = served.sampler.new_client()
    sampled = await gather_or_cancel(_sample(served, request, client) for request in requests)
    echoed_logprobs = await gather_or_cancel(_echoed_logprobs(served, body, prompt, client) for prompt in prompts)
    choices = []
    async for index, request in paced(enumerate(requests)):
        prompt_index = index // (body.n or 1)
        choice = _choice(served, body, request, sampled[index], echoed_logprobs[prompt_index])
        choices.append({"index": index} | choice)
    completion_tokens = sum(len(completion.token_ids) for completion in sampled)
    return await json_response(header | {"choices": choices, "usage": usage(prompt_tokens, completion_tokens)})


async def _build_requests(served: ServedModel, body: CompletionsBody) -> list[list[Request]]:
    """Return the engine requests of each prompt. A prompt is checked before the next one is tokenized."""
    is_single = _prompt_form(body.prompt) in ("a text", "token ids")
    prompts: Sequence[Any] = [body.prompt] if is_single else body.prompt
    if len(prompts) * (body.n or 1) > MAX_CHOICES:
        raise ApiError(400, f"A request may ask for at most {MAX_CHOICES} choices.", "invalid_value", "prompt")
    requests_by_prompt = []
    async for prompt in paced(prompts):
        token_ids = await served.encode(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt
        siblings = served.build_requests(
            token_ids, body, body.max_tokens, top_logprobs=body.logprobs, cache_salt=body.cache_salt
        )
        requests_by_prompt.append(siblings)
    return requests_by_prompt


async def _sample(served: ServedModel, request: Request, client: Client) -> Completion:
    if request.max_tokens == 0:
        return Completion()
    seq = await served.sampler.run(request, client=client)
    return seq.completion


async def _echoed_logprobs(
    served: ServedModel, body: CompletionsBody, prompt_ids: list[int], client: Client
) -> list[float | None]:
    """Return the log-probabilities of an echoed prompt, if they are asked for. Its first token has none."""
    if not body.echo or body.logprobs is None:
        return []
    return [None, *await served.prompt_logprobs(prompt_ids, client)]


def _choice(
    served: ServedModel,
    body: CompletionsBody,
    request: Request,
    completion: Completion,
    echoed_logprobs: list[float | None],
) -> Json:
    """Return an item of `choices`, without its index."""
    echoed_ids = request.prompt_ids if body.echo else []
    text = served.renderer.decode(echoed_ids) + served.renderer.reply_text(request, completion.token_ids)
    logprobs = None
    if body.logprobs is not None:
        no_alternatives: dict[int, float] = {}
        logprobs = _logprobs(
            served,
            tokens=echoed_ids + completion.token_ids,
            logprobs=[*echoed_logprobs, *completion.logprobs],
            top_logprobs=chain(repeat(no_alternatives, len(echoed_ids)), completion.top_logprobs),
            text_offset=0,
        )
    return {"text": text, "logprobs": logprobs, "finish_reason": completion.finish_reason}


async def _stream_chunks(
    served: ServedModel, body: CompletionsBody, requests: list[Request], header: Json, prompt_tokens: int
) -> AsyncGenerator[Json]:
    """Yield the chunks of a streamed response."""
    sent_characters = [0] * len(requests)
    completion_tokens = 0
    async with aclosing(stream_updates(served.sampler, requests)) as updates:
        async for update in updates:
            index, completion, new_tokens, finished = update
            offset = sent_characters[index]
            text = text_so_far(served.renderer, requests[index], update)[offset:]
            sent_characters[index] += len(text)
            completion_tokens += new_tokens.stop - new_tokens.start
            logprobs = None
            if body.logprobs is not None:
                logprobs = _logprobs(
                    served,
                    tokens=completion.token_ids[new_tokens],
                    logprobs=completion.logprobs[new_tokens],
                    top_logprobs=completion.top_logprobs[new_tokens],
                    text_offset=offset,
                )
            finish_reason = completion.finish_reason if finished else None
            choice = {"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish_reason}
            yield header | {"choices": [choice]}
    if body.stream_options and body.stream_options.include_usage:
        yield header | {"choices": [], "usage": usage(prompt_tokens, completion_tokens)}


def _logprobs(
    served: ServedModel,
    tokens: list[int],
    logprobs: Sequence[float | None],
    top_logprobs: Iterable[dict[int, float]],
    text_offset: int,
) -> Json:
    """Return the `logprobs` field, whose lists are made lazily as they are sent.

    `top_logprobs` may have fewer items than `tokens`, and is then padded with None.
    """

    def by_text(alternatives: dict[int, float]) -> dict[str, float] | None:
        return {served.token_text(token): logprob for token, logprob in alternatives.items()} or None

    padded_top_logprobs = chain(map(by_text, top_logprobs), repeat(None))
    offsets = accumulate((len(served.token_text(token)) for token in tokens), initial=text_offset)
    return {
        "tokens": map(served.token_text, tokens),
        "token_logprobs": iter(logprobs),
        "top_logprobs": islice(padded_top_logprobs, len(tokens)),
        "text_offset": islice(offsets, len(tokens)),
    }
