"""Answers the model calls of one episode, and records each call as a turn.

The `RolloutRunner` makes a `Conversation` for each attempt at an episode. It sends every call to the right model (the
policy, or a frozen model such as a judge), gives the call its seed, and appends the resulting `Turn` to the episode.

A long episode would cost the square of its length if every turn carried its whole history. So a worker sends only the
messages that a call adds to an earlier one, and gets back only the prompt tokens that are new. `_TurnStore` is this
process's half of that exchange.
"""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ramet.env.validation import BadCall
from ramet.errors import UserError
from ramet.orchestrate.chat_clients import CallContext, ChatModel
from ramet.orchestrate.config import SamplingConfig
from ramet.orchestrate.source import keyed_seed
from ramet.records import Episode, Turn
from ramet.rollouts import ChatCall, Message, Reply, StoredReply, with_prompt_ids
from ramet.shared_lists import SharedList, SharedLists, shared_prefix_length


class Conversation:
    """The model calls of one attempt at an episode. Creating one discards the turns of any earlier attempt."""

    def __init__(
        self, episode: Episode, policy: ChatModel, frozen: Mapping[str, ChatModel], trained: bool = True
    ) -> None:
        """Start a conversation. `frozen` holds the models that a call may name, and `trained` is false in evals."""
        self._episode = episode
        self._policy = policy
        self._frozen = frozen
        self._trained = trained
        self._calls_by_seat: Counter[str] = Counter()
        self._turns_by_rendering: dict[tuple[str | None, str], list[Turn]] = {}
        self._store = _TurnStore()
        # Turns are appended to this list, so that a late reply cannot end up among the turns of a later attempt.
        self._turns: list[Turn] = []
        episode.turns = self._turns

    async def chat(self, call: ChatCall) -> Reply:
        """Answer one call, record it as a turn, and return the reply to send to the rollout."""
        if call.worker_error:
            raise BadCall(call.worker_error)
        client, sampling = self._model_for(call)
        call = self._store.expand_call(call)
        earlier_turns = self._turns_rendered_like(call, sampling)
        is_policy = call.model is None
        trained = self._trained and is_policy
        if not trained:
            # A reply that is trained must be sampled as the config says. Any other may have the call's own settings.
            sampling = sampling.with_defaults(call.sampling)
        context = CallContext(
            episode_id=self._episode.id,
            seed=keyed_seed(self._episode.seed, call.seat, self._calls_by_seat[call.seat]),
            sampling=sampling,
            earlier_turns=earlier_turns,
            is_first_call=not self._calls_by_seat,
            group_id=self._episode.group_id,
            trained=trained,
        )
        self._calls_by_seat[call.seat] += 1

        self._episode.unanswered = call.messages
        turn = await client.answer(call, context)
        # A concurrent call that began later may still be waiting.
        if self._episode.unanswered is call.messages:
            self._episode.unanswered = None

        turn.seat = call.seat
        turn.model = call.model
        turn.train = turn.train and is_policy
        self._record(call, turn, earlier_turns)
        return self._store.reply_for_worker(call, turn)

    def _model_for(self, call: ChatCall) -> ChatModel:
        if call.model is None:
            return self._policy
        if call.model not in self._frozen:
            raise UserError(f"A seat asks for the model {call.model!r}, but the config has no [models.{call.model}].")
        return self._frozen[call.model]

    def _turns_rendered_like(self, call: ChatCall, sampling: SamplingConfig) -> list[Turn]:
        """Return the list of the turns that had this call's model and template arguments.

        Only those can be the start of this call's prompt, since any other turn was rendered differently.
        """
        template_args = json.dumps(sampling.template_args | call.template_args, sort_keys=True, default=repr)
        return self._turns_by_rendering.setdefault((call.model, template_args), [])

    def _record(self, call: ChatCall, turn: Turn, earlier_turns: list[Turn]) -> None:
        """Add a finished turn to the episode, and to the list of the turns that were rendered like it."""
        self._store.add(call, turn)
        self._turns.append(turn)
        if earlier_turns and turn.extends(earlier_turns[-1]):
            turn.depth = earlier_turns[-1].depth + 1
        else:
            turn.depth = 0
        earlier_turns.append(turn)


class _AnsweredCall(NamedTuple):
    """What is kept of an answered call, so that a later call can continue it."""

    messages: SharedList[Message]
    prompt_ids: SharedList[int]


class _TurnStore:
    """Stores an episode's turns so that each message, and each prefix of a prompt, is held in memory once."""

    def __init__(self) -> None:
        self._messages_by_hash: dict[int, Message] = {}
        self._message_lists = SharedLists[Message]()
        self._prompts = SharedLists[int]()
        self._tools: list[Any] = []
        self._answered_by_number: dict[int, _AnsweredCall] = {}

    def expand_call(self, call: ChatCall) -> ChatCall:
        """Return the call with all of its messages, including those of the earlier call that it continues.

        Messages and tools that the store already has are replaced by the stored objects.
        """
        messages: list[Message] = []
        if call.continues is not None:
            messages = self._answered_by_number[call.continues].messages[:]
        messages += map(self._intern, call.messages)
        if repr(call.tools) != repr(self._tools):
            self._tools = call.tools
        return replace(call, messages=messages, tools=self._tools)

    def add(self, call: ChatCall, turn: Turn) -> None:
        """Store the turn that answers an expanded call. Its lists are replaced by ones that earlier turns share."""
        messages = self._message_lists.add(call.messages)
        # The field is declared as a list, but also takes a `SharedList`. See `shared_list_field`.
        prompt_ids: Any = self._prompts.add(turn.request.prompt_ids)
        # A replayed turn has the messages of its original episode, and keeps them.
        if turn.messages is call.messages:
            turn.messages = messages
        turn.request = replace(turn.request, prompt_ids=prompt_ids)
        turn.reply = with_prompt_ids(turn.reply, prompt_ids)
        if call.number is not None:
            self._answered_by_number[call.number] = _AnsweredCall(messages, prompt_ids)

    def reply_for_worker(self, call: ChatCall, turn: Turn) -> Reply:
        """Return the reply to send for a stored turn, without the prompt ids that the caller already has."""
        if call.number is None:
            # A call that came through the gateway has no number, and cannot be continued.
            return turn.reply
        prompt_ids = turn.request.shared_prompt_ids
        if call.continues is not None:
            sent_ids = self._answered_by_number[call.continues].prompt_ids
            if sent_ids and shared_prefix_length(sent_ids, prompt_ids) == len(sent_ids):
                return with_prompt_ids(turn.reply, prompt_ids[len(sent_ids) :], StoredReply, continued=True)
        return with_prompt_ids(turn.reply, prompt_ids[:], StoredReply)

    def _intern(self, message: Message) -> Message:
        """Return the stored message that equals this one, and store this one if there is none yet."""
        stored = self._messages_by_hash.setdefault(hash(repr(message)), message)
        # Two different messages may have the same hash.
        return stored if stored == message else message
