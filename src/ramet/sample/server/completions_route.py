"""POST /v1/completions"""

from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from itertools import accumulate, chain, islice, repeat
from typing import Annotated, Any

from fastapi import Response
from pydantic import ConfigDict, Discriminator, Field, StrictInt, Tag

from ramet.records import Completion, Request
from ramet.sample.engine.scheduler import Client
from ramet.sample.server.served_model import (
    MAX_TOP_LOGPROBS,
    UNSUPPORTED_SAMPLING,
    CacheSalt,
    SamplingFields,
    ServedModel,
)
from ramet.sample.server.streaming import EventStream, growth, text_so_far
from ramet.system.concurrency import gather_or_cancel
from ramet.web.bodies import Items, json_response, paced, parse_request
from ramet.web.openai_format import Json, StreamOptions, Unsupported, header, refuse_unsupported, usage
from ramet.web.serving import ApiError

MAX_CHOICES = 256
_UNSUPPORTED: Unsupported = UNSUPPORTED_SAMPLING | {
    "suffix": ([""], "text is only continued"),
    "best_of": ([1], "use n"),
    "prompt_logprobs": ([], "use echo with logprobs"),
}


def _form_of(prompt: Any) -> str:
    """The first item decides, so that the rest are checked against one form and not against each."""
    if not isinstance(prompt, list):
        return "a text"
    if prompt and isinstance(prompt[0], str):
        return "several texts"
    return "several lists" if prompt and isinstance(prompt[0], list) else "token ids"


_Prompt = Annotated[
    Annotated[str, Tag("a text")]
    | Annotated[Items[StrictInt], Tag("token ids")]
    | Annotated[Items[str], Field(max_length=MAX_CHOICES), Tag("several texts")]
    | Annotated[Items[Items[StrictInt]], Field(max_length=MAX_CHOICES), Tag("several lists")],
    Discriminator(_form_of),
]


class _Asked(SamplingFields):
    model_config = ConfigDict(extra="allow")

    prompt: _Prompt
    model: str | None = None
    max_tokens: int | None = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool | None = None
    add_special_tokens: bool = True
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: CacheSalt = None


async def completions(service: ServedModel, body: bytes) -> Response:
    asked = await parse_request(body, _Asked)
    refuse_unsupported(dict(asked), _UNSUPPORTED)
    if asked.stream and (asked.echo or asked.max_tokens == 0):
        raise ApiError(400, "A stream takes no echo, and needs max_tokens above 0.", "unsupported_parameter", "stream")
    head = header("text_completion", service.check_model(asked.model))
    groups = await _requests_by_prompt(service, asked)
    requests = list(chain.from_iterable(groups))
    service.check_size(requests, asked, asked.max_tokens, with_prompts=bool(asked.echo))
    prompt_tokens = sum(len(group[0].prompt_ids) for group in groups)
    if asked.stream:
        return EventStream(_chunks(service, asked, requests, head, prompt_tokens))
    client = service.sampler.new_client()
    sampled = await gather_or_cancel(_sample(service, request, client) for request in requests)
    # The choices of one prompt share its echo.
    echoes = await gather_or_cancel(_echo(service, asked, group[0].prompt_ids, client) for group in groups)
    choices = []
    async for index, request in paced(enumerate(requests)):
        echo = echoes[index // (asked.n or 1)]
        choices.append({"index": index} | _choice(service, asked, request, sampled[index], echo))
    counts = usage(prompt_tokens, sum(len(completion.token_ids) for completion in sampled))
    return await json_response(head | {"choices": choices, "usage": counts})


async def _requests_by_prompt(service: ServedModel, asked: _Asked) -> list[list[Request]]:
    """Each prompt is checked before the next is tokenized."""
    given = asked.prompt
    prompts: list[Any] = given if given and isinstance(given, list) and not isinstance(given[0], int) else [given]
    if len(prompts) * (asked.n or 1) > MAX_CHOICES:
        raise ApiError(400, f"A request may ask for at most {MAX_CHOICES} choices.", "invalid_value", "prompt")
    more = {"top_logprobs": asked.logprobs or 0, "cache_salt": asked.cache_salt or "", "return_sampling_mask": False}
    groups = []
    async for prompt in paced(prompts):
        token_ids = await service.encode(prompt, asked.add_special_tokens) if isinstance(prompt, str) else prompt
        groups.append(service.requests(token_ids, asked, asked.max_tokens, **more))
    return groups


async def _sample(service: ServedModel, request: Request, client: Client) -> Completion:
    return (await service.sampler.run(request, client=client)).completion if request.max_tokens else Completion()


async def _echo(service: ServedModel, asked: _Asked, prompt_ids: list[int], client: Client) -> list[float | None]:
    """Return the log-probabilities of an echoed prompt, if they are asked for. Its first token has none."""
    if not asked.echo or asked.logprobs is None:
        return []
    return [None, *await service.prompt_logprobs(prompt_ids, client)]


def _choice(
    service: ServedModel, asked: _Asked, request: Request, completion: Completion, echo: list[float | None]
) -> Json:
    echoed = request.prompt_ids if asked.echo else []
    text = service.renderer.decode(echoed) + service.renderer.reply_text(request, completion.token_ids)
    logprobs = None
    if asked.logprobs is not None:
        unknown: dict[int, float] = {}
        likeliest = chain(repeat(unknown, len(echoed)), completion.top_logprobs)
        logprobs = _logprobs(service, echoed + completion.token_ids, [*echo, *completion.logprobs], likeliest, 0)
    return {"text": text, "logprobs": logprobs, "finish_reason": completion.finish_reason}


async def _chunks(
    service: ServedModel, asked: _Asked, requests: list[Request], head: Json, prompt_tokens: int
) -> AsyncGenerator[Json]:
    sent, sampled = [0] * len(requests), 0
    async with aclosing(growth(service.sampler, requests)) as growing:
        async for grown in growing:
            index, completion, new, finished = grown
            text, logprobs = text_so_far(service.renderer, requests[index], grown)[sent[index] :], None
            if asked.logprobs is not None:
                tokens = completion.token_ids[new]
                likeliest = completion.top_logprobs[new]
                logprobs = _logprobs(service, tokens, completion.logprobs[new], likeliest, sent[index])
            sent[index], sampled = sent[index] + len(text), sampled + new.stop - new.start
            reason = completion.finish_reason if finished else None
            yield head | {"choices": [{"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}]}
    if asked.stream_options and asked.stream_options.include_usage:
        yield head | {"choices": [], "usage": usage(prompt_tokens, sampled)}


def _logprobs(
    service: ServedModel,
    tokens: list[int],
    logprobs: Sequence[float | None],
    likeliest: Iterable[dict[int, float]],
    offset: int,
) -> Json:
    """`likeliest` may end before the tokens do."""
    text_of = service.token_text
    named = ({text_of(token): value for token, value in others.items()} or None for others in likeliest)
    return {
        "tokens": map(text_of, tokens),
        "token_logprobs": iter(logprobs),
        "top_logprobs": islice(chain(named, repeat(None)), len(tokens)),
        "text_offset": islice(accumulate((len(text_of(token)) for token in tokens), initial=offset), len(tokens)),
    }
