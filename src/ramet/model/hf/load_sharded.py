"""Loading a model straight into its shards. A rank holds one whole weight at a time, and never the whole model."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ramet.errors import UserError
from ramet.model import tensor_store
from ramet.model.architecture import auto_model_class, non_forest_layer_types
from ramet.model.config import TrainerModelConfig
from ramet.model.hf import load, verify
from ramet.model.hf.training_setup import NEW_RUN, RunStart, prepare_for_training, resolve_base_model
from ramet.model.hf.verify import shrunken_model
from ramet.model.hf.weight_reader import (
    match_names,
    missing_weights_error,
    original_names,
    stream_weights,
    untie_if_stored_apart,
)
from ramet.model.language_model import LanguageModel
from ramet.model.lora import inject
from ramet.model.lora.adapter import AdapterRecord, AdapterSpec, factor_names, is_adapter_parameter
from ramet.model.lora.inject import copy_local_rows, fill_adapter
from ramet.model.lora.targets import vocabulary_layers
from ramet.model.model_files import is_adapter, is_checkpoint
from ramet.model.named_weights import full_weights, with_checkpoint_keys
from ramet.model.norms import swap_norms
from ramet.model.parallel.fsdp import shard_model
from ramet.model.parallel.mesh import Mesh, to_local


def load_sharded(
    name: str,
    folder: Path,
    config: Any,
    mesh: Mesh,
    training: TrainerModelConfig,
    seed: int,
    start: RunStart = NEW_RUN,
) -> LanguageModel:
    """All ranks must call this together."""
    base_name, base = resolve_base_model(name, folder, start.checkpoint)
    if AdapterRecord.read(base):
        raise UserError(
            f"{base_name} is a LoRA checkpoint. For several devices, export it first: ramet export {base_name}"
        )
    if is_adapter(folder):
        config = load.base_config(base_name, base)
    if mesh.cp_group and (kinds := non_forest_layer_types(config)):
        raise UserError(
            f"Context parallelism through the {kinds[0]} layers of {name} is not supported yet. Set cp = 1."
        )
    verify.wrap_and_verify(name, shrunken_model(config))
    with torch.device("meta"):
        hf_model: Any = auto_model_class(config).from_config(config, dtype=torch.float32)
    with load.reporting_load_errors(name):
        # A run of format 1 may have tied a head that its source holds apart, and goes on as it began.
        resumed = start.checkpoint
        untie_if_stored_apart(hf_model, resumed if resumed and not AdapterRecord.read(resumed) else base)
    hf_model.generation_config = load.load_generation_config(folder) or hf_model.generation_config
    swap_norms(hf_model)
    model = LanguageModel(hf_model)
    if mesh.ep_group and not model.routing.layers:
        raise UserError(f"The experts of {name} are of a kind that cannot be shared out. Set ep = 1.")
    resizable = {weight: hf_model.get_parameter(weight).shape for weight in inject.resized_weights(hf_model)}
    with load.reporting_load_errors(name):
        read_weight = partial(_read_weight, hf_model, base)
        chosen = prepare_for_training(model, name, folder, training, seed, start, read_weight)
    resized = {weight for weight, shape in resizable.items() if hf_model.get_parameter(weight).shape != shape}
    shard_model(model, mesh)
    model.to_empty(device=mesh.device)
    with torch.no_grad(), load.reporting_load_errors(name):
        for module in hf_model.modules():
            if module._non_persistent_buffers_set:  # computed and not stored, such as the rotary frequencies
                hf_model._init_weights(module)
        _fill_base(model, name, base, chosen.spec if chosen else AdapterSpec(), resized)
        if chosen:
            _fill_factors(model, chosen.spec, seed)
            fill_adapter(model, chosen.spec, chosen.values)
    return model


def _fill_base(model: LanguageModel, model_name: str, folder: Path, spec: AdapterSpec, resized: set[str]) -> None:
    """Fill every weight that the base model has in the same shape."""
    weights = full_weights(model)
    missing = {name for name in weights if not is_adapter_parameter(name)} - resized
    layers = vocabulary_layers(model.hf_model)
    head = f"{layers.head}.weight"
    if spec.unties_head:
        missing.discard(head)
    if is_checkpoint(folder):
        tensor_store.load_into(folder, with_checkpoint_keys({name: weights[name] for name in missing}))
        match_names(model.hf_model, original_names(folder))
        missing.clear()
    else:
        for name, value in stream_weights(model.hf_model, folder):
            if name not in missing:  # the second name of a tied weight is not
                continue
            if value.shape != weights[name].shape:
                raise ValueError(f"{name} has the shape {list(value.shape)}, and not {list(weights[name].shape)}")
            copy_local_rows(model, name, weights[name], value)
            missing.remove(name)
    if missing:
        raise missing_weights_error(model_name, model.hf_model, missing)
    if spec.unties_head:
        to_local(weights[head]).copy_(to_local(weights[f"{layers.embedding}.weight"]))


def _fill_factors(model: LanguageModel, spec: AdapterSpec, seed: int) -> None:
    weights = full_weights(model)
    for weight in spec.factors:
        shapes = tuple(weights[name].shape for name in factor_names(weight))
        for name, value in inject.initial_factors(spec, weight, seed, shapes).items():
            copy_local_rows(model, name, weights[name], value)


def _read_weight(hf_model: Any, folder: Path, name: str) -> Tensor:
    """Read one whole weight, before the model has any."""
    if is_checkpoint(folder):
        weight = torch.empty(hf_model.get_parameter(name).shape)
        tensor_store.load_into(folder, with_checkpoint_keys({name: weight}))
        return weight
    for found, weight in stream_weights(hf_model, folder):
        if found == name:
            return weight
    raise ValueError(f"it lacks the weight {name}")
