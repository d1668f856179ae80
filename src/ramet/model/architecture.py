"""Facts about a model that its transformers config reveals, before any weight is read.

These decide how the model is loaded and run, how many tokens it takes, and whether ramet refuses it. What no config
reveals is caught later, by `ramet.model.hf.verify`.

A multimodal config nests the settings of its decoder in a text config. For a text-only model the two are the same.
"""

from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from ramet.errors import UserError

FOREST_LAYER_TYPES = {"full_attention", "sliding_attention"}
"""The layer types that can run on a forest, which is a batch that holds each shared prefix of its sequences once."""

IMAGE_MODEL_TYPES = {"idefics3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"}
"""The model types that may be given images.

This is a list and not a rule, because vision models differ in ways that no config shows. Gemma 3, for example, lets the
tokens of an image attend to each other in both directions.
"""

_UNSUPPORTED_CONFIG_KEYS = ("attn_logit_softcapping", "final_logit_softcapping", "alibi")
_LENGTH_DEPENDENT_ROPE_TYPES = {"dynamic", "longrope"}


def non_forest_layer_types(config: Any) -> list[str]:
    """Return the model's layer types that mix tokens outside ramet's attention function, such as recurrent layers.

    A model with any such layer cannot share prefixes, and runs one sequence at a time.
    """
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    return sorted(set(layer_types) - FOREST_LAYER_TYPES)


def has_vision_tower(config: Any) -> bool:
    """Return whether the model has an image encoder, whether or not ramet can give it images."""
    has_vision_config = bool(getattr(config, "vision_config", None))
    return has_vision_config and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def supports_images(config: Any) -> bool:
    """Return whether ramet can train and sample this model on prompts with images."""
    return config.model_type in IMAGE_MODEL_TYPES


def auto_model_class(config: Any) -> Any:
    """Return the transformers `AutoModel` class that loads this model.

    A vision tower is loaded even for training on text, so that exports and adapters keep the published weight names.
    """
    return AutoModelForImageTextToText if has_vision_tower(config) else AutoModelForCausalLM


def attention_head_dims(text_config: Any) -> tuple[int, int]:
    """Return the size of one attention head's keys and the size of its values. They differ in latent attention."""
    head_dim = getattr(text_config, "head_dim", None) or text_config.hidden_size // text_config.num_attention_heads
    key_dim = getattr(text_config, "qk_head_dim", None) or head_dim
    value_dim = getattr(text_config, "v_head_dim", None) or head_dim
    return key_dim, value_dim


def vocabulary_size(config: Any) -> int:
    """Return the number of rows in the embedding. The tokenizer may have more tokens than that, or fewer."""
    return int(config.get_text_config().vocab_size)


def context_limit(config: Any) -> int | None:
    """Return the most tokens that the model takes with its RoPE scaling, or None if the config names no limit."""
    text_config = config.get_text_config()
    declared_limit = getattr(text_config, "max_position_embeddings", None)
    if not declared_limit:
        return None
    limits = []
    for rope in _rope_parameter_sets(text_config):
        rope_type = rope.get("rope_type")
        unscaled_limit = rope.get("original_max_position_embeddings") or declared_limit
        # Gemma 3 scales only some of its layers, and its declared limit already includes that scaling.
        scales_every_layer = rope is getattr(text_config, "rope_parameters", None)
        if rope_type == "longrope":
            limits.append(unscaled_limit)
        elif rope_type == "yarn" or (rope_type == "linear" and scales_every_layer):
            scaled_limit = int(unscaled_limit * (rope.get("factor") or 1))
            limits.append(max(declared_limit, scaled_limit))
    return min(limits, default=declared_limit)


def check_config(name: str, config: Any, seq_len: int | None) -> None:
    """Raise a `UserError` if the config shows that ramet cannot train the model `name` on `seq_len` tokens."""
    if getattr(config, "quantization_config", None):
        raise unsupported_model_error(name, config, "its checkpoint is quantised. Use a bf16 conversion of it")
    text_config = config.get_text_config()
    for key in _UNSUPPORTED_CONFIG_KEYS:
        if getattr(text_config, key, None):
            raise unsupported_model_error(name, config, f"it uses {key}")

    limit = context_limit(config)
    if limit and seq_len and seq_len > limit:
        message = f"seq_len is {seq_len}, but {name} takes at most {limit} tokens."
        rope_types = {rope.get("rope_type") for rope in _rope_parameter_sets(text_config)}
        length_dependent = _LENGTH_DEPENDENT_ROPE_TYPES.intersection(rope_types)
        if length_dependent:
            message += f" Beyond that, its {min(length_dependent)} RoPE makes a token depend on the rest of its batch."
        raise UserError(f"{message} Lower seq_len.")


def unsupported_model_error(name: str, config: Any, reason: str) -> UserError:
    """Return the error that refuses a model. `reason` is a clause without a full stop, such as "it uses alibi"."""
    return UserError(f"ramet cannot train {name} ({config.model_type}) yet: {reason}.")


def _rope_parameter_sets(text_config: Any) -> list[dict[str, Any]]:
    """Return the config's RoPE parameters, of which it has either one set, or one set for each layer type."""
    parameters = getattr(text_config, "rope_parameters", None) or {}
    per_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return per_layer_type or [parameters]
