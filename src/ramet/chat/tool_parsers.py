"""The formats in which the families of models write a tool call, and a parser for each.

A `ToolParser` knows the tags around one call, and how to read the *body* between them. `reply_parser` picks the one
that fits a model's chat template, and uses it to find the calls in a reply. To support another format, write a function
that reads its body, and add it to `TOOL_PARSERS` and `ToolParserName`.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

ToolParserName = Literal[
    "hermes", "qwen3_xml", "glm", "deepseek", "dsml", "gpt_oss", "gemma", "mistral", "lfm", "llama3"
]

_NEVER_MATCHES = "(?!)"
_TOOL_NAME = r"[^\s<>\[\]{}\"]+"
# DeepSeek's special tokens have these two characters in place of "|" and " ".
_DEEPSEEK_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_DEEPSEEK_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_DSML = f"{_DEEPSEEK_BAR}DSML{_DEEPSEEK_BAR} ?"
_HARMONY_START = r"(?:<\|start\|>assistant)?"


class ToolCall(NamedTuple):
    """A call as the model wrote it."""

    name: str
    arguments: Any
    """A dict, if the call is well formed. `reply_parser` checks that."""


class UnquotedValue(str):
    """An argument that a format writes without quotes, so that only the tool's schema tells `7` from `"7"`."""


@dataclass(frozen=True)
class ToolParser:
    """One format of tool calls."""

    opening: str
    """A regular expression for what opens a call."""
    closing: str
    """A regular expression for what closes a call. A call also ends where the next one opens, and with the reply."""
    parse_body: Callable[[str, Any], list[ToolCall]]
    """Reads the calls in a body, given the tokenizer too. Its `ValueError` says, for the model, what is wrong."""
    wrappers: str = _NEVER_MATCHES
    """A regular expression for markup around the calls and the answer, which is dropped from the content."""
    quotes_strings: bool = True
    """Whether strings are quoted, so that a closing tag inside an argument can be told from the real one."""
    needs_closing: bool = False
    """Whether a call without its closing tag is an error, because a call that was cut off would look complete."""
    needs_tools: bool = False
    """Whether calls are parsed only if tools were offered, because no tag sets them apart from an answer in JSON."""


def _parse_json_calls(body: str, tokenizer: Any) -> list[ToolCall]:
    """Read `{"name": "f", "arguments": {...}}`, or a list of such objects."""
    parsed = _load_json(body)
    objects = parsed if parsed and isinstance(parsed, list) else [parsed]
    calls = []
    for call in objects:
        if not isinstance(call, dict) or not isinstance(call.get("name"), str) or not call["name"]:
            raise ValueError('it must be a JSON object with a "name" and "arguments"')
        arguments_key = "parameters" if "parameters" in call and "arguments" not in call else "arguments"
        stray_keys = call.keys() - {"name", arguments_key, "id", "type"}
        if stray_keys:
            raise ValueError(f'"{min(stray_keys)}" must go inside "{arguments_key}"')
        arguments = call.get(arguments_key)
        if isinstance(arguments, str):
            arguments = _load_json(arguments)
        calls.append(ToolCall(call["name"], arguments))
    return calls


def _parse_qwen3_xml_call(body: str, tokenizer: Any) -> list[ToolCall]:
    """Read `<function=f><parameter=a>1</parameter></function>`."""
    name, rest = _match_body(f"<function=({_TOOL_NAME})>(.*)</function>", body, "<function=NAME>...</function>")
    pattern = r"<parameter=([^<>\n]+)>\n?(.*?)\n?</parameter>"
    arguments = _match_arguments(pattern, rest, "<parameter=KEY>VALUE</parameter>")
    return [ToolCall(name, {key: UnquotedValue(value) for key, value in arguments})]


def _parse_glm_call(body: str, tokenizer: Any) -> list[ToolCall]:
    """Read `f<arg_key>a</arg_key><arg_value>1</arg_value>`."""
    expected = "<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>"
    name, rest = _match_body(rf"({_TOOL_NAME})\s*(<.*|)", body, f"NAME{expected}")
    arguments = _match_arguments(r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)</arg_value>", rest, expected)
    return [ToolCall(name, {key.strip(): UnquotedValue(value) for key, value in arguments})]


