"""Writing a trained model as a folder that plain transformers can load, and its LoRA adapter as peft can load it.

A run calls `export` when it ends, and `ramet export` calls `export_checkpoint` or `export_checkpoint_adapter`. Weight
updates for inference engines reuse `export_layers` and `write_shards`.

The weights are gathered one layer at a time and written one file at a time, so no rank needs memory for the whole
model. They get the tensor names of the *source model*, which is the model that the run began with. The config and the
tokenizer come from `export_metadata`.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ramet.chat.template import JinjaTemplate
from ramet.files.durable import atomic_folder, write_json
from ramet.model import tensor_store
from ramet.model.adapter import AdapterRecord
from ramet.model.hf import load
from ramet.model.hf.export_metadata import adapter_metadata, model_metadata
from ramet.model.hf.peft_format import write_adapter
from ramet.model.hf.source_files import (
    SourceFiles,
    lora_base_folder,
    read_own_files,
    read_source_files,
    recover_format_1_files,
)
from ramet.model.hf.weight_reader import ORIGINAL_NAMES_FILE, includes_head, match_names, original_names, tensor_readers
from ramet.model.language_model import LanguageModel
from ramet.model.lora.inject import merged_weights
from ramet.model.model_files import is_checkpoint, metadata_folder
from ramet.model.named_weights import KEY_PREFIX, full_weights, gather_adapter, named_weights
from ramet.model.parallel.mesh import gather_full, to_local

SHARD_BYTES = 4 * 2**30
"""The largest size of one safetensors file, unless a single tensor is larger."""
UNUSED_TENSORS_FILE = "unused.safetensors"
"""A checkpoint's file of the source's tensors that transformers does not load, such as multi-token prediction."""


def export(
    model: LanguageModel,
    tokenizer: Any,
    origin: Path,
    folder: Path,
    dtype: str = "float32",
    stop_ids: frozenset[int] = frozenset(),
    source: SourceFiles | None = None,
) -> None:
    """Write the model to `folder`, which appears complete or not at all. All ranks must call this together.

    Under LoRA the weights are merged, and the adapter is also written to the subfolder `adapter`.

    `origin` is the folder that the model was loaded from, and `source` holds its files if they were read already.
    `stop_ids` are added to the ids that end generation.
    """
    torch_dtype = getattr(torch, dtype)
    adapter_tensors = gather_adapter(model)
    layers = export_layers(model, torch_dtype)
    if model.mesh.rank != 0:
        for _ in layers:  # Only rank 0 writes, but every rank must take part in gathering each layer.
            pass
        return

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for layer in layers:
            for name, tensor in layer.items():
                yield name, tensor.cpu()
        for name, tensor in _unused_tensors(model, origin):
            yield name, tensor.to(torch_dtype) if tensor.is_floating_point() else tensor

    source = source or read_source_files(origin)
    with atomic_folder(folder) as draft:
        names = write_shards(model, tensors(), draft)
        tied = not includes_head(model.hf_model, names)
        model_metadata(source, model.hf_model, tokenizer, stop_ids, dtype, tied).write(draft)
        if model.adapter:
            write_adapter(model.adapter, adapter_tensors, draft / "adapter", "float32")
            adapter_metadata(source, tokenizer, stop_ids).write(draft / "adapter")


def export_checkpoint(
    checkpoint: Path, folder: Path, dtype: str, format_1_config: dict[str, Any] | None = None
) -> None:
    """Load a checkpoint on the CPU, and export it to `folder`.

    A checkpoint of format 1 does not hold all that an export needs, so it also takes the config of its run.
    """
    model = load.load_unmerged(checkpoint)
    metadata = _read_checkpoint_metadata(checkpoint, format_1_config)
    export(model, metadata.tokenizer, checkpoint, folder, dtype, metadata.stop_ids, metadata.files)


def export_checkpoint_adapter(
    checkpoint: Path, folder: Path, dtype: str, format_1_config: dict[str, Any] | None = None
) -> None:
    """Export only the adapter of a LoRA checkpoint, with the tokenizer and the stop ids. The base is not loaded."""
    record = AdapterRecord.read(checkpoint)
    assert record, "only a LoRA checkpoint has an adapter"
    tensors_by_key = {}
    for key, (shape, stored_dtype) in tensor_store.shapes(checkpoint).items():
        if key.startswith(KEY_PREFIX):
            tensors_by_key[key] = torch.empty(shape, dtype=stored_dtype)
    tensor_store.load_into(checkpoint, tensors_by_key)
    tensors = {key.removeprefix(KEY_PREFIX): tensor for key, tensor in tensors_by_key.items()}

    with atomic_folder(folder) as draft:
        write_adapter(record, tensors, draft, dtype)
        metadata = _read_checkpoint_metadata(checkpoint, format_1_config)
        adapter_metadata(metadata.files, metadata.tokenizer, metadata.stop_ids).write(draft)


def write_checkpoint_metadata(
    model: LanguageModel,
    tokenizer: Any,
    origin: Path,
    folder: Path,
    stop_ids: frozenset[int] = frozenset(),
    source: SourceFiles | None = None,
) -> None:
    """Write the metadata folder of a checkpoint. The arguments are those of `export`.

    With these files, a checkpoint can be loaded and exported after its source model is gone. A LoRA checkpoint still
    needs its base model, and records how to find it.
    """
    source = source or read_source_files(origin)
    # A LoRA checkpoint's config describes the base model, so it keeps the base's tie even if the adapter undid it.
    tied = None if model.adapter else not includes_head(model.hf_model, named_weights(model.hf_model))
    model_metadata(source, model.hf_model, tokenizer, stop_ids, "float32", tied).write(folder)
    if model.adapter:
        model.adapter.write(folder)
        return
    write_json(folder / ORIGINAL_NAMES_FILE, original_names(origin))
    unused_tensors = dict(_unused_tensors(model, origin))
    if unused_tensors:
        save_file(unused_tensors, folder / UNUSED_TENSORS_FILE)


class _CheckpointMetadata(NamedTuple):
    """What an export needs from a checkpoint, apart from the weights."""

    files: SourceFiles
    tokenizer: Any
    stop_ids: frozenset[int]


def _read_checkpoint_metadata(checkpoint: Path, format_1_config: dict[str, Any] | None) -> _CheckpointMetadata:
    name = str(checkpoint)
    tokenizer = load.load_tokenizer(name, checkpoint)
    stop_ids = load.load_stop_ids(checkpoint, load.load_config(name, checkpoint))
    if format_1_config is None:
        return _CheckpointMetadata(read_own_files(checkpoint), tokenizer, stop_ids)
    if tokenizer.chat_template:
        # Format 1 saved the chat template without the arguments that the run rendered it with.
        JinjaTemplate(tokenizer, format_1_config["renderer"]["args"]).save_arguments()
    files = recover_format_1_files(checkpoint, format_1_config["model"]["name"])
    return _CheckpointMetadata(files, tokenizer, stop_ids)


def _unused_tensors(model: LanguageModel, origin: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield the source model's tensors that transformers does not load. Other readers of the export may need them."""
    ignored_patterns = model.hf_model._keys_to_ignore_on_load_unexpected
    if not ignored_patterns:
        return
    # A base model may itself be a LoRA checkpoint, so follow the chain down to the model that has the weights.
    while base := lora_base_folder(origin):
        origin = base
    if is_checkpoint(origin):
        file = metadata_folder(origin) / UNUSED_TENSORS_FILE
        if file.is_file():
            yield from load_file(file).items()
        return
    readers = tensor_readers(origin)
    ignored_names = {name for name in readers if re.search("|".join(ignored_patterns), name)}
    # The patterns serve all sizes of a model, so one may match a layer that this size does load.
    loaded_names = match_names(model.hf_model, ignored_names).keys()
    for name in sorted(ignored_names - loaded_names):
        yield name, readers[name]().clone()  # Tensors from a `.bin` file may share storage, which safetensors refuses.


