"""Answering an episode's model calls, and recording each as a turn.

Keeping an episode's turns in memory that grows with its tokens, and not with the square of its turns.
"""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ramet.env.validation import BadCall
from ramet.errors import UserError
from ramet.orchestrate.chat_clients import CallContext, ChatModel
from ramet.orchestrate.source import keyed_seed
from ramet.records import Episode, Turn
from ramet.rollouts import ChatCall, Message, Reply, StoredReply, with_prompt_ids
from ramet.shared_lists import SharedList, SharedLists, shared_prefix_length


class Conversation:
    """One attempt at an episode."""

    def __init__(
        self, episode: Episode, policy: ChatModel, frozen: Mapping[str, ChatModel], trained: bool = True
    ) -> None:
        self._episode, self._policy, self._frozen, self._trained = episode, policy, frozen, trained
        self._calls: Counter[str] = Counter()
        self._turns = episode.turns = []
        self._turns_by_rendering: dict[tuple[str | None, str], list[Turn]] = {}
        self._store = TurnStore()

    async def chat(self, call: ChatCall) -> Reply:
        if call.worker_error:
            raise BadCall(call.worker_error)
        if call.model is not None and call.model not in self._frozen:
            raise UserError(f"A seat asks for the model {call.model!r}, and the config has no [models.{call.model}].")
        call = self._store.whole(call)
        client, sampling = self._policy if call.model is None else self._frozen[call.model]
        seed, first = keyed_seed(self._episode.seed, call.seat, self._calls[call.seat]), not self._calls
        self._calls[call.seat] += 1
        # A turn that was rendered for another model, or with other arguments, is not the start of this prompt.
        template_args = json.dumps(sampling.template_args | call.template_args, sort_keys=True, default=repr)
        earlier = self._turns_by_rendering.setdefault((call.model, template_args), [])
        episode, trained = self._episode, self._trained and call.model is None
        if not trained:  # what is trained must be sampled as the run says
            sampling = sampling.filled_with(call.sampling)
        episode.unanswered = call.messages
        turn = await client.answer(
            call, CallContext(episode.id, seed, sampling, earlier, first, episode.group_id, trained)
        )
        if episode.unanswered is call.messages:
            episode.unanswered = None
        turn.seat, turn.model, turn.train = call.seat, call.model, turn.train and call.model is None
        self._store.keep(call, turn)
        self._turns.append(turn)
        turn.depth = earlier[-1].depth + 1 if earlier and turn.extends(earlier[-1]) else 0
        earlier.append(turn)
        return self._store.answer(call, turn)


class TurnStore:
    """Stores each message of an episode once, and the prompts of a conversation as one list."""

    def __init__(self) -> None:
        self._messages: dict[int, Message] = {}  # by the hash of how each is written
        self._conversations = SharedLists[Message]()
        self._prompts = SharedLists[int]()
        self._tools: list[Any] = []
        self._answered: dict[int, tuple[SharedList[Message], SharedList[int]]] = {}
        """The messages and the prompt of each call that a worker may continue, by its number."""

    def whole(self, call: ChatCall) -> ChatCall:
        """Return the call with all of its messages. One that an earlier call had is the same object as there."""
        earlier = [] if call.continues is None else self._answered[call.continues][0][:]
        if repr(call.tools) != repr(self._tools):
            self._tools = call.tools
        return replace(call, messages=earlier + list(map(self._known, call.messages)), tools=self._tools)

    def keep(self, call: ChatCall, turn: Turn) -> None:
        """Make the turn that answers a whole call share its lists with earlier turns."""
        messages = self._conversations.add(call.messages)
        prompt: Any = self._prompts.add(turn.request.prompt_ids)
        if turn.messages is call.messages:  # A replayed turn has those of its own episode.
            turn.messages = messages
        turn.request = replace(turn.request, prompt_ids=prompt)
        turn.reply = with_prompt_ids(turn.reply, prompt)
        if call.number is not None:
            self._answered[call.number] = messages, prompt

    def answer(self, call: ChatCall, turn: Turn) -> Reply:
        """Return the reply to send for a kept turn, without the prompt ids that the caller has already."""
        if call.number is None:
            return turn.reply
        prompt = turn.request.shared_prompt_ids
        known = [] if call.continues is None else self._answered[call.continues][1]
        if known and shared_prefix_length(known, prompt) == len(known):
            return with_prompt_ids(turn.reply, prompt[len(known) :], StoredReply, continued=True)
        return with_prompt_ids(turn.reply, prompt[:], StoredReply)

    def _known(self, message: Message) -> Message:
        known = self._messages.setdefault(hash(repr(message)), message)
        return known if known == message else message
