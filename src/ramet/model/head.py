"""The output head, which turns hidden states into logits and log-probabilities.

The logits of a whole micro-batch would be its largest tensor by far, so the trainer never builds them. `LMHead.score`
runs the head only at the tokens that predict a *target* (a token whose log-probability is wanted), a chunk at a time.
It also applies the loss to each chunk and takes its gradient at once, while the chunk's logits still exist. So logits
are neither kept for the backward pass nor computed twice. For this to work, the loss must be a sum over tokens.

Shapes are written with R for rows of logits, T for targets and V for the size of the vocabulary.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ramet import sampling_masks
from ramet.model.cpu import matmul
from ramet.model.top_k_top_p import keep_top_k
from ramet.sampling_masks import SamplingMask

CHUNK_LOGITS = {"cpu": 2**24}
"""The number of logits in one chunk, by the type of device."""
ACCELERATOR_CHUNK_LOGITS = 2**28
"""The number of logits in one chunk on any other type of device."""
EXCLUDED_LOGIT = -1e30
"""The logit of a token outside the sampling mask. Its probability is exactly 0, but -inf would make the entropy NaN."""

ChunkLoss = Callable[[slice, Tensor], Tensor]
"""Takes a slice of the targets and their log-probabilities, and returns the sum of their losses."""


@dataclass(frozen=True)
class HeadTargets:
    """The tokens to score, grouped by the row of logits that predicts them.

    A row is one distribution over the vocabulary. It has several targets where sequences with a shared prefix fork, or
    where replies are identical.
    """

    nodes: Tensor
    """[R] For each row, the index of the token whose hidden state gives it."""
    temperatures: Tensor
    """[R] The temperature of each row."""
    rows: Tensor
    """[T] The row of each target, in ascending order."""
    tokens: Tensor
    """[T] The token id of each target."""
    sampling_mask: Sequence[SamplingMask] | None = None
    """[R] The tokens that top-k and top-p left when each row was sampled. The row is normalised over only these."""


class TokenScores(NamedTuple):
    """The result of scoring some targets."""

    logprobs: Tensor
    """[T] The log-probability of each target."""
    entropies: Tensor
    """[T] The entropy of each target's row."""
    loss: Tensor
    """The sum of the losses, or 0 if no loss was given. Only this field has a gradient."""


class _Operands(NamedTuple):
    """The tensors from which the logits are computed, as `hidden @ weight.T + bias + down @ up.T`.

    The last term is a LoRA adapter's. Keeping it apart avoids a gradient of the size of the frozen weight.
    """

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    down: Tensor | None
    up: Tensor | None


class LMHead:
    """A model's output layer, with whatever scale the model puts on its logits."""

    def __init__(self, layer: nn.Linear, config: Any) -> None:
        self.linear = layer
        self.fp32 = False
        """Whether the logits are computed in fp32, even under autocast."""
        multiplier = getattr(config, "logit_scale", None) or 1.0  # Cohere's models have this key.
        divisor = getattr(config, "logits_scaling", None) or 1.0  # Granite's models have this one.
        self.scale = multiplier / divisor

    def logits(self, hidden: Tensor) -> Tensor:
        """Return the logits of all the given hidden states, as fp32. The sampler calls this on a few rows."""
        if self.fp32 and not matmul.computes_in_fp32(hidden):
            with torch.autocast(hidden.device.type, enabled=False):
                hidden, weight, bias, down, up = self._operands(hidden)
                logits = nn.functional.linear(hidden, weight, bias)
                if down is not None and up is not None:
                    logits += down @ up.T
        else:
            logits = self.linear(hidden).float()
        return logits if self.scale == 1 else logits * self.scale

    def score(self, hidden: Tensor, targets: HeadTargets, token_loss: ChunkLoss | None = None) -> TokenScores:
        """Score the targets in chunks, given the hidden states of the whole pass, and sum `token_loss` over them."""
        scales = (self.scale / targets.temperatures)[:, None]
        needs_grad = token_loss is not None and torch.is_grad_enabled()
        precision = torch.autocast(hidden.device.type, enabled=False) if self.fp32 else nullcontext()
        with precision:
            operands = self._operands(hidden[targets.nodes])
            return TokenScores(*_ChunkedHead.apply(*operands, scales, targets, token_loss, needs_grad))

    def _operands(self, hidden: Tensor) -> _Operands:
        layer: Any = self.linear
        weight = layer.weight
        bias = layer.bias
        if self.fp32:
            hidden = hidden.float()
            weight = weight.float()
            bias = None if bias is None else bias.float()
        if not hasattr(layer, "low_rank_change"):
            return _Operands(hidden, weight, bias, None, None)
        down, up = layer.low_rank_change(hidden)
        return _Operands(hidden, weight, bias, down.float(), up.float())


