"""OpenAI's chat completions: reading a request, and writing its replies whole or as a stream."""

import json
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, field_validator
from pydantic_core import from_json

from ramet.files.images import image_part, image_source, is_data_url, is_image_part, is_web_url
from ramet.files.json_values import to_jsonable
from ramet.rollouts import REASONING_KEYS, TEMPLATE_FIELDS, ChatCall, Message, Reply
from ramet.web.bodies import Census, Items, event_pieces, parse_body
from ramet.web.serving import ApiError

Json = dict[str, Any]
Stops = Annotated[
    Items[Annotated[str, Field(min_length=1, max_length=256)]] | None,
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),  # One may come without its list.
]
MAX_MESSAGES = 20_000
LAST_EVENT = "data: [DONE]\n\n"

Unsupported = dict[str, tuple[list[Any], str]]
"""parameter: the values that ask for nothing, and why any other is refused"""

_NOT_CONSTRAINED = "sampling is not constrained. Ask for the format in the prompt"
_OWN_DISTRIBUTION = "tokens are drawn from the model's own distribution"

UNSUPPORTED_ON_EVERY_ROUTE: Unsupported = {
    "response_format": ([{"type": "text"}], _NOT_CONSTRAINED),
    "structured_outputs": ([], _NOT_CONSTRAINED),
    "guided_choice": ([], _NOT_CONSTRAINED),
    "guided_grammar": ([], _NOT_CONSTRAINED),
    "guided_json": ([], _NOT_CONSTRAINED),
    "guided_regex": ([], _NOT_CONSTRAINED),
    "logit_bias": ([{}], _OWN_DISTRIBUTION),
    "allowed_token_ids": ([], _OWN_DISTRIBUTION),
    "bad_words": ([[]], _OWN_DISTRIBUTION),
    "use_beam_search": ([False], _OWN_DISTRIBUTION),
    "min_tokens": ([0], _OWN_DISTRIBUTION),
    "thinking_token_budget": ([-1], "only the length of the whole reply can be limited"),
    "truncate_prompt_tokens": ([], "a prompt is never cut. Shorten it"),
    "include_stop_str_in_output": ([False], "a reply ends before its stop string"),
    "prompt_embeds": ([], "a prompt is text or token ids"),
}

_UNSUPPORTED: Unsupported = UNSUPPORTED_ON_EVERY_ROUTE | {
    "tool_choice": (["auto", "none"], 'a call cannot be forced. Use "auto" or "none"'),
    "top_logprobs": ([0], "only the sampled token's log-probability is kept"),
    "functions": ([[]], "use tools"),
    "function_call": (["auto", "none"], "use tools"),
    "modalities": ([["text"]], "the model writes only text"),
    "audio": ([], "the model writes only text"),
    "web_search_options": ([], "there are no hosted tools"),
    "chat_template": ([], "the template is the model's own. Set renderer.chat_template in the config"),
    "add_special_tokens": ([False], "the chat template writes the special tokens"),
    "add_generation_prompt": ([True], "an episode's reply is always a new message"),
    "continue_final_message": ([False], "an episode's reply is always a new message"),
    "echo": ([False], "a reply holds only what was sampled"),
    "prompt_logprobs": ([], "only the reply's tokens are scored"),
    "mm_processor_kwargs": ([{}], "set renderer.image_processor in the config"),
    "enable_thinking": ([], "put it in chat_template_kwargs"),
    "thinking": ([], "use reasoning_effort or chat_template_kwargs"),
    "reasoning": ([{}], "use reasoning_effort or chat_template_kwargs"),
}
_NO_TEMPLATE_ARGUMENTS = {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}


def refuse_unsupported(given: Json, unsupported: Unsupported) -> None:
    for param, (harmless, why) in unsupported.items():
        if given.get(param) is not None and given[param] not in harmless:
            raise ApiError(400, f"This {param} is not supported: {why}.", "unsupported_parameter", param)


def context_overflow(why: str = "The messages leave no room for a reply.") -> ApiError:
    # Some agent libraries look for the phrase, and others for the code.
    return ApiError(
        400, f"This model's maximum context length is exceeded. {why}", "context_length_exceeded", "messages"
    )


def _fit_for_a_template(arguments: str) -> str:
    """Templates get arguments decoded. Text that is not JSON is fine: it is shown as it was written."""
    census = Census()
    census.add(arguments.encode())
    if census.excess:
        raise ValueError(f"they hold {census.excess}")
    try:
        json.loads(arguments)
    except json.JSONDecodeError:
        return arguments
    except RecursionError:
        pass
    try:
        from_json(arguments)  # It has the limits that the body itself is read under.
    except ValueError:
        raise ValueError("they are nested too deeply, or hold a lone surrogate") from None
    return arguments


def _function_tool(tool: Json) -> Json:
    """It stays a dict, since the order of its keys shows in the prompt."""
    match tool:
        case {"type": "function", "function": {"name": str()}}:
            return to_jsonable(tool)
    raise ValueError('a tool must be like {"type": "function", "function": {"name": ...}}')


class _Function(BaseModel):
    name: str
    arguments: Annotated[str, AfterValidator(_fit_for_a_template)] | Json = ""


class _ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


