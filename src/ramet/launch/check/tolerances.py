"""How far two computations of one thing may differ by rounding alone, and the measure of that for gradients."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor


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
