"""The app of `ramet serve`: its table of routes, the API key that guards them, and the routes that only report."""

import hmac
from collections.abc import Awaitable, Callable
from functools import partial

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


def server_app(served: ServedModel, key: str) -> FastAPI:
    """Return the app for a model. If `key` is empty, no request needs a key, and weight updates are refused."""
    routes: dict[str, Handler] = {
        "GET /health": _health,
        "GET /metrics": _metrics,
        "GET /v1/models": _models,
        "POST /v1/chat/completions": _cancel_on_disconnect(chat_route.chat_completions),
        "POST /v1/completions": _cancel_on_disconnect(completions_route.completions),
        "POST /inference/v1/generate": _cancel_on_disconnect(token_routes.generate),
        "POST /tokenize": _cancel_on_disconnect(token_routes.tokenize),
        "GET /weight_info": admin_routes.weight_info,
    }
    update_routes: dict[str, Handler] = {
        "POST /pause": admin_routes.pause,
        "POST /resume": admin_routes.resume,
        "POST /collective_rpc": admin_routes.collective_rpc,
        "POST /v1/load_lora_adapter": admin_routes.load_lora_adapter,
        "POST /v1/unload_lora_adapter": admin_routes.unload_lora_adapter,
        "POST /update_weight_version": admin_routes.update_weight_version,
    }
    # Without a key, any user of this machine could replace the weights.
    routes |= update_routes if key else dict.fromkeys(update_routes, _refuse_update)
    app = json_app(f"The routes are: {', '.join(routes)}.")
    for route, handler in routes.items():
        method, path = route.split()
        app.add_route(path, partial(handler, served), [method], name=route)
    app.add_middleware(_AccessGuard, key=key)
    return app


def _cancel_on_disconnect(respond: Callable[[ServedModel, bytes], Awaitable[Response]]) -> Handler:
    """Make a handler that reads the body for `respond`, and cancels it at whatever stage if the client leaves."""

    async def handler(served: ServedModel, http: HttpRequest) -> Response:
        body = await read_body(http)
        return await while_connected(http, respond(served, body))

    return handler


class _AccessGuard:
    """The middleware that checks the API key. It runs before routing, so no route can be added unguarded."""

    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] == "/health" else self._refusal(HttpRequest(scope))
        if refusal:
            await JSONResponse(refusal.body, refusal.status)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _refusal(self, http: HttpRequest) -> ApiError | None:
        if self._key and not hmac.compare_digest(bearer_key(http).encode(), self._key.encode()):
            return ApiError(401, "The key is missing or wrong.", "invalid_api_key")
        # Browsers send an Origin header. Without this check, any page that the user visits could use the model.
        if not self._key and "origin" in http.headers:
            return ApiError(403, "A server without a key takes no requests from web pages. Set server.api_key.")
        return None


async def _refuse_update(served: ServedModel, http: HttpRequest) -> Response:
    message = f"A server without a key takes no updates. Start it with {API_KEY_VARIABLE} or server.api_key set."
    raise ApiError(403, message, "key_required")


async def _health(served: ServedModel, http: HttpRequest) -> Response:
    return JSONResponse({"status": "ok"})


async def _models(served: ServedModel, http: HttpRequest) -> Response:
    """List the model and its LoRA adapters, as vLLM does."""
    common = {"object": "model", "created": 0, "owned_by": "ramet", "max_model_len": served.seq_len}
    base_model = common | {"id": served.name, "parent": None}
    adapters = [common | {"id": name, "parent": served.name} for name in served.adapters]
    return JSONResponse({"object": "list", "data": [base_model, *adapters]})


async def _metrics(served: ServedModel, http: HttpRequest) -> Response:
    """Report Prometheus metrics under vLLM's names, which existing dashboards and ramet's own client read."""
    sampler = served.sampler
    load = await sampler.load()
    running = len(sampler.engine.scheduler.running)
    waiting = max(0, sampler.open_requests - running) + sampler.throttled_requests
    gauges = [
        ("vllm:kv_cache_usage_perc", "The share of the KV cache that requests hold, from 0 to 1.", load.kv_usage),
        ("vllm:num_requests_running", "Requests in the batch.", running),
        ("vllm:num_requests_waiting", "Requests that wait for room.", waiting),
    ]
    counters = [
        ("vllm:num_preemptions", "Requests that lost their place in a full cache.", load.preemptions),
        ("vllm:generation_tokens", "Tokens sampled.", sampler.engine.sampled_tokens),
        ("ramet:computed_tokens", "Tokens run through the model.", sampler.engine.computed_tokens),
    ]
    registry = CollectorRegistry()
    for name, description, value in gauges:
        Gauge(name, description, registry=registry).set(value)
    for name, description, value in counters:
        Counter(name, description, registry=registry).inc(value)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
