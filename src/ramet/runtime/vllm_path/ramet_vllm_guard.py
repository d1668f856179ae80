"""Middleware that makes vLLM ask for its key on every route but /health.

vLLM's own check leaves out the routes that pause it and replace its weights.
This file runs in vLLM's environment, where ramet is not installed, so it imports nothing of ours.
Its folder goes on vLLM's PYTHONPATH, and so holds nothing else.
"""

import hmac
import os

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send


class RequireKey:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._authorization = f"Bearer {os.environ['VLLM_API_KEY']}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] == "/health" or self._has_the_key(scope):
            await self._app(scope, receive, send)
        else:
            await JSONResponse({"error": "Unauthorized"}, 401)(scope, receive, send)

    def _has_the_key(self, scope: Scope) -> bool:
        return hmac.compare_digest(Headers(scope=scope).get("authorization", "").encode(), self._authorization)
