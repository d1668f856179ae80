"""Learns how a chat template behaves by rendering a few made-up conversations.

This takes the place of code for each model. The made-up messages hold sentinel words that start with `Qz`, which no
template contains. Whether a sentinel comes out, and what stands around it, tells which token ends a turn, whether tools
and reasoning are written, and so on. `Renderer` calls `probe_template` once, and the rest of the package reads the
`TemplateTraits` that it returns.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from ramet.chat.messages import MessageFormat
from ramet.chat.template import Template
from ramet.errors import UserError
from ramet.rollouts import Message

SAMPLE_CALL: dict[str, Any] = {"name": "QzTool", "arguments": {"key": "QzValue"}}
"""The made-up tool call."""
_SYSTEM: Message = {"role": "system", "content": "QzSystem"}
_DEVELOPER: Message = {"role": "developer", "content": "QzDeveloper"}
_QUESTION: Message = {"role": "user", "content": "QzQuestion"}
_ANSWER: Message = {"role": "assistant", "content": "QzAnswer"}
_FOLLOW_UP: Message = {"role": "user", "content": "QzFollowUp"}
_CALL: Message = {"role": "assistant", "tool_calls": [{"id": "call00001", "function": SAMPLE_CALL}]}
_RESULT: Message = {"role": "tool", "name": "QzTool", "tool_call_id": "call00001", "content": "QzResult"}
_REASONING = {"reasoning_content": "QzThought"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "QzTool", "description": "A tool.", "parameters": _PARAMETERS}}]

_TAG = r"<[^<>\s]+>"
_LOOKS_LIKE_SPECIAL_TOKEN = re.compile(r"<\|[^<>\s]+>|<[^<>\s]*_[^<>\s]*>")
_PLAIN_TEXT_MARKER = re.compile(r"<\|[^<>\s]+>|<</?SYS>>|\[/?INST\]")
"""Matches the markers that some templates write although they are not tokens of the vocabulary."""
_REASONING_TAG = re.compile(r"think|thought|reason", re.IGNORECASE)


@dataclass(frozen=True)
class TemplateTraits:
    """What is known about one chat template."""

    message_format: MessageFormat
    turn_end: str
    """The token on which the model stops after an answer."""
    call_end: str
    """The token on which the model stops after a tool call."""
    closes_turns: bool
    """Whether the template writes `turn_end` with the answer. Others write the next role's marker later, or nothing."""
    before_turn_end: str
    """The text that the template writes between an answer and `turn_end`."""
    writes_tools: bool
    """Whether the list of tools is written in a conversation that has no system message."""
    writes_tools_with_system: bool
    """Whether the list of tools is written in a conversation that has one. Some templates write it in only one case."""
    writes_calls: bool
    writes_reasoning: bool
    omitted_roles: frozenset[str]
    """The roles whose messages the template accepts but does not write."""
    sample_call_text: str
    """`SAMPLE_CALL` as the model would write it, or "" if the template writes no calls."""
    known_text: str
    """The template's source and some of its output. Search this to tell whether the template uses a tag."""
    atom_pattern: re.Pattern[str]
    """Matches an *atom*, a piece of text that must not be cut in two: an added token, a tag, or one character."""
    marker_pattern: re.Pattern[str]
    """Matches a *marker*, such as `<|im_start|>`, which opens or ends a turn. No message should contain one."""


def probe_template(template: Template, tokenizer: Any, stop_ids: Collection[int]) -> TemplateTraits:
    """Find out a template's traits. Raise a `UserError` if it cannot render a conversation or end a turn."""
    template.require()
    probe = _Probe(template, tokenizer, stop_ids)
    turn_end, closes_turns = probe.find_turn_end()
    call_end = probe.find_call_end(turn_end, closes_turns)

    answer_ending = _after("QzAnswer", probe.render([_QUESTION, _ANSWER]))
    with_tools = probe.render([_QUESTION], _TOOLS, add_generation_prompt=True)
    with_system_and_tools = probe.render([_SYSTEM, _QUESTION], _TOOLS, add_generation_prompt=True)
    with_call = probe.render([_QUESTION, _CALL], _TOOLS)
    # Some templates write reasoning only before an answer, and some only before a call.
    with_reasoning = probe.render([_QUESTION, _ANSWER | _REASONING])
    with_reasoning += probe.render([_QUESTION, _CALL | _REASONING], _TOOLS)
    writes_calls = "QzValue" in with_call

    return TemplateTraits(
        message_format=probe.message_format,
        turn_end=turn_end,
        call_end=call_end,
        closes_turns=closes_turns,
        before_turn_end=_before(turn_end, answer_ending),
        writes_tools="QzTool" in with_tools,
        writes_tools_with_system="QzTool" in (with_system_and_tools or with_tools),
        writes_calls=writes_calls,
        writes_reasoning="QzThought" in with_reasoning,
        omitted_roles=probe.find_omitted_roles(),
        sample_call_text=_before(call_end, probe.text_added_to(with_tools, with_call)) if writes_calls else "",
        known_text=f"{with_tools}{with_call}{with_reasoning}{tokenizer.chat_template or ''}",
        atom_pattern=probe.atom_pattern,
        marker_pattern=probe.find_markers(turn_end),
    )


