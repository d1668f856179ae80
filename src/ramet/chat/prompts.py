"""What one request may say about how its messages are rendered.

The prompts of an episode, each continuing from the ids of an earlier turn where it can.

A long conversation with its middle left out, for a template that writes its end the same without it.
"""

import json
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import attrgetter, is_
from typing import Any

from ramet.chat.messages import reasoning_of, text_of
from ramet.chat.passages import Passage, body_spans
from ramet.chat.reply_parser import ReplyParser
from ramet.chat.template import decode
from ramet.chat.template_traits import TemplateTraits
from ramet.chat.tokenization import Encoder, is_far_over_limit
from ramet.files.images import image_sources
from ramet.records import Turn, opening_of
from ramet.rollouts import Message


@dataclass(frozen=True)
class PromptOptions:
    """The fields have the names and the meaning that they have in vLLM's chat requests."""

    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """These override the renderer's arguments. One that the template never reads has no effect."""
    add_generation_prompt: bool = True
    """End the prompt with the opening of a new assistant message."""
    continue_final_message: bool = False
    """End the prompt inside the last message, so that the model writes the rest of it."""


Tools = list[Any] | None
_CACHED_PROMPTS = 256
_CACHED_CHARACTERS = 32_000_000
_LONGEST_TAG = 64


