"""Reading the weights of a model folder one tensor at a time, without `from_pretrained`.

Sharded loading and weight updates need this, because neither may hold a second full copy of the model.

A tensor's *stored name*, in the files, can differ from the name of the weight in memory. transformers renames some
tensors as it loads them, and stacks others, such as the experts of a MoE layer. `match_names` and `convert_weights`
apply those same conversions.

This module also finds out whether the LM head is tied to the embedding. Where the config and the stored weights
disagree about that, the weights decide.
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
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key
from transformers.modeling_utils import load_state_dict

from ramet.errors import UserError
from ramet.model import tensor_store
from ramet.model.model_files import METADATA_FOLDER, adapter_base, is_adapter, is_checkpoint
from ramet.model.named_weights import KEY_PREFIX

ORIGINAL_NAMES_FILE = "original_names.json"
"""The file in a checkpoint that lists the stored names of the model that the run began with, for its export."""

TensorReaders = Mapping[str, Callable[[], Tensor]]
"""For each stored name, a function that reads that tensor."""


class NameMatch(NamedTuple):
    """The place of one stored tensor in the model."""

    weight: str
    """The name of the model's weight that the tensor becomes, or becomes a part of."""
    pattern: str | None
    """The converter's source pattern that matched the stored name."""
    converter: WeightConverter | None
    """transformers' operation on the tensor, such as stacking. None means that the tensor is at most renamed."""


def tensor_files(folder: Path) -> dict[str, Path]:
    """Return the file that holds each tensor of a model folder, by stored name.

    If the folder has several sets of weights, this picks the set that transformers would load.
    """
    for file in (folder / "model.safetensors", folder / "pytorch_model.bin"):
        if file.is_file():
            return dict.fromkeys(load_state_dict(file, map_location="meta"), file)
        index = file.with_name(f"{file.name}.index.json")
        if index.is_file():
            weight_map = json.loads(index.read_bytes())["weight_map"]
            return {name: folder / shard for name, shard in weight_map.items()}
    return {}


def read_tensor(file: Path, name: str) -> Tensor:
    """Read one tensor from a safetensors file."""
    # The file is opened anew for each tensor, so that its mapped pages do not pile up in this process.
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)


def tensor_readers(folder: Path) -> TensorReaders:
    """Return a function for each tensor of a model folder, which reads it from a safetensors or a `.bin` file."""
    # transformers memory-maps a `.bin` file where it can, and runs no code from it.
    load_bin_file = lru_cache(maxsize=1)(load_state_dict)

    def read(file: Path, name: str) -> Tensor:
        if file.suffix == ".safetensors":
            return read_tensor(file, name)
        return load_bin_file(file)[name]

    return {name: partial(read, file, name) for name, file in tensor_files(folder).items()}


def original_names(folder: Path) -> list[str]:
    """Return the stored names of a model folder, of an adapter's base, or of the model that a checkpoint began as.

    The list is empty for a checkpoint that did not record them.
    """
    if is_adapter(folder):
        _, folder = adapter_base(folder)
    if not is_checkpoint(folder):
        return list(tensor_files(folder))
    file = folder / METADATA_FOLDER / ORIGINAL_NAMES_FILE
    return json.loads(file.read_bytes()) if file.is_file() else []


def match_names(hf_model: Any, stored_names: Iterable[str]) -> dict[str, NameMatch]:
    """Return the place in the model of each stored name. Names that the model does not load are left out.

    Like `from_pretrained`, this also records on the model which conversions were used, unless it has such a record
    already. An export reverses the recorded conversions.
    """
    model_weights = hf_model.state_dict()
    conversions = get_model_conversion_mapping(hf_model)
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    converter_of_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    matches = {}
    # Natural order puts expert 2 before expert 10, which is the order in which they must be stacked.
    for stored in sorted(stored_names, key=dot_natural_key):
        weight, pattern = rename_source_key(stored, renamings, converters, hf_model.base_model_prefix, model_weights)
        if weight in model_weights:
            matches[stored] = NameMatch(weight, pattern, converter_of_pattern[pattern] if pattern else None)
        elif stored in model_weights:
            matches[stored] = NameMatch(stored, None, None)
    if matches and getattr(hf_model, "_weight_conversions", None) is None:
        hf_model._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
    return matches


