"""The chat client for a model behind an OpenAI-compatible endpoint, such as a judge or the model of `ramet eval`.

An endpoint returns text and token counts but no token ids, so its replies are never trained on.

Providers disagree about the names of two fields, and a base URL does not tell which provider is behind it. So the
client learns the names from the endpoint's refusals:

- The limit on a reply's length. DeepSeek ignores `max_completion_tokens`, and OpenAI's reasoning models refuse
  `max_tokens`. Both are sent until the endpoint refuses one.
- The reasoning of earlier replies. DeepSeek needs it back as `reasoning_content`, which Groq and Cerebras refuse. It is
  sent under the name that the endpoint gave it, then under the other name, and finally not at all.
"""

import asyncio
import json
import re
from collections.abc import Set
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ramet.env.jobs import PromptTooLong
from ramet.errors import UserError
from ramet.orchestrate.chat_clients import CallContext
from ramet.orchestrate.config import MAX_TOKENS_FIELDS, TEMPLATE_FIELD, SamplingConfig
from ramet.records import Completion, Request, Turn
from ramet.rollouts import TEMPLATE_FIELDS, ChatCall, FinishReason, Message, Reply
from ramet.web.client import HttpClient, HttpResponse, RetriableError, Retrier, TransportError
from ramet.web.config import EndpointConfig, is_openai

REASONING_FIELDS = ("reasoning_content", "reasoning")
_UNKNOWN_FIELD = re.compile(
    r"unsupported|not (supported|permitted|allowed)|unknown|unrecognized|unexpected", re.IGNORECASE
)
_CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|maximum (model|context) length|max_model_len|(prompt|input) is too long", re.I
)


class EndpointError(UserError):
    """A call to an endpoint failed. The subclass's name is stored as the `cause` of an episode that it ends."""


class RequestRefused(EndpointError):
    """The endpoint refused the request, and would refuse it again."""

    field: str | None = None
    """The field that the endpoint objects to, if the request can be made without it."""


class TransientError(EndpointError, RetriableError):
    """A failure after which the same request is sent again."""


class RateLimited(TransientError):
    """The endpoint answered 429."""


class ServerError(TransientError):
    """The endpoint answered 408 or 5xx."""


class ConnectionFailed(TransientError):
    """The connection could not be made, broke off, or stayed silent past the timeout."""


class BrokenAnswer(TransientError):
    """The endpoint reported success, but sent no finished reply."""


class _Answer(NamedTuple):
    """A reply, with the token counts that the endpoint reported for it."""

    reply: Reply
    prompt_tokens: int = 0
    completion_tokens: int = 0


