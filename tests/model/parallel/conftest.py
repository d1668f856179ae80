"""The tiny models on which the layouts are tested."""

import pytest

from tests import tiny

MODELS = {
    "even": ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}),
    # This one has a tied head. No first dimension divides by four, and its shared expert's gate has a single row.
    "uneven": (
        "qwen2_moe",
        {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 5, "shared_expert_intermediate_size": 7}
        | {"vocab_size": 267, "hidden_size": 30, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 6}
        | {"tie_word_embeddings": True},
    ),
    # This one has attention sinks and sliding windows, and experts that are transposed and have biases.
    "sinks": ("gpt_oss", {}),
    "dense": ("llama", {}),
}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Return the folder of each of `MODELS`, by name."""
    return {name: tiny.save(tmp_path_factory.mktemp(name), family, **sizes) for name, (family, sizes) in MODELS.items()}
