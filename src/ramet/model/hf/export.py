"""Writing the model as plain transformers reads it, a shard at a time, and its adapter as peft reads it.

Writing weights as safetensors files of a bounded size, with their index.
"""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ramet.chat.template import JinjaTemplate
from ramet.files.durable import atomic_folder, write_json
from ramet.model import tensor_store
from ramet.model.hf import load
from ramet.model.hf.export_metadata import describe_adapter, describe_model
from ramet.model.hf.peft_format import write_adapter
from ramet.model.hf.source_files import SourceFiles, frozen_base, own_files, read_source_files, recover_source_files
from ramet.model.hf.weight_reader import RECORD as NAMES_RECORD
from ramet.model.hf.weight_reader import holds_head, match_names, original_names, tensor_readers
from ramet.model.language_model import LanguageModel
from ramet.model.lora import inject
from ramet.model.lora.adapter import AdapterRecord
from ramet.model.model_files import is_checkpoint, metadata_folder
from ramet.model.named_weights import KEY_PREFIX, full_weights, gather_adapter, named_weights
from ramet.model.parallel.mesh import gather_full, to_local

UNUSED = "unused.safetensors"
"""In a checkpoint, the original's tensors that the model does not load, such as multi-token prediction."""
Config = dict[str, Any]


def export(
    model: LanguageModel,
    tokenizer: Any,
    origin: Path,
    folder: Path,
    dtype: str = "float32",
    stop_ids: frozenset[int] = frozenset(),
    source: SourceFiles | None = None,
) -> None:
    """Write the model, and under LoRA its adapter too. All ranks must call this together.

    `origin` is the folder that the model was loaded from, and `source` its files if they have been read already.
    `stop_ids` are added to those that end generation.
    """

    def tensors() -> Iterator[tuple[str, Tensor]]:
        yield from ((name, tensor.cpu()) for layer in layers for name, tensor in layer.items())
        for name, tensor in _unused_tensors(model, origin):
            yield name, tensor.to(getattr(torch, dtype)) if tensor.is_floating_point() else tensor

    factors, layers = gather_adapter(model), export_layers(model, getattr(torch, dtype))
    if model.mesh.rank:  # it only helps to gather
        deque(layers, maxlen=0)
        return
    source = source or read_source_files(origin)
    with atomic_folder(folder) as draft:
        names = write_shards(model, tensors(), draft)
        tied = not holds_head(model.hf_model, names)
        describe_model(source, model.hf_model, tokenizer, stop_ids, dtype, tied).write(draft)
        if model.adapter:
            write_adapter(model.adapter, factors, draft / "adapter", "float32")
            describe_adapter(source, tokenizer, stop_ids).write(draft / "adapter")


def export_checkpoint(checkpoint: Path, folder: Path, dtype: str, format_1_config: Config | None = None) -> None:
    """A checkpoint of format 1 needs the config of its run, for what its own files do not say."""
    model = load.load_unmerged(checkpoint)
    source, tokenizer, stop_ids = _read_description(checkpoint, format_1_config)
    export(model, tokenizer, checkpoint, folder, dtype, stop_ids, source)


def export_checkpoint_adapter(
    checkpoint: Path, folder: Path, dtype: str, format_1_config: Config | None = None
) -> None:
    """Write peft's files, with the tokenizer and the stop ids. The base model is not needed."""
    adapter = AdapterRecord.read(checkpoint)
    assert adapter, "only a LoRA checkpoint has an adapter"
    stored = tensor_store.shapes(checkpoint).items()
    tensors = {key: torch.empty(shape, dtype=kind) for key, (shape, kind) in stored if key.startswith(KEY_PREFIX)}
    tensor_store.load_into(checkpoint, tensors)
    with atomic_folder(folder) as draft:
        write_adapter(adapter, {key.removeprefix(KEY_PREFIX): factor for key, factor in tensors.items()}, draft, dtype)
        describe_adapter(*_read_description(checkpoint, format_1_config)).write(draft)


