"""How a model is laid over ranks, as numbers. No torch, so that a dry run can refuse a layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ramet.errors import UserError
from ramet.model.config import TrainerModelConfig

EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
MAX_AUTO_EP = 8


@dataclass(frozen=True)
class ParallelDims:
    """The ranks form `dp_replicate` shard groups, each of which holds the model once.

    Within one, `cp` neighbours share a forest, and `ep` neighbours share out the experts.
    """

    ranks: int = 1
    dp_replicate: int = 1
    cp: int = 1
    ep: int = 1

    @property
    def shard_group(self) -> int:
        return self.ranks // self.dp_replicate


def plan_parallelism(ranks: int, options: TrainerModelConfig, model: Mapping[str, Any] | None) -> ParallelDims:
    """`model` is the content of its config.json. Without it, only what needs no model is checked."""
    devices = f"the trainer's devices ({ranks})"
    _must_divide("dp_replicate", options.dp_replicate, devices, ranks)
    group = ranks // options.dp_replicate
    shard_group = f"the shard group ({group}), which is {devices} over dp_replicate ({options.dp_replicate})"
    _must_divide("cp", options.cp, shard_group, group)
    if options.ep != "auto":
        _must_divide("ep", options.ep, shard_group, group)
    if model is None:
        return ParallelDims(ranks, options.dp_replicate, options.cp)
    text = model.get("text_config") or model
    heads = text.get("num_attention_heads", 1)
    _must_divide("cp", options.cp, f"the model's attention heads ({heads})", heads)
    experts = count_experts(model)
    ep = options.ep
    if ep == "auto":
        ep = max(n for n in range(1, MAX_AUTO_EP + 1) if group % n == 0 and (experts or 1) % n == 0)
    elif experts:
        _must_divide("ep", ep, f"the model's experts ({experts})", experts)
    elif ep > 1:
        raise UserError(f"ep is {ep}, and the model has no experts. Leave it at 'auto'.")
    return ParallelDims(ranks, options.dp_replicate, options.cp, ep)


def count_experts(model: Mapping[str, Any]) -> int:
    text = model.get("text_config") or model
    if "moe" not in (text.get("layers_block_type") or ["moe"]):  # Nemotron-H names a count all the same
        return 0
    return next((text[key] for key in EXPERT_COUNT_KEYS if text.get(key)), 0)


def _must_divide(key: str, degree: int, what: str, total: int) -> None:
    if total % degree:
        raise UserError(f"{key} ({degree}) must divide {what}.")
