"""Loading a model for a trainer on several ranks, straight into its shards.

The model is built on the meta device, where it takes no memory. It is set up for training and sharded there. Each rank
then reads the weights one at a time and keeps only its own rows, so no rank ever holds the whole model.
`load.py` does the same job for one device.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ramet.errors import UserError
from ramet.model import tensor_store
from ramet.model.adapter import AdapterRecord, AdapterSpec, factor_names, is_adapter_parameter
from ramet.model.architecture import auto_model_class, non_forest_layer_types
from ramet.model.config import TrainerModelConfig
from ramet.model.fsdp import shard_model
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
from ramet.model.lora.inject import copy_local_rows, fill_adapter
from ramet.model.lora.targets import vocabulary_layers
from ramet.model.model_files import is_adapter, is_checkpoint
from ramet.model.named_weights import full_weights, with_checkpoint_keys
from ramet.model.norms import swap_norms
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
    """Load this rank's shard of the model in `folder`, ready for training. All ranks must call this together.

    `name` is the model's name as the user gave it, and `config` is its Hugging Face config. If `folder` holds a peft
    adapter, its base model is loaded with it.
    """
    base_name, base_folder = resolve_base_model(name, folder, start.checkpoint)
    if AdapterRecord.read(base_folder):
        raise UserError(
            f"{base_name} is a LoRA checkpoint, which cannot be loaded on several devices. "
            f"Export it first: ramet export {base_name}"
        )
    if is_adapter(folder):
        config = load.base_config(base_name, base_folder)
    _check_context_parallelism(name, config, mesh)
    verify.wrap_and_verify(name, shrunken_model(config))

    model = _build_on_meta_device(name, config, folder, base_folder, start.checkpoint)
    if mesh.ep_group and not model.routing.layers:
        raise UserError(f"ramet does not support expert parallelism for the kind of experts in {name}. Set ep = 1.")
    hf_model = model.hf_model
    # An adapter that brings new tokens resizes the embedding and the head, and then supplies those weights itself.
    base_shapes = {weight: hf_model.get_parameter(weight).shape for weight in inject.resized_weights(hf_model)}
    with load.reporting_load_errors(name):
        read_weight = partial(_read_weight, hf_model, base_folder)
        adapter = prepare_for_training(model, name, folder, training, seed, start, read_weight)
    resized = {weight for weight, shape in base_shapes.items() if hf_model.get_parameter(weight).shape != shape}

    shard_model(model, mesh)
    model.to_empty(device=mesh.device)
    with torch.no_grad(), load.reporting_load_errors(name):
        _compute_unsaved_buffers(hf_model)
        _fill_base_weights(model, name, base_folder, adapter.spec if adapter else AdapterSpec(), resized)
        if adapter:
            _initialise_lora_factors(model, adapter.spec, seed)
            fill_adapter(model, adapter.spec, adapter.values)
    return model


def _check_context_parallelism(name: str, config: Any, mesh: Mesh) -> None:
    """Refuse context parallelism for a model with layers that do not go through ramet's attention."""
    if not mesh.cp_group:
        return
    layer_types = non_forest_layer_types(config)
    if layer_types:
        raise UserError(
            f"Context parallelism through the {layer_types[0]} layers of {name} is not supported yet. Set cp = 1."
        )


def _build_on_meta_device(
    name: str, config: Any, folder: Path, base_folder: Path, checkpoint: Path | None
) -> LanguageModel:
    """Build the model without any weights. `checkpoint` is the one that the run resumes from, if any."""
    with torch.device("meta"):
        hf_model: Any = auto_model_class(config).from_config(config, dtype=torch.float32)
    with load.reporting_load_errors(name):
        # A run in the oldest checkpoint format (format 1) may have tied a head that its source model stores apart.
        # It must go on as it began, so a checkpoint of all the weights decides over the source.
        if checkpoint and not AdapterRecord.read(checkpoint):
            untie_if_stored_apart(hf_model, checkpoint)
        else:
            untie_if_stored_apart(hf_model, base_folder)
    hf_model.generation_config = load.load_generation_config(folder) or hf_model.generation_config
    swap_norms(hf_model)
    return LanguageModel(hf_model)


def _compute_unsaved_buffers(hf_model: Any) -> None:
    """Compute the buffers that no file holds, such as the frequencies of the rotary embedding."""
    for module in hf_model.modules():
        if module._non_persistent_buffers_set:
            hf_model._init_weights(module)


def _fill_base_weights(
    model: LanguageModel, model_name: str, folder: Path, spec: AdapterSpec, resized: set[str]
) -> None:
    """Read this rank's rows of the base model's weights from `folder`, except for the weights named in `resized`."""
    weights = full_weights(model)
    missing = {name for name in weights if not is_adapter_parameter(name)} - resized
    layers = vocabulary_layers(model.hf_model)
    head_weight = f"{layers.head}.weight"
    if spec.unties_head:  # The base model has no head of its own, so the head starts as a copy of the embedding.
        missing.discard(head_weight)

    if is_checkpoint(folder):
        tensor_store.load_into(folder, with_checkpoint_keys({name: weights[name] for name in missing}))
        match_names(model.hf_model, original_names(folder))
        missing.clear()
    else:
        for name, value in stream_weights(model.hf_model, folder):
            if name not in missing:  # This skips, among others, the second name of a tied weight.
                continue
            expected_shape = weights[name].shape
            if value.shape != expected_shape:
                raise ValueError(f"{name} has the shape {list(value.shape)}, and not {list(expected_shape)}")
            copy_local_rows(model, name, weights[name], value)
            missing.remove(name)
    if missing:
        raise missing_weights_error(model_name, model.hf_model, missing)
    if spec.unties_head:
        to_local(weights[head_weight]).copy_(to_local(weights[f"{layers.embedding}.weight"]))


def _initialise_lora_factors(model: LanguageModel, spec: AdapterSpec, seed: int) -> None:
    """Give this rank's rows of each LoRA factor the initial values that they would have on one device."""
    weights = full_weights(model)
    for adapted_weight in spec.factors:
        shapes = tuple(weights[name].shape for name in factor_names(adapted_weight))
        for name, value in inject.initial_factors(spec, adapted_weight, seed, shapes).items():
            copy_local_rows(model, name, weights[name], value)


def _read_weight(hf_model: Any, folder: Path, name: str) -> Tensor:
    """Read one whole weight from `folder`, for a model that is still on the meta device."""
    if is_checkpoint(folder):
        weight = torch.empty(hf_model.get_parameter(name).shape)
        tensor_store.load_into(folder, with_checkpoint_keys({name: weight}))
        return weight
    for stored_name, weight in stream_weights(hf_model, folder):
        if stored_name == name:
            return weight
    raise ValueError(f"it lacks the weight {name}")
