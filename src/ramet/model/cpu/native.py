"""The decoding kernels of `native.c`, for x86 processors. Each has a slower twin in PyTorch, for everywhere else.

They are compiled when a process first needs them, which takes under a second: so the wheel stays pure Python, and no
cached build can be stale. They run on PyTorch's own OpenMP threads.
"""

import ctypes
import logging
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ramet.errors import first_line

logger = logging.getLogger(__name__)

TARGETS = {"AVX2": "-mavx2 -mfma -DLANES=8", "AVX512": "-mavx512f -mfma -DLANES=16"}
BLOCK = 16
"""Rows are multiplied in blocks of this many, and widths must be multiples of it."""
MIN_WIDTH = 64
"""A toy model would not repay the compiler's time."""
MIN_VOCABULARY = 4096
"""Nor would a toy vocabulary."""
MAX_ROWS = 128
MAX_INPUT = 2**17
"""Of more than one block. Past either limit, the libraries' tiling is worth more than our prefetching."""
COMPILER = "gcc"
"""Its OpenMP is PyTorch's. Another compiler's would start a second team of threads."""
COMPILE_SECONDS = 60
NO_WINDOW = sys.maxsize

_POINTER, _SIZE, _REAL = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float


class Linear(ctypes.Structure):
    """This and the next two mirror the structs of `native.c`. They do not keep their tensors alive."""

    _fields_ = ("weight", _POINTER), ("bias", _POINTER), ("features", _SIZE), ("width", _SIZE)

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> Self:
        assert len(weight) >= BLOCK and (bias is None or bias.shape == weight.shape[:1])
        return cls(*_pointers(weight), None if bias is None else _pointers(bias)[0], *weight.shape)


class Norm(ctypes.Structure):
    _fields_ = ("weight", _POINTER), ("eps", _REAL)

    @classmethod
    def of(cls, weight: Tensor, eps: float) -> Self:
        return cls(*_pointers(weight), eps)


class Block(ctypes.Structure):
    _fields_ = (
        *((name, Linear) for name in ("query_key_value", "mix", "gate_up", "down")),
        *((name, Norm) for name in ("before_attention", "of_query", "of_key", "before_mlp")),
        *((name, _SIZE) for name in ("key_heads", "fold", "head_width", "window")),
        ("scale", _REAL),
    )


class LayerCache(NamedTuple):
    """One layer's. Row n sees `slots[bounds[n] : bounds[n + 1]]`."""

    keys: Tensor  # [capacity, H_kv, D]
    values: Tensor  # [capacity, H_kv, D]
    slots: Tensor
    bounds: Tensor

    def pointers(self, rows: int, key_heads: int, width: int) -> list[int]:
        assert self.keys.shape == self.values.shape and self.keys.shape[1:] == (key_heads, width)
        assert self.slots.dtype == self.bounds.dtype == torch.int64 and self.bounds.shape == (rows + 1,)
        return [*_pointers(self.keys, self.values), self.slots.data_ptr(), self.bounds.data_ptr()]


@cache
def library() -> ctypes.CDLL | None:
    if sys.platform != "linux" or (target := TARGETS.get(torch.backends.cpu.get_cpu_capability())) is None:
        return None
    try:
        return build(target)
    except (OSError, subprocess.SubprocessError) as error:
        why = first_line(getattr(error, "stderr", None) or error)
        logger.warning("Sampling would be faster with gcc installed. The kernels did not compile: %s", why)
        return None


def build(target: str) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        flags, built = f"{target} -O2 -ffp-contract=fast -fopenmp -shared -fPIC".split(), f"{folder}/native.so"
        command = [COMPILER, *flags, str(Path(__file__).with_suffix(".c"))]
        subprocess.run(
            [*command, "-o", built, "-lmvec", "-lm"],
            check=True,
            capture_output=True,
            text=True,
            timeout=COMPILE_SECONDS,
        )
        kernels = ctypes.CDLL(built)
    kernels.linear.argtypes = [ctypes.POINTER(Linear)] + [_POINTER] * 3 + [_SIZE] * 2
    kernels.rms_norm.argtypes = [_POINTER] * 3 + [_SIZE] * 2 + [_REAL]
    kernels.attend.argtypes = [_POINTER] * 6 + [_SIZE] * 6 + [_REAL]
    kernels.decode_block.argtypes = [ctypes.POINTER(Block)] + [_POINTER] * 9 + [_SIZE] * 3
    kernels.keep_likeliest.argtypes = [_POINTER] * 4 + [_SIZE] * 4
    return kernels


