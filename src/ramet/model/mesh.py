"""This process's place among the trainer's ranks, and the collectives between them. One rank alone needs none."""

from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import DeviceMesh, ProcessGroup

from ramet.model.layout import RankLayout

T = TypeVar("T")


class Mesh:
    def __init__(self, device: torch.device, layout: RankLayout | None = None) -> None:
        """With several ranks, all of them must call this together."""
        self.device, self.layout = device, layout or RankLayout()
        ranks, replicas, cp, ep = self.layout.ranks, self.layout.dp_replicate, self.layout.cp, self.layout.ep
        self.rank = dist.get_rank() if ranks > 1 else 0
        self.data_ranks, (self.data_rank, self.cp_rank) = ranks // cp, divmod(self.rank, cp)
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

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over all ranks, in place."""
        if self.layout.ranks > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in order."""
        values = [value] * self.layout.ranks
        if self.layout.ranks > 1:
            dist.all_gather_object(values, value)
        return values


@cache
def mesh_for(device: torch.device, layout: RankLayout) -> Mesh:
    """One for each layout, since its process groups and their threads live as long as the process."""
    return Mesh(device, layout)


def exchange(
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
        return exchange(grad, *ctx.way_back), None, None, None
