"""Sampling masks: the set of tokens that top-p and top-k allowed when one token was sampled.

The trainer normalises a sampled token's probability over the same set as the sampler did. A mask is stored in a form
whose size does not grow with the vocabulary. It is an array of int32, in one of three forms:

- *Empty*, which stands for the whole vocabulary.
- *Listed*: the allowed ids, in ascending order.
- *Counted*: `[-size, token]`, which stands for the sampled token and the `size - 1` likeliest others. The trainer finds
  those among its own logits. Among equal logits it takes the lowest ids, as the sampler does.

The counted form stores a size because that is robust to rounding, and a probability threshold would not be. If no logit
differs by more than ε between the sampler and the trainer, then neither does the k-th largest, nor the logarithm of the
set's mass. Two tokens that swap places at the cut are about equally likely, so the swap changes little. With a
threshold, the set would gain or lose the whole mass of each token that lies on it.
"""

from array import array
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

SamplingMask: TypeAlias = "array[int] | NDArray[np.int32]"
"""The sampler makes Python arrays. Small numpy arrays come from malloc, where they would settle between the freed
blocks of logits and prevent their reuse. With one for each token, that wasted 2 GB in 128 decoding steps."""

MAX_LISTED = 100
"""A larger set is counted. A list of this size still fits Python's own allocator, which serves up to 512 bytes."""


def listed(ascending_ids: NDArray[np.intp]) -> SamplingMask:
    """Return the mask that allows exactly these ids."""
    return array("i", ascending_ids.astype(np.int32).tobytes())


def counted(size: int, token: int) -> SamplingMask:
    """Return the mask that allows the sampled `token` and the `size - 1` likeliest others."""
    return array("i", [-size, token])


def is_counted(mask: SamplingMask) -> bool:
    """Return whether the mask has the form `[-size, token]`."""
    return len(mask) > 0 and bool(mask[0] < 0)


def size_and_token(mask: SamplingMask) -> tuple[int, int]:
    """Return the size and the sampled token of a counted mask."""
    return -int(mask[0]), int(mask[1])


def from_json(numbers: list[int], token: int) -> SamplingMask:
    """Read the entry of a server's `sampling_mask` that belongs to the sampled `token`.

    vLLM lists every id, in any order. ramet's server may send the counted form, which sorting leaves as it is.
    """
    if len(numbers) > MAX_LISTED:
        return counted(len(numbers), token)
    return array("i", sorted(numbers))
