"""Builds the prompts of a multi-turn episode, without ever tokenizing a sampled reply again.

A model may sample tokens that the tokenizer would not have chosen for the same text, and it may space a tool call
differently from the chat template. If the next prompt were simply the template's text, tokenized, the model would be
shown a history that it did not write. So where a call's messages *continue* an earlier turn, its prompt starts with
that turn's prompt and sampled ids, and only the template's text for the rest is tokenized. Where the template or the
agent has rewritten that turn, the prompt *branches*: it continues a still earlier turn, or none.

`Renderer` keeps a `PromptBuilder` for each set of `PromptOptions`. For a long conversation it first tries `abridge`,
which saves rendering the middle.
"""

import json
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from operator import attrgetter, is_
from typing import Any

from ramet.chat.messages import reasoning_of, text_of
from ramet.chat.passages import Passage, find_content_spans
from ramet.chat.reply_parser import ReplyParser
from ramet.chat.template import decode
from ramet.chat.template_traits import TemplateTraits
from ramet.chat.tokenization import Encoder, is_far_over_limit
from ramet.files.images import image_sources
from ramet.records import Turn, opening_of
from ramet.rollouts import Message

Tools = list[Any] | None

_MAX_CACHED_PROMPTS = 256
_MAX_CACHED_CHARACTERS = 32_000_000
_MAX_TAG_LENGTH = 64
"""No tag or added token is taken to have more characters than this."""


@dataclass(frozen=True)
class PromptOptions:
    """What one request may say about how its messages are rendered. The fields are those of vLLM's chat requests."""

    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """These override the renderer's arguments. One that the template never reads has no effect."""
    add_generation_prompt: bool = True
    """End the prompt with the opening of a new assistant message."""
    continue_final_message: bool = False
    """End the prompt inside the last message, so that the model writes the rest of it."""


