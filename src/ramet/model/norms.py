"""An RMS norm that needs less memory and time than the one in `transformers`.

That one is made of five operations, each of which allocates a tensor per token or saves one for the backward pass.
When a model is loaded, `swap_norms` puts this one in place of each norm that computes the same function.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ramet.model.cpu import native


class RMSNorm(nn.Module):
    """Computes `weight * x / rms(x)` over the last dimension, with the best kernel for the device and the mode."""

    def __init__(self, weight: nn.Parameter, eps: float) -> None:
        super().__init__()
        self.weight = weight
        self.eps = eps

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.device.type != "cpu" or hidden.dtype != torch.float32 or torch.compiler.is_compiling():
            # In these cases PyTorch has a fused kernel of its own.
            return torch.rms_norm(hidden, self.weight.shape, self.weight.to(hidden.dtype), self.eps)
        if torch.is_inference_mode_enabled() and native.has_few_rows(hidden) and native.supports(hidden):
            return native.rms_norm(hidden, self.weight, self.eps)
        if not torch.is_grad_enabled():
            return _normalise(hidden, self.weight, self.eps)[0]
        return _RMSNormFunction.apply(hidden, self.weight, self.eps)


@torch.no_grad()
def swap_norms(hf_model: nn.Module) -> None:
    """Replace each of the model's norms that computes the same as `RMSNorm`. The weights keep their names."""
    for parent in list(hf_model.modules()):
        for name, child in parent.named_children():
            if type(child).__name__.endswith("RMSNorm") and _is_plain_rms_norm(type(child)):
                setattr(parent, name, RMSNorm(child.weight, child.variance_epsilon))  # type: ignore[arg-type]


def _is_plain_rms_norm(norm_class: Any) -> bool:
    """Return whether a class computes `weight * x / rms(x)`, by trying a small one. Llama's does; Gemma's does not."""
    try:
        with torch.device("cpu"):
            norm = norm_class(8, eps=0.1)
            norm.weight.copy_(torch.linspace(2, 3, 8))
            hidden = torch.linspace(-1, 2, 16).view(2, 8)
        expected = torch.rms_norm(hidden, [8], norm.weight, norm.variance_epsilon)
        has_only_a_weight = len(norm.state_dict()) == 1
        takes_one_input = norm.forward.__code__.co_argcount == 2  # A gated norm takes a second one.
        return has_only_a_weight and takes_one_input and expected.allclose(norm(hidden))
    except (TypeError, AttributeError):
        return False


def _normalise(hidden: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the norm's output, and 1 / rms of each token. Only one tensor of the size of `hidden` is allocated."""
    sum_of_squares = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_()
    inverse_rms = sum_of_squares.div_(hidden.shape[-1]).add_(eps).rsqrt_()
    return (hidden * inverse_rms).mul_(weight), inverse_rms


class _RMSNormFunction(torch.autograd.Function):
    """The norm with an explicit backward pass, for which it saves only its inputs and one number per token."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, inverse_rms = _normalise(hidden, weight, eps)
        ctx.save_for_backward(hidden, weight, inverse_rms)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        hidden, weight, inverse_rms = ctx.saved_tensors
        grad_times_hidden = grad * hidden
        grad_weight = inverse_rms.reshape(-1) @ grad_times_hidden.reshape(-1, len(weight))
        # The rms depends on the input too, which adds a multiple of the input to each token's gradient.
        multiple = (grad_times_hidden @ weight)[..., None] * inverse_rms.square() / -len(weight)
        grad_hidden = torch.mul(grad, weight, out=grad_times_hidden)  # The buffer is no longer needed, and is reused.
        grad_hidden.addcmul_(hidden, multiple).mul_(inverse_rms)
        return grad_hidden, grad_weight, None
