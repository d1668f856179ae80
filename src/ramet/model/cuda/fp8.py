"""FP8 matmuls in the linear layers of the trainer's decoder blocks, for the option `fp8`.

This is the only module that imports torchao, which is an optional dependency. Import it only when FP8 is asked for.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear

from ramet.model.blocks import decoder_blocks
from ramet.model.lora.targets import ROUTER_PATTERN
from ramet.model.packed_weights import PackedLinear

ALIGNMENT = 16
"""Every dimension of an FP8 matmul must be a multiple of this."""


class Fp8Linear(Float8Linear, PackedLinear):  # type: ignore[misc]
    """A linear layer that multiplies in FP8 for the trainer. The sampler still uses its packed copy of the weights."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled():
            return PackedLinear.forward(self, input)
        rows = input.reshape(-1, self.in_features)
        # The weight's gradient is a matmul that sums over the rows, so their number must be aligned too.
        padded = nn.functional.pad(rows, (0, 0, 0, -len(rows) % ALIGNMENT))
        output = super().forward(padded)[: len(rows)]
        return output.view(*input.shape[:-1], self.out_features)


def use_fp8(hf_model: Any) -> None:
    """Convert the linear layers of the decoder blocks to FP8, except for routers and layers of an unaligned shape.

    Each row has its own scale, so a token's result does not depend on the other tokens of its micro-batch.
    On hardware without FP8, torchao emulates it.
    """
    has_fp8_hardware = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    config = replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=not has_fp8_hardware)
    for block in decoder_blocks(hf_model).values():
        for name, module in list(block.named_modules()):
            if type(module) is not nn.Linear or ROUTER_PATTERN.search(name):
                continue
            if all(size % ALIGNMENT == 0 for size in module.weight.shape):
                block.set_submodule(name, Fp8Linear.from_float(module, config))
