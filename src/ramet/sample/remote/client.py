"""The HTTP client of one inference engine. `ramet serve` and vLLM have the same routes, so it works with both.

A call can fail in two ways. `EngineFailed` means that another try or another engine may do better. A `RunError` means
that the engine refused the request, and would do so again.
"""

import asyncio
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from prometheus_client.parser import text_string_to_metric_families

from ramet.errors import RunError
from ramet.records import Completion, Image, Load, Request
from ramet.sample.remote import token_format
from ramet.sample.remote.token_format import ExtraOutputs, Json
from ramet.web.client import HttpClient, HttpResponse, RetriableError, TransportError
from ramet.web.config import Credentials

T = TypeVar("T")

_GENERATE_ROUTE = "/inference/v1/generate"
_KV_USAGE_METRIC = "vllm:kv_cache_usage_perc"
_PREEMPTIONS_METRIC = "vllm:num_preemptions_total"


class EngineFailed(RetriableError):
    """A call failed in a way that need not happen again. Its text is a clause, to follow the engine's name."""


class EngineTimedOut(EngineFailed):
    """The engine did not answer before the call's deadline."""


class NotServed(RunError):
    """The engine answered 404: it lacks the route, or the model that the request names."""


class ServerInfo(NamedTuple):
    """What a health check learns about an engine."""

    is_vllm: bool
    seq_len: int | None
    """The engine's longest context, if it reports one."""


class Tokenized(NamedTuple):
    """An engine's answer to `/tokenize`."""

    token_ids: list[int]
    seq_len: int | None
    """The engine's longest context, if it reports one."""