class Prompts:
    def __init__(
        self,
        tokenizer: Any,
        dialect: TemplateTraits,
        render: Callable[[list[Message], Tools], str],
        encoder: Callable[[], Encoder],
        parser: ReplyParser,
        longest_token: int,
    ) -> None:
        self._tokenizer, self._dialect, self._render, self._encoder = tokenizer, dialect, render, encoder
        self._parser = parser
        self._reasoning_end = parser.reasoning_tags[1] if parser.reasoning_tags else None
        self._longest_token = longest_token
        # Siblings share their first prompt, and each later one is compared with the one before it.
        self._texts: OrderedDict[str, str] = OrderedDict()
        self._cached_characters = 0
        self._encode = lru_cache(_CACHED_PROMPTS)(self._encode_whole)

    def ids(self, messages: list[Message], tools: Tools, limit: int, earlier: Sequence[Turn]) -> list[int] | None:
        most_characters = limit * self._longest_token
        # Templates drop parts of the assistant's messages, so only the others are sure to count.
        if sum(len(text_of(message)) for message in messages if message.get("role") != "assistant") > most_characters:
            return None
        turns = [turn for turn in earlier if turn.message_count < len(messages) and turn.request.shared_prompt_ids]
        text = self._text(self._parsed(messages, turns), tools)
        if len(text) > most_characters:
            return None
        for turn in longest_first(turns):
            rest = self._rest(turn, messages, tools, text, turns)
            if rest is not None:
                return self._joined(turn, rest, limit)
        return None if is_far_over_limit(self._tokenizer, text, limit) else list(self._encode(text))

    def ids_after(
        self, turn: Turn, messages: list[Message], tools: Tools, limit: int, turns: list[Turn]
    ) -> list[int] | None:
        """Return the prompt if it continues this one of the turns, and is not far too long."""
        text = self._text(self._parsed(messages, turns), tools)
        if len(text) > limit * self._longest_token:
            return None
        rest = self._rest(turn, messages, tools, text, turns)
        return None if rest is None else self._joined(turn, rest, limit)

    def latest_content_positions(self, turn: Turn, role: str) -> list[int]:
        roles = [message.get("role") for message in turn.messages]
        first = max((index + 1 for index, name in enumerate(roles) if name == "assistant"), default=0)
        if not (wanted := [index for index in range(first, len(roles)) if roles[index] == role]):
            return []
        messages = [self._dialect.form.adapt(self._with_calls(message, turn.tools)) for message in turn.messages]
        text = self._render(messages, turn.tools)
        if not (spans := body_spans(lambda part, _: self._render(part, turn.tools), messages, True, wanted, text)):
            return []
        # The prompt may start with sampled ids, but it ends as the text does. So count from the end.
        start = max(0, text.rfind(self._dialect.turn_end, 0, min(spans)[0]))
        (marked,) = self._encoder().encode([Passage(text[start:], bodies=[(a - start, b - start) for a, b in spans])])
        prompt, indices = turn.request.prompt_ids, []
        for back in range(1, min(len(prompt), len(marked.token_ids)) + 1):
            if prompt[-back] != marked.token_ids[-back]:
                break
            if marked.trained[-back]:
                indices.append(len(prompt) - back)
        return indices[::-1]

    def _joined(self, turn: Turn, rest: str, limit: int) -> list[int] | None:
        if is_far_over_limit(self._tokenizer, rest, limit):
            return None
        sampled = turn.completion.token_ids
        ids = turn.request.shared_prompt_ids[:]
        ids += sampled + self._encoder().ids_after(decode(self._tokenizer, sampled), rest)
        return ids

    def _rest(self, turn: Turn, messages: list[Message], tools: Tools, text: str, turns: list[Turn]) -> str | None:
        """What follows the turn's sampled ids in this prompt. None if the prompt branches off before their end."""
        place, reasoning = len(turn.messages), reasoning_of(turn.reply.message)
        if reasoning not in text:  # the commonest rewrite, found without a render
            return None
        # A turn that an earlier prompt did not continue is seldom continued later, and is not rendered again for that.
        if turn.prompt_digest and _digest(text[: turn.prompt_digest[0]]) != turn.prompt_digest:
            return None
        prompt = self._text(self._parsed(turn.messages, turns), turn.tools)
        if not text.startswith(prompt):
            turn.prompt_digest = _digest(prompt)
            return None
        sampled = decode(self._tokenizer, turn.completion.token_ids)
        end = len(prompt) + len(sampled)
        if text.startswith(sampled, len(prompt)) and (_stopped(turn) or not self._splits_a_tag(text, end)):
            return text[end:]
        # The template spells the reply in its own way. If it is the same reply, the model's spelling stands.
        if self._meaning(messages[place]) not in map(self._meaning, (turn.reply.message, _raw(turn))):
            return None
        if (rest := self._after_reply(self._parsed(messages, turns), tools, place, text)) is None:
            return None
        written, closing = text[len(prompt) : len(text) - len(rest)], self._reasoning_end
        if reasoning not in written or (closing and closing in sampled and closing not in written):
            return None
        if not _stopped(turn):
            return rest
        return self._without_sampled_end(rest, decode(self._tokenizer, turn.completion.token_ids[-1:]))

    def _after_reply(self, messages: list[Message], tools: Tools, place: int, text: str) -> str | None:
        """The template's text from where it ends that reply, found by rendering a landmark in the reply's stead."""
        landmark = "QzLandmark"
        while landmark in text:
            landmark += "z"
        stand_in: Message = {"role": "assistant", "content": landmark}
        calls = self._dialect.form.adapt(messages[place]).get("tool_calls") if self._dialect.shows_calls else None
        if calls:  # a result may quote its call's name or id
            marked = [call | {"function": call["function"] | {"arguments": {"key": landmark}}} for call in calls]
            stand_in = {"role": "assistant", "tool_calls": marked}
        _, found, rest = self._render([*messages[:place], stand_in, *messages[place + 1 :]], tools).rpartition(landmark)
        if not found or not calls:
            return rest if found else None
        ends = [rest.index(end) for end in (self._dialect.call_end, self._dialect.turn_end) if end in rest]
        return rest[min(ends) :] if ends else None

    def _without_sampled_end(self, rest: str, stop: str) -> str | None:
        if rest.lstrip().startswith(stop):
            return rest.lstrip().removeprefix(stop)
        if stop != self._dialect.turn_end or not self._dialect.closes_turns:
            return rest  # the model stopped on another token, so the template's follows as context
        # gpt-oss ends a past turn with another token than the model did, which is a rewrite.
        closing, found, after = rest.partition(stop)
        return after if found and closing == self._dialect.before_turn_end else None

    def _parsed(self, messages: Sequence[Message], turns: list[Turn]) -> list[Message]:
        """A reply that came back as raw text is its parsed message again, if the template can write all of that."""
        dialect, messages = self._dialect, list(messages)
        for turn in turns:
            place, parsed = turn.message_count, turn.reply.message
            if place >= len(messages) or parsed.get("content") == turn.reply.text or messages[place] == parsed:
                continue
            calls, reasoning = parsed.get("tool_calls"), reasoning_of(parsed)
            would_close_reasoning = dialect.form.writes_think_tags and not (calls or parsed.get("content"))
            writable = (dialect.shows_calls or not calls) and (dialect.shows_reasoning or not reasoning)
            if writable and not would_close_reasoning and self._meaning(messages[place]) == self._meaning(_raw(turn)):
                messages[place] = parsed
        return messages

    def _with_calls(self, message: Message, tools: Tools) -> Message:
        """Some templates write a result only after a call, which raw text hides from them."""
        if message.get("role") != "assistant" or message.get("tool_calls"):
            return message
        return self._parser.parse([], text_of(message), tools)[0]

    def _meaning(self, message: Message) -> tuple[Any, ...]:
        """Equal for the forms that a message takes on its way through a client."""
        message = self._dialect.form.adapt(message)
        functions = [call["function"] for call in message.get("tool_calls", [])]
        calls = [json.dumps([one.get("name"), one["arguments"]], sort_keys=True, default=repr) for one in functions]
        return message.get("role"), message["content"], reasoning_of(message), calls

    def _splits_a_tag(self, text: str, place: int) -> bool:
        start = max(text.rfind(bracket, max(0, place - _LONGEST_TAG), place) for bracket in "<[")
        return start >= 0 and (atom := self._dialect.atom.match(text, start)) is not None and atom.end() > place

    def _text(self, messages: list[Message], tools: Tools) -> str:
        key = repr((messages, tools or None))
        text = self._texts.pop(key, None)
        if text is None:
            text = self._render(messages, tools)
            self._cached_characters += len(key) + len(text)
        self._texts[key] = text
        while len(self._texts) > _CACHED_PROMPTS or self._cached_characters > _CACHED_CHARACTERS:
            self._cached_characters -= sum(map(len, self._texts.popitem(last=False)))
        return text

    def _encode_whole(self, text: str) -> tuple[int, ...]:
        # The template writes any BOS itself.
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def longest_first(turns: Sequence[Turn]) -> list[Turn]:
    return sorted(turns, key=lambda turn: -turn.token_count)


