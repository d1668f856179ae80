"""A rank's place among the trainer's ranks, the collectives between them, and its part of each weight.

`Mesh` holds the process groups. A trainer on one device has a `Mesh` too, whose collectives do nothing, so the same
training code runs on one rank and on many. `Shard` says which rows of a sharded weight a rank holds.
"""

import math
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
    """This rank's coordinates and process groups. If there are several ranks, all of them must build it together."""

    dense: DeviceMesh
    """The mesh ("replicate", "shard") over which ordinary weights are split. It exists only on several ranks."""
    experts: DeviceMesh
    """The mesh ("replicate", "ep", "shard") over which experts are split. It exists only under expert parallelism."""

    def __init__(self, device: torch.device, dims: ParallelDims | None = None) -> None:
        dims = dims or ParallelDims()
        self.device = device
        self.dims = dims
        self.rank = dist.get_rank() if dims.ranks > 1 else 0
        self.dp_size = dims.ranks // dims.cp
        """The degree of data parallelism: how many different micro-batches run at the same time."""
        self.dp_rank = self.rank // dims.cp
        """Which of those micro-batches this rank works on."""
        self.cp_rank = self.rank % dims.cp
        """Which slice of that micro-batch's tokens this rank holds."""
        self.cp_group: ProcessGroup | None = None
        """The ranks that share this rank's micro-batch, or None without context parallelism."""
        self.ep_group: ProcessGroup | None = None
        """The ranks with which this one exchanges tokens for their experts, or None without expert parallelism."""
        if dims.ranks == 1:
            return

        ranks = torch.arange(dims.ranks, device="cpu")
        self.dense = DeviceMesh(device.type, ranks.view(dims.dp_replicate, -1), mesh_dim_names=("replicate", "shard"))
        if dims.cp > 1:
            cp_mesh = DeviceMesh(device.type, ranks.view(-1, dims.cp), mesh_dim_names=("data", "cp"))
            self.cp_group = cp_mesh.get_group("cp")
        if dims.ep > 1:
            # The experts are split over "ep" first, and each part again over "shard". The transpose makes the ranks
            # of an "ep" group neighbours, since they exchange tokens in every layer.
            expert_ranks = ranks.view(dims.dp_replicate, -1, dims.ep).transpose(1, 2)
            self.experts = DeviceMesh(device.type, expert_ranks, mesh_dim_names=("replicate", "ep", "shard"))
            self.ep_group = self.experts.get_group("ep")

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over all ranks in place, and return it."""
        if self.dims.ranks > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather_object(self, value: T) -> list[T]:
        """Return every rank's value, in rank order."""
        values = [value] * self.dims.ranks
        if self.dims.ranks > 1:
            dist.all_gather_object(values, value)
        return values


@cache
def mesh_for(device: torch.device, dims: ParallelDims) -> Mesh:
    """Return the mesh with these degrees. It is built once, since its process groups and threads are never freed."""
    return Mesh(device, dims)


def all_to_all(
    rows: Tensor, group: ProcessGroup, send_sizes: list[int] | None = None, receive_sizes: list[int] | None = None
) -> Tensor:
    """Send each rank of the group its part of `rows`, and return the parts received. This has a gradient.

    The sizes are the numbers of rows to and from each rank. Without them, all the parts are equal.
    """
    return _AllToAll.apply(rows, group, send_sizes, receive_sizes)


class _AllToAll(torch.autograd.Function):
    """An all-to-all whose backward pass sends the gradients back the way that the rows came."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, group: ProcessGroup, send_sizes: list[int] | None, receive_sizes: list[int] | None
    ) -> Tensor:
        ctx.group = group
        ctx.send_sizes = send_sizes
        ctx.receive_sizes = receive_sizes
        received_rows = len(rows) if receive_sizes is None else sum(receive_sizes)
        out = rows.new_empty(received_rows, *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), receive_sizes, send_sizes, group)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(grad, ctx.group, ctx.receive_sizes, ctx.send_sizes), None, None, None


@dataclass(frozen=True)
class Shard:
    """How one weight is split over the ranks.

    Every weight is split along its first dimension only. So a rank's part is a range of rows, and the optimizers can
    treat it as a plain tensor.
    """

    shape: torch.Size
    """The shape of the whole weight."""
    mesh: DeviceMesh
    """The mesh's first dimension replicates the weight, and each later one splits the rows that are left."""

    @property
    def rows(self) -> slice:
        """The rows of the whole weight that this rank holds."""
        rows = range(self.shape[0])
        for dimension in range(1, self.mesh.ndim):
            # This splits as `torch.chunk` does, so the last parts may be short or empty.
            size = math.ceil(len(rows) / self.mesh.size(dimension))
            start = self.mesh.get_local_rank(dimension) * size
            rows = rows[start : start + size]
        return slice(rows.start, rows.start + len(rows))

    def as_dtensor(self, part: Tensor) -> dtensor.DTensor:
        """Wrap this rank's part of the weight, of its gradient or of an optimizer's state as a DTensor of the whole."""
        placements = [dtensor.Replicate(), *[dtensor.Shard(0)] * (self.mesh.ndim - 1)]
        stride = torch.empty(self.shape, device="meta").stride()
        return dtensor.DTensor.from_local(to_local(part), self.mesh, placements, shape=self.shape, stride=stride)


def to_local(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, which shares its memory. A plain tensor is returned as it is."""
    if isinstance(tensor, dtensor.DTensor):
        return tensor.detach().to_local()  # type: ignore[attr-defined]
    return tensor


def gather_full(tensor: Tensor) -> Tensor:
    """All-gather a DTensor, which all ranks must do together. A plain tensor is returned as it is."""
    return tensor.full_tensor() if isinstance(tensor, dtensor.DTensor) else tensor
