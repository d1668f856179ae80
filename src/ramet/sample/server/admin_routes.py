"""The routes that update the server's weights. They are vLLM's, so that one client can update both kinds of server.

A run calls `/pause`, then `/collective_rpc` or `/v1/load_lora_adapter`, then `/update_weight_version`, and `/resume`.
"""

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
"""The version of weights that were loaded, but have not been given a version by `/update_weight_version`."""


def _check_path(path: str) -> str:
    """Refuse a path that would make the operating system raise an error other than "not found"."""
    if "\0" in path or any(len(name.encode()) > 255 for name in path.split("/")):
        raise ValueError("no file can have this name")
    return path


_Path = Annotated[str, Field(max_length=2048), AfterValidator(_check_path)]


class _ReloadArguments(BaseModel):
    weights_path: _Path


class _ReloadWeights(BaseModel):  # type: ignore[no-redef]  # Pydantic's mypy plugin has a `kwargs` of its own.
    """A call that loads the weights from a folder."""

    method: Literal["reload_weights"]
    kwargs: _ReloadArguments


class _ReceiveArguments(BaseModel):
    """The fields of a `Rendezvous`, and this server's rank in the broadcast group, where the trainer has rank 0."""

    host: str = Field(max_length=255, pattern=r"^[\w.:-]+$")
    port: int = Field(gt=0, le=65535)
    number: int
    size: int = Field(ge=2, le=2**16)
    member: int = Field(ge=1, le=2**16)


class _ReceiveWeights(BaseModel):  # type: ignore[no-redef]
    """A call that receives the weights from a trainer's broadcast. vLLM does not have this method."""

    method: Literal["receive_weights"]
    kwargs: _ReceiveArguments


class _RpcBody(RootModel[_ReloadWeights | _ReceiveWeights]):
    root: _ReloadWeights | _ReceiveWeights = Field(discriminator="method")


class _VersionBody(BaseModel):
    new_version: str = Field(pattern=r"^(0|[1-9][0-9]{0,17})$")


class _AdapterBody(BaseModel):
    lora_name: str = Field(min_length=1, max_length=256)
    lora_path: _Path = "."


def version_label(version: int | None) -> str:
    """Return a weight version as vLLM spells it."""
    return "default" if version == UNLABELLED_VERSION else str(version)


async def pause(served: ServedModel, http: HttpRequest) -> Response:
    """Stop stepping the engine. Requests in flight stay in it, and go on after `/resume`."""
    if http.query_params.get("mode", "keep") != "keep":
        raise ApiError(400, "A pause keeps the requests in flight: mode must be keep.", "unsupported_parameter", "mode")
    await served.sampler.pause()
    return JSONResponse({"status": "paused"})


async def resume(served: ServedModel, http: HttpRequest) -> Response:
    """End a pause, unless an update has left the weights half written."""
    if not served.receiver.weights_intact:
        raise ApiError(409, "A weight update broke off. Send another one first.")
    await served.sampler.resume()
    return JSONResponse({"status": "resumed"})


async def collective_rpc(served: ServedModel, http: HttpRequest) -> Response:
    """Replace the weights, from a folder or from a trainer's broadcast."""
    body = await read_request(http, _RpcBody)
    arguments = body.root.kwargs
    if isinstance(arguments, _ReloadArguments):
        await _change_weights(served, partial(served.receiver.read_weights, Path(arguments.weights_path)))
    else:
        rendezvous = Rendezvous(arguments.host, arguments.port, arguments.number, arguments.size)
        await _change_weights(served, partial(served.receiver.receive, rendezvous, arguments.member))
    served.adapters.clear()
    return JSONResponse({"results": [None]})


async def load_lora_adapter(served: ServedModel, http: HttpRequest) -> Response:
    """Load a LoRA adapter in place of the active one."""
    body = await read_request(http, _AdapterBody)
    await _change_weights(served, partial(served.receiver.read_adapter, Path(body.lora_path)))
    if body.lora_name in served.adapters:
        served.adapters.remove(body.lora_name)
    served.adapters.append(body.lora_name)
    return JSONResponse({"status": "loaded"})


async def unload_lora_adapter(served: ServedModel, http: HttpRequest) -> Response:
    """Forget an adapter's name. If it is the active adapter, the model goes back to its base weights."""
    body = await read_request(http, _AdapterBody)
    if body.lora_name not in served.adapters:
        raise ApiError(404, f"There is no adapter {body.lora_name}.", "model_not_found", "lora_name")
    if body.lora_name == served.adapters[-1]:
        await _change_weights(served, served.receiver.drop_adapter)
        served.adapters.clear()
    else:
        served.adapters.remove(body.lora_name)
    return JSONResponse({"status": "unloaded"})


async def update_weight_version(served: ServedModel, http: HttpRequest) -> Response:
    """Give the current weights the version that completions will report from now on."""
    body = await read_request(http, _VersionBody)
    await served.sampler.between_steps(partial(served.sampler.engine.publish, int(body.new_version)))
    return JSONResponse({"success": True, "new_version": body.new_version})


async def weight_info(served: ServedModel, http: HttpRequest) -> Response:
    """Report the version of the current weights."""
    return JSONResponse({"weight_version": version_label(served.sampler.engine.version)})


async def _change_weights(served: ServedModel, change: Callable[[], None]) -> None:
    """Run `change` between two steps of the engine. If it leaves the weights half written, pause the engine."""

    def change_and_invalidate_cache() -> None:
        change()
        served.sampler.engine.publish(UNLABELLED_VERSION)

    try:
        await served.sampler.between_steps(change_and_invalidate_cache)
    except UserError as error:
        raise ApiError(400, str(error), "invalid_update") from None
    finally:
        if not served.receiver.weights_intact:
            await served.sampler.pause()
