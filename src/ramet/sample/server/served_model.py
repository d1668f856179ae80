"""What the routes share: the served model, and the checks that keep a bad request away from the engine."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from ramet.chat.renderer import Renderer
from ramet.chat.tokenization import is_far_over_limit
from ramet.records import Image, Request, Sample, Scorer, targets_at
from ramet.sample.engine.embedded import EmbeddedSampler
from ramet.sample.engine.scheduler import Client
from ramet.web.bodies import Items, on_a_thread_if_large
from ramet.web.openai_format import UNSUPPORTED_ON_EVERY_ROUTE, Stops, Unsupported, context_overflow
from ramet.web.serving import ApiError
from ramet.weights.receiver import WeightReceiver

MIN_TEMPERATURE = 1e-4
"""Below this, sampling is greedy: dividing by less could overflow the logits."""
MAX_TOP_LOGPROBS = 20
MAX_ANSWER_TOKENS = 2**22
"""The tokens that the choices of one request may hold together, those of `top_logprobs` included: about 400 MB."""
USUAL_REPLY_TOKENS = 2048
"""What a reply is counted as when it has no `max_tokens` and ends when the model stops."""
CacheSalt = Annotated[str | None, Field(max_length=1024)]

_UNCHANGED = "tokens are drawn from the model's own distribution"
UNSUPPORTED_SAMPLING: Unsupported = UNSUPPORTED_ON_EVERY_ROUTE | {
    "frequency_penalty": ([0], _UNCHANGED),
    "presence_penalty": ([0], _UNCHANGED),
    "repetition_penalty": ([1], _UNCHANGED),
    "min_p": ([0], "use top_p or top_k"),
}


class SamplingFields(BaseModel):
    """Under the same names on every route. One that is unset never takes a value from the model's files."""

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**63)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int | None = Field(None, ge=1, le=128)
    stop: Stops = None
    stop_token_ids: Items[int] | None = Field(None, max_length=1024)
    ignore_eos: bool | None = None


@dataclass
class ServedModel:
    name: str
    location: str
    """The model's absolute path or hub id, by which a request may also ask for it."""
    seq_len: int
    renderer: Renderer
    sampler: EmbeddedSampler
    scorer: Scorer
    receiver: WeightReceiver
    image_hosts: list[str]
    adapters: list[str] = field(default_factory=list)
    """There is one set of weights, so each of these names is answered with the latest adapter."""

    def check_model(self, name: str | None) -> str:
        served = self.adapters or [self.location, self.name]
        if name and name not in served:
            raise ApiError(
                404, f"The model {name[:200]} is not served. There is {served[-1]}.", "model_not_found", "model"
            )
        if not self.receiver.weights_intact:
            raise ApiError(503, "A weight update broke off. Nothing is sampled until the next one.")
        return name or served[-1]

    def check_token_ids(self, token_ids: list[int]) -> None:
        vocabulary = self.sampler.engine.model.hf_model.get_input_embeddings().num_embeddings
        if not token_ids or not 0 <= min(token_ids) <= max(token_ids) < vocabulary:
            raise ApiError(400, f"A prompt needs tokens, with ids from 0 to {vocabulary - 1}.", "invalid_value")

    def requests(
        self, prompt_ids: list[int], fields: SamplingFields, max_tokens: int | None, **more: Any
    ) -> list[Request]:
        """One for each of the `n` replies. Without `max_tokens`, a reply may fill the context."""
        room = self.seq_len - len(prompt_ids)
        if room < (1 if max_tokens is None else max_tokens):
            reply = f", and the reply may have {max_tokens}" if max_tokens else ""
            raise context_overflow(f"It is {self.seq_len} tokens. The prompt has {len(prompt_ids)}{reply}.")
        self.check_token_ids(prompt_ids)
        temperature = 1.0 if fields.temperature is None else fields.temperature
        seed = secrets.randbits(63) if fields.seed is None else fields.seed
        shared: dict[str, Any] = more | {
            "temperature": temperature if temperature >= MIN_TEMPERATURE else 0.0,
            "stop_ids": frozenset(fields.stop_token_ids or ()).union(
                () if fields.ignore_eos else self.renderer.stop_ids
            ),
            "stop": tuple(fields.stop or ()),
            "top_p": fields.top_p or 1.0,
            "top_k": fields.top_k if fields.top_k and fields.top_k > 0 else None,
        }
        length = room if max_tokens is None else max_tokens
        return [Request(prompt_ids, length, seed=seed + (sibling << 64), **shared) for sibling in range(fields.n or 1)]

    def check_size(
        self, requests: Sequence[Request], fields: SamplingFields, max_tokens: int | None, with_prompts: bool = False
    ) -> None:
        """Refuse a request whose answer the server could not hold. One choice is always allowed."""
        ends_by_itself = max_tokens is None and not fields.ignore_eos
        total = 0
        for request in requests:
            length = min(request.max_tokens, USUAL_REPLY_TOKENS) if ends_by_itself else request.max_tokens
            total += length * (1 + request.top_logprobs) + (len(request.prompt_ids) if with_prompts else 0)
        if len(requests) > 1 and total > MAX_ANSWER_TOKENS:
            why = (
                f"The answer could hold {total:,} tokens, counting those listed with log-probabilities, and the limit "
                f"is {MAX_ANSWER_TOKENS:,}. Ask for fewer choices, a lower max_tokens or fewer log-probabilities."
            )
            raise ApiError(400, why, "request_too_large", "n")

    async def prompt_logprobs(
        self, prompt_ids: list[int], client: Client | None, images: tuple[Image, ...] = ()
    ) -> list[float]:
        """Of every token after the first, at temperature 1. A client's prompt is scored within its share of steps."""
        if len(prompt_ids) < 2:
            return []
        if client and self.sampler.engine.model.shares_prefixes:
            request = Request(prompt_ids[:-1], max_tokens=1, images=images)
            return (await self.sampler.run(request, client=client, targets=prompt_ids[1:])).scores
        targets = targets_at(np.arange(1, len(prompt_ids)), temperature=1)
        sample = Sample(np.array(prompt_ids), targets, images=images)
        return (await self.scorer.score([sample]))[0].tolist()

    async def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        tokenizer = self.renderer.tokenizer

        def encode_unless_too_long() -> list[int]:
            if len(text) > 64 * self.seq_len or is_far_over_limit(tokenizer, text, self.seq_len):
                raise context_overflow(f"It is {self.seq_len} tokens, and the prompt has far more.")
            return tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)

        return await on_a_thread_if_large(len(text), encode_unless_too_long)

    @cached_property
    def token_text(self) -> Callable[[int], str]:
        """Decode one token. Lists of log-probabilities ask for the same ones over and over."""
        return cache(lambda token: self.renderer.decode([token]))
