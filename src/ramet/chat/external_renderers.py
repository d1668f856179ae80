"""Lets a Python class take the place of the Jinja chat template.

The class is either a renderer of the `renderers` package, which has one for each family of models, or the user's own
class with the same interface. `renderer.name` chooses it, and `build_renderer` wraps it in an `ExternalTemplate`.
"""

import json
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from ramet.chat.config import RendererConfig
from ramet.chat.template import decode, refuse_unknown_arguments
from ramet.errors import UserError
from ramet.rollouts import Message
from ramet.system.user_code import import_object

_RENDERER_KEY = "ramet_renderer"
"""The key in the tokenizer's config file under which the renderer's name and arguments are saved."""


class ExternalTemplate:
    """A `Template` that is backed by an external renderer.

    The renderer's token ids are decoded to text again, so that one rule decides what is trained with every template.
    """

    def __init__(self, config: RendererConfig, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._args = config.args
        self._name = config.import_path or config.name
        self._factory = _custom_factory(config.import_path) if config.import_path else _packaged_factory(config.name)
        self._renderers_by_args: dict[str, Any] = {}

        options_class = self._factory.options_class
        self.argument_names: Collection[str] = set(options_class.model_fields) - {"name"}
        if options_class.model_config.get("extra") != "allow":
            refuse_unknown_arguments(config.args, self.argument_names, f"the renderer {self._name}")
        self.stop_ids = frozenset(self._renderer_for({}).get_stop_token_ids())

    def require(self) -> None:
        """Do nothing, since an external renderer needs no chat template."""

    def render(
        self, messages: list[Message], tools: list[Any] | None, add_generation_prompt: bool, args: dict[str, Any]
    ) -> str:
        """Return the text of a conversation, as `Template.render` describes."""
        if args.get("continue_final_message"):
            raise UserError(f"The renderer {self._name} cannot continue a final message.")
        renderer = self._renderer_for(args)
        try:
            token_ids = renderer.render_ids(messages, tools=tools, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # The renderer may be the user's code, and may raise anything.
            raise UserError(f"The renderer {self._name} cannot render these messages: {error}") from None
        return decode(self._tokenizer, token_ids)

    def _renderer_for(self, args: dict[str, Any]) -> Any:
        """Return the renderer for these arguments. A renderer takes its arguments once, when it is created."""
        key = json.dumps(args, sort_keys=True, default=repr)
        if key not in self._renderers_by_args:
            try:
                options = self._factory.options_class(**(self._args | args))
                self._renderers_by_args[key] = self._factory.create(self._tokenizer, options)
            except Exception as error:  # For example, the package asserts that the vocabulary has its special tokens.
                raise UserError(f"The renderer {self._name} cannot be set up for this model: {error}") from None
        return self._renderers_by_args[key]


def sync_saved_renderer(config: RendererConfig, tokenizer: Any) -> RendererConfig:
    """Return the config with `auto` replaced by the external renderer that the model was trained with, if any.

    Also record the resulting choice on the tokenizer, which saves it with the model.
    """
    saved = tokenizer.init_kwargs.pop(_RENDERER_KEY, None)
    if saved and config.name == "auto" and config.chat_template is None:
        if saved["name"] == "custom":
            # A model's files must never decide what code is imported.
            raise UserError(
                f"The model in {tokenizer.name_or_path} was trained with a custom renderer. Set renderer.name = "
                '"custom" and renderer.import_path again, or renderer.name = "default" for its chat template.'
            )
        config = config.model_copy(update={"name": saved["name"], "args": saved["args"] | config.args})
    if uses_external_renderer(config):
        tokenizer.init_kwargs[_RENDERER_KEY] = {"name": config.name, "args": config.args}
    return config


def uses_external_renderer(config: RendererConfig) -> bool:
    """Return whether the config names a Python class to take the place of the chat template."""
    return config.name not in ("auto", "default")


class _Factory(NamedTuple):
    """What it takes to create one kind of renderer."""

    create: Callable[[Any, Any], Any]
    """Makes a renderer from a tokenizer and its options."""
    options_class: Any
    """The pydantic model of those options."""


def _packaged_factory(name: str) -> _Factory:
    try:
        import renderers  # type: ignore[import-untyped]
    except ImportError:
        raise UserError(
            f"renderer.name = {name!r} needs the renderers package: pip install 'ramet[renderers]'"
        ) from None
    try:
        return _Factory(renderers.create_renderer, type(renderers.config_from_name(name)))
    except ValueError as error:
        raise UserError(f"renderer.name: {error}") from None


def _custom_factory(import_path: str) -> _Factory:
    renderer_class = import_object(import_path)
    options_class = getattr(renderer_class, "config_class", None)
    if not hasattr(options_class, "model_fields"):
        raise UserError(
            f"renderer.import_path: {import_path} must set config_class to the pydantic model of its options."
        )
    return _Factory(renderer_class, options_class)
