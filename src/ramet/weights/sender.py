"""The trainer's side of a weight update: writing the weights to a folder, or broadcasting them to the engines.

An update holds either all the weights, under the names that the model's published checkpoint uses, or only the LoRA
adapter, in peft's format. Sharded weights are gathered one layer at a time, so no rank ever holds the whole model.
"""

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
from ramet.weights.broadcast import SENDER_RANK, BroadcastGroup, Rendezvous, open_store

logger = logging.getLogger(__name__)


class WeightSender:
    """Sends a trained model's current weights.

    Every rank has a sender, and all ranks must call each method together. They all take part in gathering the weights,
    and rank 0 writes or sends them.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._store: dist.TCPStore | None = None
        self._group: BroadcastGroup | None = None

    def write(self, folder: Path) -> str | None:
        """Write the update to a folder, as safetensors or as a peft adapter.

        If the files cannot be written, return the reason. An exception would leave the other ranks in a collective.
        """
        model = self._model
        adapter_weights = gather_adapter(model)
        layers = iter(()) if model.adapter else self._gather_layers()
        failure = None
        if model.mesh.rank == 0:
            try:
                folder.mkdir(parents=True, exist_ok=True)
                if model.adapter:
                    peft_format.write_adapter(model.adapter, adapter_weights, folder, "float32")
                else:
                    model.hf_model.config.save_pretrained(folder)
                    write_shards(model, self._with_tied_names(layers), folder)
            except (OSError, SafetensorError) as error:
                failure = str(error)
        # Every rank gathers every layer, even after a failure, so that the ranks stay in step and can still save.
        deque(layers, maxlen=0)
        return failure

    def rendezvous_address(self, engine_host: str) -> tuple[str, int] | None:
        """Return the host and port at which engines can join a broadcast. Every rank but the first returns None."""
        if self._model.mesh.rank != 0:
            return None
        if self._store is None:
            self._store = open_store(engine_host)
        return self._store.host, self._store.port

    def broadcast(self, rendezvous: Rendezvous) -> None:
        """Broadcast the update to the engines, each of which must be calling `WeightReceiver.receive`.

        The transfer starts with the adapter's peft config, or with None if it holds all the weights. A failure is only
        logged here, because the trainer can carry on, and the launcher hears of it from the engines.
        """
        model = self._model
        adapter_weights = gather_adapter(model)
        peft_config = None
        peft_tensors = None
        if model.adapter:
            peft_config, peft_tensors = peft_format.to_peft(model.adapter, adapter_weights)
        batches = iter([peft_tensors]) if peft_tensors else self._gather_layers()

        if model.mesh.rank == 0:
            with self._dropping_group_on_failure():
                if self._group is None or self._group.rendezvous != rendezvous:
                    self._group = BroadcastGroup(rendezvous, SENDER_RANK, model.device)
                self._group.send_json(peft_config)
        # Every rank gathers every layer, even after the broadcast has failed. The empty batch ends the transfer.
        for batch in chain(batches, [{}]):
            with self._dropping_group_on_failure():
                if self._group:
                    self._group.send_tensors(batch)

    @contextmanager
    def _dropping_group_on_failure(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            logger.warning("The broadcast to the engines failed: %s", error)
            self._group = None

    def _gather_layers(self) -> Iterator[dict[str, Tensor]]:
        """Yield the whole weights one layer at a time, with the matrices cast to the compute dtype."""
        return export_layers(self._model, self._model.compute_dtype, _may_need_fp32)

    def _with_tied_names(self, layers: Iterator[dict[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight on the CPU, and a tied weight under both of its names.

        On a CPU, vLLM keeps a packed copy of a tied output head, and renews it only if the update names the head.
        """
        tied_names = self._model.hf_model.all_tied_weights_keys
        for layer in layers:
            for name, tensor in layer.items():
                yield name, tensor.cpu()
            for alias, name in tied_names.items():
                if name in layer:
                    yield alias, layer[name].to("cpu", copy=True)


def _may_need_fp32(name: str, tensor: Tensor) -> bool:
    """Return whether an engine may use this weight in fp32, as it may any vector and the weights of MoE routers."""
    return tensor.ndim < 2 or bool(ROUTER_PATTERN.search(name))
