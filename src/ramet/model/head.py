"""The output head, run only where a target is, and in chunks: logits never exist for a whole batch."""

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
ACCELERATOR_CHUNK_LOGITS = 2**28
EXCLUDED_LOGIT = -1e30
"""Its probability is exactly 0. With -inf, the entropy would be NaN."""

ChunkLoss = Callable[[slice, Tensor], Tensor]
"""(a span of the targets, their log-probabilities) -> their summed loss"""


@dataclass(frozen=True)
class HeadTargets:
    """A row is one distribution over the vocabulary. Forks and identical replies put several targets on a row."""

    nodes: Tensor  # [R] the token whose hidden state gives the row
    temperatures: Tensor  # [R]
    rows: Tensor  # [T] each target's row, ascending
    tokens: Tensor  # [T]
    sampling_mask: Sequence[SamplingMask] | None = None  # [R] the tokens that a row is normalised over


class TokenScores(NamedTuple):
    logprobs: Tensor  # [T]
    entropies: Tensor  # [T]
    loss: Tensor


class LMHead:
    def __init__(self, layer: nn.Linear, config: Any) -> None:
        self.linear, self.fp32 = layer, False
        # Granite divides its logits, and Cohere multiplies them.
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)

    def logits(self, hidden: Tensor) -> Tensor:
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
        """With `token_loss`, the result's `loss` has a gradient. The log-probabilities never have one."""
        scales = (self.scale / targets.temperatures)[:, None]
        learn = token_loss is not None and torch.is_grad_enabled()
        with torch.autocast(hidden.device.type, enabled=False) if self.fp32 else nullcontext():
            return TokenScores(
                *_ChunkedHead.apply(*self._operands(hidden[targets.nodes]), scales, targets, token_loss, learn)
            )

    def _operands(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]:
        """Return hidden, weight, bias, down and up. The logits are `hidden @ weight.T + bias + down @ up.T`.

        The last term is an adapter's, which so needs no gradient of the size of the head.
        """
        layer: Any = self.linear
        weight, bias = layer.weight, layer.bias
        if self.fp32:
            hidden = hidden.float()
            weight = weight.float()
            bias = None if bias is None else bias.float()
        if not hasattr(layer, "low_rank_change"):
            return hidden, weight, bias, None, None
        down, up = layer.low_rank_change(hidden)
        return hidden, weight, bias, down.float(), up.float()


def chunk_logits(device: torch.device) -> int:
    return CHUNK_LOGITS.get(device.type, ACCELERATOR_CHUNK_LOGITS)


def _chunks(targets: HeadTargets, size: int) -> Iterator[tuple[slice, slice]]:
    """Spans of `size` rows, each with the span of its targets."""
    edges = torch.arange(0, len(targets.nodes) + size, size, device=targets.rows.device)
    bounds = torch.searchsorted(targets.rows, edges).tolist()
    for number in range(len(bounds) - 1):
        yield slice(number * size, (number + 1) * size), slice(bounds[number], bounds[number + 1])


