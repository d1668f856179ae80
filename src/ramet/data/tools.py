"""Converts tool definitions and tool calls, from the many forms that datasets use, to OpenAI's form.

Chat templates print both as JSON, so even the order of the keys decides which tokens are trained. The functions here
put the standard keys in a fixed order, and keep any other keys after them.
"""

import re
from typing import Any

from ramet.data.values import BadRow, parse_cell, short_json


def canonical_tools(value: Any) -> list[dict[str, Any]]:
    """Return each tool as `{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`."""
    tools = []
    for tool in _as_objects(value, "the tools"):
        wrapper_fields, fields = _unwrap_function(tool, "tool")
        _rename_key(fields, ("input_schema",), "parameters")
        if "parameters" in fields:
            fields["parameters"] = parse_cell(fields["parameters"], f"the parameters of {fields['name']}")
        function = {}
        for key in ("name", "description", "parameters"):
            item = fields.pop(key, None)
            if item is not None:
                function[key] = item
        tools.append({"type": "function", "function": function | fields} | wrapper_fields)
    return tools


def canonical_calls(value: Any) -> list[dict[str, Any]]:
    """Return each call as `{"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}`.

    A call that came without an id has no `id` key.
    """
    calls = []
    for call in _as_objects(value, "the tool calls"):
        wrapper_fields, fields = _unwrap_function(call, "tool call")
        _rename_key(fields, ("args", "parameters", "input"), "arguments")
        name = fields.pop("name")
        arguments = _parse_optional(fields.pop("arguments", None), f"the arguments of {name}")
        if not isinstance(arguments, dict | None):
            raise BadRow(f"the arguments of {name} must be an object, but are {short_json(arguments)}.")
        call_id = wrapper_fields.pop("id", None) or fields.pop("id", None)

        canonical: dict[str, Any] = {} if call_id is None else {"id": call_id}
        canonical["type"] = "function"
        canonical["function"] = {"name": name, "arguments": arguments or {}} | fields
        calls.append(canonical | wrapper_fields)
    return calls


def are_listed_in(tools: list[dict[str, Any]], text: str) -> bool:
    """Tell whether a system prompt already spells out each tool's definition, as it does in the Hermes datasets."""
    names = [re.escape(tool["function"]["name"]) for tool in tools]
    has_every_name = all(re.search(rf"""["']name["']\s*:\s*["']{name}["']""", text) for name in names)
    return has_every_name and "parameters" in text


def _parse_optional(value: Any, subject: str) -> Any:
    """Parse a cell as `parse_cell` does, but take an empty string for None."""
    return None if value == "" else parse_cell(value, subject)


def _as_objects(value: Any, subject: str) -> list[dict[str, Any]]:
    """Return a list of objects, given a list or a single object. The whole, or each item, may be a string of JSON."""
    value = _parse_optional(value, subject)
    if value is None:
        return []
    items = [parse_cell(item, subject) for item in value] if isinstance(value, list) else [value]
    if not all(isinstance(item, dict) for item in items):
        raise BadRow(f"{subject} must be a list of objects, but are {short_json(value)}.")
    return items


def _unwrap_function(item: dict[str, Any], noun: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Split a tool or a call into the extra fields of its `{"function": ...}` wrapper, and the function's fields."""
    fields = dict(item)
    item_type = fields.pop("type", None)
    function = parse_cell(fields.pop("function", None), f"a {noun}'s function")
    if item_type not in (None, "function", "tool_call", "tool_use"):
        raise BadRow(f"a {noun} has the type {short_json(item_type)}. Only functions are supported.")
    wrapper_fields = fields
    if function is None:  # There is no wrapper, so all the fields are the function's.
        function = fields
        wrapper_fields = {}
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise BadRow(f'a {noun} needs a "name", but is {short_json(item)}.')
    return wrapper_fields, dict(function)


def _rename_key(fields: dict[str, Any], synonyms: tuple[str, ...], name: str) -> None:
    """Move the value of a synonym to the key `name`, unless that key already has a value."""
    for synonym in synonyms:
        if synonym in fields and fields.get(name) is None:
            fields[name] = fields.pop(synonym)