def common_prefix_length(first: list[str], second: list[str]) -> int:
    """Return how many items two lists have in common at their start."""
    for index, (left, right) in enumerate(zip(first, second, strict=False)):
        if left != right:
            return index
    return min(len(first), len(second))


class _Probe:
    """Renders made-up conversations with one template. It learns the message format first, since all else needs it."""

    def __init__(self, template: Template, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self._template = template
        self._tokenizer = tokenizer
        added_vocabulary = {token: id_ for token, id_ in tokenizer.get_added_vocab().items() if token.strip()}
        self._added_tokens = set(added_vocabulary)
        self._stop_tokens = {token for token, id_ in added_vocabulary.items() if id_ in stop_ids}
        longest_first = sorted(added_vocabulary, key=len, reverse=True)
        self.atom_pattern = re.compile("|".join([*map(re.escape, longest_first), _TAG, "."]), re.DOTALL)

        self.message_format = MessageFormat()
        self._required_opening: list[Message] = []
        self._last_refusal = ""
        self._find_accepted_format()
        self._refine_format()

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, add_generation_prompt: bool = False
    ) -> str:
        """Return the template's text for a conversation, or "" if the template refuses it."""
        messages = self.message_format.normalize_all(self._required_opening + messages)
        try:
            return self._template.render(messages, tools, add_generation_prompt, {})
        except UserError as error:
            # Content as parts is only a guess of ours, so the reason for its failure would mislead the user.
            if not self.message_format.content_as_parts:
                self._last_refusal = str(error)
            return ""

    def find_turn_end(self) -> tuple[str, bool]:
        """Return the token that ends an answer, and whether the template writes it together with the answer."""
        after_last_answer = _after("QzAnswer", self.render([_QUESTION, _ANSWER]))
        between_turns = _before("QzFollowUp", _after("QzAnswer", self.render([_QUESTION, _ANSWER, _FOLLOW_UP])))
        tokens_at_end = self._added_tokens_in(after_last_answer)
        tokens_between = self._added_tokens_in(between_turns)

        if tokens_at_end:
            # A token that is written only at the very end, such as an EOS, counts only if there is no other.
            shared_count = common_prefix_length(tokens_at_end, tokens_between)
            closing_tokens = tokens_at_end[:shared_count] or tokens_at_end
            stop_tokens = [token for token in closing_tokens if token in self._stop_tokens]
            turn_end = stop_tokens[0] if stop_tokens else closing_tokens[-1]
            return turn_end, True

        unknown_token = _LOOKS_LIKE_SPECIAL_TOKEN.search(after_last_answer)
        if unknown_token:
            raise UserError(
                f"The chat template ends a turn with {unknown_token[0]}, which is not a token of this model's "
                "vocabulary. Set renderer.chat_template to a template that uses the model's own tokens."
            )
        if tokens_between:  # The model stops by writing the next role's marker.
            return tokens_between[0], False
        if self._tokenizer.eos_token:
            return self._tokenizer.eos_token, False
        raise UserError(
            "Neither the chat template nor the tokenizer has a token that ends a turn. Set renderer.eos_token."
        )

    def find_call_end(self, turn_end: str, closes_turns: bool) -> str:
        """Return the token that ends a tool call, which for most templates is the one that ends an answer."""
        with_call = self.render([_QUESTION, _CALL], _TOOLS)
        if "QzValue" not in with_call:
            return turn_end
        if closes_turns:
            closing_tokens = self._added_tokens_in(with_call.rpartition("QzValue")[2])
            return closing_tokens[-1] if closing_tokens and turn_end not in closing_tokens else turn_end
        # The model stops by writing the marker that opens the tool's result.
        up_to_result = _before("QzResult", self.render([_QUESTION, _CALL, _RESULT], _TOOLS))
        if not up_to_result.startswith(with_call):
            return turn_end
        opening_tokens = self._added_tokens_in(up_to_result[len(with_call) :])
        return opening_tokens[0] if opening_tokens else turn_end

    def find_omitted_roles(self) -> frozenset[str]:
        """Return the roles that the template drops silently. A role that it refuses gives an error anyway."""
        omitted = set()
        with_system = self.render([_SYSTEM, _QUESTION], add_generation_prompt=True)
        if with_system and "QzSystem" not in with_system:
            omitted |= {"system", "developer"}
        with_result = self.render([_QUESTION, _CALL, _RESULT], _TOOLS, add_generation_prompt=True)
        if with_result and "QzResult" not in with_result:
            omitted.add("tool")
        return frozenset(omitted)

    def find_markers(self, turn_end: str) -> re.Pattern[str]:
        """Return a pattern for the template's markers.

        The tags of reasoning and of tool calls are not among them, since datasets rightly have those in their content.
        """
        turns = [_QUESTION, _ANSWER, _FOLLOW_UP]
        text = self.render([_SYSTEM, *turns], add_generation_prompt=True)
        text += self.render(turns, add_generation_prompt=True)
        candidates = [token for token in self._added_tokens_in(text) if token.startswith(("<", "["))]
        candidates += _PLAIN_TEXT_MARKER.findall(text)
        markers = {candidate for candidate in candidates if not _REASONING_TAG.search(candidate)}
        markers |= self._stop_tokens | {turn_end}
        if self._tokenizer.bos_token:
            markers.add(self._tokenizer.bos_token)
        return re.compile("|".join(map(re.escape, sorted(markers))))

    def text_added_to(self, prompt: str, with_reply: str) -> str:
        """Return what a reply adds to its prompt. Only what follows the question is compared."""
        prompt_atoms = self.atom_pattern.findall(prompt.rpartition("QzQuestion")[2])
        reply_atoms = self.atom_pattern.findall(with_reply.rpartition("QzQuestion")[2])
        return "".join(reply_atoms[common_prefix_length(prompt_atoms, reply_atoms) :])

    def _find_accepted_format(self) -> None:
        """Find out whether the template needs a system message first, and whether it needs content as parts."""
        for opening, content_as_parts in product(([], [_SYSTEM]), (False, True)):
            self._required_opening = opening
            self.message_format = MessageFormat(content_as_parts=content_as_parts)
            if "QzQuestion" in self.render([_QUESTION, _ANSWER]):
                return
        reason = self._last_refusal or "It does not write the question as given."
        raise UserError(f"The chat template fails on a plain question and answer. {reason}")

    def _refine_format(self) -> None:
        """Fill in the rest of the message format. Each probe is rendered with what the earlier ones have found."""
        # A template that expects a call's arguments as text fails on a dict, or prints it as Python does.
        with_call = self.render([_QUESTION, _CALL], _TOOLS)
        if not with_call or "{'key'" in with_call:
            self.message_format = replace(self.message_format, arguments_as_text=True)

        if re.search(r"QzThought\s*</think>", self.render([_QUESTION, _ANSWER | _REASONING])):
            self.message_format = replace(self.message_format, writes_think_tags=True)

        tagged_result = re.search(r"<(\w+)>\s*QzResult\s*</\1>", self.render([_QUESTION, _CALL, _RESULT], _TOOLS))
        if tagged_result:
            self.message_format = replace(self.message_format, tool_result_tag=tagged_result[1])

        if "QzDeveloper" not in self.render([_DEVELOPER, _QUESTION], add_generation_prompt=True):
            self.message_format = replace(self.message_format, developer_as_system=True)

    def _added_tokens_in(self, text: str) -> list[str]:
        """Return the tokenizer's added tokens, such as `<|im_end|>`, in the order in which a text has them."""
        return [atom for atom in self.atom_pattern.findall(text) if atom in self._added_tokens]


def _before(separator: str, text: str) -> str:
    """Return the text before the first separator, or all of it if there is none."""
    return text.partition(separator)[0]


def _after(separator: str, text: str) -> str:
    """Return the text after the first separator, or "" if there is none."""
    return text.partition(separator)[2]
