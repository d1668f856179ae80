"""Tools and tool calls, from the forms that datasets use to OpenAI's."""

import re
from typing import Any

from ramet.data.values import BadRow, parse_cell, short_json


def canonical_tools(value: Any) -> list[dict[str, Any]]:
    """Each is {"type": "function", "function": {"name", "description", "parameters"}}."""
    tools = []
    for tool in _objects(value, "the tools"):
        outer, function = _unwrap(tool, "tool")
        _rename(function, ("input_schema",), "parameters")
        if "parameters" in function:
            function["parameters"] = parse_cell(function["parameters"], f"the parameters of {function['name']}")
        # Templates print a tool as JSON, so the order of its keys decides the tokens.
        first = {key: function.pop(key, None) for key in ("name", "description", "parameters")}
        function = {key: item for key, item in first.items() if item is not None} | function
        tools.append({"type": "function", "function": function} | outer)
    return tools


def canonical_calls(value: Any) -> list[dict[str, Any]]:
    """Each is {"id" (if it has one), "type": "function", "function": {"name", "arguments": a dict}}."""
    calls = []
    for call in _objects(value, "the tool calls"):
        outer, function = _unwrap(call, "tool call")
        _rename(function, ("args", "parameters", "input"), "arguments")
        name, arguments = function.pop("name"), function.pop("arguments", None)
        arguments = None if arguments == "" else parse_cell(arguments, f"the arguments of {name}")
        if not isinstance(arguments, dict | None):
            raise BadRow(f"the arguments of {name} must be an object, but are {short_json(arguments)}.")
        identifier = outer.pop("id", None) or function.pop("id", None)
        calls.append(
            ({} if identifier is None else {"id": identifier})
            | {"type": "function", "function": {"name": name, "arguments": arguments or {}} | function}
            | outer
        )
    return calls


def are_listed_in(tools: list[dict[str, Any]], text: str) -> bool:
    """Tell whether a system prompt already spells out each tool's definition, as those of Hermes data do."""
    names = (re.escape(tool["function"]["name"]) for tool in tools)
    return all(re.search(rf"""["']name["']\s*:\s*["']{name}["']""", text) for name in names) and "parameters" in text


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    """A list or one object, in which the whole or each item may be a string of JSON."""
    value = None if value == "" else parse_cell(value, what)
    if value is None:
        return []
    items = [parse_cell(item, what) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{what} must be a list of objects, but are {short_json(value)}.")
    return items


def _unwrap(item: dict[str, Any], what: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """The fields around the function, and the function's own. Without a wrapper, all are its own."""
    fields = dict(item)
    kind, wrapped = fields.pop("type", None), parse_cell(fields.pop("function", None), f"a {what}'s function")
    if kind not in (None, "function", "tool_call", "tool_use"):
        raise BadRow(f"a {what} has the type {short_json(kind)}. Only functions are supported.")
    outer, function = ({}, fields) if wrapped is None else (fields, wrapped)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(f'a {what} needs a "name", but is {short_json(item)}.')
    return outer, dict(function)


def _rename(fields: dict[str, Any], others: tuple[str, ...], name: str) -> None:
    for other in others:
        if other in fields and fields.get(name) is None:
            fields[name] = fields.pop(other)
