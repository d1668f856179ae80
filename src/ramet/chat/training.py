"""Builds the token sequences of supervised training, from a conversation or from plain text.

A conversation is first checked (`checks`), then rendered as text with its trained spans marked (`passages`), and then
tokenized (`tokenization`). Much of the code here is for rows that are far longer than the model can take. It keeps the
work on such a row in proportion to the token limit, and not to the row's length. `Renderer` is the only caller.
"""

from dataclasses import dataclass, replace
from typing import Any

from ramet.chat import tokenization
from ramet.chat.checks import OmissionChecker, refuse_empty_messages, refuse_templated_messages, refuse_trained_greeting
from ramet.chat.config import RendererConfig
from ramet.chat.images import ImagePreparer, expand_images
from ramet.chat.messages import is_trained, text_of
from ramet.chat.passages import Cutoff, render_passages, render_start_of_last_passage
from ramet.chat.template import Template, decode
from ramet.chat.template_traits import TemplateTraits
from ramet.chat.tokenization import Encoder, TrainingSequence, tokenizable_prefix
from ramet.errors import UserError
from ramet.files.images import image_sources
from ramet.rollouts import Message

_FEW_MESSAGES = 64
"""A conversation of at most this many messages, and with little text, is rendered without looking for a cutoff."""
_MANY_MESSAGES = 1024
"""At least this many messages of a conversation are always read."""


@dataclass(frozen=True)
class TokenLimit:
    """How many tokens of a training sequence can be used. Much more than that is neither rendered nor tokenized."""

    tokens: int
    truncates: bool
    """Whether the caller will truncate a longer sequence. If not, it will refuse it, so its tokens do not matter."""


