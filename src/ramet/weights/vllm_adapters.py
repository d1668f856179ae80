"""Whether vLLM would apply all of an adapter. It skips, without a word, the tensors that it has no place for."""

import re

import torch
from transformers.core_model_loading import revert_weight_conversion

from ramet.model.language_model import LanguageModel
from ramet.model.lora.adapter import AdapterSpec, is_adapter_parameter, layer_of
from ramet.model.lora.targets import vocabulary_layers
from ramet.model.named_weights import full_weights


def vllm_refusal(model: LanguageModel) -> str | None:
    """Why vLLM cannot sample from this model's adapter, and what to write instead. None if it can."""
    if model.adapter is None or model.adapter.spec is None:
        return None
    spec = model.adapter.spec
    layers = vocabulary_layers(model.hf_model)
    skipped = [layer for layer in (layers.embedding, layers.head) if spec.changes(layer)] or _skipped_layers(
        model, spec
    )
    if spec.token_rows:
        part, remedy = "trained token rows", "set lora.trainable_token_indices = []"
    elif spec.replaced_weights:
        part, remedy = f"the whole weight {spec.replaced_weights[0]}", "leave out lora.modules_to_save"
    elif skipped:
        part, remedy = f"factors on {', '.join(skipped)}", "set lora.target_modules to the other layers"
    elif len({(factors.rank, factors.alpha) for factors in spec.factors.values()}) > 1:
        part, remedy = "a rank_pattern or an alpha_pattern", ""
    else:
        return None
    if model.adapter.continued:
        remedy = "give the merged model as model.name, and train a new adapter on it"
    return f"The adapter has {part}, which vLLM would not apply. Use ramet's own engines, or {remedy}."


def _skipped_layers(model: LanguageModel, spec: AdapterSpec) -> list[str]:
    """vLLM names its layers as the published checkpoint does, and transformers renames some of them."""
    weights = {
        name: torch.empty(weight.shape, device="meta")
        for name, weight in full_weights(model).items()
        if not is_adapter_parameter(name)
    }
    published = {_in_its_block(name) for name in revert_weight_conversion(model.hf_model, weights)}
    skipped = []
    for weight, factors in spec.factors.items():
        layer = layer_of(_in_its_block(weight))
        # A checkpoint stores experts in many ways, so only the name of the module around them counts.
        scope = layer_of(layer) if factors.kind == "experts" else layer
        is_renamed = not any(name.startswith(f"{scope}.") for name in published)
        # Latent attention folds this weight into its neighbours when vLLM loads the model.
        if is_renamed or layer.endswith("kv_b_proj"):
            skipped.append(layer)
    return list(dict.fromkeys(skipped))


def _in_its_block(name: str) -> str:
    return re.split(r"\.\d+\.", name, maxsplit=1)[-1]
