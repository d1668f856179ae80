"""A conversation as the fewest texts in which each turn follows its own inference prompt.

An assistant message as the model meets it at inference: a prompt, and the reply that it would write.
"""

import re
from dataclasses import dataclass, field

from ramet.chat.checks import Omissions
from ramet.chat.messages import is_trained, reasoning_of, split_inline_reasoning, text_of, with_reasoning, with_text
from ramet.chat.template import Render
from ramet.chat.template_traits import TemplateTraits, shared_start
from ramet.errors import UserError
from ramet.rollouts import Message

Span = tuple[int, int]
_BODY_MARK = re.compile(r"QzBody(\d+)(Start|End)")


@dataclass
class Passage:
    text: str = ""
    replies: list[Span] = field(default_factory=list)
    bodies: list[Span] = field(default_factory=list)
    """Of the trained messages of other roles."""


@dataclass(frozen=True)
class Horizon:
    """How far a long conversation matters, because the rest is cut off."""

    text: str
    """How its last passage starts, to well past the cut."""
    messages: int
    """No more than this many messages can lie before the cut."""


def last_context(render: Render, messages: list[Message], roles: frozenset[str]) -> str:
    """Return a text with which the last passage starts, and that is followed by or ends in something trained."""
    replies, bodies = _trained_places(messages, roles)
    if replies and replies[-1] > max(bodies, default=0):
        return render(messages[: replies[-1]], True)
    return render(messages, False) if bodies else ""


def passages(
    render: Render,
    dialect: TemplateTraits,
    messages: list[Message],
    roles: frozenset[str],
    omissions: Omissions,
    horizon: Horizon | None = None,
) -> list[Passage]:
    """With a `horizon`, the last reply that is rendered is the first one to lie beyond it.

    A prompt's length would not tell that: a later one may be shorter, when the template drops earlier reasoning.
    """
    found = [Passage()]
    replies, bodies = _trained_places(messages, roles)

    def continue_with(prompt: str, start: int, stop: int, generation_prompt: bool) -> Passage:
        """The passage that now ends in `prompt`, which is the first to hold messages[start:stop]."""
        if not prompt.startswith(found[-1].text):
            found.append(Passage())
        passage = found[-1]
        checked = range(start, min(stop, horizon.messages) if horizon else stop)
        omissions.check_context(render, messages[:stop], checked, prompt)
        if trained := [index for index in bodies if start <= index < stop]:
            passage.bodies += body_spans(render, messages[:stop], generation_prompt, trained, prompt)
        passage.text = prompt
        return passage

    done = 0
    for index in replies:
        try:
            prompt, reply = prompt_and_reply(render, dialect, messages[:index], messages[index])
        except UserError:
            # A greeting after a system message has no prompt either, if the template insists on a user's message.
            is_greeting = all(message.get("role") != "user" for message in messages[:index])
            if is_greeting and index != replies[-1] and not messages[index].get("train"):
                continue
            raise
        omissions.check_reply(messages[index], reply)
        passage = continue_with(prompt, done, index, True)
        passage.replies.append((len(prompt), len(prompt) + len(reply)))
        passage.text += reply
        done = index + 1
        if horizon and prompt.startswith(horizon.text):
            return found
    if done == 0 or any(index >= done for index in bodies):
        continue_with(render(messages, False), done, len(messages), False)
    return found


def _trained_places(messages: list[Message], roles: frozenset[str]) -> tuple[list[int], list[int]]:
    """Return where the trained replies are, and where the trained messages of other roles are."""
    chosen = [index for index, message in enumerate(messages) if is_trained(message, roles)]
    # A greeting that opens the conversation has no prompt, so no model is ever asked to write it. It is context.
    replies = [index for index in chosen if index > 0 and messages[index].get("role") == "assistant"]
    bodies = [index for index in chosen if messages[index].get("role") != "assistant"]
    return replies, bodies


