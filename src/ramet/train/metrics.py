"""Measures a training pass: statistics of its tokens, the balance of its experts, and its use of the hardware."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from ramet.model.architecture import attention_head_dims
from ramet.model.head import TokenScores
from ramet.model.language_model import LanguageModel
from ramet.records import Metrics, Targets
from ramet.train.forest import Forest
from ramet.train.loss_parts import sampled_members
from ramet.train.micro_batches import local_nodes

COLD_SHARE = 0.1
"""An expert is called cold if it gets less than this share of the mean load."""
PEAK_TFLOPS = {"A100": 312, "H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "L40S": 362}
"""Dense bf16 speeds from NVIDIA's data sheets. The first key that occurs in a device's name applies."""


@dataclass
class TokenStatistics:
    """Sums the entropy of the trained tokens on one rank, and their mismatch with the sampler.

    The mismatch is the k3 estimate of the KL divergence, r - 1 - log r, where r is the importance ratio.
    It is near 0 when the sampler and the trainer have the same weights and compute them alike.
    """

    entropy: float = 0.0
    scored_tokens: int = 0
    mismatch: float = 0.0
    sampled_tokens: int = 0

    def add(self, targets: Targets, scores: TokenScores) -> None:
        self.entropy += float(scores.entropies.sum())
        self.scored_tokens += len(targets)
        log_ratios = scores.logprobs.cpu().double().numpy() - targets["logprob"]
        log_ratios = log_ratios[sampled_members(targets)]
        self.mismatch += float((np.expm1(log_ratios) - log_ratios).sum())
        self.sampled_tokens += len(log_ratios)

    @staticmethod
    def means(ranks: Sequence["TokenStatistics"]) -> Metrics:
        """Return the means over all ranks. A mean over no tokens is left out."""
        metrics = {}
        scored_tokens = sum(rank.scored_tokens for rank in ranks)
        if scored_tokens:
            metrics["entropy/mean"] = sum(rank.entropy for rank in ranks) / scored_tokens
        sampled_tokens = sum(rank.sampled_tokens for rank in ranks)
        if sampled_tokens:
            metrics["mismatch_kl/mean"] = sum(rank.mismatch for rank in ranks) / sampled_tokens
        return metrics


class ExpertLoad:
    """Counts how evenly the tokens of a batch are spread over the experts of a mixture-of-experts model.

    Padding is left out, and a token that several forests repeat counts once.
    The totals therefore do not depend on the micro-batches or on the number of ranks.
    """

    def __init__(self, model: LanguageModel) -> None:
        self._routing = model.routing
        self._mesh = model.mesh
        self._counts: list[Tensor] = []
        """For each forest, the number of tokens by [layer, expert]."""

    def add(self, forest: Forest) -> None:
        """Count the experts that the routers chose in the forward pass that has just run."""
        if not self._routing.layers:
            return
        is_counted = torch.as_tensor(forest.is_first_copy[local_nodes(forest, self._mesh)], device=self._mesh.device)
        chosen = self._routing.last_routes()[is_counted].transpose(0, 1).flatten(1)
        counts = chosen.new_zeros(len(chosen), self._routing.num_experts)
        self._counts.append(counts.scatter_add_(1, chosen, torch.ones_like(chosen)))

    def metrics(self) -> Metrics:
        """Return the batch's `expert_load/` metrics and `max_vio/mean`. All ranks must call this together."""
        if not self._counts:
            return {}
        counts = torch.stack(self._counts)
        loads = self._mesh.all_reduce(counts.sum(0)).double()
        shares = loads / loads.mean(-1, keepdim=True)
        by_layer = {
            "cv": shares.std(-1, correction=0),
            "max_mean": shares.amax(-1),
            "cold_frac": (shares < COLD_SHARE).double().mean(-1),
        }
        metrics = {"max_vio/mean": self._mean_violation(counts)}
        for name, values in by_layer.items():
            metrics[f"expert_load/{name}/mean"] = float(values.mean())
            metrics[f"expert_load/{name}/max"] = float(values.max())
        return metrics

    def _mean_violation(self, counts: Tensor) -> float:
        """Return how far the busiest expert of a pass is above the mean load, on average over the passes."""
        if self._mesh.ep_group:
            dist.all_reduce(counts, group=self._mesh.ep_group)  # These ranks send their tokens to the same experts.
        counts = counts[counts.sum((1, 2)) > 0].double()
        violations = (counts.amax(-1) / counts.mean(-1) - 1).amax(-1)
        total, passes = self._mesh.all_reduce(torch.stack([violations.sum(), violations.new_tensor(len(violations))]))
        return float(total / passes)


