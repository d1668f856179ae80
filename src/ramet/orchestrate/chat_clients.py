"""The models that answer an episode's calls.

Playing an episode again with the replies that it had, which tries the environment and leaves the model out of it.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from ramet.chat.prompts import PromptOptions
from ramet.chat.renderer import Renderer
from ramet.env.jobs import PromptTooLong
from ramet.env.validation import BadCall
from ramet.errors import UserError
from ramet.orchestrate.config import SamplingConfig
from ramet.orchestrate.dispatch import Dispatcher
from ramet.records import Completion, Episode, Request, TokenSource, Turn
from ramet.rollouts import ChatCall, check_template_fields


@dataclass(frozen=True)
class CallContext:
    """All that a speaker needs to know beside the call itself."""

    episode_id: str
    seed: int
    sampling: SamplingConfig
    earlier_turns: Sequence[Turn]
    """This model's finished turns in the episode that had the same template arguments."""
    is_first_call: bool
    """Whether it is the episode's first call."""
    group_id: str = ""
    trained: bool = True
    """Whether a step may train on the reply."""


class ChatClient(Protocol):
    name: str

    def check(self, sampling: SamplingConfig) -> None:
        """Raise a `UserError` for a setting that this model would ignore."""

    async def answer(self, call: ChatCall, context: CallContext) -> Turn:
        """A `UserError` goes to the rollout that made the call."""

    def release(self, episode_id: str) -> None:
        """The episode will make no more calls."""


class TokenChatClient:
    """Renders, samples and parses here, so the ids that were sampled are known."""

    def __init__(
        self, name: str, renderer: Renderer, sampler: TokenSource, dispatcher: Dispatcher, seq_len: int
    ) -> None:
        self.name, self._renderer, self._sampler = name, renderer, sampler
        self._dispatcher, self._seq_len = dispatcher, seq_len

    def release(self, episode_id: str) -> None:
        self._sampler.release(episode_id)

    def check(self, sampling: SamplingConfig) -> None:
        for name in sampling.template_args:
            if not self._renderer.reads_argument(name):
                raise UserError(f"sampling sets {name}, which the chat template of {self.name} never reads.")

    async def answer(self, call: ChatCall, context: CallContext) -> Turn:
        sampling = context.sampling
        check_template_fields(call.template_args, self._renderer.reads_argument)
        template_args = sampling.template_args | call.template_args
        earlier = context.earlier_turns
        options = PromptOptions(template_args)
        with _blaming_the_call():
            prompt, images = self._renderer.prompt(call.messages, call.tools or None, self._seq_len, earlier, options)
        room = 0 if prompt is None else self._seq_len - len(prompt)
        if room < 1 and context.is_first_call:
            length = "far more" if prompt is None else len(prompt)
            raise PromptTooLong(
                f"The prompt has {length} tokens, and seq_len ({self._seq_len}) must hold it and a reply. "
                "Raise seq_len, or shorten the prompt."
            )
        cap = call.max_completion_tokens or sampling.max_completion_tokens or self._seq_len
        request = Request(
            prompt_ids=prompt if prompt and room > 0 else [],
            max_tokens=max(0, min(cap, room)),
            temperature=sampling.local_temperature,
            seed=context.seed,
            stop_ids=self._renderer.stop_ids,
            stop=call.stop,
            top_p=sampling.top_p or 1.0,
            top_k=sampling.top_k,
            return_sampling_mask=context.trained,
            episode_id=context.episode_id,
            group_id=context.group_id,
            images=images if room > 0 else (),
        )
        completion = Completion()
        if room > 0:
            completion = await self._dispatcher.sample(context.episode_id, self._sampler, request)
        if completion.finish_reason == "length" and room < cap:
            completion.finish_reason = "context"
        with _blaming_the_call():
            reply = self._renderer.reply(request, completion, call.tools or None)
        usage = len(request.prompt_ids), len(completion.token_ids)
        turn = Turn(call.messages, call.tools, request, completion, reply, call.train and room > 0, *usage)
        turn.template_args = template_args
        return turn


@contextmanager
def _blaming_the_call() -> Iterator[None]:
    """Messages and tools come from the user's code, so one of the wrong shape must end its episode and not the run."""
    try:
        yield
    except (TypeError, ValueError, AttributeError, LookupError, RecursionError) as error:
        raise BadCall(f"The messages or tools of this call cannot be used: {type(error).__name__}: {error}") from error


class ReplayChatClient:
    """Answers calls with the replies of an earlier episode, and asks the model only once they have run out."""

    def __init__(self, client: ChatClient, episode: Episode) -> None:
        self.name = client.name
        self._client = client
        self._turns = episode.own_turns

    def check(self, sampling: SamplingConfig) -> None:
        self._client.check(sampling)

    def release(self, episode_id: str) -> None:
        self._client.release(episode_id)

    async def answer(self, call: ChatCall, context: CallContext) -> Turn:
        turns = [turn for turn in self._turns if turn.seat == call.seat]
        if not turns:
            return await self._client.answer(call, context)
        # Concurrent calls may come in another order, and a prompt may hold an id or the time.
        turn = next((turn for turn in turns if turn.messages == call.messages), turns[0])
        self._turns = [other for other in self._turns if other is not turn]
        return replace(turn)


class ChatModel(NamedTuple):
    """A chat client, together with the settings that it samples with."""

    client: ChatClient
    sampling: SamplingConfig
