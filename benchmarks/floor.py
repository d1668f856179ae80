"""Computes the floor of a step, which is the least time that it could take on this machine.

The floor is the FLOPs that the step needs, over the machine's best rate of fp32 matrix multiplication.
This module imports torch, so import it only once the child processes whose memory is measured have ended.
"""

import time
from dataclasses import dataclass
from typing import Self

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ramet.model.cpu.matmul import onednn_linear


def matmul_rate(size: int = 2048, repeats: int = 20) -> float:
    """Return the FLOP/s of the fastest of some large fp32 matmuls, by torch's default library or by oneDNN."""
    left = torch.randn(size, size)
    right = torch.randn(size, size)
    out = torch.randn(size, size)
    matmuls = [lambda: torch.mm(left, right, out=out)]
    if torch.backends.mkldnn.is_available():
        matmuls.append(lambda: onednn_linear(left, right))
    fastest = float("inf")
    for matmul in matmuls * repeats:
        started = time.perf_counter()
        matmul()
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * size**3 / fastest


@dataclass(frozen=True)
class ForwardCost:
    """The FLOPs of a dense model's forward pass. Only matmuls count, at two FLOPs for each multiply-add."""

    per_token: int
    """The cost of the blocks' linear layers, for each token that is read."""
    per_target: int
    """The cost of the output head, for each token that is predicted."""
    per_attended_pair: int
    """The cost of attention, for each pair of a query and a key."""

    @classmethod
    def of(cls, model_name: str) -> Self:
        config = AutoConfig.from_pretrained(model_name)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        layers = [module for module in model.base_model.modules() if isinstance(module, torch.nn.Linear)]
        return cls(
            per_token=2 * sum(layer.weight.numel() for layer in layers),
            per_target=2 * model.get_output_embeddings().weight.numel(),
            # There is one matmul for the scores, and one for the values.
            per_attended_pair=4 * config.num_hidden_layers * config.num_attention_heads * config.head_dim,
        )

    def flops(self, tokens: float, targets: float, attended_pairs: float) -> float:
        return self.per_token * tokens + self.per_target * targets + self.per_attended_pair * attended_pairs
