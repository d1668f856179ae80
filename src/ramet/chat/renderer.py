"""`Renderer`, through which the rest of ramet converts between chat messages and a model's tokens.

It builds prompts for sampling, parses the sampled replies, and builds the sequences of supervised training. Each of
those jobs has a module of its own (`prompts`, `reply_parser` and `training`), and the renderer holds what they share.
`build_renderer` makes one from the `[renderer]` table of the config.
"""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import Any

from ramet.chat.checks import OmissionChecker
from ramet.chat.config import RendererConfig
from ramet.chat.external_renderers import ExternalTemplate, sync_saved_renderer, uses_external_renderer
from ramet.chat.images import IMAGE_PROCESSOR_KEY, ImagePreparer, expand_images
from ramet.chat.messages import text_of
from ramet.chat.prompts import PromptBuilder, PromptOptions, abridge, longest_first
from ramet.chat.reply_parser import TOOL_PARSER_KEY, ReplyParser
from ramet.chat.template import JinjaTemplate, Template, decode, read_template
from ramet.chat.template_traits import TemplateTraits, probe_template
from ramet.chat.tokenization import Encoder, TrainingSequence
from ramet.chat.training import ConversationEncoder, TokenLimit, encode_plain_text
from ramet.errors import UserError
from ramet.files.images import image_sources
from ramet.records import Completion, Image, Request, Turn
from ramet.rollouts import Message, Reply

__all__ = ["Renderer", "TokenLimit", "TrainingSequence", "build_renderer"]

_MAX_PROMPT_BUILDERS = 8


