"""The sampler's copies of the weights, in the form that the device multiplies fastest at a few rows."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ramet.model import native, products
from ramet.model.language_model import LanguageModel

TYPICAL_ROWS = 16
SAME_INPUT = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
"""Siblings that are multiplied as one. Were their inputs to differ, the results would still be right."""


class PackedLinear(nn.Linear):
    """Uses its packed copy in inference mode, which only the engine enters, and is a plain `Linear` otherwise."""

    packed: "Packed | None" = None

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is None or not torch.is_inference_mode_enabled():
            return products.linear(input, self.weight, self.bias)
        return self.packed.output_of(self, input)


class Packed:
    """The weights of some layers, stacked. The first that is called computes for all, and each takes its part."""

    def __init__(self, layers: list[PackedLinear], dtype: torch.dtype) -> None:
        self.layers, self._sizes = layers, [len(layer.weight) for layer in layers]
        self.weight = _stacked([layer.weight for layer in layers]).to(dtype)
        self.bias = None if layers[0].bias is None else _stacked([layer.bias for layer in layers])
        self.is_native = len(self.weight) >= native.BLOCK and native.takes(self.weight)
        if self.is_native:
            self.weight = self.weight.contiguous()
        elif self.weight.is_cpu and dtype == torch.float32 and torch.backends.mkldnn.is_available():
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, TYPICAL_ROWS)
        self._input: Tensor | None = None
        self._waiting: dict[PackedLinear, Tensor] = {}

    @property
    def is_trained(self) -> bool:
        weights = (weight for layer in self.layers for weight in (layer.weight, layer.bias) if weight is not None)
        return any(weight.requires_grad for weight in weights)

    def output_of(self, layer: PackedLinear, input: Tensor) -> Tensor:
        if len(self.layers) == 1:
            return self._product(input)
        if input is not self._input or layer not in self._waiting:
            self._waiting = dict(zip(self.layers, self._product(input).split_with_sizes(self._sizes, -1), strict=True))
        output = self._waiting.pop(layer)
        self._input = input if self._waiting else None
        return output

    def _product(self, input: Tensor) -> Tensor:
        if self.is_native and native.has_few_rows(input):
            return native.linear(input, self.weight, self.bias)
        if self.weight.is_mkldnn:
            return products.onednn_linear(input, self.weight, self.bias)
        return products.linear(input, self.weight, self.bias)


def swap_linears(model: LanguageModel) -> None:
    routers = {module for layer in model.routing.layers for module in layer.router.modules()}  # they may need fp32
    for module in model.modules():
        if type(module) is nn.Linear and module not in routers:
            module.__class__ = PackedLinear


def multiplied_together(parent: nn.Module) -> Iterator[list[PackedLinear]]:
    layers = {name: child for name, child in parent.named_children() if isinstance(child, PackedLinear)}
    for names in SAME_INPUT:
        if all(name in layers for name in names) and len({_kind(layers[name]) for name in names}) == 1:
            yield [layers.pop(name) for name in names]
    yield from ([layer] for layer in layers.values())


def _kind(layer: PackedLinear) -> tuple[int, bool]:
    return layer.in_features, layer.bias is None


def _stacked(tensors: list[Tensor]) -> Tensor:
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0].detach()
