"""What a model wrote, as an assistant message in OpenAI's form."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ramet.chat.messages import reasoning_of
from ramet.chat.template import decode
from ramet.chat.template_traits import SAMPLE_CALL, TemplateTraits
from ramet.chat.tool_parsers import FORMATS, Call, CallFormat, Untyped, typed
from ramet.errors import UserError
from ramet.rollouts import Message

TOOL_PARSER_KEY = "tool_parser"
"""The key in the tokenizer's config file."""
_REASONING_TAGS = (
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<|channel>thought", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
)
_PROMPT_END = 32  # tokens: enough to hold an opening tag
_MOST_TAGS_IN_ARGUMENTS = 8
_TAG_START, _LONGEST_TAG = re.compile(r"[<\[{]|\bto="), 48


@dataclass
class _Parts:
    content: str = ""
    reasoning: str = ""
    calls: list[tuple[str, str]] = field(default_factory=list)
    """Names, and arguments as JSON."""
    errors: list[str] = field(default_factory=list)


class ReplyParser:
    """Reads calls one at a time. transformers' parser gives up on a whole reply for one bad call."""

    def __init__(self, tokenizer: Any, dialect: TemplateTraits) -> None:
        self._tokenizer = tokenizer
        self.reasoning_tags = next((tags for tags in _REASONING_TAGS if tags[0] in dialect.markup), None)
        self._format = self._named_format() or self._format_that_reads(dialect.written_call)
        self._response_template = None if self._format else getattr(tokenizer, "response_template", None)
        if not (self._format or self._response_template or dialect.written_call):
            # A template may ask for calls in a format, and leave the writing of them to the content.
            self._format = next((one for one in FORMATS.values() if re.search(one.opening, dialect.markup)), None)

    @property
    def reads_calls(self) -> bool:
        return bool(self._format or self._response_template)

    def parse(self, prompt_ids: list[int], text: str, tools: list[Any] | None) -> tuple[Message, list[str]]:
        if self._response_template:
            parts = self._by_response_template(prompt_ids, text, tools)
        else:
            reasoning, answer = self._split_reasoning(prompt_ids, text)
            parts = self._split_calls(self._format, answer, tools) if self._format else _Parts(answer)
            parts.reasoning = reasoning.strip()
        message: Message = {"role": "assistant", "content": text if parts.content == text else parts.content.strip()}
        if parts.reasoning:
            message["reasoning_content"] = parts.reasoning
        if parts.calls:
            message["tool_calls"] = [
                {"id": _call_id(prompt_ids, text, n), "type": "function", "function": {"name": name, "arguments": args}}
                for n, (name, args) in enumerate(parts.calls)
            ]
        return message, parts.errors

    def parse_partial(self, prompt_ids: list[int], text: str, tools: list[Any] | None) -> Message:
        if self._response_template:
            return {}
        end = len(text)
        while (self.reasoning_tags or self._format) and (
            tag := _TAG_START.search(text, max(0, end - _LONGEST_TAG), end)
        ):
            end = tag.start()
        if self._format and (call := re.search(self._format.opening, text)):
            end = min(end, call.start())
        return self.parse(prompt_ids, text[:end].rstrip(), tools)[0]

    def _named_format(self) -> CallFormat | None:
        name = self._tokenizer.init_kwargs.get(TOOL_PARSER_KEY)
        if name is not None and name not in FORMATS:
            raise UserError(
                f"The tokenizer of {self._tokenizer.name_or_path} names the tool parser {name!r}. "
                f"Set renderer.tool_parser to one of: {', '.join(FORMATS)}."
            )
        return FORMATS.get(name)

    def _format_that_reads(self, written_call: str) -> CallFormat | None:
        expected = [(SAMPLE_CALL["name"], json.dumps(SAMPLE_CALL["arguments"]))]
        readers = (one for one in FORMATS.values() if self._split_calls(one, written_call, [{}]).calls == expected)
        return next(readers, None)

    def _split_reasoning(self, prompt_ids: list[int], text: str) -> tuple[str, str]:
        if self.reasoning_tags is None:
            return "", text
        opening, closing = self.reasoning_tags
        if not text.lstrip().startswith(opening) and not self._prompt_end(prompt_ids).rstrip().endswith(opening):
            return "", text
        reasoning, _, answer = text.lstrip().removeprefix(opening).partition(closing)
        return reasoning, answer

    def _prompt_end(self, prompt_ids: list[int]) -> str:
        return decode(self._tokenizer, prompt_ids[-_PROMPT_END:])

    def _split_calls(self, form: CallFormat, text: str, tools: list[Any] | None) -> _Parts:
        """A call that cannot be read stays in the content, as it was written."""
        if form.needs_tools and not tools:
            return _Parts(text)
        parts, place, openings = _Parts(), 0, re.compile(form.opening)
        while place < len(text) and (opening := openings.search(text, place)):
            parts.content += re.sub(form.wrappers, "", text[place : opening.start()])
            place, calls, error = self._read_call(form, text, opening.end(), tools)
            parts.calls += calls
            if error:
                parts.content += text[opening.start() : place]
                parts.errors.append(f"A tool call could not be read: {error}.")
        parts.content += re.sub(form.wrappers, "", text[place:])
        return parts

    def _read_call(
        self, form: CallFormat, text: str, start: int, tools: list[Any] | None
    ) -> tuple[int, list[tuple[str, str]], str]:
        """Where it ends, and either its calls or what is wrong."""
        ends = re.compile(rf"{form.closing}|(?!\A)(?={form.opening})|\Z").finditer(text, start)
        failures = []
        for end in islice(ends, _MOST_TAGS_IN_ARGUMENTS if form.quotes_strings else 1):
            try:
                if form.needs_closing and not end[0]:
                    raise ValueError("it has no closing tag")
                calls = form.read(text[start : end.start()], self._tokenizer)
                return end.end(), [_as_json(call, tools) for call in calls], ""
            except (ValueError, TypeError) as error:
                failures.append((end.end(), str(error)))
            except RecursionError:
                failures.append((end.end(), "it is nested too deeply"))
        return failures[0][0], [], failures[0][1]

    def _by_response_template(self, prompt_ids: list[int], text: str, tools: list[Any] | None) -> _Parts:
        try:
            prefix = decode(self._tokenizer, prompt_ids)
            found = self._tokenizer.parse_response(text, self._response_template, prefix=prefix, tools=tools)
            functions = [call.get("function", call) for call in found.get("tool_calls") or []]
            calls = [_as_json((function["name"], function.get("arguments")), tools) for function in functions]
        except Exception as error:  # the template is the model maker's, and its parser may raise anything
            return _Parts(text, errors=[f"The reply could not be read: {error}"])
        content, reasoning = found.get("content") or "", reasoning_of(found)
        return _Parts(content, reasoning, calls) if content or reasoning or calls else _Parts(text)


def _as_json(call: Call, tools: list[Any] | None) -> tuple[str, str]:
    name, arguments = call[0], {} if call[1] is None else call[1]
    if not isinstance(arguments, dict):
        raise ValueError("its arguments must be a JSON object")
    schemas = _argument_schemas(name, tools)
    values = {key: typed(v, schemas.get(key)) if isinstance(v, Untyped) else v for key, v in arguments.items()}
    try:
        text = json.dumps(values, ensure_ascii=False, allow_nan=False)
        (name + text).encode()  # half a surrogate pair would break the tokenizer
    except ValueError:
        raise ValueError("it holds a number that is not finite, or an escape that is no character") from None
    return name, text


def _argument_schemas(name: str, tools: list[Any] | None) -> dict[str, Any]:
    for tool in tools or []:
        try:
            if (function := tool.get("function", tool))["name"] == name:
                return dict(function["parameters"]["properties"])
        except (AttributeError, KeyError, TypeError, ValueError):
            continue
    return {}


def _call_id(prompt_ids: list[int], text: str, number: int) -> str:
    """Nine letters and digits, which Mistral's templates insist on."""
    return hashlib.blake2b(repr((prompt_ids, text, number)).encode()).hexdigest()[:9]
