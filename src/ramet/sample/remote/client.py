"""One engine, over HTTP. Ours and vLLM have the same routes."""

import asyncio
import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import httpx
from prometheus_client.parser import text_string_to_metric_families

from ramet.errors import RunError
from ramet.records import Completion, Image, Load, Request
from ramet.sample.remote import token_format
from ramet.sample.remote.token_format import ExtraOutputs, Json
from ramet.web.client import HttpClient, Retriable, is_retriable, seconds_to_wait
from ramet.web.config import Credentials

T = TypeVar("T")

_USAGE, _PREEMPTIONS = "vllm:kv_cache_usage_perc", "vllm:num_preemptions_total"


class EngineFailed(Retriable):
    """Another try, or another engine, may do better. What an engine refuses is a `RunError`."""


class EngineSilent(EngineFailed):
    pass


class NotServed(RunError):
    pass


class ServerInfo(NamedTuple):
    is_vllm: bool
    seq_len: int | None


class Tokenized(NamedTuple):
    token_ids: list[int]
    seq_len: int | None
    """The engine's longest context, which it reports with them."""


class EngineClient:
    def __init__(self, url: str, credentials: Credentials, timeout: float, proxies: bool = True) -> None:
        self.url = url
        self._timeout = timeout
        self._connections = HttpClient(credentials, proxies)
        self._deadlines: set[asyncio.Timeout] = set()
        self._known_as_vllm = False

    async def aclose(self) -> None:
        await self._connections.aclose()

    def abandon_calls(self) -> None:
        """They fail now. A frozen engine would keep them until their timeout."""
        for deadline in self._deadlines:
            if not deadline.expired():
                deadline.reschedule(0)

    async def check(self, timeout: float) -> ServerInfo:
        def read(response: httpx.Response) -> ServerInfo:
            base = next(model for model in response.json()["data"] if not model.get("parent"))
            return ServerInfo(base["owned_by"] != "ramet", base.get("max_model_len"))

        await self._call("GET", "/health", None, str, timeout)
        server_info = await self._call("GET", "/v1/models", None, read, timeout)
        self._known_as_vllm = server_info.is_vllm
        return server_info

    async def load(self, timeout: float) -> Load:
        def read(response: httpx.Response) -> Load:
            wanted = "".join(line for line in response.text.splitlines(True) if line.startswith((_USAGE, _PREEMPTIONS)))
            samples = [sample for family in text_string_to_metric_families(wanted) for sample in family.samples]
            usage = max(sample.value for sample in samples if sample.name == _USAGE)
            return Load(usage, int(sum(sample.value for sample in samples if sample.name == _PREEMPTIONS)))

        return await self._call("GET", "/metrics", None, read, timeout)

    async def generate(self, request: Request, needs: ExtraOutputs, **fields: Any) -> Completion:
        body = token_format.generate_body(request, needs) | fields
        return await self._generate(
            body, request.images, lambda answer: token_format.read_choice(answer, request, needs)
        )

    async def prompt_logprobs(self, token_ids: list[int], images: Sequence[Image] = (), **fields: Any) -> list[float]:
        body = token_format.scoring_body(token_ids) | fields
        return await self._generate(body, images, lambda answer: token_format.read_prompt_logprobs(answer, token_ids))

    async def full_context_logprobs(self, token_ids: list[int], images: Sequence[Image], **fields: Any) -> list[float]:
        """As `prompt_logprobs`, for tokens that fill the engine's context."""
        body = token_format.full_context_scoring_body(token_ids) | fields
        read = partial(token_format.read_full_context_logprobs, token_ids=token_ids)
        return await self._generate(body, images, read)

    async def tokenize(self, text: str, **fields: Any) -> Tokenized:
        def read(response: httpx.Response) -> Tokenized:
            return Tokenized(response.json()["tokens"], response.json().get("max_model_len"))

        body = {"prompt": text, "add_special_tokens": False} | fields
        return await self._call("POST", "/tokenize", body, read, self._timeout)

    async def version(self, timeout: float) -> str:
        return await self._call(
            "GET", "/weight_info", None, lambda response: response.json()["weight_version"], timeout
        )

    async def post(self, path: str, body: Json | None, timeout: float) -> None:
        await self._call("POST", path, body, str, timeout)

    async def _generate(self, body: Json, images: Sequence[Image], read: Callable[[Json], T]) -> T:
        def checked(response: httpx.Response) -> T:
            if (answer := response.json()).get("images", 0) != len(images):
                raise RunError(f"The engine at {self.url} ignores images. Only ramet's own engines take them yet.")
            return read(answer)

        if images:
            body = body | {"images": [{"url": image.url, "start": image.start} for image in images]}
        if not self._known_as_vllm:
            # Ours then batches for throughput, and does not hold a long prompt back for another request's sake.
            body = body | {"bulk": True}
        return await self._call("POST", "/inference/v1/generate", body, checked, self._timeout)

    async def _call(
        self, method: str, path: str, body: Json | None, read: Callable[[httpx.Response], T], timeout: float
    ) -> T:
        what = path.partition("?")[0]
        try:
            async with asyncio.timeout(timeout) as deadline:
                self._deadlines.add(deadline)
                try:
                    response = await self._connections.request(
                        method, self.url + path, json.dumps(body) if body else None
                    )
                finally:
                    self._deadlines.remove(deadline)
        except TimeoutError:
            raise EngineSilent(f"it did not answer {what} in time") from None
        except (httpx.RequestError, OSError) as error:
            raise EngineFailed(f"the connection failed ({type(error).__name__})") from None
        if not response.is_success:
            said = f"answered {what} with {response.status_code}: {self._connections.quote(response.text)}"
            if is_retriable(response.status_code):
                failure = EngineFailed(f"it {said}")
                failure.retry_after = seconds_to_wait(response.headers)
                raise failure
            refusal = NotServed if response.status_code == 404 else RunError
            hint = self._connections.advice(response) or _hint(response.status_code, what)
            raise refusal(f"The engine at {self.url} {said}{hint}")
        try:
            return read(response)
        except (ValueError, LookupError, TypeError, AttributeError, StopIteration) as error:
            raise EngineFailed(f"its answer to {what} cannot be read ({error!r})") from None


def _hint(status: int, path: str) -> str:
    if status == 404 and path == "/inference/v1/generate":
        return "\nCheck the model's name. vLLM has this route only with --enable-scale-out."
    if status == 404 and "lora" in path:
        return "\nvLLM has this route only with --enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1."
    return "\nvLLM has the routes for updates only with VLLM_SERVER_DEV_MODE=1." if status == 404 else ""
