"""Verifying, at load time, that a model gives the same probabilities in ramet as in plain transformers.

ramet replaces a model's attention function, norms and LM head, and has no code for particular model families. So it
cannot know in advance whether a model works. `wrap_and_verify` runs a few tokens both ways, and refuses the model if
the results differ. Where the whole model does not fit one device, `shrunken_model` builds a small one to try instead.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ramet.model.architecture import auto_model_class, unsupported_model_error
from ramet.model.attention.forest_attention import ForestLayout
from ramet.model.attention.interface import SingleSequence
from ramet.model.language_model import LanguageModel
from ramet.model.norms import swap_norms
from ramet.model.parallel.dims import count_experts

MAX_LOGPROB_ERROR = 3e-3
"""The largest mean error that passes. On the unlikely tokens of the test, rounding alone can exceed 1e-4."""

SHRUNKEN_SIZES = {
    "vocab_size": 512,
    "intermediate_size": 64,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "ngram_vocab_size_base": 512,
}
"""The largest value that each of these config keys has in a shrunken model."""
MIN_SHRUNKEN_LAYERS = 2


@torch.no_grad()
def wrap_and_verify(name: str, hf_model: Any) -> LanguageModel:
    """Wrap the model in a `LanguageModel`, or raise a `UserError` if that changes its log-probabilities.

    This catches what no config declares, such as a layer that mixes tokens outside attention, or an unusual head.
    """
    tokens = torch.arange(3, 11, device=hf_model.device) % hf_model.get_input_embeddings().num_embeddings
    hf_model.set_experts_implementation("eager")
    hf_model.eval()
    expected = hf_model(input_ids=tokens[None], use_cache=False).logits[0].float().log_softmax(-1)

    try:
        swap_norms(hf_model)
        model = LanguageModel(hf_model)
        # Both of these run in fp32 on any device, because the rounding of bf16 would hide a fault.
        hidden = _run_in_forest(model, tokens) if model.shares_prefixes else _run_with_cache(model, tokens)
    except (TypeError, AttributeError, ValueError, KeyError) as error:
        reason = f"it does not accept ramet's attention function or cache ({error})"
        raise unsupported_model_error(name, hf_model.config, reason) from None

    logprobs = model.head.logits(hidden).log_softmax(-1)
    mean_error = float((logprobs - expected).abs().mean())
    if not mean_error < MAX_LOGPROB_ERROR:  # Written this way, a NaN fails too.
        reason = (
            f"its log-probabilities differ by {mean_error:.2g} from those of plain transformers, "
            "so it has a kind of layer that ramet does not know"
        )
        raise unsupported_model_error(name, hf_model.config, reason)
    return model


def _run_in_forest(model: LanguageModel, tokens: Tensor) -> Tensor:
    """Return the hidden states of eight tokens, computed as the second branch of a tree.

    The tree is a shared prefix of four tokens, followed by two branches of four. The result is wrong if any layer lets
    the second branch see the first.
    """
    forest_tokens = torch.cat([tokens, tokens[4:]])
    positions = np.array([*range(8), *range(4, 8)])
    subtree_ends = np.repeat([12, 8, 12], 4)
    layout = ForestLayout(subtree_ends, positions, model.device)
    hidden = model.hidden_states(forest_tokens, tokens.new_tensor(positions), layout)
    return torch.cat([hidden[:4], hidden[8:]])


def _run_with_cache(model: LanguageModel, tokens: Tensor) -> Tensor:
    """Return the hidden states of eight tokens, computed as a prompt of four and then four decoding steps."""
    sequence = SingleSequence(use_cache=True)
    positions = torch.arange(8, device=tokens.device)
    step_sizes = [4, 1, 1, 1, 1]
    hidden = []
    for step_tokens, step_positions in zip(tokens.split(step_sizes), positions.split(step_sizes), strict=True):
        hidden.append(model.hidden_states(step_tokens, step_positions, sequence))
    return torch.cat(hidden)


def shrunken_model(config: Any, seed: int = 0) -> Any:
    """Return a small, randomly initialised Hugging Face model with the same kinds of layer as `config` describes.

    It keeps the numbers of attention heads and experts, so every parallel layout of the full model fits it too.
    """
    config = copy.deepcopy(config)
    text_config = config.get_text_config()
    _drop_repeated_layers(text_config)
    for key, limit in SHRUNKEN_SIZES.items():
        size = getattr(text_config, key, None)
        if isinstance(size, int):
            setattr(text_config, key, min(size, limit))
    vision_config = getattr(config, "vision_config", None)
    for key in ("depth", "num_hidden_layers"):
        if hasattr(vision_config, key):
            setattr(vision_config, key, 1)
    # The original special tokens may lie outside the smaller vocabulary.
    text_config.pad_token_id = None
    text_config.bos_token_id = None
    text_config.eos_token_id = 0
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return auto_model_class(config).from_config(config, dtype=torch.float32)


def _drop_repeated_layers(text_config: Any) -> None:
    """Cut the config down to as few of its first layers as include one layer of every kind."""
    depth = text_config.num_hidden_layers
    # Lists such as `layer_types` say what kind each layer is.
    per_layer_lists = {
        key: value
        for key, value in vars(text_config).items()
        if "layer" in key and isinstance(value, list) and len(value) == depth
    }
    needed = MIN_SHRUNKEN_LAYERS
    for kinds in per_layer_lists.values():
        for kind in kinds:
            needed = max(needed, kinds.index(kind) + 1)
    if count_experts(text_config.to_dict()) > 0:
        leading_dense_layers = getattr(text_config, "first_k_dense_replace", 0) or 0
        needed = max(needed, leading_dense_layers + 1)

    new_depth = min(depth, needed)
    text_config.num_hidden_layers = new_depth
    for key, kinds in per_layer_lists.items():
        setattr(text_config, key, kinds[:new_depth])
