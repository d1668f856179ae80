"""The dashboard's routes. They serve its own page, and are no public interface."""

import re
from collections.abc import Awaitable, Callable, Collection
from functools import lru_cache
from importlib.metadata import distribution
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from fastapi import FastAPI, Request, Response
from fastapi.middleware.gzip import GZipMiddleware
from fastapi.responses import PlainTextResponse, RedirectResponse
from pydantic import ValidationError
from pydantic_core import to_json

from ramet.dashboard.episode_index import Filter
from ramet.dashboard.files import Folder, run_folders
from ramet.dashboard.run_view import RunView, headline
from ramet.web.addresses import is_loopback
from ramet.web.serving import ApiError, json_app

RUNS_HELD = 16
MEDIA_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
HEADERS = {
    # Whatever a model wrote, the page runs no script and loads nothing but its own files.
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}
_OUR_PART = re.compile(r"/(api|static)/[^/]+$|/$")


def dashboard_app(root: Path, hosts: Collection[str] | None) -> FastAPI:
    """`hosts` are the names that requests may use beside loopback's. With None, any will do."""
    app, root = json_app("Open the dashboard's own address."), root.resolve()
    _add_page(app)
    _add_api(app, root)
    app.add_middleware(GZipMiddleware, minimum_size=1024, compresslevel=3)

    @app.middleware("http")
    async def admit(request: Request, respond: Callable[[Request], Awaitable[Response]]) -> Response:
        host, path = _host_name(request), request.scope["path"]
        if hosts is not None and not is_loopback(host) and host not in hosts:  # a web page may rebind its name to us
            return PlainTextResponse(f"The host {host!r} is refused. Behind a proxy, add: --allow-host NAME", 403)
        if not (ours := _OUR_PART.search(path)):
            return RedirectResponse(f"./{quote(path.rpartition('/')[2])}/")
        request.scope["path"] = ours[0]  # whatever comes before it is a proxy's prefix
        response = await respond(request)
        response.headers.update(HEADERS)
        return response

    return app


def _host_name(request: Request) -> str:
    try:
        return urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _add_page(app: FastAPI) -> None:
    charts = Path(str(distribution("uplot-python").locate_file("uplot/static")))
    paths = [*Path(__file__).with_name("static").iterdir(), charts / "uPlot.iife.js", charts / "uPlot.min.css"]
    files = {path.name: path for path in paths if path.suffix in MEDIA_TYPES}

    @app.get("/static/{name}")
    def static(name: str) -> Response:
        if name not in files:
            raise ApiError(404, f"There is no file {name!r}.")
        return Response(files[name].read_bytes(), media_type=MEDIA_TYPES[files[name].suffix])

    @app.get("/")
    def page() -> Response:
        return static("index.html")


def _add_api(app: FastAPI, root: Path) -> None:
    view_of = lru_cache(RUNS_HELD)(RunView)  # a run that is deleted and made again has another `created`

    def view(name: str) -> RunView:
        folder = Folder(root, name)
        run = {} if name.startswith("/") or ".." in name.split("/") else folder.read("run.json")
        if not isinstance(run.get("created"), int | float):
            raise ApiError(404, f"There is no run {name!r} in this folder.")
        return view_of(folder, str(run.get("kind")), run["created"])

    @app.get("/api/runs")
    def runs() -> Response:
        found = filter(None, map(headline, run_folders(root)))
        return _json({"folder": root.name, "runs": sorted(found, key=lambda run: -run["created"])})

    @app.get("/api/run")
    def run(run: str = "") -> Response:
        return _json(view(run).describe())

    @app.get("/api/series")
    def series(request: Request, run: str = "") -> Response:
        return _json(view(run).series(request.query_params.getlist("key"), _filter(request)))

    @app.get("/api/episodes")
    def episodes(request: Request, run: str = "", page: int = 0) -> Response:
        return _json(view(run).table(_filter(request), max(page, 0)))

    @app.get("/api/episode")
    def episode(request: Request, run: str = "", id: str = "") -> Response:
        return _json(view(run).episode(id, _filter(request)))


def _filter(request: Request) -> Filter:
    try:
        return Filter.model_validate({key: value for key, value in request.query_params.items() if value})
    except ValidationError as error:
        fault = error.errors()[0]
        raise ApiError(400, f"The filter's {fault['loc'][0]}: {fault['msg']}.") from None


def _json(value: Any) -> Response:
    return Response(to_json(value, inf_nan_mode="null"), media_type="application/json")