class EndpointChatClient:
    """A `ChatClient` that sends each call to the endpoint's `/chat/completions`."""

    def __init__(self, name: str, config: EndpointConfig) -> None:
        self.name = name
        self._timeout = config.timeout
        self._http = HttpClient(config.credentials())
        self._retrier = Retrier(config.max_retries)
        self._url = _chat_completions_url(name, config.base_url or "")
        self._description = f"{name} at {self._url.partition('?')[0]}"
        self._reasoning_field = REASONING_FIELDS[0]
        self._refused_fields = {"max_tokens"} if is_openai(self._url) else set()

    async def aclose(self) -> None:
        """Close the connections to the endpoint."""
        await self._http.aclose()

    def release(self, episode_id: str) -> None:
        """Do nothing, since this client keeps no state for an episode."""

    def check(self, sampling: SamplingConfig) -> None:
        """Accept any settings. They are all sent, and the endpoint judges them."""

    async def answer(self, call: ChatCall, context: CallContext) -> Turn:
        """Answer one call. If the conversation has outgrown the endpoint's context, the reply is empty."""
        sampling = context.sampling
        # Some servers refuse a seed of more than 31 bits.
        seed = context.seed % 2**31
        try:
            answer = await self._ask_with_accepted_fields(call, sampling, seed)
        except PromptTooLong:
            if context.is_first_call:
                raise
            answer = _Answer(Reply("", {"role": "assistant", "content": ""}, "context", [], [], []))
        max_tokens = call.max_completion_tokens or sampling.max_completion_tokens or 0
        return Turn(
            messages=call.messages,
            tools=call.tools,
            request=Request([], max_tokens, seed=seed, stop=call.stop),
            completion=Completion(finish_reason=answer.reply.finish_reason),
            reply=answer.reply,
            train=False,
            prompt_tokens=answer.prompt_tokens,
            completion_tokens=answer.completion_tokens,
        )

    async def _ask_with_accepted_fields(self, call: ChatCall, sampling: SamplingConfig, seed: int) -> _Answer:
        """Send the call, and send it again without each field that the endpoint refuses."""
        refused = set(self._refused_fields)
        while True:
            body = _request_body(self.name, call, sampling, seed, self._reasoning_field, refused)
            try:
                answer = await self._retrier.run(partial(self._ask, body))
            except RequestRefused as refusal:
                if refusal.field is None or refusal.field in refused:
                    raise
                refused.add(refusal.field)
            else:
                # Only a success shows that these fields were really at fault.
                self._refused_fields |= refused
                return answer

    async def _ask(self, body: dict[str, Any]) -> _Answer:
        """Send one request, and note the name under which the endpoint returns reasoning."""
        response = await self._post(body)
        if not response.is_success:
            raise self._error_for(response, body)
        try:
            content = response.json()
            message = content["choices"][0]["message"]
            self._reasoning_field = next(filter(message.get, REASONING_FIELDS), self._reasoning_field)
            return _read_answer(content)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BrokenAnswer(f"{self._description} gave no whole reply: {self._http.quote(response.text)}") from None

    async def _post(self, body: dict[str, Any]) -> HttpResponse:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._http.request("POST", self._url, json.dumps(body))
        except TimeoutError:
            raise ConnectionFailed(f"{self._description} did not answer in {self._timeout:g} s.") from None
        except TransportError as error:
            raise ConnectionFailed(f"The connection to {self._description} failed. {error}") from None

    def _error_for(self, response: HttpResponse, body: dict[str, Any]) -> UserError:
        """Return the exception that stands for an unsuccessful response to `body`."""
        status = response.status_code
        message = f"{self._description} answered {status}: {self._http.quote(response.text)}"
        if response.is_retriable:
            error = RateLimited(message) if status == 429 else ServerError(message)
            error.retry_after = response.retry_after
            return error
        if status in (400, 413, 422) and _CONTEXT_OVERFLOW.search(response.text):
            return PromptTooLong(message)
        refusal = RequestRefused(message + self._http.advice(response))
        if status in (400, 422):
            refusal.field = _refused_field(body, response.text)
        return refusal


def _chat_completions_url(name: str, base_url: str) -> str:
    """Return the URL of the chat route. A query in `base_url`, such as Azure's `api-version`, stays at the end."""
    try:
        parts = urlsplit(base_url)
        _ = parts.port  # Reading the port validates it.
    except ValueError as error:
        raise UserError(f"The base_url of {name} is not a URL: {error}") from None
    return parts._replace(path=f"{parts.path.rstrip('/')}/chat/completions").geturl()


