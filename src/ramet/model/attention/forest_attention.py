"""The trainer's attention over a forest of tokens, for any device.

A *forest* is a micro-batch whose sequences have been merged into trees, so that a shared prefix appears only once. Its
tokens are listed depth-first, and two arrays describe its shape: `positions[k]` is the depth of token `k`, and
`ends[k]` is the index just past its last descendant. A token attends to itself and its ancestors, so query `q` sees key
`k` exactly when `k <= q < ends[k]`.

All the tokens of an unbranched run have the same end, so the queries that see them form one slice. Attention therefore
takes one causal kernel call for each run, and the results are merged by their log-sum-exp. No key is copied, and the
cost follows the pairs that the tree holds, not the square of its tokens.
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
"""A run of more keys than this is cut into several blocks."""
MAX_MERGED_PAIRS = 128 * 128
"""Short runs share a masked block of up to this many query-key pairs, which is cheaper than a kernel call for each."""


class KeyBlock(NamedTuple):
    """The keys in [start, key_stop), with the queries in [start, query_stop) that may see them."""

    start: int
    key_stop: int
    query_stop: int
    is_unbranched: bool
    """Whether the keys belong to one run, so that a causal mask is enough."""


class KernelCall(NamedTuple):
    """The queries and keys of one call of the attention kernel."""

    queries: slice
    keys: slice
    bias: Tensor | None
    """The mask, as a bias on the scores. Without one, the call is causal."""


class ForestLayout:
    """The attention layout of one forest. It is built once, and serves every layer."""

    def __init__(self, ends: Ints, positions: Ints, device: torch.device) -> None:
        self._positions = positions
        self._key_blocks = list(_cut_into_blocks(ends))
        self._device_ends = torch.as_tensor(ends, device=device)
        self._device_positions = torch.as_tensor(positions, device=device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return one layer's attention output, in the shapes of `AttentionLayout.attend`."""
        return _ForestAttention.apply(query, key, value, params.sinks, self, params).transpose(1, 2)

    def blocks(self, window: int | None, dtype: torch.dtype) -> Iterator[KernelCall]:
        """Yield the kernel calls that together cover every visible pair, for a layer with this sliding window."""
        for start, key_stop, query_stop, is_unbranched in self._key_blocks:
            keys = slice(start, key_stop)
            key_depths = self._positions[keys]
            query_depths = self._positions[start:query_stop]
            window_hides_keys = window is not None and query_depths.max() - key_depths.min() >= window
            if window_hides_keys:
                # Leave out the queries at the end that are too deep to see any of these keys.
                within_reach = np.flatnonzero(query_depths < key_depths.max() + window)
                query_stop = start + int(within_reach[-1]) + 1
            queries = slice(start, query_stop)
            if is_unbranched and not window_hides_keys:
                yield KernelCall(queries, keys, None)
            else:
                yield KernelCall(queries, keys, kernels.mask_to_bias(self._mask(queries, keys, window), dtype))

    def _mask(self, queries: slice, keys: slice, window: int | None) -> Tensor:
        """Return [Q, K]: whether each query sees each key. Both slices start at the same token."""
        indices = torch.arange(queries.start, queries.stop, device=self._device_ends.device)
        query_indices = indices[:, None]
        key_indices = indices[: keys.stop - keys.start]
        visible = (key_indices <= query_indices) & (query_indices < self._device_ends[keys])
        if window is not None:
            visible &= self._device_positions[queries, None] - self._device_positions[keys] < window
        return visible


def _cut_into_blocks(ends: Ints) -> Iterator[KeyBlock]:
    """Cut the keys into blocks: one for each unbranched run, with long runs split and short ones merged."""
    run_boundaries = (np.flatnonzero(np.diff(ends)) + 1).tolist()
    block = None
    for run_start, run_stop in pairwise([0, *run_boundaries, len(ends)]):
        for start in range(run_start, run_stop, MAX_BLOCK_KEYS):
            key_stop = min(start + MAX_BLOCK_KEYS, run_stop)
            query_stop = int(ends[start])
            if block:
                merged = KeyBlock(block.start, key_stop, max(query_stop, block.query_stop), is_unbranched=False)
                if (merged.key_stop - merged.start) * (merged.query_stop - merged.start) <= MAX_MERGED_PAIRS:
                    block = merged
                    continue
                yield block
            block = KeyBlock(start, key_stop, query_stop, is_unbranched=True)
    if block:
        yield block


class _ForestAttention(torch.autograd.Function):
    """Attention one block of keys at a time. Only the inputs, the output and its log-sum-exp are saved for backward."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        layout: ForestLayout,
        params: AttentionParams,
    ) -> Tensor:
        _, heads, length, _ = query.shape
        out = query.new_zeros(1, length, heads, value.shape[-1], dtype=torch.float32).transpose(1, 2)
        lse = out.new_full((1, heads, length), -torch.inf)
        if sinks is not None:
            # A sink acts as a first key whose value is zero.
            lse.copy_(sinks[:, None])
        for queries, keys, bias in layout.blocks(params.window, query.dtype):
            block_out, block_lse = kernels.attend(
                query[:, :, queries], key[:, :, keys], value[:, :, keys], bias, causal=bias is None, scale=params.scale
            )
            # This is the block's share of the softmax over all the keys so far.
            block_share = (block_lse - lse[:, :, queries]).sigmoid_()
            out[:, :, queries].lerp_(block_out.float(), block_share[..., None])
            lse[:, :, queries] = torch.logaddexp(lse[:, :, queries], block_lse)
        out = out.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, out, lse)
        ctx.layout = layout
        ctx.params = params
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, out, lse = ctx.saved_tensors
        grad_query = torch.zeros_like(query, dtype=torch.float32)
        grad_key = torch.zeros_like(key, dtype=torch.float32)
        grad_value = torch.zeros_like(value, dtype=torch.float32)
        for queries, keys, bias in ctx.layout.blocks(ctx.params.window, query.dtype):
            block_grad_query, block_grad_key, block_grad_value = kernels.attend_backward(
                grad[:, :, queries],
                query[:, :, queries],
                key[:, :, keys],
                value[:, :, keys],
                out[:, :, queries],
                lse[:, :, queries],
                bias,
                causal=bias is None,
                scale=ctx.params.scale,
            )
            grad_query[:, :, queries].add_(block_grad_query)
            grad_key[:, :, keys].add_(block_grad_key)
            grad_value[:, :, keys].add_(block_grad_value)
        grad_sinks = None
        if sinks is not None:
            sink_probs = (sinks[:, None] - lse).exp()
            grad_sinks = -(sink_probs * (grad.float() * out).sum(-1)).sum((0, 2))
        dtype = query.dtype
        return grad_query.to(dtype), grad_key.to(dtype), grad_value.to(dtype), grad_sinks, None, None