def body_spans(render: Render, messages: list[Message], prompt: bool, trained: list[int], text: str) -> list[Span]:
    """Where those messages' contents lie in `text`, found by rendering them again between marks."""
    marked = list(messages)
    for index in trained:
        content = text_of(messages[index])
        if body := content.strip():  # the marks go inside the white space, which a template may trim
            marked[index] = with_text(
                messages[index], content.replace(body, f"QzBody{index}Start{body}QzBody{index}End", 1)
            )
    rendered = render(marked, prompt)
    if _BODY_MARK.sub("", rendered) != text:
        raise UserError(
            "The chat template rewrites a message that loss_mask trains, so its tokens cannot be told apart."
        )
    places: dict[str, dict[str, int]] = {"Start": {}, "End": {}}
    removed = 0
    for mark in _BODY_MARK.finditer(rendered):
        places[mark[2]].setdefault(mark[1], mark.start() - removed)
        removed += len(mark[0])
    return [(start, places["End"][index]) for index, start in places["Start"].items() if index in places["End"]]


_LANDMARK = "QzLandmark"
_OPEN_REASONING = re.compile(r"<(think\w*|thought|reasoning)>(\s*)\Z")


def prompt_and_reply(
    render: Render, dialect: TemplateTraits, history: list[Message], message: Message
) -> tuple[str, str]:
    """The reply runs through the token on which the model stops."""
    prompt, whole = render(history, True), render([*history, message], False)
    reply = whole[len(prompt) :] if whole.startswith(prompt) else _realigned(render, dialect, history, message)
    if opened := _OPEN_REASONING.search(prompt[-64:]):
        reply = _with_reasoning_closed(reply, message, *opened.groups())
    return prompt, _through_end(reply, dialect, dialect.call_end if "tool_calls" in message else dialect.turn_end)


def _realigned(render: Render, dialect: TemplateTraits, history: list[Message], message: Message) -> str:
    """The reply, where the template's text for a finished turn does not start with its own prompt."""
    # Adding the message may have rewritten the history, so compare only what follows the history's last word.
    marked = [*history[:-1], with_text(history[-1], text_of(history[-1]) + _LANDMARK)]
    prompt = dialect.atom.findall(render(marked, True).rpartition(_LANDMARK)[2])
    whole = dialect.atom.findall(render([*marked, message], False).rpartition(_LANDMARK)[2])
    shared = len(shared_start(prompt, whole))
    unmatched, reply = "".join(prompt[shared:]), "".join(whole[shared:])
    inline, answer = split_inline_reasoning(text_of(message))
    if unmatched.strip() and not _OPEN_REASONING.search(unmatched) and (inline or reasoning_of(message)):
        # The prompt has closed the reasoning block, so the model gets no chance to reason.
        return _realigned(render, dialect, history, with_text(with_reasoning(message, ""), answer))
    return reply


def _with_reasoning_closed(reply: str, message: Message, tag: str, space: str) -> str:
    """Some templates open a reasoning block in the prompt, yet write finished turns without one."""
    if f"</{tag}>" in reply:
        return reply.removeprefix(f"<{tag}>")
    reasoning = reasoning_of(message) or split_inline_reasoning(text_of(message))[0]
    if not reasoning and f"</{tag}>" in text_of(message):
        reasoning = text_of(message).partition(f"</{tag}>")[0]
    thought = reasoning.strip() + space if reasoning.strip() else ""
    return f"{thought}</{tag}>{space * 2}{reply.lstrip()}"


def _through_end(reply: str, dialect: TemplateTraits, end: str) -> str:
    if dialect.closes_turns:
        for token in (end, dialect.turn_end):
            if token in reply:
                return _ended_once(reply[: reply.rindex(token)], token)
    return _ended_once(reply, end)


def _ended_once(text: str, end: str) -> str:
    """A message may already spell its end of turn, where `renderer.allow_markers` lets it."""
    return text.rstrip() if text.rstrip().endswith(end) else text + end
