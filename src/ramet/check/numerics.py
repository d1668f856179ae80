"""Tools for the checks that compute one thing in two ways: tolerances, error measures and a simulated weight update.

`mismatch` uses them to compare the sampler with the trainer, and `gradients` to compare two backward passes.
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
    """How far two computations of the same value may differ through rounding alone."""

    mismatch_kl: float
    """The KL divergence between the sampler and the trainer."""
    mismatch_kl_without_replay: float
    """The same, for an MoE without router replay. There, rounding can send a token to another expert."""
    logprob: float
    """The mean absolute difference between log-probabilities."""
    gradient: float
    """The relative error in the gradient of the worst parameter. A halved gradient has an error of 0.5."""
    norm: float
    """The relative error in the norm of the whole gradient."""


TOLERANCES = {
    torch.float32: Tolerances(
        mismatch_kl=1e-7, mismatch_kl_without_replay=1e-4, logprob=1e-4, gradient=1e-3, norm=1e-4
    ),
    torch.bfloat16: Tolerances(mismatch_kl=1e-2, mismatch_kl_without_replay=3e-2, logprob=0.2, gradient=0.4, norm=0.1),
}
"""The tolerances for each compute dtype."""

NEGLIGIBLE_GRADIENT = 0.01
"""A gradient below this fraction of a typical parameter's gradient may consist of rounding errors alone."""

WEIGHT_PERTURBATION = 0.2
"""`perturb_weights` scales each column of a matrix up or down by at most this fraction."""
ADAPTER_PERTURBATION = 1.0
"""After `perturb_weights`, an adapter's output for an input of unit size is at most about a third of this."""


def norm(tensor: Tensor) -> float:
    """Return the L2 norm of all the tensor's elements."""
    # Rows are summed first, because one fp32 sum over millions of squares loses digits.
    return float(torch.linalg.vector_norm(tensor, dim=-1).double().norm())


def worst(values: Iterable[float]) -> float:
    """Return the largest value, where a NaN counts as infinite. The built-in `max` could skip a NaN."""
    return max(math.inf if math.isnan(value) else value for value in values)


def worst_gradient(error_norms: Mapping[str, float], reference_norms: Mapping[str, float]) -> tuple[float, str]:
    """Return the largest relative error in any parameter's gradient, and the name of that parameter.

    Both arguments are by parameter name. The error of a negligible gradient is taken relative to a floor instead.
    """
    typical_norm = math.hypot(*reference_norms.values()) / len(reference_norms) ** 0.5
    floor = max(NEGLIGIBLE_GRADIENT * typical_norm, 1e-30)
    errors = []
    for name, reference_norm in reference_norms.items():
        error = error_norms[name] / max(reference_norm, floor)
        errors.append((math.inf if math.isnan(error) else error, name))
    return max(errors)


@torch.no_grad()
def perturb_weights(model: LanguageModel) -> None:
    """Change the trained matrices, in place of an optimizer step.

    Some faults show only after the weights change. Until then, a stale copy of a weight equals a fresh one, and a new
    adapter has no effect. The change depends only on each weight's name, so it is the same under any sharding.
    """
    for name, weight in model.hf_model.named_parameters():
        if not weight.requires_grad or weight.ndim < 2:
            continue
        local_weight = to_local(weight)
        if model.adapter is None:
            column_noise = _uniform_noise(name, weight.shape[-1:]).to(local_weight)
            local_weight.mul_(1 + WEIGHT_PERTURBATION * column_noise)
        elif name.endswith("lora_B"):
            shard = model.shards.get(name)
            noise = _uniform_noise(name, shard.shape)[shard.rows] if shard else _uniform_noise(name, local_weight.shape)
            lora = model.adapter.lora
            local_weight.add_(noise.to(local_weight), alpha=ADAPTER_PERTURBATION * lora.rank**0.5 / lora.alpha)


def _uniform_noise(name: str, shape: torch.Size) -> Tensor:
    """Return random values between -1 and 1, seeded by the name."""
    generator = torch.Generator().manual_seed(crc32(name.encode()))
    return torch.empty(shape, device="cpu").uniform_(-1, 1, generator=generator)
