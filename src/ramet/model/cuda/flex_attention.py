"""The trainer's attention over a forest of tokens on a GPU, by PyTorch's FlexAttention.

This computes the same as `ForestLayout`, whose module explains forests, `ends` and `positions`. FlexAttention skips the
blocks of the score matrix that a *block mask* marks as empty. The block mask is derived from the tree directly, so no
tensor with a row and a column for every token is ever built.

FlexAttention has several backends, and which of them work depends on the GPU and on what is installed. So each is first
tried on a small forest, and compared with `ForestLayout`. If none gives the right result, `ForestLayout` is used.
"""

import logging
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ramet.model.attention.forest_attention import ForestLayout
from ramet.model.attention.interface import AttentionParams
from ramet.records import Ints

logger = logging.getLogger(__name__)

FLEX_DEVICES = ["cuda"]
"""The types of device on which the trainer uses FlexAttention. On a CPU it has no backward pass."""
MAX_PORTABLE_TOKENS = 256
"""A forest of up to this many tokens uses `ForestLayout`.

Such a forest may fit in one block of the mask. FlexAttention would compile a separate kernel for it, and gain nothing.
"""
TRIAL_TOLERANCE = 0.03
"""The relative error up to which a backend counts as right. It allows for bf16, and a wrong mask is off by about 1."""


class Backend(NamedTuple):
    """A backend of FlexAttention, with the numbers of queries and keys in one block of its mask."""

    name: str
    queries: int = 128
    keys: int = 128


class HeadShape(NamedTuple):
    """The numbers and sizes of an attention layer's heads."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int


class FlexLayout:
    """The attention layout of one forest. It builds a block mask for each sliding window, which the layers share."""

    def __init__(self, ends: Ints, positions: Ints, device: torch.device) -> None:
        self._ends = ends
        self._positions = positions
        self._device = device
        self._masks: dict[tuple[int | None, Backend], BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return one layer's attention output, in the shapes of `AttentionLayout.attend`."""
        if len(self._ends) > MAX_PORTABLE_TOKENS:
            shape = HeadShape(query.shape[1], key.shape[1], query.shape[3], value.shape[3])
            backend = best_backend(query.device, query.dtype, shape, params.sinks is not None)
            if backend:
                return self.attend_on(backend, query, key, value, params)
        return self._portable.attend(query, key, value, params)

    def attend_on(self, backend: Backend, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        """Return one layer's attention output, computed by the given backend."""
        mask_key = (params.window, backend)
        if mask_key not in self._masks:
            self._masks[mask_key] = block_mask(self._ends, self._positions, params.window, backend, self._device)
        options = {
            "block_mask": self._masks[mask_key],
            "scale": params.scale,
            "enable_gqa": True,
            "kernel_options": {"BACKEND": backend.name},
        }
        if params.sinks is None:
            return _kernel()(query, key, value, **options).transpose(1, 2)
        # A sink takes its part of the softmax and adds no value, so the output shrinks to the part that the keys keep.
        out, aux = _kernel()(query, key, value, return_aux=AuxRequest(lse=True), **options)
        keys_share = (aux.lse - params.sinks[:, None]).sigmoid()
        return (out * keys_share[..., None].to(out.dtype)).transpose(1, 2)

    @cached_property
    def _portable(self) -> ForestLayout:
        return ForestLayout(self._ends, self._positions, self._device)


def block_mask(ends: Ints, positions: Ints, window: int | None, backend: Backend, device: torch.device) -> BlockMask:
    """Build FlexAttention's block mask for a forest."""
    length = len(ends)
    reach = window or length
    partial_blocks, full_blocks = _classify_blocks(ends, positions, reach, backend)

    # A kernel evaluates the mask over the whole of its last block, so the arrays are padded to whole blocks.
    padding = -length % max(backend.queries, backend.keys)

    def padded(array: Ints) -> Tensor:
        return torch.as_tensor(np.pad(array, (0, padding)), device=device)

    end_of = padded(ends)
    depth_of = padded(positions)
    # The window goes into a tensor too, because a compiled mask cannot capture a number that varies.
    depth_limit_of = padded(positions + reach)

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < end_of[key]) & (depth_of[query] < depth_limit_of[key])

    return BlockMask.from_kv_blocks(
        *_counts_and_indices(partial_blocks, device),
        *_counts_and_indices(full_blocks, device),
        BLOCK_SIZE=(backend.queries, backend.keys),
        mask_mod=is_visible,
        seq_lengths=(length, length),
    )


