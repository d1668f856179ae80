"""Turns a Python function into a tool: describes it to the model, and validates the arguments that the model gives.

The JSON schema comes from the function's signature, through pydantic. The descriptions come from its docstring, which
is read in Google's style. Both libraries are imported on first use, because most workers never see a tool.
"""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any

from ramet.errors import UserError
from ramet.files.json_values import to_jsonable

if TYPE_CHECKING:
    from pydantic import BaseModel

_ARGUMENT_SECTIONS = ("Args", "Arguments", "Parameters")
_FIRST_SECTION = re.compile(rf"^(?:{'|'.join(_ARGUMENT_SECTIONS)}):\s*$|^(?:Returns|Raises|Yields):", re.MULTILINE)


class BadArguments(Exception):
    """The arguments of a model's tool call do not fit the tool's signature."""


def tool_schema(tool: Mapping[str, Any] | Callable[..., Any]) -> dict[str, Any]:
    """Return a tool's schema in OpenAI's format. A dict is taken to be such a schema already."""
    return to_jsonable(tool) if isinstance(tool, Mapping) else FunctionTool(tool).schema


class FunctionTool:
    """A function, method or `functools.partial` that the model may call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        from pydantic import PydanticUserError

        unwrapped = function.func if isinstance(function, partial) else function
        self.function = function
        self.name: str = getattr(unwrapped, "__name__", type(unwrapped).__name__)
        if not callable(function) or not self.name.isidentifier():
            raise UserError(f"A tool must be a function with a name, and {function!r} is not.")
        self._docstring = inspect.getdoc(unwrapped) or ""
        try:
            self._parameters = _unbound_parameters(function)
            self._arguments_model = _arguments_model(self.name, self._parameters)
            self._json_schema = self._arguments_model.model_json_schema()
        except (NameError, ValueError, PydanticUserError) as error:
            reason = str(error).partition(". ")[0]
            raise UserError(f"The parameters of the tool {self.name} cannot be described in JSON: {reason}") from None

    @cached_property
    def schema(self) -> dict[str, Any]:
        """The tool's description for the model, in OpenAI's format."""
        description, argument_descriptions = self._parse_docstring()
        properties = {}
        for name, field in self._json_schema["properties"].items():
            properties[name] = {key: value for key, value in field.items() if key != "title"}
            if name in argument_descriptions:
                properties[name]["description"] = argument_descriptions[name]
        parameters = {"type": "object", "properties": properties, "required": self._json_schema.get("required", [])}
        if "$defs" in self._json_schema:
            parameters["$defs"] = self._json_schema["$defs"]
        function = {"name": self.name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}

    def bind(self, arguments: str | Mapping[str, Any]) -> Callable[[], Any]:
        """Return the function with the model's arguments bound to it, each converted to its parameter's type.

        `arguments` is a dict or its JSON. Raises `BadArguments` if they do not fit the signature.
        """
        from pydantic import ValidationError

        try:
            if arguments and isinstance(arguments, str):
                validated = self._arguments_model.model_validate_json(arguments)
            else:
                validated = self._arguments_model.model_validate(arguments or {})
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                path = ".".join(map(str, problem["loc"])) or "arguments"
                problems.append(f"{path}: {problem['msg']}")
            raise BadArguments("; ".join(problems)) from None

        positional = []
        keywords = {}
        for parameter, (_, value) in zip(self._parameters, validated, strict=True):
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[parameter.name] = value
        return partial(self.function, *positional, **keywords)

    def _parse_docstring(self) -> tuple[str, dict[str, str]]:
        """Return the docstring's text before its first section, and the description of each argument by name."""
        from docstring_parser import ParseError
        from docstring_parser.google import GoogleParser, Section, SectionType

        description = _FIRST_SECTION.split(self._docstring, maxsplit=1)[0].strip()
        if not self._parameters:
            return description, {}
        # The parser is given only the sections that are needed, so that a loosely written `Raises:` cannot fail it.
        parser = GoogleParser([Section(title, "param", SectionType.MULTIPLE) for title in _ARGUMENT_SECTIONS])
        try:
            # The parser dedents every line after the first, which would flatten a docstring that starts with `Args:`.
            entries = parser.parse(f"\n{self._docstring}").params
        except ParseError:  # The model can still read a malformed `Args:` section as a part of the description.
            return self._docstring, {}
        return description, {entry.arg_name: _on_one_line(entry.description or "") for entry in entries}


def _on_one_line(text: str) -> str:
    return re.sub(r"\s*\n\s*", " ", text.strip())


def _unbound_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return the parameters that the model fills in. It may neither see nor change those that `partial` has bound."""
    bound_keywords = function.keywords if isinstance(function, partial) else {}
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [
        parameter
        for parameter in inspect.signature(function, eval_str=True).parameters.values()
        if parameter.name not in bound_keywords and parameter.kind not in variadic
    ]


def _arguments_model(tool_name: str, parameters: list[inspect.Parameter]) -> "type[BaseModel]":
    """Return a pydantic model with one field for each parameter, in the same order."""
    from pydantic import ConfigDict, Field, create_model

    fields: dict[str, Any] = {}
    for number, parameter in enumerate(parameters):
        annotation = Any if parameter.annotation is parameter.empty else parameter.annotation
        default = ... if parameter.default is parameter.empty else parameter.default
        # The real name is only an alias, because pydantic reserves field names such as `schema` and `copy`.
        fields[f"field_{number}"] = (Annotated[annotation, Field(alias=parameter.name)], default)
    return create_model(tool_name, __config__=ConfigDict(extra="forbid", coerce_numbers_to_str=True), **fields)
