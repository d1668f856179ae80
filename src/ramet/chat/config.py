import json
from difflib import get_close_matches
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ramet.chat.tool_parsers import FormatName
from ramet.options import ImportPath, Location, Options

Omission = Literal["tools", "tool_calls", "text", "reasoning", "messages", "arguments"]


class RendererConfig(Options):
    name: str = Field("auto", min_length=1)
    """`auto` is what the model was trained with, `default` its chat template. Or one of `renderers`, or `custom`."""
    import_path: ImportPath | None = None
    """The class of a custom renderer, as `module.Class` or `file.py:Class`."""
    chat_template: Location | None = Field(None, min_length=1)
    """A file, model folder or hub id whose chat template replaces the model's. It is saved with the model."""
    eos_token: str | None = Field(None, min_length=1)
    """A token of the vocabulary that replaces the tokenizer's EOS. It is saved with the model."""
    tool_parser: FormatName | None = None
    """How the model writes tool calls. Unset, it is learnt from the chat template. It is saved with the model."""
    image_processor: dict[str, Any] = Field(default_factory=dict)
    """Settings of the model's image processor, such as `do_image_splitting`. They are saved with the model."""
    allow_omitted: list[Omission] = Field(default_factory=list)
    """The parts of a conversation that the template may leave out. Any other omission is refused."""
    allow_markers: bool = False
    """Train on messages that spell the template's own markers, such as `<|im_start|>`. They become those tokens."""
    allow_empty_messages: bool = False
    """Train on conversations in which the user or the assistant says nothing."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Arguments of the template, saved with the model. They can also be plain keys: `enable_thinking = false`."""

    @model_validator(mode="before")
    @classmethod
    def _gather_plain_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict) or not isinstance(args := table.get("args", {}), dict):
            return table
        plain = {key: value for key, value in table.items() if key not in cls.model_fields}
        for key in plain:
            # Other slips show only once the template is loaded.
            if near := get_close_matches(key, cls.model_fields, n=1, cutoff=0.75):
                raise ValueError(f"has no key {key}. Did you mean {near[0]}? (A template argument can go in args.)")
        own = {key: value for key, value in table.items() if key not in plain}
        if isinstance(settings := own.get("image_processor"), dict):
            own["image_processor"] = _typed(settings)
        return own | {"args": {key.replace("-", "_"): value for key, value in (args | _typed(plain)).items()}}

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.name == "custom") != (self.import_path is not None):
            raise ValueError('name = "custom" and import_path go together')
        return self


def _typed(plain: dict[str, Any]) -> dict[str, Any]:
    """A flag with no declared type arrives as text, and a template would take the text "false" for true."""

    def typed(text: str) -> Any:
        try:
            value = json.loads(text.lower(), parse_constant=str)
        except ValueError:
            return text
        return value if isinstance(value, bool | int | float) else text

    return {
        key: typed(value) if isinstance(value, str) else _typed(value) if isinstance(value, dict) else value
        for key, value in plain.items()
    }
