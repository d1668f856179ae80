"""Writing the model as plain transformers reads it, a shard at a time."""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ramet.durable import whole_folder
from ramet.model.files import description_folder
from ramet.model.language_model import LanguageModel
from ramet.model.load import weights

SHARD_BYTES = 4 * 2**30
UNUSED = "unused.safetensors"
"""In a checkpoint, the original's tensors that the model does not load, such as multi-token prediction."""


def export(model: LanguageModel, tokenizer: Any, origin: Path, folder: Path, dtype: str = "float32") -> None:
    """`origin` is the folder that the model was loaded from."""

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for part in (original_weights(model), _unused_tensors(model, origin)):
            for name, tensor in part:
                yield name, tensor.to("cpu", getattr(torch, dtype) if tensor.is_floating_point() else None)

    with whole_folder(folder) as draft:
        _write_config(model, tokenizer, draft, dtype)
        _write_shards(tensors(), draft)


def describe(model: LanguageModel, tokenizer: Any, origin: Path, folder: Path) -> None:
    """All that a checkpoint needs, beside the weights, to stand without the original model."""
    _write_config(model, tokenizer, folder, "float32")
    if unused := dict(_unused_tensors(model, origin)):
        save_file(unused, folder / UNUSED)


def original_weights(model: LanguageModel) -> Iterator[tuple[str, Tensor]]:
    """The weights under the names and shapes of the model's published checkpoint, a layer at a time."""
    named = ((key.removeprefix("model."), tensor) for key, tensor in weights(model.stock).items())
    for _, layer in groupby(named, key=lambda item: re.findall(r"\.\d+\.", item[0])[:1]):
        yield from revert_weight_conversion(model.stock, dict(layer)).items()


def _unused_tensors(model: LanguageModel, origin: Path) -> Iterator[tuple[str, Tensor]]:
    skipped = model.stock._keys_to_ignore_on_load_unexpected or ()
    own = model.stock.state_dict().keys()
    for file in sorted(description_folder(origin).glob("*.safetensors")):
        with safe_open(file, "pt") as stored:
            for name in stored.keys():  # noqa: SIM118 - not a dict
                if name not in own and any(re.search(pattern, name) for pattern in skipped):
                    yield name, stored.get_tensor(name)


def _write_config(model: LanguageModel, tokenizer: Any, folder: Path, dtype: str) -> None:
    config = copy.deepcopy(model.stock.config)
    config.dtype, config.architectures = dtype, [type(model.stock).__name__]
    config.save_pretrained(folder)
    # Not `save_pretrained`, which refuses settings that many published models have.
    model.stock.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)
    tokenizer.save_pretrained(folder)


def _write_shards(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    weight_map: dict[str, str] = {}
    total = 0
    for number, shard in enumerate(_shards(tensors), 1):
        file = f"model-{number:05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
        total += sum(tensor.nbytes for tensor in shard.values())
    if len(files := set(weight_map.values())) == 1:
        (folder / files.pop()).rename(folder / "model.safetensors")
    else:
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        # safetensors refuses views that share storage, as the experts of a layer do.
        whole = tensor.is_contiguous() and tensor.untyped_storage().nbytes() == tensor.nbytes
        shard[name] = tensor if whole else tensor.clone(memory_format=torch.contiguous_format)
        size += tensor.nbytes
    yield shard
