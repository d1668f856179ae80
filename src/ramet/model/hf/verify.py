"""Whether a model computes in our hands what the stock model computes. One that does not is refused by name.

A small random model with the same kinds of layer, to try out what would be too costly on the whole.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ramet.model.architecture import (
    auto_model_class,
    unsupported_model_error,
)
from ramet.model.attention.forest_attention import ForestLayout
from ramet.model.attention.interface import SingleSequence
from ramet.model.language_model import LanguageModel
from ramet.model.norms import swap_norms
from ramet.model.parallel.dims import count_experts


@torch.no_grad()
def wrap_and_verify(name: str, hf_model: Any) -> LanguageModel:
    """Wrap the stock model, and check on a few tokens that it still gives the stock model's probabilities.

    This catches what no config declares: a layer that mixes tokens outside attention, or an unusual head.
    """
    tokens = torch.arange(3, 11, device=hf_model.device) % hf_model.get_input_embeddings().num_embeddings
    hf_model.set_experts_implementation("eager")
    expected = hf_model.eval()(input_ids=tokens[None], use_cache=False).logits[0].float().log_softmax(-1)
    try:
        swap_norms(hf_model)
        model = LanguageModel(hf_model)
        # In fp32 on any device, since bf16's rounding would hide a fault.
        hidden = _beside_a_sibling(model, tokens) if model.shares_prefixes else _token_by_token(model, tokens)
    except (TypeError, AttributeError, ValueError, KeyError) as error:
        raise unsupported_model_error(
            name, hf_model.config, f"it does not take our attention function or cache ({error})"
        ) from None
    gap = float((model.head.logits(hidden).log_softmax(-1) - expected).abs().mean())
    # On these unlikely tokens, rounding alone passes 1e-4 in a trained model.
    if not gap < 3e-3:
        why = f"its log-probabilities are off by {gap:.2g} as we run it, so it has a layer kind that we do not know"
        raise unsupported_model_error(name, hf_model.config, why)
    return model


def _beside_a_sibling(model: LanguageModel, tokens: Tensor) -> Tensor:
    """A trunk of four tokens, with another branch of four before the rest."""
    ends, positions = np.repeat([12, 8, 12], 4), np.array([*range(8), *range(4, 8)])
    forest, layout = torch.cat([tokens, tokens[4:]]), ForestLayout(ends, positions, model.device)
    return model.hidden_states(forest, tokens.new_tensor(positions), layout)[[*range(4), *range(8, 12)]]


def _token_by_token(model: LanguageModel, tokens: Tensor) -> Tensor:
    """After a prompt of four."""
    path, sizes = SingleSequence(use_cache=True), [4, 1, 1, 1, 1]
    pieces = zip(tokens.split(sizes), torch.arange(8, device=tokens.device).split(sizes), strict=True)
    return torch.cat([model.hidden_states(piece, positions, path) for piece, positions in pieces])


LIMITS = {
    "vocab_size": 512,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "ngram_vocab_size_base": 512,
}
MIN_LAYERS = 2


def shrunken_model(config: Any, seed: int = 0) -> Any:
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
        return auto_model_class(config).from_config(config, dtype=torch.float32)
