"""A model behind an OpenAI-compatible endpoint. It gives text and counts, and no token ids, so it is never trained.

The body of a chat request, under the names that an endpoint takes.

Providers disagree about two things, and a base URL does not tell which provider is behind it.

- The longest reply. DeepSeek ignores `max_completion_tokens`, and OpenAI's reasoning models refuse `max_tokens`.
  So both are sent, until the endpoint refuses one.
- The reasoning of earlier replies. DeepSeek needs it back as `reasoning_content`, which Groq and Cerebras refuse.
  So it goes back under the name that the endpoint gave it, then under the other name, and else not at all.
"""

import asyncio
import json
import re
from collections.abc import Set
from functools import partial
from typing import TYPE_CHECKING, Any

from ramet.errors import UserError
from ramet.orchestrate.chat_clients import CallContext, PromptTooLong
from ramet.orchestrate.config import MAX_TOKENS_FIELDS, TEMPLATE_FIELD, SamplingConfig
from ramet.records import Completion, Request, Turn
from ramet.rollouts import TEMPLATE_FIELDS, ChatCall, FinishReason, Message, Reply
from ramet.web.client import Retriable, Retrier, is_retriable, seconds_to_wait
from ramet.web.config import EndpointConfig, is_openai

if TYPE_CHECKING:
    import httpx


_CONTEXT_OVERFLOW = re.compile(
    r"context[ _](length|window|size)|maximum (model|context) length|max_model_len|(prompt|input) is too long", re.I
)


class EndpointError(UserError):
    """Episodes that it ends are counted by the name of its subclass."""


class RequestRefused(EndpointError):
    field: str | None = None
    """The field that the endpoint objects to, if the request can be made without it."""


class TransientError(EndpointError, Retriable):
    pass


class RateLimited(TransientError):
    pass


class ServerError(TransientError):
    pass


class ConnectionFailed(TransientError):
    pass


class BrokenAnswer(TransientError):
    pass


class EndpointChatClient:
    def __init__(self, name: str, config: EndpointConfig) -> None:
        import httpx

        from ramet.web.client import HttpClient

        self.name = name
        self._config = config
        self._connections = HttpClient(config.credentials())
        try:
            base = httpx.URL(config.base_url or "")
        except httpx.InvalidURL as error:
            raise UserError(f"The base_url of {name} is not a URL: {error}") from None
        self._url = base.copy_with(path=f"{base.path.rstrip('/')}/chat/completions")
        self._place = f"{name} at {self._url.copy_with(query=None)}"
        self._retrier = Retrier(config.max_retries)
        self._reasoning_field = REASONING_FIELDS[0]
        self._refused_fields = {"max_tokens"} if is_openai(str(base)) else set()

    async def aclose(self) -> None:
        await self._connections.aclose()

    def release(self, episode_id: str) -> None:
        pass

    def check(self, sampling: SamplingConfig) -> None:
        """Every setting is sent, and the endpoint judges it."""

    async def answer(self, call: ChatCall, context: CallContext) -> Turn:
        sampling = context.sampling
        cap = call.max_completion_tokens or sampling.max_completion_tokens
        seed = context.seed % 2**31  # which every server takes
        try:
            reply, usage = await self._ask_in_its_terms(call, sampling, seed)
        except PromptTooLong:
            if context.is_first_call:
                raise
            reply, usage = Reply("", {"role": "assistant", "content": ""}, "context", [], [], []), (0, 0)
        request = Request([], cap or 0, seed=seed, stop=call.stop)
        completion = Completion(finish_reason=reply.finish_reason)
        return Turn(call.messages, call.tools, request, completion, reply, False, *usage)

    async def _ask_in_its_terms(
        self, call: ChatCall, sampling: SamplingConfig, seed: int
    ) -> tuple[Reply, tuple[int, int]]:
        """Ask again without each name that the endpoint refuses. Only a success shows that the name was the fault."""
        refused = set(self._refused_fields)
        while True:
            body = request_body(self.name, call, sampling, seed, self._reasoning_field, refused)
            try:
                answer = await self._retrier.run(partial(self._ask, body))
            except RequestRefused as refusal:
                if refusal.field is None or refusal.field in refused:
                    raise
                refused.add(refusal.field)
            else:
                self._refused_fields |= refused
                return answer

    async def _ask(self, body: dict[str, Any]) -> tuple[Reply, tuple[int, int]]:
        response = await self._post(json.dumps(body))
        if not response.is_success:
            raise self._refusal(response, body)
        try:
            answer = response.json()
            message = answer["choices"][0]["message"]
            given_names = [name for name in REASONING_FIELDS if message.get(name)]
            self._reasoning_field = given_names[0] if given_names else self._reasoning_field
            return _read_answer(answer)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise BrokenAnswer(f"{self._place} gave no whole reply: {self._connections.quote(response.text)}") from None

    async def _post(self, body: str) -> "httpx.Response":
        import httpx

        try:
            async with asyncio.timeout(self._config.timeout):
                return await self._connections.request("POST", self._url, body)
        except TimeoutError:
            raise ConnectionFailed(f"{self._place} did not answer in {self._config.timeout:g} s.") from None
        except (httpx.RequestError, OSError) as error:
            why = self._connections.quote(f"{type(error).__name__}: {error}")
            raise ConnectionFailed(f"The connection to {self._place} failed. {why}") from None

    def _refusal(self, response: "httpx.Response", body: dict[str, Any]) -> UserError:
        status = response.status_code
        message = f"{self._place} answered {status}: {self._connections.quote(response.text)}"
        if is_retriable(status):
            error = RateLimited(message) if status == 429 else ServerError(message)
            error.retry_after = seconds_to_wait(response.headers)
            return error
        if status in (400, 413, 422) and _CONTEXT_OVERFLOW.search(response.text):
            return PromptTooLong(message)
        refusal = RequestRefused(message + self._connections.advice(response))
        if status in (400, 422):
            refusal.field = field_refused(body, response.text)
        return refusal


