"""Low-rank adapters. A layer keeps its place and its weight's name, and gains two parameters beside it."""

import hashlib
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ramet.errors import UserError
from ramet.model.blocks import blocks
from ramet.model.config import LoraConfig, target_pattern
from ramet.model.packed import PackedLinear

_ROUTER = target_pattern("gate|router|shared_expert_gate")


class LoraLinear(PackedLinear):
    """The sampler adds the adapter's product as the trainer does. A merged 16-bit copy would round small steps away."""

    lora_A: nn.Parameter  # [rank, in]
    lora_B: nn.Parameter  # [out, rank]
    scale: float

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        low_rank = nn.functional.linear(rows, self.lora_A)
        output = torch.addmm(super().forward(rows), low_rank, self.lora_B.T, alpha=self.scale)
        return output.view(*input.shape[:-1], self.out_features)

    @torch.no_grad()
    def merged_weight(self) -> Tensor:
        return torch.addmm(self.weight, self.lora_B, self.lora_A, alpha=self.scale)


def attach(stock: Any, config: LoraConfig, seed: int) -> None:
    """Freeze the model, and give each target an adapter that starts as no change."""
    targets = _targets(stock, config.target_modules)
    stock.requires_grad_(False)
    for name in targets:
        layer = stock.get_submodule(name)
        layer.__class__, layer.scale = LoraLinear, config.alpha / config.rank
        layer.lora_A = nn.Parameter(_initial(f"{name}.lora_A", seed, config.rank, layer.in_features).to(layer.weight))
        layer.lora_B = nn.Parameter(layer.weight.new_zeros(layer.out_features, config.rank))


def merge(stock: Any) -> None:
    """Fold the adapters into the weights, which leaves a plain model with nothing frozen."""
    for layer in layers(stock).values():
        layer.weight.detach().copy_(layer.merged_weight())
        del layer.lora_A, layer.lora_B, layer.scale
        layer.__class__ = nn.Linear  # type: ignore[assignment]
    stock.requires_grad_(True)


def layers(stock: Any) -> dict[str, LoraLinear]:
    return {name: module for name, module in stock.named_modules() if isinstance(module, LoraLinear)}


def is_adapter_weight(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B"))


def _initial(name: str, seed: int, rank: int, width: int) -> Tensor:
    """peft's distribution, keyed by seed and name: no order, device or sharding of the layers can change it."""
    key = int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:8])
    return torch.empty(rank, width).uniform_(-(width**-0.5), width**-0.5, generator=torch.Generator().manual_seed(key))


def _targets(stock: Any, wanted: list[str] | None) -> list[str]:
    linear, stacked = [], []
    for prefix, block in blocks(stock).items():
        plain = (name for name, module in block.named_modules(prefix=prefix) if type(module) is nn.Linear)
        linear += [name for name in plain if not _ROUTER.search(name)]
        stacked += [name for name, weight in block.named_parameters(prefix) if weight.ndim == 3 and "expert" in name]
    if not linear:
        raise UserError(f"LoRA needs linear layers, and the blocks of {stock.config.model_type} have none.")
    if wanted is None:
        return linear
    patterns = [target_pattern(target) for target in wanted]
    choices = f"The layers that take an adapter are {_kinds(linear)}."
    for target, pattern in zip(wanted, patterns, strict=True):
        if experts := _kinds(filter(pattern.search, stacked)):
            raise UserError(
                f"lora.target_modules: {target!r} matches {experts}, and LoRA on stacked experts is not supported yet. "
                f"{choices}"
            )
        if not any(map(pattern.search, linear)):
            raise UserError(f"lora.target_modules: {target!r} matches no linear layer in the model's blocks. {choices}")
    return [name for name in linear if any(pattern.search(name) for pattern in patterns)]


def _kinds(names: Iterable[str]) -> str:
    """Each name once, from its block down."""
    return ", ".join(dict.fromkeys(re.split(r"\.\d+\.", name, maxsplit=1)[-1] for name in names))
