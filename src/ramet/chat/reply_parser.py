"""Parses the text that a model wrote into an assistant message in OpenAI's format.

A reply is split into its reasoning, its tool calls, and the content that remains. The tags of the reasoning and the
format of the calls (see `tool_parsers`) are chosen from what the chat template writes. `Renderer` holds the parser.
"""

import hashlib
import json
import re
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from ramet.chat.messages import reasoning_of
from ramet.chat.template import decode
from ramet.chat.template_traits import SAMPLE_CALL, TemplateTraits
from ramet.chat.tool_parsers import TOOL_PARSERS, ToolCall, ToolParser, UnquotedValue, convert_unquoted
from ramet.errors import UserError
from ramet.rollouts import Message


class ReasoningTags(NamedTuple):
    """The tags between which a model writes its reasoning."""

    opening: str
    closing: str


TOOL_PARSER_KEY = "tool_parser"
"""The key in the tokenizer's config file under which `renderer.tool_parser` is saved."""
_KNOWN_REASONING_TAGS = (
    ReasoningTags("<think>", "</think>"),
    ReasoningTags("[THINK]", "[/THINK]"),
    ReasoningTags("<|channel>thought", "<channel|>"),
    ReasoningTags("<|channel|>analysis<|message|>", "<|end|>"),
)
_PROMPT_TAIL_TOKENS = 32
"""The end of a prompt is searched for a tag that opens reasoning. This many tokens are enough to hold one."""
_MAX_CALL_ENDS_TRIED = 8
"""A closing tag may be inside a quoted argument, so this many possible ends of a call are tried."""
_TAG_START = re.compile(r"[<\[{]|\bto=")
"""Matches the first characters of a reasoning tag or a tool call, in any of the known formats."""
_MAX_TAG_LENGTH = 48
"""While a reply streams, a `_TAG_START` within this many characters of its end is held back."""

_Function = dict[str, str]
"""The `function` of a tool call in OpenAI's format: its `name`, and its `arguments` as JSON text."""


@dataclass
class _ReplyParts:
    """A reply, taken apart."""

    content: str = ""
    reasoning: str = ""
    functions: list[_Function] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


class _CallResult(NamedTuple):
    """The outcome of reading what follows one opening tag: either some calls, or an error."""

    end: int
    """The position in the reply at which the call ends."""
    functions: list[_Function]
    error: str = ""


