"""Renders a conversation for supervised training, as text with the trained spans marked.

Each reply of the assistant must be trained after exactly the prompt that the model would get at inference. With many
templates, one text serves every reply. Others rewrite the history, most often by dropping the reasoning of earlier
turns, so that a later prompt no longer starts with the earlier text. A *passage* is one text that holds as many replies
as can share it, and each rewrite starts another.

`training` calls `render_passages`, and `tokenization` turns the passages into tokens.
"""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

from ramet.chat.checks import OmissionChecker
from ramet.chat.messages import is_trained, reasoning_of, split_inline_reasoning, text_of, with_reasoning, with_text
from ramet.chat.template import Render
from ramet.chat.template_traits import TemplateTraits, common_prefix_length
from ramet.errors import UserError
from ramet.rollouts import Message

CharSpan = tuple[int, int]
"""The start and the stop of a range of characters."""

# A sentinel is a made-up word that is put into a message, to find where the template writes that message.
_SENTINEL = "QzLandmark"
_CONTENT_SENTINEL = re.compile(r"QzBody(?P<index>\d+)(?P<side>Start|End)")
_OPEN_REASONING = re.compile(r"<(?P<tag>think\w*|thought|reasoning)>(?P<space>\s*)\Z")


@dataclass
class Passage:
    """A rendered text, and the parts of it that are trained."""

    text: str = ""
    reply_spans: list[CharSpan] = field(default_factory=list)
    """The assistant's trained replies, each through the token that ends it."""
    content_spans: list[CharSpan] = field(default_factory=list)
    """The contents of the trained messages of other roles."""


@dataclass(frozen=True)
class Cutoff:
    """How much of a long conversation matters, because the rest will be truncated."""

    text: str
    """The start of the conversation's last passage, to well past the point at which it will be truncated."""
    max_messages: int
    """No more than this many messages can lie before that point."""


class _TrainedIndices(NamedTuple):
    """The indices of a conversation's trained messages."""

    replies: list[int]
    other_roles: list[int]


def render_passages(
    render: Render,
    traits: TemplateTraits,
    messages: list[Message],
    roles: frozenset[str],
    omissions: OmissionChecker,
    cutoff: Cutoff | None = None,
) -> list[Passage]:
    """Return the fewest passages that train each message of these roles once, and check them for omissions.

    With a `cutoff`, rendering stops after the first reply that lies beyond it. The length of a prompt would not tell
    that, because a later prompt may be shorter again, when the template drops earlier reasoning.
    """
    passages = [Passage()]
    trained = _find_trained(messages, roles)

    def add_context(text: str, start: int, stop: int, add_generation_prompt: bool) -> Passage:
        """Return a passage that now has this text, which is the first to include `messages[start:stop]`."""
        if not text.startswith(passages[-1].text):
            passages.append(Passage())
        passage = passages[-1]
        passage.text = text
        checked_stop = min(stop, cutoff.max_messages) if cutoff else stop
        omissions.check_prompt(render, messages[:stop], range(start, checked_stop), text)
        indices = [index for index in trained.other_roles if start <= index < stop]
        if indices:
            passage.content_spans += find_content_spans(render, messages[:stop], add_generation_prompt, indices, text)
        return passage

    rendered_count = 0
    for index in trained.replies:
        try:
            prompt, reply = _render_turn(render, traits, messages[:index], messages[index])
        except UserError:
            # A greeting after a system message has no prompt, if the template insists on a user's message first.
            is_greeting = all(message.get("role") != "user" for message in messages[:index])
            if is_greeting and index != trained.replies[-1] and not messages[index].get("train"):
                continue
            raise
        omissions.check_reply(messages[index], reply)
        passage = add_context(prompt, rendered_count, index, add_generation_prompt=True)
        passage.reply_spans.append((len(prompt), len(prompt) + len(reply)))
        passage.text += reply
        rendered_count = index + 1
        if cutoff and prompt.startswith(cutoff.text):
            return passages

    # What follows the last reply is needed only if some of it is trained, or if nothing has been rendered yet.
    if rendered_count == 0 or any(index >= rendered_count for index in trained.other_roles):
        add_context(render(messages, False), rendered_count, len(messages), add_generation_prompt=False)
    return passages


def render_start_of_last_passage(render: Render, messages: list[Message], roles: frozenset[str]) -> str:
    """Return the last passage in a single render, without its final reply. Return "" if nothing is trained."""
    trained = _find_trained(messages, roles)
    if trained.replies and trained.replies[-1] > max(trained.other_roles, default=0):
        return render(messages[: trained.replies[-1]], True)
    return render(messages, False) if trained.other_roles else ""


