"""Running a whole decoder block in one call of a C kernel, during decoding on a CPU.

For a small model, the Python between the kernels takes a third of a decoding step. So the dense blocks of a few model
families are *fused*: their `forward` is replaced by a `FusedBlock`, which calls `decode_block` in `native.c`.
`ramet.model.packed_weights` fuses blocks when it packs their weights, and unfuses them when the weights change.

This is the only place where ramet reimplements a model's code. The tests compare it with the Hugging Face model.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ramet.model.attention.interface import configured_window
from ramet.model.cpu import native
from ramet.model.norms import RMSNorm

SUPPORTED_BLOCKS = {"LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer"}
"""The classes of block that `native.c` reproduces.

They are listed by name, because a numerical probe would miss a feature that acts only on large values or late
positions.
"""


class CacheLayout(Protocol):
    """What a fused block needs of the sampler's attention layout."""

    decodes: bool
    """Whether this is a decoding step, in which every sequence has exactly one new token."""

    def next_layer(self, kv_heads: int, head_dim: int, /) -> native.LayerCache:
        """Return the KV cache of the next attention layer of this pass."""


class LinearWeights(Protocol):
    """The weight and bias of one linear layer, or of several that are stacked."""

    weight: Tensor
    bias: Tensor | None


class FusedBlock:
    """Replaces a block's `forward`. It runs decoding steps of a few rows in C, and passes all other calls on."""

    def __init__(self, block: Any, weights: Sequence[LinearWeights]) -> None:
        attention = block.self_attn
        self.hf_forward = block.forward
        self._weights = weights  # The C struct only points to these tensors, so they must be kept alive here.
        self._head_dim = attention.head_dim
        self._kv_heads = attention.k_proj.out_features // attention.head_dim
        self._max_rows = native.max_rows(max(linear.weight.shape[1] for linear in weights))
        linears = [native.Linear.of(linear.weight, linear.bias) for linear in weights]
        norms = [native.Norm.of(norm.weight, norm.eps) if norm else native.Norm() for norm in _norms(block)]
        self._struct = native.Block(
            *linears,
            *norms,
            kv_heads=self._kv_heads,
            group_size=attention.num_key_value_groups,
            head_dim=self._head_dim,
            window=configured_window(attention) or native.NO_WINDOW,
            scale=attention.scaling,
        )

    def __call__(self, hidden: Tensor, **kwargs: Any) -> Tensor:
        # Only the sampler enters inference mode, and only its layout has `decodes`, so the mode is checked first.
        layout: CacheLayout = kwargs["layout"]
        if not (torch.is_inference_mode_enabled() and layout.decodes and hidden.shape[1] <= self._max_rows):
            return self.hf_forward(hidden, **kwargs)
        cos, sin = kwargs["position_embeddings"]
        return native.decode_block(self._struct, hidden, cos, sin, layout.next_layer(self._kv_heads, self._head_dim))


def linear_layer_groups(module: Any) -> list[list[Any]] | None:
    """Return the linear layers behind each of a fused block's four matmuls, or None if the module cannot be fused."""
    if type(module).__name__ not in SUPPORTED_BLOCKS:
        return None
    attention = module.self_attn
    mlp = module.mlp
    if mlp.config.hidden_act != "silu" or not native.supports_width(attention.head_dim):
        return None
    if not all(norm is None or type(norm) is RMSNorm for norm in _norms(module)):
        return None
    return [
        [attention.q_proj, attention.k_proj, attention.v_proj],
        [attention.o_proj],
        [mlp.gate_proj, mlp.up_proj],
        [mlp.down_proj],
    ]


def fuse(block: nn.Module, weights: Sequence[LinearWeights]) -> None:
    """Fuse a block, given the stacked weights of each group of its `linear_layer_groups`."""
    block.forward = FusedBlock(block, weights)


def unfuse(module: nn.Module) -> None:
    """Give a fused block its own `forward` back. Any other module is left as it is."""
    if isinstance(module.forward, FusedBlock):
        module.forward = module.forward.hf_forward


def _norms(block: Any) -> list[Any]:
    """Return a block's norms in the order of `native.Block`. Most models have None for those of queries and keys."""
    return [
        block.input_layernorm,
        getattr(block.self_attn, "q_norm", None),
        getattr(block.self_attn, "k_norm", None),
        block.post_attention_layernorm,
    ]
