"""Python bindings for the C kernels in `native.c`, which speed up decoding on x86 Linux.

Callers first ask `supports`, `supports_probs` and `has_few_rows`, and otherwise fall back to PyTorch or numpy. The C
code checks nothing, so the functions here assert the dtype, shape and contiguity of what they pass to it.

The kernels are compiled when a process first needs them, which takes under a second. That keeps the wheel pure Python,
and leaves no cached build that could go stale. They run on PyTorch's own OpenMP threads.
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

COMPILER = "gcc"
"""PyTorch uses gcc's OpenMP runtime. With another compiler's, the kernels would start a second pool of threads."""
COMPILE_SECONDS = 60
TARGETS = {"AVX2": "-mavx2 -mfma -DLANES=8", "AVX512": "-mavx512f -mfma -DLANES=16"}
"""The compiler's flags for each instruction set, under PyTorch's name for it."""

BLOCK = 16
"""The kernels multiply rows in blocks of this many, and the width of a row must be a multiple of it."""
MIN_WIDTH = 64
"""Narrower rows belong to a toy model, which would not repay the time to compile."""
MIN_VOCABULARY = 4096
"""With a smaller vocabulary, top-k and top-p stay in numpy, since the kernel would not repay the time to compile."""
MAX_ROWS = 128
"""With more rows than this, the matmul libraries' tiling gains more than these kernels' prefetching."""
MAX_INPUT = 2**17
"""An input of more numbers than this goes to the matmul libraries too, unless it has at most `BLOCK` rows."""
NO_WINDOW = sys.maxsize
"""The sliding window that stands for full attention."""

_POINTER = ctypes.c_void_p
_INT64 = ctypes.c_int64
_FLOAT = ctypes.c_float


class Linear(ctypes.Structure):
    """The struct `Linear` of `native.c`. It points to its tensors, and does not keep them alive."""

    _fields_ = (("weight", _POINTER), ("bias", _POINTER), ("features", _INT64), ("width", _INT64))

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None) -> Self:
        """Describe a layer with a weight [features, width] and an optional bias [features]."""
        assert len(weight) >= BLOCK
        assert bias is None or bias.shape == weight.shape[:1]
        return cls(_pointer(weight), None if bias is None else _pointer(bias), *weight.shape)


class Norm(ctypes.Structure):
    """The struct `Norm` of `native.c`. It does not keep its weight alive. `Norm()` stands for no norm."""

    _fields_ = (("weight", _POINTER), ("eps", _FLOAT))

    @classmethod
    def of(cls, weight: Tensor, eps: float) -> Self:
        """Describe an RMS norm with this weight."""
        return cls(_pointer(weight), eps)


class Block(ctypes.Structure):
    """The struct `Block` of `native.c`, which describes one decoder block."""

    _fields_ = (
        ("qkv_proj", Linear),
        ("o_proj", Linear),
        ("gate_up_proj", Linear),
        ("down_proj", Linear),
        ("input_norm", Norm),
        ("q_norm", Norm),
        ("k_norm", Norm),
        ("post_attention_norm", Norm),
        ("kv_heads", _INT64),
        ("group_size", _INT64),
        ("head_dim", _INT64),
        ("window", _INT64),
        ("scale", _FLOAT),
    )


class LayerCache(NamedTuple):
    """One layer's KV cache, and the slots of it that each row of a decoding step attends to."""

    keys: Tensor
    """[capacity, kv_heads, head_dim] The key in each slot."""
    values: Tensor
    """[capacity, kv_heads, head_dim] The value in each slot."""
    slots: Tensor
    """The slots of every row's sequence in order, one row after another."""
    bounds: Tensor
    """[rows + 1] Row n attends to `slots[bounds[n] : bounds[n + 1]]`."""

    def pointers(self, rows: int, kv_heads: int, head_dim: int) -> list[int]:
        """Return the addresses of the four tensors, after checking them against the expected sizes."""
        assert self.keys.shape == self.values.shape and self.keys.shape[1:] == (kv_heads, head_dim)
        assert self.slots.dtype == self.bounds.dtype == torch.int64 and self.bounds.shape == (rows + 1,)
        return [_pointer(self.keys), _pointer(self.values), self.slots.data_ptr(), self.bounds.data_ptr()]


@cache
def library() -> ctypes.CDLL | None:
    """Return the kernels, compiling them on the first call, or None if this machine cannot have them."""
    if sys.platform != "linux":
        return None
    target_flags = TARGETS.get(torch.backends.cpu.get_cpu_capability())
    if target_flags is None:
        return None
    try:
        return build(target_flags)
    except (OSError, subprocess.SubprocessError) as error:
        reason = first_line(getattr(error, "stderr", None) or error)
        logger.warning("Sampling would be faster with gcc installed. The kernels did not compile: %s", reason)
        return None


def build(target_flags: str) -> ctypes.CDLL:
    """Compile `native.c` with the flags of an instruction set, and load the result."""
    source = Path(__file__).with_suffix(".c")
    flags = f"{target_flags} -O2 -ffp-contract=fast -fopenmp -shared -fPIC".split()
    with tempfile.TemporaryDirectory() as folder:
        shared_object = f"{folder}/native.so"
        command = [COMPILER, *flags, str(source), "-o", shared_object, "-lmvec", "-lm"]
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=COMPILE_SECONDS)
        kernels = ctypes.CDLL(shared_object)
    kernels.linear.argtypes = [ctypes.POINTER(Linear)] + [_POINTER] * 3 + [_INT64] * 2
    kernels.rms_norm.argtypes = [_POINTER] * 3 + [_INT64] * 2 + [_FLOAT]
    kernels.attend.argtypes = [_POINTER] * 6 + [_INT64] * 6 + [_FLOAT]
    kernels.decode_block.argtypes = [ctypes.POINTER(Block)] + [_POINTER] * 9 + [_INT64] * 3
    kernels.keep_likeliest.argtypes = [_POINTER] * 4 + [_INT64] * 4
    return kernels


