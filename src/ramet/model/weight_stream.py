"""Reading a published checkpoint one weight at a time, under the names and shapes that the model has in memory."""

import copy
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import WeightRenaming

from ramet.model.original_names import Match, match_names, stored_tensors

Readers = Mapping[str, Callable[[], Tensor]]
"""By a published checkpoint's names."""


def stream_weights(stock: Any, folder: Path) -> Iterator[tuple[str, Tensor]]:
    readers = {name: partial(read_tensor, file, name) for name, file in stored_tensors(folder).items()}
    return converted(stock, readers, match_names(stock, readers))


def converted(stock: Any, readers: Readers, matches: Mapping[str, Match]) -> Iterator[tuple[str, Tensor]]:
    """By transformers' own conversions, such as stacking a layer's experts. `matches` may cover more names."""
    jobs = dict[str, Any]()
    for stored, (name, pattern, converter) in matches.items():
        if stored not in readers:
            continue
        if name not in jobs:
            jobs[name] = copy.deepcopy(converter) or WeightRenaming(stored, name)
        jobs[name].add_tensor(name, stored, pattern or stored, readers[stored])
    for first, job in jobs.items():
        for name, tensor in job.convert(first, model=stock, config=stock.config).items():
            yield name, tensor[0] if isinstance(tensor, list) else tensor


def read_tensor(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as stored:  # opened each time, so that the file's pages do not pile up in this process
        return stored.get_tensor(name)
