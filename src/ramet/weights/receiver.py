"""An engine's side of a weight update: loading new weights or a LoRA adapter into the model that it serves.

The update comes from a folder, or by a broadcast from the trainer's `WeightSender`. Whole weights arrive under their
*published names*, those of the model's checkpoint on the hub. `transformers` renames or stacks some of them in memory,
so they are converted as they are loaded.
"""

import copy
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ramet.errors import UserError
from ramet.model import packed_weights
from ramet.model.adapter import is_adapter_parameter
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
from ramet.model.lora.inject import fill_adapter
from ramet.model.lora.targets import vocabulary_layers
from ramet.model.named_weights import adapter_weights, named_weights
from ramet.weights.broadcast import BroadcastGroup, Rendezvous

Shapes = Mapping[str, Sequence[int]]
"""The shapes of some tensors, by name."""


class WeightReceiver:
    """Applies updates to an engine's model. Call its methods on the device's thread, between the engine's steps.

    A `UserError` means that the update does not fit the model. An update in files is checked before any weight changes.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._group: BroadcastGroup | None = None
        self._initial_adapter: PeftAdapter | None = None
        """The adapter that the model was loaded with, if any. It is restored when a later adapter is dropped."""
        if hasattr(model.hf_model, "attached_adapter"):
            values = adapter_weights(model.hf_model, named_weights(model.hf_model))
            self._initial_adapter = PeftAdapter(model.hf_model.attached_adapter.spec, copy.deepcopy(values))
        self.weights_intact = True
        """Whether the weights can be sampled from. After an update breaks off, they cannot until another succeeds."""

    def read_weights(self, folder: Path) -> None:
        """Replace all the model's weights with those in a folder of safetensors files."""
        self._check_takes_whole_weights()
        try:
            files = tensor_files(folder)
            stored_shapes = _read_shapes(set(files.values()))
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise UserError(f"The weights in {folder} cannot be read: {error}") from None
        if not files:
            raise UserError(f"{folder} holds no model.safetensors, and no index of such files.")
        shapes = {name: shape for name, shape in stored_shapes.items() if name in files and not self._is_ignored(name)}
        _check_shapes(shapes, self._expected_shapes)
        if separately_stored_heads(self._model.hf_model, folder):
            raise UserError(
                f"The weights in {folder} have an output head of their own, but this model's is tied to its embedding."
            )
        readers: TensorReaders = {name: partial(read_tensor, files[name], name) for name in self._expected_shapes}
        self._load_weights([readers])

    def read_adapter(self, folder: Path) -> None:
        """Load the peft adapter in a folder, in place of any adapter that the model has."""
        self._load_adapter(read_adapter(self._model.hf_model, folder))

    def drop_adapter(self) -> None:
        """Go back to the adapter that the model was loaded with, or to no adapter if it had none."""
        if self._initial_adapter:
            self._load_adapter(self._initial_adapter)
        else:
            self._remove_adapter()

    def receive(self, rendezvous: Rendezvous, rank: int) -> None:
        """Take one update from `WeightSender.broadcast`, as the member of the group that has this rank."""
        # The group is kept only after a success. A failure therefore closes it, which the other members notice.
        group = self._group
        self._group = None
        if group is None or group.rendezvous != rendezvous:
            group = BroadcastGroup(rendezvous, rank, self._model.device)
        peft_config = group.receive_json()
        if peft_config:
            (tensors,) = group.receive_tensors()
            self._load_adapter(from_peft(self._model.hf_model, peft_config, tensors, "that was broadcast"))
        else:
            self._check_takes_whole_weights()
            self._load_weights(self._checked_layers(group.receive_tensors()))
        self._group = group

    def _check_takes_whole_weights(self) -> None:
        if self._initial_adapter:
            raise UserError("This engine serves an adapter folder, so it takes adapters and not whole weights.")

    def _checked_layers(self, layers: Iterable[dict[str, Tensor]]) -> Iterable[TensorReaders]:
        """Check each broadcast layer as it arrives, and check at the end that no weight was missing."""
        received: dict[str, Sequence[int]] = {}
        for layer in layers:
            shapes = {name: tensor.shape for name, tensor in layer.items()}
            expected = {name: self._expected_shapes[name] for name in layer if name in self._expected_shapes}
            _check_shapes(shapes, expected)
            received |= shapes
            yield {name: partial(layer.__getitem__, name) for name in layer}
        _check_shapes(received, self._expected_shapes)

    @torch.no_grad()
    def _load_weights(self, layers: Iterable[TensorReaders]) -> None:
        """Copy whole weights into the model, and remove its adapter."""
        hf_model = self._model.hf_model
        self.weights_intact = False
        self._remove_adapter()
        packed_weights.drop_all(self._model)
        weights = hf_model.state_dict()
        for readers in layers:
            for name, tensor in convert_weights(hf_model, readers, self._name_matches):
                weights[name].copy_(tensor)
        self.weights_intact = True

    def _load_adapter(self, adapter: PeftAdapter) -> None:
        """Copy an adapter's values into the model. Its layers are installed anew only if its structure has changed."""
        hf_model = self._model.hf_model
        if not hasattr(hf_model, "attached_adapter") or hf_model.attached_adapter.spec != adapter.spec:
            self._remove_adapter()
            inject.install_adapter(hf_model, adapter.spec, removable=True)
            hf_model.requires_grad_(False)
        packed_weights.drop(self._model, adapter.spec.replaced_weights)
        fill_adapter(self._model, adapter.spec, adapter.values)

    def _remove_adapter(self) -> None:
        hf_model = self._model.hf_model
        if hasattr(hf_model, "attached_adapter"):
            packed_weights.drop(self._model, hf_model.attached_adapter.spec.replaced_weights)
        inject.remove_adapter(hf_model)

    def _is_ignored(self, name: str) -> bool:
        """Return whether a stored tensor is a harmless extra: a tied weight's second name, or one the model skips."""
        if name in self._expected_shapes:
            return False
        hf_model = self._model.hf_model
        skipped_patterns = hf_model._keys_to_ignore_on_load_unexpected or ()
        return name in hf_model.all_tied_weights_keys or any(re.search(pattern, name) for pattern in skipped_patterns)

    @cached_property
    def _expected_shapes(self) -> Shapes:
        """The shape of each of the base model's weights, by its published name."""
        hf_model = self._model.hf_model
        base = {
            name: weight.to("meta")
            for name, weight in named_weights(hf_model).items()
            if not is_adapter_parameter(name)
        }
        if hasattr(hf_model, "attached_adapter"):
            # The adapter may have resized the embedding and the head, or untied them.
            for name, weight in hf_model.attached_adapter.base_weights.items():
                if name in base:
                    base[name] = weight.to("meta")
            layers = vocabulary_layers(hf_model)
            if layers.tied:
                base.pop(f"{layers.head}.weight", None)
        return {name: tensor.shape for name, tensor in revert_weight_conversion(hf_model, base).items()}

    @cached_property
    def _name_matches(self) -> dict[str, NameMatch]:
        """How each published name converts to a weight of the model in memory."""
        return match_names(self._model.hf_model, self._expected_shapes)


def _read_shapes(files: Iterable[Path]) -> Shapes:
    """Read the shapes of all the tensors in some safetensors files, from the files' headers."""
    shapes = {}
    for file in files:
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118
                shapes[name] = stored.get_slice(name).get_shape()
    return shapes


def _check_shapes(given: Shapes, expected: Shapes) -> None:
    """Raise `UserError` unless the update has exactly the expected tensors, in the expected shapes."""
    unknown = given.keys() - expected.keys()
    if unknown:
        raise UserError(f"The update has the tensor {min(unknown)}, which the model does not have.")
    missing = expected.keys() - given.keys()
    if missing:
        raise UserError(f"The update lacks {len(missing)} of the model's tensors, such as {min(missing)}.")
    for name, shape in expected.items():
        if list(given[name]) != list(shape):
            raise UserError(f"In the update, {name} has the shape {list(given[name])}, but {list(shape)} is expected.")
