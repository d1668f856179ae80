"""The trainer's matrix products, by the faster library.

PyTorch gives fp32 products to MKL, which leaves half of an AMD processor's AVX-512 unused. oneDNN uses all of it.
The choice follows the processor and the shapes, never a timing, so that a run can be repeated bit for bit.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

MIN_WEIGHTS = 2**16
"""oneDNN compiles a kernel for each new shape, which a smaller matrix does not repay."""
BLOCK_ROWS = 2048
WIDE_OUTPUT = 2**15
"""From this many features, as a head has, MKL is the slower even without AVX-512."""


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """As `nn.functional.linear`."""
    if not _by_onednn(input, weight):
        return nn.functional.linear(input, weight, bias)
    rows = input.reshape(-1, weight.shape[1])
    return _OneDnnLinear.apply(rows, weight, bias).view(*input.shape[:-1], len(weight))


def product(left: Tensor, right: Tensor) -> Tensor:
    """As `left @ right`, for matrices without a gradient."""
    return onednn_linear(left, right.T) if _by_onednn(left, right.T) else left @ right


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total` is in fp32, and may be as large as the head. The product is in the compute dtype."""
    if _by_onednn(left, right.T):  # it cannot add in place
        for part, left_part in zip(total.split(BLOCK_ROWS), left.split(BLOCK_ROWS), strict=True):
            part += onednn_linear(left_part, right.T)
    elif computes_in_fp32(right):
        total.addmm_(left, right)
    else:
        total += left.to(right.dtype) @ right


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Has no gradient. `weight` may be packed, or a transposed view."""
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


def computes_in_fp32(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and not torch.is_autocast_enabled(tensor.device.type)


@cache
def onednn_is_faster(features: int) -> bool:
    wide = features >= WIDE_OUTPUT or torch.backends.cpu.get_cpu_capability() == "AVX512"
    if wide and torch.backends.mkldnn.is_available():
        with suppress(OSError):
            return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    return False


def _by_onednn(input: Tensor, weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and weight.is_cpu
        and input.dtype == weight.dtype == torch.float32
        and weight.numel() >= MIN_WEIGHTS
        and input.numel() > 0
        and not torch.is_autocast_enabled("cpu")
        and onednn_is_faster(len(weight))
    )


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return onednn_linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), (for_rows, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            onednn_linear(grad, weight.T) if for_rows else None,
            onednn_linear(grad.T, rows.T) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
