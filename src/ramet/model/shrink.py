"""A small random model with the same kinds of layer, to try out what would be too costly on the whole."""

import copy
from typing import Any

import torch

from ramet.model.kinds import stock_class
from ramet.model.layout import count_experts

LIMITS = {
    "vocab_size": 512,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "ngram_vocab_size_base": 512,
}
MIN_LAYERS = 2


def shrunken(config: Any, seed: int = 0) -> Any:
    """Heads and experts keep their numbers, so every layout of the whole model fits this one too."""
    config = copy.deepcopy(config)
    text = config.get_text_config()
    depth = text.num_hidden_layers
    per_layer = {key: value for key, value in vars(text).items() if isinstance(value, list) and len(value) == depth}
    per_layer = {key: value for key, value in per_layer.items() if "layer" in key}
    firsts = [kinds.index(kind) + 1 for kinds in per_layer.values() for kind in kinds]
    is_moe = count_experts(text.to_dict()) > 0
    first_sparse = is_moe * ((getattr(text, "first_k_dense_replace", 0) or 0) + 1)
    kept = text.num_hidden_layers = min(depth, max(MIN_LAYERS, first_sparse, *firsts))
    for key, kinds in per_layer.items():
        setattr(text, key, kinds[:kept])
    for key, limit in LIMITS.items():
        if isinstance(size := getattr(text, key, None), int):
            setattr(text, key, min(size, limit))
    for key in ("depth", "num_hidden_layers"):
        if hasattr(tower := getattr(config, "vision_config", None), key):
            setattr(tower, key, 1)
    text.pad_token_id, text.bos_token_id, text.eos_token_id = None, None, 0
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return stock_class(config).from_config(config, dtype=torch.float32)
