"""The least time that a step could take here: the FLOPs that it needs over this machine's fp32 matrix rate.

Imports torch, so import it only once the measured children have ended.
"""

import time
from dataclasses import dataclass

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ramet.model.cpu.matmul import onednn_linear


def matrix_rate(size: int = 2048, repeats: int = 20) -> float:
    """FLOP/s of the fastest of a few large fp32 products by either library, on all the threads that torch takes."""
    left, right, out = (torch.randn(size, size) for _ in range(3))
    products = [lambda: torch.mm(left, right, out=out)]
    if torch.backends.mkldnn.is_available():
        products.append(lambda: onednn_linear(left, right))
    fastest = float("inf")
    for product in products * repeats:
        start = time.perf_counter()
        product()
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * size**3 / fastest


@dataclass(frozen=True)
class ForwardCost:
    """FLOPs of a dense model's forward pass. Only matrix products count, at two FLOPs a multiply-add."""

    per_token: int
    per_target: int
    per_attended_pair: int

    @classmethod
    def of(cls, name: str) -> "ForwardCost":
        config = AutoConfig.from_pretrained(name)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config)
        matrices = (module.weight for module in model.base_model.modules() if isinstance(module, torch.nn.Linear))
        return cls(
            per_token=2 * sum(matrix.numel() for matrix in matrices),
            per_target=2 * model.get_output_embeddings().weight.numel(),
            # One product for the scores and one for the values.
            per_attended_pair=4 * config.num_hidden_layers * config.num_attention_heads * config.head_dim,
        )

    def flops(self, tokens: float, targets: float, attended_pairs: float) -> float:
        return self.per_token * tokens + self.per_target * targets + self.per_attended_pair * attended_pairs
