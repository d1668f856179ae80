"""How far two computations of one thing may differ by rounding alone, and the measure of that for gradients.

A stand-in for an update. Until the weights move, a stale copy equals a fresh one, and a new adapter does nothing.
"""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from zlib import crc32

import torch
from torch import Tensor

from ramet.model.language_model import LanguageModel
from ramet.model.parallel.mesh import to_local


class Tolerances(NamedTuple):
    mismatch_kl: float
    mismatch_kl_with_free_routes: float
    """Rounding can tip a router's choice, which changes a token's probabilities by far more than rounding."""
    logprob: float
    """Of the mean gap."""
    gradient: float
    """Of the worst parameter. One that is halved is off by 0.5."""
    norm: float


TOLERANCES = {
    torch.float32: Tolerances(1e-7, 1e-4, 1e-4, 1e-3, 1e-4),
    torch.bfloat16: Tolerances(1e-2, 3e-2, 0.2, 0.4, 0.1),
}
NEGLIGIBLE = 0.01
"""A gradient under this share of a typical parameter's may be all rounding, so its error is taken against that."""


def norm(tensor: Tensor) -> float:
    # Row by row, since one fp32 sum over millions of squares loses digits.
    return float(torch.linalg.vector_norm(tensor, dim=-1).double().norm())


def worst_gradient(gaps: Mapping[str, float], norms: Mapping[str, float]) -> tuple[float, str]:
    """The largest relative error and its parameter, from the norms of each one's error and of its reference."""
    floor = max(NEGLIGIBLE * math.hypot(*norms.values()) / len(norms) ** 0.5, 1e-30)
    return max((worst([gaps[name] / max(own, floor)]), name) for name, own in norms.items())


def worst(values: Iterable[float]) -> float:
    """`max`, which would pass over a NaN."""
    return max(math.inf if math.isnan(value) else value for value in values)


WEIGHT_NUDGE = 0.2
"""Each column of a matrix is scaled by up to this share."""
ADAPTER_NUDGE = 1.0
"""What an adapter then adds to an input of unit size is at most about a third of this."""


@torch.no_grad()
def perturb_weights(model: LanguageModel) -> None:
    """Move the trained matrices, in a way that depends only on their names: so it is the same on any layout."""
    for name, weight in model.hf_model.named_parameters():
        own, shard = to_local(weight), model.shards.get(name)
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
