"""The sampler's copies of the weights, in the form that the device multiplies fastest at a few rows.

Decoding through a plain block in one native call. Between small kernels, Python takes a third of a step's time.

Making the sampler's packed copies of a model's weights, and dropping them when the weights change.
"""

from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ramet.model.attention.interface import configured_window
from ramet.model.cpu import matmul, native
from ramet.model.language_model import LanguageModel
from ramet.model.norms import RMSNorm

TYPICAL_ROWS = 16
SAME_INPUT = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")
"""Siblings that are multiplied as one. Were their inputs to differ, the results would still be right."""


class PackedLinear(nn.Linear):
    """Uses its packed copy in inference mode, which only the engine enters, and is a plain `Linear` otherwise."""

    packed: "PackedWeights | None" = None

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is None or not torch.is_inference_mode_enabled():
            return matmul.linear(input, self.weight, self.bias)
        return self.packed.output_of(self, input)


class PackedWeights:
    """The weights of some layers, stacked. The first that is called computes for all, and each takes its part."""

    def __init__(self, layers: list[PackedLinear], dtype: torch.dtype) -> None:
        self.layers, self._sizes = layers, [len(layer.weight) for layer in layers]
        self.weight = _stacked([layer.weight for layer in layers]).to(dtype)
        self.bias = None if layers[0].bias is None else _stacked([layer.bias for layer in layers])
        self.is_native = len(self.weight) >= native.BLOCK and native.supports(self.weight)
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
            return matmul.onednn_linear(input, self.weight, self.bias)
        return matmul.linear(input, self.weight, self.bias)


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


PLAIN_BLOCKS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}
"""Those that `native.c` follows. By name, as a probe would miss what acts only on large values or late positions."""


class CacheLayout(Protocol):
    decodes: bool
    """Whether each path has one new token, its last."""

    def next_layer(self, key_heads: int, width: int) -> native.LayerCache: ...


class FusedBlock:
    """Stands in for a block's `forward`, and leaves to that whatever is not a decoding step of a few rows."""

    def __init__(self, block: Any, copies: list[PackedWeights]) -> None:
        attention = block.self_attn
        self.hf_forward, self._copies = block.forward, copies  # the native block only points to them
        self._width = attention.head_dim
        self._key_heads = attention.k_proj.out_features // self._width
        self._max_rows = native.max_rows(max(copy.weight.shape[1] for copy in copies))
        self._block = native.Block(
            *(native.Linear.of(copy.weight, copy.bias) for copy in copies),
            *(native.Norm.of(norm.weight, norm.eps) if norm else native.Norm() for norm in _norms(block)),
            key_heads=self._key_heads,
            fold=attention.num_key_value_groups,
            head_width=self._width,
            window=configured_window(attention) or native.NO_WINDOW,
            scale=attention.scaling,
        )

    def __call__(self, hidden: Tensor, **kwargs: Any) -> Tensor:
        layout: CacheLayout = kwargs["layout"]  # in inference mode, which only the engine enters
        if not (torch.is_inference_mode_enabled() and layout.decodes and hidden.shape[1] <= self._max_rows):
            return self.hf_forward(hidden, **kwargs)
        cos, sin = kwargs["position_embeddings"]
        return native.decode_block(self._block, hidden, cos, sin, layout.next_layer(self._key_heads, self._width))


def fuse(block: nn.Module) -> None:
    """If it is plain, and its layers are packed and have no adapter."""
    if type(block).__name__ in PLAIN_BLOCKS and (copies := _fusable_copies(block)):
        block.forward = FusedBlock(block, copies)


def unfuse(block: nn.Module) -> None:
    if isinstance(block.forward, FusedBlock):
        block.forward = block.forward.hf_forward


def _fusable_copies(block: Any) -> list[PackedWeights] | None:
    attention, mlp = block.self_attn, block.mlp
    if mlp.config.hidden_act != "silu" or not native.supports_width(attention.head_dim):
        return None
    if not all(norm is None or type(norm) is RMSNorm for norm in _norms(block)):
        return None
    stacks = (
        [attention.q_proj, attention.k_proj, attention.v_proj],
        [attention.o_proj],
        [mlp.gate_proj, mlp.up_proj],
        [mlp.down_proj],
    )
    if not all(type(layer) is PackedLinear for layers in stacks for layer in layers):
        return None
    copies = [copy for layers in stacks if (copy := layers[0].packed).is_native and copy.layers == layers]
    return copies if len(copies) == len(stacks) else None


def _norms(block: Any) -> list[Any]:
    of_heads = (getattr(block.self_attn, name, None) for name in ("q_norm", "k_norm"))
    return [block.input_layernorm, *of_heads, block.post_attention_layernorm]


@torch.no_grad()
def build_missing(model: LanguageModel) -> None:
    """Those that are missing."""
    swap_linears(model)
    for parent in model.modules():
        for layers in multiplied_together(parent):
            if any(layer.packed is None for layer in layers):
                copy = PackedWeights(layers, model.compute_dtype)
                for layer in layers:
                    layer.packed = copy
    for module in model.modules():
        unfuse(module)  # it may have been given an adapter since
        fuse(module)


def drop_all(model: LanguageModel) -> None:
    for module in model.modules():
        unfuse(module)
        if isinstance(module, PackedLinear):
            module.packed = None


def drop(model: LanguageModel, weights: list[str]) -> None:
    """Drop the copies that hold these weights, under any of their names."""
    changed = {
        id(weight) for name, weight in model.hf_model.named_parameters(remove_duplicate=False) if name in weights
    }
    for module in model.modules() if changed else ():
        unfuse(module)
        if isinstance(module, PackedLinear) and changed & {id(module.weight), id(module.bias)}:
            module.packed = None


def drop_trained(model: LanguageModel) -> None:
    """Before an update: those copies are about to be out of date, and the trainer can use their memory."""
    for module in model.modules():
        unfuse(module)
        if isinstance(module, PackedLinear) and module.packed and module.packed.is_trained:
            module.packed = None