class Renderer:
    """Converts between messages and the tokens of one model.

    A model without a chat template can have a renderer too. It handles plain text, and refuses messages.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop_ids: frozenset[int] = frozenset(),
        template: Template | None = None,
        images: ImagePreparer | None = None,
        config: RendererConfig | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._template = template or JinjaTemplate(tokenizer, {})
        self._image_preparer = images
        self._config = config or RendererConfig()
        self._encoder = Encoder(tokenizer)
        self._omissions = OmissionChecker(self._config.allow_omitted)
        self._cached_prompt_builder = lru_cache(_MAX_PROMPT_BUILDERS)(self._make_prompt_builder)

        self.stop_ids: frozenset[int] = (stop_ids | {tokenizer.eos_token_id}) - {None}
        """The tokens that end a reply: the given ones, the EOS, and the template's ends of a turn and of a call."""
        if template or tokenizer.chat_template:
            end_tokens = [self._traits.turn_end, self._traits.call_end]
            self.stop_ids |= set(tokenizer.convert_tokens_to_ids(end_tokens))

    def require_template(self) -> None:
        """Raise a `UserError` now if the model has no chat template, instead of when messages are first rendered."""
        self._template.require()

    def reads_argument(self, argument: str) -> bool:
        """Return whether the chat template reads an argument, so that setting it can make a difference."""
        self.require_template()
        return argument in self._template.argument_names

    @property
    def image_preparer(self) -> ImagePreparer:
        """What turns images into the model's inputs. For a model that takes text only, this raises a `UserError`."""
        if self._image_preparer is None:
            raise UserError(
                f"The messages have an image, but ramet supports only text for {self.tokenizer.name_or_path}."
            )
        return self._image_preparer

    def decode(self, token_ids: list[int]) -> str:
        """Return the exact text of some tokens, special tokens included."""
        return decode(self.tokenizer, token_ids)

    def prompt(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        limit: int,
        earlier: Sequence[Turn] = (),
        options: PromptOptions | None = None,
    ) -> tuple[list[int] | None, tuple[Image, ...]]:
        """Return a prompt's token ids, as `prompt_ids` does, and its images, which must be given as data URLs.

        Each image takes up as many of the ids as the model needs for it.
        """
        options = options or PromptOptions()
        token_ids = self._prompt_from_both_ends(messages, tools, limit, earlier, options)
        if token_ids is not None:
            return token_ids, ()
        urls = image_sources(messages)
        if urls:
            return self._prompt_with_images(messages, tools, limit, earlier, options, urls)
        text_only_turns = [turn for turn in earlier if not turn.request.images]
        return self.prompt_ids(messages, tools, limit, text_only_turns, options), ()

    def prompt_ids(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        limit: int,
        earlier: Sequence[Turn] = (),
        options: PromptOptions | None = None,
    ) -> list[int] | None:
        """Return the tokens after which the assistant replies, or None if they are too far over `limit` to count.

        They start with the prompt and the sampled ids of the longest `earlier` turn that these messages continue. Those
        turns must have been prompted with the same `options`. The result may still be over `limit`.
        """
        options = options or PromptOptions()
        builder = self._prompt_builder(options)
        try:
            self._check_prompt(messages, tools or [], earlier)
            return builder.build(messages, tools, limit, earlier if options.add_generation_prompt else ())
        except (AttributeError, TypeError):
            # If a malformed message is the cause, normalizing raises a `UserError` that says so.
            self._traits.message_format.normalize_all(messages)
            raise

    def latest_content_positions(self, turn: Turn, role: str) -> list[int]:
        """Return the positions in a turn's prompt that hold the content of a role's messages since the last reply."""
        try:
            return self._prompt_builder(PromptOptions(turn.template_args)).latest_content_positions(turn, role)
        except UserError:
            problem = f"The chat template rewrites a {role} message, so it cannot be trained."
            self._omissions.refuse_unless_allowed("messages", problem)
            return []

    def reply(self, request: Request, completion: Completion, tools: list[Any] | None) -> Reply:
        """Decode and parse a completion into the `Reply` that an environment gets."""
        text = self.reply_text(request, completion.token_ids)
        message, tool_errors = self.parse(request.prompt_ids, text, tools)
        return Reply(
            text=text,
            message=message,
            finish_reason=completion.finish_reason,
            prompt_ids=request.prompt_ids,
            token_ids=completion.token_ids,
            logprobs=completion.logprobs,
            tool_errors=tool_errors,
        )

    def reply_text(self, request: Request, token_ids: list[int]) -> str:
        """Return the text of sampled tokens, without the stop token or the stop string that ended them."""
        if token_ids and token_ids[-1] in request.stop_ids:
            token_ids = token_ids[:-1]
        text = self.decode(token_ids)
        stop_positions = [text.find(stop) for stop in request.stop if stop in text]
        return text[: min(stop_positions, default=len(text))]

    def parse(self, prompt_ids: list[int], text: str, tools: list[Any] | None) -> tuple[Message, list[str]]:
        """Return a reply as an assistant message, and an error for each malformed call, which stays in the content."""
        return self._parser.parse(prompt_ids, text, tools)

    def parse_partial(self, prompt_ids: list[int], text: str, tools: list[Any] | None) -> Message:
        """Parse a reply that is being streamed, and return the content and reasoning that no later text can change."""
        return self._parser.parse_partial(prompt_ids, text, tools)

    def training_sequences(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        roles: frozenset[str],
        template_args: dict[str, Any],
        limit: TokenLimit | None = None,
    ) -> list[TrainingSequence]:
        """Return the sequences that train each message of these roles once. A message's `train` key overrides its role.

        An assistant's message is trained after the prompt that it would have at inference. So there is one sequence,
        and one more each time that the template rewrites the history. A conversation with nothing to train gives one
        sequence with no trained token.
        """
        return self._conversation_encoder.encode(messages, tools, roles, template_args, limit)

    def text_sequence(self, text: str, limit: TokenLimit | None = None) -> TrainingSequence:
        """Return the sequence that trains all of a plain text, with one BOS if the tokenizer adds any, and one EOS.

        A text that already ends in a stop token gets no EOS.
        """
        if not text.strip() and not self._config.allow_empty_messages:
            raise UserError("The text is empty. Fill it in, or set renderer.allow_empty_messages = true.")
        return encode_plain_text(self._encoder, text, self.stop_ids, limit)

    # These three need a chat template, so they are made only when they are first used.

    @cached_property
    def _traits(self) -> TemplateTraits:
        return probe_template(self._template, self.tokenizer, self.stop_ids)

    @cached_property
    def _parser(self) -> ReplyParser:
        return ReplyParser(self.tokenizer, self._traits)

    @cached_property
    def _conversation_encoder(self) -> ConversationEncoder:
        return ConversationEncoder(self._template, self._traits, self._encoder, self._image_preparer, self._config)

    def _prompt_from_both_ends(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        limit: int,
        earlier: Sequence[Turn],
        options: PromptOptions,
    ) -> list[int] | None:
        """Return a long conversation's prompt without reading its middle, or None if all of it must be read."""
        if not (earlier and options.add_generation_prompt and isinstance(self._template, JinjaTemplate)):
            return None
        if self._template.margin is None:
            return None
        abridged = abridge(messages, tools or [], earlier, self._template.margin)
        if abridged is None:
            return None
        try:
            self._check_prompt(abridged.messages, tools or [], abridged.turns)
            return self._prompt_builder(options).build_from_abridged(abridged, tools, limit)
        except (AttributeError, TypeError, UserError):
            return None  # The whole conversation will raise the error again, and name the right message.

    def _prompt_with_images(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        limit: int,
        earlier: Sequence[Turn],
        options: PromptOptions,
        urls: list[str],
    ) -> tuple[list[int] | None, tuple[Image, ...]]:
        """Return the prompt of a conversation that has the images at these URLs, as `prompt` does."""
        preparer = self.image_preparer
        earlier = [turn for turn in earlier if _has_first_images(turn, urls)]
        token_ids = self.prompt_ids(messages, tools, limit, earlier, options)
        if token_ids is None:
            return None, ()
        # The sizes are summed lazily, so that no more images are processed once the prompt is too long.
        running_sizes = accumulate(len(preparer.prepare(url).token_ids) for url in urls)
        if any(size > limit for size in running_sizes):
            return None, ()

        # If the prompt continues an earlier turn, that turn's images have been expanded already.
        expanded_length = 0
        expanded_images: tuple[Image, ...] = ()
        for turn in longest_first(earlier):
            turn_ids = turn.request.prompt_ids + turn.completion.token_ids
            if token_ids[: len(turn_ids)] == turn_ids:
                expanded_length = len(turn_ids)
                expanded_images = turn.request.images
                break
        sequence = expand_images(token_ids, expanded_length, urls[len(expanded_images) :], preparer)
        return sequence.token_ids, (*expanded_images, *sequence.images)

    def _check_prompt(self, messages: list[Message], tools: list[Any], earlier: Sequence[Turn]) -> None:
        """Refuse a prompt of which the template would leave a part out, or whose tool calls could not be parsed."""
        for message in messages:
            if message.get("role") != "assistant" and "content" not in message:
                raise UserError(f'A message has no "content", so it would be empty. Its keys are {list(message)}.')
        # The model's own replies stay in the prompt as they were sampled, whatever the template would write.
        sampled_indices = {turn.message_count for turn in earlier}
        other_messages = [message for index, message in enumerate(messages) if index not in sampled_indices]
        # An agent may describe its tools in its system prompt, and offer them only to have the calls parsed.
        system_prompt = "".join(text_of(message) for message in messages[:1] if message.get("role") == "system")
        undescribed_tools = [tool for tool in tools if not system_prompt or _tool_name(tool) not in system_prompt]
        self._omissions.check_traits(other_messages, undescribed_tools, self._traits)
        if tools and not self._parser.can_parse_calls:
            self._omissions.refuse_unless_allowed(
                "tool_calls",
                "The model is offered tools, but its chat template shows no known format for calls, "
                "so none would be parsed. Set renderer.tool_parser.",
            )

    def _prompt_builder(self, options: PromptOptions) -> PromptBuilder:
        """Return the builder for these options. Options that differ only in unread arguments share one."""
        self.require_template()
        if options.continue_final_message and options.add_generation_prompt:
            raise UserError("With continue_final_message, set add_generation_prompt to false.")
        given = options.chat_template_kwargs
        args = {name: value for name, value in given.items() if name in self._template.argument_names}
        if options.continue_final_message:
            args["continue_final_message"] = True
        # The arguments are passed as JSON because the cache needs a key that can be hashed.
        return self._cached_prompt_builder(json.dumps(args), options.add_generation_prompt)

    def _make_prompt_builder(self, args_as_json: str, add_generation_prompt: bool) -> PromptBuilder:
        args = json.loads(args_as_json)

        def render(messages: list[Message], tools: list[Any] | None) -> str:
            normalized = self._traits.message_format.normalize_all(messages)
            return self._template.render(normalized, tools or None, add_generation_prompt, args)

        return PromptBuilder(render, self._traits, self._encoder, self._parser)


