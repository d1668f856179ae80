"""An adapter in peft's format."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from ramet.durable import write_json
from ramet.model.adapter import Adapter


def write_adapter(adapter: Adapter, tensors: dict[str, Tensor], folder: Path, dtype: str) -> None:
    """`tensors` are under their keys in a checkpoint."""
    factors = {key.removeprefix("model."): tensor.to("cpu", getattr(torch, dtype)) for key, tensor in tensors.items()}
    # Whole names, which mean the same to peft whatever patterns chose them.
    modules = sorted(name.removesuffix(".lora_A") for name in factors if name.endswith(".lora_A"))
    stacks = sorted(name.removesuffix("_lora_A") for name in factors if name.endswith("_lora_A"))
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision,
        "r": adapter.lora.rank,
        "lora_alpha": adapter.lora.alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": modules,
        "target_parameters": stacks or None,
    }
    renamed = {f"{module}.lora_{side}": factors[f"{module}.lora_{side}"] for module in modules for side in "AB"}
    for stack in stacks:
        experts, _, name = stack.rpartition(".")
        # peft wraps the experts once for each stack, the last outermost, and lays all experts' factors side by side.
        wrapper = f"{experts}.base_layer" if name != "down_proj" and f"{experts}.down_proj" in stacks else experts
        renamed[f"{wrapper}.lora_A"] = factors[f"{stack}_lora_A"].flatten(0, 1)
        renamed[f"{wrapper}.lora_B"] = factors[f"{stack}_lora_B"].permute(1, 2, 0).flatten(1)
    folder.mkdir(exist_ok=True)
    write_json(folder / "adapter_config.json", settings)
    stored = {f"base_model.model.{name}.weight": tensor.contiguous() for name, tensor in renamed.items()}
    save_file(stored, folder / "adapter_model.safetensors", metadata={"format": "pt"})
