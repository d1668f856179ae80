"""Attention over a forest by FlexAttention, for GPUs. The block mask is read off the tree, with no square of tokens."""

import logging
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from ramet.model.attention.forest_attention import ForestLayout
from ramet.model.attention.interface import AttentionParams
from ramet.records import Ints

logger = logging.getLogger(__name__)

FLEX_DEVICES = ["cuda"]
"""On a CPU it has no backward pass."""
MAX_PORTABLE_TOKENS = 256
"""A forest of one block would need a kernel of its own, and gain nothing by it."""
TRIAL_TOLERANCE = 0.03
"""Relative. It is for bf16, and a wrong mask is off by about 1."""


class Backend(NamedTuple):
    name: str
    queries: int = 128
    keys: int = 128


class FlexLayout:
    def __init__(self, ends: Ints, positions: Ints, device: torch.device) -> None:
        self._ends, self._positions, self._device = ends, positions, device
        self._masks: dict[tuple[int | None, Backend], BlockMask] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rules: AttentionParams) -> Tensor:
        shape = query.shape[1], key.shape[1], query.shape[3], value.shape[3]
        long = len(self._ends) > MAX_PORTABLE_TOKENS
        if long and (backend := best_backend(query.device, query.dtype, shape, rules.sinks is not None)):
            return self.attend_on(backend, query, key, value, rules)
        return self._portable.attend(query, key, value, rules)

    @cached_property
    def _portable(self) -> ForestLayout:
        return ForestLayout(self._ends, self._positions, self._device)

    def attend_on(self, backend: Backend, query: Tensor, key: Tensor, value: Tensor, rules: AttentionParams) -> Tensor:
        if (mask := self._masks.get((rules.window, backend))) is None:
            mask = block_mask(self._ends, self._positions, rules.window, backend, self._device)
            self._masks[rules.window, backend] = mask
        options = {
            "block_mask": mask,
            "scale": rules.scale,
            "enable_gqa": True,
            "kernel_options": {"BACKEND": backend.name},
        }
        if rules.sinks is None:
            return _kernel()(query, key, value, **options).transpose(1, 2)
        out, more = _kernel()(query, key, value, return_aux=AuxRequest(lse=True), **options)
        return (out * (more.lse - rules.sinks[:, None]).sigmoid()[..., None].to(out.dtype)).transpose(1, 2)


def block_mask(ends: Ints, positions: Ints, window: int | None, backend: Backend, device: torch.device) -> BlockMask:
    """Lists each block that may hold a visible pair, and apart those in which every pair is."""
    length, reach = len(ends), window or len(ends)
    query_starts, key_starts = np.arange(0, length, backend.queries), np.arange(0, length, backend.keys)
    first, stop = query_starts[:, None], query_starts[:, None] + backend.queries
    low, high = np.minimum.reduceat, np.maximum.reduceat
    some = (key_starts < stop) & (high(ends, key_starts) > first)
    some &= low(positions, query_starts)[:, None] - high(positions, key_starts) < reach
    every = (key_starts + backend.keys <= first) & (low(ends, key_starts) >= stop)
    every &= high(positions, query_starts)[:, None] - low(positions, key_starts) < reach

    padding = 0, -length % max(backend.queries, backend.keys)  # a kernel asks about the whole of its last block
    # The window is in a tensor too: a compiled mask cannot hold a number that varies.
    arrays = ends, positions, positions + reach
    end_of, depth_of, horizon_of = (torch.as_tensor(np.pad(array, padding), device=device) for array in arrays)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < end_of[key]) & (depth_of[query] < horizon_of[key])

    lists = (
        torch.as_tensor(array[None, None], dtype=torch.int32, device=device)
        for blocks in (some & ~every, every)
        for array in (blocks.sum(1), np.argsort(~blocks, axis=1, kind="stable"))
    )
    size = backend.queries, backend.keys
    return BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=size, mask_mod=sees, seq_lengths=(length, length))  # type: ignore[misc, arg-type]


@cache
def best_backend(device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], sinks: bool) -> Backend | None:
    """The fastest that gives the right result here. `shape` is the heads of queries and keys, and their two sizes."""
    major = torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else 0
    # FlashAttention-4 is for Hopper and later, and gives the log-sum-exp no gradient.
    flash = [Backend("FLASH", queries=256 if major > 9 else 128)] if major >= 9 and not sinks else []
    for backend in [*flash, Backend("TRITON")]:
        try:
            if (error := _trial(backend, device, dtype, shape, sinks)) < TRIAL_TOLERANCE:
                logger.info("Attention runs on FlexAttention's %s backend.", backend.name)
                return backend
            logger.info("FlexAttention's %s backend is off by %.2g.", backend.name, error)
        except Exception as failure:  # a compiler's, of many kinds
            logger.info("FlexAttention's %s backend does not work: %s", backend.name, failure)
    logger.warning("FlexAttention does not work here, so attention takes a much slower path.")
    return None


def _trial(backend: Backend, device: torch.device, dtype: torch.dtype, shape: tuple[int, ...], sinks: bool) -> float:
    """The worst error against `ForestLayout`, in the output and the gradients, on a trunk with two branches."""
    heads, key_heads, size, value_size = shape
    tree = np.repeat([900, 600, 900], 300), np.array([*range(600), *range(300, 600)]), device
    generator = torch.Generator(device).manual_seed(0)
    sizes = (heads, size), (key_heads, size), (key_heads, value_size)
    states = [
        torch.randn(1, 900, *own, generator=generator, dtype=dtype, device=device).transpose(1, 2) for own in sizes
    ]
    query, key, value = (state.requires_grad_() for state in states)
    rules = AttentionParams(size**-0.5, 500, torch.ones(heads, device=device) if sinks else None)
    # The hooks keep these tensors from an activation checkpoint that may be around us.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
        outs = (
            FlexLayout(*tree).attend_on(backend, query, key, value, rules),
            ForestLayout(*tree).attend(query, key, value, rules),
        )
        ours, theirs = ([out.detach(), *torch.autograd.grad(out.float().square().sum(), states)] for out in outs)
    errors = [(one - other).float().norm() / other.float().norm() for one, other in zip(ours, theirs, strict=True)]
    return float(torch.stack(errors).max())


@cache
def _kernel() -> Any:
    """With `fullgraph`, too many variants are an error, and not a quiet fall to a kernel that holds every score."""
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
