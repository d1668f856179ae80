"""The tensors of the KV cache, and the attention of a step's new tokens over them.

A *slot* of the cache holds the keys and values of one token, and `prefix_cache.py` decides which token has which.
The model runner passes a `CachedLayout` to the model, and each attention layer calls its `attend`. A pure decoding
step on a CPU goes to a native kernel, where there is one. Everything else goes to PyTorch's kernels, in tiles.

A *tile* holds the queries of a few neighbouring sequences, and the union of their keys. So a shared prefix is read
once for each tile, and not once for each sequence. Tiles of similar shape are padded, and run in one kernel call.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ramet.model.attention import kernels
from ramet.model.attention.interface import AttentionParams
from ramet.model.cpu import native
from ramet.records import Ints

MAX_TILE_SEQUENCES = 8
"""Each query is also multiplied with the keys of the tile's other sequences, and the mask discards those results. With
up to this many sequences, that wasted work costs no more than reading the keys does."""
MAX_TILE_QUERIES = 256
MAX_CALL_KEYS = 2**16
"""The limit on the keys that are gathered for one kernel call, unless a single tile has more."""
MIN_BUCKET_KEYS = 256
"""Tiles with up to this many keys count as having the same length."""


class SlotPath(NamedTuple):
    """The cache slots of all the tokens of one sequence. The tokens from position `start` on are new in this step."""

    slots: Ints
    start: int


class KVCache:
    """The keys and values of every layer, indexed by slot. A layer's tensors are allocated at its first use."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def bytes_per_slot(self) -> int:
        return sum(keys[0].nbytes + values[0].nbytes for keys, values in self._layers.values())

    def layer(self, number: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Return a layer's keys and values, each [capacity, kv_heads, head_dim].

        `key` and `value`, each [tokens, kv_heads, head_dim], only give the shape, dtype and device.
        """
        if number not in self._layers:
            self._layers[number] = (
                key.new_empty(self._capacity, *key.shape[1:]),
                value.new_empty(self._capacity, *value.shape[1:]),
            )
        return self._layers[number]


class CachedLayout:
    """The attention of one forward pass over the KV cache. `paths` are in the order of the pass's tokens."""

    def __init__(self, cache: KVCache, paths: Sequence[SlotPath], device: torch.device) -> None:
        self._cache = cache
        self._paths = paths
        self._device = device
        # Calls are counted, and `layer_idx` is not used, because some models attend twice in one layer.
        self._layer_numbers = itertools.count()
        self._new_slots = torch.as_tensor(np.concatenate([slots[start:] for slots, start in paths]), device=device)
        self.decodes = len(self._new_slots) == len(paths)
        """Whether this is a pure decoding step, in which every sequence has exactly one new token."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Write the next layer's new keys and values to the cache, and attend over each sequence's path.

        The inputs are [1, heads, tokens, head_dim], and the result is [1, tokens, heads, head_dim].
        """
        query = query[0].transpose(0, 1)
        key = key[0].transpose(0, 1)
        value = value[0].transpose(0, 1)
        keys, values = self._cache.layer(next(self._layer_numbers), key, value)
        keys.index_copy_(0, self._new_slots, key)
        values.index_copy_(0, self._new_slots, value)
        if self.decodes and params.sinks is None and keys.shape == values.shape and native.supports(keys):
            layer_cache = native.LayerCache(keys, values, *self._flat_paths)
            return native.attend(query, layer_cache, params.scale, params.window)[None]
        return self._tiled_attention.attend(query, keys, values, params)[None]

    def next_layer(self, key_heads: int, width: int) -> native.LayerCache:
        """Return the next layer's cache. A fused native block calls this in place of `attend`, and attends itself."""
        template = torch.empty(0, key_heads, width)
        keys, values = self._cache.layer(next(self._layer_numbers), template, template)
        return native.LayerCache(keys, values, *self._flat_paths)

    @cached_property
    def _flat_paths(self) -> tuple[Tensor, Tensor]:
        """The slots of all paths in one tensor, and the offsets at which the paths begin and end."""
        slots = [path.slots for path in self._paths]
        offsets = np.cumsum([0, *map(len, slots)])
        return torch.as_tensor(np.concatenate(slots)), torch.as_tensor(offsets)

    @cached_property
    def _tiled_attention(self) -> "_TiledAttention":
        return _TiledAttention(self._paths, self._device)


class _TiledAttention:
    """A step's tiles, grouped into kernel calls. It is built once for the step, and used by every layer."""

    def __init__(self, paths: Sequence[SlotPath], device: torch.device) -> None:
        groups = list(_group_by_shape(_cut_into_tiles(paths)))
        self._calls = [_KernelCall(tiles, device) for tiles in groups]
        # The calls return their rows padded and out of order. This index restores the order of the step's tokens.
        query_rows = np.concatenate([tile.query_rows for tiles in groups for tile in tiles])
        output_rows = np.flatnonzero(np.concatenate([call.is_real_query for call in self._calls]))
        self._output_row_of_query = torch.as_tensor(output_rows[query_rows.argsort()], device=device)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        outputs = [call.attend(query, keys, values, params) for call in self._calls]
        padded = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        return padded.index_select(0, self._output_row_of_query)


@dataclass
class _Tile:
    """Consecutive queries of the step, from `first_row` on, and the keys that any of them sees."""

    first_row: int
    query_count: int = 0
    key_count: int = 0
    key_slots: list[Ints] = field(default_factory=list)
    key_positions: list[Ints] = field(default_factory=list)
    sequences: list[tuple[Ints, int]] = field(default_factory=list)
    """For each sequence, the indices of its keys among the tile's keys, and the position of its first query."""
    last_slots: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """The slots of the sequence that was added last."""

    @property
    def query_rows(self) -> Ints:
        return np.arange(self.first_row, self.first_row + self.query_count)

    def has_room_for(self, query_count: int) -> bool:
        return len(self.sequences) < MAX_TILE_SEQUENCES and self.query_count + query_count <= MAX_TILE_QUERIES

    def add(self, slots: Ints, start: int) -> None:
        """Add a sequence's queries, and those of its keys that the previous sequence does not have."""
        overlap = min(len(slots), len(self.last_slots))
        # Paths that have parted never meet again, so the number of equal slots is the length of the common prefix.
        shared = int((slots[:overlap] == self.last_slots[:overlap]).sum())
        new_key_count = len(slots) - shared
        key_indices = np.arange(self.key_count, self.key_count + new_key_count)
        if shared:
            previous_indices, _ = self.sequences[-1]
            key_indices = np.concatenate([previous_indices[:shared], key_indices])
        self.sequences.append((key_indices, start))
        self.key_slots.append(slots[shared:])
        self.key_positions.append(np.arange(shared, len(slots)))
        self.key_count += new_key_count
        self.query_count += len(slots) - start
        self.last_slots = slots


class _KernelCall:
    """Tiles that are padded to the same number of queries and of keys, with the mask of what each query sees."""

    def __init__(self, tiles: list[_Tile], device: torch.device) -> None:
        query_count = max(tile.query_count for tile in tiles)
        key_count = max(tile.key_count for tile in tiles)
        self._shape = (len(tiles), query_count, key_count)
        query_shape = (len(tiles), query_count)
        key_shape = (len(tiles), key_count)

        # Padding repeats a slot that is in use, because an unwritten one may hold NaN, which no bias can hide.
        key_slots = np.full(key_shape, tiles[0].key_slots[0][0])
        key_positions = np.zeros(key_shape, np.int64)
        query_rows = np.zeros(query_shape, np.int64)
        query_positions = np.zeros(query_shape, np.int64)
        is_real_query = np.zeros(query_shape, bool)
        is_on_path = np.zeros(self._shape, bool)
        for number, tile in enumerate(tiles):
            key_slots[number, : tile.key_count] = np.concatenate(tile.key_slots)
            key_positions[number, : tile.key_count] = np.concatenate(tile.key_positions)
            query_rows[number, : tile.query_count] = tile.query_rows
            is_real_query[number, : tile.query_count] = True
            first_query = 0
            for key_indices, start in tile.sequences:
                queries = slice(first_query, first_query + len(key_indices) - start)
                is_on_path[number, queries][:, key_indices] = True
                query_positions[number, queries] = np.arange(start, len(key_indices))
                first_query = queries.stop

        self.is_real_query = is_real_query.ravel()
        self._key_slots = torch.as_tensor(key_slots.ravel(), device=device)
        self._query_rows = torch.as_tensor(query_rows.ravel(), device=device)
        self._distances = (
            torch.as_tensor(query_positions, device=device)[:, :, None]
            - torch.as_tensor(key_positions, device=device)[:, None, :]
        )
        self._visible = torch.as_tensor(is_on_path, device=device) & (self._distances >= 0)
        self._biases: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, params: AttentionParams) -> Tensor:
        """Take the step's queries [tokens, heads, head_dim], and return [tiles * padded queries, heads, head_dim]."""
        tile_count, query_count, key_count = self._shape
        kv_heads = keys.shape[1]
        group_size = query.shape[1] // kv_heads

        def gather(cached: Tensor) -> Tensor:
            return cached.index_select(0, self._key_slots).view(tile_count, key_count, kv_heads, -1).transpose(1, 2)

        # Heads that share a key head become more queries of it: [tiles, kv_heads, queries * group_size, head_dim].
        query = query.index_select(0, self._query_rows).view(tile_count, query_count, kv_heads, group_size, -1)
        query = query.transpose(1, 2).flatten(2, 3)
        bias = self._bias(params.window, group_size, query.dtype)
        output, logsumexp = kernels.attend(query, gather(keys), gather(values), bias, False, params.scale)
        output = output.unflatten(2, (query_count, group_size))
        if params.sinks is not None:
            # An attention sink takes a share of the softmax and has no value, so it only scales the output down.
            logsumexp = logsumexp.unflatten(2, (query_count, group_size))
            share_of_keys = (logsumexp - params.sinks.view(kv_heads, 1, group_size)).sigmoid()
            output = output * share_of_keys[..., None].to(output.dtype)
        return output.transpose(1, 2).reshape(tile_count * query_count, kv_heads * group_size, -1)

    def _bias(self, window: int | None, group_size: int, dtype: torch.dtype) -> Tensor:
        """Return the additive mask for a layer with this sliding window. Layers of the same kind share one."""
        if (window, group_size) not in self._biases:
            visible = self._visible if window is None else self._visible & (self._distances < window)
            bias = kernels.mask_to_bias(visible, dtype)
            self._biases[window, group_size] = bias.repeat_interleave(group_size, dim=1)[:, None]
        return self._biases[window, group_size]


