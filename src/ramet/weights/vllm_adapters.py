"""Checking that vLLM would apply all of a LoRA adapter.

vLLM silently skips the tensors of an adapter that it has no place for. It would then sample from another model than the
one that is being trained. So ramet refuses to send such an adapter to a vLLM engine.
"""

import re

import torch
from transformers.core_model_loading import revert_weight_conversion

from ramet.model.adapter import AdapterSpec, is_adapter_parameter, layer_of
from ramet.model.language_model import LanguageModel
from ramet.model.lora.targets import vocabulary_layers
from ramet.model.named_weights import full_weights


def vllm_refusal(model: LanguageModel) -> str | None:
    """Return a message that says why vLLM cannot serve the model's adapter and what to do, or None if it can."""
    if model.adapter is None or model.adapter.spec is None:
        return None
    spec = model.adapter.spec
    skipped_layers = _adapted_vocabulary_layers(model, spec) or _layers_unknown_to_vllm(model, spec)
    ranks_and_alphas = {(factors.rank, factors.alpha) for factors in spec.factors.values()}
    merge_first = "give the merged model as model.name, and train a new adapter on it"

    if spec.token_rows:
        feature = "trained token rows"
        remedy = "set lora.trainable_token_indices = []"
    elif spec.replaced_weights:
        feature = f"the whole weight {spec.replaced_weights[0]}"
        remedy = "leave out lora.modules_to_save"
    elif skipped_layers:
        feature = f"factors on {', '.join(skipped_layers)}"
        remedy = "set lora.target_modules to the other layers"
    elif len(ranks_and_alphas) > 1:
        feature = "a rank_pattern or an alpha_pattern"
        remedy = merge_first
    else:
        return None
    if model.adapter.continued:  # The adapter was loaded from a folder, so no option of this run can change its shape.
        remedy = merge_first
    return f"The adapter has {feature}, which vLLM would not apply. Use ramet's own engines, or {remedy}."


def _adapted_vocabulary_layers(model: LanguageModel, spec: AdapterSpec) -> list[str]:
    """Return the names of the embedding and the output head, as far as the adapter changes them."""
    layers = vocabulary_layers(model.hf_model)
    return [layer for layer in (layers.embedding, layers.head) if spec.changes(layer)]


def _layers_unknown_to_vllm(model: LanguageModel, spec: AdapterSpec) -> list[str]:
    """Return the adapted layers that vLLM has no layer of the same name for, by their names within a block.

    vLLM names its layers as the model's published checkpoint does, and `transformers` renames some of them.
    """
    base_weights = {
        name: torch.empty(weight.shape, device="meta")
        for name, weight in full_weights(model).items()
        if not is_adapter_parameter(name)
    }
    published_names = {_name_within_block(name) for name in revert_weight_conversion(model.hf_model, base_weights)}
    unknown = []
    for weight, factors in spec.factors.items():
        layer = layer_of(_name_within_block(weight))
        # Checkpoints store experts in many ways, so only the name of the module around them is compared.
        module = layer_of(layer) if factors.kind == "experts" else layer
        is_renamed = not any(name.startswith(f"{module}.") for name in published_names)
        # For latent attention, vLLM folds kv_b_proj into its neighbours when it loads the model.
        if is_renamed or layer.endswith("kv_b_proj"):
            unknown.append(layer)
    return list(dict.fromkeys(unknown))


def _name_within_block(name: str) -> str:
    """Drop everything up to the block's index, so that `model.layers.3.mlp.up_proj` becomes `mlp.up_proj`."""
    return re.split(r"\.\d+\.", name, maxsplit=1)[-1]
