"""A leaner RMS norm. The stock one is five operations, each of which keeps or allocates a tensor per token."""

from typing import Any

import torch
from torch import Tensor, nn

from ramet.model.cpu import native


class RMSNorm(nn.Module):
    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight, self.eps = weight, eps

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.device.type != "cpu" or hidden.dtype != torch.float32 or torch.compiler.is_compiling():
            # Elsewhere, PyTorch has a fused kernel.
            return torch.rms_norm(hidden, self.weight.shape, self.weight.to(hidden.dtype), self.eps)
        if torch.is_inference_mode_enabled() and native.has_few_rows(hidden) and native.supports(hidden):
            return native.rms_norm(hidden, self.weight, self.eps)
        if not torch.is_grad_enabled():
            return _normalise(hidden, self.weight, self.eps)[0]
        return _RMSNorm.apply(hidden, self.weight, self.eps)


@torch.no_grad()
def swap_norms(hf_model: nn.Module) -> None:
    """Those that compute the same as ours. The weights and their names stay."""
    for parent in list(hf_model.modules()):
        for name, norm in parent.named_children():
            if type(norm).__name__.endswith("RMSNorm") and _is_plain(type(norm)):
                setattr(parent, name, RMSNorm(norm.weight, norm.variance_epsilon))  # type: ignore[arg-type]


def _is_plain(kind: Any) -> bool:
    """Whether a norm of this class is weight * x / rms(x), as Llama's is and Gemma's is not."""
    try:
        with torch.device("cpu"):
            norm, hidden = kind(8, eps=0.1), torch.linspace(-1, 2, 16).view(2, 8)
            norm.weight.copy_(torch.linspace(2, 3, 8))
        expected = torch.rms_norm(hidden, [8], norm.weight, norm.variance_epsilon)
        return (
            len(norm.state_dict()) == 1 and norm.forward.__code__.co_argcount == 2 and expected.allclose(norm(hidden))
        )
    except (TypeError, AttributeError):
        return False


def _normalise(hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_()
    scale = squares.div_(hidden.shape[-1]).add_(eps).rsqrt_()
    return (hidden * scale).mul_(weight), scale


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, scale = _normalise(hidden, weight, eps)
        ctx.save_for_backward(hidden, weight, scale)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, scale = ctx.saved_tensors
        products = grad * hidden
        grad_weight = scale.reshape(-1) @ products.reshape(-1, len(weight))
        along_hidden = (products @ weight)[..., None] * scale.square() / -len(weight)
        grad_hidden = torch.mul(grad, weight, out=products).addcmul_(hidden, along_hidden).mul_(scale)
        return grad_hidden, grad_weight, None
