"""Chat clients, which answer the model calls that an episode makes.

A `ChatClient` takes a call (messages and tools) and returns a `Turn`: the reply, with all that training needs to know
about it. `Conversation` chooses the client for each call. There are three kinds:

- `TokenChatClient` is for a model whose tokens ramet samples itself. Only its turns can be trained on.
- `EndpointChatClient`, in `endpoint_client.py`, asks an OpenAI-compatible endpoint, and gets only text back.
- `ReplayChatClient` repeats the replies of an earlier episode.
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
    """What a chat client needs to know about a call, apart from the call itself."""

    episode_id: str
    seed: int
    """The seed that this call's reply is sampled with."""
    sampling: SamplingConfig
    earlier_turns: Sequence[Turn]
    """The episode's finished turns that had the same model and template arguments. The prompt may extend one."""
    is_first_call: bool
    """Whether this is the episode's first call. If its prompt is too long, the task itself is at fault."""
    group_id: str = ""
    trained: bool = True
    """Whether a training step may use the reply."""


class ChatClient(Protocol):
    """A model that answers the calls of episodes."""

    name: str
    """The model's name, as it is recorded in episodes."""

    def check(self, sampling: SamplingConfig) -> None:
        """Raise a `UserError` if this model would ignore one of the sampling settings."""

    async def answer(self, call: ChatCall, context: CallContext) -> Turn:
        """Return the turn that answers a call. A `UserError` raised here is passed to the rollout that made it."""

    def release(self, episode_id: str) -> None:
        """Free whatever is kept for an episode, which will make no more calls."""


class ChatModel(NamedTuple):
    """A chat client, together with the settings that it samples with."""

    client: ChatClient
    sampling: SamplingConfig


class TokenChatClient:
    """A chat client that renders the prompt, samples the tokens and parses the reply itself.

    It therefore knows the exact token ids that were sampled, and training never has to tokenise a reply again.
    """

    def __init__(
        self, name: str, renderer: Renderer, sampler: TokenSource, dispatcher: Dispatcher, seq_len: int
    ) -> None:
        self.name = name
        self._renderer = renderer
        self._sampler = sampler
        self._dispatcher = dispatcher
        self._seq_len = seq_len

    def check(self, sampling: SamplingConfig) -> None:
        for name in sampling.template_args:
            if not self._renderer.reads_argument(name):
                raise UserError(
                    f"sampling sets {name}, which the chat template of {self.name} never reads. Leave it out."
                )

    async def answer(self, call: ChatCall, context: CallContext) -> Turn:
        check_template_fields(call.template_args, self._renderer.reads_argument)
        template_args = context.sampling.template_args | call.template_args
        length_limit = call.max_completion_tokens or context.sampling.max_completion_tokens or self._seq_len
        request = self._build_request(call, context, PromptOptions(template_args), length_limit)

        # A conversation that has outgrown the context gets an empty reply, so that the rollout can wrap up.
        has_room = request.max_tokens > 0
        if has_room:
            completion = await self._dispatcher.sample(context.episode_id, self._sampler, request)
        else:
            completion = Completion()
        if completion.finish_reason == "length" and request.max_tokens < length_limit:
            completion.finish_reason = "context"

        with _report_as_bad_call():
            reply = self._renderer.reply(request, completion, call.tools or None)
        return Turn(
            messages=call.messages,
            tools=call.tools,
            request=request,
            completion=completion,
            reply=reply,
            train=call.train and has_room,
            prompt_tokens=len(request.prompt_ids),
            completion_tokens=len(completion.token_ids),
            template_args=template_args,
        )

    def release(self, episode_id: str) -> None:
        self._sampler.release(episode_id)

    def _build_request(
        self, call: ChatCall, context: CallContext, options: PromptOptions, length_limit: int
    ) -> Request:
        """Render a call as a request to the sampler. If no reply would fit, the request has no prompt and 0 tokens."""
        with _report_as_bad_call():
            prompt_ids, images = self._renderer.prompt(
                call.messages, call.tools or None, self._seq_len, context.earlier_turns, options
            )
        # The renderer returns None for a prompt that is so long that it stopped rendering.
        if prompt_ids is not None and len(prompt_ids) < self._seq_len:
            max_tokens = min(length_limit, self._seq_len - len(prompt_ids))
        elif context.is_first_call:
            length = "far more" if prompt_ids is None else len(prompt_ids)
            raise PromptTooLong(
                f"The prompt has {length} tokens, and seq_len ({self._seq_len}) must hold it and a reply. "
                "Raise seq_len, or shorten the prompt."
            )
        else:
            prompt_ids = []
            images = ()
            max_tokens = 0

        return Request(
            prompt_ids=prompt_ids,
            max_tokens=max_tokens,
            temperature=context.sampling.local_temperature,
            seed=context.seed,
            stop_ids=self._renderer.stop_ids,
            stop=call.stop,
            top_p=context.sampling.top_p or 1.0,
            top_k=context.sampling.top_k,
            return_sampling_mask=context.trained,
            episode_id=context.episode_id,
            group_id=context.group_id,
            images=images,
        )


class ReplayChatClient:
    """A chat client that repeats the replies of an earlier episode, and asks the model only once they have run out.

    Running a task with replies that once worked tests the environment alone. `SourceHealth` uses that to tell an outage
    from a reward function that fails on what the model now says.
    """

    def __init__(self, client: ChatClient, episode: Episode) -> None:
        self.name = client.name
        self._client = client
        self._unused_turns = episode.own_turns

    def check(self, sampling: SamplingConfig) -> None:
        self._client.check(sampling)

    async def answer(self, call: ChatCall, context: CallContext) -> Turn:
        candidates = [turn for turn in self._unused_turns if turn.seat == call.seat]
        if not candidates:
            return await self._client.answer(call, context)
        # A turn with the same messages is best, because concurrent calls may arrive in another order. There may be
        # none, since a prompt can contain an id or the time, and then the seat's next turn is used.
        chosen = next((turn for turn in candidates if turn.messages == call.messages), candidates[0])
        self._unused_turns = [turn for turn in self._unused_turns if turn is not chosen]
        # The caller changes the turn's fields, so it gets a copy.
        return replace(chosen)

    def release(self, episode_id: str) -> None:
        self._client.release(episode_id)


@contextmanager
def _report_as_bad_call() -> Iterator[None]:
    """Turn the errors that malformed messages or tools cause into a `BadCall`.

    Messages and tools come from the user's code, so one of the wrong shape must end only its episode, and not the run.
    """
    try:
        yield
    except (TypeError, ValueError, AttributeError, LookupError, RecursionError) as error:
        raise BadCall(f"The messages or tools of this call cannot be used: {type(error).__name__}: {error}") from error
