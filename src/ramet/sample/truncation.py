"""Top-k and top-p. The kept ids are recorded, so that the trainer can normalise over the same set."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ramet.records import Request

FIRST_CANDIDATES = 256
"""Top-p looks at this many tokens first. They mostly suffice, and sorting a whole vocabulary is slow."""


def truncate(logprobs: Tensor, requests: Sequence[Request]) -> list[NDArray[np.int32] | None]:
    """Renormalise each row of [B, V] over its kept ids, in place. Returns them, or None where nothing is cut."""
    rows_by_rule = defaultdict(list)
    for row, request in enumerate(requests):
        if request.top_k is not None or request.top_p < 1:
            rows_by_rule[request.top_k, request.top_p].append(row)
    kept: list[NDArray[np.int32] | None] = [None] * len(requests)
    for (top_k, top_p), rows in rows_by_rule.items():
        whole = logprobs[rows]
        values, ids, inside = _likeliest(whole, top_k, top_p)
        renormalised = values.masked_fill_(~inside, -torch.inf).log_softmax(-1)
        logprobs[rows] = whole.fill_(-torch.inf).scatter_(1, ids, renormalised)
        for row, candidates, count in zip(rows, ids.cpu().numpy(), inside.sum(-1).tolist(), strict=True):
            kept[row] = np.sort(candidates[:count].astype(np.int32))
    return kept


def _likeliest(logprobs: Tensor, top_k: int | None, top_p: float) -> tuple[Tensor, Tensor, Tensor]:
    """Candidates [B, K], likeliest first: their log-probabilities, their ids, and whether they are kept.

    Top-k comes first. Top-p then keeps the fewest tokens that hold that share of what is left.
    """
    vocabulary = logprobs.shape[-1]
    count = min(top_k or FIRST_CANDIDATES, vocabulary)
    while True:
        values, ids = logprobs.topk(count)
        probs = (values.softmax(-1) if top_k else values.exp()).double()
        mass = probs.cumsum(-1)
        if top_k or count == vocabulary or (mass[:, -1] >= top_p).all():
            return values, ids, (mass - probs < top_p) | (top_p == 1)
        count = min(16 * count, vocabulary)