def chunk_logits(device: torch.device) -> int:
    """Return how many logits the head holds at one time on this device."""
    return CHUNK_LOGITS.get(device.type, ACCELERATOR_CHUNK_LOGITS)


class _ChunkedHead(torch.autograd.Function):
    """Computes the gradients of its operands in the forward pass, so that the backward pass only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        down: Tensor | None,
        up: Tensor | None,
        scales: Tensor,
        targets: HeadTargets,
        token_loss: ChunkLoss | None,
        needs_grad: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        operands = _Operands(hidden, weight, bias, down, up)
        scorer = _ChunkScorer(operands, scales, targets, token_loss, needs_grad)
        for name, operand, is_trained in zip(_Operands._fields, operands, ctx.needs_input_grad, strict=False):
            if needs_grad and is_trained and operand is not None:
                scorer.grads[name] = torch.zeros_like(operand, dtype=torch.float32)
        rows_per_chunk = max(1, chunk_logits(hidden.device) // len(weight))
        for row_span, target_span in _chunks(targets, rows_per_chunk):
            scorer.score_chunk(row_span, target_span)
        ctx.grads = [scorer.grads.get(name) for name in _Operands._fields]
        ctx.mark_non_differentiable(scorer.logprobs, scorer.entropies)
        return scorer.logprobs, scorer.entropies, scorer.loss

    @staticmethod
    def backward(ctx: Any, _logprobs: Tensor, _entropies: Tensor, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if grad is None else grad.mul_(grad_loss) for grad in ctx.grads]
        ctx.grads = None  # Without this reference, autograd can take the tensors over and need not copy them.
        return *grads, None, None, None, None


class _ChunkScorer:
    """Accumulates the log-probabilities, entropies, loss and gradients of one call of the head, chunk by chunk."""

    def __init__(
        self, operands: _Operands, scales: Tensor, targets: HeadTargets, token_loss: ChunkLoss | None, needs_grad: bool
    ) -> None:
        self._operands = operands
        self._scales = scales
        """[R, 1] The factor on each row's logits: the model's own scale over the temperature."""
        self._is_scaled = bool((scales != 1).any())
        self._targets = targets
        self._token_loss = token_loss
        self._needs_grad = needs_grad
        self.logprobs = scales.new_empty(len(targets.rows))
        self.entropies = scales.new_empty(len(targets.rows))
        self.loss = scales.new_zeros(())
        self.grads: dict[str, Tensor] = {}
        """The gradients to add to, by the name of the operand. An operand that needs no gradient is absent."""

    def score_chunk(self, row_span: slice, target_span: slice) -> None:
        """Score the targets of some rows. The work is done in place, in two tensors of the size of their logits."""
        rows = self._targets.rows[target_span] - row_span.start
        tokens = self._targets.tokens[target_span]
        masks = () if self._targets.sampling_mask is None else self._targets.sampling_mask[row_span]

        logits = self._logits(row_span)
        _apply_listed_masks(logits, masks)
        all_logprobs = logits.log_softmax(-1)
        probs = torch.exp(all_logprobs, out=logits)
        # The results are divided by the mass that each row has left, which saves a pass to renormalise `probs`.
        masses = _apply_counted_masks(probs, masks)
        log_masses = masses.log()
        self.logprobs[target_span] = all_logprobs[rows, tokens] - log_masses[rows]
        row_entropies = log_masses - all_logprobs.mul_(probs).sum(-1) / masses
        self.entropies[target_span] = row_entropies[rows]

        grad_logprobs = self._add_loss(target_span)
        if grad_logprobs is None:
            return
        # The derivative of a log-probability by its row's unscaled logits is (one_hot(token) - probs) * scale.
        target_grads = grad_logprobs * self._scales[row_span][rows, 0]
        row_grads = target_grads.new_zeros(len(probs)).index_put_((rows,), target_grads, accumulate=True)
        grad_logits = probs.mul_(-(row_grads / masses)[:, None])
        grad_logits.index_put_((rows, tokens), target_grads, accumulate=True)
        self._add_operand_grads(row_span, grad_logits)

    def _logits(self, row_span: slice) -> Tensor:
        hidden, weight, bias, down, up = self._operands
        logits = matmul.linear(hidden[row_span], weight, bias).float()
        if down is not None and up is not None:
            logits.addmm_(down[row_span], up.T)
        if self._is_scaled:
            logits.mul_(self._scales[row_span])
        return logits

    def _add_loss(self, target_span: slice) -> Tensor | None:
        """Add these targets' loss to the total, and return its gradient by their log-probabilities, if it has one."""
        if self._token_loss is None:
            return None
        with torch.set_grad_enabled(self._needs_grad):
            logprobs = self.logprobs[target_span].clone().requires_grad_(self._needs_grad)
            loss = self._token_loss(target_span, logprobs)
        self.loss.add_(loss.detach())
        if not loss.requires_grad:
            return None
        return torch.autograd.grad(loss, logprobs)[0]

    def _add_operand_grads(self, row_span: slice, grad_logits: Tensor) -> None:
        """Backpropagate the gradient of one chunk's logits to the operands."""
        hidden, weight, _, down, up = self._operands
        if "hidden" in self.grads:
            self.grads["hidden"][row_span] = matmul.mm(grad_logits.to(weight.dtype), weight)
        if "weight" in self.grads:
            matmul.addmm_(self.grads["weight"], grad_logits.T, hidden[row_span])
        if "bias" in self.grads:
            self.grads["bias"].add_(grad_logits.sum(0))
        if "down" in self.grads and up is not None:
            self.grads["down"][row_span].addmm_(grad_logits, up)
        if "up" in self.grads and down is not None:
            self.grads["up"].addmm_(grad_logits.T, down[row_span])