def _request_body(
    model: str, call: ChatCall, sampling: SamplingConfig, seed: int, reasoning_field: str, refused: Set[str]
) -> dict[str, Any]:
    """Return a body with only the fields that the config or the call sets, and none of those in `refused`."""
    reasoning_name = next((name for name in (reasoning_field, *REASONING_FIELDS) if name not in refused), None)
    messages = [_with_reasoning_as(reasoning_name, message) for message in call.messages]
    body: dict[str, Any] = {"model": model, "messages": messages} | sampling.extra_body
    body |= sampling.model_dump(include={"temperature", "top_p", "top_k", "reasoning_effort"}, exclude_none=True)
    if sampling.send_seed:
        body["seed"] = seed
    if call.stop:
        body["stop"] = call.stop
    if call.tools:
        body["tools"] = call.tools

    # A few template arguments are fields of the request itself, and the others go in `chat_template_kwargs`.
    body |= {name: value for name, value in call.template_args.items() if name in TEMPLATE_FIELDS}
    template_args = {name: value for name, value in call.template_args.items() if name not in TEMPLATE_FIELDS}
    if template_args:
        body[TEMPLATE_FIELD] = body.get(TEMPLATE_FIELD, {}) | template_args

    max_tokens = call.max_completion_tokens or sampling.max_completion_tokens
    if max_tokens:
        body = {name: value for name, value in body.items() if name not in MAX_TOKENS_FIELDS}
        # An error that names both fields is first blamed on `max_tokens`. If the other is then refused too, that was
        # wrong, and `max_tokens` is sent again.
        names = [name for name in MAX_TOKENS_FIELDS if name not in refused] or ["max_tokens"]
        body |= dict.fromkeys(names, max_tokens)
    return body


def _with_reasoning_as(name: str | None, message: Message) -> Message:
    """Return a copy of the message with its reasoning under `name`, or without its reasoning if `name` is None."""
    reasoning = [message[field] for field in REASONING_FIELDS if message.get(field) is not None]
    renamed = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    if name and reasoning:
        renamed[name] = reasoning[0]
    return renamed


def _refused_field(body: dict[str, Any], error_text: str) -> str | None:
    """Return the field of `body` that the endpoint's error objects to, if a request can do without that field."""
    words = set(re.findall(r"\w+", error_text))
    if body.keys() >= set(MAX_TOKENS_FIELDS):
        # An error about the value of `max_tokens` must stand, since the endpoint may ignore the other field.
        if "max_tokens" in words and ("max_completion_tokens" in words or _UNKNOWN_FIELD.search(error_text)):
            return "max_tokens"
        if "max_completion_tokens" in words:
            return "max_completion_tokens"
    elif "max_completion_tokens" in body and words >= set(MAX_TOKENS_FIELDS):
        return "max_completion_tokens"
    for name in REASONING_FIELDS:
        if name in words and any(name in message for message in body["messages"]):
            return name
    return None


def _read_answer(content: Any) -> _Answer:
    """Read a finished chat completion. For anything else, raise whichever error its shape happens to cause."""
    choice = content["choices"][0]
    received = choice["message"]
    reason = choice["finish_reason"]
    if reason in (None, "", "error", "abort") or content.get("error") or choice.get("error"):
        raise ValueError("the reply was broken off")

    text = received.get("content") or received.get("refusal") or ""
    if not isinstance(text, str):
        text = "".join(part["text"] for part in text if part["type"] == "text")
    message: Message = {"role": "assistant", "content": text}
    reasoning = received.get("reasoning_content") or received.get("reasoning")
    if reasoning:
        message["reasoning_content"] = reasoning
    tool_errors = []
    for call in received.get("tool_calls") or ():
        if _is_json_object(call["function"]["arguments"] or "{}"):
            message.setdefault("tool_calls", []).append(call)
        else:
            tool_errors.append(f"The arguments of the call to {call['function']['name']} are not a JSON object.")

    finish_reason: FinishReason = "length" if reason in ("length", "model_length", "content_filter") else "stop"
    usage = content.get("usage") or {}
    return _Answer(
        Reply(text, message, finish_reason, prompt_ids=[], token_ids=[], logprobs=[], tool_errors=tool_errors),
        prompt_tokens=int(usage.get("prompt_tokens") or 0),
        completion_tokens=int(usage.get("completion_tokens") or 0),
    )


def _is_json_object(arguments: Any) -> bool:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError:
            return False
    return isinstance(arguments, dict)
