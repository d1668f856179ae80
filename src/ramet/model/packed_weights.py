"""The sampler's packed copies of the linear layers' weights.

The sampler and the trainer can share one model. But a decoding step multiplies only a few rows, which is fastest with
the weights in another form: cast to the compute dtype, laid out for the kernel, and with the layers that read the same
input (such as q, k and v) stacked into one matrix. That form is a *packed copy*.

A `PackedLinear` uses its copy in inference mode, which only the sampler enters. The sampler calls `build_missing`
before it samples. Whoever changes weights must first drop the copies of them, with one of the `drop` functions.
"""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from ramet.model import fused_block
from ramet.model.cpu import matmul, native
from ramet.model.language_model import LanguageModel

TYPICAL_ROWS = 16
"""The batch size for which oneDNN is asked to lay the weights out."""
SAME_INPUT = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
"""Sibling layers that usually read the same input. If their inputs do differ, the results are still right."""


class PackedLinear(nn.Linear):
    """A linear layer that uses its packed copy in inference mode, and its own weight otherwise."""

    packed: "PackedWeights | None" = None

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is None or not torch.is_inference_mode_enabled():
            return matmul.linear(input, self.weight, self.bias)
        return self.packed.output_of(self, input)


class PackedWeights:
    """The packed copy of one linear layer, or of several that read the same input.

    The first of the layers to be called does the matmul for all of them, and the others then pick up their outputs.
    """

    def __init__(self, layers: list[PackedLinear], dtype: torch.dtype) -> None:
        self.layers = layers
        self.weight = _concatenate([layer.weight for layer in layers]).to(dtype)
        self.bias = None if layers[0].bias is None else _concatenate([layer.bias for layer in layers])
        self.is_native = len(self.weight) >= native.BLOCK and native.supports(self.weight)
        """Whether ramet's C kernels can multiply by this weight."""
        if self.is_native:
            self.weight = self.weight.contiguous()
        elif self.weight.is_cpu and dtype == torch.float32 and torch.backends.mkldnn.is_available():
            self.weight = torch.ops.mkldnn._reorder_linear_weight(self.weight, TYPICAL_ROWS)
        self._output_sizes = [len(layer.weight) for layer in layers]
        self._last_input: Tensor | None = None
        self._pending_outputs: dict[PackedLinear, Tensor] = {}
        """The outputs for `_last_input` that their layers have not picked up yet."""

    @property
    def is_trained(self) -> bool:
        """Whether an optimizer step would make this copy stale."""
        for layer in self.layers:
            if layer.weight.requires_grad or (layer.bias is not None and layer.bias.requires_grad):
                return True
        return False

    def output_of(self, layer: PackedLinear, input: Tensor) -> Tensor:
        """Return the output of one of the layers, reusing the matmul that a sibling did on the same tensor."""
        if len(self.layers) == 1:
            return self._linear(input)
        if input is not self._last_input or layer not in self._pending_outputs:
            outputs = self._linear(input).split_with_sizes(self._output_sizes, -1)
            self._pending_outputs = dict(zip(self.layers, outputs, strict=True))
        output = self._pending_outputs.pop(layer)
        self._last_input = input if self._pending_outputs else None
        return output

    def _linear(self, input: Tensor) -> Tensor:
        if self.is_native and native.has_few_rows(input):
            return native.linear(input, self.weight, self.bias)
        if self.weight.is_mkldnn:
            return matmul.onednn_linear(input, self.weight, self.bias)
        return matmul.linear(input, self.weight, self.bias)


def swap_linears(model: LanguageModel) -> None:
    """Turn the model's plain linear layers into `PackedLinear`s, except in MoE routers, which may need fp32."""
    router_modules = {module for layer in model.routing.layers for module in layer.router.modules()}
    for module in model.modules():
        if type(module) is nn.Linear and module not in router_modules:
            module.__class__ = PackedLinear


@torch.no_grad()
def build_missing(model: LanguageModel) -> None:
    """Build the packed copies that do not exist yet, and fuse the decoder blocks that the C kernels can run."""
    swap_linears(model)
    for parent in model.modules():
        for layers in _layers_by_shared_input(parent):
            if any(layer.packed is None for layer in layers):
                packed = PackedWeights(layers, model.compute_dtype)
                for layer in layers:
                    layer.packed = packed
    for module in model.modules():
        fused_block.unfuse(module)  # A block may have been given an adapter since it was fused.
        _fuse_if_possible(module)


def drop_all(model: LanguageModel) -> None:
    """Drop every packed copy."""
    for module in model.modules():
        fused_block.unfuse(module)
        if isinstance(module, PackedLinear):
            module.packed = None


def drop_trained(model: LanguageModel) -> None:
    """Drop the copies of the weights that are trained. They are about to go stale, and the trainer needs the memory."""
    for module in model.modules():
        fused_block.unfuse(module)
        if isinstance(module, PackedLinear) and module.packed and module.packed.is_trained:
            module.packed = None


def drop(model: LanguageModel, weights: list[str]) -> None:
    """Drop the copies of the named weights. A tied weight is found under any of its names."""
    parameters = model.hf_model.named_parameters(remove_duplicate=False)
    changed_ids = {id(parameter) for name, parameter in parameters if name in weights}
    if not changed_ids:
        return
    for module in model.modules():
        fused_block.unfuse(module)
        if isinstance(module, PackedLinear) and changed_ids & {id(module.weight), id(module.bias)}:
            module.packed = None


def _layers_by_shared_input(parent: nn.Module) -> Iterator[list[PackedLinear]]:
    """Yield the linear children of a module, in the groups that share one packed copy."""
    layers = {name: child for name, child in parent.named_children() if isinstance(child, PackedLinear)}
    for names in SAME_INPUT:
        if all(name in layers for name in names) and _can_be_stacked([layers[name] for name in names]):
            yield [layers.pop(name) for name in names]
    for layer in layers.values():
        yield [layer]


def _can_be_stacked(layers: list[PackedLinear]) -> bool:
    """Return whether the layers take inputs of one size, and either all have a bias or none has."""
    return len({(layer.in_features, layer.bias is None) for layer in layers}) == 1


def _concatenate(tensors: list[Tensor]) -> Tensor:
    """Concatenate the tensors. A single tensor is not copied."""
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0].detach()


def _fuse_if_possible(module: nn.Module) -> None:
    """Fuse a module if it is a supported decoder block, with no adapter and with copies that the C kernels take."""
    layer_groups = fused_block.linear_layer_groups(module)
    if layer_groups is None:
        return
    copies = []
    for layers in layer_groups:
        # A layer with an adapter, or in FP8, is of a subclass.
        if not all(type(layer) is PackedLinear for layer in layers):
            return
        packed = layers[0].packed
        if not packed.is_native or packed.layers != layers:
            return
        copies.append(packed)
    fused_block.fuse(module, copies)
