"""`ramet serve`: the embedded engine behind HTTP."""

import gc
import logging
import socket
import sys
from contextlib import closing, suppress
from typing import Any, Self

from pydantic import Field, model_validator

from ramet.config.help import format_help
from ramet.config.loader import load_arguments
from ramet.config.schemas import ModelUseConfig
from ramet.options import with_name_as_typed
from ramet.sample.config import API_KEY_VARIABLE, ServerConfig
from ramet.system.signals import Stop, Stopped, run_to_completion
from ramet.web.addresses import is_loopback, listen, url_of
from ramet.web.config import read_key

SWITCH_SECONDS = 0.0002
"""How long a thread that reads a large request keeps the interpreter's lock from one that wants it.

The device's thread waits this long after each tensor operation, and Python's default is 5 ms.
"""


class ServeConfig(ModelUseConfig):
    seq_len: int = Field(2048, ge=2)
    """The longest prompt and reply together, in tokens."""
    server: ServerConfig = Field(default_factory=ServerConfig)

    @property
    def context(self) -> int:
        return self.seq_len

    @property
    def key(self) -> str:
        given = self.server.api_key
        return given.get_secret_value() if given else read_key(API_KEY_VARIABLE, API_KEY_VARIABLE)

    @model_validator(mode="before")
    @classmethod
    def _the_model_is_served_as_typed(cls, config: Any) -> Any:
        if not isinstance(config, dict) or not isinstance(config.get("model"), dict):
            return config
        typed = with_name_as_typed(config["model"]).get("name")
        return config | {"server": {"model_name": typed or None} | config.get("server", {})}

    @model_validator(mode="after")
    def _the_network_needs_a_key(self) -> Self:
        if not self.key and not is_loopback(self.server.host):
            raise ValueError(
                f"Whoever reaches {self.server.host} could use the model. Set {API_KEY_VARIABLE} or server.api_key."
            )
        return self


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print("usage: ramet serve [@ FILE]... [--dotted.key VALUE]...", "", format_help(ServeConfig), sep="\n")
        return
    config = load_arguments(ServeConfig, arguments)
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    listener = listen(config.server.host, config.server.port)  # a taken port is refused before the model loads
    with listener, Stop("Stopping.") as stop, suppress(Stopped):
        run_to_completion(_serve(config, listener, stop))


async def _serve(config: ServeConfig, listener: socket.socket, stop: Stop) -> None:
    # These bring in torch, which help and mistakes do without.
    from ramet.model.device import Device
    from ramet.runtime.local_model import frozen_model
    from ramet.sample.server.admin_routes import UNLABELLED_VERSION
    from ramet.sample.server.app import server_app
    from ramet.sample.server.served_model import ServedModel
    from ramet.web.serving import serve_while
    from ramet.weights.receiver import WeightReceiver

    with closing(Device()) as device:
        async with frozen_model(device, config, config.model.name, config.renderer) as model:
            routing = model.language_model.routing
            routing.records_routes = bool(routing.layers)
            await model.sampler.publish(UNLABELLED_VERSION)
            receiver = WeightReceiver(model.language_model)
            service = ServedModel(
                name=config.server.model_name or model.name,
                location=model.name,
                seq_len=config.seq_len,
                renderer=model.renderer,
                sampler=model.sampler,
                scorer=model,
                receiver=receiver,
                image_hosts=config.server.image_hosts,
            )
            app = server_app(service, config.key)
            sys.setswitchinterval(SWITCH_SECONDS)
            gc.freeze()  # Each full collection would walk all that torch has loaded, while every client waits.
            print(f"Serving {service.name} at {url_of(listener)}/v1", flush=True)
            await serve_while(app, listener, stop.wait())
