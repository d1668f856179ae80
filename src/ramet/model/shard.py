"""A rank's part of a weight. Every weight is split along its first dimension, so that part is a range of rows."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed import DeviceMesh
from torch.distributed import tensor as dtensor


@dataclass(frozen=True)
class Shard:
    shape: torch.Size
    """Of the whole weight."""
    mesh: DeviceMesh
    """Its first dimension replicates, and each later one splits what the one before left."""

    @property
    def rows(self) -> slice:
        rows = range(self.shape[0])
        for dimension in range(1, self.mesh.ndim):
            size = -(-len(rows) // self.mesh.size(dimension))  # as `torch.chunk` has it: the last may be short or empty
            rows = rows[self.mesh.get_local_rank(dimension) * size :][:size]
        return slice(rows.start, rows.start + len(rows))

    def view(self, part: Tensor) -> dtensor.DTensor:
        """The whole of a weight, its gradient or an optimizer's state, of which this rank holds `part`."""
        placements = [dtensor.Replicate(), *[dtensor.Shard(0)] * (self.mesh.ndim - 1)]
        stride = torch.empty(self.shape, device="meta").stride()
        return dtensor.DTensor.from_local(local(part), self.mesh, placements, shape=self.shape, stride=stride)


def local(tensor: Tensor) -> Tensor:
    """What this rank holds of it, in the same memory."""
    return tensor.detach().to_local() if isinstance(tensor, dtensor.DTensor) else tensor  # type: ignore[attr-defined]


def gathered(tensor: Tensor) -> Tensor:
    """All of it, on every rank. All ranks must call this together."""
    return tensor.full_tensor() if isinstance(tensor, dtensor.DTensor) else tensor
