"""From logits to the next token of each job."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ramet.errors import RunError
from ramet.sample.scheduler import Job
from ramet.sample.truncation import truncate


class Drawn(NamedTuple):
    token: int
    logprob: float
    kept: NDArray[np.int32] | None
    likeliest: dict[int, float] | None = None


def draw(logits: Tensor, jobs: list[Job]) -> list[Drawn]:
    """Sample by inverting the distribution function. Temperature 0 is greedy, with the log-probabilities of 1."""
    temperatures = logits.new_tensor([job.request.temperature for job in jobs])[:, None]
    logprobs = logits.div_(temperatures.where(temperatures > 0, 1.0)).log_softmax(-1)
    kept = truncate(logprobs, [job.request for job in jobs])
    cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)  # in fp32, rare tokens would get no room at all
    if not cumulative[:, -1].isfinite().all():
        raise RunError("The model's logits are not finite. Its weights may have diverged: try a lower learning rate.")
    points = cumulative.new_tensor([_uniform(job.request.seed, len(job.completion.token_ids)) for job in jobs])
    tokens = torch.searchsorted(cumulative, points[:, None] * cumulative[:, -1:], right=True)
    if not all(job.request.temperature for job in jobs):
        tokens = tokens.where(temperatures > 0, logprobs.argmax(-1, keepdim=True))
    likeliest = (_likeliest(logprobs, row, job.request.top_logprobs) for row, job in enumerate(jobs))
    return list(map(Drawn, tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist(), kept, likeliest))


def _likeliest(logprobs: Tensor, row: int, count: int) -> dict[int, float] | None:
    if not count:
        return None
    values, ids = logprobs[row].topk(min(count, logprobs.shape[1]))
    return dict(zip(ids[values.isfinite()].tolist(), values.tolist(), strict=False))


def _uniform(seed: int, position: int) -> float:
    """In [0, 1), and keyed: a request's randomness does not depend on its batch, its device or a preemption."""
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest) >> 12) / 2**52
