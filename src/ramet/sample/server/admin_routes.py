"""Weight updates, by the routes that vLLM has for them, so that one client updates both."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from fastapi import Request as HttpRequest
from fastapi import Response
from fastapi.responses import JSONResponse
from pydantic import AfterValidator, BaseModel, Field, RootModel

from ramet.errors import UserError
from ramet.sample.server.served_model import ServedModel
from ramet.web.bodies import read_request
from ramet.web.serving import ApiError
from ramet.weights.broadcast import Rendezvous

UNLABELLED_VERSION = -1
"""The version of weights that nobody has labelled."""


def _possible_path(path: str) -> str:
    if "\0" in path or any(len(name.encode()) > 255 for name in path.split("/")):
        raise ValueError("no file can have this name")
    return path


_Path = Annotated[str, Field(max_length=2048), AfterValidator(_possible_path)]


class _Folder(BaseModel):
    weights_path: _Path


class _Reload(BaseModel):  # type: ignore[no-redef]  # pydantic's plugin has a `kwargs` of its own
    method: Literal["reload_weights"]
    kwargs: _Folder


class _Membership(BaseModel):
    host: str = Field(max_length=255, pattern=r"^[\w.:-]+$")
    port: int = Field(gt=0, le=65535)
    number: int
    size: int = Field(ge=2, le=2**16)
    member: int = Field(ge=1, le=2**16)


class _Receive(BaseModel):  # type: ignore[no-redef]
    method: Literal["receive_weights"]
    kwargs: _Membership


class _Rpc(RootModel[_Reload | _Receive]):
    root: _Reload | _Receive = Field(discriminator="method")


class _Version(BaseModel):
    new_version: str = Field(pattern=r"^(0|[1-9][0-9]{0,17})$")


class _Adapter(BaseModel):
    lora_name: str = Field(min_length=1, max_length=256)
    lora_path: _Path = "."


def version_label(version: int | None) -> str:
    return "default" if version == UNLABELLED_VERSION else str(version)


async def pause(service: ServedModel, http: HttpRequest) -> Response:
    if http.query_params.get("mode", "keep") != "keep":
        raise ApiError(400, "A pause keeps the requests in flight: mode must be keep.", "unsupported_parameter", "mode")
    await service.sampler.pause()
    return JSONResponse({"status": "paused"})


async def resume(service: ServedModel, http: HttpRequest) -> Response:
    if not service.receiver.weights_intact:
        raise ApiError(409, "A weight update broke off. Send another one first.")
    await service.sampler.resume()
    return JSONResponse({"status": "resumed"})


async def collective_rpc(service: ServedModel, http: HttpRequest) -> Response:
    match (await read_request(http, _Rpc)).root.kwargs:
        case _Folder(weights_path=folder):
            await _update(service, partial(service.receiver.read_weights, Path(folder)))
        case _Membership() as given:
            rendezvous = Rendezvous(given.host, given.port, given.number, given.size)
            await _update(service, partial(service.receiver.receive, rendezvous, given.member))
    service.adapters.clear()
    return JSONResponse({"results": [None]})


async def load_lora_adapter(service: ServedModel, http: HttpRequest) -> Response:
    asked = await read_request(http, _Adapter)
    await _update(service, partial(service.receiver.read_adapter, Path(asked.lora_path)))
    service.adapters = [*(name for name in service.adapters if name != asked.lora_name), asked.lora_name]
    return JSONResponse({"status": "loaded"})


async def unload_lora_adapter(service: ServedModel, http: HttpRequest) -> Response:
    name = (await read_request(http, _Adapter)).lora_name
    if name not in service.adapters:
        raise ApiError(404, f"There is no adapter {name}.", "model_not_found", "lora_name")
    if name == service.adapters[-1]:
        await _update(service, service.receiver.drop_adapter)
        service.adapters.clear()
    else:
        service.adapters.remove(name)
    return JSONResponse({"status": "unloaded"})


async def update_weight_version(service: ServedModel, http: HttpRequest) -> Response:
    label = (await read_request(http, _Version)).new_version
    await service.sampler.between_steps(partial(service.sampler.engine.publish, int(label)))
    return JSONResponse({"success": True, "new_version": label})


async def weight_info(service: ServedModel, http: HttpRequest) -> Response:
    return JSONResponse({"weight_version": version_label(service.sampler.engine.version)})


async def _update(service: ServedModel, change: Callable[[], None]) -> None:
    engine = service.sampler.engine

    def change_and_forget_the_cache() -> None:
        change()
        engine.publish(UNLABELLED_VERSION)

    try:
        await service.sampler.between_steps(change_and_forget_the_cache)
    except UserError as error:
        raise ApiError(400, str(error), "invalid_update") from None
    finally:
        if not service.receiver.weights_intact:
            await service.sampler.pause()
