"""Attention over the KV cache by PyTorch's kernels, for prompts and for wherever the native kernel does not run.

Queries are cut into tiles of relatives. A tile reads the union of its members' paths, so a shared prefix is read once
per tile and not once per request. Tiles of similar shape go through the kernel together.

The KV cache's tensors, and the attention of a step's new tokens over them.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ramet.model.attention import kernels
from ramet.model.attention.interface import AttentionParams
from ramet.model.cpu import native
from ramet.records import Ints

MAX_TILE_PATHS = 8
"""Each query also scores the other paths' keys, for nothing. At this many, reading the keys still costs as much."""
MAX_TILE_QUERIES = 256
MAX_CALL_KEYS = 2**16


class Tiles:
    def __init__(self, spans: Sequence[tuple[Ints, int]], device: torch.device) -> None:
        batches = list(_similar_tiles(_cut_into_tiles(spans)))
        self._calls = [_Call(tiles, device) for tiles in batches]
        rows = np.concatenate([np.arange(t.first_row, t.first_row + t.query_count) for ts in batches for t in ts])
        outputs = np.flatnonzero(np.concatenate([call.real for call in self._calls]))
        self._output_of_row = torch.as_tensor(outputs[rows.argsort()], device=device)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, rules: AttentionParams) -> Tensor:
        outs = [call.attend(query, keys, values, rules) for call in self._calls]
        return (torch.cat(outs) if len(outs) > 1 else outs[0]).index_select(0, self._output_of_row)


@dataclass
class _Tile:
    first_row: int
    key_slots: list[Ints] = field(default_factory=list)
    key_positions: list[Ints] = field(default_factory=list)
    key_count: int = 0
    members: list[tuple[Ints, int]] = field(default_factory=list)
    """Each path as indices into the tile's keys, with the position of its first query."""
    query_count: int = 0
    last_path: Ints = field(default_factory=lambda: np.empty(0, np.int64))

    def add(self, path: Ints, start: int) -> None:
        overlap = min(len(path), len(self.last_path))
        shared = int((path[:overlap] == self.last_path[:overlap]).sum())  # paths that have parted never meet again
        own = np.arange(self.key_count, self.key_count + len(path) - shared)
        self.members.append((np.concatenate([self.members[-1][0][:shared], own]) if shared else own, start))
        self.key_slots.append(path[shared:])
        self.key_positions.append(np.arange(shared, len(path)))
        self.key_count += len(own)
        self.query_count += len(path) - start
        self.last_path = path


