"""Helpers that save tiny models with the irregular files of published models, which transformers 5 would not write."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests import tiny, vision_models

HEAD = "lm_head.weight"
TIES = {
    # Each entry has the config's `tie_word_embeddings`, what the weights hold, and their file format.
    "says-tied-holds-another-head": (True, "another head", "safetensors"),
    "says-tied-holds-another-head-in-bin": (True, "another head", "bin"),
    "says-tied-holds-an-equal-head-in-bin": (True, "an equal head", "bin"),
    "says-tied-holds-only-the-head": (True, "only the head", "safetensors"),
    "says-nothing-holds-an-equal-head": (None, "an equal head", "safetensors"),
}


def read_json(file):
    return json.loads(file.read_text())


def edit_json(file, remove=(), **changes):
    """Remove and set top-level keys of a JSON file, which is created if it is missing."""
    content = read_json(file) if file.exists() else {}
    file.write_text(json.dumps({key: value for key, value in content.items() if key not in remove} | changes))


def with_ties(folder, kind):
    """Save a model whose tie is one of `TIES`, or with "nested" a vision model whose two configs both claim a tie."""
    if kind == "nested":
        vision_models.save(folder, "idefics3")
        text = read_json(folder / "config.json")["text_config"] | {"tie_word_embeddings": True}
        edit_json(folder / "config.json", tie_word_embeddings=True, text_config=text)
        return folder
    says, holds, form = TIES[kind]
    file = tiny.save(folder) / "model.safetensors"
    tensors = load_file(file)
    embedding = tensors["model.embed_tokens.weight"]
    tensors[HEAD] = torch.randn_like(embedding) / 10 if holds == "another head" else embedding.clone()
    if holds == "only the head":
        del tensors["model.embed_tokens.weight"]
    if form == "bin":
        torch.save(tensors, folder / "pytorch_model.bin")
        file.unlink()
    else:
        save_file(tensors, file, metadata={"format": "pt"})
    if says is None:
        edit_json(folder / "config.json", remove=["tie_word_embeddings"])
    else:
        edit_json(folder / "config.json", tie_word_embeddings=says)
    return folder


def published(folder):
    """Save a model as transformers 4 would have, including the files of a slow tokenizer."""
    tiny.save(folder, dtype=torch.bfloat16)
    scaling = {"rope_type": "linear", "factor": 2.0}
    edit_json(
        folder / "config.json",
        ["rope_parameters", "dtype"],
        rope_theta=100000,
        rope_scaling=scaling,
        torch_dtype="bfloat16",
        transformers_version="4.42.3",
    )
    added = {str(token.pop("id")): token for token in read_json(folder / "tokenizer.json")["added_tokens"]}
    special = {"eos_token": "<|end|>", "additional_special_tokens": ["<|start|>"]}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": tiny.TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | special | {"added_tokens_decoder": added}))
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    (folder / "chat_template.jinja").unlink()
    for name, text in {"tokenizer.model": "pieces", "vocab.json": "{}", "merges.txt": "a b"}.items():
        (folder / name).write_text(text)
    return folder
