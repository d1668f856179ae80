"""Interpreting `adapter_config.json`, the settings file of a peft adapter.

peft has many variants of LoRA, and ramet computes only some. So every setting must be known here, or be switched off.
This is separate from `peft_format`, which reads the tensors, so that the settings can be checked without torch.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ramet.errors import UserError
from ramet.model import model_files
from ramet.model.config import LoraConfig, TrainerModelConfig

MERGE_ADVICE = "Merge it into its base with peft's merge_and_unload(), and give the merged model as model.name."
"""The way out that is offered for an adapter that ramet cannot load."""

_KNOWN_SETTINGS = {
    # ramet reads these.
    *("peft_type", "task_type", "base_model_name_or_path", "revision", "init_lora_weights"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    *("bias", "modules_to_save", "trainable_token_indices"),
    # The stored tensors show which layers these settings chose, and how the layers are tied and laid out.
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("ensure_weight_tying", "fan_in_fan_out"),
    # These do not affect what a trained adapter computes.
    *("lora_dropout", "inference_mode", "peft_version", "auto_mapping", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size", "unsloth_fixed", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
}
_SUPPORTED_INITS = (True, False, None, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base model's weights unchanged, as PiSSA and LoftQ do not."""


def check_settings(settings: Mapping[str, Any], name: str) -> None:
    """Raise a `UserError` unless ramet computes the adapter `name`, which has these settings, exactly as peft does."""
    peft_type = settings.get("peft_type", "LORA")
    if peft_type != "LORA":
        raise UserError(f"The adapter {name} is of the type {peft_type}, but ramet loads only LoRA. {MERGE_ADVICE}")
    task_type = settings.get("task_type")
    if task_type not in (None, "CAUSAL_LM"):
        raise UserError(f"The adapter {name} has the task_type {task_type}, but ramet needs CAUSAL_LM.")
    for key in ("r", "lora_alpha"):
        if not isinstance(settings.get(key), int | float) or settings[key] <= 0:
            raise UserError(
                f"The adapter {name} needs a positive number as {key} in its {model_files.ADAPTER_SETTINGS}."
            )
    init = settings.get("init_lora_weights")
    if init not in _SUPPORTED_INITS:
        raise UserError(
            f"The adapter {name} has init_lora_weights = {init!r}, which changes its base's weights too. {MERGE_ADVICE}"
        )
    for key, value in settings.items():
        if value and key not in _KNOWN_SETTINGS:
            raise UserError(f"The adapter {name} uses {key}, which ramet does not support. {MERGE_ADVICE}")


def target_alpha(settings: Mapping[str, Any], target: str) -> float:
    """Return the alpha of one layer or stack of experts. As in peft, the first match in `alpha_pattern` decides."""
    for pattern, alpha in (settings.get("alpha_pattern") or {}).items():
        if re.match(rf"(.*\.)?({pattern})$", target):
            return float(alpha)
    return float(settings["lora_alpha"])


def trained_lora_config(options: TrainerModelConfig, folder: Path) -> LoraConfig | None:
    """Return the LoRA settings of a run on the model in `folder`, or None if the run trains every weight.

    An adapter folder is trained further even without a `lora` table. The result then has only its rank and alpha.
    """
    if not model_files.is_adapter(folder):
        return options.lora
    settings = model_files.read_adapter_settings(folder)
    check_settings(settings, str(folder))
    return LoraConfig(rank=settings["r"], alpha=settings["lora_alpha"])
