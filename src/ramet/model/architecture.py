"""What a model's config says about how it must be run."""

from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

from ramet.errors import UserError

FOREST_LAYER_KINDS = {"full_attention", "sliding_attention"}
IMAGE_MODEL_TYPES = {"idefics3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"}
"""Others may differ in ways that no config shows: Gemma 3 lets an image's tokens see each other both ways."""


def non_forest_layer_types(config: Any) -> list[str]:
    """The kinds of layer that mix tokens outside our attention function. With any, a model runs a path at a time."""
    text = config.get_text_config()
    return sorted(set(getattr(text, "layer_types", None) or ()) - FOREST_LAYER_KINDS)


def supports_images(config: Any) -> bool:
    return config.model_type in IMAGE_MODEL_TYPES


def has_vision_tower(config: Any) -> bool:
    return bool(getattr(config, "vision_config", None)) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_model_class(config: Any) -> Any:
    """A model with a vision tower keeps it, so that its export and its adapters have the published names."""
    return AutoModelForImageTextToText if has_vision_tower(config) else AutoModelForCausalLM


def attention_head_dims(text: Any) -> tuple[int, int]:
    """Of an attention head's keys and of its values, by a text config."""
    size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return getattr(text, "qk_head_dim", None) or size, getattr(text, "v_head_dim", None) or size


_LENGTH_DEPENDENT_ROPES = {"dynamic", "longrope"}


def check_config(name: str, config: Any, seq_len: int | None) -> None:
    """What the config alone rules out, before any weight is read."""
    text = config.get_text_config()
    if getattr(config, "quantization_config", None):
        raise unsupported_model_error(name, config, "its checkpoint is quantised. Use a bf16 conversion of it")
    for key in ("attn_logit_softcapping", "final_logit_softcapping", "alibi"):
        if getattr(text, key, None):
            raise unsupported_model_error(name, config, f"it uses {key}")
    longest = context_limit(config)
    if longest and seq_len and seq_len > longest:
        varying = sorted(_LENGTH_DEPENDENT_ROPES.intersection(rope.get("rope_type") for rope in _ropes(text)))
        why = f" Beyond that, its {varying[0]} RoPE makes a token depend on the rest of its batch." if varying else ""
        raise UserError(f"seq_len is {seq_len}, and {name} takes at most {longest} tokens.{why} Lower seq_len.")


def context_limit(config: Any) -> int | None:
    """The most tokens that the model takes, with its RoPE scaling. None if the config names no limit."""
    text = config.get_text_config()
    declared = getattr(text, "max_position_embeddings", None)
    if not declared:
        return None
    limits = []
    for rope in _ropes(text):
        kind = rope.get("rope_type")
        original = rope.get("original_max_position_embeddings") or declared
        # Gemma 3 scales only some of its layers, and declares the length that this gives.
        scales_every_layer = rope is getattr(text, "rope_parameters", None)
        if kind == "longrope":
            limits.append(original)
        elif kind == "yarn" or (kind == "linear" and scales_every_layer):
            limits.append(max(declared, int(original * (rope.get("factor") or 1))))
    return min(limits, default=declared)


def vocabulary_size(config: Any) -> int:
    """The number of rows in the embedding. A tokenizer may have more tokens than that, or fewer."""
    return int(config.get_text_config().vocab_size)


def _ropes(text: Any) -> list[dict[str, Any]]:
    """A config has one set of RoPE parameters, or one for each kind of layer."""
    rope = getattr(text, "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def unsupported_model_error(name: str, config: Any, why: str) -> UserError:
    return UserError(f"ramet cannot train {name} ({config.model_type}) yet: {why}.")
