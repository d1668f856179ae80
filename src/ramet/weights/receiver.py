"""An engine's side of an update. Call it on the device's thread, between steps."""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ramet.errors import UserError
from ramet.model import packed_weights
from ramet.model.hf.peft_format import PeftAdapter, from_peft, read_adapter
from ramet.model.hf.weight_reader import (
    NameMatch,
    TensorReaders,
    convert_weights,
    match_names,
    read_tensor,
    separately_stored_heads,
    tensor_files,
)
from ramet.model.language_model import LanguageModel
from ramet.model.lora import inject
from ramet.model.lora.adapter import is_adapter_parameter
from ramet.model.lora.inject import fill_adapter
from ramet.model.lora.targets import vocabulary_layers
from ramet.model.named_weights import adapter_weights, named_weights
from ramet.weights.broadcast import BroadcastGroup, Rendezvous

Shapes = Mapping[str, Sequence[int]]


class WeightReceiver:
    """A `UserError` means that the update does not fit the model. Files are checked before any weight changes."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._link: BroadcastGroup | None = None
        self._own_adapter: PeftAdapter | None = None
        """The adapter that the model was loaded with. It comes back when a later one is dropped."""
        if hasattr(model.hf_model, "attached_adapter"):
            values = adapter_weights(model.hf_model, named_weights(model.hf_model))
            self._own_adapter = PeftAdapter(model.hf_model.attached_adapter.spec, copy.deepcopy(values))
        self.weights_intact = True
        """False after an update that broke off, until the next one succeeds."""

    def read_weights(self, folder: Path) -> None:
        self._refuse_weights_under_an_adapter()
        try:
            files, shapes = tensor_files(folder), dict[str, list[int]]()
            for file in set(files.values()):
                with safe_open(file, "pt") as stored:
                    shapes |= {name: stored.get_slice(name).get_shape() for name in stored.keys()}  # noqa: SIM118
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise UserError(f"The weights in {folder} cannot be read: {error}") from None
        if not files:
            raise UserError(f"{folder} holds no model.safetensors, and no index of such files.")
        _check({name: shape for name, shape in shapes.items() if name in files and self._is_used(name)}, self._shapes)
        if separately_stored_heads(self._model.hf_model, folder):
            raise UserError(f"The weights in {folder} have a head of their own, and this model's is its embedding.")
        self._take_weights([{name: partial(read_tensor, files[name], name) for name in self._shapes}])

    def read_adapter(self, folder: Path) -> None:
        self._take_adapter(read_adapter(self._model.hf_model, folder))

    def drop_adapter(self) -> None:
        if self._own_adapter:
            self._take_adapter(self._own_adapter)
        else:
            self._detach()

    def receive(self, rendezvous: Rendezvous, member: int) -> None:
        link, self._link = self._link, None  # so that a failure closes it, which the others notice
        if link is None or link.rendezvous != rendezvous:
            link = BroadcastGroup(rendezvous, member, self._model.device)
        if settings := link.receive_value():
            (tensors,) = link.receive_tensors()
            self._take_adapter(from_peft(self._model.hf_model, settings, tensors, "that was broadcast"))
        else:
            self._refuse_weights_under_an_adapter()
            self._take_weights(self._checked(link.receive_tensors()))
        self._link = link

    def _refuse_weights_under_an_adapter(self) -> None:
        if self._own_adapter:
            raise UserError("This engine serves an adapter folder, so it takes adapters and not whole weights.")

    def _checked(self, layers: Iterable[dict[str, Tensor]]) -> Iterable[TensorReaders]:
        seen: dict[str, Sequence[int]] = {}
        for layer in layers:
            seen |= {name: tensor.shape for name, tensor in layer.items()}
            _check({name: seen[name] for name in layer}, {n: self._shapes[n] for n in layer if n in self._shapes})
            yield {name: partial(layer.__getitem__, name) for name in layer}
        _check(seen, self._shapes)

    @torch.no_grad()
    def _take_weights(self, layers: Iterable[TensorReaders]) -> None:
        hf_model, self.weights_intact = self._model.hf_model, False
        self._detach()
        packed_weights.drop_all(self._model)
        weights = hf_model.state_dict()
        for readers in layers:
            for name, tensor in convert_weights(hf_model, readers, self._matches):
                weights[name].copy_(tensor)
        self.weights_intact = True

    def _take_adapter(self, adapter: PeftAdapter) -> None:
        hf_model = self._model.hf_model
        if not hasattr(hf_model, "attached_adapter") or hf_model.attached_adapter.spec != adapter.spec:
            self._detach()
            inject.install_adapter(hf_model, adapter.spec, removable=True)
            hf_model.requires_grad_(False)
        packed_weights.drop(self._model, adapter.spec.replaced_weights)
        fill_adapter(self._model, adapter.spec, adapter.values)

    def _detach(self) -> None:
        hf_model = self._model.hf_model
        if hasattr(hf_model, "attached_adapter"):
            packed_weights.drop(self._model, hf_model.attached_adapter.spec.replaced_weights)
        inject.remove_adapter(hf_model)

    def _is_used(self, name: str) -> bool:
        """A published checkpoint may also hold a tied weight's second name, and tensors that the model skips."""
        hf_model: Any = self._model.hf_model
        skipped = any(re.search(pattern, name) for pattern in hf_model._keys_to_ignore_on_load_unexpected or ())
        return name in self._shapes or not (skipped or name in hf_model.all_tied_weights_keys)

    @cached_property
    def _shapes(self) -> Shapes:
        """By published name."""
        weights = {name: weight.to("meta") for name, weight in named_weights(self._model.hf_model).items()}
        base = {name: weight for name, weight in weights.items() if not is_adapter_parameter(name)}
        if hasattr(self._model.hf_model, "attached_adapter"):  # It may have resized or untied some of them.
            replaced = self._model.hf_model.attached_adapter.base_weights
            base |= {name: weight.to("meta") for name, weight in replaced.items() if name in base}
            layers = vocabulary_layers(self._model.hf_model)
            if layers.tied:
                base.pop(f"{layers.head}.weight", None)
        return {name: tensor.shape for name, tensor in revert_weight_conversion(self._model.hf_model, base).items()}

    @cached_property
    def _matches(self) -> dict[str, NameMatch]:
        return match_names(self._model.hf_model, self._shapes)


def _check(given: Shapes, expected: Shapes) -> None:
    if unknown := given.keys() - expected.keys():
        raise UserError(f"The update has the tensor {min(unknown)}, which the model does not.")
    if missing := expected.keys() - given.keys():
        raise UserError(f"The update lacks {len(missing)} of the model's tensors, such as {min(missing)}.")
    for name, shape in expected.items():
        if list(given[name]) != list(shape):
            raise UserError(f"In the update, {name} has the shape {list(given[name])}, and not {list(shape)}.")
