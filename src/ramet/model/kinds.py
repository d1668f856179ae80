"""What a model's config says about how it must be run."""

from typing import Any

from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText

FOREST_LAYER_KINDS = {"full_attention", "sliding_attention"}
SEEING_MODELS = {"idefics3", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"}
"""Others may differ in ways that no config shows: Gemma 3 lets an image's tokens see each other both ways."""


def unshared_layers(config: Any) -> list[str]:
    """The kinds of layer that mix tokens outside our attention function. With any, a model runs a path at a time."""
    text = config.get_text_config()
    return sorted(set(getattr(text, "layer_types", None) or ()) - FOREST_LAYER_KINDS)


def sees_images(config: Any) -> bool:
    return config.model_type in SEEING_MODELS


def has_tower(config: Any) -> bool:
    return bool(getattr(config, "vision_config", None)) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def stock_class(config: Any) -> Any:
    """A model with a vision tower keeps it, so that its export and its adapters have the published names."""
    return AutoModelForImageTextToText if has_tower(config) else AutoModelForCausalLM


def head_sizes(text: Any) -> tuple[int, int]:
    """Of an attention head's keys and of its values, by a text config."""
    size = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
    return getattr(text, "qk_head_dim", None) or size, getattr(text, "v_head_dim", None) or size
