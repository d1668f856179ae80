"""Working out the degree of each kind of parallelism, and refusing degrees that do not fit the devices or the model.

This module does not import torch, so that a dry run can check a config quickly. `mesh.py` builds the process groups
from its result.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ramet.errors import UserError
from ramet.model.config import TrainerModelConfig

EXPERT_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
"""The keys under which the different model families give their number of experts in config.json."""
MAX_AUTO_EP = 8


@dataclass(frozen=True)
class ParallelDims:
    """How the trainer's ranks are arranged.

    The ranks form `dp_replicate` *shard groups*, and each group holds one copy of the model, sharded over its ranks.
    Context and expert parallelism each use neighbouring ranks within a shard group.
    """

    ranks: int = 1
    dp_replicate: int = 1
    """The number of copies of the model."""
    cp: int = 1
    """The number of ranks that split the tokens of one micro-batch between them."""
    ep: int = 1
    """The number of ranks that split the experts of each layer between them."""

    @property
    def shard_group(self) -> int:
        """The number of ranks over which one copy of the model is sharded."""
        return self.ranks // self.dp_replicate


def plan_parallelism(ranks: int, options: TrainerModelConfig, model_config: Mapping[str, Any] | None) -> ParallelDims:
    """Return the degrees that `options` asks for, with `ep = "auto"` resolved, or raise `UserError` if they do not fit.

    `model_config` is the content of the model's config.json. Without it, only the numbers of devices are checked.
    """
    devices_text = f"the trainer's devices ({ranks})"
    _check_divides("dp_replicate", options.dp_replicate, devices_text, ranks)
    group_size = ranks // options.dp_replicate
    group_text = (
        f"the shard group ({group_size}), which is {devices_text} divided by dp_replicate ({options.dp_replicate})"
    )
    _check_divides("cp", options.cp, group_text, group_size)
    if options.ep != "auto":
        _check_divides("ep", options.ep, group_text, group_size)
    if model_config is None:
        return ParallelDims(ranks, options.dp_replicate, options.cp)

    heads = _text_config(model_config).get("num_attention_heads", 1)
    _check_divides("cp", options.cp, f"the model's attention heads ({heads})", heads)
    experts = count_experts(model_config)
    ep = options.ep
    if ep == "auto":
        ep = _largest_ep(group_size, experts)
    elif experts:
        _check_divides("ep", ep, f"the model's experts ({experts})", experts)
    elif ep > 1:
        raise UserError(f"ep is {ep}, but the model has no experts. Leave it at 'auto'.")
    return ParallelDims(ranks, options.dp_replicate, options.cp, ep)


def count_experts(model_config: Mapping[str, Any]) -> int:
    """Return the number of experts in a layer, by the content of a model's config.json. A dense model has 0."""
    text_config = _text_config(model_config)
    # A Nemotron-H config gives a number of experts even if none of its layers has any.
    block_types = text_config.get("layers_block_type")
    if block_types and "moe" not in block_types:
        return 0
    for key in EXPERT_COUNT_KEYS:
        if text_config.get(key):
            return text_config[key]
    return 0


def _largest_ep(group_size: int, experts: int) -> int:
    if not experts:
        return 1
    return max(ep for ep in range(1, MAX_AUTO_EP + 1) if group_size % ep == 0 and experts % ep == 0)


def _text_config(model_config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the decoder's part of a config, which a multimodal model keeps under a key of its own."""
    return model_config.get("text_config") or model_config


def _check_divides(key: str, degree: int, total_text: str, total: int) -> None:
    if total % degree:
        raise UserError(f"{key} ({degree}) must divide {total_text}.")