def convert_weights(
    hf_model: Any, readers: TensorReaders, matches: Mapping[str, NameMatch]
) -> Iterator[tuple[str, Tensor]]:
    """Read the stored tensors, and yield the weights that they make, with the model's names and shapes.

    `matches` may cover more names than `readers` does, as when an update arrives one layer at a time.
    """
    conversions: dict[str, Any] = {}
    for stored, match in matches.items():
        if stored not in readers:
            continue
        if match.weight not in conversions:
            # A converter collects its input tensors, so each weight needs its own copy.
            conversions[match.weight] = copy.deepcopy(match.converter) or WeightRenaming(stored, match.weight)
        conversions[match.weight].add_tensor(match.weight, stored, match.pattern or stored, readers[stored])
    for weight, conversion in conversions.items():
        for name, tensor in conversion.convert(weight, model=hf_model, config=hf_model.config).items():
            yield name, tensor[0] if isinstance(tensor, list) else tensor


def stream_weights(hf_model: Any, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield the weights of a model folder one at a time, with the model's names and shapes.

    A tied weight comes under the embedding's name, even if it is stored under the head's.
    """
    readers = tensor_readers(folder)
    for name, tensor in convert_weights(hf_model, readers, match_names(hf_model, readers)):
        yield hf_model.all_tied_weights_keys.get(name, name), tensor


def missing_weights_error(name: str, hf_model: Any, missing: Collection[str]) -> UserError:
    """Return the error for a model whose files lack weights, which transformers would fill with random values."""
    message = f"The model {name} lacks {len(missing)} of its weights, such as {min(missing)}."
    if set(missing) == {_head_weight_name(hf_model)}:
        message += ' If its head is its embedding, set "tie_word_embeddings": true in its config.json.'
    return UserError(message)


def separately_stored_heads(hf_model: Any, folder: Path) -> list[str]:
    """Return the weights that the model ties to another weight, although `folder` has different values for the two."""
    ties = hf_model.all_tied_weights_keys
    if not ties:
        return []
    if is_checkpoint(folder):
        # A checkpoint stores a tied weight only once, so two keys mean two weights.
        keys = tensor_store.shapes(folder).keys()
        return [head for head, embedding in ties.items() if {KEY_PREFIX + head, KEY_PREFIX + embedding} <= keys]
    readers = tensor_readers(folder)
    reader_of_weight = {match.weight: readers[stored] for stored, match in match_names(hf_model, readers).items()}
    heads = []
    for head, embedding in ties.items():
        both_stored = head in reader_of_weight and embedding in reader_of_weight
        if both_stored and not reader_of_weight[head]().equal(reader_of_weight[embedding]()):
            heads.append(head)
    return heads


def untie_if_stored_apart(hf_model: Any, folder: Path) -> None:
    """Give the head its own weight if `folder` has separate values for it, as `from_pretrained` would.

    Call this on a model that was built from its config, before its weights are filled in.
    """
    for head in separately_stored_heads(hf_model, folder):
        module_name, _, attribute = head.rpartition(".")
        untied_weight = nn.Parameter(hf_model.get_parameter(head).detach().clone())
        setattr(hf_model.get_submodule(module_name), attribute, untied_weight)
        del hf_model.all_tied_weights_keys[head]


def includes_head(hf_model: Any, names: Iterable[str]) -> bool:
    """Return whether one of the names, which may be stored names or the model's own, is that of the head's weight."""
    head = _head_weight_name(hf_model)
    return any(match.weight == head for match in match_names(hf_model, names).values())


def _head_weight_name(hf_model: Any) -> str:
    head = hf_model.get_output_embeddings()
    return next(f"{name}.weight" for name, module in hf_model.named_modules() if module is head)
