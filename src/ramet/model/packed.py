"""The sampler's copies of the weights, in the form that the device multiplies fastest at a few rows."""

import torch
from torch import Tensor, nn

from ramet.model.language_model import LanguageModel

TYPICAL_ROWS = 16


class PackedLinear(nn.Linear):
    """Uses its packed copy in inference mode, which only the engine enters, and is a plain `Linear` otherwise."""

    packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if self.packed is None or not torch.is_inference_mode_enabled():
            return super().forward(input)
        if self.packed.is_mkldnn:
            return torch.ops.mkldnn._linear_pointwise(input, self.packed, self.bias, "none", [], "")
        return nn.functional.linear(input, self.packed, self.bias)


@torch.no_grad()
def pack(model: LanguageModel) -> None:
    """Make the copies that are missing."""
    routers = {module for layer in model.routing.layers for module in layer.router.modules()}  # they may need fp32
    for module in model.modules():
        if type(module) is nn.Linear and module not in routers:
            module.__class__ = PackedLinear
        if isinstance(module, PackedLinear) and module.packed is None:
            weight = module.weight.detach().to(model.compute_dtype)
            if weight.device.type == "cpu" and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
                weight = torch.ops.mkldnn._reorder_linear_weight(weight, TYPICAL_ROWS)
            module.packed = weight


def drop_copies(model: LanguageModel) -> None:
    for module in model.modules():
        if isinstance(module, PackedLinear):
            module.packed = None


def drop_trained_copies(model: LanguageModel) -> None:
    """Before an update: those copies are about to be out of date, and the trainer can use their memory."""
    for module in model.modules():
        if isinstance(module, PackedLinear) and module.weight.requires_grad:
            module.packed = None
