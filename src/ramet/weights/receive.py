"""An engine's side of an update. Call it on the device's thread, between steps."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ramet.errors import UserError
from ramet.model import copies, lora, peft_files
from ramet.model.config import LoraConfig
from ramet.model.language_model import LanguageModel
from ramet.model.named_weights import named_weights
from ramet.model.original_names import Match, match_names, stored_tensors
from ramet.model.weight_stream import Readers, converted, read_tensor
from ramet.weights.link import Link, Meeting

Shapes = Mapping[str, Sequence[int]]


class Receiver:
    """A `UserError` means that the update does not fit the model. Files are checked before any weight changes."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._link: Link | None = None
        self._lora: LoraConfig | None = None
        self.whole = True
        """False after an update that broke off, until the next one succeeds."""

    def read_weights(self, folder: Path) -> None:
        try:
            files, shapes = stored_tensors(folder), dict[str, list[int]]()
            for file in set(files.values()):
                with safe_open(file, "pt") as stored:
                    shapes |= {name: stored.get_slice(name).get_shape() for name in stored.keys()}  # noqa: SIM118
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise UserError(f"The weights in {folder} cannot be read: {error}") from None
        if not files:
            raise UserError(f"{folder} holds no model.safetensors, and no index of such files.")
        _check({name: shape for name, shape in shapes.items() if name in files and self._is_used(name)}, self._shapes)
        self._take_weights([{name: partial(read_tensor, files[name], name) for name in self._shapes}])

    def read_adapter(self, folder: Path) -> None:
        try:
            settings = json.loads((folder / peft_files.SETTINGS).read_bytes())
            config, tensors = peft_files.lora_config(settings), load_file(folder / peft_files.WEIGHTS)
        except (OSError, ValueError, KeyError, TypeError, AttributeError, SafetensorError) as error:
            raise UserError(f"The adapter in {folder} cannot be read: {error}") from None
        self._take_adapter(config, tensors)

    def drop_adapter(self) -> None:
        lora.detach(self._model.stock)
        self._lora = None

    def receive(self, meeting: Meeting, member: int) -> None:
        link, self._link = self._link, None  # so that a failure closes it, which the others notice
        if link is None or link.meeting != meeting:
            link = Link(meeting, member, self._model.device)
        if settings := link.receive_value():
            (tensors,) = link.receive_tensors()
            self._take_adapter(peft_files.lora_config(settings), tensors)
        else:
            self._take_weights(self._checked(link.receive_tensors()))
        self._link = link

    def _checked(self, layers: Iterable[dict[str, Tensor]]) -> Iterable[Readers]:
        seen: dict[str, Sequence[int]] = {}
        for layer in layers:
            seen |= {name: tensor.shape for name, tensor in layer.items()}
            _check({name: seen[name] for name in layer}, {n: self._shapes[n] for n in layer if n in self._shapes})
            yield {name: partial(layer.__getitem__, name) for name in layer}
        _check(seen, self._shapes)

    @torch.no_grad()
    def _take_weights(self, layers: Iterable[Readers]) -> None:
        stock, self.whole = self._model.stock, False
        self.drop_adapter()
        copies.drop_all(self._model)
        weights = stock.state_dict()
        for readers in layers:
            for name, tensor in converted(stock, readers, self._matches):
                weights[name].copy_(tensor)
        self.whole = True

    @torch.no_grad()
    def _take_adapter(self, config: LoraConfig, tensors: Mapping[str, Tensor]) -> None:
        stock = self._model.stock
        shapes = lora.factor_shapes(stock, config)
        names = {factor: peft_files.peft_name(factor, shapes) for factor in shapes}
        expected = {
            names[f]: peft_files.in_peft_shape(f, torch.empty(s, device="meta")).shape for f, s in shapes.items()
        }
        _check({name: tensor.shape for name, tensor in tensors.items()}, expected)
        if config != self._lora:
            lora.detach(stock)
            lora.attach(stock, config, seed=0)
            stock.requires_grad_(False)
            self._lora = config
        for factor, shape in shapes.items():
            stock.get_parameter(factor).copy_(peft_files.in_our_shape(factor, tensors[names[factor]], shape))

    def _is_used(self, name: str) -> bool:
        """A published checkpoint may also hold a tied weight's second name, and tensors that the model skips."""
        stock: Any = self._model.stock
        skipped = any(re.search(pattern, name) for pattern in stock._keys_to_ignore_on_load_unexpected or ())
        return name in self._shapes or not (skipped or name in stock.all_tied_weights_keys)

    @cached_property
    def _shapes(self) -> Shapes:
        """By published name."""
        weights = {name: weight.to("meta") for name, weight in named_weights(self._model.stock).items()}
        base = {name: weight for name, weight in weights.items() if not lora.is_adapter_weight(name)}
        return {name: tensor.shape for name, tensor in revert_weight_conversion(self._model.stock, base).items()}

    @cached_property
    def _matches(self) -> dict[str, Match]:
        return match_names(self._model.stock, self._shapes)


def _check(given: Shapes, expected: Shapes) -> None:
    if unknown := given.keys() - expected.keys():
        raise UserError(f"The update has the tensor {min(unknown)}, which the model does not.")
    if missing := expected.keys() - given.keys():
        raise UserError(f"The update lacks {len(missing)} of the model's tensors, such as {min(missing)}.")
    for name, shape in expected.items():
        if list(given[name]) != list(shape):
            raise UserError(f"In the update, {name} has the shape {list(given[name])}, and not {list(shape)}.")