def supports(tensor: Tensor) -> bool:
    """Whether the kernels can work on rows like this one's."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and supports_width(tensor.shape[-1]) and bool(library())


def supports_probs(probs: Tensor) -> bool:
    """Whether `keep_likeliest` can work on these."""
    in_place = probs.is_cpu and probs.dtype == torch.float32 and probs.is_contiguous()
    return in_place and probs.shape[1] >= MIN_VOCABULARY and bool(library())


def supports_width(width: int) -> bool:
    return width >= MIN_WIDTH and not width % BLOCK


def max_rows(width: int) -> int:
    return max(BLOCK, min(MAX_ROWS, MAX_INPUT // width))


def has_few_rows(input: Tensor) -> bool:
    return input.numel() <= (width := input.shape[-1]) * max_rows(width)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """input [..., width], weight [features, width]"""
    (features, width), input, kernels = weight.shape, input.contiguous(), library()
    assert kernels and input.shape[-1] == width
    rows = input.numel() // width
    out, columns = input.new_empty(*input.shape[:-1], features), input.new_empty(rows + BLOCK, width)
    kernels.linear(Linear.of(weight, bias), *_pointers(input, out, columns), rows, torch.get_num_threads())
    return out


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    (width,), hidden, kernels = weight.shape, hidden.contiguous(), library()
    assert kernels and hidden.shape[-1] == width
    out = torch.empty_like(hidden)
    kernels.rms_norm(*_pointers(hidden, weight, out), hidden.numel() // width, width, eps)
    return out


def attend(query: Tensor, cache: LayerCache, scale: float, window: int | None) -> Tensor:
    """query [N, H, D]"""
    (rows, heads, width), key_heads, query, kernels = query.shape, cache.keys.shape[1], query.contiguous(), library()
    assert kernels
    out = torch.empty_like(query)
    sizes = rows, key_heads, heads // key_heads, width, window or NO_WINDOW, torch.get_num_threads()
    kernels.attend(*_pointers(query, out), *cache.pointers(rows, key_heads, width), *sizes, scale)
    return out


def decode_block(block: Block, hidden: Tensor, cos: Tensor, sin: Tensor, cache: LayerCache) -> Tensor:
    """hidden [1, N, width], cos and sin [1, N, D]. It writes each row's key and value to that row's last slot."""
    (_, rows, width), kernels = hidden.shape, library()
    assert kernels and width == block.mix.features and cos.shape == sin.shape == (1, rows, block.head_width)
    part = (rows + BLOCK) * max(width, block.query_key_value.features, block.gate_up.features)
    out, room = hidden.new_empty(hidden.shape), hidden.new_empty(3, part)
    tensors = hidden.contiguous(), cos.contiguous(), sin.contiguous(), out, room
    paths = cache.pointers(rows, block.key_heads, block.head_width)
    kernels.decode_block(block, *_pointers(*tensors), *paths, rows, part, torch.get_num_threads())
    return out


def keep_likeliest(probs: Tensor, rows: Sequence[int], amounts: Sequence[float], *, by_mass: bool) -> None:
    """In those rows of `probs` [B, V], set all but the likeliest to 0. An amount is a share of the mass, or a size."""
    kernels = library()
    count = len(rows)
    assert kernels and len(amounts) == count and all(0 <= row < len(probs) for row in rows)
    width = probs.shape[1]
    threads = torch.get_num_threads()
    room = probs.new_empty(threads, width, dtype=torch.int32)
    arrays = (_SIZE * count)(*rows), (ctypes.c_double * count)(*amounts)
    kernels.keep_likeliest(*_pointers(probs), *arrays, room.data_ptr(), count, width, by_mass, threads)


def _pointers(*tensors: Tensor) -> list[int]:
    for tensor in tensors:
        assert tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
    return [tensor.data_ptr() for tensor in tensors]
