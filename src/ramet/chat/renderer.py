"""Conversations as tokens, by the model's own chat template."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

from ramet.chat import tokenization
from ramet.chat.checks import Omissions, refuse_a_trained_opening, refuse_empty_messages, refuse_markers
from ramet.chat.config import RendererConfig
from ramet.chat.external_renderers import PackagedTemplate, with_saved_renderer
from ramet.chat.images import IMAGE_PROCESSOR_KEY, ImagePreparer, expand
from ramet.chat.messages import is_trained, text_of
from ramet.chat.passages import Horizon, last_context, passages
from ramet.chat.prompts import PromptOptions, Prompts, abridged, longest_first
from ramet.chat.reply_parser import TOOL_PARSER_KEY, ReplyParser
from ramet.chat.template import JinjaTemplate, Template, decode, read_template
from ramet.chat.template_traits import TemplateTraits, probe_template
from ramet.chat.tokenization import Encoder, TrainingSequence
from ramet.errors import UserError
from ramet.files.images import image_sources
from ramet.records import Completion, Image, Request, Turn
from ramet.rollouts import Message, Reply

__all__ = ["Renderer", "TokenLimit", "TrainingSequence", "build_renderer"]

_CACHED_OPTIONS = 8
_FEW_MESSAGES = 64
_MANY_MESSAGES = 1024


@dataclass(frozen=True)
class TokenLimit:
    """How many tokens of a training sequence can be used. Much more than that is neither rendered nor tokenised."""

    tokens: int
    truncates: bool
    """Whether a longer sequence will be cut. If not, it will be refused, so its tokens do not matter."""


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        stop_ids: frozenset[int] = frozenset(),
        template: Template | None = None,
        images: ImagePreparer | None = None,
        config: RendererConfig | None = None,
    ) -> None:
        self._config = config or RendererConfig()
        self.tokenizer, self._images = tokenizer, images
        self.stop_ids: frozenset[int] = (stop_ids | {tokenizer.eos_token_id}) - {None}
        self._template = template or JinjaTemplate(tokenizer, {})
        self._omissions = Omissions(self._config.allow_omitted)
        self._prompts_by_arguments = lru_cache(_CACHED_OPTIONS)(self._new_prompts)
        if template or tokenizer.chat_template:
            ends = [self._dialect.turn_end, self._dialect.call_end]
            self.stop_ids |= set(tokenizer.convert_tokens_to_ids(ends))

    def require_template(self) -> None:
        """Raise now what rendering messages would raise for a model with no chat template."""
        self._template.require()

    def reads_argument(self, argument: str) -> bool:
        """Tell whether a template argument can make a difference."""
        self.require_template()
        return argument in self._template.argument_names

    @property
    def image_preparer(self) -> ImagePreparer:
        if self._images is None:
            raise UserError(f"The messages have an image, and ramet shows none to {self.tokenizer.name_or_path}.")
        return self._images

    def prompt(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        limit: int,
        earlier: Sequence[Turn] = (),
        options: PromptOptions | None = None,
    ) -> tuple[list[int] | None, tuple[Image, ...]]:
        """As `prompt_ids`, with the tokens of the messages' images, which must be data URLs."""
        continued = self._continued_prompt(messages, tools, limit, earlier, options or PromptOptions())
        if continued is not None:
            return continued, ()
        if not (urls := image_sources(messages)):
            earlier = [turn for turn in earlier if not turn.request.images]
            return self.prompt_ids(messages, tools, limit, earlier, options), ()
        preparer = self.image_preparer
        earlier = [t for t in earlier if [image.url for image in t.request.images] == urls[: len(t.request.images)]]
        if (ids := self.prompt_ids(messages, tools, limit, earlier, options)) is None:
            return None, ()
        pasts = ((t.request.prompt_ids + t.completion.token_ids, t.request.images) for t in longest_first(earlier))
        past, shown = next((past for past in pasts if ids[: len(past[0])] == past[0]), ([], ()))
        sizes = accumulate(len(preparer.prepare(url).token_ids) for url in urls)
        if any(size > limit for size in sizes):  # before the rest are processed
            return None, ()
        ids, added, _ = expand(ids, len(past), urls[len(shown) :], preparer)
        return ids, (*shown, *added)

    def prompt_ids(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        limit: int,
        earlier: Sequence[Turn] = (),
        options: PromptOptions | None = None,
    ) -> list[int] | None:
        """The tokens after which the assistant speaks. None if they are so far over `limit` that we do not count.

        They start with the prompt and the sampled ids of the longest `earlier` turn that these messages continue.
        Those turns must have been prompted with the same `options`.
        """
        options = options or PromptOptions()
        prompts = self._prompts(options)
        try:
            self._check_prompt(messages, tools or [], earlier)
            return prompts.ids(messages, tools, limit, earlier if options.add_generation_prompt else ())
        except (AttributeError, TypeError):
            self._adapted(messages)  # names the cause, if it is the shape of a message
            raise

    def parse(self, prompt_ids: list[int], text: str, tools: list[Any] | None) -> tuple[Message, list[str]]:
        """The assistant's message, and what is wrong with each call that had to stay in its content."""
        return self._parser.parse(prompt_ids, text, tools)

    def reply(self, request: Request, completion: Completion, tools: list[Any] | None) -> Reply:
        text = self.reply_text(request, completion.token_ids)
        message, errors = self.parse(request.prompt_ids, text, tools)
        ids = request.prompt_ids, completion.token_ids
        return Reply(text, message, completion.finish_reason, *ids, completion.logprobs, errors)

    def reply_text(self, request: Request, token_ids: list[int]) -> str:
        """Without the end token or the stop string."""
        text = self.decode(token_ids[:-1] if token_ids and token_ids[-1] in request.stop_ids else token_ids)
        return text[: min((text.find(stop) for stop in request.stop if stop in text), default=None)]

    def parse_partial(self, prompt_ids: list[int], text: str, tools: list[Any] | None) -> Message:
        """Of a reply that is still being written, the content and reasoning that nothing to come can change."""
        return self._parser.parse_partial(prompt_ids, text, tools)

    def latest_content_positions(self, turn: Turn, role: str) -> list[int]:
        """Where, in the turn's prompt, the contents of that role's messages since the assistant's last one lie."""
        try:
            return self._prompts(PromptOptions(turn.template_args)).latest_content_positions(turn, role)
        except UserError:
            self._omissions.refuse("messages", f"The chat template rewrites a {role} message, so it cannot be trained.")
            return []

    def training_sequences(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        roles: frozenset[str],
        template_args: dict[str, Any],
        limit: TokenLimit | None = None,
    ) -> list[TrainingSequence]:
        """Each message of those roles is trained once; an assistant's under the prompt that it has at inference.

        A message's own mark comes before its role. There is one sequence, and one more each time that the template
        rewrites the history. A conversation with nothing to train gives one sequence with no trained token.
        """
        if limit and len(messages) > max(limit.tokens, _MANY_MESSAGES):
            # A message takes a token at least, so those further on are past the limit, and need not even be read.
            places = range(max(limit.tokens, _MANY_MESSAGES), len(messages) - 1)
            last = next((at for at in places if is_trained(messages[at], roles) and text_of(messages[at])), None)
            if last is not None:
                sequences = self.training_sequences(messages[: last + 1], tools, roles, template_args, limit)
                if not sequences[-1].is_complete or len(sequences[-1].token_ids) > limit.tokens:
                    return sequences
        adapted = self._adapted(messages)
        args = self._readable(template_args)

        def render(part: list[Message], prompt: bool) -> str:
            return self._template.render(part, tools or None, prompt, args)

        if self._images is None and image_sources(messages):
            raise UserError(
                f"The row has an image, but {self.tokenizer.name_or_path} takes text only. Train a model that takes "
                "images, or set data.columns.images = false to ignore a column of them."
            )
        self._omissions.check_kinds(adapted, tools, self._dialect)
        refuse_a_trained_opening(adapted, roles)
        if not self._config.allow_empty_messages:
            refuse_empty_messages(adapted, roles)
        if not self._config.allow_markers:
            refuse_markers(adapted, self._dialect)
        trained = [place for place, message in enumerate(messages) if is_trained(message, roles)]
        if image_sources([messages[place] for place in trained]):
            raise UserError("A message that loss_mask trains has an image. Only text can be trained.")
        horizon = None
        if limit and _is_long(adapted):
            context = last_context(render, adapted, roles)
            if self._cannot_fit(context, limit):
                return [_too_long()]
            horizon = self._horizon(context, limit.tokens)
            if horizon and not limit.truncates:
                return [_too_long()]
        texts = passages(render, self._dialect, adapted, roles, self._omissions, horizon)
        if any(self._cannot_fit(passage.text, limit) for passage in texts if passage.replies):
            return [_too_long()]
        sequences = self._encoder.encode(texts, limit.tokens if limit else None)
        if not image_sources(messages):
            return sequences
        ends_in_a_reply = trained and trained[-1] > 0 and messages[trained[-1]].get("role") == "assistant"
        urls = image_sources(messages[: trained[-1] + 1] if ends_in_a_reply else messages)
        complete = sequences[-1] if sequences[-1].is_complete and not horizon else None
        return [self._with_images(sequence, urls, sequence is complete) for sequence in sequences]

    def text_sequence(self, text: str, limit: TokenLimit | None = None) -> TrainingSequence:
        """Plain text, all trained, with one BOS if the tokenizer adds any, and one end token."""
        if not text.strip() and not self._config.allow_empty_messages:
            raise UserError("The text is empty. Fill it in, or set renderer.allow_empty_messages = true.")
        eos = self.tokenizer.eos_token_id
        if eos is None:
            raise UserError(f"The tokenizer of {self.tokenizer.name_or_path} has no EOS. Set renderer.eos_token.")
        if self._cannot_fit(text, limit):
            return _too_long()
        opening = tokenization.tokenizable_prefix(self.tokenizer, text, limit.tokens + 1) if limit else None
        ids = self.tokenizer.encode(opening.text if opening else text, add_special_tokens=False, verbose=False)
        if ids[: len(self._opening)] != self._opening:
            ids = self._opening + ids
        if limit and opening:
            ids = ids[: limit.tokens + 1]
            return TrainingSequence(ids, [True] * len(ids), is_complete=False, rest_is_trained=True)
        # A text that is already templated ends in the template's end of turn, and often in a line break after that.
        last = next((token for token in reversed(ids) if token in self.stop_ids or self.decode([token]).strip()), None)
        if last not in self.stop_ids:
            ids.append(eos)
        return TrainingSequence(ids, [True] * len(ids))

    def decode(self, token_ids: list[int]) -> str:
        return decode(self.tokenizer, token_ids)

    def _continued_prompt(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        limit: int,
        earlier: Sequence[Turn],
        options: PromptOptions,
    ) -> list[int] | None:
        """Return the prompt without reading the middle of a long conversation. None where all of it must be read."""
        if not (earlier and options.add_generation_prompt and isinstance(self._template, JinjaTemplate)):
            return None
        margin = self._template.margin
        short = None if margin is None else abridged(messages, tools or [], earlier, margin)
        if short is None:
            return None
        try:
            self._check_prompt(short.messages, tools or [], short.turns)
            return self._prompts(options).ids_after(short.continued, short.messages, tools, limit, short.turns)
        except (AttributeError, TypeError, UserError):  # The whole conversation gives the error with the right place.
            return None

    def _check_prompt(self, messages: list[Message], tools: list[Any], earlier: Sequence[Turn]) -> None:
        # The model's own replies stay in the prompt as they were sampled, whatever the template would write.
        sampled = {turn.message_count for turn in earlier}
        written = [message for place, message in enumerate(messages) if place not in sampled]
        # An agent may describe its tools in its system prompt, and offer them only to have the calls parsed.
        system = "".join(text_of(message) for message in messages[:1] if message.get("role") == "system")
        undescribed = [tool for tool in tools if not system or _name_of(tool) not in system]
        self._omissions.check_kinds(written, undescribed, self._dialect)
        if tools and not self._parser.reads_calls:
            self._omissions.refuse(
                "tool_calls",
                "The model is offered tools, but its chat template shows no known format for calls, "
                "so none would be parsed. Set renderer.tool_parser.",
            )

    def _cannot_fit(self, text: str, limit: TokenLimit | None) -> bool:
        """Tell from its length alone that a text will be refused."""
        if limit is None or limit.truncates or len(text) <= tokenization.SHORT_TEXT:
            return False
        return len(text) > limit.tokens * self._longest_token

    def _horizon(self, text: str, limit: int) -> Horizon | None:
        """Find where a conversation's text is far past `limit` tokens, if it is.

        Each reply costs a render of all that comes before it, so those past that place must be spared.
        """
        # The count is generous, since replies are tokenised apart from their prompts, which changes it a little.
        opening = tokenization.tokenizable_prefix(self.tokenizer, text, limit + limit // 8 + 64)
        return Horizon(text[: opening.end], limit) if opening else None

    def _with_images(self, sequence: TrainingSequence, urls: list[str], complete: bool) -> TrainingSequence:
        """The sequence that runs to the conversation's end has all its images, and the others its first few."""
        shown = urls if complete else urls[: sequence.token_ids.count(self.image_preparer.token_id)]
        ids, images, origins = expand(sequence.token_ids, 0, shown, self.image_preparer)
        return replace(sequence, token_ids=ids, trained=[sequence.trained[at] for at in origins], images=tuple(images))

    def _adapted(self, messages: list[Message]) -> list[Message]:
        dialect = self._dialect
        try:
            return [dialect.form.adapt(message) for message in messages]
        except (AttributeError, TypeError):
            raise UserError("Messages, and the tool_calls of a message, must be lists of dicts.") from None

    def _readable(self, args: dict[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in args.items() if value is not None}
        unread = [name for name in given if name not in self._template.argument_names]
        for name in unread:
            # Datasets record the effort with which their answers were written, also for models that have no such dial.
            if name != "reasoning_effort" and given[name] not in ("", [], {}):
                self._omissions.refuse(
                    "arguments",
                    f"The chat template never reads {name}, so the row's value for it would have no effect.",
                )
        return {name: value for name, value in given.items() if name not in unread}

    @cached_property
    def _dialect(self) -> TemplateTraits:
        return probe_template(self._template, self.tokenizer, self.stop_ids)

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self.tokenizer, self._dialect)

    @cached_property
    def _opening(self) -> list[int]:
        """What the tokenizer puts before a text."""
        framed, bare = (self.tokenizer.encode("a", add_special_tokens=special) for special in (True, False))
        return framed[: framed.index(bare[0])]

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self.tokenizer, self._dialect)

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.get_vocab()))

    def _prompts(self, options: PromptOptions) -> Prompts:
        self.require_template()
        if options.continue_final_message and options.add_generation_prompt:
            raise UserError("With continue_final_message, set add_generation_prompt to false.")
        given = options.chat_template_kwargs
        args = {name: value for name, value in given.items() if name in self._template.argument_names}
        if options.continue_final_message:
            args["continue_final_message"] = True
        return self._prompts_by_arguments(json.dumps(args), options.add_generation_prompt)

    def _new_prompts(self, args_as_json: str, generation_prompt: bool) -> Prompts:
        args = json.loads(args_as_json)

        def render(messages: list[Message], tools: list[Any] | None) -> str:
            return self._template.render(self._adapted(messages), tools or None, generation_prompt, args)

        return Prompts(self.tokenizer, self._dialect, render, lambda: self._encoder, self._parser, self._longest_token)