def _cut_into_tiles(paths: Sequence[SlotPath]) -> list[_Tile]:
    """Fill tiles with the step's queries, in order. A long prompt is spread over several tiles."""
    tiles = [_Tile(first_row=0)]
    for path in paths:
        for start in range(path.start, len(path.slots), MAX_TILE_QUERIES):
            slots = path.slots[: start + MAX_TILE_QUERIES]
            last_tile = tiles[-1]
            if not last_tile.has_room_for(len(slots) - start):
                tiles.append(_Tile(first_row=last_tile.first_row + last_tile.query_count))
            tiles[-1].add(slots, start)
    return tiles


def _group_by_shape(tiles: list[_Tile]) -> Iterator[list[_Tile]]:
    """Yield the tiles of each kernel call: those whose numbers of queries and keys round up to the same powers of 2."""
    buckets = defaultdict(list)
    for tile in tiles:
        query_bits = (max(tile.query_count, MAX_TILE_SEQUENCES) - 1).bit_length()
        key_bits = (max(tile.key_count, MIN_BUCKET_KEYS) - 1).bit_length()
        buckets[query_bits, key_bits].append(tile)
    for (_, key_bits), bucket in buckets.items():
        tiles_per_call = max(1, MAX_CALL_KEYS >> key_bits)
        for start in range(0, len(bucket), tiles_per_call):
            yield bucket[start : start + tiles_per_call]