def _digest(text: str) -> tuple[int, int]:
    return len(text), hash(text)


def _stopped(turn: Turn) -> bool:
    """On a token, and not at the cap or by a stop string."""
    return not turn.request.stop_ids.isdisjoint(turn.completion.token_ids[-1:])


def _raw(turn: Turn) -> Message:
    return {"role": "assistant", "content": turn.reply.text}


@dataclass(frozen=True)
class Abridged:
    messages: list[Message]
    turns: list[Turn]
    """The turns whose replies are still among the messages. Their messages are abridged, and their ids are whole."""
    continued: Turn
    """The longest of those turns."""


def abridged(messages: list[Message], tools: list[Any], earlier: Sequence[Turn], margin: int) -> Abridged | None:
    """Keep `margin` messages at each end of this conversation's longest prompt, and all that this call adds to it.

    Return None unless the call starts with the very messages of that turn, and has its tools and no image.
    """
    length = len(messages)
    opening = opening_of(messages)
    is_one_chain = bool(earlier) and earlier[-1].depth == len(earlier) - 1 and earlier[-1].message_count < length
    if is_one_chain and len(earlier) > 2 * margin + 2:
        # Each turn adds a message, so the replies of those in the middle are all among the messages that are left out.
        earlier = [*earlier[:margin], *earlier[-margin - 2 :]]
    candidates = [turn for turn in earlier if turn.message_count < length and turn.opening == opening]
    if not candidates:
        return None
    longest = max(candidates, key=attrgetter("token_count"))
    place = longest.message_count
    # Leaving out an even number keeps each message's turn in a template that has the roles alternate.
    omitted = (place - 2 * margin) // 2 * 2
    if omitted <= 0 or not longest.request.shared_prompt_ids or longest.tools != tools:
        return None
    if not all(map(is_, longest.messages, messages)) or longest.request.images or image_sources(messages[place:]):
        return None
    resumed = margin + omitted
    short = messages[:margin] + messages[resumed:]

    def shortened(turn: Turn) -> Turn:
        count = turn.message_count if turn.message_count < margin else turn.message_count - omitted
        return replace(turn, messages=short[:count], prompt_digest=None)

    kept = [turn for turn in candidates if not margin <= turn.message_count < resumed]
    return Abridged(short, [shortened(turn) for turn in kept if turn.request.shared_prompt_ids], shortened(longest))
