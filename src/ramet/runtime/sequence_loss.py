"""Turns a loss over whole sequences, such as DPO's, into weights for single tokens.

The trainer can only take a loss that is a sum over tokens, because it sees one micro-batch at a time.
The chain rule closes the gap. The session first scores the batch without a gradient. This module then differentiates
the user's function with respect to those log-probabilities. A backward pass that has the derivatives as its token
weights gives exactly the gradient of that function, however the batch is split over micro-batches and ranks.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ramet.errors import UserError
from ramet.records import Sample
from ramet.runtime.batches import SequenceLoss, with_token_weights


def linearise(loss: SequenceLoss, samples: Sequence[Sample], logprobs: Sequence[Tensor]) -> tuple[float, list[Sample]]:
    """Return the value of the loss, and samples whose default loss has the same gradient."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [values.clone().requires_grad_() for values in logprobs]
        value = loss([leaf.clone() for leaf in leaves])  # The function may change these copies in place.
        if not isinstance(value, Tensor) or value.numel() != 1:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise UserError(f"The loss function must return a tensor that holds one number, not {found}.")
        if not value.requires_grad:
            raise UserError("The loss function returned a value with no gradient. It must depend on its argument.")
        value.backward()  # This also reaches any parameters of the user's own, as it would in plain PyTorch.

    # The default loss is -weight * log p, so each weight is the derivative with its sign turned.
    weights = [0.0 if leaf.grad is None else -leaf.grad.numpy() for leaf in leaves]
    return value.item(), with_token_weights(samples, weights)