class Utilisation:
    """Computes the model FLOPs utilisation (MFU) of a pass.

    It counts the matrix multiplications that the forward and backward pass need, at two FLOPs for a multiply-add.
    Work that activation checkpointing repeats does not count.
    """

    def __init__(self, model: LanguageModel) -> None:
        config = model.hf_model.config.get_text_config()
        self._model = model
        self._flops_per_token = _decoder_flops_per_token(model, config)
        self._flops_per_logit_row = _matmul_flops(model.head.linear.weight)
        self._flops_per_pair = 6 * config.num_attention_heads * sum(attention_head_dims(config))
        self._windows = _attention_windows(config)

    def flops(self, forests: Sequence[Forest]) -> float:
        if not forests:
            return 0.0
        visible_keys = np.concatenate([forest.positions for forest in forests]) + 1
        pairs = 0
        for window in set(self._windows):
            keys = visible_keys.clip(max=window) if window else visible_keys
            pairs += self._windows.count(window) * int(keys.sum())
        logit_rows = sum(len(np.unique(forest.target_nodes)) for forest in forests)
        return (
            self._flops_per_token * len(visible_keys)
            + self._flops_per_logit_row * logit_rows
            + self._flops_per_pair * pairs
        )

    def metrics(self, flops: float, tokens: float, seconds: float) -> Metrics:
        """Return the `perf/` metrics, given the FLOPs and the tokens of all ranks together."""
        if not tokens:
            return {}
        peak = _peak_flops(self._model.device, self._model.compute_dtype) * self._model.mesh.dims.ranks
        return {"perf/mfu": flops / seconds / peak, "perf/tokens_per_second": tokens / seconds}


def _decoder_flops_per_token(model: LanguageModel, config: Any) -> float:
    embeddings = {module.weight for module in model.decoder.modules() if isinstance(module, torch.nn.Embedding)}
    expert_weights = {weight for layer in model.routing.layers for weight in layer.experts.parameters()}
    total = 0.0
    for weight in model.decoder.parameters():
        if weight in expert_weights and weight.ndim > 1:
            active_share = getattr(config, "num_experts_per_tok", 1) / len(weight)
            total += _matmul_flops(weight) * active_share
        elif weight not in embeddings and weight.ndim > 1:
            total += _matmul_flops(weight)
    return total


def _matmul_flops(weight: Tensor) -> int:
    """Count one matmul for the forward pass, one for the input's gradient, and one for a trained weight's gradient."""
    return weight.numel() * (6 if weight.requires_grad else 4)


def _attention_windows(config: Any) -> list[int | None]:
    """Return the sliding window of each attention layer, or None for a layer that sees everything."""
    window = getattr(config, "sliding_window", None)
    layer_types = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    attention_types = [kind for kind in layer_types if "attention" in kind and "linear" not in kind]
    return [window if kind == "sliding_attention" else None for kind in attention_types]


@cache
def _peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the device's top speed in FLOP/s. A device that is not in `PEAK_TFLOPS` is timed on a large matmul."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    for known_name, tflops in PEAK_TFLOPS.items():
        if known_name in name:
            return tflops * 1e12
    size = 8192 if name else 768
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    times = []
    for _ in range(4):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
