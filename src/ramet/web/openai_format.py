"""OpenAI's chat completions format: reads a request, and writes its replies whole or as a stream.

Both `ramet serve` and the gateway that agents call (`ramet.env.gateway`) use this module. A field that would change the
result, but that ramet does not implement, is refused by name and never ignored.
"""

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
from ramet.web.bodies import FailFastList, JsonCounter, event_pieces, parse_body
from ramet.web.serving import ApiError

Json = dict[str, Any]
StopStrings = Annotated[
    FailFastList[Annotated[str, Field(min_length=1, max_length=256)]] | None,
    Field(max_length=64),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
"""The type of the `stop` field. A single string may come without a list around it."""
MAX_MESSAGES = 20_000
LAST_EVENT = "data: [DONE]\n\n"

UnsupportedFields = dict[str, tuple[list[Any], str]]
"""For each field, the values that ask for nothing and are accepted, and the reason why any other is refused."""

_NOT_CONSTRAINED = "sampling is not constrained. Ask for the format in the prompt"
OWN_DISTRIBUTION = "tokens are sampled from the model's own distribution"

UNSUPPORTED_ON_EVERY_ROUTE: UnsupportedFields = {
    "response_format": ([{"type": "text"}], _NOT_CONSTRAINED),
    "structured_outputs": ([], _NOT_CONSTRAINED),
    "guided_choice": ([], _NOT_CONSTRAINED),
    "guided_grammar": ([], _NOT_CONSTRAINED),
    "guided_json": ([], _NOT_CONSTRAINED),
    "guided_regex": ([], _NOT_CONSTRAINED),
    "logit_bias": ([{}], OWN_DISTRIBUTION),
    "allowed_token_ids": ([], OWN_DISTRIBUTION),
    "bad_words": ([[]], OWN_DISTRIBUTION),
    "use_beam_search": ([False], OWN_DISTRIBUTION),
    "min_tokens": ([0], OWN_DISTRIBUTION),
    "thinking_token_budget": ([-1], "only the length of the whole reply can be limited"),
    "truncate_prompt_tokens": ([], "a prompt is never cut. Shorten it"),
    "include_stop_str_in_output": ([False], "a reply ends before its stop string"),
    "prompt_embeds": ([], "a prompt is text or token ids"),
}

_UNSUPPORTED_IN_CHAT: UnsupportedFields = UNSUPPORTED_ON_EVERY_ROUTE | {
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
_NOT_TEMPLATE_ARGUMENTS = {"messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message"}


def refuse_unsupported(fields: Json, unsupported: UnsupportedFields) -> None:
    """Raise an `ApiError` if one of a request's fields asks for something that is not supported."""
    for name, (harmless_values, reason) in unsupported.items():
        if fields.get(name) is not None and fields[name] not in harmless_values:
            raise ApiError(400, f"This {name} is not supported: {reason}.", "unsupported_parameter", name)


def context_overflow(detail: str = "The messages leave no room for a reply.") -> ApiError:
    """Return the error for a prompt that is too long."""
    # Agent libraries recognise this error: some by OpenAI's phrase, and others by its code.
    message = f"This model's maximum context length is exceeded. {detail}"
    return ApiError(400, message, "context_length_exceeded", "messages")


# Reading a request


def _check_tool_arguments(arguments: str) -> str:
    """Hold a tool call's arguments to the limits of a body, since they are decoded for the chat template.

    Text that is not JSON is accepted, and the template gets it as it was written.
    """
    counter = JsonCounter()
    counter.add(arguments.encode())
    if counter.excess:
        raise ValueError(f"they hold {counter.excess}")
    try:
        json.loads(arguments)
    except json.JSONDecodeError:
        return arguments
    except RecursionError:
        pass
    try:
        # This is the parser that read the body itself, so the same limits apply.
        from_json(arguments)
    except ValueError:
        raise ValueError("they are nested too deeply, or hold a lone surrogate") from None
    return arguments


def _check_tool(tool: Json) -> Json:
    """Check a tool's schema. It stays a dict, because the order of its keys shows in the prompt."""
    match tool:
        case {"type": "function", "function": {"name": str()}}:
            return to_jsonable(tool)
    raise ValueError('a tool must be like {"type": "function", "function": {"name": ...}}')


def _read_content_part(part: Any) -> Json:
    """Return one part of a message's content in ramet's form. An image must be a URL, and never a local path."""
    if isinstance(part, dict) and isinstance(part.get("text"), str):
        return {"type": "text", "text": part["text"]}
    if is_image_part(part):
        url = image_source(part)
        if is_data_url(url) or is_web_url(url):
            return image_part(url)
    raise ValueError('a part must be of type "text", or "image_url" with a URL')


class _Function(BaseModel):
    """The function that a tool call names, with its arguments."""

    name: str
    arguments: Annotated[str, AfterValidator(_check_tool_arguments)] | Json = ""


class _ToolCall(BaseModel):
    """A tool call in an earlier assistant message."""

    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    """A message of a request. Other fields, such as the `refusal` that OpenAI's client sends back, are dropped."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFastList[Json] | None = None
    name: str | None = None
    tool_calls: FailFastList[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_text_parts(cls, content: Any) -> Any:
        """Join a list of parts into one string, unless it has an image."""
        if not isinstance(content, list):
            return content
        parts = [_read_content_part(part) for part in content]
        if any(map(is_image_part, parts)):
            return parts
        return "".join(part["text"] for part in parts)

    def to_dict(self) -> Message:
        """Return the message as chat templates take it."""
        # Most chat templates know the developer role only by its older name.
        role = "system" if self.role == "developer" else self.role
        return self.model_dump(exclude_none=True) | {"role": role, "content": self.content or ""}


class StreamOptions(BaseModel):
    """The `stream_options` field of a request."""

    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """The body of a chat completions request. Fields that are not declared here are in `model_extra`."""

    model_config = ConfigDict(extra="allow")
    unsupported: ClassVar[UnsupportedFields] = _UNSUPPORTED_IN_CHAT

    messages: FailFastList[_Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    model: str | None = None
    tools: FailFastList[Annotated[Json, AfterValidator(_check_tool)]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    n: int | None = Field(None, ge=1, le=128)
    stop: StopStrings = None
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    logprobs: bool | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None
    documents: FailFastList[Json] | None = None

    @classmethod
    def read(cls, body: bytes) -> Self:
        """Parse a body, or raise an `ApiError` if it is malformed or asks for something that is not supported."""
        request = parse_body(cls, body)
        refuse_unsupported(dict(request), cls.unsupported)
        for name in request.chat_template_kwargs or {}:
            if name in _NOT_TEMPLATE_ARGUMENTS:
                message = f"{name} is a field of the request, and cannot be in chat_template_kwargs."
                raise ApiError(400, message, "invalid_value", "chat_template_kwargs")
        return request

    def to_call(self, seat: str, model: str | None) -> ChatCall:
        """Return the call that `policy.chat` would make for the same messages and settings."""
        template_args = {name: getattr(self, name) for name in TEMPLATE_FIELDS if getattr(self, name)}
        template_args |= self.chat_template_kwargs or {}
        offers_tools = self.tool_choice != "none"
        return ChatCall(
            messages=[message.to_dict() for message in self.messages],
            tools=self.tools if self.tools and offers_tools else [],
            max_completion_tokens=self.max_completion_tokens or self.max_tokens,
            stop=tuple(self.stop or ()),
            train=True,
            seat=seat,
            model=model,
            template_args=template_args,
            sampling=self.model_dump(include={"temperature", "top_p"}, exclude_none=True),
        )


# Writing a response


def completion(request: ChatRequest, replies: Sequence[Reply], model: str) -> Json:
    """Return the response to a chat request. Its log-probabilities are iterators, so send it by `json_response`."""
    choices = [{"index": index} | chat_choice(request, reply) for index, reply in enumerate(replies)]
    completion_tokens = sum(len(reply.token_ids) for reply in replies)
    token_counts = usage(len(replies[0].prompt_ids), completion_tokens)
    return response_header("chat.completion", model) | {"choices": choices, "usage": token_counts}


def response_header(object_type: str, model: str) -> Json:
    """Return the fields that open a response or a stream's chunks, with a new id."""
    prefix = "chatcmpl" if object_type.startswith("chat") else "cmpl"
    return {
        "id": f"{prefix}-{secrets.token_hex(12)}",
        "object": object_type,
        "created": int(time.time()),
        "model": model,
    }


def usage(prompt_tokens: int, completion_tokens: int) -> Json:
    """Return the `usage` field of a response."""
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }


def chat_choice(request: ChatRequest, reply: Reply) -> Json:
    """Return a reply as an item of `choices`, without its index."""
    message = _assistant_message(request, reply)
    if reply.finish_reason != "stop":
        finish_reason = "length"
    elif "tool_calls" in message:
        finish_reason = "tool_calls"
    else:
        finish_reason = "stop"
    logprobs = _logprobs(reply) if request.logprobs and reply.logprobs else None
    return {"message": message, "logprobs": logprobs, "finish_reason": finish_reason}


def _assistant_message(request: ChatRequest, reply: Reply) -> Json:
    """Return the reply's message, with only as many tool calls as the request allows."""
    tool_calls = reply.message.get("tool_calls")
    if tool_calls and request.tool_choice == "none":
        # The client expects no call, so it gets the text just as the model wrote it.
        return {"role": "assistant", "content": reply.text}
    message: Json = {"role": "assistant", "content": reply.message.get("content") or ""}
    message |= {key: reply.message[key] for key in REASONING_KEYS if reply.message.get(key)}
    if tool_calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = tool_calls[:1] if request.parallel_tool_calls is False else tool_calls
    return message


def _logprobs(reply: Reply) -> Json:
    entries: Iterator[Json] = (
        {"token": f"token_id:{token}", "logprob": logprob, "bytes": None, "top_logprobs": []}
        for token, logprob in zip(reply.token_ids, reply.logprobs, strict=True)
    )
    return {"content": entries, "refusal": None}


def event_stream(request: ChatRequest, response: Mapping[str, Any]) -> Iterator[str]:
    """Encode a finished response from `completion` as server-sent events, for a client that asked for a stream."""
    header = {"object": "chat.completion.chunk"} | {key: response[key] for key in ("id", "created", "model")}
    includes_usage = request.stream_options and request.stream_options.include_usage
    for choice in response["choices"]:
        for streamed_choice in _streamed_choices(choice):
            chunk = header | {"choices": [streamed_choice]}
            if includes_usage:
                chunk["usage"] = None
            yield from event_pieces(chunk)
    if includes_usage:
        yield from event_pieces(header | {"choices": [], "usage": response["usage"]})
    yield LAST_EVENT


def _streamed_choices(choice: Json) -> Iterator[Json]:
    """Split a choice into deltas: its role, its text, each of its tool calls, and its finish reason."""
    message = choice["message"]
    blank: Json = {"index": choice["index"], "delta": {}, "logprobs": None, "finish_reason": None}
    yield blank | {"delta": {"role": "assistant"}}
    text = {key: value for key, value in message.items() if key not in ("role", "tool_calls")}
    yield blank | {"delta": text, "logprobs": choice["logprobs"]}
    for index, call in enumerate(message.get("tool_calls", ())):
        yield blank | {"delta": {"tool_calls": [{"index": index} | call]}}
    yield blank | {"finish_reason": choice["finish_reason"]}


def model_list(name: str) -> Json:
    """Return the response to `GET /v1/models`, for a server of one model."""
    return {"object": "list", "data": [{"id": name, "object": "model", "created": 0, "owned_by": "ramet"}]}
