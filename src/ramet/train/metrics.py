"""How evenly a step's tokens were spread over the experts.

How much of the devices' arithmetic a step used.
"""

import time
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ramet.model.architecture import attention_head_dims
from ramet.model.language_model import LanguageModel
from ramet.records import Metrics
from ramet.train.forest import Forest
from ramet.train.micro_batches import own_span, token_count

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
            chosen = self._routing.last_routes()[counted].transpose(0, 1).flatten(1)
            counts = chosen.new_zeros(len(chosen), self._routing.num_experts)
            self._counts.append(counts.scatter_add_(1, chosen, torch.ones_like(chosen)))

    def metrics(self) -> Metrics:
        """All ranks must call this together."""
        if not self._counts:
            return {}
        by_forest = torch.stack(self._counts)
        loads = self._mesh.all_reduce(by_forest.sum(0)).double()
        if self._mesh.ep_group:
            dist.all_reduce(by_forest, group=self._mesh.ep_group)
        busy = by_forest[by_forest.sum((1, 2)) > 0].double()
        violations = (busy.amax(-1) / busy.mean(-1) - 1).amax(-1)
        total, count = self._mesh.all_reduce(torch.stack([violations.sum(), violations.new_tensor(len(violations))]))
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


PEAK_TFLOPS = {"A100": 312, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "L40S": 362}
"""Dense bf16, by the maker's data sheets. The first name that a device's own holds counts."""


class Utilisation:
    """Counts the products that a step needs, at two FLOPs a multiply-add. What is computed again does not count."""

    def __init__(self, model: LanguageModel) -> None:
        self._model, text = model, model.hf_model.config.get_text_config()
        looked_up = {m.weight for m in model.decoder.modules() if isinstance(m, torch.nn.Embedding)}
        stacked = {weight for layer in model.routing.layers for weight in layer.experts.parameters()}
        self._per_token = sum(
            _flops(weight) * (getattr(text, "num_experts_per_tok", 1) / len(weight) if weight in stacked else 1)
            for weight in model.decoder.parameters()
            if weight.ndim > 1 and weight not in looked_up
        )
        self._per_row = _flops(model.head.linear.weight)
        self._per_pair = 6 * text.num_attention_heads * sum(attention_head_dims(text))
        window = getattr(text, "sliding_window", None)
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * text.num_hidden_layers
        attending = [kind for kind in kinds if "attention" in kind and "linear" not in kind]
        self._windows = [window if kind == "sliding_attention" else None for kind in attending]

    def flops(self, forests: Sequence[Forest]) -> float:
        seen = np.concatenate([forest.positions for forest in forests]) + 1
        pairs = sum(self._windows.count(w) * int(seen.clip(max=w or len(seen)).sum()) for w in set(self._windows))
        rows = sum(len(np.unique(forest.target_nodes)) for forest in forests)
        return self._per_token * len(seen) + self._per_row * rows + self._per_pair * pairs

    def metrics(self, forests: Sequence[Forest], seconds: float) -> Metrics:
        """`forests` are those of all ranks, and `seconds` is for their forward and backward passes."""
        if not forests:
            return {}
        peak = _peak(self._model.device, self._model.compute_dtype) * self._model.mesh.dims.ranks
        return {
            "perf/mfu": self.flops(forests) / seconds / peak,
            "perf/tokens_per_second": token_count(forests) / seconds,
        }


def _flops(weight: torch.Tensor) -> int:
    """A product forward, one for the input's gradient, and one for its own if it is trained."""
    return weight.numel() * (6 if weight.requires_grad else 4)


@cache
def _peak(device: torch.device, dtype: torch.dtype) -> float:
    """In FLOP/s. A device that is not listed is measured."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    if listed := next((peak for known, peak in PEAK_TFLOPS.items() if known in name), None):
        return listed * 1e12
    size, times = 8192 if name else 768, []
    square = torch.ones(size, size, device=device, dtype=dtype)
    for _ in range(4):
        started = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
