"""The decoding kernels of `native.c`, for x86 processors. Each has a slower twin in PyTorch, for everywhere else.

They are compiled when a process first needs them, which takes under a second: so the wheel stays pure Python, and no
cached build can be stale. They run on PyTorch's own OpenMP threads.
"""

import ctypes
import logging
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from ramet.errors import first_line

logger = logging.getLogger(__name__)

TARGETS = {"AVX2": "-mavx2 -mfma -DLANES=8", "AVX512": "-mavx512f -mfma -DLANES=16"}
BLOCK = 16
"""Rows are multiplied in blocks of this many, and widths must be multiples of it."""
MIN_WIDTH = 64
"""A toy model would not repay the compiler's time."""
MAX_ROWS = 128
MAX_INPUT = 2**17
"""Of more than one block. Past either limit, the libraries' tiling is worth more than our prefetching."""
COMPILER = "gcc"
"""Its OpenMP is PyTorch's. Another compiler's would start a second team of threads."""
COMPILE_SECONDS = 60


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
    pointer, size, real = ctypes.c_void_p, ctypes.c_int64, ctypes.c_float
    kernels.linear.argtypes = [pointer] * 4 + [size] * 4
    kernels.rms_norm.argtypes = [pointer] * 3 + [size] * 2 + [real]
    kernels.attend.argtypes = [pointer] * 6 + [size] * 6 + [real]
    return kernels


def takes(tensor: Tensor) -> bool:
    """Whether the kernels can work on rows like this one's."""
    width = tensor.shape[-1]
    return (
        tensor.is_cpu and tensor.dtype == torch.float32 and width >= MIN_WIDTH and not width % BLOCK and bool(library())
    )


def has_few_rows(input: Tensor) -> bool:
    size, width = input.numel(), input.shape[-1]
    return size <= max(BLOCK * width, min(MAX_ROWS * width, MAX_INPUT))


def linear(input: Tensor, weight: Tensor) -> Tensor:
    """input [..., width], weight [features, width]"""
    (features, width), input, kernels = weight.shape, input.contiguous(), library()
    assert kernels and input.shape[-1] == width and features >= BLOCK
    rows = input.numel() // width
    out, columns = input.new_empty(*input.shape[:-1], features), input.new_empty(rows + BLOCK, width)
    kernels.linear(*_pointers(input, weight, out, columns), rows, features, width, torch.get_num_threads())
    return out


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    (width,), hidden, kernels = weight.shape, hidden.contiguous(), library()
    assert kernels and hidden.shape[-1] == width
    out = torch.empty_like(hidden)
    kernels.rms_norm(*_pointers(hidden, weight, out), hidden.numel() // width, width, eps)
    return out


def attend(
    query: Tensor, keys: Tensor, values: Tensor, slots: Tensor, bounds: Tensor, scale: float, window: int | None
) -> Tensor:
    """query [N, H, D], keys and values [capacity, H_kv, D]. Query n sees `slots[bounds[n] : bounds[n + 1]]`."""
    (rows, heads, width), key_heads, query, kernels = query.shape, keys.shape[1], query.contiguous(), library()
    assert kernels and keys.shape == values.shape and keys.shape[2] == width and bounds.shape == (rows + 1,)
    assert slots.dtype == bounds.dtype == torch.int64
    out = torch.empty_like(query)
    sizes = rows, key_heads, heads // key_heads, width, window or sys.maxsize, torch.get_num_threads()
    kernels.attend(*_pointers(query, keys, values, out), slots.data_ptr(), bounds.data_ptr(), *sizes, scale)
    return out


def _pointers(*tensors: Tensor) -> list[int]:
    for tensor in tensors:
        assert tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
    return [tensor.data_ptr() for tensor in tensors]
