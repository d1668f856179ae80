"""Reading a published checkpoint one weight at a time, under the names and shapes that the model has in memory."""

import copy
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import WeightRenaming

from ramet.model.original_names import match_names, stored_tensors


def stream_weights(stock: Any, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """By transformers' own conversions, such as stacking a layer's experts."""
    files, jobs = stored_tensors(folder), dict[str, Any]()
    for stored, (name, pattern, converter) in match_names(stock, files).items():
        if name not in jobs:
            jobs[name] = copy.deepcopy(converter) or WeightRenaming(stored, name)
        jobs[name].add_tensor(name, stored, pattern or stored, partial(_read, files[stored], stored))
    for first, job in jobs.items():
        for name, tensor in job.convert(first, model=stock, config=stock.config).items():
            yield name, tensor[0] if isinstance(tensor, list) else tensor


def _read(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as stored:  # opened each time, so that the file's pages do not pile up in this process
        return stored.get_tensor(name)
