"""A model's weights by name, and under the keys that they have in a checkpoint."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ramet.model import lora
from ramet.model.language_model import LanguageModel
from ramet.model.shard import gathered

KEY_PREFIX = "model."


def named_weights(stock: Any) -> dict[str, Tensor]:
    """A tied weight comes once."""
    names = {id(tensor): (name, tensor) for name, tensor in reversed(stock.state_dict(keep_vars=True).items())}
    return {name: tensor.detach() for name, tensor in reversed(names.values())}


def whole_weights(model: LanguageModel) -> dict[str, Tensor]:
    """With each sharded one as a view of the whole."""
    return {name: model.whole(name, tensor) for name, tensor in named_weights(model.stock).items()}


def gathered_adapter(model: LanguageModel) -> dict[str, Tensor]:
    """Its factors, whole on every rank. All ranks must call this together."""
    weights = whole_weights(model) if model.adapter else {}
    return {name: gathered(tensor) for name, tensor in weights.items() if lora.is_adapter_weight(name)}


def checkpoint_weights(model: LanguageModel) -> dict[str, Tensor]:
    """What a checkpoint holds of the model: every weight, or under LoRA the adapter alone."""
    return under_keys(whole_weights(model), adapter_only=model.adapter is not None)


def under_keys(weights: Mapping[str, Tensor], adapter_only: bool = False) -> dict[str, Tensor]:
    names = filter(lora.is_adapter_weight, weights) if adapter_only else weights
    return {KEY_PREFIX + name: weights[name] for name in names}
