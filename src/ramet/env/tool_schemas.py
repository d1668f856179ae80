"""Describing a Python function to a model, and checking the arguments that the model gives it."""

import inspect
import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Annotated, Any

from ramet.errors import UserError
from ramet.files.json_values import to_jsonable

_ARGUMENTS_HEADINGS = ("Args:", "Arguments:", "Parameters:")
_OTHER_HEADINGS = ("Returns:", "Raises:", "Yields:")
_ENTRY = re.compile(r"\s+(\w+)(?: \(.*?\))?:(.*)")


class BadArguments(Exception):
    pass


def tool_schema(tool: Mapping[str, Any] | Callable[..., Any]) -> dict[str, Any]:
    """In OpenAI's form. A dict is taken to be in that form already."""
    return to_jsonable(tool) if isinstance(tool, Mapping) else FunctionTool(tool).schema


class FunctionTool:
    def __init__(self, function: Callable[..., Any]) -> None:
        from pydantic import ConfigDict, Field, PydanticUserError, create_model  # most workers never need it

        named = function.func if isinstance(function, partial) else function
        self.function = function
        self.name: str = getattr(named, "__name__", type(named).__name__)
        if not callable(function) or not self.name.isidentifier():
            raise UserError(f"A tool must be a function with a name, and {function!r} is not.")
        self._docstring = inspect.getdoc(named) or ""
        try:
            self._parameters = _open_parameters(function)
            # Fields are numbered, since pydantic keeps names such as `schema` and `copy` for itself.
            fields: dict[str, Any] = {
                f"field_{number}": (
                    Annotated[Any if p.annotation is p.empty else p.annotation, Field(alias=p.name)],
                    ... if p.default is p.empty else p.default,
                )
                for number, p in enumerate(self._parameters)
            }
            config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)
            self._model = create_model(self.name, __config__=config, **fields)
            self._json_schema = self._model.model_json_schema()
        except (NameError, ValueError, PydanticUserError) as error:
            why = str(error).partition(". ")[0]
            raise UserError(f"The parameters of the tool {self.name} cannot be described in JSON: {why}") from None

    @cached_property
    def schema(self) -> dict[str, Any]:
        description, notes = _read_docstring(self._docstring)
        properties = {
            name: {key: value for key, value in field.items() if key != "title"}
            | ({"description": notes[name]} if name in notes else {})
            for name, field in self._json_schema["properties"].items()
        }
        parameters = {"type": "object", "properties": properties, "required": self._json_schema.get("required", [])}
        if "$defs" in self._json_schema:
            parameters["$defs"] = self._json_schema["$defs"]
        function = {"name": self.name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}

    def bind(self, arguments: str | Mapping[str, Any]) -> Callable[[], Any]:
        """The call, with each argument converted to its parameter's type."""
        from pydantic import ValidationError

        arguments = arguments or {}
        validate: Any = self._model.model_validate_json if isinstance(arguments, str) else self._model.model_validate
        try:
            given = [(p, value) for p, (_, value) in zip(self._parameters, validate(arguments), strict=True)]
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, fault['loc'])) or 'arguments'}: {fault['msg']}" for fault in error.errors())
            raise BadArguments("; ".join(faults)) from None
        by_position = [value for p, value in given if p.kind is p.POSITIONAL_ONLY]
        by_name = {p.name: value for p, value in given if p.kind is not p.POSITIONAL_ONLY}
        return partial(self.function, *by_position, **by_name)


def _open_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those that the model fills in. What `functools.partial` has bound is not the model's to see or change."""
    bound = function.keywords if isinstance(function, partial) else {}
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [p for p in parameters if p.name not in bound and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The text before the first section, and the entries of a Google-style `Args:` section."""
    description: list[str] = []
    notes: dict[str, str] = {}
    heading, name, entry_indent = None, None, len(docstring)
    for line in docstring.splitlines():
        indent = len(line) - len(line.lstrip())
        if line.rstrip() in _ARGUMENTS_HEADINGS or line.startswith(_OTHER_HEADINGS):
            heading = line.rstrip()
        elif heading is None:
            description.append(line)
        elif heading in _ARGUMENTS_HEADINGS:
            if (entry := _ENTRY.fullmatch(line)) and indent <= entry_indent:
                name, entry_indent = entry[1], indent
                notes[entry[1]] = entry[2].strip()
            elif name and indent > entry_indent:
                notes[name] = f"{notes[name]} {line.strip()}".strip()
    return "\n".join(description).strip(), notes
