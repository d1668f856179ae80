"""An adapter in peft's format."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from ramet.durable import write_json
from ramet.errors import UserError
from ramet.model.adapter import Adapter
from ramet.model.config import LoraConfig

SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_NOT_PLAIN_LORA = "use_dora", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out"


def write_adapter(adapter: Adapter, factors: dict[str, Tensor], folder: Path, dtype: str) -> None:
    settings, stored = as_peft(adapter, factors)
    folder.mkdir(exist_ok=True)
    write_json(folder / SETTINGS, settings)
    stored = {name: tensor.to("cpu", getattr(torch, dtype)).contiguous() for name, tensor in stored.items()}
    save_file(stored, folder / WEIGHTS, metadata={"format": "pt"})


def as_peft(adapter: Adapter, factors: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The content of its two files."""
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision,
        "r": adapter.lora.rank,
        "lora_alpha": adapter.lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        # Whole names, which mean the same to peft whatever patterns chose them.
        "target_modules": sorted(name.removesuffix(".lora_A") for name in factors if name.endswith(".lora_A")),
        "target_parameters": sorted(name.removesuffix("_lora_A") for name in factors if name.endswith("_lora_A"))
        or None,
    }
    return settings, {peft_name(name, factors): in_peft_shape(name, tensor) for name, tensor in factors.items()}


def lora_config(settings: Mapping[str, Any]) -> LoraConfig:
    if unusual := [key for key in _NOT_PLAIN_LORA if settings.get(key)]:
        raise UserError(f"The adapter uses {unusual[0]}, and only plain LoRA is supported.")
    modules = settings.get("target_modules") or []
    targets = [*([modules] if isinstance(modules, str) else modules), *(settings.get("target_parameters") or [])]
    return LoraConfig(rank=settings["r"], alpha=settings["lora_alpha"], target_modules=targets)


def peft_name(factor: str, factors: Collection[str]) -> str:
    owner, _, name = factor.rpartition(".")
    # peft wraps the experts once for each stack, the last outermost.
    if not name.startswith("down_proj") and f"{owner}.down_proj_lora_A" in factors:
        owner += ".base_layer"
    return f"base_model.model.{owner}.lora_{name[-1]}.weight"


def in_peft_shape(factor: str, tensor: Tensor) -> Tensor:
    """peft lays all experts' factors side by side."""
    if tensor.ndim == 2:
        return tensor
    return tensor.flatten(0, 1) if factor.endswith("A") else tensor.permute(1, 2, 0).flatten(1)


def in_our_shape(factor: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    if len(shape) == 2 or factor.endswith("A"):
        return tensor.reshape(shape)
    return tensor.reshape(*shape[1:], shape[0]).permute(2, 0, 1)
