"""The chat template, which is what turns a list of messages into text.

`Template` is the interface on which the rest of the package relies. `JinjaTemplate` implements it with the tokenizer's
own Jinja template, and `external_renderers` with a Python class. This module also reads the template that
`renderer.chat_template` names.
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

_SET_BY_TRANSFORMERS = {"messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now"}
"""The variables that every template is given. They are not arguments that a user sets."""
_GENERATION_TAG = re.compile(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}")
_TEMPLATE_FILE_NAMES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")

Render = Callable[[list[Message], bool], str]
"""`Template.render` with its tools and arguments fixed. It takes the messages and `add_generation_prompt`."""


class Template(Protocol):
    """Turns messages into text."""

    @property
    def argument_names(self) -> Collection[str]:
        """The names of the arguments that the template reads, such as `enable_thinking`."""

    def require(self) -> None:
        """Raise a `UserError` if the model has no template to render with."""

    def render(
        self, messages: list[Message], tools: list[Any] | None, add_generation_prompt: bool, args: dict[str, Any]
    ) -> str:
        """Return the text of a conversation, or raise a `UserError` if the template refuses it.

        With `add_generation_prompt`, the text ends where the assistant's next reply begins. `args` override the
        arguments that the config gives the template.
        """


class JinjaTemplate:
    """The tokenizer's own chat template, with the arguments that the config gives it.

    A tokenizer may hold several templates by name, among which transformers chooses.
    """

    def __init__(self, tokenizer: Any, args: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._args = args

    def require(self) -> None:
        """Raise a `UserError` if the tokenizer has no chat template."""
        if not self._tokenizer.chat_template:
            raise UserError(
                f"The model in {self._tokenizer.name_or_path} has no chat template. "
                "Set renderer.chat_template to a Jinja file, or to the hub id of a model that has one."
            )

    def check(self) -> None:
        """Refuse a template that is missing or does not parse, and an argument that the template never reads."""
        self.require()
        refuse_unknown_arguments(self._args, self.argument_names, "the chat template")

    def render(
        self, messages: list[Message], tools: list[Any] | None, add_generation_prompt: bool, args: dict[str, Any]
    ) -> str:
        """Return the text of a conversation, as `Template.render` describes."""
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                tokenize=False,
                **(self._args | args),
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"The chat template cannot render these messages: {error}") from None

    def save_arguments(self) -> None:
        """Write the arguments into the tokenizer's template as its defaults, so that they are saved with the model."""
        args = {name: value for name, value in self._args.items() if name in self.argument_names}
        template = self._tokenizer.chat_template
        special_tokens = self._tokenizer.special_tokens_map
        if isinstance(template, dict):
            template = {name: _with_defaults(source, args, special_tokens) for name, source in template.items()}
        else:
            template = _with_defaults(template, args, special_tokens)
        self._tokenizer.chat_template = template

    @cached_property
    def argument_names(self) -> Collection[str]:
        """The variables that the template reads, but that neither it nor transformers sets."""
        import jinja2.meta  # The import is late because a dry run does not need Jinja.

        names: set[str] = set()
        try:
            for tree in self._syntax_trees():
                names |= jinja2.meta.find_undeclared_variables(tree)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"The chat template is not valid Jinja: line {error.lineno}: {error.message}") from None
        return names - _SET_BY_TRANSFORMERS

    @cached_property
    def margin(self) -> int | None:
        """How many messages at each end of a conversation decide the text of the last ones, or None if all of them may.

        `template_locality` explains this.
        """
        from ramet.chat.template_locality import find_margin

        margins = [find_margin(tree) for tree in self._syntax_trees()]
        return None if None in margins else max(filter(None, margins))

    def _syntax_trees(self) -> "list[jinja2.nodes.Template]":
        template = self._tokenizer.chat_template
        sources = template.values() if isinstance(template, dict) else [template]
        return [parse_template(source) for source in sources]


def parse_template(source: str) -> "jinja2.nodes.Template":
    """Return the syntax tree of a chat template."""
    import jinja2

    environment = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    # `{% generation %}` is transformers' own tag, which writes no text.
    return environment.parse(_GENERATION_TAG.sub("", source))


def refuse_unknown_arguments(args: dict[str, Any], known: Collection[str], reader: str) -> None:
    """Refuse an argument that is not among the known ones. `reader` names the template in the message."""
    for name in args:
        if name not in known:
            hint = did_you_mean(name, known) or f" It reads: {', '.join(sorted(known)) or 'no argument'}."
            raise UserError(f"renderer.{name}: {reader} never reads this argument.{hint}")


def _with_defaults(source: str, args: dict[str, Any], always_given: Collection[str]) -> str:
    """Return a template with a leading line for each argument, which sets the argument unless the caller does.

    transformers passes the names in `always_given` on every call, so those are set whatever the caller says.
    """
    for name, value in args.items():
        condition = "true" if name in always_given else f"{name} is not defined or {name} is none"
        line_start = f"{{%- if {condition} %}}{{%- set {name} = "
        # The template may have such a line already, if the model was trained before with another value.
        other_lines = [line for line in source.split("\n") if not line.startswith(line_start)]
        # Chat templates are rendered with trim_blocks, so the line break after the new line is not written.
        source = "\n".join([f"{line_start}{_jinja_literal(value)} %}}{{%- endif %}}", *other_lines])
    return source


def _jinja_literal(value: Any) -> str:
    """Write a value in Jinja, which differs from JSON only in its word for null."""
    if value is None:
        return "none"
    if isinstance(value, dict):
        entries = [f"{_jinja_literal(key)}: {_jinja_literal(item)}" for key, item in value.items()]
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_jinja_literal, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)


def read_template(location: str) -> str | dict[str, str]:
    """Read a chat template from a file, a model's folder or the hub. A model may have several templates, by name."""
    if Path(location).is_file():
        files = [Path(location)]
    else:
        folder = _find_model_folder(location)
        files = [folder / name for name in _TEMPLATE_FILE_NAMES]
    for file in files:
        template = _read_template_file(file) if file.is_file() else None
        if template:
            return template
    raise UserError(f"renderer.chat_template: {location} holds no chat template.")


def _find_model_folder(location: str) -> Path:
    """Return a local folder as it is, and download the template's files for a hub id."""
    if Path(location).is_dir():
        return Path(location)
    looks_like_path = location.startswith((".", "/")) or location.count("/") > 1
    if looks_like_path or location.endswith((".jinja", ".j2", ".json")):
        raise UserError(f"renderer.chat_template: there is no file {location}.")
    if "{%" in location or "{{" in location:
        raise UserError("renderer.chat_template names a file or a hub id. Save the template's text in a file.")
    try:
        return download_model_files(location, _TEMPLATE_FILE_NAMES)
    except Exception as error:
        reason = first_line(error)
        raise UserError(
            f"renderer.chat_template: {location} is not a file here, and could not be fetched from the hub: {reason}"
        ) from None


def _read_template_file(file: Path) -> str | dict[str, str] | None:
    """Return the template in a Jinja file or in one of a tokenizer's JSON files, or None if it holds none."""
    text = read_text(file)
    if file.suffix != ".json":
        return text if text.strip() else None
    try:
        template = json.loads(text).get("chat_template")
        if isinstance(template, list):
            return {entry["name"]: entry["template"] for entry in template}
        return template
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"renderer.chat_template: {file} is not a tokenizer's JSON file: {error}") from None


def decode(tokenizer: Any, token_ids: list[int]) -> str:
    """Return the exact text of some tokens, special tokens included, so that it can be compared with a template's."""
    return tokenizer.decode(token_ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
