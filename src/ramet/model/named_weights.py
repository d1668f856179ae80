"""A model's weights by name, and under the keys that they have in a checkpoint."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ramet.model.language_model import LanguageModel
from ramet.model.parallel.mesh import gather_full

KEY_PREFIX = "model."


def named_weights(hf_model: Any) -> dict[str, Tensor]:
    """A tied weight comes once, under its first name and beside the other tensors of that layer."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in hf_model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor))
    return {name: tensor.detach() for name, tensor in first_names.values()}


def full_weights(model: LanguageModel) -> dict[str, Tensor]:
    """With each sharded one as a view of the whole."""
    return {name: model.global_view(name, tensor) for name, tensor in named_weights(model.hf_model).items()}


def adapter_weights(hf_model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Those among the weights that belong to the model's adapter."""
    return {name: tensor for name, tensor in weights.items() if hf_model.attached_adapter.spec.holds(name)}


def gather_adapter(model: LanguageModel) -> dict[str, Tensor]:
    """The adapter's tensors, whole on every rank. All ranks must call this together."""
    weights = adapter_weights(model.hf_model, full_weights(model)) if model.adapter else {}
    return {name: gather_full(tensor) for name, tensor in weights.items()}


def checkpoint_weights(model: LanguageModel) -> dict[str, Tensor]:
    """What a checkpoint holds of the model: every weight, or under LoRA the adapter alone."""
    weights = full_weights(model)
    return with_checkpoint_keys(adapter_weights(model.hf_model, weights) if model.adapter else weights)


def with_checkpoint_keys(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {KEY_PREFIX + name: tensor for name, tensor in weights.items()}
