"""Tiny models with an adapter that has moved. A fresh one equals its base, so it would pass any comparison."""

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
    return tiny.save(folder, family, **MOE.get(family, {}))


def for_training(folder, seed=0, **training):
    config = load.load_config(str(folder), folder, 64)
    return load.load_model(str(folder), folder, config, tiny.CPU, TrainerModelConfig(**training), seed)


@torch.no_grad()
def perturb(model, size=0.05):
    for weight in model.parameters():
        if weight.requires_grad:
            weight.add_(torch.randn_like(weight), alpha=size)
    return model


def adapted(folder, **lora):
    torch.manual_seed(0)
    return perturb(for_training(folder, lora=LORA | lora))


def write_checkpoint(model, origin, folder, stop_ids=frozenset()):
    tensor_store.save(folder, checkpoint_weights(model))
    export.write_checkpoint_metadata(
        model, tiny.tokenizer(), origin, folder / model_files.METADATA_FOLDER, stop_ids=stop_ids
    )
    return folder


@torch.no_grad()
def logits(model):
    """Of one of our models, or of a stock or peft one."""
    if not hasattr(model, "hf_model"):
        return model(TOKENS[None], use_cache=False).logits[0]
    positions = torch.arange(len(TOKENS))
    layout = ForestLayout(np.full(len(TOKENS), len(TOKENS)), positions.numpy(), tiny.CPU)
    return model(TOKENS, positions, layout, lambda head, hidden: head.logits(hidden))


def assert_same_logits(first, second):
    assert tiny.relative_error(logits(first), logits(second)) < 1e-5


def backward(model, samples):
    """The gradient of the summed log-probabilities of the samples' targets, on forests."""
    for forest in pack(samples, 50):
        score_forest(model, forest, lambda span, logprobs: logprobs.sum()).loss.backward()
    return {name: weight.grad for name, weight in model.hf_model.named_parameters() if weight.grad is not None}


def save_peft(base, folder, vocabulary=None, **settings):
    """Save an adapter that peft has made and that has moved, and return peft's model."""
    torch.manual_seed(0)
    hf_model = tiny.hf_model(base)
    if vocabulary:
        hf_model.resize_token_embeddings(vocabulary, mean_resizing=False)
    defaults = {"r": 4, "lora_alpha": 10, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
    model = perturb(peft.get_peft_model(hf_model, peft.LoraConfig(**defaults | settings))).eval()
    model.save_pretrained(folder)
    return model