class EngineClient:
    """Calls the engine at `url`, which changes if the engine is restarted.

    `timeout` is the deadline of the calls that do not take their own. Extra keyword arguments to a call, such as
    `model`, are added to the request's body.
    """

    def __init__(self, url: str, credentials: Credentials, timeout: float, proxies: bool = True) -> None:
        self.url = url
        self._timeout = timeout
        self._http = HttpClient(credentials, proxies)
        self._open_deadlines: set[asyncio.Timeout] = set()
        self._known_to_be_vllm = False

    async def aclose(self) -> None:
        await self._http.aclose()

    def abandon_calls(self) -> None:
        """Make all open calls time out now. A frozen engine would otherwise hold them until their deadlines."""
        for deadline in self._open_deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    async def check_health(self, timeout: float) -> ServerInfo:
        """Check that the engine answers, and return what kind of server it is."""
        await self._call("GET", "/health", None, _ignore, timeout)
        server_info = await self._call("GET", "/v1/models", None, _read_server_info, timeout)
        self._known_to_be_vllm = server_info.is_vllm
        return server_info

    async def load(self, timeout: float) -> Load:
        """Return how full the engine's KV cache is, and how many preemptions it has had."""
        return await self._call("GET", "/metrics", None, _read_load, timeout)

    async def weight_version(self, timeout: float) -> str:
        """Return the label of the weights that the engine has."""
        return await self._call("GET", "/weight_info", None, _read_weight_version, timeout)

    async def post(self, path: str, body: Json | None, timeout: float) -> None:
        """Call a route whose answer only says that it succeeded, such as `/pause`."""
        await self._call("POST", path, body, _ignore, timeout)

    async def tokenize(self, text: str, **fields: Any) -> Tokenized:
        """Tokenize a text with the engine's tokenizer, without special tokens."""
        body = {"prompt": text, "add_special_tokens": False} | fields
        return await self._call("POST", "/tokenize", body, _read_tokenized, self._timeout)

    async def generate(self, request: Request, outputs: ExtraOutputs, **fields: Any) -> Completion:
        """Sample one completion."""
        body = token_format.generate_body(request, outputs) | fields
        read = partial(token_format.read_completion, request=request, outputs=outputs)
        return await self._generate(body, request.images, read)

    async def prompt_logprobs(self, token_ids: list[int], images: Sequence[Image] = (), **fields: Any) -> list[float]:
        """Return the log-probability of every token after the first."""
        body = token_format.scoring_body(token_ids) | fields
        read = partial(token_format.read_prompt_logprobs, token_ids=token_ids)
        return await self._generate(body, images, read)

    async def full_context_logprobs(self, token_ids: list[int], images: Sequence[Image], **fields: Any) -> list[float]:
        """Do what `prompt_logprobs` does, for tokens that fill the engine's whole context."""
        body = token_format.full_context_scoring_body(token_ids) | fields
        read = partial(token_format.read_full_context_logprobs, token_ids=token_ids)
        return await self._generate(body, images, read)

    async def _generate(self, body: Json, images: Sequence[Image], read: Callable[[Json], T]) -> T:
        def read_response(response: HttpResponse) -> T:
            answer = response.json()
            if answer.get("images", 0) != len(images):
                raise RunError(f"The engine at {self.url} ignores images. Only ramet's own engines take them yet.")
            return read(answer)

        if images:
            body = body | {"images": [{"url": image.url, "start": image.start} for image in images]}
        if not self._known_to_be_vllm:
            # `ramet serve` then batches for throughput, and does not hold a long prompt back to be fair to others.
            body = body | {"bulk": True}
        return await self._call("POST", _GENERATE_ROUTE, body, read_response, self._timeout)

    async def _call(
        self, method: str, path: str, body: Json | None, read: Callable[[HttpResponse], T], timeout: float
    ) -> T:
        """Send a request, and return what `read` makes of a successful response."""
        route = path.partition("?")[0]
        try:
            response = await self._send(method, path, body, timeout)
        except TimeoutError:
            raise EngineTimedOut(f"it did not answer {route} in time") from None
        except TransportError as error:
            raise EngineFailed(f"the connection failed ({error})") from None
        if not response.is_success:
            raise self._error_for(response, route)
        try:
            return read(response)
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration) as error:
            raise EngineFailed(f"its answer to {route} cannot be read ({error!r})") from None

    async def _send(self, method: str, path: str, body: Json | None, timeout: float) -> HttpResponse:
        async with asyncio.timeout(timeout) as deadline:
            self._open_deadlines.add(deadline)
            try:
                return await self._http.request(method, self.url + path, json.dumps(body) if body else None)
            finally:
                self._open_deadlines.remove(deadline)

    def _error_for(self, response: HttpResponse, route: str) -> Exception:
        """Return the exception that stands for an unsuccessful response."""
        answered = f"answered {route} with {response.status_code}: {self._http.quote(response.text)}"
        if response.is_retriable:
            failure = EngineFailed(f"it {answered}")
            failure.retry_after = response.retry_after
            return failure
        if response.status_code == 404:
            return NotServed(f"The engine at {self.url} {answered}\n{_missing_route_hint(route)}")
        return RunError(f"The engine at {self.url} {answered}{self._http.advice(response)}")


def _missing_route_hint(route: str) -> str:
    if route == _GENERATE_ROUTE:
        return "Check the model's name. vLLM has this route only with --enable-scale-out."
    if "lora" in route:
        return "vLLM has this route only with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
    return "vLLM has the routes for updates only with VLLM_SERVER_DEV_MODE=1."


def _ignore(response: HttpResponse) -> None:
    pass


def _read_server_info(response: HttpResponse) -> ServerInfo:
    # LoRA adapters are listed as models too, each with the base model as its parent.
    base_model = next(model for model in response.json()["data"] if not model.get("parent"))
    return ServerInfo(is_vllm=base_model["owned_by"] != "ramet", seq_len=base_model.get("max_model_len"))


def _read_load(response: HttpResponse) -> Load:
    # vLLM reports hundreds of metrics, so only the wanted lines are parsed.
    lines = response.text.splitlines(keepends=True)
    wanted = "".join(line for line in lines if line.startswith((_KV_USAGE_METRIC, _PREEMPTIONS_METRIC)))
    samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
    kv_usage = max(sample.value for sample in samples if sample.name == _KV_USAGE_METRIC)
    preemptions = sum(sample.value for sample in samples if sample.name == _PREEMPTIONS_METRIC)
    return Load(kv_usage, int(preemptions))


def _read_weight_version(response: HttpResponse) -> str:
    return response.json()["weight_version"]


def _read_tokenized(response: HttpResponse) -> Tokenized:
    answer = response.json()
    return Tokenized(answer["tokens"], answer.get("max_model_len"))