class PromptBuilder:
    """Builds prompts with one template and one set of options. `render` returns the template's text for a prompt."""

    def __init__(
        self,
        render: Callable[[list[Message], Tools], str],
        traits: TemplateTraits,
        encoder: Encoder,
        parser: ReplyParser,
    ) -> None:
        self._render = render
        self._traits = traits
        self._encoder = encoder
        self._tokenizer = encoder.tokenizer
        self._parser = parser
        # The episodes of a group share their first prompt, and each later prompt is compared with the one before it.
        # So the most recently used texts and token ids are cached.
        self._cached_texts: OrderedDict[str, str] = OrderedDict()
        self._cached_characters = 0
        self._encode_cached = lru_cache(_MAX_CACHED_PROMPTS)(self._encode_whole)

    def build(self, messages: list[Message], tools: Tools, limit: int, earlier: Sequence[Turn]) -> list[int] | None:
        """Return a prompt that continues the longest earlier turn that it can, or None if it is far over `limit`."""
        max_characters = limit * self._encoder.max_token_length
        # Templates drop parts of the assistant's messages, so only the other messages are sure to count.
        if sum(len(text_of(message)) for message in messages if message.get("role") != "assistant") > max_characters:
            return None
        turns = [turn for turn in earlier if turn.message_count < len(messages) and turn.request.shared_prompt_ids]
        text = self._render_cached(self._with_parsed_replies(messages, turns), tools)
        if len(text) > max_characters:
            return None
        for turn in longest_first(turns):
            rest = self._text_after_turn(turn, messages, tools, text, turns)
            if rest is not None:
                return self._extend_turn(turn, rest, limit)
        if is_far_over_limit(self._tokenizer, text, limit):
            return None
        return list(self._encode_cached(text))

    def build_from_abridged(self, conversation: "AbridgedConversation", tools: Tools, limit: int) -> list[int] | None:
        """Return the whole conversation's prompt, or None if it branches or is far over `limit`."""
        messages = conversation.messages
        text = self._render_cached(self._with_parsed_replies(messages, conversation.turns), tools)
        if len(text) > limit * self._encoder.max_token_length:
            return None
        rest = self._text_after_turn(conversation.longest_turn, messages, tools, text, conversation.turns)
        return None if rest is None else self._extend_turn(conversation.longest_turn, rest, limit)

    def latest_content_positions(self, turn: Turn, role: str) -> list[int]:
        """Return positions in a turn's prompt, as `Renderer.latest_content_positions` describes."""
        roles = [message.get("role") for message in turn.messages]
        after_last_reply = max((index + 1 for index, name in enumerate(roles) if name == "assistant"), default=0)
        indices = [index for index in range(after_last_reply, len(roles)) if roles[index] == role]
        if not indices:
            return []
        normalize = self._traits.message_format.normalize
        messages = [normalize(self._with_parsed_calls(message, turn.tools)) for message in turn.messages]
        text = self._render(messages, turn.tools)
        spans = find_content_spans(lambda part, _: self._render(part, turn.tools), messages, True, indices, text)
        if not spans:
            return []

        # The prompt may start with sampled ids, but it ends as the template's text does. So only the end of the text
        # is tokenized, and its tokens are matched with those of the prompt from the back.
        first_content_start, _ = min(spans)
        tail_start = max(0, text.rfind(self._traits.turn_end, 0, first_content_start))
        tail_spans = [(start - tail_start, stop - tail_start) for start, stop in spans]
        tail_passage = Passage(text[tail_start:], content_spans=tail_spans)
        (tail,) = self._encoder.encode_passages([tail_passage], self._traits.turn_end)
        prompt_ids = turn.request.prompt_ids
        positions = []
        for distance in range(1, min(len(prompt_ids), len(tail.token_ids)) + 1):
            if prompt_ids[-distance] != tail.token_ids[-distance]:
                break
            if tail.trained[-distance]:
                positions.append(len(prompt_ids) - distance)
        return positions[::-1]

    def _extend_turn(self, turn: Turn, rest: str, limit: int) -> list[int] | None:
        """Return a turn's prompt and sampled ids followed by the tokens of `rest`, or None if that is far too long."""
        if is_far_over_limit(self._tokenizer, rest, limit):
            return None
        sampled_ids = turn.completion.token_ids
        token_ids = turn.request.shared_prompt_ids[:]
        token_ids += sampled_ids + self._encoder.encode_continuation(decode(self._tokenizer, sampled_ids), rest)
        return token_ids

    def _text_after_turn(
        self, turn: Turn, messages: list[Message], tools: Tools, text: str, turns: list[Turn]
    ) -> str | None:
        """Return the text that follows a turn's sampled ids in a new prompt, or None if the prompt branches from it.

        `text` is the template's text for the new prompt's `messages`, and `turns` are all the earlier turns.
        """
        reasoning = reasoning_of(turn.reply.message)
        if reasoning not in text:  # Dropped reasoning is the commonest rewrite, and it takes no render to find.
            return None
        turn_prompt = self._turn_prompt_if_prefix(turn, text, turns)
        if turn_prompt is None:
            return None

        # Most often, the template writes the reply exactly as it was sampled.
        sampled = decode(self._tokenizer, turn.completion.token_ids)
        sampled_end = len(turn_prompt) + len(sampled)
        is_written_as_sampled = text.startswith(sampled, len(turn_prompt))
        if is_written_as_sampled and (_ended_on_stop_token(turn) or not self._is_inside_tag(text, sampled_end)):
            return text[sampled_end:]

        # The template spells the reply in its own way. If it is still the same reply, the model's spelling stands.
        reply_index = turn.message_count
        if self._comparable(messages[reply_index]) not in map(self._comparable, (turn.reply.message, _raw_reply(turn))):
            return None
        rest = self._text_after_reply(self._with_parsed_replies(messages, turns), tools, reply_index, text)
        if rest is None:
            return None
        written = text[len(turn_prompt) : len(text) - len(rest)]
        tags = self._parser.reasoning_tags
        drops_reasoning_block = tags is not None and tags.closing in sampled and tags.closing not in written
        if reasoning not in written or drops_reasoning_block:
            return None
        if not _ended_on_stop_token(turn):
            return rest
        return self._remove_turn_end(rest, decode(self._tokenizer, turn.completion.token_ids[-1:]))

    def _turn_prompt_if_prefix(self, turn: Turn, text: str, turns: list[Turn]) -> str | None:
        """Return the template's text for a turn's own prompt if `text` starts with it, and otherwise None."""
        # A turn that one prompt did not continue is seldom continued later. Its digest saves rendering it again.
        if turn.prompt_digest:
            length, _ = turn.prompt_digest
            if _digest(text[:length]) != turn.prompt_digest:
                return None
        turn_prompt = self._render_cached(self._with_parsed_replies(turn.messages, turns), turn.tools)
        if text.startswith(turn_prompt):
            return turn_prompt
        turn.prompt_digest = _digest(turn_prompt)
        return None

    def _text_after_reply(self, messages: list[Message], tools: Tools, reply_index: int, text: str) -> str | None:
        """Return the template's text from the end of one reply on, or None if that end cannot be found.

        The conversation is rendered again with a sentinel, a word that `text` lacks, in place of what the reply says.
        """
        sentinel = "QzLandmark"
        while sentinel in text:
            sentinel += "z"
        calls = None
        if self._traits.writes_calls:
            calls = self._traits.message_format.normalize(messages[reply_index]).get("tool_calls")
        stand_in: Message = {"role": "assistant", "content": sentinel}
        if calls:
            # Only the arguments are replaced, since a tool's result may quote its call's name or id.
            marked_calls = [call | {"function": call["function"] | {"arguments": {"key": sentinel}}} for call in calls]
            stand_in = {"role": "assistant", "tool_calls": marked_calls}
        marked_text = self._render([*messages[:reply_index], stand_in, *messages[reply_index + 1 :]], tools)
        _, found, rest = marked_text.rpartition(sentinel)
        if not found:
            return None
        if not calls:
            return rest
        # The markup that closes the last call still belongs to the reply.
        ends = [rest.index(token) for token in (self._traits.call_end, self._traits.turn_end) if token in rest]
        return rest[min(ends) :] if ends else None

    def _remove_turn_end(self, rest: str, sampled_stop: str) -> str | None:
        """Remove the template's end of turn from the start of `rest`, since the model has sampled its own.

        Return None if the template ends the turn in another way, which makes the prompt branch.
        """
        if rest.lstrip().startswith(sampled_stop):
            return rest.lstrip().removeprefix(sampled_stop)
        if sampled_stop != self._traits.turn_end or not self._traits.closes_turns:
            return rest  # The model stopped on another token, so the template's end of turn follows as context.
        # Anything unusual before the token is a rewrite. For example, gpt-oss ends a past turn with another token.
        before, found, after = rest.partition(sampled_stop)
        return after if found and before == self._traits.before_turn_end else None

    def _with_parsed_replies(self, messages: Sequence[Message], turns: list[Turn]) -> list[Message]:
        """Replace each reply that the agent sent back as raw text by its parsed message, if the template writes it."""
        restored = list(messages)
        for turn in turns:
            index = turn.message_count
            parsed = turn.reply.message
            if index >= len(restored) or parsed.get("content") == turn.reply.text or restored[index] == parsed:
                continue
            if self._can_write(parsed) and self._comparable(restored[index]) == self._comparable(_raw_reply(turn)):
                restored[index] = parsed
        return restored

    def _can_write(self, reply: Message) -> bool:
        """Return whether the template writes all the parts of a parsed reply, and adds none."""
        calls = reply.get("tool_calls")
        if calls and not self._traits.writes_calls:
            return False
        if reasoning_of(reply) and not self._traits.writes_reasoning:
            return False
        # A reply that was cut off while reasoning has nothing else, and the template would close its `<think>` block.
        return bool(calls or reply.get("content")) or not self._traits.message_format.writes_think_tags

    def _with_parsed_calls(self, message: Message, tools: Tools) -> Message:
        """Parse a reply that is raw text, because some templates write a tool's result only after a call."""
        if message.get("role") != "assistant" or message.get("tool_calls"):
            return message
        parsed, _ = self._parser.parse([], text_of(message), tools)
        return parsed

    def _comparable(self, message: Message) -> tuple[Any, ...]:
        """Return a value that is the same for all the forms that a message takes on its way through a client."""
        message = self._traits.message_format.normalize(message)
        calls = []
        for call in message.get("tool_calls", []):
            function = call["function"]
            calls.append(json.dumps([function.get("name"), function["arguments"]], sort_keys=True, default=repr))
        return message.get("role"), message["content"], reasoning_of(message), calls

    def _is_inside_tag(self, text: str, position: int) -> bool:
        """Return whether cutting a text at a position would split a tag or an added token in two."""
        search_start = max(0, position - _MAX_TAG_LENGTH)
        tag_start = max(text.rfind(bracket, search_start, position) for bracket in "<[")
        if tag_start < 0:
            return False
        atom = self._traits.atom_pattern.match(text, tag_start)
        return atom is not None and atom.end() > position

    def _render_cached(self, messages: list[Message], tools: Tools) -> str:
        key = repr((messages, tools or None))
        text = self._cached_texts.pop(key, None)
        if text is None:
            text = self._render(messages, tools)
            self._cached_characters += len(key) + len(text)
        self._cached_texts[key] = text
        while len(self._cached_texts) > _MAX_CACHED_PROMPTS or self._cached_characters > _MAX_CACHED_CHARACTERS:
            oldest_key, oldest_text = self._cached_texts.popitem(last=False)
            self._cached_characters -= len(oldest_key) + len(oldest_text)
        return text

    def _encode_whole(self, text: str) -> tuple[int, ...]:
        # No special tokens are added, since the template writes any BOS itself.
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))


