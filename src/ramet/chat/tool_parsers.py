"""The ways in which families of models write a tool call."""

import ast
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

FormatName = Literal["hermes", "qwen3_xml", "glm", "deepseek", "dsml", "gpt_oss", "gemma", "mistral", "lfm", "llama3"]
Call = tuple[str, Any]
"""A tool's name, and the arguments."""


class Untyped(str):
    """A value written without quotes, so that only the tool's schema tells `7` from `"7"`."""


@dataclass(frozen=True)
class CallFormat:
    opening: str
    closing: str
    """Both are patterns. A call also ends where the next one opens, and with the reply."""
    read: Callable[[str, Any], list[Call]]
    """From the text between them and the tokenizer. A `ValueError` tells the model what is wrong."""
    wrappers: str = "(?!)"
    """Markup around calls and answers that says nothing itself."""
    quotes_strings: bool = True
    """If so, a closing tag inside an argument can be told from the real one."""
    needs_closing: bool = False
    """A call that was cut off would look whole."""
    needs_tools: bool = False
    """There is no tag, so with no tool on offer the same text is an answer."""


_NAME = r"[^\s<>\[\]{}\"]+"
_BAR, _SPACE = "\N{FULLWIDTH VERTICAL LINE}", "\N{LOWER ONE EIGHTH BLOCK}"
_DSML = f"{_BAR}DSML{_BAR} ?"


def _deepseek_tag(words: str) -> str:
    return f"<{_BAR}{words.replace(' ', _SPACE)}{_BAR}>"


def _json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # models put raw line breaks in strings
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _whole(pattern: str, body: str, shape: str) -> re.Match[str]:
    if match := re.fullmatch(pattern, body.strip(), re.DOTALL):
        return match
    raise ValueError(f"it must have the form {shape}")


def _each(pattern: str, body: str, shape: str) -> Iterator[re.Match[str]]:
    """Matches that cover the body, with only white space between them."""
    body, place, padded = body.strip(), 0, re.compile(rf"{pattern}\s*", re.DOTALL)
    while place < len(body):
        if not (match := padded.match(body, place)):
            raise ValueError(f"each argument must have the form {shape}")
        yield match
        place = match.end()


def _json_calls(body: str, tokenizer: Any) -> list[Call]:
    found, calls = _json(body), []
    for call in found if found and isinstance(found, list) else [found]:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
            raise ValueError('it must be a JSON object with a "name" and "arguments"')
        key = "parameters" if "parameters" in call and "arguments" not in call else "arguments"
        if stray := sorted(call.keys() - {"name", key, "id", "type"}):
            raise ValueError(f'"{stray[0]}" must go inside "{key}"')
        arguments = call.get(key)
        calls.append((call["name"], _json(arguments) if isinstance(arguments, str) else arguments))
    return calls


