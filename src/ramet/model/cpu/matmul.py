"""Matmuls that use whichever of PyTorch's two CPU libraries is faster.

PyTorch sends fp32 matmuls to Intel's MKL, which leaves half of an AMD processor's AVX-512 unused. oneDNN, which PyTorch
also ships, uses all of it. The functions here pick oneDNN where it is faster. In every other case, GPUs included, they
call PyTorch's ordinary operation.

The choice depends on the processor and the shapes, and never on a timing, so a run can be repeated bit for bit.
"""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

MIN_WEIGHTS = 2**16
"""A smaller weight stays with MKL, because it would not repay the kernel that oneDNN compiles for each new shape."""
WIDE_OUTPUT = 2**15
"""From this many output features, as an output head has, MKL is slower on AMD even without AVX-512."""
BLOCK_ROWS = 2048
"""How many rows of the result `addmm_` computes at a time with oneDNN."""


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `nn.functional.linear`, with a gradient."""
    if not _should_use_onednn(input, weight):
        return nn.functional.linear(input, weight, bias)
    rows = input.reshape(-1, weight.shape[1])
    return _OneDnnLinear.apply(rows, weight, bias).view(*input.shape[:-1], len(weight))


def mm(left: Tensor, right: Tensor) -> Tensor:
    """Compute `left @ right`, for matrices that need no gradient."""
    if _should_use_onednn(left, right.T):
        return onednn_linear(left, right.T)
    return left @ right


def addmm_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to the fp32 matrix `total`, in place. The matmul itself runs in the compute dtype."""
    if _should_use_onednn(left, right.T):
        # oneDNN cannot add in place, and `total` may be as large as the output head, so it goes by blocks of rows.
        for total_block, left_block in zip(total.split(BLOCK_ROWS), left.split(BLOCK_ROWS), strict=True):
            total_block += onednn_linear(left_block, right.T)
    elif computes_in_fp32(right):
        total.addmm_(left, right)
    else:
        total += left.to(right.dtype) @ right


def onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute a linear layer with oneDNN, without a gradient. The weight may be in oneDNN's layout, or transposed."""
    return torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")


def computes_in_fp32(tensor: Tensor) -> bool:
    """Return whether a matmul of this tensor would run in fp32, which it does not under autocast."""
    return tensor.dtype == torch.float32 and not torch.is_autocast_enabled(tensor.device.type)


@cache
def onednn_is_faster(out_features: int) -> bool:
    """Return whether oneDNN beats MKL on this processor, for a layer with this many outputs."""
    may_gain = out_features >= WIDE_OUTPUT or torch.backends.cpu.get_cpu_capability() == "AVX512"
    if not (may_gain and torch.backends.mkldnn.is_available()):
        return False
    try:
        return "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    except OSError:
        return False


def _should_use_onednn(input: Tensor, weight: Tensor) -> bool:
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
    """Gives `onednn_linear` a backward pass, which also runs on oneDNN."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # The input is needed only for the weight's gradient, so a frozen layer does not keep it.
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return onednn_linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        rows_need_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
        return (
            onednn_linear(grad, weight.T) if rows_need_grad else None,
            onednn_linear(grad.T, rows.T) if weight_needs_grad else None,
            grad.sum(0) if bias_needs_grad else None,
        )