def _chunks(targets: HeadTargets, rows_per_chunk: int) -> Iterator[tuple[slice, slice]]:
    """Yield the slice of rows of each chunk, with the slice of the targets that lie in those rows."""
    row_starts = torch.arange(0, len(targets.nodes) + rows_per_chunk, rows_per_chunk, device=targets.rows.device)
    target_starts = torch.searchsorted(targets.rows, row_starts).tolist()
    for index in range(len(target_starts) - 1):
        row_span = slice(index * rows_per_chunk, (index + 1) * rows_per_chunk)
        yield row_span, slice(target_starts[index], target_starts[index + 1])


def _apply_listed_masks(logits: Tensor, masks: Sequence[SamplingMask]) -> None:
    """In each row whose sampling mask is a list of token ids, exclude all other tokens."""
    rows = [row for row, mask in enumerate(masks) if len(mask) and not sampling_masks.is_counted(mask)]
    if not rows:
        return
    listed_masks = [masks[row] for row in rows]
    sizes = [len(mask) for mask in listed_masks]
    allowed_rows = torch.as_tensor(np.repeat(rows, sizes), device=logits.device)
    allowed_ids = torch.as_tensor(np.concatenate(listed_masks), device=logits.device)
    allowed_logits = logits[allowed_rows, allowed_ids]
    logits.index_fill_(0, torch.as_tensor(rows, device=logits.device), EXCLUDED_LOGIT)
    logits.index_put_((allowed_rows, allowed_ids), allowed_logits)


def _apply_counted_masks(probs: Tensor, masks: Sequence[SamplingMask]) -> Tensor:
    """In each row whose sampling mask gives only a size, zero all but the sampled token and the likeliest others.

    Return the probability mass that is left in each row, which is exactly 1 for the other rows.
    """
    masses = probs.new_ones(len(probs))
    rows = [row for row, mask in enumerate(masks) if sampling_masks.is_counted(mask)]
    if not rows:
        return masses
    sizes, tokens = zip(*(sampling_masks.size_and_token(masks[row]) for row in rows), strict=True)
    sampled = (torch.tensor(rows, device=probs.device), torch.tensor(tokens, device=probs.device))
    sampled_probs = probs[sampled]
    probs[sampled] = 2.0  # This is above every probability, so the sampled token stays wherever it ranks now.
    # A teacher model may pad its vocabulary less than the policy does, so a size can exceed the row.
    keep_top_k(probs, rows, [min(size, probs.shape[1]) for size in sizes])
    probs[sampled] = sampled_probs
    masses[rows] = probs.sum(-1)[rows]
    return masses