def _part(part: Any) -> Json:
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if is_image_part(part) and (is_data_url(url := image_source(part)) or is_web_url(url)):
        return image_part(url)
    raise ValueError('a part must be of type "text", or "image_url" with a URL')


class _Message(BaseModel):
    """Clients send back what their own classes add to a message (`refusal`, a call's `index`), which is dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Json] | None = None
    name: str | None = None
    tool_calls: Items[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        parts = [_part(part) for part in content]
        return parts if any(map(is_image_part, parts)) else "".join(part["text"] for part in parts)

    def plain(self) -> Message:
        role = "system" if self.role == "developer" else self.role  # most templates know only the older name
        return self.model_dump(exclude_none=True) | {"role": role, "content": self.content or ""}


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """Whatever else was sent, such as `seed`, is in `model_extra`."""

    model_config = ConfigDict(extra="allow")
    unsupported: ClassVar[Unsupported] = _UNSUPPORTED

    messages: Items[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    model: str | None = None
    tools: Items[Annotated[Json, AfterValidator(_function_tool)]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    n: int | None = Field(None, ge=1, le=128)
    stop: Stops = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    logprobs: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    documents: Items[Json] | None = None

    @classmethod
    def read(cls, body: bytes) -> Self:
        request = parse_body(cls, body)
        refuse_unsupported(dict(request), cls.unsupported)
        for name in (request.chat_template_kwargs or {}).keys() & _NO_TEMPLATE_ARGUMENTS:
            why = f"{name} is a field of the request, and cannot be in chat_template_kwargs."
            raise ApiError(400, why, "invalid_value", "chat_template_kwargs")
        return request

    def to_call(self, seat: str, model: str | None) -> ChatCall:
        messages = [message.plain() for message in self.messages]
        tools = [] if self.tool_choice == "none" else self.tools or []
        cap = self.max_completion_tokens or self.max_tokens
        template_args = {name: getattr(self, name) for name in TEMPLATE_FIELDS if getattr(self, name)}
        template_args |= self.chat_template_kwargs or {}
        sampling = self.model_dump(include={"temperature", "top_p"}, exclude_none=True)
        return ChatCall(messages, tools, cap, tuple(self.stop or ()), True, seat, model, template_args, sampling)


def completion(request: ChatRequest, replies: Sequence[Reply], model: str) -> Json:
    """The log-probabilities are iterators, which `json_pieces` encodes."""
    return header("chat.completion", model) | {
        "choices": [{"index": index} | choice_of(request, reply) for index, reply in enumerate(replies)],
        "usage": usage(len(replies[0].prompt_ids), sum(len(reply.token_ids) for reply in replies)),
    }


def header(kind: str, model: str) -> Json:
    prefix = "chatcmpl" if kind.startswith("chat") else "cmpl"
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def usage(prompt: int, sampled: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}


def event_stream(request: ChatRequest, whole: Mapping[str, Any]) -> Iterator[str]:
    """A finished `completion`, as server-sent events."""
    head = {"object": "chat.completion.chunk"} | {key: whole[key] for key in ("id", "created", "model")}
    chunks = [head | {"choices": [piece]} for choice in whole["choices"] for piece in _pieces(choice)]
    if request.stream_options and request.stream_options.include_usage:
        chunks = [*(chunk | {"usage": None} for chunk in chunks), head | {"choices": [], "usage": whole["usage"]}]
    for chunk in chunks:
        yield from event_pieces(chunk)
    yield LAST_EVENT


def model_list(name: str) -> Json:
    return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "ramet"}]}


def choice_of(request: ChatRequest, reply: Reply) -> Json:
    message = {"role": "assistant", "content": reply.message.get("content") or ""}
    message |= {key: reply.message[key] for key in REASONING_KEYS if reply.message.get(key)}
    calls = reply.message.get("tool_calls")
    if calls and request.tool_choice == "none":
        message, calls = {"role": "assistant", "content": reply.text}, None
    if calls:
        calls = calls[:1] if request.parallel_tool_calls is False else calls
        message |= {"content": message["content"] or None, "tool_calls": calls}
    return {
        "message": message,
        "logprobs": _logprobs(reply) if request.logprobs and reply.logprobs else None,
        "finish_reason": "length" if reply.finish_reason != "stop" else "tool_calls" if calls else "stop",
    }


def _logprobs(reply: Reply) -> Json:
    entries: Iterator[Json] = (
        {"token": f"token_id:{token}", "logprob": logprob, "bytes": None, "top_logprobs": []}
        for token, logprob in zip(reply.token_ids, reply.logprobs, strict=True)
    )
    return {"content": entries, "refusal": None}


def _pieces(choice: Json) -> Iterator[Json]:
    message = choice["message"]
    blank: Json = {"index": choice["index"], "delta": {}, "logprobs": None, "finish_reason": None}
    yield blank | {"delta": {"role": "assistant"}}
    text = {key: value for key, value in message.items() if key not in ("role", "tool_calls")}
    yield blank | {"delta": text, "logprobs": choice["logprobs"]}
    for index, call in enumerate(message.get("tool_calls", ())):
        yield blank | {"delta": {"tool_calls": [{"index": index} | call]}}
    yield blank | {"finish_reason": choice["finish_reason"]}
