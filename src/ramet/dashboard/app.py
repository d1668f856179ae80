"""The dashboard's web server: the page, its static files, and the JSON routes that the page calls.

The routes under `/api/` exist only for the page, and are not a public interface.
"""

import re
from collections.abc import Awaitable, Callable, Collection
from functools import lru_cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import PlainTextResponse, RedirectResponse
from pydantic import ValidationError
from pydantic_core import to_json

from ramet.dashboard.episode_index import EpisodeFilter
from ramet.dashboard.files import Folder, find_run_folders
from ramet.dashboard.run_view import RunView, run_listing
from ramet.web.addresses import is_loopback
from ramet.web.serving import ApiError, json_app

MAX_INDEXED_RUNS = 16
"""The indices of this many runs are kept in memory."""
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
HEADERS = {
    # The page shows what models wrote. Whatever that is, the browser runs and loads nothing but the page's own files.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_ROUTE = re.compile(r"/(api|static)/[^/]+$|/$")
"""Matches the end of a path that names one of the routes. Whatever comes before it is a proxy's prefix."""


def dashboard_app(root: Path, hosts: Collection[str] | None) -> FastAPI:
    """Build the app that shows the runs under `root`.

    A request's `Host` header must name the loopback address or one of `hosts`. If `hosts` is None, any name will do.
    """
    app = json_app("Open the dashboard's own address.")
    _add_page_routes(app)
    _add_api_routes(app, root.resolve())
    app.add_middleware(GZipMiddleware, minimum_size=1024, compresslevel=3)

    @app.middleware("http")
    async def check_host_and_strip_prefix(
        request: Request, respond: Callable[[Request], Awaitable[Response]]
    ) -> Response:
        # Without this check, any web page could read the runs by pointing its own DNS name at this address.
        host = _host_name(request)
        if hosts is not None and not is_loopback(host) and host not in hosts:
            return PlainTextResponse(f"The host {host!r} is refused. Behind a proxy, add: --allow-host NAME", 403)

        path = request.scope["path"]
        route = _ROUTE.search(path)
        if not route:
            # The page's links are relative, so its address has to end in a slash.
            return RedirectResponse(f"./{quote(path.rpartition('/')[2])}/")
        request.scope["path"] = route[0]
        response = await respond(request)
        response.headers.update(HEADERS)
        return response

    return app


def _add_page_routes(app: FastAPI) -> None:
    static_folder = Path(__file__).with_name("static")
    files = {path.name: path for path in static_folder.iterdir() if path.suffix in MEDIA_TYPES}

    @app.get("/static/{name}")
    def static(name: str) -> Response:
        if name not in files:
            raise ApiError(404, f"There is no file {name!r}.")
        return Response(files[name].read_bytes(), media_type=MEDIA_TYPES[files[name].suffix])

    @app.get("/")
    def page() -> Response:
        return static("index.html")


def _add_api_routes(app: FastAPI, root: Path) -> None:
    # The time of creation is part of the key, so a run that is deleted and made again gets new indices.
    cached_view = lru_cache(MAX_INDEXED_RUNS)(RunView)

    def open_run(name: str) -> RunView:
        folder = Folder(root, name)
        leaves_root = name.startswith("/") or ".." in name.split("/")
        description = {} if leaves_root else folder.read_json("run.json")
        if not isinstance(description.get("created"), int | float):
            raise ApiError(404, f"There is no run {name!r} in this folder.")
        return cached_view(folder, str(description.get("kind")), description["created"])

    @app.get("/api/runs")
    def runs() -> Response:
        listings = [listing for listing in map(run_listing, find_run_folders(root)) if listing]
        listings.sort(key=lambda listing: listing["created"], reverse=True)
        return _json_response({"folder": root.name, "runs": listings})

    @app.get("/api/run")
    def run(run: str = "") -> Response:
        return _json_response(open_run(run).describe())

    @app.get("/api/series")
    def series(request: Request, run: str = "") -> Response:
        return _json_response(open_run(run).series(request.query_params.getlist("key"), _parse_filter(request)))

    @app.get("/api/episodes")
    def episodes(request: Request, run: str = "", page: int = 0) -> Response:
        return _json_response(open_run(run).episode_table(_parse_filter(request), max(page, 0)))

    @app.get("/api/episode")
    def episode(request: Request, run: str = "", id: str = "") -> Response:
        return _json_response(open_run(run).episode(id, _parse_filter(request)))


def _host_name(request: Request) -> str:
    """Return the `Host` header without its port, or an empty string if it is malformed."""
    try:
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _parse_filter(request: Request) -> EpisodeFilter:
    try:
        return EpisodeFilter.model_validate({key: value for key, value in request.query_params.items() if value})
    except ValidationError as error:
        problem = error.errors()[0]
        raise ApiError(400, f"The filter's {problem['loc'][0]} is not valid: {problem['msg']}.") from None


def _json_response(value: Any) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), media_type="application/json")