def supports(tensor: Tensor) -> bool:
    """Return whether the kernels are available, and can work on rows like this tensor's."""
    return tensor.is_cpu and tensor.dtype == torch.float32 and supports_width(tensor.shape[-1]) and bool(library())


def supports_probs(probs: Tensor) -> bool:
    """Return whether `keep_likeliest` is available, and can work on these probabilities."""
    is_plain_fp32 = probs.is_cpu and probs.dtype == torch.float32 and probs.is_contiguous()
    return is_plain_fp32 and probs.shape[1] >= MIN_VOCABULARY and bool(library())


def supports_width(width: int) -> bool:
    """Return whether the kernels can work on rows of this width."""
    return width >= MIN_WIDTH and width % BLOCK == 0


def max_rows(width: int) -> int:
    """Return the number of rows of this width up to which the kernels beat the matmul libraries."""
    return max(BLOCK, min(MAX_ROWS, MAX_INPUT // width))


def has_few_rows(input: Tensor) -> bool:
    """Return whether an input is small enough for the kernels to beat the matmul libraries."""
    width = input.shape[-1]
    return input.numel() <= width * max_rows(width)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `nn.functional.linear` for an input [..., width] and a weight [features, width]."""
    kernels = library()
    features, width = weight.shape
    assert kernels and input.shape[-1] == width
    input = input.contiguous()
    rows = input.numel() // width
    out = input.new_empty(*input.shape[:-1], features)
    scratch = input.new_empty(rows + BLOCK, width)
    layer = Linear.of(weight, bias)
    kernels.linear(layer, _pointer(input), _pointer(out), _pointer(scratch), rows, torch.get_num_threads())
    return out


def rms_norm(hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Compute an RMS norm over the last dimension."""
    kernels = library()
    (width,) = weight.shape
    assert kernels and hidden.shape[-1] == width
    hidden = hidden.contiguous()
    out = torch.empty_like(hidden)
    kernels.rms_norm(_pointer(hidden), _pointer(weight), _pointer(out), hidden.numel() // width, width, eps)
    return out


def attend(query: Tensor, cache: LayerCache, scale: float, window: int | None) -> Tensor:
    """Compute the attention of one query [rows, heads, head_dim] for each sequence to that sequence's cached keys."""
    kernels = library()
    assert kernels
    rows, heads, head_dim = query.shape
    kv_heads = cache.keys.shape[1]
    query = query.contiguous()
    out = torch.empty_like(query)
    kernels.attend(
        _pointer(query),
        _pointer(out),
        *cache.pointers(rows, kv_heads, head_dim),
        rows,
        kv_heads,
        heads // kv_heads,
        head_dim,
        window or NO_WINDOW,
        torch.get_num_threads(),
        scale,
    )
    return out


def decode_block(block: Block, hidden: Tensor, cos: Tensor, sin: Tensor, cache: LayerCache) -> Tensor:
    """Run a decoder block on the newest token of each sequence, and write its key and value to its last cache slot.

    `hidden` is [1, rows, width]. `cos` and `sin` are [1, rows, head_dim], and hold the rotary embedding.
    """
    kernels = library()
    _, rows, width = hidden.shape
    assert kernels and width == block.o_proj.features
    assert cos.shape == sin.shape == (1, rows, block.head_dim)
    buffer_size = (rows + BLOCK) * max(width, block.qkv_proj.features, block.gate_up_proj.features)
    out = hidden.new_empty(hidden.shape)
    scratch = hidden.new_empty(3, buffer_size)
    # The list keeps any contiguous copies alive during the call.
    tensors = [hidden.contiguous(), cos.contiguous(), sin.contiguous(), out, scratch]
    cache_pointers = cache.pointers(rows, block.kv_heads, block.head_dim)
    kernels.decode_block(block, *map(_pointer, tensors), *cache_pointers, rows, buffer_size, torch.get_num_threads())
    return out


def keep_likeliest(probs: Tensor, rows: Sequence[int], amounts: Sequence[float], *, by_mass: bool) -> None:
    """In the given rows of `probs` [batch, vocabulary], set all but the likeliest tokens to 0.

    With `by_mass`, each row's amount is the share of its mass to keep (top-p). Otherwise it is a number (top-k).
    """
    kernels = library()
    count = len(rows)
    assert kernels and len(amounts) == count
    assert all(0 <= row < len(probs) for row in rows)
    width = probs.shape[1]
    threads = torch.get_num_threads()
    scratch = probs.new_empty(threads, width, dtype=torch.int32)
    c_rows = (_INT64 * count)(*rows)
    c_amounts = (ctypes.c_double * count)(*amounts)
    kernels.keep_likeliest(_pointer(probs), c_rows, c_amounts, scratch.data_ptr(), count, width, by_mass, threads)


def _pointer(tensor: Tensor) -> int:
    """Return the address of a tensor that C can read as a plain array of floats."""
    assert tensor.is_cpu and tensor.dtype == torch.float32 and tensor.is_contiguous()
    return tensor.data_ptr()