class ConversationEncoder:
    """Turns conversations into training sequences, with one model's chat template."""

    def __init__(
        self,
        template: Template,
        traits: TemplateTraits,
        encoder: Encoder,
        image_preparer: ImagePreparer | None,
        config: RendererConfig,
    ) -> None:
        self._template = template
        self._traits = traits
        self._encoder = encoder
        self._image_preparer = image_preparer
        self._config = config
        self._omissions = OmissionChecker(config.allow_omitted)

    def encode(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        roles: frozenset[str],
        template_args: dict[str, Any],
        limit: TokenLimit | None,
    ) -> list[TrainingSequence]:
        """Return a conversation's sequences, as `Renderer.training_sequences` describes."""
        first_messages = _first_messages_over_limit(messages, roles, limit.tokens) if limit else None
        if limit and first_messages:
            sequences = self.encode(first_messages, tools, roles, template_args, limit)
            if not sequences[-1].is_complete or len(sequences[-1].token_ids) > limit.tokens:
                return sequences

        normalized = self._traits.message_format.normalize_all(messages)
        args = self._arguments_that_are_read(template_args)
        self._check_conversation(messages, normalized, tools, roles)

        def render(part: list[Message], add_generation_prompt: bool) -> str:
            return self._template.render(part, tools or None, add_generation_prompt, args)

        cutoff = None
        if limit and _is_long(normalized):
            text = render_start_of_last_passage(render, normalized, roles)
            if _will_be_refused(text, limit, self._encoder):
                return [_refused_sequence()]
            cutoff = self._find_cutoff(text, limit.tokens)
            if cutoff and not limit.truncates:
                return [_refused_sequence()]

        passages = render_passages(render, self._traits, normalized, roles, self._omissions, cutoff)
        if any(_will_be_refused(passage.text, limit, self._encoder) for passage in passages if passage.reply_spans):
            return [_refused_sequence()]
        sequences = self._encoder.encode_passages(passages, self._traits.turn_end, limit.tokens if limit else None)
        if self._image_preparer is None or not image_sources(messages):
            return sequences
        return _add_images(sequences, _rendered_images(messages, roles), self._image_preparer, was_cut=bool(cutoff))

    def _arguments_that_are_read(self, args: dict[str, Any]) -> dict[str, Any]:
        """Return a row's template arguments that the template reads, and refuse the others if they have a value."""
        readable = {}
        for name, value in args.items():
            if value is None:
                continue
            if name in self._template.argument_names:
                readable[name] = value
            # Datasets record the effort with which their answers were written, even for models with no such setting.
            elif name != "reasoning_effort" and value not in ("", [], {}):
                self._omissions.refuse_unless_allowed(
                    "arguments",
                    f"The chat template never reads {name}, so the row's value for it would have no effect.",
                )
        return readable

    def _check_conversation(
        self, messages: list[Message], normalized: list[Message], tools: list[Any] | None, roles: frozenset[str]
    ) -> None:
        """Run the checks that need no rendering. The images are only in `messages`, since normalizing drops them."""
        if self._image_preparer is None and image_sources(messages):
            raise UserError(
                f"The row has an image, but {self._encoder.tokenizer.name_or_path} takes text only. Train a model that "
                "takes images, or set data.columns.images = false to ignore a column of them."
            )
        self._omissions.check_traits(normalized, tools, self._traits)
        refuse_trained_greeting(normalized, roles)
        if not self._config.allow_empty_messages:
            refuse_empty_messages(normalized, roles)
        if not self._config.allow_markers:
            refuse_templated_messages(normalized, self._traits)
        if image_sources([message for message in messages if is_trained(message, roles)]):
            raise UserError("A message that loss_mask trains has an image. Only text can be trained.")

    def _find_cutoff(self, text: str, limit: int) -> Cutoff | None:
        """Find a point at which a conversation's text is well past `limit` tokens, or return None if there is none.

        Each reply costs a render of all that comes before it, so the replies past that point are worth skipping.
        """
        # The count is generous, since replies are tokenized apart from their prompts, which changes it a little.
        prefix = tokenizable_prefix(self._encoder.tokenizer, text, limit + limit // 8 + 64)
        return Cutoff(text[: prefix.end], max_messages=limit) if prefix else None


def encode_plain_text(
    encoder: Encoder, text: str, stop_ids: frozenset[int], limit: TokenLimit | None
) -> TrainingSequence:
    """Return the sequence of a plain text, as `Renderer.text_sequence` describes."""
    tokenizer = encoder.tokenizer
    if tokenizer.eos_token_id is None:
        raise UserError(f"The tokenizer of {tokenizer.name_or_path} has no EOS. Set renderer.eos_token.")
    if _will_be_refused(text, limit, encoder):
        return _refused_sequence()

    prefix = tokenizable_prefix(tokenizer, text, limit.tokens + 1) if limit else None
    token_ids = tokenizer.encode(prefix.text if prefix else text, add_special_tokens=False, verbose=False)
    if token_ids[: len(encoder.bos_ids)] != encoder.bos_ids:
        token_ids = encoder.bos_ids + token_ids
    if limit and prefix:
        token_ids = token_ids[: limit.tokens + 1]
        return TrainingSequence(token_ids, [True] * len(token_ids), is_complete=False, rest_is_trained=True)
    if not _ends_in_stop_token(tokenizer, token_ids, stop_ids):
        token_ids.append(tokenizer.eos_token_id)
    return TrainingSequence(token_ids, [True] * len(token_ids))


def _ends_in_stop_token(tokenizer: Any, token_ids: list[int], stop_ids: frozenset[int]) -> bool:
    """Return whether only white space follows the last stop token. Templated text often ends in a line break."""
    for token in reversed(token_ids):
        if token in stop_ids:
            return True
        if decode(tokenizer, [token]).strip():
            return False
    return False


def _first_messages_over_limit(messages: list[Message], roles: frozenset[str], limit: int) -> list[Message] | None:
    """Return the start of a conversation of very many messages, up to a trained message that is past the limit.

    A message takes at least one token, so the later ones need not even be read. Return None if none can be left out.
    """
    for index in range(max(limit, _MANY_MESSAGES), len(messages) - 1):
        if is_trained(messages[index], roles) and text_of(messages[index]):
            return messages[: index + 1]
    return None


def _is_long(messages: list[Message]) -> bool:
    if len(messages) > _FEW_MESSAGES:
        return True
    return sum(len(text_of(message)) for message in messages) > tokenization.SHORT_TEXT


def _will_be_refused(text: str, limit: TokenLimit | None, encoder: Encoder) -> bool:
    """Return whether a text's length alone shows that it is over a limit which does not truncate."""
    if limit is None or limit.truncates or len(text) <= tokenization.SHORT_TEXT:
        return False
    return len(text) > limit.tokens * encoder.max_token_length


def _refused_sequence() -> TrainingSequence:
    """Return the stand-in for a sequence that is over a limit which does not truncate. The caller will refuse it."""
    return TrainingSequence([], [], is_complete=False, rest_is_trained=True)


def _rendered_images(messages: list[Message], roles: frozenset[str]) -> list[str]:
    """Return the URLs of the images that the last passage holds, which leaves out what follows a final reply."""
    trained_indices = [index for index, message in enumerate(messages) if is_trained(message, roles)]
    last_trained = max(trained_indices, default=0)
    if last_trained > 0 and messages[last_trained].get("role") == "assistant":
        messages = messages[: last_trained + 1]
    return image_sources(messages)


def _add_images(
    sequences: list[TrainingSequence], urls: list[str], preparer: ImagePreparer, was_cut: bool
) -> list[TrainingSequence]:
    """Expand the image placeholders of a conversation's sequences. `was_cut` says that rendering stopped early."""
    with_images = []
    for sequence in sequences:
        # The sequence that runs to the conversation's end must hold all the images. The others hold the first few.
        runs_to_end = sequence is sequences[-1] and sequence.is_complete and not was_cut
        count = len(urls) if runs_to_end else sequence.token_ids.count(preparer.token_id)
        expanded = expand_images(sequence.token_ids, 0, urls[:count], preparer)
        trained = [sequence.trained[position] for position in expanded.old_positions]
        images = tuple(expanded.images)
        with_images.append(replace(sequence, token_ids=expanded.token_ids, trained=trained, images=images))
    return with_images
