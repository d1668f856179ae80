"""Loading a model straight into its shards. A rank holds one whole weight at a time, and never the whole model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ramet.errors import UserError
from ramet.model import load, lora, support, tensor_store
from ramet.model.adapter import Adapter
from ramet.model.config import Objective, TrainerModelConfig
from ramet.model.files import is_checkpoint
from ramet.model.kinds import stock_class, unshared_layers
from ramet.model.language_model import LanguageModel
from ramet.model.mesh import Mesh
from ramet.model.named_weights import under_keys, whole_weights
from ramet.model.norms import swap_norms
from ramet.model.original_names import match_names, original_names
from ramet.model.shard import local
from ramet.model.sharding import shard_model
from ramet.model.shrink import shrunken
from ramet.model.training_setup import prepare_for_training
from ramet.model.weight_stream import stream_weights


def load_sharded(
    name: str, folder: Path, config: Any, mesh: Mesh, training: TrainerModelConfig, objective: Objective, seed: int
) -> LanguageModel:
    """All ranks must call this together."""
    if Adapter.read(folder):
        raise UserError(f"{name} is a LoRA checkpoint. For several devices, merge it first: ramet export {name}")
    if mesh.cp_group and (kinds := unshared_layers(config)):
        raise UserError(
            f"Context parallelism through the {kinds[0]} layers of {name} is not supported yet. Set cp = 1."
        )
    support.adopt(name, shrunken(config))
    with torch.device("meta"):
        stock: Any = stock_class(config).from_config(config, dtype=torch.float32)
    stock.generation_config = load.load_generation_config(folder) or stock.generation_config
    swap_norms(stock)
    model = LanguageModel(stock)
    if mesh.ep_group and not model.routing.layers:
        raise UserError(f"The experts of {name} are of a kind that cannot be shared out. Set ep = 1.")
    prepare_for_training(model, name, folder, training, objective, seed)
    shard_model(model, mesh)
    model.to_empty(device=mesh.device)
    with torch.no_grad(), load.naming(name):
        for module in stock.modules():
            if module._non_persistent_buffers_set:  # computed and not stored, such as the rotary frequencies
                stock._init_weights(module)
        _fill(model, name, folder, seed)
    return model


def _fill(model: LanguageModel, model_name: str, folder: Path, seed: int) -> None:
    weights = whole_weights(model)
    adapter = {name: weight for name, weight in weights.items() if lora.is_adapter_weight(name)}
    base = {name: weight for name, weight in weights.items() if name not in adapter}

    def values() -> Iterator[tuple[str, Tensor]]:
        yield from ((name, lora.initial(name, weight.shape, seed)) for name, weight in adapter.items())
        if not is_checkpoint(folder):
            yield from stream_weights(model.stock, folder)

    missing = set(weights)
    if is_checkpoint(folder):
        tensor_store.load_into(folder, under_keys(base))
        match_names(model.stock, original_names(folder))
        missing = set(adapter)
    for name, value in values():
        if name in missing:  # the second name of a tied weight is not
            if value.shape != weights[name].shape:
                raise ValueError(f"{name} has the shape {list(value.shape)}, and not {list(weights[name].shape)}")
            local(weights[name]).copy_(value[model.shards[name].rows] if name in model.shards else value)
            missing.remove(name)
    if missing:
        raise UserError(f"The model {model_name} lacks {len(missing)} of its weights, such as {min(missing)}.")