class ReplyParser:
    """Parses the replies of one model.

    Calls are read one at a time, so that a malformed call does not hide the others. transformers' own parser gives up
    on the whole reply, and is used only for a model whose format no `ToolParser` fits.
    """

    def __init__(self, tokenizer: Any, traits: TemplateTraits) -> None:
        self._tokenizer = tokenizer
        self.reasoning_tags = next((tags for tags in _KNOWN_REASONING_TAGS if tags.opening in traits.known_text), None)
        self._tool_parser = self._configured_tool_parser() or self._tool_parser_that_reads(traits.sample_call_text)
        self._response_template = None if self._tool_parser else getattr(tokenizer, "response_template", None)
        if not (self._tool_parser or self._response_template or traits.sample_call_text):
            # A template that writes no calls may still ask the model for a format in its instructions.
            mentioned = (parser for parser in TOOL_PARSERS.values() if re.search(parser.opening, traits.known_text))
            self._tool_parser = next(mentioned, None)

    @property
    def can_parse_calls(self) -> bool:
        """Whether the format in which this model writes tool calls is known."""
        return bool(self._tool_parser or self._response_template)

    def parse(self, prompt_ids: list[int], text: str, tools: list[Any] | None) -> tuple[Message, list[str]]:
        """Return the assistant's message, and an error for each malformed call, which stays in the content."""
        if self._response_template:
            parts = self._parse_with_response_template(prompt_ids, text, tools)
        else:
            reasoning, answer = self._split_reasoning(prompt_ids, text)
            parts = self._split_calls(self._tool_parser, answer, tools) if self._tool_parser else _ReplyParts(answer)
            parts.reasoning = reasoning.strip()

        # A reply that is all content keeps its white space.
        content = text if parts.content == text else parts.content.strip()
        message: Message = {"role": "assistant", "content": content}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.functions:
            message["tool_calls"] = [
                {"id": _call_id(prompt_ids, text, index), "type": "function", "function": function}
                for index, function in enumerate(parts.functions)
            ]
        return message, parts.errors

    def parse_partial(self, prompt_ids: list[int], text: str, tools: list[Any] | None) -> Message:
        """Parse an unfinished reply, and return only the content and the reasoning that no later text can change."""
        if self._response_template:
            return {}
        end = len(text)
        if self.reasoning_tags or self._tool_parser:
            end = _start_of_possible_tag(text)
        call_opening = re.search(self._tool_parser.opening, text) if self._tool_parser else None
        if call_opening:
            end = min(end, call_opening.start())
        message, _ = self.parse(prompt_ids, text[:end].rstrip(), tools)
        return message

    def _configured_tool_parser(self) -> ToolParser | None:
        """Return the parser that `renderer.tool_parser` names, or named when the model was trained."""
        name = self._tokenizer.init_kwargs.get(TOOL_PARSER_KEY)
        if name is not None and name not in TOOL_PARSERS:
            raise UserError(
                f"The tokenizer of {self._tokenizer.name_or_path} names the unknown tool parser {name!r}. "
                f"Set renderer.tool_parser to one of: {', '.join(TOOL_PARSERS)}."
            )
        return TOOL_PARSERS.get(name)

    def _tool_parser_that_reads(self, sample_call_text: str) -> ToolParser | None:
        """Return the first parser that reads `SAMPLE_CALL` back from the template's text for it."""
        expected = [{"name": SAMPLE_CALL["name"], "arguments": json.dumps(SAMPLE_CALL["arguments"])}]
        for parser in TOOL_PARSERS.values():
            # A dummy tool is offered, since some parsers read calls only then.
            if self._split_calls(parser, sample_call_text, tools=[{}]).functions == expected:
                return parser
        return None

    def _split_reasoning(self, prompt_ids: list[int], text: str) -> tuple[str, str]:
        """Return a reply's reasoning and the rest. The block must open the reply, or be opened by the prompt."""
        if self.reasoning_tags is None:
            return "", text
        opening, closing = self.reasoning_tags
        if not text.lstrip().startswith(opening):
            prompt_tail = decode(self._tokenizer, prompt_ids[-_PROMPT_TAIL_TOKENS:])
            if not prompt_tail.rstrip().endswith(opening):
                return "", text
        reasoning, _, answer = text.lstrip().removeprefix(opening).partition(closing)
        return reasoning, answer

    def _split_calls(self, parser: ToolParser, text: str, tools: list[Any] | None) -> _ReplyParts:
        """Take the tool calls out of a text. A call that cannot be read stays in the content, as it was written."""
        if parser.needs_tools and not tools:
            return _ReplyParts(text)
        parts = _ReplyParts()
        opening_pattern = re.compile(parser.opening)
        position = 0
        while position < len(text):
            opening = opening_pattern.search(text, position)
            if opening is None:
                break
            parts.content += re.sub(parser.wrappers, "", text[position : opening.start()])
            result = self._read_call(parser, text, opening.end(), tools)
            parts.functions += result.functions
            if result.error:
                parts.content += text[opening.start() : result.end]
                parts.errors.append(f"A tool call could not be read: {result.error}.")
            position = result.end
        parts.content += re.sub(parser.wrappers, "", text[position:])
        return parts

    def _read_call(self, parser: ToolParser, text: str, start: int, tools: list[Any] | None) -> _CallResult:
        """Read the call whose body begins at `start`. If no end makes it valid, report the failure at the first end."""
        # A call may end at a closing tag, where the next call opens, or with the text.
        possible_ends = re.compile(rf"{parser.closing}|(?!\A)(?={parser.opening})|\Z").finditer(text, start)
        failures = []
        for end in islice(possible_ends, _MAX_CALL_ENDS_TRIED if parser.quotes_strings else 1):
            try:
                if parser.needs_closing and not end[0]:
                    raise ValueError("it has no closing tag")
                calls = parser.parse_body(text[start : end.start()], self._tokenizer)
                return _CallResult(end.end(), [_to_function(call, tools) for call in calls])
            except (ValueError, TypeError) as error:
                failures.append(_CallResult(end.end(), [], str(error)))
            except RecursionError:
                failures.append(_CallResult(end.end(), [], "it is nested too deeply"))
        return failures[0]

    def _parse_with_response_template(self, prompt_ids: list[int], text: str, tools: list[Any] | None) -> _ReplyParts:
        """Parse a reply with transformers, by the `response_template` that came with the model's tokenizer."""
        try:
            prompt = decode(self._tokenizer, prompt_ids)
            parsed = self._tokenizer.parse_response(text, self._response_template, prefix=prompt, tools=tools)
            functions = []
            for call in parsed.get("tool_calls") or []:
                function = call.get("function", call)
                functions.append(_to_function(ToolCall(function["name"], function.get("arguments")), tools))
        except Exception as error:  # The model's makers wrote the response template, and it may raise anything.
            return _ReplyParts(text, errors=[f"The reply could not be read: {error}"])
        content = parsed.get("content") or ""
        reasoning = reasoning_of(parsed)
        if content or reasoning or functions:
            return _ReplyParts(content, reasoning, functions)
        return _ReplyParts(text)


def _start_of_possible_tag(text: str) -> int:
    """Return the position from which the end of an unfinished reply may yet turn out to be a tag."""
    end = len(text)
    while True:
        tag_start = _TAG_START.search(text, max(0, end - _MAX_TAG_LENGTH), end)
        if tag_start is None:
            return end
        end = tag_start.start()


def _to_function(call: ToolCall, tools: list[Any] | None) -> _Function:
    """Write a call's arguments as JSON text, and raise `ValueError` if they are not a valid JSON object."""
    arguments = {} if call.arguments is None else call.arguments
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be a JSON object")
    schemas = _argument_schemas(call.name, tools)
    values = {}
    for key, value in arguments.items():
        values[key] = convert_unquoted(value, schemas.get(key)) if isinstance(value, UnquotedValue) else value
    try:
        text = json.dumps(values, ensure_ascii=False, allow_nan=False)
        (call.name + text).encode()  # This fails on half a surrogate pair, which would later break the tokenizer.
    except ValueError:
        raise ValueError("it holds a number that is not finite, or an escape that is no character") from None
    return {"name": call.name, "arguments": text}


def _argument_schemas(name: str, tools: list[Any] | None) -> dict[str, Any]:
    """Return the JSON schema of each argument of the named tool, or {} if no well-formed tool has that name."""
    for tool in tools or []:
        try:
            function = tool.get("function", tool)
            if function["name"] == name:
                return dict(function["parameters"]["properties"])
        except (AttributeError, KeyError, TypeError, ValueError):
            continue
    return {}


def _call_id(prompt_ids: list[int], text: str, index: int) -> str:
    """Return a repeatable id for a reply's call. It has nine letters and digits, as Mistral's templates demand."""
    return hashlib.blake2b(repr((prompt_ids, text, index)).encode()).hexdigest()[:9]
