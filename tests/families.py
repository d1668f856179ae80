"""Tiny configs of the model families that docs/models.md lists.

Every sliding window, top-k and chunk is far shorter than a test's sequences, so that the tests go beyond it.
"""

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SHARED_EXPERT = ROUTED | {"num_experts": 4, "shared_expert_intermediate_size": 16}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]},
}
QWEN_TOWER = {
    "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
}
SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
INDEXER = {"index_topk": 4, "index_head_dim": 16, "index_n_heads": 16, "q_lora_rank": 16}

FAMILIES = {
    "llama": {},
    "mistral": {},
    "gemma3_text": WINDOWED,
    "gemma3": WINDOWED | {"vision_config": SIGLIP},
    "qwen3": {},
    "qwen3_moe": ROUTED | {"num_experts": 4},
    "qwen3_5": DELTA_NET | QWEN_TOWER,
    "qwen3_5_moe": DELTA_NET | SHARED_EXPERT | QWEN_TOWER,
    "qwen4_exp": DELTA_NET
    | SHARED_EXPERT
    | QWEN_TOWER
    | {
        "hc_lowrank": 8,
        "ple_layer_ids": [1],
        "heads_per_ngram": 2,
        "ngram_vocab_size_base": 100,
        "split_ngram_parts": 2,
    }
    | {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4}
    | {"indexer_compress_ratio": 2},
    "glm4_moe": ROUTED | {"n_routed_experts": 4, "first_k_dense_replace": 1},
    "glm_moe_dsa": ROUTED
    | INDEXER
    | {"n_routed_experts": 4, "first_k_dense_replace": 1, "num_key_value_heads": 4, "kv_lora_rank": 16}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8},
    "deepseek_v4": ROUTED
    | INDEXER
    | {"n_routed_experts": 4, "num_key_value_heads": 1, "head_dim": 32, "o_groups": 2, "o_lora_rank": 8}
    | {"layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"], "sliding_window": 5}
    | {"compress_rates": {"heavily_compressed_attention": 8, "compressed_sparse_attention": 2}}
    | {"mlp_layer_types": ["hash_moe", "moe"], "intermediate_size": 16},
    "nemotron_h": ROUTED
    | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 16, "num_hidden_layers": 4, "chunk_size": 8}
    | {"ssm_state_size": 8, "mamba_num_heads": 8, "mamba_head_dim": 8, "n_groups": 2},
    "gpt_oss": {},
    "afmoe": ROUTED | WINDOWED | {"num_experts": 4},
    "minimax_m2": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "laguna": SHARED_EXPERT | WINDOWED,
    "granitemoe": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}


def save(folder, family):
    """Write a tiny model of the family to `folder`, and return the folder.

    Weights that start at a constant get noise. A router of zeros would tie, and a layer of zeros would hide a mistake.
    """
    file = tiny.save(folder, family, **FAMILIES[family]) / "model.safetensors"
    tensors = load_file(file)
    for name, tensor in tensors.items():
        if name.endswith("tid2eid"):
            tensors[name] = torch.rand(len(tensor), 4).argsort()[:, :2].contiguous()
        elif tensor.is_floating_point() and (tensor == tensor.flatten()[0]).all():
            tensors[name] = tensor + 0.1 * torch.randn_like(tensor)
    save_file(tensors, file, metadata={"format": "pt"})
    return folder
