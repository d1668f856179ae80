"""A renderer of the `renderers` package, or the user's own class for it, in place of the chat template."""

import json
from collections.abc import Collection
from typing import Any

from ramet.chat.config import RendererConfig
from ramet.chat.template import decode, refuse_unknown
from ramet.errors import UserError
from ramet.rollouts import Message
from ramet.system.user_code import import_object

_SAVED_RENDERER = "ramet_renderer"
"""The key in the tokenizer's config file."""


def with_saved_renderer(config: RendererConfig, tokenizer: Any) -> RendererConfig:
    """Let `auto` stand for the renderer that the model was trained with, and keep the choice on the tokenizer."""
    saved = tokenizer.init_kwargs.pop(_SAVED_RENDERER, None)
    if saved and config.name == "auto" and config.chat_template is None:
        if saved["name"] == "custom":
            # A model's files never decide what code is imported.
            raise UserError(
                f"The model in {tokenizer.name_or_path} was trained with a custom renderer. Set renderer.name = "
                '"custom" and renderer.import_path again, or renderer.name = "default" for its chat template.'
            )
        config = config.model_copy(update={"name": saved["name"], "args": saved["args"] | config.args})
    if config.name not in ("auto", "default"):
        tokenizer.init_kwargs[_SAVED_RENDERER] = {"name": config.name, "args": config.args}
    return config


class PackagedTemplate:
    """Gives text, not ids, so that one rule decides what is trained for every kind of renderer."""

    def __init__(self, config: RendererConfig, tokenizer: Any) -> None:
        self._tokenizer, self._args = tokenizer, config.args
        self._name = config.import_path or config.name
        self._create, self._options = _custom(config.import_path) if config.import_path else _named(config.name)
        self.argument_names: Collection[str] = set(self._options.model_fields) - {"name"}
        if self._options.model_config.get("extra") != "allow":
            refuse_unknown(config.args, self.argument_names, f"the renderer {self._name}")
        self._by_args: dict[str, Any] = {}
        self.stop_ids = frozenset(self._renderer({}).get_stop_token_ids())

    def require(self) -> None:
        """It needs no chat template."""

    def render(self, messages: list[Message], tools: list[Any] | None, prompt: bool, args: dict[str, Any]) -> str:
        if args.get("continue_final_message"):
            raise UserError(f"The renderer {self._name} cannot continue a final message.")
        renderer = self._renderer(args)
        try:
            ids = renderer.render_ids(messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # it may be the user's code
            raise UserError(f"The renderer {self._name} cannot render these messages: {error}") from None
        return decode(self._tokenizer, ids)

    def _renderer(self, args: dict[str, Any]) -> Any:
        key = json.dumps(args, sort_keys=True, default=repr)
        if key not in self._by_args:
            try:
                self._by_args[key] = self._create(self._tokenizer, self._options(**self._args | args))
            except Exception as error:  # the package asserts, for one, that the vocabulary has its tokens
                raise UserError(f"The renderer {self._name} cannot be set up for this model: {error}") from None
        return self._by_args[key]


def _named(name: str) -> tuple[Any, Any]:
    """What makes the renderer from a tokenizer and options, and the class of the options."""
    try:
        import renderers  # type: ignore[import-untyped]
    except ImportError:
        raise UserError(
            f"renderer.name = {name!r} needs the renderers package: pip install 'ramet[renderers]'"
        ) from None
    try:
        return renderers.create_renderer, type(renderers.config_from_name(name))
    except ValueError as error:
        raise UserError(f"renderer.name: {error}") from None


def _custom(import_path: str) -> tuple[Any, Any]:
    renderer = import_object(import_path)
    if not hasattr(getattr(renderer, "config_class", None), "model_fields"):
        raise UserError(
            f"renderer.import_path: {import_path} must set config_class to the pydantic model of its options."
        )
    return renderer, renderer.config_class
