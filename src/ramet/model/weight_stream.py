"""Reading a published checkpoint one weight at a time, under the names and shapes that the model has in memory."""

import copy
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key


def stream_weights(stock: Any, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """By transformers' own conversions, such as stacking a layer's experts. `stock` is told which ones were used."""
    conversions, own = get_model_conversion_mapping(stock), stock.state_dict()
    renamings = [entry for entry in conversions if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in conversions if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    jobs: dict[str, Any] = {}
    for stored, file in sorted(_stored_tensors(folder).items(), key=lambda entry: dot_natural_key(entry[0])):
        name, pattern = rename_source_key(stored, renamings, converters, stock.base_model_prefix, own)
        if name not in own and stored in own:
            name, pattern = stored, None
        if name in own:
            if name not in jobs:
                jobs[name] = copy.deepcopy(by_pattern[pattern]) if pattern else WeightRenaming(stored, name)
            jobs[name].add_tensor(name, stored, pattern or stored, partial(_read, file, stored))
    stock._weight_conversions = [conversion for conversion in conversions if conversion.was_used()]
    for first, job in jobs.items():
        for name, tensor in job.convert(first, model=stock, config=stock.config).items():
            yield name, tensor[0] if isinstance(tensor, list) else tensor


def _stored_tensors(folder: Path) -> dict[str, Path]:
    if (index := folder / "model.safetensors.index.json").is_file():
        return {name: folder / file for name, file in json.loads(index.read_bytes())["weight_map"].items()}
    with safe_open(folder / "model.safetensors", "pt") as stored:
        return dict.fromkeys(stored.keys(), folder / "model.safetensors")


def _read(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as stored:  # opened each time, so that the file's pages do not pile up in this process
        return stored.get_tensor(name)
