"""The decoder's blocks: the unit of activation checkpointing and of compiling, and where adapters go."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ramet.errors import UserError
from ramet.model.config import ActivationCheckpointConfig


def decoder_blocks(hf_model: Any) -> dict[str, nn.Module]:
    """By name, in order. Those of a vision tower are left out."""
    in_decoder = set(hf_model.get_decoder().modules())
    found: dict[str, nn.Module] = {
        name: module
        for name, module in hf_model.named_modules()
        if module in in_decoder and isinstance(module, GradientCheckpointingLayer)
    }
    if not found:
        raise UserError(
            f"lora, ac and sharding need the model's blocks, and {hf_model.config.model_type} does not mark them."
        )
    return found


def checkpoint_activations(hf_model: Any, config: ActivationCheckpointConfig) -> None:
    """transformers' own switch acts only in training mode, which would also turn dropout on."""
    for block in list(decoder_blocks(hf_model).values())[:: config.freq]:
        # A wrapper module would rename the parameters. This also leaves the block's hooks out of the second pass.
        block.forward = partial(_recomputed, block.forward, config.offload)


def compile_blocks(hf_model: Any) -> None:
    """Attention, routers and experts stay outside the graphs, so these depend on a forest only by its length."""
    for block in decoder_blocks(hf_model).values():
        block.forward = partial(_compiled_in_training, torch.compile(block.forward, dynamic=True), block.forward)


def _recomputed(forward: Callable[..., Any], offload: bool, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    with torch.autograd.graph.save_on_cpu(pin_memory=args[0].is_cuda) if offload else nullcontext():
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def _compiled_in_training(compiled: Callable[..., Any], eager: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A length of 1, as of an idle rank, would be a graph of its own."""
    return (compiled if torch.is_grad_enabled() and args[0].shape[1] > 1 else eager)(*args, **kwargs)
