"""What turns messages into text: the tokenizer's Jinja template, or a stand-in for it.

Writing template arguments into a chat template as its defaults, so that they are saved with the model.

Reading the chat template that `renderer.chat_template` names.
"""

import json
import re
from collections.abc import Callable, Collection
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from ramet.errors import UserError, did_you_mean, first_line
from ramet.files.hub import download_model_files
from ramet.files.text import read_text
from ramet.rollouts import Message

if TYPE_CHECKING:
    import jinja2


_SET_BY_CALLER = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")


class Template(Protocol):
    @property
    def argument_names(self) -> Collection[str]: ...

    def require(self) -> None:
        """Raise if there is nothing to render with."""

    def render(self, messages: list[Message], tools: list[Any] | None, prompt: bool, args: dict[str, Any]) -> str:
        """With `prompt`, the text ends where the assistant starts to speak. A refusal is a `UserError`."""


class JinjaTemplate:
    def __init__(self, tokenizer: Any, args: dict[str, Any]) -> None:
        self._tokenizer, self._args = tokenizer, args

    def check(self) -> None:
        """Refuse a template that does not parse, and an argument that it never reads."""
        self.require()
        refuse_unknown(self._args, self.argument_names, "the chat template")

    def save_arguments(self) -> None:
        """Make the arguments that the template reads its defaults, for whoever loads the tokenizer once it is saved."""
        args = {name: value for name, value in self._args.items() if name in self.argument_names}
        named = self._tokenizer.chat_template
        tokens = self._tokenizer.special_tokens_map
        if isinstance(named, dict):
            self._tokenizer.chat_template = {key: with_defaults(source, args, tokens) for key, source in named.items()}
        else:
            self._tokenizer.chat_template = with_defaults(named, args, tokens)

    @cached_property
    def argument_names(self) -> Collection[str]:
        import jinja2.meta  # which a dry run does without

        names: set[str] = set()
        try:
            for tree in self._trees():
                names |= jinja2.meta.find_undeclared_variables(tree)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        return names - _SET_BY_CALLER

    @cached_property
    def margin(self) -> int | None:
        """How many messages at each end of a conversation decide the text of the last ones. None if all may."""
        from ramet.chat.template_locality import margin_of

        margins = [margin_of(tree) for tree in self._trees()]
        return None if None in margins else max(filter(None, margins))

    def _trees(self) -> "list[jinja2.nodes.Template]":
        import jinja2

        named = self._tokenizer.chat_template
        sources = named.values() if isinstance(named, dict) else [named]
        environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
        return [environment.parse(_GENERATION_TAG.sub("", source)) for source in sources]

    def require(self) -> None:
        if not self._tokenizer.chat_template:
            raise UserError(
                f"The model in {self._tokenizer.name_or_path} has no chat template. "
                "Set renderer.chat_template to a Jinja file, or to the hub id of a model that has one."
            )

    def render(self, messages: list[Message], tools: list[Any] | None, prompt: bool, args: dict[str, Any]) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, add_generation_prompt=prompt, tokenize=False, **self._args | args
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise UserError(f"The chat template cannot render these messages: {error}") from None


def refuse_unknown(args: dict[str, Any], known: Collection[str], reader: str) -> None:
    for name in args:
        if name not in known:
            hint = did_you_mean(name, known) or f" It reads: {', '.join(sorted(known)) or 'no argument'}."
            raise UserError(f"renderer.{name}: {reader} never reads this argument.{hint}")


def decode(tokenizer: Any, token_ids: list[int]) -> str:
    """The exact text, special tokens included."""
    return tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def with_defaults(source: str, args: dict[str, Any], always_given: Collection[str] = ()) -> str:
    """Return the template with a leading line for each argument, which sets it unless the caller does.

    transformers passes the names in `always_given` on every call, so those are set whatever the caller says.
    """
    for name, value in args.items():
        condition = "true" if name in always_given else f"{name} is not defined or {name} is none"
        opening = f"{{%- if {condition} %}}{{%- set {name} = "
        # The model may have been trained before, with another value.
        lines = [line for line in source.split("\n") if not line.startswith(opening)]
        # Chat templates are rendered with trim_blocks, which takes away the line break after this line.
        source = "\n".join([f"{opening}{_literal(value)} %}}{{%- endif %}}", *lines])
    return source


def _literal(value: Any) -> str:
    """Spell a value in Jinja, which differs from JSON only in its word for null."""
    if value is None:
        return "none"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


_NAMES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


def read_template(location: str) -> str | dict[str, str]:
    """From a file, a model folder or the hub. A model may have several templates, by name."""
    path = Path(location)
    for file in [path] if path.is_file() else [_folder(location) / name for name in _NAMES]:
        if file.is_file() and (template := _read(file)):
            return template
    raise UserError(f"renderer.chat_template: {location} holds no chat template.")


def _folder(location: str) -> Path:
    if Path(location).is_dir():
        return Path(location)
    if location.startswith((".", "/")) or location.endswith((".jinja", ".j2", ".json")) or location.count("/") > 1:
        raise UserError(f"renderer.chat_template: there is no file {location}.")
    if "{%" in location or "{{" in location:
        raise UserError("renderer.chat_template names a file or a hub id. Save the template's text in a file.")
    try:
        return download_model_files(location, _NAMES)
    except Exception as error:
        reason = first_line(error)
        raise UserError(
            f"renderer.chat_template: {location} is not a file here, and could not be fetched from the hub: {reason}"
        ) from None


def _read(file: Path) -> str | dict[str, str] | None:
    text = read_text(file)
    if file.suffix != ".json":
        return text if text.strip() else None
    try:
        found = json.loads(text).get("chat_template")
        return {entry["name"]: entry["template"] for entry in found} if isinstance(found, list) else found
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"renderer.chat_template: {file} is not a tokenizer's JSON file: {error}") from None


Render = Callable[[list[Message], bool], str]
"""Messages, and whether to add the generation prompt -> text."""
