"""Attention over a forest laid out depth-first: query `q` sees key `k` when `k <= q < ends[k]`.

The keys of an unbranched run share one end, so the queries that see them are one slice. Attention is then a causal
kernel call per run, merged by log-sum-exp: no key is copied, and no pair is computed that the tree does not hold.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ramet.model.attention import kernels
from ramet.model.attention.interface import AttentionParams
from ramet.records import Ints

MAX_BLOCK_KEYS = 512
MAX_MERGED_PAIRS = 128 * 128
"""Short runs share a masked block up to this size, where a call each would cost more than the wasted pairs."""


class Block(NamedTuple):
    """The keys in [start, stop), and the queries in [start, end) that may see them."""

    start: int
    stop: int
    end: int
    one_run: bool


class ForestLayout:
    def __init__(self, ends: Ints, positions: Ints, device: torch.device) -> None:
        self._positions = positions
        self._blocks = list(_cut_into_blocks(ends))
        self._device_ends = torch.as_tensor(ends, device=device)
        self._device_positions = torch.as_tensor(positions, device=device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: AttentionParams) -> Tensor:
        return _ForestAttention.apply(query, key, value, rules.sinks, self, rules).transpose(1, 2)

    def blocks(self, window: int | None, dtype: torch.dtype) -> Iterator[tuple[slice, slice, Tensor | None]]:
        """Queries, keys and bias of each block. A block without a bias is causal."""
        for start, stop, end, one_run in self._blocks:
            keys, depths = slice(start, stop), self._positions[start:end]
            windowed = window is not None and depths.max() - self._positions[keys].min() >= window
            if windowed:
                end = start + int(np.flatnonzero(depths < self._positions[keys].max() + window)[-1]) + 1
            queries = slice(start, end)
            if one_run and not windowed:
                yield queries, keys, None
                continue
            index = torch.arange(start, end, device=self._device_ends.device)
            visible = (index[: stop - start] <= index[:, None]) & (index[:, None] < self._device_ends[keys])
            if window is not None:
                visible &= self._device_positions[queries, None] - self._device_positions[keys] < window
            yield queries, keys, kernels.mask_to_bias(visible, dtype)


def _cut_into_blocks(ends: Ints) -> Iterator[Block]:
    block = None
    for run_start, run_stop in pairwise([0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), len(ends)]):
        for start in range(run_start, run_stop, MAX_BLOCK_KEYS):
            stop, end = min(start + MAX_BLOCK_KEYS, run_stop), int(ends[start])
            if block and (stop - block.start) * (max(end, block.end) - block.start) <= MAX_MERGED_PAIRS:
                block = Block(block.start, stop, max(end, block.end), one_run=False)
                continue
            if block:
                yield block
            block = Block(start, stop, end, one_run=True)
    if block:
        yield block


class _ForestAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        layout: ForestLayout,
        rules: AttentionParams,
    ) -> Tensor:
        _, heads, length, _ = query.shape
        out = query.new_zeros(1, length, heads, value.shape[-1], dtype=torch.float32).transpose(1, 2)
        lse = out.new_full((1, heads, length), -torch.inf)
        if sinks is not None:
            lse.copy_(sinks[:, None])
        for queries, keys, bias in layout.blocks(rules.window, query.dtype):
            block_out, block_lse = kernels.attend(
                query[:, :, queries], key[:, :, keys], value[:, :, keys], bias, bias is None, rules.scale
            )
            out[:, :, queries].lerp_(block_out.float(), (block_lse - lse[:, :, queries]).sigmoid_()[..., None])
            lse[:, :, queries] = torch.logaddexp(lse[:, :, queries], block_lse)
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, out, lse)
        ctx.layout, ctx.rules = layout, rules
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out, lse = ctx.saved_tensors
        totals = [torch.zeros_like(states, dtype=torch.float32) for states in (query, key, value)]
        for queries, keys, bias in ctx.layout.blocks(ctx.rules.window, query.dtype):
            parts = kernels.attend_backward(
                grad[:, :, queries],
                query[:, :, queries],
                key[:, :, keys],
                value[:, :, keys],
                out[:, :, queries],
                lse[:, :, queries],
                bias,
                bias is None,
                ctx.rules.scale,
            )
            for total, part, span in zip(totals, parts, (queries, keys, keys), strict=True):
                total[:, :, span].add_(part)
        grad_sinks = None
        if sinks is not None:
            grad_sinks = -((sinks[:, None] - lse).exp() * (grad.float() * out).sum(-1)).sum((0, 2))
        return *(total.to(query.dtype) for total in totals), grad_sinks, None, None