def write_checkpoint_metadata(
    model: LanguageModel,
    tokenizer: Any,
    origin: Path,
    folder: Path,
    stop_ids: frozenset[int] = frozenset(),
    source: SourceFiles | None = None,
) -> None:
    """Write what a checkpoint needs beside the weights, to stand without its source or, under LoRA, to find it."""
    source = source or read_source_files(origin)
    # Under LoRA the config loads the base, whose tie the adapter may have undone in this model.
    tied = None if model.adapter else not holds_head(model.hf_model, named_weights(model.hf_model))
    describe_model(source, model.hf_model, tokenizer, stop_ids, "float32", tied).write(folder)
    if model.adapter:
        model.adapter.write(folder)
        return
    write_json(folder / NAMES_RECORD, original_names(origin))
    if unused := dict(_unused_tensors(model, origin)):
        save_file(unused, folder / UNUSED)


def _unused_tensors(model: LanguageModel, origin: Path) -> Iterator[tuple[str, Tensor]]:
    if not (skipped := model.hf_model._keys_to_ignore_on_load_unexpected):
        return
    while base := frozen_base(origin):
        origin = base
    if not is_checkpoint(origin):
        readers = tensor_readers(origin)
        names = {name for name in readers if re.search("|".join(skipped), name)}
        # A pattern may cover a layer that this size of the model does have.
        for name in sorted(names - match_names(model.hf_model, names).keys()):
            yield name, readers[name]().clone()  # in a `.bin` file, several may share their storage
    elif (metadata_folder(origin) / UNUSED).is_file():
        yield from load_file(metadata_folder(origin) / UNUSED).items()


def _read_description(checkpoint: Path, format_1_config: Config | None) -> tuple[SourceFiles, Any, frozenset[int]]:
    """Return a checkpoint's files, its tokenizer and its stop ids."""
    name = str(checkpoint)
    tokenizer = load.load_tokenizer(name, checkpoint)
    stop_ids = load.load_stop_ids(checkpoint, load.load_config(name, checkpoint))
    if format_1_config is None:
        return own_files(checkpoint), tokenizer, stop_ids
    if tokenizer.chat_template:
        JinjaTemplate(tokenizer, format_1_config["renderer"]["args"]).save_arguments()
    return recover_source_files(checkpoint, format_1_config["model"]["name"]), tokenizer, stop_ids


SHARD_BYTES = 4 * 2**30


def write_shards(model: LanguageModel, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> list[str]:
    """Write the tensors, and return their names."""
    # A file is put together in memory, twice over, which should stay small beside a rank's own part of the model.
    own_bytes = sum(to_local(weight).nbytes for weight in model.parameters())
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
    return list(weight_map)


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


def export_layers(
    model: LanguageModel, dtype: torch.dtype, stays_fp32: Callable[[str, Tensor], bool] = lambda *_: False
) -> Iterator[dict[str, Tensor]]:
    """The weights under the names and shapes of the model's published checkpoint, a layer at a time, LoRA merged."""
    strict = model.hf_model._keep_in_fp32_modules_strict or ()  # such as the bias that decides between experts

    def cast(name: str, tensor: Tensor) -> Tensor:
        stays = not tensor.is_floating_point() or stays_fp32(name, tensor) or any(re.search(p, name) for p in strict)
        return tensor if stays else tensor.to(dtype)

    def published(layer: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        # Cast first, which halves what is gathered, unless an adapter is still to be added.
        whole = {name: gather_full(tensor if model.adapter else cast(name, tensor)) for name, tensor in layer}
        merged = {name: cast(name, tensor) for name, tensor in inject.merged_weights(model.hf_model, whole).items()}
        return revert_weight_conversion(model.hf_model, merged)

    named = full_weights(model).items()
    return (published(layer) for _, layer in groupby(named, key=lambda item: re.findall(r"\.\d+\.", item[0])[:1]))
