"""Decoding through a plain block in one native call. Between small kernels, Python takes a third of a step's time."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ramet.model import native
from ramet.model.attention import configured_window
from ramet.model.norms import RMSNorm
from ramet.model.packed import Packed, PackedLinear

PLAIN_BLOCKS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}
"""Those that `native.c` follows. By name, as a probe would miss what acts only on large values or late positions."""


class CacheLayout(Protocol):
    decodes: bool
    """Whether each path has one new token, its last."""

    def next_layer(self, key_heads: int, width: int) -> native.Cache: ...


class FusedBlock:
    """Stands in for a block's `forward`, and leaves to that whatever is not a decoding step of a few rows."""

    def __init__(self, block: Any, copies: list[Packed]) -> None:
        attention = block.self_attn
        self.stock_forward, self._copies = block.forward, copies  # the native block only points to them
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
            return self.stock_forward(hidden, **kwargs)
        cos, sin = kwargs["position_embeddings"]
        return native.decode_block(self._block, hidden, cos, sin, layout.next_layer(self._key_heads, self._width))


def fuse(block: nn.Module) -> None:
    """If it is plain, and its layers are packed and have no adapter."""
    if type(block).__name__ in PLAIN_BLOCKS and (copies := _fusable_copies(block)):
        block.forward = FusedBlock(block, copies)


def unfuse(block: nn.Module) -> None:
    if isinstance(block.forward, FusedBlock):
        block.forward = block.forward.stock_forward


def _fusable_copies(block: Any) -> list[Packed] | None:
    attention, mlp = block.self_attn, block.mlp
    if mlp.config.hidden_act != "silu" or not native.takes_width(attention.head_dim):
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
