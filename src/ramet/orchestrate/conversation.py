"""Answering an episode's model calls, and recording each as a turn."""

import hashlib
from collections.abc import Awaitable, Callable
from itertools import count

from ramet.chat.renderer import Renderer
from ramet.env.wire import Chat
from ramet.errors import UserError
from ramet.orchestrate.source_config import SamplingConfig
from ramet.records import Completion, Episode, Reply, Request, Turn


class PromptTooLong(UserError):
    pass


def keyed_seed(*key: object) -> int:
    """63 bits that depend on the key alone, and never on what ran first."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1


class Conversation:
    """One attempt at an episode."""

    def __init__(
        self,
        episode: Episode,
        renderer: Renderer,
        sampling: SamplingConfig,
        seq_len: int,
        sample: Callable[[Request], Awaitable[Completion]],
    ) -> None:
        self._episode, self._renderer, self._sampling, self._seq_len = episode, renderer, sampling, seq_len
        self._sample = sample
        self._turn_numbers = count()
        episode.turns = []

    async def chat(self, call: Chat) -> Reply:
        number = next(self._turn_numbers)
        prompt = self._renderer.prompt_ids(call.messages, call.tools or None, self._seq_len)
        room = 0 if prompt is None else self._seq_len - len(prompt)
        if room < 1 and number == 0:
            length = "far more" if prompt is None else len(prompt)
            raise PromptTooLong(
                f"The prompt has {length} tokens, and seq_len ({self._seq_len}) must hold it and a reply. "
                "Raise seq_len, or shorten the prompt."
            )
        cap = call.max_completion_tokens or self._sampling.max_completion_tokens or self._seq_len
        request = Request(
            prompt_ids=prompt or [],
            max_tokens=max(0, min(cap, room)),
            temperature=self._sampling.temperature,
            seed=keyed_seed(self._episode.seed, number),
            stop_ids=self._renderer.stop_ids,
            stop=call.stop,
            top_p=self._sampling.top_p,
            top_k=self._sampling.top_k,
        )
        completion = await self._sample(request) if room > 0 else Completion()
        if completion.finish_reason == "length" and room < cap:
            completion.finish_reason = "context"
        reply = self._reply(request, completion)
        self._episode.turns.append(Turn(call.messages, call.tools, request, completion, reply, call.train and room > 0))
        return reply

    def _reply(self, request: Request, completion: Completion) -> Reply:
        ids = completion.token_ids
        text = self._renderer.decode(ids[:-1] if ids and ids[-1] in request.stop_ids else ids)
        text = text[: min((text.find(stop) for stop in request.stop if stop in text), default=None)]
        message = {"role": "assistant", "content": text}
        return Reply(text, message, completion.finish_reason, request.prompt_ids, ids, completion.logprobs)
