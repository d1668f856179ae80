"""Writing the model as plain transformers reads it, a shard at a time, and its adapter as peft reads it."""

import copy
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ramet.durable import whole_folder, write_json
from ramet.model import load, tensor_store
from ramet.model.adapter import Adapter, base_folder
from ramet.model.files import description_folder
from ramet.model.image_processor import save_processor
from ramet.model.language_model import LanguageModel
from ramet.model.named_weights import KEY_PREFIX, gathered_adapter
from ramet.model.original_names import RECORD as NAMES_RECORD
from ramet.model.original_names import match_names, original_names
from ramet.model.peft_files import write_adapter
from ramet.model.weight_files import write_shards
from ramet.model.weight_stream import original_layers

UNUSED = "unused.safetensors"
"""In a checkpoint, the original's tensors that the model does not load, such as multi-token prediction."""


def export(
    model: LanguageModel,
    tokenizer: Any,
    origin: Path,
    folder: Path,
    dtype: str = "float32",
    stop_ids: frozenset[int] = frozenset(),
) -> None:
    """`origin` is the folder that the model was loaded from. `stop_ids` are added to those that end generation."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        yield from ((name, tensor.cpu()) for layer in layers for name, tensor in layer.items())
        for name, tensor in _unused_tensors(model, origin):
            yield name, tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor

    factors, layers = gathered_adapter(model), original_layers(model, getattr(torch, dtype))
    if model.mesh.rank:  # it only helps to gather
        deque(layers, maxlen=0)
        return
    with whole_folder(folder) as draft:
        _write_config(model, tokenizer, draft, dtype, stop_ids)
        save_processor(origin, tokenizer, draft)
        write_shards(model, tensors(), draft)
        if model.adapter:
            write_adapter(model.adapter, factors, draft / "adapter", "float32")


def export_checkpoint(checkpoint: Path, folder: Path, dtype: str) -> None:
    export(load.load_unmerged(checkpoint), load.load_tokenizer(str(checkpoint), checkpoint), checkpoint, folder, dtype)


def export_checkpoint_adapter(checkpoint: Path, folder: Path, dtype: str) -> None:
    """peft's files and the tokenizer. The base model is not read."""
    adapter = Adapter.read(checkpoint)
    assert adapter, "only a LoRA checkpoint has an adapter"
    stored = tensor_store.shapes(checkpoint).items()
    tensors = {key: torch.empty(shape, dtype=kind) for key, (shape, kind) in stored if key.startswith(KEY_PREFIX)}
    tensor_store.load_into(checkpoint, tensors)
    with whole_folder(folder) as draft:
        write_adapter(adapter, {key.removeprefix(KEY_PREFIX): factor for key, factor in tensors.items()}, draft, dtype)
        load.load_tokenizer(str(checkpoint), checkpoint).save_pretrained(draft)


def describe(
    model: LanguageModel, tokenizer: Any, origin: Path, folder: Path, stop_ids: frozenset[int] = frozenset()
) -> None:
    """All that a checkpoint needs beside the weights: to stand without the original model, or under LoRA to find it."""
    _write_config(model, tokenizer, folder, "float32", stop_ids)
    save_processor(origin, tokenizer, folder)
    if model.adapter:
        model.adapter.write(folder)
        return
    write_json(folder / NAMES_RECORD, original_names(origin))
    if unused := dict(_unused_tensors(model, origin)):
        save_file(unused, folder / UNUSED)


def _unused_tensors(model: LanguageModel, origin: Path) -> Iterator[tuple[str, Tensor]]:
    if not (skipped := model.stock._keys_to_ignore_on_load_unexpected):
        return
    while base := base_folder(origin):
        origin = base
    for file in sorted(description_folder(origin).glob("*.safetensors")):
        with safe_open(file, "pt") as stored:
            names = {name for name in stored.keys() if re.search("|".join(skipped), name)}  # noqa: SIM118 - not a dict
            # A pattern may cover a layer that this size of the model does have.
            for name in sorted(names - match_names(model.stock, names).keys()):
                yield name, stored.get_tensor(name)


def _write_config(model: LanguageModel, tokenizer: Any, folder: Path, dtype: str, stop_ids: frozenset[int]) -> None:
    config, generation = copy.deepcopy(model.stock.config), copy.deepcopy(model.stock.generation_config)
    config.dtype, config.architectures = dtype, [type(model.stock).__name__]
    config.save_pretrained(folder)
    named = generation.eos_token_id
    ends = [] if named is None else [named] if isinstance(named, int) else list(named)
    if added := sorted(stop_ids - set(ends)):
        generation.eos_token_id = ends + added
    # Not `save_pretrained`, which refuses settings that many published models have.
    generation.to_json_file(folder / "generation_config.json", use_diff=True)
    tokenizer.save_pretrained(folder)