def _is_long(messages: list[Message]) -> bool:
    return len(messages) > _FEW_MESSAGES or sum(len(text_of(message)) for message in messages) > tokenization.SHORT_TEXT


def _too_long() -> TrainingSequence:
    """Stand in for a sequence that is over a limit which does not cut."""
    return TrainingSequence([], [], is_complete=False, rest_is_trained=True)


def _name_of(tool: Any) -> str:
    """transformers takes a tool as OpenAI's object, as the bare definition, or as a Python function."""
    return str(tool.get("function", tool).get("name")) if isinstance(tool, dict) else tool.__name__


def build_renderer(
    config: RendererConfig,
    tokenizer: Any,
    stop_ids: frozenset[int],
    preparer: Callable[[Any], ImagePreparer] | None = None,
) -> Renderer:
    """What the config supplies is set on the tokenizer, which then saves it. `preparer` takes that tokenizer."""
    if config.image_processor:
        if preparer is None:
            raise UserError(f"renderer.image_processor is set, and {tokenizer.name_or_path} is shown no images.")
        tokenizer.init_kwargs[IMAGE_PROCESSOR_KEY] = (
            tokenizer.init_kwargs.get(IMAGE_PROCESSOR_KEY, {}) | config.image_processor
        )
    images = preparer and preparer(tokenizer)
    if config.eos_token is not None:
        if config.eos_token not in tokenizer.get_vocab():
            raise UserError(
                f"renderer.eos_token: {config.eos_token!r} is not in the vocabulary of {tokenizer.name_or_path}. "
                "Name a token that the model has."
            )
        tokenizer.add_special_tokens({"eos_token": config.eos_token})
    if config.tool_parser is not None:
        tokenizer.init_kwargs[TOOL_PARSER_KEY] = config.tool_parser
    if config.chat_template is not None:
        tokenizer.chat_template = read_template(config.chat_template)
    config = with_saved_renderer(config, tokenizer)
    if config.name not in ("auto", "default"):
        packaged = PackagedTemplate(config, tokenizer)
        if config.args and tokenizer.chat_template:
            JinjaTemplate(tokenizer, config.args).save_arguments()
        return Renderer(tokenizer, stop_ids | packaged.stop_ids, packaged, config=config)
    if not (tokenizer.chat_template or config.args):
        return Renderer(tokenizer, stop_ids, images=images, config=config)
    template = JinjaTemplate(tokenizer, config.args)
    if config.chat_template or config.args:
        template.check()
        template.save_arguments()
    return Renderer(tokenizer, stop_ids, template, images, config)
