"""What the server's routes share: the model, the common fields of a body, and the checks of a request.

Everything that a client sends is checked here or in its route, so that a bad request never reaches the engine.
"""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ramet.chat.renderer import Renderer
from ramet.chat.tokenization import is_far_over_limit
from ramet.records import Image, Request, Sample, Scorer, targets_at
from ramet.sample.engine.embedded import EmbeddedSampler
from ramet.sample.engine.scheduler import Client
from ramet.web.bodies import FailFastList, on_a_thread_if_large
from ramet.web.openai_format import (
    OWN_DISTRIBUTION,
    UNSUPPORTED_ON_EVERY_ROUTE,
    StopStrings,
    UnsupportedFields,
    context_overflow,
)
from ramet.web.serving import ApiError
from ramet.weights.receiver import WeightReceiver

MIN_TEMPERATURE = 1e-4
"""Below this temperature sampling is greedy, because dividing by less could overflow the logits."""
MAX_TOP_LOGPROBS = 20
MAX_ANSWER_TOKENS = 2**22
"""The limit on the tokens of all the choices of one request, with their `top_logprobs`. That is about 400 MB."""
USUAL_REPLY_TOKENS = 2048
"""The length that is assumed for a reply that has no `max_tokens`, and ends when the model stops."""
MAX_CHARACTERS_PER_TOKEN = 64
"""A text with more characters than this for each token of the context is refused without being tokenized."""

UNSUPPORTED_SAMPLING: UnsupportedFields = UNSUPPORTED_ON_EVERY_ROUTE | {
    "frequency_penalty": ([0], OWN_DISTRIBUTION),
    "presence_penalty": ([0], OWN_DISTRIBUTION),
    "repetition_penalty": ([1], OWN_DISTRIBUTION),
    "min_p": ([0], "use top_p or top_k"),
}


class GenerationFields(BaseModel):
    """The top-level fields of every route that samples. Undeclared fields are kept, so that they can be refused."""

    model_config = ConfigDict(extra="allow")

    model: str | None = None
    cache_salt: str | None = Field(None, max_length=1024)
    """Requests share entries of the prefix cache only if they have the same salt."""


class SamplingFields(BaseModel):
    """The sampling parameters, which every route has. One that is unset never takes a value from the model's files."""

    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1, lt=2**63)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    n: int | None = Field(None, ge=1, le=128)
    stop: StopStrings = None
    stop_token_ids: FailFastList[int] | None = Field(None, max_length=1024)
    ignore_eos: bool | None = None


