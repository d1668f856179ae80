"""Finding the likeliest tokens of each row of probabilities, by their number or by their mass.

The sampler and the trainer both use this, so they agree on ties: among equals, the lowest ids are taken.
A CPU takes a row at a time, which stays in its cache, and never sorts a whole one. An accelerator sorts all at once.
Where the native kernel cannot be had, numpy finds exactly the same sets.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ramet.model.cpu import native

SORTING_DEVICES = frozenset({"cuda"})
_BIN_SHIFT = 18
"""Positive floats are ordered as their bits are. Without the lowest 18 bits, there are 32 bins to a power of two."""


def keep_top_k(probs: Tensor, rows: Sequence[int], sizes: Sequence[int]) -> None:
    """In those rows of `probs` [B, V], set all but the likeliest `sizes` to 0. A size is at most V."""
    if probs.device.type in SORTING_DEVICES:
        descending, ids = probs[rows].sort(descending=True, stable=True)
        _keep_first(probs, rows, descending, ids, torch.as_tensor(sizes, device=probs.device))
        return
    if native.supports_probs(probs):
        native.keep_likeliest(probs, rows, sizes, by_mass=False)
        return
    for row, size in zip(rows, sizes, strict=True):
        values = probs[row].numpy()
        dropped = len(values) - size
        # Positive floats are ordered as their bits are, and integers are partitioned faster.
        least = np.partition(values.view(np.int32), dropped).view(np.float32)[dropped]
        _keep_down_to(values, least, size)


def keep_top_p(probs: Tensor, rows: Sequence[int], shares: Sequence[float]) -> None:
    """In those rows of `probs` [B, V], set to 0 all but the fewest tokens that hold that share of the row."""
    if probs.device.type in SORTING_DEVICES:
        descending, ids = probs[rows].sort(descending=True, stable=True)
        mass = descending.cumsum(-1, dtype=torch.float64)
        wanted = mass[:, -1:] * mass.new_tensor(shares)[:, None]
        _keep_first(probs, rows, descending, ids, (mass < wanted).sum(-1) + 1)
        return
    if native.supports_probs(probs):
        native.keep_likeliest(probs, rows, shares, by_mass=True)
        return
    for row, share in zip(rows, shares, strict=True):
        values = probs[row].numpy()
        _keep_down_to(values, *_nucleus(values, share))


def _nucleus(values: NDArray[np.float32], share: float) -> tuple[np.float32, int]:
    """Return the least value that top-p keeps, and how many it keeps. Only one bin of a histogram is sorted."""
    bins = values.view(np.uint32) >> _BIN_SHIFT
    masses = np.bincount(bins, weights=values)
    mass_from_top = masses[::-1].cumsum()
    wanted = share * mass_from_top[-1]
    bins_above = np.count_nonzero(mass_from_top < wanted)
    cut_bin = len(masses) - 1 - int(bins_above)
    candidates = np.sort(values[bins == cut_bin])[::-1]
    mass = candidates.cumsum(dtype=np.float64) + (mass_from_top[bins_above - 1] if bins_above else 0.0)
    last = int(np.count_nonzero(mass[:-1] < wanted))
    return candidates[last], int(np.count_nonzero(bins > cut_bin)) + last + 1


def _keep_down_to(values: NDArray[np.float32], least: np.float32, size: int) -> None:
    kept = values >= least
    surplus = np.count_nonzero(kept) - size
    if surplus > 0:
        kept[np.flatnonzero(values == least)[-surplus:]] = False
    values *= kept


def _keep_first(probs: Tensor, rows: Sequence[int], descending: Tensor, ids: Tensor, sizes: Tensor) -> None:
    ranks = torch.arange(probs.shape[1], device=probs.device)
    descending.mul_(ranks < sizes[:, None])
    probs[rows] = torch.empty_like(descending).scatter_(1, ids, descending)
