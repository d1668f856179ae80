"""The `[renderer]` table of the config, which says how messages become tokens."""

import json
from difflib import get_close_matches
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ramet.chat.tool_parsers import ToolParserName
from ramet.options import ImportPath, Location, Options

Omission = Literal["tools", "tool_calls", "text", "reasoning", "messages", "arguments"]
"""A part of a conversation that a chat template may leave out."""


class RendererConfig(Options):
    """How messages become tokens. Any key that is not listed here is an argument of the chat template."""

    name: str = Field("auto", min_length=1)
    """What renders messages. `auto` uses what the model was trained with, and `default` uses its chat template.
    It may also name a renderer of the `renderers` package, or be `custom`."""
    import_path: ImportPath | None = None
    """The class of a custom renderer, as `module.Class` or `file.py:Class`."""
    chat_template: Location | None = Field(None, min_length=1)
    """A file, model folder or hub id whose chat template replaces the model's. It is saved with the model."""
    eos_token: str | None = Field(None, min_length=1)
    """A token of the vocabulary that replaces the tokenizer's EOS. It is saved with the model."""
    tool_parser: ToolParserName | None = None
    """The format in which the model writes tool calls. By default, it is learnt from the chat template.
    It is saved with the model."""
    image_processor: dict[str, Any] = Field(default_factory=dict)
    """Settings of the model's image processor, such as `do_image_splitting`. They are saved with the model."""
    allow_omitted: list[Omission] = Field(default_factory=list)
    """The parts of a conversation that the chat template may leave out. Any other omission is refused."""
    allow_markers: bool = False
    """Train on messages that contain the template's own markers, such as `<|im_start|>`. They become those tokens."""
    allow_empty_messages: bool = False
    """Train on conversations in which the user or the assistant says nothing."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the chat template, which are saved with the model. They can also be written directly in this
    table, as in `enable_thinking = false`."""

    @model_validator(mode="before")
    @classmethod
    def _move_other_keys_to_args(cls, table: Any) -> Any:
        if not isinstance(table, dict) or not isinstance(table.get("args", {}), dict):
            return table  # pydantic reports the wrong type.
        options = {key: value for key, value in table.items() if key in cls.model_fields}
        other_keys = {key: value for key, value in table.items() if key not in cls.model_fields}
        for key in other_keys:
            # This catches a misspelt option. A misspelt argument can be caught only once the template is loaded.
            matches = get_close_matches(key, cls.model_fields, n=1, cutoff=0.75)
            if matches:
                raise ValueError(f"has no key {key}. Did you mean {matches[0]}? (A template argument can go in args.)")
        if isinstance(options.get("image_processor"), dict):
            options["image_processor"] = _parse_scalars(options["image_processor"])
        args = table.get("args", {}) | _parse_scalars(other_keys)
        options["args"] = {key.replace("-", "_"): value for key, value in args.items()}
        return options

    @model_validator(mode="after")
    def _check_custom_renderer(self) -> Self:
        if (self.name == "custom") != (self.import_path is not None):
            raise ValueError('name = "custom" and import_path go together. Set both, or neither.')
        return self


def _parse_scalars(value: Any) -> Any:
    """Turn each text in a table that spells a boolean or a number into that value.

    A flag with no declared type arrives as text, and a template would take the text "false" for true.
    """
    if isinstance(value, dict):
        return {key: _parse_scalars(child) for key, child in value.items()}
    if not isinstance(value, str):
        return value
    try:
        parsed = json.loads(value.lower(), parse_constant=str)
    except ValueError:
        return value
    return parsed if isinstance(parsed, bool | int | float) else value
