"""A stand-in for an update. Until the weights move, a stale copy equals a fresh one, and a new adapter does nothing."""

from zlib import crc32

import torch

from ramet.model.language_model import LanguageModel
from ramet.model.shard import local

WEIGHT_NUDGE = 0.2
"""Each column of a matrix is scaled by up to this share."""
ADAPTER_NUDGE = 1.0
"""What an adapter then adds to an input of unit size is at most about a third of this."""


@torch.no_grad()
def nudge(model: LanguageModel) -> None:
    """Move the trained matrices, in a way that depends only on their names: so it is the same on any layout."""
    for name, weight in model.stock.named_parameters():
        own, shard = local(weight), model.shards.get(name)
        if not weight.requires_grad or weight.ndim < 2:
            continue
        if model.adapter is None:
            own.mul_(1 + WEIGHT_NUDGE * _noise(name, weight.shape[-1:]).to(own))
        elif name.endswith("lora_B"):
            settings = model.adapter.lora
            size = ADAPTER_NUDGE * settings.rank**0.5 / settings.alpha
            own.add_((_noise(name, shard.shape)[shard.rows] if shard else _noise(name, own.shape)).to(own), alpha=size)


def _noise(name: str, shape: torch.Size) -> torch.Tensor:
    """Uniform within ±1."""
    return torch.empty(shape, device="cpu").uniform_(
        -1, 1, generator=torch.Generator().manual_seed(crc32(name.encode()))
    )
