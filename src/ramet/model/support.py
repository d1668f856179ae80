"""Whether a model computes on a forest what it computes on one sequence. One that does not is refused by name."""

from typing import Any

import numpy as np
import torch

from ramet.errors import UserError
from ramet.model.forest_attention import ForestLayout
from ramet.model.language_model import LanguageModel
from ramet.model.norms import swap_norms

SUPPORTED_LAYER_KINDS = {"full_attention", "sliding_attention"}


def check_config(name: str, config: Any, seq_len: int) -> None:
    """What the config alone rules out, before any weight is read."""
    text = config.get_text_config()
    if kinds := sorted(set(getattr(text, "layer_types", None) or ()) - SUPPORTED_LAYER_KINDS):
        raise _unsupported(name, config, f"it has layers of kind {', '.join(kinds)}")
    if getattr(config, "quantization_config", None):
        raise _unsupported(name, config, "its checkpoint is quantised")
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "index_topk", "alibi"):
        if getattr(text, key, None):
            raise _unsupported(name, config, f"it uses {key}")
    rope = getattr(text, "rope_parameters", None) or {}
    longest = getattr(text, "max_position_embeddings", None)
    if rope.get("rope_type") == "longrope":  # past this length, a token's rotation depends on the rest of its batch
        longest = rope.get("original_max_position_embeddings", longest)
    if longest and seq_len > longest:
        raise UserError(f"seq_len is {seq_len}, and {name} takes at most {longest} tokens. Lower seq_len.")


@torch.no_grad()
def adopt(name: str, stock: Any) -> LanguageModel:
    """Wrap the stock model, and check on one small tree that it still gives the stock model's probabilities.

    This catches what no config declares: a layer that mixes tokens outside attention, or an unusual head.
    """
    tokens = torch.arange(3, 15, device=stock.device) % stock.get_input_embeddings().num_embeddings
    # A trunk of four tokens, with two branches of four.
    ends, positions = np.repeat([12, 8, 12], 4), np.array([*range(8), *range(4, 8)])
    last_path = [*range(4), *range(8, 12)]
    stock.set_experts_implementation("eager")
    expected = stock.eval()(input_ids=tokens[None, last_path], use_cache=False).logits[0].float().log_softmax(-1)
    try:
        swap_norms(stock)
        model = LanguageModel(stock)
        layout = ForestLayout(ends, positions, model.device)
        # In fp32 on any device, since bf16's rounding would hide a fault.
        logits = model.head.logits(model.hidden_states(tokens, tokens.new_tensor(positions), layout))
    except (TypeError, AttributeError, ValueError, KeyError) as error:
        raise _unsupported(name, stock.config, f"it does not take our attention function ({error})") from None
    gap = float((logits[last_path].log_softmax(-1) - expected).abs().mean())
    # On these unlikely tokens, rounding alone passes 1e-4 in a trained model.
    if not gap < 3e-3:
        why = f"on a forest its log-probabilities are off by {gap:.2g}, so it has a layer kind that we do not know"
        raise _unsupported(name, stock.config, why)
    return model


def _unsupported(name: str, config: Any, why: str) -> UserError:
    return UserError(f"ramet cannot train {name} ({config.model_type}) yet: {why}.")
