"""A published checkpoint's tensor names, and which weights of the model in memory they become.

Weights a few at a time, from a published checkpoint's names and shapes to the model's own, and back.

Whether a model's head is its embedding. Where the config and the weights disagree, the weights decide.
"""

import copy
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import safe_open
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)
from transformers.modeling_utils import load_state_dict

from ramet.errors import UserError
from ramet.model import tensor_store
from ramet.model.model_files import METADATA_FOLDER, adapter_base, is_adapter, is_checkpoint
from ramet.model.named_weights import KEY_PREFIX

RECORD = "original_names.json"
"""In one of our checkpoints, so that its export can have those names too."""


class NameMatch(NamedTuple):
    weight: str
    pattern: str | None
    converter: WeightConverter | None


def tensor_files(folder: Path) -> dict[str, Path]:
    """Return the file of each tensor. Of several sets of weights, this takes the one that transformers takes."""
    for file in (folder / "model.safetensors", folder / "pytorch_model.bin"):
        index = file.with_name(f"{file.name}.index.json")
        if file.is_file():
            return dict.fromkeys(load_state_dict(file, map_location="meta"), file)
        if index.is_file():
            return {name: folder / shard for name, shard in json.loads(index.read_bytes())["weight_map"].items()}
    return {}


def original_names(folder: Path) -> list[str]:
    """Of a model folder, or of the one that a checkpoint began as. Empty if they are not known."""
    if is_adapter(folder):
        folder = adapter_base(folder)[1]
    if not is_checkpoint(folder):
        return list(tensor_files(folder))
    record = folder / METADATA_FOLDER / RECORD
    return json.loads(record.read_bytes()) if record.is_file() else []


def match_names(hf_model: Any, names: Iterable[str]) -> dict[str, NameMatch]:
    """For those that the model loads. If it does not know yet which conversions it came by, it is told."""
    conversions, own = get_model_conversion_mapping(hf_model), hf_model.state_dict()
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    matches = {}
    for stored in sorted(names, key=dot_natural_key):
        weight, pattern = rename_source_key(stored, renamings, converters, hf_model.base_model_prefix, own)
        if weight in own:
            matches[stored] = NameMatch(weight, pattern, by_pattern[pattern] if pattern else None)
        elif stored in own:
            matches[stored] = NameMatch(stored, None, None)
    if matches and getattr(hf_model, "_weight_conversions", None) is None:
        hf_model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
    return matches


TensorReaders = Mapping[str, Callable[[], Tensor]]
"""By a published checkpoint's names."""


def stream_weights(hf_model: Any, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield a model folder's weights. A tied one comes under the embedding's name, even if it is stored as the head."""
    readers = tensor_readers(folder)
    for name, tensor in convert_weights(hf_model, readers, match_names(hf_model, readers)):
        yield hf_model.all_tied_weights_keys.get(name, name), tensor


def tensor_readers(folder: Path) -> TensorReaders:
    """Return a function for each tensor of a model folder, which reads it from safetensors or from a `.bin` file."""
    unpickled = lru_cache(maxsize=1)(load_state_dict)  # it maps the file where it can, and runs no code from it

    def read(file: Path, name: str) -> Tensor:
        return read_tensor(file, name) if file.suffix == ".safetensors" else unpickled(file)[name]

    return {name: partial(read, file, name) for name, file in tensor_files(folder).items()}


def convert_weights(
    hf_model: Any, readers: TensorReaders, matches: Mapping[str, NameMatch]
) -> Iterator[tuple[str, Tensor]]:
    """By transformers' own conversions, such as stacking a layer's experts. `matches` may cover more names."""
    jobs = dict[str, Any]()
    for stored, (name, pattern, converter) in matches.items():
        if stored not in readers:
            continue
        if name not in jobs:
            jobs[name] = copy.deepcopy(converter) or WeightRenaming(stored, name)
        jobs[name].add_tensor(name, stored, pattern or stored, readers[stored])
    for first, job in jobs.items():
        for name, tensor in job.convert(first, model=hf_model, config=hf_model.config).items():
            yield name, tensor[0] if isinstance(tensor, list) else tensor


def read_tensor(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as stored:  # opened each time, so that the file's pages do not pile up in this process
        return stored.get_tensor(name)


def untie_if_stored_apart(hf_model: Any, folder: Path) -> None:
    """In a model that was built from its config, untie a head for which `folder` holds values of its own.

    transformers does the same in `from_pretrained`. Call this before the weights are filled in.
    """
    for head in separately_stored_heads(hf_model, folder):
        owner, _, name = head.rpartition(".")
        setattr(hf_model.get_submodule(owner), name, nn.Parameter(hf_model.get_parameter(head).detach().clone()))
        del hf_model.all_tied_weights_keys[head]


def separately_stored_heads(hf_model: Any, folder: Path) -> list[str]:
    """Return the weights that the model ties to another, though `folder` holds different values for the two."""
    ties = hf_model.all_tied_weights_keys
    if not ties:
        return []
    if is_checkpoint(folder):  # which holds a tied weight once
        keys = tensor_store.shapes(folder).keys()
        return [head for head, embedding in ties.items() if {KEY_PREFIX + head, KEY_PREFIX + embedding} <= keys]
    readers = tensor_readers(folder)
    stored = {match.weight: readers[name] for name, match in match_names(hf_model, readers).items()}
    both_stored = [(head, embedding) for head, embedding in ties.items() if {head, embedding} <= stored.keys()]
    return [head for head, embedding in both_stored if not stored[head]().equal(stored[embedding]())]


def holds_head(hf_model: Any, names: Iterable[str]) -> bool:
    """Whether the head is among tensors with these names, which are the model's own or the published ones."""
    return _head_name(hf_model) in {match.weight for match in match_names(hf_model, names).values()}


def missing_weights_error(name: str, hf_model: Any, missing: Collection[str]) -> UserError:
    """Return the refusal of a model that lacks weights, which transformers would fill with random values."""
    message = f"The model {name} lacks {len(missing)} of its weights, such as {min(missing)}."
    if set(missing) == {_head_name(hf_model)}:
        message += ' If its head is its embedding, set "tie_word_embeddings": true in its config.json.'
    return UserError(message)


def _head_name(hf_model: Any) -> str:
    head = hf_model.get_output_embeddings()
    return next(f"{name}.weight" for name, module in hf_model.named_modules() if module is head)