def _parse_deepseek_call(body: str, tokenizer: Any) -> list[ToolCall]:
    """Read a name, DeepSeek's separator token and JSON. An older form has the JSON in a code fence."""
    separator = _deepseek_token("tool sep")
    fenced = re.fullmatch(rf"function{separator}({_TOOL_NAME})\s*```(?:json)?(.*)```", body.strip(), re.DOTALL)
    if fenced:
        name, arguments = fenced.groups()
    else:
        name, arguments = _match_body(f"({_TOOL_NAME}){separator}(.*)", body, f"NAME{separator}JSON")
    return [ToolCall(name, _load_json(arguments))]


def _parse_dsml_call(body: str, tokenizer: Any) -> list[ToolCall]:
    """Read the rest of a DSML `invoke` tag, and its `parameter` tags, each of which says whether it is a string."""
    name, rest = _match_body(f'name="({_TOOL_NAME})">(.*)', body, 'invoke name="NAME"')
    pattern = f'<{_DSML}parameter name="([^"]+)" string="(true|false)">(.*?)</{_DSML}parameter>'
    arguments = {}
    for key, is_string, value in _match_arguments(pattern, rest, 'parameter name="KEY" string="true|false"'):
        arguments[key] = value if is_string == "true" else _load_json(value)
    return [ToolCall(name, arguments)]


def _parse_harmony_call(body: str, tokenizer: Any) -> list[ToolCall]:
    """Read `functions.f<|channel|>commentary<|message|>{...}`, which follows `to=` in gpt-oss's Harmony format."""
    pattern = rf"(?:functions\.)?({_TOOL_NAME}).*?<\|message\|>(.*)"
    name, arguments = _match_body(pattern, body, "to=functions.NAME<|message|>JSON")
    return [ToolCall(name, _load_json(arguments))]


def _parse_mistral_calls(body: str, tokenizer: Any) -> list[ToolCall]:
    """Read `f[ARGS]{...}`, or a JSON list of calls."""
    if body.lstrip().startswith("["):
        return _parse_json_calls(body, tokenizer)
    name, arguments = _match_body(rf"({_TOOL_NAME})(?:\[CALL_ID\]\w*)?\[ARGS\](.*)", body, "NAME[ARGS]JSON")
    return [ToolCall(name, _load_json(arguments))]


def _parse_gemma_call(body: str, tokenizer: Any) -> list[ToolCall]:
    """Read `call:f{a:1}`, which is like JSON with bare keys and a special token for the quotes."""
    quote = '<|"|>'
    expected = f"call:NAME{{KEY:{quote}TEXT{quote},KEY:NUMBER}}"
    name, text = _match_body(rf"call:({_TOOL_NAME})(\{{.*)", body, expected)
    options = {"unquoted_keys": True, "string_delims": [[quote, quote]]}
    arguments = _parse_with_transformers(tokenizer, text, expected, content="json", content_args=options)
    return [ToolCall(name, arguments)]


def _parse_python_calls(body: str, tokenizer: Any) -> list[ToolCall]:
    """Read `[f(a=1), g()]`."""
    calls = _parse_with_transformers(tokenizer, body, "[NAME(KEY=VALUE)]", content="python-call-list")
    return [ToolCall(call["name"], call["arguments"]) for call in calls]


def _deepseek_token(words: str) -> str:
    return f"<{_DEEPSEEK_BAR}{words.replace(' ', _DEEPSEEK_SPACE)}{_DEEPSEEK_BAR}>"


def _load_json(text: str) -> Any:
    try:
        return json.loads(text, strict=False)  # Models put raw line breaks in strings.
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not valid JSON ({error})") from None


def _match_body(pattern: str, body: str, expected: str) -> tuple[str, ...]:
    """Return the groups of a pattern that must match a whole body. `expected` shows the right form in the error."""
    match = re.fullmatch(pattern, body.strip(), re.DOTALL)
    if match is None:
        raise ValueError(f"it must have the form {expected}")
    return match.groups()


