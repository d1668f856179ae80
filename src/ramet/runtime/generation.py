"""Turns a call of `Session.sample` into one request for each reply, and the completions into `SampledReply`s."""

import secrets
from collections.abc import Iterable, Sequence
from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationError

from ramet.chat.renderer import Renderer
from ramet.errors import UserError
from ramet.options import Options
from ramet.orchestrate.source import keyed_seed
from ramet.records import Request, TokenSource
from ramet.runtime.batches import SampledReply, token_array
from ramet.system.concurrency import gather_or_cancel


class SamplingOptions(Options):
    """The checked keyword arguments of `Session.sample`."""

    n: PositiveInt
    max_tokens: PositiveInt | None
    temperature: NonNegativeFloat
    top_p: float = Field(gt=0, le=1)
    top_k: PositiveInt | None
    stop: list[Annotated[str, Field(min_length=1)]]
    seed: int

    @classmethod
    def from_arguments(cls, **arguments: object) -> Self:
        try:
            return cls.model_validate(arguments)
        except ValidationError as error:
            problem = error.errors()[0]
            raise UserError(
                f"sample cannot take {problem['loc'][0]} = {problem['input']!r}. {problem['msg']}."
            ) from None


def checked_prompts(prompts: Iterable[Sequence[int]], vocabulary_size: int, seq_len: int) -> list[list[int]]:
    """Return the prompts as plain lists. Each must be a list of token ids that leaves room for a reply."""
    if isinstance(prompts, str) or not isinstance(prompts, Iterable):
        raise UserError("sample takes a list of prompts, each a list of token ids. session.render gives one.")
    checked = []
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, int):
            raise UserError("sample takes a list of prompts. For one prompt, call it as sample([prompt]).")
        token_ids = token_array(prompt, f"Prompt {index}", vocabulary_size).tolist()
        if len(token_ids) >= seq_len:
            raise UserError(
                f"Prompt {index} has {len(token_ids)} tokens, and seq_len ({seq_len}) must hold it and a reply. "
                "Raise seq_len in the session's config, or shorten the prompt."
            )
        checked.append(token_ids)
    return checked


async def sample_replies(
    sampler: TokenSource, renderer: Renderer, prompts: list[list[int]], options: SamplingOptions, seq_len: int
) -> list[list[SampledReply]]:
    """Sample `options.n` replies to each prompt. All are requested at once, so that the engine can batch them."""
    call_id = secrets.token_hex(8)

    async def sample_one(prompt_index: int, reply_index: int) -> SampledReply:
        prompt = prompts[prompt_index]
        room = seq_len - len(prompt)
        wanted = options.max_tokens or seq_len
        request = Request(
            prompt_ids=prompt,
            max_tokens=min(wanted, room),
            temperature=options.temperature,
            seed=keyed_seed(options.seed, prompt_index, reply_index),
            stop_ids=renderer.stop_ids,
            stop=tuple(options.stop),
            top_p=options.top_p,
            top_k=options.top_k,
            episode_id=f"{call_id}-{prompt_index}-{reply_index}",
            group_id=f"{call_id}-{prompt_index}",  # The replies to one prompt go to one engine, and share its cache.
        )
        try:
            completion = await sampler.sample(request)
        finally:
            sampler.release(request.episode_id)
        finish_reason = completion.finish_reason
        if finish_reason == "length" and room < wanted:
            finish_reason = "context"
        text = renderer.reply_text(request, completion.token_ids)
        return SampledReply(text, completion.token_ids, completion.logprobs, finish_reason, request, completion)

    replies = await gather_or_cancel(
        sample_one(prompt_index, reply_index)
        for prompt_index in range(len(prompts))
        for reply_index in range(options.n)
    )
    return [replies[start : start + options.n] for start in range(0, len(replies), options.n)]
