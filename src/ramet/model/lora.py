"""Low-rank adapters. A weight keeps its place and its name, and gains two factors beside it.

A linear layer's `weight` gets `lora_A` [rank, in] and `lora_B` [out, rank]. A stack of experts such as `down_proj` gets
`down_proj_lora_A` and `down_proj_lora_B`, with the experts as their first dimension.
"""

import hashlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ramet.errors import UserError
from ramet.model.blocks import blocks
from ramet.model.config import LoraConfig, target_pattern
from ramet.model.moe import moe_layers
from ramet.model.packed import PackedLinear

ROUTER = target_pattern("gate|router|shared_expert_gate")


class LoraLinear(PackedLinear):
    """The sampler adds the adapter's product as the trainer does. A merged 16-bit copy would round small steps away."""

    lora_A: nn.Parameter
    lora_B: nn.Parameter
    scale: float

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        low_rank = nn.functional.linear(rows, self.lora_A)
        base = super().forward(input)  # not `rows`: stacked siblings share a product only if they get the same tensor
        output = torch.addmm(base.reshape(-1, self.out_features), low_rank, self.lora_B.T, alpha=self.scale)
        return output.view(*input.shape[:-1], self.out_features)


_LINEAR = nn.Linear, PackedLinear, LoraLinear


def attach(stock: Any, config: LoraConfig, seed: int) -> None:
    """Freeze the model, and give each target an adapter that starts as no change."""
    shapes = factor_shapes(stock, config)
    stock.requires_grad_(False)
    for factor, shape in shapes.items():
        owner = _owner(stock, factor)
        owner.scale = config.alpha / config.rank
        if isinstance(owner, nn.Linear):
            owner.__class__ = LoraLinear
        value = initial(factor, shape, seed).to(next(owner.parameters()))
        owner.register_parameter(factor.rpartition(".")[2], nn.Parameter(value))


def detach(stock: Any) -> None:
    """Take the adapter away, if there is one."""
    for factor in [name for name, _ in stock.named_parameters() if is_adapter_weight(name)]:
        delattr(owner := _owner(stock, factor), factor.rpartition(".")[2])
        if isinstance(owner, LoraLinear):
            owner.packed, owner.__class__ = None, nn.Linear  # type: ignore[assignment]


def factor_shapes(stock: Any, config: LoraConfig) -> dict[str, torch.Size]:
    shapes: dict[str, torch.Size] = {}
    for name in _target_weights(stock, config.target_modules):
        weight, (a, b) = stock.get_parameter(name), factor_names(name)
        *stack, outputs, inputs = (weight.mT if getattr(_owner(stock, name), "is_transposed", False) else weight).shape
        shapes |= {a: torch.Size([*stack, config.rank, inputs]), b: torch.Size([*stack, outputs, config.rank])}
    return shapes


def merged(stock: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole weights by name, with the factors among them folded in. Those given are left as they are."""
    result = {}
    for name, weight in weights.items():
        a, b = (weights.get(factor) for factor in factor_names(name))
        if a is not None and b is not None:
            owner, change = _owner(stock, name), b @ a
            result[name] = weight.add(
                change.mT if getattr(owner, "is_transposed", False) else change, alpha=owner.scale
            )
        elif not is_adapter_weight(name):
            result[name] = weight
    return result


@torch.no_grad()
def merge(stock: Any) -> None:
    """Fold the adapters into the weights, which leaves a plain model with nothing frozen."""
    weights = dict(stock.named_parameters())
    for name in [name for name in weights if factor_names(name)[0] in weights]:
        weights[name].copy_(merged(stock, {key: weights[key] for key in (name, *factor_names(name))})[name])
    detach(stock)
    stock.requires_grad_(True)


def factor_names(weight: str) -> tuple[str, str]:
    stem = weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"
    return f"{stem}lora_A", f"{stem}lora_B"


def is_adapter_weight(name: str) -> bool:
    return name.endswith(("lora_A", "lora_B"))


def initial(factor: str, shape: torch.Size, seed: int) -> Tensor:
    """peft's distribution, keyed by seed and name: no order, device or sharding of the layers can change it."""
    values, bound = torch.zeros(shape, device="cpu"), shape[-1] ** -0.5
    if factor.endswith("lora_A"):
        key = int.from_bytes(hashlib.sha256(f"{seed} {factor}".encode()).digest()[:8])
        values.uniform_(-bound, bound, generator=torch.Generator().manual_seed(key))
    return values


def _owner(stock: Any, weight: str) -> Any:
    return stock.get_submodule(weight.rpartition(".")[0])


def _target_weights(stock: Any, wanted: list[str] | None) -> list[str]:
    layers: dict[str, str] = {}  # what a target is matched against -> the weight's name
    for prefix, block in blocks(stock).items():
        plain = (name for name, module in block.named_modules(prefix=prefix) if type(module) in _LINEAR)
        layers |= {name: f"{name}.weight" for name in plain if not ROUTER.search(name)}
    for layer in moe_layers(stock):
        layers |= {name: name for name, weight in layer.experts.named_parameters(layer.name) if weight.ndim == 3}
    if not layers:
        raise UserError(f"LoRA needs linear layers, and the blocks of {stock.config.model_type} have none.")
    if wanted is None:
        return list(layers.values())
    patterns = [target_pattern(target) for target in wanted]
    for target, pattern in zip(wanted, patterns, strict=True):
        if not any(map(pattern.search, layers)):
            raise UserError(
                f"lora.target_modules: {target!r} matches no linear layer in the model's blocks. "
                f"The layers that take an adapter are {_kinds(layers)}."
            )
    return [weight for name, weight in layers.items() if any(pattern.search(name) for pattern in patterns)]


def _kinds(names: Iterable[str]) -> str:
    """Each name once, from its block down."""
    return ", ".join(dict.fromkeys(re.split(r"\.\d+\.", name, maxsplit=1)[-1] for name in names))
