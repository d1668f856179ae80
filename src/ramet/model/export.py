"""Writing the model as plain transformers reads it, a shard at a time, and its adapter as peft reads it."""

import copy
import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ramet.durable import whole_folder, write_json
from ramet.model import load, lora, tensor_store
from ramet.model.adapter import Adapter, base_folder
from ramet.model.files import description_folder
from ramet.model.image_processor import save_processor
from ramet.model.language_model import LanguageModel
from ramet.model.original_names import RECORD as NAMES_RECORD
from ramet.model.original_names import match_names, original_names
from ramet.model.peft_files import write_adapter
from ramet.model.shard import gathered, local

SHARD_BYTES = 4 * 2**30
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
        yield from ((name, tensor.cpu()) for name, tensor in original_weights(model, getattr(torch, dtype)))
        for name, tensor in _unused_tensors(model, origin):
            yield name, tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor

    factors = {key: gathered(tensor) for key, tensor in load.checkpoint_weights(model).items()} if model.adapter else {}
    if model.mesh.rank:  # it only helps to gather
        deque(original_weights(model, getattr(torch, dtype)), maxlen=0)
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
    tensors = {key: torch.empty(shape, dtype=kind) for key, (shape, kind) in stored if key.startswith("model.")}
    tensor_store.load_into(checkpoint, tensors)
    with whole_folder(folder) as draft:
        write_adapter(adapter, tensors, draft, dtype)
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


def original_weights(model: LanguageModel, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    return (item for layer in original_layers(model, dtype) for item in layer.items())


def original_layers(
    model: LanguageModel, dtype: torch.dtype, stays_fp32: Callable[[str, Tensor], bool] = lambda *_: False
) -> Iterator[dict[str, Tensor]]:
    """The weights under the names and shapes of the model's published checkpoint, a layer at a time, LoRA merged."""
    strict = model.stock._keep_in_fp32_modules_strict or ()  # such as the bias that decides between experts

    def cast(name: str, tensor: Tensor) -> Tensor:
        stays = not tensor.is_floating_point() or stays_fp32(name, tensor) or any(re.search(p, name) for p in strict)
        return tensor if stays else tensor.to(dtype)

    def published(layer: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        # Cast first, which halves what is gathered, unless an adapter is still to be added.
        whole = {name: gathered(tensor if model.adapter else cast(name, tensor)) for name, tensor in layer}
        merged = {name: cast(name, tensor) for name, tensor in lora.merged(model.stock, whole).items()}
        return revert_weight_conversion(model.stock, merged)

    named = ((key.removeprefix("model."), tensor) for key, tensor in load.whole_weights(model).items())
    return (published(layer) for _, layer in groupby(named, key=lambda item: re.findall(r"\.\d+\.", item[0])[:1]))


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


def write_shards(model: LanguageModel, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    # A file is put together in memory, twice over, which should stay small beside a rank's own part of the model.
    own_bytes = sum(local(weight).nbytes for weight in model.parameters())
    shard_bytes = min(SHARD_BYTES, own_bytes // 4) if model.shards else SHARD_BYTES
    weight_map: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(tensors, shard_bytes), 1):
        file = f"model-{number:05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if len(files := set(weight_map.values())) == 1:
        (folder / files.pop()).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(tensors: Iterable[tuple[str, Tensor]], shard_bytes: int) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > shard_bytes:
            yield shard
            shard, size = {}, 0
        # safetensors refuses views that share storage, as the experts of a layer do.
        whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        shard[name] = tensor if whole else tensor.clone(memory_format=torch.contiguous_format)
        size += tensor.nbytes
    yield shard
