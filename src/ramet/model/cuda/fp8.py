"""The trainer's linear layers in FP8, by torchao. Only this file imports it."""

from typing import Any

import torch
from torch import Tensor, nn
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear

from ramet.model.blocks import decoder_blocks
from ramet.model.lora.targets import ROUTER_PATTERN
from ramet.model.packed_weights import PackedLinear

ALIGNMENT = 16


class Fp8Linear(Float8Linear, PackedLinear):  # type: ignore[misc]
    """The sampler keeps to its packed copy."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_inference_mode_enabled():
            return PackedLinear.forward(self, input)
        rows = input.reshape(-1, self.in_features)
        padded = nn.functional.pad(rows, (0, 0, 0, -len(rows) % ALIGNMENT))  # the weight's gradient sums over them
        return super().forward(padded)[: len(rows)].view(*input.shape[:-1], self.out_features)


def use_fp8(hf_model: Any) -> None:
    """With a scale per row, so that a token's result does not depend on its forest. Without the hardware, emulated."""
    native = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 9)
    config = Float8LinearConfig(**vars(Float8LinearConfig.from_recipe_name("rowwise")) | {"emulate": not native})
    for block in decoder_blocks(hf_model).values():
        for name, linear in list(block.named_modules()):
            aligned = type(linear) is nn.Linear and not any(size % ALIGNMENT for size in linear.weight.shape)
            if aligned and not ROUTER_PATTERN.search(name):
                block.set_submodule(name, Fp8Linear.from_float(linear, config))
