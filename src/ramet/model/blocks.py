"""The decoder's blocks: the unit of activation checkpointing, and where adapters go."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.errors import UserError


def blocks(stock: Any) -> dict[str, nn.Module]:
    """By name, in order. Those of a vision tower are left out."""
    in_decoder = set(stock.get_decoder().modules())
    found: dict[str, nn.Module] = {
        name: module
        for name, module in stock.named_modules()
        if module in in_decoder and isinstance(module, GradientCheckpointingLayer)
    }
    if not found:
        raise UserError(
            f"lora, ac and sharding need the model's blocks, and {stock.config.model_type} does not mark them."
        )
    return found


def checkpoint_activations(stock: Any, freq: int) -> None:
    """transformers' own switch acts only in training mode, which would also turn dropout on."""
    for block in list(blocks(stock).values())[::freq]:
        # A wrapper module would rename the parameters. This also leaves the block's hooks out of the second pass.
        block.forward = partial(_recomputed, block.forward)


def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)
