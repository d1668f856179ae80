"""The norm of the whole gradient, and clipping to it."""

from collections.abc import Iterable

import torch
from torch import Tensor


def clip_gradient(parameters: Iterable[Tensor], max_norm: float | None) -> float:
    """Clip to `max_norm`, unless that is None or the norm is not finite. Returns the norm before clipping."""
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not grads:
        return 0.0
    # Row by row: on a CPU, one fp32 sum over millions of squares loses three digits.
    squares = [torch.linalg.vector_norm(grad, dim=-1, dtype=torch.float32).square().sum() for grad in grads]
    norm = float(torch.stack(squares).sum().sqrt())
    if max_norm is not None and max_norm < norm < torch.inf:
        torch._foreach_mul_(grads, max_norm / norm)
    return norm
