"""`ramet serve`, which loads a model and serves it over HTTP until it is stopped.

The server answers OpenAI's clients. It is also what a training run starts as an engine, and sends new weights to.
The routes themselves are in `sample/server/`.
"""

import gc
import logging
import socket
import sys
from contextlib import closing, suppress
from typing import Any, Self

from pydantic import Field, model_validator

from ramet.config.help import format_help
from ramet.config.loader import load_arguments
from ramet.config.schemas import DEFAULT_SEQ_LEN, ModelUseConfig, frozen_session_config
from ramet.model import model_files
from ramet.options import with_name_as_typed
from ramet.sample.config import API_KEY_VARIABLE, ServerConfig
from ramet.system.concurrency import background_tasks
from ramet.system.signals import Stop, Stopped, run_to_completion
from ramet.web.addresses import is_loopback, listen, url_of
from ramet.web.config import read_key

SWITCH_SECONDS = 0.0002
"""How long a thread that reads a large request keeps the interpreter's lock from one that wants it.

The device's thread waits this long after each tensor operation, and Python's default is 5 ms.
"""


class ServeConfig(ModelUseConfig):
    """The config of `ramet serve`."""

    seq_len: int = Field(DEFAULT_SEQ_LEN, ge=2)
    """The longest prompt and reply together, in tokens."""
    server: ServerConfig = Field(default_factory=ServerConfig)

    @property
    def context(self) -> int:
        return self.seq_len

    @property
    def key(self) -> str:
        """The API key that clients must send. It is empty if there is none."""
        given = self.server.api_key
        return given.get_secret_value() if given else read_key(API_KEY_VARIABLE, API_KEY_VARIABLE)

    @model_validator(mode="before")
    @classmethod
    def _the_model_is_served_as_typed(cls, config: Any) -> Any:
        """Serve the model under the name that the user typed, and not under the absolute path that it stands for."""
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
    listener = listen(config.server.host, config.server.port)  # A taken port is refused before the model loads.
    with listener, Stop("Stopping.") as stop, suppress(Stopped):
        run_to_completion(_serve(config, listener, stop))


async def _serve(config: ServeConfig, listener: socket.socket, stop: Stop) -> None:
    # These import torch, which `--help` and mistakes in the config do without.
    from ramet.model.device import Device
    from ramet.runtime.tokenizer import check_embedding, load_renderer
    from ramet.runtime.worker import WorkerSpec
    from ramet.runtime.worker_group import LocalWorkers
    from ramet.sample.server.admin_routes import UNLABELLED_VERSION
    from ramet.sample.server.app import server_app
    from ramet.sample.server.served_model import ServedModel
    from ramet.web.serving import serve_while
    from ramet.weights.receiver import WeightReceiver

    name = config.model.name
    folder = model_files.fetch(name)
    renderer = load_renderer(name, folder, config.renderer, config.seq_len)
    check_embedding(name, folder, renderer)
    model_config = frozen_session_config(config, name, config.renderer)
    spec = WorkerSpec(model_config, folder, renderer.tokenizer, renderer.stop_ids, start=None, takes_updates=True)

    # A server uses a worker and an engine without a session, because its clients decide when its weights change.
    with closing(Device()) as device:
        workers = LocalWorkers(device)
        await workers.start(spec)
        sampler = await workers.build_sampler(model_config, renderer)
        model = workers.worker.model
        model.routing.records_routes = bool(model.routing.layers)  # Any request may ask for its tokens' experts.
        await sampler.publish(UNLABELLED_VERSION)
        served = ServedModel(
            name=config.server.model_name or name,
            location=name,
            seq_len=config.seq_len,
            renderer=renderer,
            sampler=sampler,
            scorer=workers,
            receiver=WeightReceiver(model),
            image_hosts=config.server.image_hosts,
        )
        app = server_app(served, config.key)
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.freeze()  # Otherwise each full collection would walk all that torch has loaded, while every client waits.
        print(f"Serving {served.name} at {url_of(listener)}/v1", flush=True)
        async with background_tasks(sampler.serve()):
            await serve_while(app, listener, stop.wait())