def _read_answer(answer: Any) -> tuple[Reply, tuple[int, int]]:
    """Raises for any shape but that of a finished chat completion."""
    choice = answer["choices"][0]
    given, reason = choice["message"], choice["finish_reason"]
    if reason in (None, "", "error", "abort") or answer.get("error") or choice.get("error"):
        raise ValueError("the reply was broken off")
    text = given.get("content") or given.get("refusal") or ""
    if not isinstance(text, str):
        text = "".join(part["text"] for part in text if part["type"] == "text")
    message: Message = {"role": "assistant", "content": text}
    if reasoning := given.get("reasoning_content") or given.get("reasoning"):
        message["reasoning_content"] = reasoning
    tool_errors = []
    for call in given.get("tool_calls") or ():
        if _is_json_object(call["function"]["arguments"] or "{}"):
            message.setdefault("tool_calls", []).append(call)
        else:
            tool_errors.append(f"The arguments of the call to {call['function']['name']} are not a JSON object.")
    finish_reason: FinishReason = "length" if reason in ("length", "model_length", "content_filter") else "stop"
    usage = answer.get("usage") or {}
    counts = int(usage.get("prompt_tokens") or 0), int(usage.get("completion_tokens") or 0)
    return Reply(text, message, finish_reason, [], [], [], tool_errors), counts


def _is_json_object(arguments: Any) -> bool:
    try:
        return isinstance(json.loads(arguments) if isinstance(arguments, str) else arguments, dict)
    except ValueError:
        return False


REASONING_FIELDS = ("reasoning_content", "reasoning")
_NOT_TAKEN = re.compile(r"unsupported|not (supported|permitted|allowed)|unknown|unrecognized|unexpected", re.IGNORECASE)


def request_body(
    model: str, call: ChatCall, sampling: SamplingConfig, seed: int, reasoning_field: str, refused: Set[str]
) -> dict[str, Any]:
    """Return a body with only the fields that the config or the call sets, and none of those in `refused`."""
    reasoning_names = [name for name in (reasoning_field, *REASONING_FIELDS) if name not in refused]
    messages = [_with_reasoning_as(next(iter(reasoning_names), None), message) for message in call.messages]
    body: dict[str, Any] = {"model": model, "messages": messages} | sampling.extra_body
    body |= sampling.model_dump(include={"temperature", "top_p", "top_k", "reasoning_effort"}, exclude_none=True)
    if sampling.send_seed:
        body["seed"] = seed
    if call.stop:
        body["stop"] = call.stop
    if call.tools:
        body["tools"] = call.tools

    body |= {name: value for name, value in call.template_args.items() if name in TEMPLATE_FIELDS}
    template_args = {name: value for name, value in call.template_args.items() if name not in TEMPLATE_FIELDS}
    if template_args:
        body[TEMPLATE_FIELD] = body.get(TEMPLATE_FIELD, {}) | template_args

    cap = call.max_completion_tokens or sampling.max_completion_tokens
    if cap:
        body = {name: value for name, value in body.items() if name not in MAX_TOKENS_FIELDS}
        # An error that names both is first taken to be about `max_tokens`. If the other is refused too, it was not.
        cap_names = [name for name in MAX_TOKENS_FIELDS if name not in refused] or ["max_tokens"]
        body |= dict.fromkeys(cap_names, cap)
    return body


def field_refused(body: dict[str, Any], complaint: str) -> str | None:
    """Return the field of `body` that the endpoint's error objects to, if a request can do without that name."""
    words = set(re.findall(r"\w+", complaint))
    if body.keys() >= set(MAX_TOKENS_FIELDS):
        # An error about the value of `max_tokens` must stand, since the endpoint may ignore the other name.
        if "max_tokens" in words and ("max_completion_tokens" in words or _NOT_TAKEN.search(complaint)):
            return "max_tokens"
        if "max_completion_tokens" in words:
            return "max_completion_tokens"
    elif "max_completion_tokens" in body and words >= set(MAX_TOKENS_FIELDS):
        return "max_completion_tokens"
    for name in REASONING_FIELDS:
        if name in words and any(name in message for message in body["messages"]):
            return name
    return None


def _with_reasoning_as(name: str | None, message: Message) -> Message:
    given = [message[field] for field in REASONING_FIELDS if message.get(field) is not None]
    rest = {key: value for key, value in message.items() if key not in REASONING_FIELDS}
    return rest | {name: given[0]} if name and given else rest
