"""Tiny random models for tests, with a byte-level tokenizer and a chat template."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from ramet.model.architecture import auto_model_class
from ramet.model.hf import load

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU = torch.device("cpu")
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
MERGES = [("a", "b"), ("t", "h"), ("th", "e"), ("u", "s"), ("e", "r"), ("us", "er")]
VOCABULARY = 2 + 256 + len(MERGES)
END = 1
"""The id of the token that ends a turn."""
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "mistral": {"sliding_window": 5},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.3},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},
}


def tokenizer():
    """Return a byte-level tokenizer with a few merges, so that a text can be tokenised in more than one way."""
    tokens = ["<|start|>", "<|end|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(tokens)}, MERGES))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(tokens[:2])
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<|end|>", chat_template=TEMPLATE)


def save(folder, family="llama", seed=0, dtype=torch.float32, **overrides):
    """Write a tiny model and its tokenizer to `folder`, and return the folder. `overrides` go into its config."""
    torch.manual_seed(seed)
    sizes = SIZES | FAMILIES.get(family, {}) | overrides
    tower = sizes.pop("vision_config", None)
    if tower:
        sizes = {"text_config": sizes, "vision_config": tower}
    config = AutoConfig.for_model(family, **sizes)
    auto_model_class(config).from_config(config).to(dtype).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def ramet_model(folder):
    """Load a model on the CPU, as ramet does."""
    return load.load_model(str(folder), folder, load.load_config(str(folder), folder, 64), CPU)


def hf_model(folder):
    """Load a model with transformers alone, on its plainest kernels. This is the reference for ramet's results."""
    return (
        auto_model_class(AutoConfig.from_pretrained(folder))
        .from_pretrained(folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager")
        .eval()
    )


def hf_logprobs(model, tokens, temperature=1.0):
    """Return a Hugging Face model's log-probability of every token of one sequence, after the first."""
    tokens = torch.as_tensor(tokens)
    logits = model(tokens[None], use_cache=False).logits[0, :-1]
    return (logits / temperature).log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def relative_error(actual, expected):
    """Return the norm of the difference, divided by the norm of `expected`."""
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()