def find_content_spans(
    render: Render, messages: list[Message], add_generation_prompt: bool, indices: list[int], text: str
) -> list[CharSpan]:
    """Return where the contents of the messages at these indices lie in `text`, which is the text of all the messages.

    The conversation is rendered again, with each of those contents between two sentinels.
    """
    marked = list(messages)
    for index in indices:
        content = text_of(messages[index])
        stripped = content.strip()  # The sentinels go inside the outer white space, which a template may trim.
        if stripped:
            marked_content = content.replace(stripped, f"QzBody{index}Start{stripped}QzBody{index}End", 1)
            marked[index] = with_text(messages[index], marked_content)
    marked_text = render(marked, add_generation_prompt)
    if _CONTENT_SENTINEL.sub("", marked_text) != text:
        raise UserError(
            "The chat template rewrites a message that loss_mask trains, so that message's tokens cannot be found. "
            "Do not train its role, or set renderer.chat_template to a template that writes it unchanged."
        )

    starts: dict[str, int] = {}
    stops: dict[str, int] = {}
    sentinel_characters = 0
    for sentinel in _CONTENT_SENTINEL.finditer(marked_text):
        positions = starts if sentinel["side"] == "Start" else stops
        positions.setdefault(sentinel["index"], sentinel.start() - sentinel_characters)
        sentinel_characters += len(sentinel[0])
    return [(start, stops[index]) for index, start in starts.items() if index in stops]


def _find_trained(messages: list[Message], roles: frozenset[str]) -> _TrainedIndices:
    indices = [index for index, message in enumerate(messages) if is_trained(message, roles)]
    # A greeting that opens the conversation has no prompt, so no model is ever asked to write it. It is context.
    replies = [index for index in indices if index > 0 and messages[index].get("role") == "assistant"]
    other_roles = [index for index in indices if messages[index].get("role") != "assistant"]
    return _TrainedIndices(replies, other_roles)


def _render_turn(render: Render, traits: TemplateTraits, history: list[Message], message: Message) -> tuple[str, str]:
    """Return the prompt that the model gets for an assistant's message, and the reply that it should write.

    The reply runs through the token on which the model stops.
    """
    prompt = render(history, True)
    with_reply = render([*history, message], False)
    if with_reply.startswith(prompt):
        reply = with_reply[len(prompt) :]
    else:
        reply = _find_reply_after_rewrite(render, traits, history, message)
    open_reasoning = _OPEN_REASONING.search(prompt[-64:])
    if open_reasoning:
        reply = _close_reasoning(reply, message, open_reasoning["tag"], open_reasoning["space"])
    stop_token = traits.call_end if "tool_calls" in message else traits.turn_end
    return prompt, _end_with_stop_token(reply, traits, stop_token)


def _find_reply_after_rewrite(render: Render, traits: TemplateTraits, history: list[Message], message: Message) -> str:
    """Return the reply, for a template whose text for a finished turn does not start with that turn's prompt."""
    # Adding the message may have rewritten the history, so only what follows the history's last word is compared.
    marked_history = [*history[:-1], with_text(history[-1], text_of(history[-1]) + _SENTINEL)]
    prompt_end = render(marked_history, True).rpartition(_SENTINEL)[2]
    turn_text = render([*marked_history, message], False).rpartition(_SENTINEL)[2]
    prompt_atoms = traits.atom_pattern.findall(prompt_end)
    turn_atoms = traits.atom_pattern.findall(turn_text)
    shared_count = common_prefix_length(prompt_atoms, turn_atoms)

    only_in_prompt = "".join(prompt_atoms[shared_count:])
    prompt_closes_reasoning = only_in_prompt.strip() and not _OPEN_REASONING.search(only_in_prompt)
    inline_reasoning, answer = split_inline_reasoning(text_of(message))
    if prompt_closes_reasoning and (inline_reasoning or reasoning_of(message)):
        # The model gets no chance to reason after this prompt, so its reply is the message without the reasoning.
        without_reasoning = with_text(with_reasoning(message, ""), answer)
        return _find_reply_after_rewrite(render, traits, history, without_reasoning)
    return "".join(turn_atoms[shared_count:])


def _close_reasoning(reply: str, message: Message, tag: str, space: str) -> str:
    """Make a reply fit a prompt that ends by opening a reasoning block, with `<tag>` and then `space`.

    Some templates open the block in the prompt, yet write finished turns without one. The reply then gets the message's
    reasoning, if it has any, and the closing tag.
    """
    closing_tag = f"</{tag}>"
    if closing_tag in reply:
        return reply.removeprefix(f"<{tag}>")
    content = text_of(message)
    reasoning = reasoning_of(message) or split_inline_reasoning(content)[0]
    if not reasoning and closing_tag in content:
        reasoning = content.partition(closing_tag)[0]
    reasoning = reasoning.strip()
    if reasoning:
        reasoning += space
    return f"{reasoning}{closing_tag}{space * 2}{reply.lstrip()}"


def _end_with_stop_token(reply: str, traits: TemplateTraits, stop_token: str) -> str:
    """Cut a reply after the stop token that the template wrote, or add that token if the template wrote none."""
    if traits.closes_turns:
        for token in (stop_token, traits.turn_end):
            if token in reply:
                return _append_once(reply[: reply.rindex(token)], token)
    return _append_once(reply, stop_token)


def _append_once(text: str, token: str) -> str:
    """Append a token unless the text already ends in it, as a message may under `renderer.allow_markers`."""
    return text.rstrip() if text.rstrip().endswith(token) else text + token
