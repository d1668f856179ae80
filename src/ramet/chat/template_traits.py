"""A template's habits, learnt by rendering a few made-up conversations. This stands in for code per model."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any

from ramet.chat.messages import Form
from ramet.chat.template import Template
from ramet.errors import UserError
from ramet.rollouts import Message

_SYSTEM: Message = {"role": "system", "content": "QzSystem"}
_QUESTION: Message = {"role": "user", "content": "QzQuestion"}
_ANSWER: Message = {"role": "assistant", "content": "QzAnswer"}
_FOLLOW_UP: Message = {"role": "user", "content": "QzFollowUp"}
SAMPLE_CALL: dict[str, Any] = {"name": "QzTool", "arguments": {"key": "QzValue"}}
_CALL: Message = {"role": "assistant", "tool_calls": [{"id": "call00001", "function": SAMPLE_CALL}]}
_RESULT: Message = {"role": "tool", "name": "QzTool", "tool_call_id": "call00001", "content": "QzResult"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}, "required": []}
_TOOLS = [{"type": "function", "function": {"name": "QzTool", "description": "A tool.", "parameters": _PARAMETERS}}]
_TAG = r"<[^<>\s]+>"
_SPELLED_MARKER = re.compile(r"<\|[^<>\s]+>|<</?SYS>>|\[/?INST\]")
"""Some templates write markers that are not tokens of their own."""
_REASONING_TAG = re.compile(r"think|thought|reason", re.IGNORECASE)


@dataclass(frozen=True)
class TemplateTraits:
    form: Form
    turn_end: str
    """The token on which the model stops after an answer."""
    call_end: str
    """And after a tool call."""
    closes_turns: bool
    """False where the end of a turn is written only with the next message, as its role marker, or never."""
    shows_tools: bool
    shows_tools_after_system: bool
    """Some templates list the tools only in a system message, and some only where there is none."""
    shows_calls: bool
    shows_reasoning: bool
    omitted_roles: frozenset[str]
    """The roles whose messages the template accepts and does not write."""
    before_turn_end: str
    """What the template writes between an answer and `turn_end`."""
    written_call: str
    """`SAMPLE_CALL` as the model would write it, or empty."""
    markup: str
    """Text that holds every tag that the template is known to use."""
    atom: re.Pattern[str]
    """Matches what must not be cut in two: an added token, a tag or a character."""
    marker: re.Pattern[str]
    """Matches what opens or ends a turn or a text, which a message therefore must not spell."""


def probe_template(template: Template, tokenizer: Any, stop_ids: Collection[int]) -> TemplateTraits:
    template.require()
    probe = _Probe(template, tokenizer, stop_ids)
    turn_end, closes_turns = probe.turn_end()
    call_end = probe.call_end(turn_end, closes_turns)
    offered, called = probe.render([_QUESTION], _TOOLS, prompt=True), probe.render([_QUESTION, _CALL], _TOOLS)
    thought = {"reasoning_content": "QzThought"}
    reasoned = probe.render([_QUESTION, _ANSWER | thought]) + probe.render([_QUESTION, _CALL | thought], _TOOLS)
    return TemplateTraits(
        form=probe.form,
        turn_end=turn_end,
        call_end=call_end,
        closes_turns=closes_turns,
        shows_tools="QzTool" in offered,
        shows_tools_after_system="QzTool" in (probe.render([_SYSTEM, _QUESTION], _TOOLS, prompt=True) or offered),
        shows_calls="QzValue" in called,
        shows_reasoning="QzThought" in reasoned,
        omitted_roles=probe.omitted_roles(),
        before_turn_end=probe.render([_QUESTION, _ANSWER]).partition("QzAnswer")[2].partition(turn_end)[0],
        written_call=probe.added_to(offered, called).partition(call_end)[0] if "QzValue" in called else "",
        markup=f"{offered}{called}{reasoned}{tokenizer.chat_template or ''}",
        atom=probe.atom,
        marker=probe.marker(turn_end),
    )


def shared_start(one: list[str], other: list[str]) -> list[str]:
    return [mine for mine, _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]


class _Probe:
    def __init__(self, template: Template, tokenizer: Any, stop_ids: Collection[int]) -> None:
        self._template, self._tokenizer, self._stop_ids = template, tokenizer, stop_ids
        self._added = {token: number for token, number in tokenizer.get_added_vocab().items() if token.strip()}
        longest_first = sorted(self._added, key=len, reverse=True)
        self.atom = re.compile("|".join([*map(re.escape, longest_first), _TAG, "."]), re.DOTALL)
        self.form, self._opening, self._refusal = Form(), list[Message](), ""
        self._learn_form()

    def render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        """Empty if the template refuses."""
        try:
            return self._template.render(list(map(self.form.adapt, self._opening + messages)), tools, prompt, {})
        except UserError as error:
            if not self.form.content_as_parts:  # a guess of ours, whose failure would mislead
                self._refusal = str(error)
            return ""

    def turn_end(self) -> tuple[str, bool]:
        """The token that ends an answer, and whether the template writes it with the answer."""
        at_end = self.render([_QUESTION, _ANSWER]).partition("QzAnswer")[2]
        onward = self.render([_QUESTION, _ANSWER, _FOLLOW_UP]).partition("QzAnswer")[2].partition("QzFollowUp")[0]
        # What is written only at the very end, such as an EOS after the end of turn, counts if there is nothing else.
        if closing := shared_start(self._tokens(at_end), self._tokens(onward)) or self._tokens(at_end):
            return next((token for token in closing if self._added[token] in self._stop_ids), closing[-1]), True
        if tag := re.search(r"<\|[^<>\s]+>|<[^<>\s]*_[^<>\s]*>", at_end):
            raise UserError(
                f"The chat template ends a turn with {tag[0]}, which is not a token of this model's vocabulary. "
                "Set renderer.chat_template to a template that uses the model's own tokens."
            )
        if marker := next(iter(self._tokens(onward)), self._tokenizer.eos_token):
            return marker, False
        raise UserError(
            "Neither the chat template nor the tokenizer has a token that ends a turn. Set renderer.eos_token."
        )

    def call_end(self, turn_end: str, closes_turns: bool) -> str:
        called = self.render([_QUESTION, _CALL], _TOOLS)
        if "QzValue" not in called:
            return turn_end
        if closes_turns:
            closing = self._tokens(called.rpartition("QzValue")[2])
            return closing[-1] if closing and turn_end not in closing else turn_end
        onward = self.render([_QUESTION, _CALL, _RESULT], _TOOLS).partition("QzResult")[0]
        return next(iter(self._tokens(onward[len(called) :])), turn_end) if onward.startswith(called) else turn_end

    def omitted_roles(self) -> frozenset[str]:
        """A template that refuses a role does not count, since it gives its own reason for a real conversation."""
        omitted = set()
        instructed = self.render([_SYSTEM, _QUESTION], prompt=True)
        if instructed and "QzSystem" not in instructed:
            omitted |= {"system", "developer"}
        answered = self.render([_QUESTION, _CALL, _RESULT], _TOOLS, prompt=True)
        if answered and "QzResult" not in answered:
            omitted.add("tool")
        return frozenset(omitted)

    def marker(self, turn_end: str) -> re.Pattern[str]:
        """Tags of reasoning and of tool calls are left out, since datasets rightly have those in their content."""
        turns = [_QUESTION, _ANSWER, _FOLLOW_UP]
        text = self.render([_SYSTEM, *turns], prompt=True) + self.render(turns, prompt=True)
        written = [token for token in self._tokens(text) if token.startswith(("<", "["))]
        written += _SPELLED_MARKER.findall(text)
        markers = {marker for marker in written if not _REASONING_TAG.search(marker)}
        markers |= {token for token, number in self._added.items() if number in self._stop_ids}
        markers |= {turn_end, self._tokenizer.bos_token or turn_end}
        return re.compile("|".join(map(re.escape, sorted(markers))))

    def added_to(self, prompt: str, whole: str) -> str:
        before, after = (self.atom.findall(text.rpartition("QzQuestion")[2]) for text in (prompt, whole))
        return "".join(after[len(shared_start(before, after)) :])

    def _learn_form(self) -> None:
        for opening, as_parts in product(([], [_SYSTEM]), (False, True)):
            self.form, self._opening = Form(content_as_parts=as_parts), opening
            if "QzQuestion" in self.render([_QUESTION, _ANSWER]):
                break
        else:
            reason = self._refusal or "It does not write the question as given."
            raise UserError(f"The chat template fails on a plain question and answer. {reason}")
        # A template that wants text fails on a dict, or prints it as Python does.
        called = self.render([_QUESTION, _CALL], _TOOLS)
        if not called or "{'key'" in called:
            self.form = replace(self.form, arguments_as_text=True)
        reasoned = self.render([_QUESTION, _ANSWER | {"reasoning_content": "QzThought"}])
        self.form = replace(self.form, writes_think_tags=bool(re.search(r"QzThought\s*</think>", reasoned)))
        answered = self.render([_QUESTION, _CALL, _RESULT], _TOOLS)
        if tags := re.search(r"<(\w+)>\s*QzResult\s*</\1>", answered):
            self.form = replace(self.form, result_tag=tags[1])
        instructed = self.render([{"role": "developer", "content": "QzDeveloper"}, _QUESTION], prompt=True)
        self.form = replace(self.form, developer_as_system="QzDeveloper" not in instructed)

    def _tokens(self, text: str) -> list[str]:
        return [atom for atom in self.atom.findall(text) if atom in self._added]