@dataclass
class ServedModel:
    """The one model of a server, with its engine and everything else that the routes need."""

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
    """The names of the loaded LoRA adapters, oldest first. Only the latest is active, and it answers for them all."""

    def check_model(self, name: str | None) -> str:
        """Check that the model which a request names can answer it, and return the name for the response."""
        served_names = self.adapters or [self.location, self.name]
        if name and name not in served_names:
            message = f"The model {name[:200]} is not served. This server has {served_names[-1]}."
            raise ApiError(404, message, "model_not_found", "model")
        if not self.receiver.weights_intact:
            raise ApiError(503, "A weight update broke off. Nothing is sampled until the next one.")
        return name or served_names[-1]

    def check_token_ids(self, token_ids: list[int]) -> None:
        """Refuse an empty prompt, and one with an id that the model's embedding lacks."""
        vocabulary_size = self.sampler.engine.model.hf_model.get_input_embeddings().num_embeddings
        if not token_ids or min(token_ids) < 0 or max(token_ids) >= vocabulary_size:
            raise ApiError(400, f"A prompt needs tokens, with ids from 0 to {vocabulary_size - 1}.", "invalid_value")

    def build_requests(
        self,
        prompt_ids: list[int],
        fields: SamplingFields,
        max_tokens: int | None,
        *,
        top_logprobs: int | None,
        cache_salt: str | None,
        images: tuple[Image, ...] = (),
    ) -> list[Request]:
        """Return an engine request for each of the `n` choices. Without `max_tokens`, a reply may fill the context."""
        room = self.seq_len - len(prompt_ids)
        needed_room = 1 if max_tokens is None else max_tokens
        if room < needed_room:
            reply = f", and the reply may have {max_tokens}" if max_tokens else ""
            raise context_overflow(f"It is {self.seq_len} tokens. The prompt has {len(prompt_ids)}{reply}.")
        self.check_token_ids(prompt_ids)

        temperature = 1.0 if fields.temperature is None else fields.temperature
        stop_ids = frozenset(fields.stop_token_ids or ())
        if not fields.ignore_eos:
            stop_ids = stop_ids.union(self.renderer.stop_ids)
        first = Request(
            prompt_ids,
            max_tokens=room if max_tokens is None else max_tokens,
            temperature=temperature if temperature >= MIN_TEMPERATURE else 0.0,
            seed=secrets.randbits(63) if fields.seed is None else fields.seed,
            stop_ids=stop_ids,
            stop=tuple(fields.stop or ()),
            top_p=fields.top_p or 1.0,
            top_k=fields.top_k if fields.top_k and fields.top_k > 0 else None,
            return_sampling_mask=False,
            top_logprobs=top_logprobs or 0,
            cache_salt=cache_salt or "",
            images=images,
        )
        # A client's seed has 64 bits, so the choice's number goes above them.
        return [replace(first, seed=first.seed + (choice << 64)) for choice in range(fields.n or 1)]

    async def prompt_logprobs(
        self, prompt_ids: list[int], client: Client | None, images: tuple[Image, ...] = ()
    ) -> list[float]:
        """Return the log-probability of every token after the first, at temperature 1."""
        if len(prompt_ids) < 2:
            return []
        if client and self.sampler.engine.model.shares_prefixes:
            # In the engine, the prompt runs in chunks within the client's fair share. The scorer would run it whole.
            request = Request(prompt_ids[:-1], max_tokens=1, images=images)
            seq = await self.sampler.run(request, client=client, targets=prompt_ids[1:])
            return seq.target_logprobs
        targets = targets_at(np.arange(1, len(prompt_ids)), temperature=1)
        (logprobs,) = await self.scorer.score([Sample(np.array(prompt_ids), targets, images=images)])
        return logprobs.tolist()

    async def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        """Tokenize a prompt. One that is far longer than the context is refused without tokenizing all of it."""
        tokenizer = self.renderer.tokenizer

        def encode_unless_too_long() -> list[int]:
            if len(text) > MAX_CHARACTERS_PER_TOKEN * self.seq_len or is_far_over_limit(tokenizer, text, self.seq_len):
                raise self.prompt_far_too_long()
            return tokenizer.encode(text, add_special_tokens=special_tokens, verbose=False)

        return await on_a_thread_if_large(len(text), encode_unless_too_long)

    def prompt_far_too_long(self) -> ApiError:
        """Return the error for a prompt that is so long that its tokens were not counted."""
        return context_overflow(f"It is {self.seq_len} tokens, and the prompt has far more.")

    @cached_property
    def token_text(self) -> Callable[[int], str]:
        """A cached function that decodes one token. Lists of log-probabilities repeat the same tokens many times."""
        return cache(lambda token: self.renderer.decode([token]))


def check_answer_size(
    requests: Sequence[Request], fields: SamplingFields, max_tokens: int | None, with_prompts: bool = False
) -> None:
    """Refuse a request whose answer could be too large to hold in memory. A single choice is always allowed.

    `with_prompts` says that the answer also has an entry for each token of each choice's prompt.
    """
    ends_by_itself = max_tokens is None and not fields.ignore_eos
    total = 0
    for request in requests:
        length = min(request.max_tokens, USUAL_REPLY_TOKENS) if ends_by_itself else request.max_tokens
        total += length * (1 + request.top_logprobs)
        if with_prompts:
            total += len(request.prompt_ids)
    if len(requests) > 1 and total > MAX_ANSWER_TOKENS:
        message = (
            f"The answer could hold {total:,} tokens, counting those listed with log-probabilities, and the limit "
            f"is {MAX_ANSWER_TOKENS:,}. Ask for fewer choices, a lower max_tokens or fewer log-probabilities."
        )
        raise ApiError(400, message, "request_too_large", "n")
