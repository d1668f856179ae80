"""Helpers that load tiny models with LoRA adapters, and compare their logits.

A new adapter changes nothing, so it would pass any comparison with its base. Tests therefore perturb it first.
"""

import numpy as np
import peft
import torch

from ramet.model import model_files, tensor_store
from ramet.model.attention.forest_attention import ForestLayout
from ramet.model.config import TrainerModelConfig
from ramet.model.hf import export, load
from ramet.model.named_weights import checkpoint_weights
from ramet.train.forest import pack
from ramet.train.forward import score_forest
from tests import tiny

LORA = {"rank": 4, "alpha": 10}
TOKENS = torch.arange(20, 40)
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
MOE = {
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "glm4_moe": EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1},
    "afmoe": EXPERTS | {"num_experts": 4, "num_dense_layers": 1},
}


def save(folder, family):
    """Save a tiny model of the family, with few experts if it is a MoE."""
    return tiny.save(folder, family, **MOE.get(family, {}))


def for_training(folder, seed=0, **training):
    """Load the model in `folder` with these `TrainerModelConfig` options."""
    config = load.load_config(str(folder), folder, 64)
    return load.load_model(str(folder), folder, config, tiny.CPU, TrainerModelConfig(**training), seed)


@torch.no_grad()
def perturb(model, size=0.05):
    """Add noise to every trained weight, in place of training, and return the model."""
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight), alpha=size)
    return model


def adapted(folder, **lora):
    """Load the model with a perturbed adapter. The keywords are added to its `lora` table."""
    torch.manual_seed(0)
    return perturb(for_training(folder, lora=LORA | lora))


def write_checkpoint(model, origin, folder, stop_ids=frozenset()):
    """Write the weights and the metadata of a checkpoint, without optimizer or run state."""
    tensor_store.save(folder, checkpoint_weights(model))
    export.write_checkpoint_metadata(
        model, tiny.tokenizer(), origin, folder / model_files.METADATA_FOLDER, stop_ids=stop_ids
    )
    return folder


@torch.no_grad()
def logits(model):
    """Return the logits at `TOKENS` of a `LanguageModel`, a transformers model or a peft model."""
    if not hasattr(model, "hf_model"):
        return model(TOKENS[None], use_cache=False).logits[0]
    positions = torch.arange(len(TOKENS))
    layout = ForestLayout(np.full(len(TOKENS), len(TOKENS)), positions.numpy(), tiny.CPU)
    return model(TOKENS, positions, layout, lambda head, hidden: head.logits(hidden))


def assert_same_logits(first, second):
    assert tiny.relative_error(logits(first), logits(second)) < 1e-5


def backward(model, samples):
    """Return the gradient of the summed log-probabilities of the samples' targets, by parameter name."""
    for forest in pack(samples, 50):
        score_forest(model, forest, lambda span, logprobs: logprobs.sum()).loss.backward()
    return {name: weight.grad for name, weight in model.hf_model.named_parameters() if weight.grad is not None}


def save_peft(base, folder, vocabulary=None, **settings):
    """Make an adapter with peft itself, perturb it and save it. Return peft's model."""
    torch.manual_seed(0)
    hf_model = tiny.hf_model(base)
    if vocabulary:
        hf_model.resize_token_embeddings(vocabulary, mean_resizing=False)
    defaults = {"r": 4, "lora_alpha": 10, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    model = perturb(peft.get_peft_model(hf_model, peft.LoraConfig(**defaults | settings))).eval()
    model.save_pretrained(folder)
    return model
