"""The attention function that ramet registers with `transformers`.

ramet runs a model on one flat list of tokens, with no batch dimension and no attention mask. In place of a mask, the
caller passes a *layout*: an object that knows which keys each query may see, and computes attention accordingly. The
trainer's layout is a forest of token trees, and the sampler's reads its KV cache. `transformers` hands the layout down
to every attention layer as a keyword argument, and the function here calls it.

Shapes are written with N for tokens, H for query heads, H_kv for key-value heads and D for the size of a head.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "ramet"
"""The name under which `transformers` knows this attention function."""


@dataclass(frozen=True)
class AttentionParams:
    """The settings of one attention layer."""

    scale: float
    """The factor on the dot products of queries and keys."""
    window: int | None
    """With a sliding window, a query sees only the keys that are fewer than this many positions behind it."""
    sinks: Tensor | None
    """[H] Attention sinks, as in GPT-OSS: a logit for each head that takes part in the softmax but has no value."""


class AttentionLayout(Protocol):
    """Decides which keys each query of a forward pass sees, and computes attention under that rule."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams, /) -> Tensor:
        """Return one layer's attention output [1, N, H, D], for query [1, H, N, D], key and value [1, H_kv, N, D]."""


@dataclass
class SingleSequence:
    """Stands in for a layout when a model has layers that cannot share prefixes, such as recurrent ones.

    The tokens of the pass then form one sequence, and the model runs its own attention and its own cache.
    """

    use_cache: bool = False
    """Whether to keep the model's cache, so that a later pass can continue the sequence."""
    state: Any = None
    """The Hugging Face model's cache, which ramet treats as opaque."""
    length: int = 0
    """The number of tokens that have been run so far."""


def configured_window(layer: Any) -> int | None:
    """Return the sliding window that the model's config gives an attention layer, or None if it has no window.

    Some models apply their window only through the attention mask, which `transformers` does not build for ramet.
    """
    config = getattr(layer, "config", None)
    # Look at the config's class, because a config.json may hold a `sliding_window` that this kind of model ignores.
    if not hasattr(type(config), "sliding_window"):
        return None
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[layer.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None)


@torch.compiler.disable
def _attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    layout: AttentionLayout,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Compute one layer's attention through the layout. `transformers` fixes the signature; `s_aux` holds the sinks."""
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else configured_window(module)
    params = AttentionParams(scale=scaling or query.shape[-1] ** -0.5, window=window or None, sinks=s_aux)
    # Under autocast, the rotary embedding leaves queries and keys in fp32.
    return layout.attend(query.to(value.dtype), key.to(value.dtype), value, params), None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)