def _match_arguments(pattern: str, text: str, expected: str) -> Iterator[tuple[str, ...]]:
    """Yield the groups of each match of a pattern. The matches must cover the text, apart from white space."""
    text = text.strip()
    argument_pattern = re.compile(rf"{pattern}\s*", re.DOTALL)
    position = 0
    while position < len(text):
        match = argument_pattern.match(text, position)
        if match is None:
            raise ValueError(f"each argument must have the form {expected}")
        yield match.groups()
        position = match.end()


def _parse_with_transformers(tokenizer: Any, text: str, expected: str, **field: Any) -> Any:
    """Parse a text with one of transformers' content parsers, through a response template that has just one field."""
    response_template = {"start_anchor": "\0", "fields": {"value": field}}
    try:
        return tokenizer.parse_response(text, response_template, prefix="")["value"]
    except (ValueError, KeyError, TypeError, SyntaxError):
        raise ValueError(f"it must have the form {expected}") from None


TOOL_PARSERS: dict[ToolParserName, ToolParser] = {
    "hermes": ToolParser("<tool_call>", "</tool_call>", _parse_json_calls),
    "qwen3_xml": ToolParser("<tool_call>", "</tool_call>", _parse_qwen3_xml_call, quotes_strings=False),
    "glm": ToolParser("<tool_call>", "</tool_call>", _parse_glm_call, quotes_strings=False, needs_closing=True),
    "deepseek": ToolParser(
        _deepseek_token("tool call begin"),
        _deepseek_token("tool call end"),
        _parse_deepseek_call,
        wrappers=_deepseek_token("tool calls (?:begin|end)"),
    ),
    "dsml": ToolParser(
        f"<{_DSML}invoke ",
        f"</{_DSML}invoke>",
        _parse_dsml_call,
        wrappers=rf"</?{_DSML}\w*calls>",
        quotes_strings=False,
        needs_closing=True,
    ),
    "gpt_oss": ToolParser(
        rf"{_HARMONY_START}(?:<\|channel\|>\w+)? to=(?=[^\n]{{1,160}}?<\|message\|>)",
        r"<\|(?:call|end)\|>",
        _parse_harmony_call,
        wrappers=rf"{_HARMONY_START}<\|channel\|>(?:final|commentary)<\|message\|>|<\|end\|>",
    ),
    "gemma": ToolParser(r"<\|tool_call>", r"<tool_call\|>", _parse_gemma_call),
    "mistral": ToolParser(r"\[TOOL_CALLS\]", _NEVER_MATCHES, _parse_mistral_calls),
    "lfm": ToolParser(r"<\|tool_call_start\|>", r"<\|tool_call_end\|>", _parse_python_calls),
    "llama3": ToolParser(
        r'\A\s*(?:<\|python_tag\|>)?(?=\{\s*(?:"type":\s*"function",\s*)?"name"\s*:)',
        _NEVER_MATCHES,
        _parse_json_calls,
        needs_tools=True,
    ),
}
"""The parsers by the name that `renderer.tool_parser` takes. They are tried on a template in this order."""


def convert_unquoted(value: UnquotedValue, schema: Any) -> Any:
    """Return an unquoted argument as text if its JSON schema allows a string, and else as the value that it spells.

    The value may be spelt in JSON or in Python. Text that spells no value stays text.
    """
    types = _allowed_types(schema)
    is_null = "null" in types and value in ("null", "None")
    if "string" in types and not is_null:
        return str(value)
    for parse in (json.loads, ast.literal_eval):
        try:
            # The round trip refuses what JSON cannot hold, such as a set or NaN.
            return json.loads(json.dumps(parse(value.strip()), allow_nan=False))
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
    return str(value)


def _allowed_types(schema: Any) -> list[Any]:
    """Return the names of the types that a JSON schema allows."""
    if not isinstance(schema, dict):
        return []
    declared = schema.get("type")
    types = list(declared) if isinstance(declared, list) else [declared]
    for alternative in schema.get("anyOf") or schema.get("oneOf") or []:
        types += _allowed_types(alternative)
    return types
