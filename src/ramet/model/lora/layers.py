"""How each kind of layer computes with an adapter. Stacks of experts do so in `experts.py`.

The sampler adds the adapter's product as the trainer does, since a merged 16-bit copy would round small steps away.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ramet.model.packed_weights import PackedLinear


class LoraLinear(PackedLinear):
    lora_A: nn.Parameter
    lora_B: nn.Parameter
    weight_lora_scale: float

    def forward(self, input: Tensor) -> Tensor:
        rows = input.reshape(-1, self.in_features)
        low_rank = nn.functional.linear(rows, self.lora_A)
        base = super().forward(input)  # not `rows`: stacked siblings share a product only if they get the same tensor
        output = torch.addmm(base.reshape(-1, self.out_features), low_rank, self.lora_B.T, alpha=self.weight_lora_scale)
        return output.view(*input.shape[:-1], self.out_features)

    def low_rank_change(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """Return `down` [N, rank] and `up` [out, rank], such that the adapter adds `down @ up.T` to the output."""
        return nn.functional.linear(input, self.lora_A.to(input.dtype)) * self.weight_lora_scale, self.lora_B


class TokenRowsLinear(PackedLinear):
    """A head in which the rows of a few tokens are trained."""

    rows_owner: tuple[Any]
    """The layer that holds the rows: this one, or the embedding that it is tied to. A tuple is no submodule."""

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        ids, change = self._change_in_logits(input)
        return output.index_add(-1, ids, change.to(output.dtype))

    def low_rank_change(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """As that of `LoraLinear`. Here `up` only puts each change in its token's column."""
        ids, change = self._change_in_logits(input)
        return change, torch.arange(self.out_features, device=ids.device)[:, None] == ids

    def _change_in_logits(self, input: Tensor) -> tuple[Tensor, Tensor]:
        (owner,) = self.rows_owner
        ids = torch.tensor(owner.token_ids, device=input.device)
        return ids, nn.functional.linear(input, (owner.token_rows - self.weight[ids]).to(input.dtype))


def add_to_conv1d(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A forward hook for GPT-2's `Conv1D`, which is a linear layer that stores its weight transposed."""
    return output.add(inputs[0] @ layer.lora_A.T @ layer.lora_B.T, alpha=layer.weight_lora_scale)


def add_to_embedding(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A forward hook for an embedding with factors."""
    change = nn.functional.embedding(inputs[0], layer.lora_A.T) @ layer.lora_B.T
    return output.add(_scaled_as_the_layer_does(layer, change), alpha=layer.weight_lora_scale)


def replace_token_rows(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A forward hook for an embedding in which the rows of a few tokens are trained."""
    tokens = inputs[0]
    is_trained, slots = (tokens[..., None] == tokens.new_tensor(layer.token_ids)).max(-1)
    rows = _scaled_as_the_layer_does(layer, nn.functional.embedding(slots, layer.token_rows))
    return torch.where(is_trained[..., None], rows.to(output.dtype), output)


def _scaled_as_the_layer_does(embedding: Any, rows: Tensor) -> Tensor:
    """Gemma's embedding multiplies what it looks up."""
    return rows * getattr(embedding, "embed_scale", 1.0)
