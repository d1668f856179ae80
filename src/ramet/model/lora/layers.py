"""The forward passes of layers that carry a LoRA adapter.

`inject` gives a layer the adapter's parameters. It then switches a linear layer to one of the classes here, and gives
a `Conv1D` or an embedding one of the forward hooks here. MoE experts apply their factors in `ramet.model.moe`.

The sampler runs these same passes, and never merges the adapter into the weights, because a merged 16-bit weight would
round small updates away.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ramet.model.packed_weights import PackedLinear


class LoraLinear(PackedLinear):
    """A linear layer that computes `W x + scale * B A x`."""

    lora_A: nn.Parameter
    """The factor A, of shape [rank, in_features]."""
    lora_B: nn.Parameter
    """The factor B, of shape [out_features, rank]."""
    weight_lora_scale: float

    def forward(self, input: Tensor) -> Tensor:
        low_rank = nn.functional.linear(input.reshape(-1, self.in_features), self.lora_A)
        # The base layer gets `input` itself, not a reshaped view. Layers that are packed together, such as q, k and v,
        # share one matmul only if they are called with the same tensor object.
        base_output = super().forward(input).reshape(-1, self.out_features)
        output = torch.addmm(base_output, low_rank, self.lora_B.T, alpha=self.weight_lora_scale)
        return output.view(*input.shape[:-1], self.out_features)

    def low_rank_change(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """Return `down` [tokens, rank] and `up` [out_features, rank], where the adapter adds `down @ up.T`.

        The chunked LM head calls this instead of `forward`, so that it never holds all the logits at once.
        """
        down = nn.functional.linear(input, self.lora_A.to(input.dtype)) * self.weight_lora_scale
        return down, self.lora_B


class TokenRowsLinear(PackedLinear):
    """An LM head whose weight is frozen, except that trained rows replace those of a few tokens."""

    rows_owner: tuple[Any]
    """The layer that holds `token_ids` and `token_rows`: this head, or the embedding that it is tied to.

    It is wrapped in a tuple so that PyTorch does not register it as a submodule.
    """

    def forward(self, input: Tensor) -> Tensor:
        output = super().forward(input)
        token_ids, change = self._change_in_logits(input)
        return output.index_add(-1, token_ids, change.to(output.dtype))

    def low_rank_change(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """Return `down` and `up` as `LoraLinear` does. `up` is one-hot, and puts each change in its token's column."""
        token_ids, change = self._change_in_logits(input)
        one_hot = torch.arange(self.out_features, device=token_ids.device)[:, None] == token_ids
        return change, one_hot

    def _change_in_logits(self, input: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ids of the trained tokens, and what their trained rows add to the frozen head's logits."""
        (owner,) = self.rows_owner
        token_ids = torch.tensor(owner.token_ids, device=input.device)
        change_in_rows = owner.token_rows - self.weight[token_ids]
        return token_ids, nn.functional.linear(input, change_in_rows.to(input.dtype))


def conv1d_lora_hook(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """Add the factors' output to that of GPT-2's `Conv1D`, a linear layer that stores its weight transposed."""
    change = inputs[0] @ layer.lora_A.T @ layer.lora_B.T
    return output.add(change, alpha=layer.weight_lora_scale)


def embedding_lora_hook(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """Add the factors' output to that of an embedding."""
    change = nn.functional.embedding(inputs[0], layer.lora_A.T) @ layer.lora_B.T
    return output.add(_apply_embed_scale(layer, change), alpha=layer.weight_lora_scale)


def embedding_token_rows_hook(layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """Replace an embedding's output with the trained row, wherever the token is one of `layer.token_ids`."""
    tokens = inputs[0]
    matches = tokens[..., None] == tokens.new_tensor(layer.token_ids)
    is_trained, row_indices = matches.max(-1)
    trained_rows = _apply_embed_scale(layer, nn.functional.embedding(row_indices, layer.token_rows))
    return torch.where(is_trained[..., None], trained_rows.to(output.dtype), output)


def _apply_embed_scale(embedding: Any, rows: Tensor) -> Tensor:
    """Scale the rows as the embedding scales its own. Gemma's embedding multiplies every row that it looks up."""
    return rows * getattr(embedding, "embed_scale", 1.0)