class _Call:
    """T tiles, padded to Q queries and K keys."""

    def __init__(self, tiles: list[_Tile], device: torch.device) -> None:
        count, queries, keys = len(tiles), max(t.query_count for t in tiles), max(t.key_count for t in tiles)
        # Padding repeats a slot in use: an unwritten one may hold NaN, which no bias hides.
        slots = np.full((count, keys), tiles[0].key_slots[0][0])
        rows, real = np.zeros((count, queries), np.int64), np.zeros((count, queries), bool)
        query_positions, key_positions = np.zeros((count, queries), np.int64), np.zeros((count, keys), np.int64)
        on_path = np.zeros((count, queries, keys), bool)
        for number, tile in enumerate(tiles):
            slots[number, : tile.key_count] = np.concatenate(tile.key_slots)
            key_positions[number, : tile.key_count] = np.concatenate(tile.key_positions)
            rows[number, : tile.query_count] = np.arange(tile.first_row, tile.first_row + tile.query_count)
            real[number, : tile.query_count] = True
            filled = 0
            for path, start in tile.members:
                span = slice(filled, filled := filled + len(path) - start)
                on_path[number, span][:, path] = True
                query_positions[number, span] = np.arange(start, len(path))
        self.shape = count, queries, keys
        self.slots, self.rows = (torch.as_tensor(array.ravel(), device=device) for array in (slots, rows))
        self.real = real.ravel()
        self._distances = torch.as_tensor(query_positions, device=device)[:, :, None] - torch.as_tensor(
            key_positions, device=device
        ).unsqueeze(1)
        self._visible = torch.as_tensor(on_path, device=device) & (self._distances >= 0)
        self._biases: dict[tuple[int | None, int], Tensor] = {}

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, rules: AttentionParams) -> Tensor:
        """query [N, H, D] -> [T * Q, H, D]"""
        count, queries, length = self.shape
        kv_heads = keys.shape[1]
        fold = query.shape[1] // kv_heads
        # The heads that share a key head become more queries of it: [T, H_kv, Q * fold, D].
        query = query.index_select(0, self.rows).view(count, queries, kv_heads, fold, -1).transpose(1, 2).flatten(2, 3)
        key, value = (
            part.index_select(0, self.slots).view(count, length, kv_heads, -1).transpose(1, 2)
            for part in (keys, values)
        )
        out, lse = kernels.attend(query, key, value, self._bias(rules.window, fold, query.dtype), False, rules.scale)
        out = out.unflatten(2, (queries, fold))
        if rules.sinks is not None:
            kept = (lse.unflatten(2, (queries, fold)) - rules.sinks.view(kv_heads, 1, fold)).sigmoid()
            out = out * kept[..., None].to(out.dtype)
        return out.transpose(1, 2).reshape(count * queries, kv_heads * fold, -1)

    def _bias(self, window: int | None, fold: int, dtype: torch.dtype) -> Tensor:
        if (window, fold) not in self._biases:
            visible = self._visible if window is None else self._visible & (self._distances < window)
            self._biases[window, fold] = kernels.mask_to_bias(visible, dtype).repeat_interleave(fold, dim=1)[:, None]
        return self._biases[window, fold]


def _cut_into_tiles(spans: Sequence[tuple[Ints, int]]) -> list[_Tile]:
    tiles = [_Tile(0)]
    for path, first in spans:
        for start in range(first, len(path), MAX_TILE_QUERIES):
            piece, tile = path[: start + MAX_TILE_QUERIES], tiles[-1]
            if len(tile.members) == MAX_TILE_PATHS or tile.query_count + len(piece) - start > MAX_TILE_QUERIES:
                tiles.append(_Tile(tile.first_row + tile.query_count))
            tiles[-1].add(piece, start)
    return tiles


def _similar_tiles(tiles: list[_Tile]) -> Iterator[list[_Tile]]:
    by_shape = defaultdict(list)
    for tile in tiles:
        queries, keys = max(tile.query_count, MAX_TILE_PATHS), max(tile.key_count, 256)
        by_shape[(queries - 1).bit_length(), (keys - 1).bit_length()].append(tile)
    for (_, key_bits), similar in by_shape.items():
        size = max(1, MAX_CALL_KEYS >> key_bits)
        yield from (similar[start : start + size] for start in range(0, len(similar), size))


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

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: AttentionParams) -> Tensor:
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        keys, values = self._store.layer(next(self._layer_numbers), key, value)
        keys.index_copy_(0, self._new_slots, key)
        values.index_copy_(0, self._new_slots, value)
        if self.decodes and rules.sinks is None and keys.shape == values.shape and native.supports(keys):
            return native.attend(query, native.LayerCache(keys, values, *self._paths), rules.scale, rules.window)[None]
        return self._tiles.attend(query, keys, values, rules)[None]

    def next_layer(self, key_heads: int, width: int) -> native.LayerCache:
        """In place of `attend`, for a fused block, which writes and attends by itself."""
        like = torch.empty(0, key_heads, width)
        return native.LayerCache(*self._store.layer(next(self._layer_numbers), like, like), *self._paths)

    @cached_property
    def _paths(self) -> tuple[Tensor, Tensor]:
        """Their slots one after another, and their bounds."""
        paths = [path for path, _ in self._spans]
        return torch.as_tensor(np.concatenate(paths)), torch.as_tensor(np.cumsum([0, *map(len, paths)]))

    @cached_property
    def _tiles(self) -> Tiles:
        return Tiles(self._spans, self._device)
