"""What a model holds in a device's memory, in bytes by part. Worked out on the meta device: no weight is read."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ramet.errors import UserError
from ramet.model import head, lora
from ramet.model.blocks import blocks
from ramet.model.config import Objective, TrainerModelConfig
from ramet.model.kinds import stock_class
from ramet.model.language_model import LanguageModel, compute_dtype
from ramet.model.layout import RankLayout
from ramet.model.training_setup import prepare_for_training
from ramet.train.config import OptimizerConfig
from ramet.train.muon import hidden_matrices

FP32 = 4
EXPERT_OVERHEAD = 1.5
"""Experts also keep their reordered rows, and some gate in more steps than an MLP does."""


class Footprint:
    def __init__(
        self, description: Any, device: torch.device, options: TrainerModelConfig | None, objective: Objective
    ) -> None:
        """Without `options`, the model is frozen."""
        with torch.device("meta"):
            stock: Any = stock_class(description).from_config(description, dtype=torch.float32)
        self._stock, self._text, self._device = stock, description.get_text_config(), device
        self._width = compute_dtype(device).itemsize
        self._options = options or TrainerModelConfig()
        model = LanguageModel(stock.requires_grad_(options is not None))
        self.cache_per_token = model.cache_bytes_per_token
        self._experts = {weight for layer in model.routing.layers for weight in layer.experts.parameters()}
        if options:
            # The adapter is attached apart, since recording its base would read every weight file.
            prepare_for_training(model, "", Path(), options.model_copy(update={"lora": None}), objective, seed=0)
            if options.lora:
                lora.attach(stock, options.lora, seed=0)
        self._trained = [weight for weight in stock.parameters() if weight.requires_grad]

    @property
    def weights(self) -> int:
        return FP32 * _count(self._stock.parameters())

    @property
    def gradients(self) -> int:
        return FP32 * _count(self._trained)

    def optimizer_state(self, config: OptimizerConfig) -> int:
        if config.type == "sign_sgd":
            return 0
        with_one_slot = hidden_matrices(self._stock) & set(self._trained) if config.type == "muon" else ()
        return 2 * self.gradients - FP32 * _count(with_one_slot)

    def packed_copies(self, trained: bool) -> int:
        linears = (module.weight for module in self._stock.modules() if isinstance(module, nn.Linear))
        return self._width * _count(weight for weight in linears if weight.requires_grad == trained)

    def activations(self, tokens: int, layout: RankLayout) -> int:
        """All that a forward pass keeps for the backward pass, and the head's two buffers of logits."""
        kept = [self._kept_by(block, tokens, layout) for block in self._blocks()]
        if ac := self._options.ac:
            recomputed = kept[:: ac.freq]
            kept += [max(recomputed) - sum(recomputed), len(recomputed) * tokens * self._text.hidden_size * FP32]
        return sum(kept) + 2 * FP32 * min(head.chunk_logits(self._device), tokens * self._text.vocab_size)

    def gathered(self, layout: RankLayout) -> int:
        """Whole under sharding: what is outside the blocks, a block with its gradient, and the block after it."""
        if layout.shard_group == 1:
            return 0
        inside = {weight for block in self._blocks() for weight in block.parameters()}
        outside = [weight for weight in self._stock.parameters() if weight not in inside]
        largest = max(([*block.parameters()] for block in self._blocks()), key=_count)
        trained = [weight for weight in (*outside, *largest) if weight.requires_grad]
        return FP32 * self._count_on_a_rank([*outside, *largest, *largest, *trained], layout)

    def _blocks(self) -> list[nn.Module]:
        try:
            return list(blocks(self._stock).values())
        except UserError:  # a model that does not mark them can still be trained, on one rank
            return [self._stock.base_model]

    def _kept_by(self, block: nn.Module, tokens: int, layout: RankLayout) -> int:
        """A block keeps about the input and the output of each product. A token meets only its own experts."""
        matrices = [w for name, w in block.named_parameters() if name.endswith(("weight", "proj")) and w.ndim > 1]
        chosen = getattr(self._text, "num_experts_per_tok", None) or 1
        shares = {weight: EXPERT_OVERHEAD * chosen if weight in self._experts else 1 for weight in matrices}
        values = round(sum(share * sum(weight.shape[-2:]) for weight, share in shares.items()))
        if self._width == FP32:
            return FP32 * tokens * values
        # Under autocast the residual stream and the norms stay in fp32, and each product keeps its weight's cast.
        casts = self._count_on_a_rank(matrices, layout) if layout.ranks == 1 else 0  # shards are gathered in 16 bits
        return (self._width + 1) * tokens * values + self._width * casts

    def _count_on_a_rank(self, weights: Iterable[Tensor], layout: RankLayout) -> int:
        return sum(weight.numel() // (layout.ep if weight in self._experts else 1) for weight in weights)


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)
