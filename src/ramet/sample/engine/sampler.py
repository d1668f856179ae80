"""Turns logits into the next token of each sequence, with temperature, top-k and top-p.

A token's log-probability is that of the distribution it was really sampled from: after the temperature, and
renormalised over the tokens that top-k and top-p allow. That set of tokens is recorded as a sampling mask (see
`ramet.sampling_masks`), so that the trainer can normalise over the same set.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ramet import sampling_masks
from ramet.errors import RunError
from ramet.model.top_k_top_p import keep_top_k, keep_top_p
from ramet.records import Request
from ramet.sample.engine.scheduler import SequenceState
from ramet.sampling_masks import SamplingMask


class SampledToken(NamedTuple):
    """One sampled token. The last two fields are None unless the request asks for them."""

    token: int
    logprob: float
    sampling_mask: "SamplingMask | None"
    top_logprobs: dict[int, float] | None = None


def sample_tokens(logits: Tensor, sequences: list[SequenceState]) -> list[SampledToken]:
    """Sample a token from each row of `logits` [sequences, vocabulary], which is overwritten.

    Temperature 0 picks the likeliest token, and reports the log-probabilities of temperature 1.
    """
    requests = [seq.request for seq in sequences]
    temperatures = logits.new_tensor([request.temperature for request in requests])[:, None]
    logprobs = logits.div_(temperatures.where(temperatures > 0, 1.0)).log_softmax(-1)
    probs = logprobs.exp()
    _apply_top_k_top_p(probs, requests)

    # This is inverse transform sampling. The sum is in fp64, because in fp32 a rare token would add nothing to it.
    cumulative = probs.cumsum(-1, dtype=torch.float64)
    totals = cumulative[:, -1:]
    if not (totals > 0).all():
        raise RunError("The model's logits are not finite. Its weights may have diverged: try a lower learning rate.")
    uniforms = cumulative.new_tensor([_uniform(seq.request.seed, len(seq.completion.token_ids)) for seq in sequences])
    tokens = torch.searchsorted(cumulative, uniforms[:, None] * totals, right=True)
    if any(request.temperature == 0 for request in requests):
        tokens = tokens.where(temperatures > 0, probs.argmax(-1, keepdim=True))

    token_logprobs = logprobs.gather(1, tokens)
    truncated_rows = [row for row, request in enumerate(requests) if _is_truncated(request)]
    if truncated_rows:
        renormalised = (probs.gather(1, tokens) / totals).log().float()
        token_logprobs[truncated_rows] = renormalised[truncated_rows]

    top_logprobs: list[dict[int, float] | None] = [None] * len(requests)
    for row, request in enumerate(requests):
        if request.top_logprobs:
            row_logprobs = (probs[row] / totals[row, 0]).log() if _is_truncated(request) else logprobs[row]
            top_logprobs[row] = _top_logprobs(row_logprobs, request.top_logprobs)

    token_ids = tokens[:, 0].tolist()
    masks = _sampling_masks(probs, requests, token_ids)
    return list(map(SampledToken, token_ids, token_logprobs[:, 0].tolist(), masks, top_logprobs))


def _uniform(seed: int, position: int) -> float:
    """Return a number in [0, 1) that depends only on the arguments, and so on no batch, device or preemption."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 12) / 2**52


def _is_truncated(request: Request) -> bool:
    return request.top_k is not None or request.top_p < 1


def _apply_top_k_top_p(probs: Tensor, requests: Sequence[Request]) -> None:
    """Set to 0 the probabilities that each row's request excludes. The others are not renormalised.

    Top-k comes first. Top-p then keeps the fewest tokens that hold that share of the remaining mass.
    """
    vocabulary_size = probs.shape[1]
    top_k_by_row = {
        row: request.top_k for row, request in enumerate(requests) if request.top_k and request.top_k < vocabulary_size
    }
    if top_k_by_row:
        keep_top_k(probs, list(top_k_by_row), list(top_k_by_row.values()))
    top_p_by_row = {row: request.top_p for row, request in enumerate(requests) if request.top_p < 1}
    if top_p_by_row:
        keep_top_p(probs, list(top_p_by_row), list(top_p_by_row.values()))


def _top_logprobs(logprobs: Tensor, count: int) -> dict[int, float]:
    """Return the `count` likeliest tokens with their log-probabilities, leaving out any that cannot be sampled."""
    values, token_ids = logprobs.topk(min(count, len(logprobs)))
    return dict(zip(token_ids[values.isfinite()].tolist(), values.tolist(), strict=False))


def _sampling_masks(probs: Tensor, requests: Sequence[Request], tokens: Sequence[int]) -> list["SamplingMask | None"]:
    """Describe the tokens that top-k and top-p left in each row of `probs`, for the requests that ask for it."""
    masks: list[SamplingMask | None] = [None] * len(requests)
    rows = [row for row, request in enumerate(requests) if request.return_sampling_mask and _is_truncated(request)]
    if not rows:
        return masks
    # On a CPU, numpy compares faster than torch. From an accelerator, only one byte for each token is copied.
    allowed = probs.numpy() > 0 if probs.is_cpu else (probs > 0).cpu().numpy()
    for row in rows:
        size = int(np.count_nonzero(allowed[row]))
        if size <= sampling_masks.MAX_LISTED or requests[row].full_sampling_mask:
            masks[row] = sampling_masks.listed(np.flatnonzero(allowed[row]))
        else:
            masks[row] = sampling_masks.counted(size, tokens[row])
    return masks
