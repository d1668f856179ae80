"""Finding a model's decoder blocks, and applying activation checkpointing or `torch.compile` to each.

A decoder block is one transformer layer: attention and an MLP. Blocks are also the unit of sharding, and the place
where LoRA looks for layers to adapt.

Both changes replace a block's `forward` on the instance. A wrapper module would rename the block's parameters.
"""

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
    """Return the decoder's blocks by name, in order. The blocks of a vision tower are not among them."""
    decoder_modules = set(hf_model.get_decoder().modules())
    blocks: dict[str, nn.Module] = {
        name: module
        for name, module in hf_model.named_modules()
        if module in decoder_modules and isinstance(module, GradientCheckpointingLayer)
    }
    if not blocks:
        raise UserError(
            f"ramet cannot find the decoder blocks of a {hf_model.config.model_type} model, which LoRA, activation "
            "checkpointing and sharding need. Train it on one device, without `lora` and `ac`."
        )
    return blocks


def checkpoint_activations(hf_model: Any, config: ActivationCheckpointConfig) -> None:
    """Make one block in every `config.freq` keep only its input, and run again in the backward pass.

    The switch that `transformers` has for this acts only in training mode, which would also turn dropout on.
    """
    blocks = list(decoder_blocks(hf_model).values())
    for block in blocks[:: config.freq]:
        # Only `forward` is checkpointed, so the block's hooks do not run a second time.
        block.forward = partial(_checkpointed_forward, block.forward, config.offload)


def compile_blocks(hf_model: Any) -> None:
    """Compile each block for the trainer.

    Attention, routers and experts stay outside the graphs. So a graph depends only on the number of tokens in a
    micro-batch, which is a dynamic dimension, and it is not compiled again for the next one.
    """
    for block in decoder_blocks(hf_model).values():
        compiled = torch.compile(block.forward, dynamic=True)
        block.forward = partial(_compiled_forward, compiled, block.forward)


def _checkpointed_forward(forward: Callable[..., Any], offload: bool, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    hidden = args[0]
    offloading = torch.autograd.graph.save_on_cpu(pin_memory=hidden.is_cuda) if offload else nullcontext()
    with offloading:
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, preserve_rng_state=False)


def _compiled_forward(compiled: Callable[..., Any], eager: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    # A single token, which is what an idle rank runs, would be compiled into a graph of its own.
    if torch.is_grad_enabled() and args[0].shape[1] > 1:
        return compiled(*args, **kwargs)
    return eager(*args, **kwargs)
