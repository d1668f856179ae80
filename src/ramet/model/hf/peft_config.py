"""What `adapter_config.json` says about a peft adapter. This needs no torch."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ramet.errors import UserError
from ramet.model import model_files
from ramet.model.config import LoraConfig, TrainerModelConfig

_UNDERSTOOD = {
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("bias", "modules_to_save", "trainable_token_indices"),
    # The stored tensors show which layers these chose, and how those are tied and laid out.
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("ensure_weight_tying", "fan_in_fan_out"),
    # These have no bearing on what a trained adapter computes.
    *("lora_dropout", "inference_mode", "peft_version", "auto_mapping", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size", "unsloth_fixed", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
}
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal")
MERGE_IT = "Merge it into its base with peft's merge_and_unload(), and give the merged model as model.name."


def check_settings(settings: Mapping[str, Any], name: str) -> None:
    """Refuse an adapter that peft would compute in a way that ramet does not. So is any unknown setting that is on."""
    if settings.get("peft_type", "LORA") != "LORA":
        raise UserError(f"The adapter {name} is of the type {settings['peft_type']}, and ramet loads LoRA. {MERGE_IT}")
    if settings.get("task_type") not in (None, "CAUSAL_LM"):
        raise UserError(f"The adapter {name} has the task_type {settings['task_type']}, and ramet needs CAUSAL_LM.")
    for key in ("r", "lora_alpha"):
        if not isinstance(settings.get(key), int | float) or settings[key] <= 0:
            raise UserError(
                f"The adapter {name} needs a positive number as {key} in its {model_files.ADAPTER_SETTINGS}."
            )
    init = settings.get("init_lora_weights")
    if init not in _INITS_THAT_KEEP_THE_BASE:
        raise UserError(
            f"The adapter {name} has init_lora_weights = {init!r}, which changes its base's weights too. {MERGE_IT}"
        )
    for key, value in settings.items():
        if value and key not in _UNDERSTOOD:
            raise UserError(f"The adapter {name} uses {key}, which ramet does not support. {MERGE_IT}")


def alpha_of(settings: Mapping[str, Any], target: str) -> float:
    """The alpha of one layer or stack of experts. The first of peft's patterns that matches decides."""
    for pattern, alpha in (settings.get("alpha_pattern") or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", target):
            return float(alpha)
    return float(settings["lora_alpha"])


def trained_lora_config(options: TrainerModelConfig, folder: Path) -> LoraConfig | None:
    """The rank and alpha of what a run trains: the adapter in the model's folder, or else a new one, or None."""
    if not model_files.is_adapter(folder):
        return options.lora
    settings = model_files.read_adapter_settings(folder)
    check_settings(settings, str(folder))
    return LoraConfig(rank=settings["r"], alpha=settings["lora_alpha"])
