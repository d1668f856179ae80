"""The KV cache's tensors, and the attention of a step's new tokens over them."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ramet.model import native
from ramet.model.attention import LayerRules
from ramet.records import Ints
from ramet.sample.tiles import Tiles


class KVStore:
    """Keys and values by layer and slot. A layer's tensors take their shape from its first use."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def bytes_per_slot(self) -> int:
        return sum(part[0].nbytes for layer in self._layers.values() for part in layer)

    def layer(self, number: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """For a key and a value like these [N, H_kv, D], the layer's whole [capacity, H_kv, D]"""
        if number not in self._layers:
            self._layers[number] = (
                key.new_empty(self._capacity, *key.shape[1:]),
                value.new_empty(self._capacity, *value.shape[1:]),
            )
        return self._layers[number]


class CachedLayout:
    def __init__(self, store: KVStore, spans: Sequence[tuple[Ints, int]], device: torch.device) -> None:
        """`spans` are in the order of the tokens: a path of slots, and the position from which it is new."""
        self._store, self._spans, self._device = store, spans, device
        self._layer_numbers = itertools.count()  # and not `layer_idx`: some models attend twice in a layer
        self._new_slots = torch.as_tensor(np.concatenate([path[start:] for path, start in spans]), device=device)
        self.decodes = len(self._new_slots) == len(spans)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: LayerRules) -> Tensor:
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        keys, values = self._store.layer(next(self._layer_numbers), key, value)
        keys.index_copy_(0, self._new_slots, key)
        values.index_copy_(0, self._new_slots, value)
        if self.decodes and rules.sinks is None and keys.shape == values.shape and native.takes(keys):
            return native.attend(query, native.Cache(keys, values, *self._paths), rules.scale, rules.window)[None]
        return self._tiles.attend(query, keys, values, rules)[None]

    def next_layer(self, key_heads: int, width: int) -> native.Cache:
        """In place of `attend`, for a fused block, which writes and attends by itself."""
        like = torch.empty(0, key_heads, width)
        return native.Cache(*self._store.layer(next(self._layer_numbers), like, like), *self._paths)

    @cached_property
    def _paths(self) -> tuple[Tensor, Tensor]:
        """Their slots one after another, and their bounds."""
        paths = [path for path, _ in self._spans]
        return torch.as_tensor(np.concatenate(paths)), torch.as_tensor(np.cumsum([0, *map(len, paths)]))

    @cached_property
    def _tiles(self) -> Tiles:
        return Tiles(self._spans, self._device)
