"""The norm that one process would compute on the whole model and batch, and clipping to it.

There is no flag for the layout: each gradient's own placements say how it counts.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ramet.model.mesh import Mesh
from ramet.model.shard import local


def clip_gradient(grads: Sequence[Tensor], max_norm: float | None, mesh: Mesh) -> float:
    """Clip to `max_norm`, unless that is None or the norm is not finite. Returns the norm before clipping.

    Every rank must call this, whether it has gradients or not.
    """
    squares = [_squares(local(grad)) for grad in grads if _counts_here(grad, mesh)]
    norm = float(mesh.total(torch.stack([torch.zeros((), device=mesh.device), *squares]).sum()).sqrt())
    if max_norm is not None and max_norm < norm < torch.inf and grads:
        torch._foreach_mul_([local(grad) for grad in grads], max_norm / norm)
    return norm


def _counts_here(grad: Tensor, mesh: Mesh) -> bool:
    """A piece that several ranks hold counts on the first of them."""
    if not isinstance(grad, DTensor):
        return mesh.rank == 0
    assert not any(placement.is_partial() for placement in grad.placements), "FSDP has reduced every gradient"
    places = zip(grad.placements, grad.device_mesh.get_coordinate() or (), strict=True)
    return not any(placement.is_replicate() and place for placement, place in places)


def _squares(grad: Tensor) -> Tensor:
    # Row by row: on a CPU, one fp32 sum over millions of squares loses three digits.
    return torch.linalg.vector_norm(grad, dim=-1, dtype=torch.float32).square().sum()
