"""The one attention function that transformers calls. The layout given to `forward` decides who sees whom."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "ramet"


@dataclass(frozen=True)
class AttentionParams:
    """How one layer attends."""

    scale: float
    window: int | None
    """A query sees only keys fewer than this many positions behind it."""
    sinks: Tensor | None
    """[H]: a logit per head that takes part in the softmax and has no value."""


class AttentionLayout(Protocol):
    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: AttentionParams) -> Tensor:
        """query [1, H, N, D], key and value [1, H_kv, N, D] -> [1, N, H, D]"""


@dataclass
class SingleSequence:
    """In place of a layout: the tokens are one sequence, which the stock layers mix in their own way."""

    use_cache: bool = False
    """Whether a later pass goes on where this one ends."""
    state: Any = None
    """The stock model's cache, which we never look into."""
    length: int = 0
    """How many tokens it holds."""


@torch.compiler.disable
def _attention(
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
    window = kwargs["sliding_window"] if "sliding_window" in kwargs else configured_window(module)
    rules = AttentionParams(scaling or query.shape[-1] ** -0.5, window or None, s_aux)
    # Under autocast, the rotary embedding leaves queries and keys in fp32.
    return layout.attend(query.to(value.dtype), key.to(value.dtype), value, rules), None


def configured_window(layer: Any) -> int | None:
    """Some models leave the window to the mask, which transformers does not build for us."""
    config = getattr(layer, "config", None)
    if not hasattr(type(config), "sliding_window"):  # a stray key in config.json, which this model does not read
        return None
    kinds = getattr(config, "layer_types", None)
    return None if kinds and kinds[layer.layer_idx] != "sliding_attention" else getattr(config, "sliding_window", None)


AttentionInterface.register(IMPLEMENTATION, _attention)