def _xml_call(body: str, tokenizer: Any) -> list[Call]:
    name, rest = _whole(f"<function=({_NAME})>(.*)</function>", body, "<function=NAME>...</function>").groups()
    found = _each(r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>", rest, "<parameter=KEY>VALUE</parameter>")
    return [(name, {match[1]: Untyped(match[2]) for match in found})]


def _glm_call(body: str, tokenizer: Any) -> list[Call]:
    shape = "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"
    name, rest = _whole(rf"({_NAME})\s*(<.*|)", body, f"NAME{shape}").groups()
    found = _each(r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", rest, shape)
    return [(name, {match[1].strip(): Untyped(match[2]) for match in found})]


def _deepseek_call(body: str, tokenizer: Any) -> list[Call]:
    separator = _deepseek_tag("tool sep")
    fenced = re.fullmatch(rf"function{separator}({_NAME})\s*```(?:json)?(.*)```", body.strip(), re.DOTALL)
    match = fenced or _whole(f"({_NAME}){separator}(.*)", body, f"NAME{separator}JSON")
    return [(match[1], _json(match[2]))]


def _dsml_call(body: str, tokenizer: Any) -> list[Call]:
    name, rest = _whole(f'name="({_NAME})">(.*)', body, 'invoke name="NAME"').groups()
    pattern = f'<{_DSML}parameter name="([^"]+)" string="(true|false)">(.*?)</{_DSML}parameter>'
    found = _each(pattern, rest, 'parameter name="KEY" string="true|false"')
    return [(name, {match[1]: match[3] if match[2] == "true" else _json(match[3]) for match in found})]


def _harmony_call(body: str, tokenizer: Any) -> list[Call]:
    match = _whole(rf"(?:functions\.)?({_NAME}).*?<\|message\|>(.*)", body, "to=functions.NAME<|message|>JSON")
    return [(match[1], _json(match[2]))]


def _mistral_calls(body: str, tokenizer: Any) -> list[Call]:
    if body.lstrip().startswith("["):
        return _json_calls(body, tokenizer)
    match = _whole(rf"({_NAME})(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", body, "NAME[ARGS]JSON")
    return [(match[1], _json(match[2]))]


def _gemma_call(body: str, tokenizer: Any) -> list[Call]:
    quote = '<|"|>'
    shape = f"call:NAME{{KEY:{quote}TEXT{quote},KEY:NUMBER}}"
    name, arguments = _whole(rf"call:({_NAME})(\{{.*)", body, shape).groups()
    options = {"unquoted_keys": True, "string_delims": [[quote, quote]]}
    return [(name, _by_transformers(tokenizer, arguments, shape, content="json", content_args=options))]


def _python_calls(body: str, tokenizer: Any) -> list[Call]:
    calls = _by_transformers(tokenizer, body, "[NAME(KEY=VALUE)]", content="python-call-list")
    return [(call["name"], call["arguments"]) for call in calls]


def _by_transformers(tokenizer: Any, text: str, shape: str, **field: Any) -> Any:
    try:
        return tokenizer.parse_response(text, {"start_anchor": "\0", "fields": {"value": field}}, prefix="")["value"]
    except (ValueError, KeyError, TypeError, SyntaxError):
        raise ValueError(f"it must have the form {shape}") from None


_HARMONY_START = r"(?:<\|start\|>assistant)?"
FORMATS: dict[FormatName, CallFormat] = {
    "hermes": CallFormat("<tool_call>", "</tool_call>", _json_calls),
    "qwen3_xml": CallFormat("<tool_call>", "</tool_call>", _xml_call, quotes_strings=False),
    "glm": CallFormat("<tool_call>", "</tool_call>", _glm_call, quotes_strings=False, needs_closing=True),
    "deepseek": CallFormat(
        _deepseek_tag("tool call begin"),
        _deepseek_tag("tool call end"),
        _deepseek_call,
        wrappers=_deepseek_tag("tool calls (?:begin|end)"),
    ),
    "dsml": CallFormat(
        f"<{_DSML}invoke ",
        f"</{_DSML}invoke>",
        _dsml_call,
        wrappers=rf"</?{_DSML}\w*calls>",
        quotes_strings=False,
        needs_closing=True,
    ),
    "gpt_oss": CallFormat(
        rf"{_HARMONY_START}(?:<\|channel\|>\w+)? to=(?=[^\n]{{1,160}}?<\|message\|>)",
        r"<\|(?:call|end)\|>",
        _harmony_call,
        wrappers=rf"{_HARMONY_START}<\|channel\|>(?:final|commentary)<\|message\|>|<\|end\|>",
    ),
    "gemma": CallFormat(r"<\|tool_call>", r"<tool_call\|>", _gemma_call),
    "mistral": CallFormat(r"\[TOOL_CALLS\]", "(?!)", _mistral_calls),
    "lfm": CallFormat(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _python_calls),
    "llama3": CallFormat(
        r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*(?:"type":\s*"function",\s*)?"name"\s*:)',
        "(?!)",
        _json_calls,
        needs_tools=True,
    ),
}


def typed(value: Untyped, schema: Any) -> Any:
    """Text where the schema allows a string. Otherwise the JSON or Python value that it spells, if any."""
    types = _types(schema)
    if "string" in types and not ("null" in types and value in ("null", "None")):
        return str(value)
    for read in (json.loads, ast.literal_eval):
        try:
            return json.loads(json.dumps(read(value.strip()), allow_nan=False))
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
    return str(value)


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    own, options = schema.get("type"), schema.get("anyOf") or schema.get("oneOf") or []
    return (own if isinstance(own, list) else [own]) + [kind for option in options for kind in _types(option)]