class _ChunkedHead(torch.autograd.Function):
    """Takes each chunk's gradient in the forward pass, while its logits exist, so none is kept or computed twice."""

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
        learn: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        logprobs, entropies = scales.new_empty(len(targets.rows)), scales.new_empty(len(targets.rows))
        loss = scales.new_zeros(())
        ctx.grads = grad_hidden, grad_weight, grad_bias, grad_down, grad_up = [
            torch.zeros_like(given, dtype=torch.float32) if learn and needed and given is not None else None
            for given, needed in zip((hidden, weight, bias, down, up), ctx.needs_input_grad, strict=False)
        ]
        size = max(1, chunk_logits(hidden.device) // len(weight))
        scaled = bool((scales != 1).any())

        def score_chunk(chunk: slice, span: slice) -> None:  # a function, so that its logits are freed before the next
            at = targets.rows[span] - chunk.start, targets.tokens[span]
            logits = matmul.linear(hidden[chunk], weight, bias).float()
            if down is not None and up is not None:
                logits.addmm_(down[chunk], up.T)
            if scaled:
                logits.mul_(scales[chunk])
            masks = () if targets.sampling_mask is None else targets.sampling_mask[chunk]
            _exclude_the_unlisted(logits, masks)
            all_logprobs = logits.log_softmax(-1)
            probs = torch.exp(all_logprobs, out=logits)
            # Each row's results are divided by the mass that it keeps, which spares a pass over all its probabilities.
            masses = _keep_the_counted(probs, masks)
            logprobs[span] = all_logprobs[at] - masses.log()[at[0]]
            entropies[span] = (masses.log() - all_logprobs.mul_(probs).sum(-1) / masses)[at[0]]
            if token_loss is None:
                return
            with torch.set_grad_enabled(learn):
                leaf = logprobs[span].clone().requires_grad_(learn)
                chunk_loss = token_loss(span, leaf)
            loss.add_(chunk_loss.detach())
            if not chunk_loss.requires_grad:
                return
            # d logprob / d logits = (one-hot - probs) * scale
            slopes = torch.autograd.grad(chunk_loss, leaf)[0] * scales[chunk][at[0], 0]
            row_slopes = slopes.new_zeros(len(probs)).index_put_(at[:1], slopes, accumulate=True)
            grad_logits = probs.mul_(-(row_slopes / masses)[:, None]).index_put_(at, slopes, accumulate=True)
            if grad_hidden is not None:
                grad_hidden[chunk] = matmul.product(grad_logits.to(weight.dtype), weight)
            if grad_weight is not None:
                matmul.add_product(grad_weight, grad_logits.T, hidden[chunk])
            if grad_bias is not None:
                grad_bias.add_(grad_logits.sum(0))
            if grad_down is not None and up is not None:
                grad_down[chunk].addmm_(grad_logits, up)
            if grad_up is not None and down is not None:
                grad_up.addmm_(grad_logits.T, down[chunk])

        for chunk, span in _chunks(targets, size):
            score_chunk(chunk, span)
        ctx.mark_non_differentiable(logprobs, entropies)
        return logprobs, entropies, loss

    @staticmethod
    def backward(ctx: Any, _logprobs: Tensor, _entropies: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(None if part is None else part.mul_(grad) for part in grads), None, None, None, None


def _exclude_the_unlisted(logits: Tensor, masks: Sequence[SamplingMask]) -> None:
    listed = {row: mask for row, mask in enumerate(masks) if len(mask) and not sampling_masks.is_counted(mask)}
    if not listed:
        return
    sizes = [len(mask) for mask in listed.values()]
    arrays = np.array(list(listed)), np.repeat(list(listed), sizes), np.concatenate(list(listed.values()))
    truncated_rows, rows, ids = (torch.as_tensor(array, device=logits.device) for array in arrays)
    values = logits[rows, ids]
    logits.index_fill_(0, truncated_rows, EXCLUDED_LOGIT).index_put_((rows, ids), values)


def _keep_the_counted(probs: Tensor, masks: Sequence[SamplingMask]) -> Tensor:
    """In each row that has a counted mask, set to 0 all but the sampled token and its likeliest others.

    Return the mass that is left in each row, which is exactly 1 for the other rows.
    """
    masses = probs.new_ones(len(probs))
    rows = [row for row, mask in enumerate(masks) if sampling_masks.is_counted(mask)]
    if not rows:
        return masses
    sizes, tokens = zip(*(sampling_masks.size_and_token(masks[row]) for row in rows), strict=True)
    sampled = torch.tensor(rows, device=probs.device), torch.tensor(tokens, device=probs.device)
    sampled_probs = probs[sampled]
    probs[sampled] = 2.0  # Above every probability, so the sampled token is kept wherever it now ranks.
    # A teacher's head may have fewer rows of padding than the policy's.
    keep_top_k(probs, rows, [min(size, probs.shape[1]) for size in sizes])
    probs[sampled] = sampled_probs
    masses[rows] = probs.sum(-1)[rows]
    return masses