def _classify_blocks(
    ends: Ints, positions: Ints, reach: int, backend: Backend
) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the partial and the full blocks of the score matrix, each as [query blocks, key blocks].

    In a full block, every query sees every key. In a partial block some may, and the kernel must evaluate the mask.
    `reach` is the sliding window, or the number of tokens if there is no window.
    """
    query_starts = np.arange(0, len(ends), backend.queries)
    key_starts = np.arange(0, len(ends), backend.keys)
    first_query = query_starts[:, None]
    query_stop = first_query + backend.queries
    block_min = np.minimum.reduceat
    block_max = np.maximum.reduceat

    any_visible = (key_starts < query_stop) & (block_max(ends, key_starts) > first_query)
    any_visible &= block_min(positions, query_starts)[:, None] - block_max(positions, key_starts) < reach
    all_visible = (key_starts + backend.keys <= first_query) & (block_min(ends, key_starts) >= query_stop)
    all_visible &= block_max(positions, query_starts)[:, None] - block_min(positions, key_starts) < reach
    return any_visible & ~all_visible, all_visible


def _counts_and_indices(blocks: NDArray[np.bool_], device: torch.device) -> tuple[Tensor, Tensor]:
    """Return marked blocks as `BlockMask` takes them: their number in each row, and their columns, listed first."""
    counts = blocks.sum(1)
    indices = np.argsort(~blocks, axis=1, kind="stable")
    return (
        torch.as_tensor(counts[None, None], dtype=torch.int32, device=device),
        torch.as_tensor(indices[None, None], dtype=torch.int32, device=device),
    )


@cache
def best_backend(device: torch.device, dtype: torch.dtype, shape: HeadShape, has_sinks: bool) -> Backend | None:
    """Return the fastest backend that gives the right result on this device, or None if none does."""
    candidates = [Backend("TRITON")]
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    # FlashAttention-4 needs Hopper or later. It gives the log-sum-exp no gradient, which sinks would need.
    if major >= 9 and not has_sinks:
        candidates.insert(0, Backend("FLASH", queries=256 if major > 9 else 128))
    for backend in candidates:
        try:
            error = _trial_error(backend, device, dtype, shape, has_sinks)
        except Exception as failure:  # Compilers raise errors of many kinds.
            logger.info("FlexAttention's %s backend does not work: %s", backend.name, failure)
            continue
        if error < TRIAL_TOLERANCE:
            logger.info("Attention runs on FlexAttention's %s backend.", backend.name)
            return backend
        logger.info("FlexAttention's %s backend is not used, since its relative error is %.2g.", backend.name, error)
    logger.warning("FlexAttention does not work here, so attention takes a much slower path.")
    return None


def _trial_error(
    backend: Backend, device: torch.device, dtype: torch.dtype, shape: HeadShape, has_sinks: bool
) -> float:
    """Return a backend's largest relative error against `ForestLayout`, over the output and the three gradients."""
    heads, kv_heads, head_dim, value_dim = shape
    # The forest is a trunk of 300 tokens, with two branches of 300 tokens each.
    ends = np.repeat([900, 600, 900], 300)
    positions = np.array([*range(600), *range(300, 600)])
    generator = torch.Generator(device).manual_seed(0)

    def random_states(count: int, size: int) -> Tensor:
        states = torch.randn(1, len(ends), count, size, generator=generator, dtype=dtype, device=device)
        return states.transpose(1, 2).requires_grad_()

    query = random_states(heads, head_dim)
    key = random_states(kv_heads, head_dim)
    value = random_states(kv_heads, value_dim)
    sinks = torch.ones(heads, device=device) if has_sinks else None
    params = AttentionParams(head_dim**-0.5, window=500, sinks=sinks)

    def with_gradients(out: Tensor) -> list[Tensor]:
        return [out.detach(), *torch.autograd.grad(out.float().square().sum(), [query, key, value])]

    # The trial may run inside an activation checkpoint. These hooks keep its tensors away from that checkpoint.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        actual = with_gradients(FlexLayout(ends, positions, device).attend_on(backend, query, key, value, params))
        expected = with_gradients(ForestLayout(ends, positions, device).attend(query, key, value, params))
    errors = [
        (result - reference).float().norm() / reference.float().norm()
        for result, reference in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).max())


@cache
def _kernel() -> Any:
    """Return the compiled `flex_attention`.

    With `fullgraph`, too many recompilations are an error. Without it, PyTorch would silently fall back to a kernel
    that holds every score in memory.
    """
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
