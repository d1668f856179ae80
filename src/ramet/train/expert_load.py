"""How evenly a step's tokens were spread over the experts."""

import torch
import torch.distributed as dist
from torch import Tensor

from ramet.model.language_model import LanguageModel
from ramet.records import Metrics
from ramet.train.balance import own_span
from ramet.train.forest import Forest

COLD_SHARE = 0.1
"""Of the mean load."""


class ExpertLoad:
    """Padding is left out, and an ancestor that several forests repeat counts once. So no layout moves the totals."""

    def __init__(self, model: LanguageModel) -> None:
        self._routing, self._mesh = model.routing, model.mesh
        self._counts: list[Tensor] = []  # [layers, experts] for each forest

    def add(self, forest: Forest) -> None:
        """After its forward pass."""
        if self._routing.layers:
            counted = torch.as_tensor(forest.counted[own_span(forest, self._mesh)], device=self._mesh.device)
            chosen = self._routing.taken()[counted].transpose(0, 1).flatten(1)
            counts = chosen.new_zeros(len(chosen), self._routing.experts)
            self._counts.append(counts.scatter_add_(1, chosen, torch.ones_like(chosen)))

    def metrics(self) -> Metrics:
        """All ranks must call this together."""
        if not self._counts:
            return {}
        by_forest = torch.stack(self._counts)
        loads = self._mesh.total(by_forest.sum(0)).double()
        if self._mesh.ep_group:
            dist.all_reduce(by_forest, group=self._mesh.ep_group)
        busy = by_forest[by_forest.sum((1, 2)) > 0].double()
        violations = (busy.amax(-1) / busy.mean(-1) - 1).amax(-1)
        total, count = self._mesh.total(torch.stack([violations.sum(), violations.new_tensor(len(violations))]))
        shares = loads / loads.mean(-1, keepdim=True)
        by_layer = {
            "cv": shares.std(-1, correction=0),
            "max_mean": shares.amax(-1),
            "cold_frac": (shares < COLD_SHARE).double().mean(-1),
        }
        metrics = {"max_vio/mean": float(total / count)}
        for name, values in by_layer.items():
            metrics |= {
                f"expert_load/{name}/mean": float(values.mean()),
                f"expert_load/{name}/max": float(values.max()),
            }
        return metrics
