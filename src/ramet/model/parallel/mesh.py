"""This process's place among the trainer's ranks, and the collectives between them. One rank alone needs none.

A rank's part of a weight. Every weight is split along its first dimension, so that part is a range of rows.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DeviceMesh, ProcessGroup
from torch.distributed import tensor as dtensor

from ramet.model.parallel.dims import ParallelDims

T = TypeVar("T")


class Mesh:
    def __init__(self, device: torch.device, layout: ParallelDims | None = None) -> None:
        """With several ranks, all of them must call this together."""
        self.device, self.dims = device, layout or ParallelDims()
        ranks, replicas, cp, ep = self.dims.ranks, self.dims.dp_replicate, self.dims.cp, self.dims.ep
        self.rank = dist.get_rank() if ranks > 1 else 0
        self.dp_size, (self.dp_rank, self.cp_rank) = ranks // cp, divmod(self.rank, cp)
        self.cp_group: ProcessGroup | None = None
        self.ep_group: ProcessGroup | None = None
        if ranks == 1:
            return
        numbers = torch.arange(ranks, device="cpu")
        self.dense = DeviceMesh(device.type, numbers.view(replicas, -1), mesh_dim_names=("replicate", "shard"))
        if cp > 1:
            self.cp_group = DeviceMesh(device.type, numbers.view(-1, cp), mesh_dim_names=("data", "cp")).get_group("cp")
        if ep > 1:
            # The experts are split over `ep` first, and each part again over `shard`. Neighbours exchange the tokens.
            by_expert = numbers.view(replicas, -1, ep).transpose(1, 2)
            self.experts = DeviceMesh(device.type, by_expert, mesh_dim_names=("replicate", "ep", "shard"))
            self.ep_group = self.experts.get_group("ep")

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, in place."""
        if self.dims.ranks > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's value, in order."""
        values = [value] * self.dims.ranks
        if self.dims.ranks > 1:
            dist.all_gather_object(values, value)
        return values


@cache
def mesh_for(device: torch.device, layout: ParallelDims) -> Mesh:
    """One for each layout, since its process groups and their threads live as long as the process."""
    return Mesh(device, layout)


def all_to_all(
    rows: Tensor, group: ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """All-to-all along the first dimension, with a gradient. Without counts, the parts are equal."""
    return _Exchange.apply(rows, group, sent, received)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, group: ProcessGroup, sent: list[int] | None, received: list[int] | None
    ) -> Tensor:
        ctx.way_back = group, received, sent
        out = rows.new_empty(len(rows) if received is None else sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(grad, *ctx.way_back), None, None, None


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

    def as_dtensor(self, part: Tensor) -> dtensor.DTensor:
        """The whole of a weight, its gradient or an optimizer's state, of which this rank holds `part`."""
        placements = [dtensor.Replicate(), *[dtensor.Shard(0)] * (self.mesh.ndim - 1)]
        stride = torch.empty(self.shape, device="meta").stride()
        return dtensor.DTensor.from_local(to_local(part), self.mesh, placements, shape=self.shape, stride=stride)


def to_local(tensor: Tensor) -> Tensor:
    """What this rank holds of it, in the same memory."""
    return tensor.detach().to_local() if isinstance(tensor, dtensor.DTensor) else tensor  # type: ignore[attr-defined]


def gather_full(tensor: Tensor) -> Tensor:
    """All of it, on every rank. All ranks must call this together."""
    return tensor.full_tensor() if isinstance(tensor, dtensor.DTensor) else tensor