def export_layers(
    model: LanguageModel, dtype: torch.dtype, stays_fp32: Callable[[str, Tensor], bool] = lambda *_: False
) -> Iterator[dict[str, Tensor]]:
    """Return an iterator over the full weights, one layer at a time, with the source model's names and shapes.

    A LoRA adapter is merged in. Weights are cast to `dtype`, except those for which `stays_fp32(name, tensor)` is true.
    Each layer is gathered as it is reached, so all ranks must run the iterator to its end together.
    """
    # transformers itself keeps a few weights in fp32, such as the bias that decides between experts.
    fp32_patterns = model.hf_model._keep_in_fp32_modules_strict or ()

    def cast(name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or stays_fp32(name, tensor):
            return tensor
        if any(re.search(pattern, name) for pattern in fp32_patterns):
            return tensor
        return tensor.to(dtype)

    def export_layer(names: Iterable[str]) -> dict[str, Tensor]:
        gathered = {}
        for name in names:
            # Casting first halves the bytes to gather. But an adapter must be merged in fp32, before any cast.
            gathered[name] = gather_full(weights[name] if model.adapter else cast(name, weights[name]))
        merged = {name: cast(name, tensor) for name, tensor in merged_weights(model.hf_model, gathered).items()}
        return revert_weight_conversion(model.hf_model, merged)

    weights = full_weights(model)
    return (export_layer(names) for _, names in groupby(weights, key=_layer_number))


def _layer_number(weight_name: str) -> str | None:
    """Return the first number in a name such as `model.layers.3.mlp.up_proj.weight`, or None if it has none."""
    match = re.search(r"\.(\d+)\.", weight_name)
    return match[1] if match else None


def write_shards(model: LanguageModel, tensors: Iterable[tuple[str, Tensor]], folder: Path) -> list[str]:
    """Write the tensors as safetensors files, with an index if there are several files, and return their names."""
    max_bytes = SHARD_BYTES
    if model.shards:
        # Writing a file takes twice its size in memory, which should stay small beside this rank's part of the model.
        local_bytes = sum(to_local(weight).nbytes for weight in model.parameters())
        max_bytes = min(SHARD_BYTES, local_bytes // 4)

    weight_map: dict[str, str] = {}
    total_bytes = 0
    for number, shard in enumerate(_split_into_shards(tensors, max_bytes), 1):
        file_name = f"model-{number:05}.safetensors"
        save_file(shard, folder / file_name, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file_name)
        total_bytes += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()  # This frees the tensors before the next shard is gathered.

    file_names = set(weight_map.values())
    if len(file_names) == 1:
        (folder / file_names.pop()).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return list(weight_map)


def _split_into_shards(tensors: Iterable[tuple[str, Tensor]], max_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Group a stream of tensors into dictionaries of at most `max_bytes`. A larger tensor gets one to itself."""
    shard: dict[str, Tensor] = {}
    shard_bytes = 0
    for name, tensor in tensors:
        if shard and shard_bytes + tensor.nbytes > max_bytes:
            yield shard
            shard = {}
            shard_bytes = 0
        # safetensors refuses views that share storage, as the experts of one layer do.
        owns_storage = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        shard[name] = tensor if owns_storage else tensor.clone(memory_format=torch.contiguous_format)
        shard_bytes += tensor.nbytes
    yield shard
