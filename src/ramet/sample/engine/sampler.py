"""From logits to the next token of each job.

Top-k and top-p. What they keep is recorded, so that the trainer can normalise over the same set.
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
    token: int
    logprob: float
    sampling_mask: "SamplingMask | None"
    likeliest: dict[int, float] | None = None


def sample_tokens(logits: Tensor, jobs: list[SequenceState]) -> list[SampledToken]:
    """Sample by inverting the distribution function. Temperature 0 is greedy, with the log-probabilities of 1."""
    temperatures = logits.new_tensor([job.request.temperature for job in jobs])[:, None]
    logprobs = logits.div_(temperatures.where(temperatures > 0, 1.0)).log_softmax(-1)
    requests = [job.request for job in jobs]
    probs = logprobs.exp()
    truncate(probs, requests)
    cumulative = probs.cumsum(-1, dtype=torch.float64)  # in fp32, rare tokens would get no room at all
    totals = cumulative[:, -1:]
    if not (totals > 0).all():
        raise RunError("The model's logits are not finite. Its weights may have diverged: try a lower learning rate.")
    points = cumulative.new_tensor([_uniform(job.request.seed, len(job.completion.token_ids)) for job in jobs])
    tokens = torch.searchsorted(cumulative, points[:, None] * totals, right=True)
    if not all(request.temperature for request in requests):
        tokens = tokens.where(temperatures > 0, probs.argmax(-1, keepdim=True))
    sampled = logprobs.gather(1, tokens)
    truncated = [row for row, request in enumerate(requests) if truncates(request)]
    if truncated:
        sampled[truncated] = (probs.gather(1, tokens) / totals).log().float()[truncated]
    likeliest: list[dict[int, float] | None] = [None] * len(jobs)
    for row, request in enumerate(requests):
        if request.top_logprobs:
            renormalised = (probs[row] / totals[row, 0]).log() if truncates(request) else logprobs[row]
            likeliest[row] = _likeliest(renormalised, request.top_logprobs)
    token_ids = tokens[:, 0].tolist()
    return list(
        map(SampledToken, token_ids, sampled[:, 0].tolist(), record_masks(probs, requests, token_ids), likeliest)
    )


def _likeliest(logprobs: Tensor, count: int) -> dict[int, float]:
    values, ids = logprobs.topk(min(count, len(logprobs)))
    return dict(zip(ids[values.isfinite()].tolist(), values.tolist(), strict=False))


def _uniform(seed: int, position: int) -> float:
    """In [0, 1), and keyed: a request's randomness does not depend on its batch, its device or a preemption."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 12) / 2**52


def truncates(request: Request) -> bool:
    return request.top_k is not None or request.top_p < 1


def truncate(probs: Tensor, requests: Sequence[Request]) -> None:
    """Set to 0 what each row of `probs` [B, V] does not keep. The rest is not renormalised.

    Top-k comes first. Top-p then keeps the fewest tokens that hold that share of what is left.
    """
    vocabulary = probs.shape[1]
    sizes = {row: request.top_k for row, request in enumerate(requests) if request.top_k and request.top_k < vocabulary}
    if sizes:
        keep_top_k(probs, list(sizes), list(sizes.values()))
    shares = {row: request.top_p for row, request in enumerate(requests) if request.top_p < 1}
    if shares:
        keep_top_p(probs, list(shares), list(shares.values()))


def record_masks(probs: Tensor, requests: Sequence[Request], tokens: Sequence[int]) -> list["SamplingMask | None"]:
    """Describe what `truncate` left of each row, for the requests that ask for it."""
    masks: list[SamplingMask | None] = [None] * len(requests)
    rows = [row for row, request in enumerate(requests) if request.return_sampling_mask and truncates(request)]
    if not rows:
        return masks
    # A byte for each token crosses from an accelerator, in one copy. On a CPU, numpy compares faster than torch.
    kept = probs.numpy() > 0 if probs.is_cpu else (probs > 0).cpu().numpy()
    for row in rows:
        size = int(np.count_nonzero(kept[row]))
        if size <= sampling_masks.MAX_LISTED or requests[row].full_sampling_mask:
            masks[row] = sampling_masks.listed(np.flatnonzero(kept[row]))
        else:
            masks[row] = sampling_masks.counted(size, tokens[row])
    return masks
