"""The table of routes, the key that guards them, and the routes that only report."""

import hmac
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, generate_latest
from starlette.types import ASGIApp, Receive, Scope, Send

from ramet.sample.config import API_KEY_VARIABLE
from ramet.sample.server import admin_routes, chat_route, completions_route, token_routes
from ramet.sample.server.served_model import ServedModel
from ramet.web.bodies import read_body
from ramet.web.serving import ApiError, bearer_key, json_app, while_connected

Handler = Callable[[ServedModel, HttpRequest], Awaitable[Response]]


def server_app(service: ServedModel, key: str) -> FastAPI:
    routes: dict[str, Handler] = {
        "GET /health": _health,
        "GET /metrics": _metrics,
        "GET /v1/models": _models,
        "POST /v1/chat/completions": _for_its_client(chat_route.chat_completions),
        "POST /v1/completions": _for_its_client(completions_route.completions),
        "POST /inference/v1/generate": _for_its_client(token_routes.generate),
        "POST /tokenize": _for_its_client(token_routes.tokenize),
        "GET /weight_info": admin_routes.weight_info,
    }
    updates: dict[str, Handler] = {
        "POST /pause": admin_routes.pause,
        "POST /resume": admin_routes.resume,
        "POST /collective_rpc": admin_routes.collective_rpc,
        "POST /v1/load_lora_adapter": admin_routes.load_lora_adapter,
        "POST /v1/unload_lora_adapter": admin_routes.unload_lora_adapter,
        "POST /update_weight_version": admin_routes.update_weight_version,
    }
    # Without a key, any user of this machine could call them.
    routes |= updates if key else dict.fromkeys(updates, _turned_off)
    app = json_app(f"There are: {', '.join(routes)}.")
    for route, handler in routes.items():
        method, path = route.split()
        app.add_route(path, _bound(handler, service), [method])
    app.add_middleware(_Guard, key=key)
    return app


def _bound(handler: Handler, service: ServedModel) -> Callable[[HttpRequest], Awaitable[Response]]:
    async def endpoint(http: HttpRequest) -> Response:
        return await handler(service, http)

    return endpoint


def _for_its_client(answer: Callable[[ServedModel, bytes], Awaitable[Response]]) -> Handler:
    """Make a route whose work ends, at whatever stage, when its client leaves."""

    async def handler(service: ServedModel, http: HttpRequest) -> Response:
        body = await read_body(http)
        return await while_connected(http, answer(service, body))

    return handler


class _Guard:
    """Stands before the routing, so that no route can be added unguarded."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._key = app, key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] == "/health" else self._refusal(HttpRequest(scope))
        await (JSONResponse(refusal.body, refusal.status) if refusal else self._app)(scope, receive, send)

    def _refusal(self, http: HttpRequest) -> ApiError | None:
        if self._key and not hmac.compare_digest(bearer_key(http).encode(), self._key.encode()):
            return ApiError(401, "The key is missing or wrong.", "invalid_api_key")
        if not self._key and "origin" in http.headers:  # or any page that the user visits could use the model
            return ApiError(403, "A server without a key takes no requests from web pages. Set server.api_key.")
        return None


async def _turned_off(service: ServedModel, http: HttpRequest) -> Response:
    why = f"A server without a key takes no updates. Start it with {API_KEY_VARIABLE} or server.api_key set."
    raise ApiError(403, why, "key_required")


async def _health(service: ServedModel, http: HttpRequest) -> Response:
    return JSONResponse({"status": "ok"})


async def _models(service: ServedModel, http: HttpRequest) -> Response:
    shared = {"object": "model", "created": 0, "owned_by": "ramet", "max_model_len": service.seq_len}
    models: list[dict[str, object]] = [{"id": service.name, "parent": None}]
    models += [{"id": name, "parent": service.name} for name in service.adapters]
    return JSONResponse({"object": "list", "data": [shared | one for one in models]})


async def _metrics(service: ServedModel, http: HttpRequest) -> Response:
    """Under vLLM's names, which dashboards and our own client read."""
    sampler, registry = service.sampler, CollectorRegistry()
    load, running = await sampler.load(), len(sampler.engine.scheduler.running)
    waiting = max(0, sampler.open_requests - running) + sampler.held_back
    for name, meaning, value in [
        ("kv_cache_usage_perc", "The share of the KV cache that requests hold, from 0 to 1.", load.kv_usage),
        ("num_requests_running", "Requests in the batch.", running),
        ("num_requests_waiting", "Requests that wait for room.", waiting),
    ]:
        Gauge(f"vllm:{name}", meaning, registry=registry).set(value)
    for name, meaning, value in [
        ("vllm:num_preemptions", "Requests that lost their place in a full cache.", load.preemptions),
        ("vllm:generation_tokens", "Tokens sampled.", sampler.engine.sampled_tokens),
        ("ramet:computed_tokens", "Tokens run through the model.", sampler.engine.computed_tokens),
    ]:
        Counter(name, meaning, registry=registry).inc(value)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
