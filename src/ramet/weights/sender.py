"""The trainer's side of an update. Every rank calls these together: all gather, and the first writes or sends."""

import logging
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import torch.distributed as dist
from safetensors import SafetensorError
from torch import Tensor

from ramet.model.hf import peft_format
from ramet.model.hf.export import export_layers, write_shards
from ramet.model.language_model import LanguageModel
from ramet.model.lora.targets import ROUTER_PATTERN
from ramet.model.named_weights import gather_adapter
from ramet.weights.broadcast import BroadcastGroup, Rendezvous, open_store

logger = logging.getLogger(__name__)


class WeightSender:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._store: dist.TCPStore | None = None
        self._link: BroadcastGroup | None = None

    def write(self, folder: Path) -> str | None:
        """As safetensors under the published names, or under LoRA as peft's files. Returns why it could not."""
        model, factors = self._model, gather_adapter(self._model)
        layers, failure = iter(()) if model.adapter else self._layers(), None
        try:
            if not model.mesh.rank:
                folder.mkdir(parents=True, exist_ok=True)
                if model.adapter:
                    peft_format.write_adapter(model.adapter, factors, folder, "float32")
                else:
                    model.hf_model.config.save_pretrained(folder)
                    write_shards(model, self._under_every_name(layers), folder)
        except (OSError, SafetensorError) as error:
            failure = str(error)
        deque(layers, maxlen=0)  # so that the ranks stay in step, and can still save
        return failure

    def rendezvous_address(self, engine_host: str) -> tuple[str, int] | None:
        if self._model.mesh.rank:
            return None
        self._store = self._store or open_store(engine_host)
        return self._store.host, self._store.port

    def broadcast(self, rendezvous: Rendezvous) -> None:
        """An engine's failure is no failure of the trainer: the launcher hears of it from the engines."""
        model, factors = self._model, gather_adapter(self._model)
        settings, tensors = peft_format.to_peft(model.adapter, factors) if model.adapter else (None, None)
        layers = iter([tensors]) if tensors else self._layers()
        if not model.mesh.rank:
            with self._sparing_the_trainer():
                if self._link is None or self._link.rendezvous != rendezvous:
                    self._link = BroadcastGroup(rendezvous, 0, model.device)
                self._link.send_value(settings)
        for layer in chain(layers, [{}]):  # every rank gathers to the end, whatever becomes of the link
            with self._sparing_the_trainer():
                if self._link:
                    self._link.send_tensors(layer)

    @contextmanager
    def _sparing_the_trainer(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            logger.warning("The broadcast to the engines failed: %s", error)
            self._link = None

    def _under_every_name(self, layers: Iterator[dict[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """vLLM keeps a packed copy of a tied head on a CPU, and renews it only if the update names the head."""
        tied = self._model.hf_model.all_tied_weights_keys
        for layer in layers:
            yield from ((name, tensor.cpu()) for name, tensor in layer.items())
            yield from ((second, layer[first].to("cpu", copy=True)) for second, first in tied.items() if first in layer)

    def _layers(self) -> Iterator[dict[str, Tensor]]:
        """Matrices go in the dtype that they are multiplied in. Vectors and routers may be needed in fp32."""
        return export_layers(
            self._model,
            self._model.compute_dtype,
            lambda name, tensor: tensor.ndim < 2 or bool(ROUTER_PATTERN.search(name)),
        )