def _has_first_images(turn: Turn, urls: list[str]) -> bool:
    """Return whether a turn's images are the first of these, as they must be for a prompt to continue that turn."""
    turn_urls = [image.url for image in turn.request.images]
    return turn_urls == urls[: len(turn_urls)]


def _tool_name(tool: Any) -> str:
    """Return the name of a tool, which may be OpenAI's object, the bare definition, or a Python function."""
    return str(tool.get("function", tool).get("name")) if isinstance(tool, dict) else tool.__name__


def build_renderer(
    config: RendererConfig,
    tokenizer: Any,
    stop_ids: frozenset[int],
    preparer: Callable[[Any], ImagePreparer] | None = None,
) -> Renderer:
    """Make the renderer that a config describes.

    The config's settings are written into the tokenizer, so that they are saved with the model. For a vision model,
    `preparer` makes the `ImagePreparer` from that tokenizer.
    """
    if config.image_processor:
        if preparer is None:
            raise UserError(
                f"renderer.image_processor is set, but ramet supports only text for {tokenizer.name_or_path}."
            )
        saved_settings = tokenizer.init_kwargs.get(IMAGE_PROCESSOR_KEY, {})
        tokenizer.init_kwargs[IMAGE_PROCESSOR_KEY] = saved_settings | config.image_processor
    image_preparer = preparer(tokenizer) if preparer else None
    _configure_tokenizer(tokenizer, config)
    config = sync_saved_renderer(config, tokenizer)

    if uses_external_renderer(config):
        external = ExternalTemplate(config, tokenizer)
        if config.args and tokenizer.chat_template:
            # Other programs know only the chat template, so it gets the arguments as its defaults too.
            JinjaTemplate(tokenizer, config.args).save_arguments()
        return Renderer(tokenizer, stop_ids | external.stop_ids, external, config=config)
    if not (tokenizer.chat_template or config.args):
        return Renderer(tokenizer, stop_ids, images=image_preparer, config=config)
    template = JinjaTemplate(tokenizer, config.args)
    if config.chat_template or config.args:
        template.check()
        template.save_arguments()
    return Renderer(tokenizer, stop_ids, template, image_preparer, config)


def _configure_tokenizer(tokenizer: Any, config: RendererConfig) -> None:
    """Give a tokenizer the EOS, the tool parser and the chat template that the config names."""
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
