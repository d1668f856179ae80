"""Middleware that makes vLLM require its API key on every route except /health.

vLLM's own check leaves out the routes that pause it and replace its weights. So a vLLM server that ramet starts gets
this middleware through its `--middleware` flag.

This file runs in vLLM's Python environment, where ramet is not installed, so it imports nothing from ramet. Its folder
goes on vLLM's PYTHONPATH, and must therefore hold nothing else.
"""

import hmac
import os

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RequireKey:
    """ASGI middleware that answers 401 unless a request has the key in VLLM_API_KEY as its bearer token."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._authorization = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._is_authorized(scope):
            await self._app(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)

    def _is_authorized(self, scope: Scope) -> bool:
        authorization = Headers(scope=scope).get("authorization", "")
        return hmac.compare_digest(authorization.encode(), self._authorization)
