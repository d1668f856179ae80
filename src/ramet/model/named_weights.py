"""A model's weights as dictionaries by name, for saving, loading and sending them.

A weight's *name* is its key in the state dict of the Hugging Face model. Its *checkpoint key* is that name behind
`KEY_PREFIX`, because a checkpoint keeps the optimizer's tensors in the same dictionary.

Except in `gather_adapter`, the tensors share their storage with the model, so writing to them changes the model.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ramet.model.language_model import LanguageModel
from ramet.model.parallel.mesh import gather_full

KEY_PREFIX = "model."


def named_weights(hf_model: Any) -> dict[str, Tensor]:
    """Return the model's state dict, but with a tied weight only once, under the first of its names."""
    weights = {}
    seen_ids = set()
    state = hf_model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if id(tensor) not in seen_ids:
            seen_ids.add(id(tensor))
            weights[name] = tensor.detach()
    return weights


def full_weights(model: LanguageModel) -> dict[str, Tensor]:
    """Return `named_weights`, with each sharded weight as a `DTensor` of its full shape. Nothing is gathered."""
    return {name: model.global_view(name, tensor) for name, tensor in named_weights(model.hf_model).items()}


def adapter_weights(hf_model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries of `weights` that belong to the LoRA adapter that is installed in the model."""
    spec = hf_model.attached_adapter.spec
    return {name: tensor for name, tensor in weights.items() if spec.holds(name)}


def gather_adapter(model: LanguageModel) -> dict[str, Tensor]:
    """Return the adapter's tensors in full on every rank, or none without LoRA. All ranks must call this together."""
    if not model.adapter:
        return {}
    weights = adapter_weights(model.hf_model, full_weights(model))
    return {name: gather_full(tensor) for name, tensor in weights.items()}


def checkpoint_weights(model: LanguageModel) -> dict[str, Tensor]:
    """Return what a checkpoint stores of the model, by checkpoint key: every weight, or under LoRA only the adapter."""
    weights = full_weights(model)
    if model.adapter:
        weights = adapter_weights(model.hf_model, weights)
    return with_checkpoint_keys(weights)


def with_checkpoint_keys(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the same tensors by their checkpoint keys."""
    return {KEY_PREFIX + name: tensor for name, tensor in weights.items()}
