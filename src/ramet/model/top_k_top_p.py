"""Top-k and top-p (nucleus) truncation of rows of probabilities, in place.

The sampler and the trainer both use these functions, so they break ties alike: among tokens of equal probability, the
lowest ids are kept.

There are three implementations. A GPU sorts all the rows at once. A CPU takes one row at a time, which stays in its
cache, and never sorts a whole row. It uses ramet's C kernel if that is available, and otherwise numpy, which keeps
exactly the same tokens. Both use the fact that positive floats are ordered like their bits, read as integers.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ramet.model.cpu import native

SORTING_DEVICES = frozenset({"cuda"})
"""The types of device on which whole rows are sorted."""
_BIN_SHIFT = 18
"""A float without its lowest 18 bits is the index of a histogram bin. There are 32 bins for each power of two."""


def keep_top_k(probs: Tensor, rows: Sequence[int], sizes: Sequence[int]) -> None:
    """In the given rows of `probs` [batch, vocabulary], set all but the `size` likeliest tokens to 0.

    `sizes` has an entry for each of `rows`, and none may exceed the vocabulary.
    """
    if probs.device.type in SORTING_DEVICES:
        sorted_probs, ids = probs[rows].sort(descending=True, stable=True)
        _keep_first(probs, rows, sorted_probs, ids, torch.as_tensor(sizes, device=probs.device))
    elif native.supports_probs(probs):
        native.keep_likeliest(probs, rows, sizes, by_mass=False)
    else:
        for row, size in zip(rows, sizes, strict=True):
            values = probs[row].numpy()
            dropped = len(values) - size
            # Integers are partitioned faster than floats.
            cutoff = np.partition(values.view(np.int32), dropped).view(np.float32)[dropped]
            _keep_down_to(values, cutoff, size)


def keep_top_p(probs: Tensor, rows: Sequence[int], shares: Sequence[float]) -> None:
    """In the given rows of `probs` [batch, vocabulary], keep the fewest tokens that hold a `share` of the row's mass.

    All other tokens are set to 0. `shares` has an entry for each of `rows`.
    """
    if probs.device.type in SORTING_DEVICES:
        sorted_probs, ids = probs[rows].sort(descending=True, stable=True)
        cumulative = sorted_probs.cumsum(-1, dtype=torch.float64)
        wanted_mass = cumulative[:, -1:] * cumulative.new_tensor(shares)[:, None]
        sizes = (cumulative < wanted_mass).sum(-1) + 1
        _keep_first(probs, rows, sorted_probs, ids, sizes)
    elif native.supports_probs(probs):
        native.keep_likeliest(probs, rows, shares, by_mass=True)
    else:
        for row, share in zip(rows, shares, strict=True):
            values = probs[row].numpy()
            cutoff, size = _find_nucleus(values, share)
            _keep_down_to(values, cutoff, size)


def _find_nucleus(values: NDArray[np.float32], share: float) -> tuple[np.float32, int]:
    """Return the smallest value that top-p keeps, and how many values it keeps.

    A histogram of the mass shows in which bin the cutoff lies, and only the values in that bin are sorted.
    """
    bins = values.view(np.uint32) >> _BIN_SHIFT
    bin_masses = np.bincount(bins, weights=values)
    mass_from_top = bin_masses[::-1].cumsum()
    wanted_mass = share * mass_from_top[-1]
    bins_above = int(np.count_nonzero(mass_from_top < wanted_mass))
    cutoff_bin = len(bin_masses) - 1 - bins_above
    mass_above = mass_from_top[bins_above - 1] if bins_above else 0.0
    count_above = int(np.count_nonzero(bins > cutoff_bin))

    candidates = np.sort(values[bins == cutoff_bin])[::-1]
    cumulative = candidates.cumsum(dtype=np.float64) + mass_above
    last = int(np.count_nonzero(cumulative[:-1] < wanted_mass))
    return candidates[last], count_above + last + 1


def _keep_down_to(values: NDArray[np.float32], cutoff: np.float32, size: int) -> None:
    """Zero the values below `cutoff`, and as many of the last ones that equal it as it takes to leave `size`."""
    keep = values >= cutoff
    surplus = np.count_nonzero(keep) - size
    if surplus > 0:
        keep[np.flatnonzero(values == cutoff)[-surplus:]] = False
    values *= keep


def _keep_first(probs: Tensor, rows: Sequence[int], sorted_probs: Tensor, ids: Tensor, sizes: Tensor) -> None:
    """Zero all but the first `sizes` values of the sorted rows, and write them back to `probs` in their own order."""
    ranks = torch.arange(probs.shape[1], device=probs.device)
    sorted_probs.mul_(ranks < sizes[:, None])
    probs[rows] = torch.empty_like(sorted_probs).scatter_(1, ids, sorted_probs)