def longest_first(turns: Sequence[Turn]) -> list[Turn]:
    """Sort turns by the number of tokens in their prompt and reply, from the most to the fewest."""
    return sorted(turns, key=lambda turn: -turn.token_count)


def _digest(text: str) -> tuple[int, int]:
    return len(text), hash(text)


def _ended_on_stop_token(turn: Turn) -> bool:
    """Return whether a reply ended on a stop token, and not at its token limit or on a stop string."""
    return not turn.request.stop_ids.isdisjoint(turn.completion.token_ids[-1:])


def _raw_reply(turn: Turn) -> Message:
    """Return a turn's reply as an agent sends it back if it does not use the parsed message."""
    return {"role": "assistant", "content": turn.reply.text}


@dataclass(frozen=True)
class AbridgedConversation:
    """A long conversation without its middle."""

    messages: list[Message]
    turns: list[Turn]
    """The turns whose replies are still among the messages. Their messages are abridged, but their ids are whole."""
    longest_turn: Turn
    """The turn that the new prompt is expected to continue."""


def abridge(
    messages: list[Message], tools: list[Any], earlier: Sequence[Turn], margin: int
) -> AbridgedConversation | None:
    """Leave out the middle of a conversation, for a template with this margin (see `template_locality`).

    This keeps `margin` messages at each end of the longest earlier turn's prompt, and all that the new call adds to it.
    Return None if nothing can be left out, or unless the call has that turn's very messages and tools, and no image.
    """
    candidates = _turns_of_conversation(messages, earlier, margin)
    if not candidates:
        return None
    longest = max(candidates, key=attrgetter("token_count"))
    # An even number is left out, so that each message keeps its parity for a template that has the roles alternate.
    omitted_count = (longest.message_count - 2 * margin) // 2 * 2
    if omitted_count <= 0 or not longest.request.shared_prompt_ids or longest.tools != tools:
        return None
    # The turns of an episode share their message objects, so identity shows cheaply that the history is unchanged.
    if not all(map(is_, longest.messages, messages)):
        return None
    if longest.request.images or image_sources(messages[longest.message_count :]):
        return None

    gap = range(margin, margin + omitted_count)
    kept_messages = messages[: gap.start] + messages[gap.stop :]

    def abridge_turn(turn: Turn) -> Turn:
        count = turn.message_count if turn.message_count < gap.start else turn.message_count - omitted_count
        return replace(turn, messages=kept_messages[:count], prompt_digest=None)

    kept_turns = [turn for turn in candidates if turn.message_count not in gap and turn.request.shared_prompt_ids]
    return AbridgedConversation(kept_messages, [abridge_turn(turn) for turn in kept_turns], abridge_turn(longest))


def _turns_of_conversation(messages: list[Message], earlier: Sequence[Turn], margin: int) -> list[Turn]:
    """Return the earlier turns that may belong to this conversation, less some that abridging is sure to drop."""
    is_one_chain = bool(earlier) and earlier[-1].depth == len(earlier) - 1 and earlier[-1].message_count < len(messages)
    if is_one_chain and len(earlier) > 2 * margin + 2:
        # Each turn adds a message, so the replies of the middle turns are all among the messages that are left out.
        earlier = [*earlier[:margin], *earlier[-margin - 2 :]]
    opening = opening_of(messages)
    return [turn for turn in earlier if turn.message_count < len(messages) and turn.opening == opening]
