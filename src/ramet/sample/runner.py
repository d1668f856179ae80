"""Running a plan through the model, and drawing the next tokens."""

import hashlib
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ramet.errors import RunError
from ramet.model.language_model import LanguageModel
from ramet.model.sight import Sight, Span, sight_of
from ramet.sample.cached_attention import CachedLayout, KVStore
from ramet.sample.scheduler import Job, Plan
from ramet.sample.truncation import truncate


class Drawn(NamedTuple):
    token: int
    logprob: float
    kept: NDArray[np.int32] | None
    likeliest: dict[int, float] | None = None


class Runner:
    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self._model = model
        self.store, self._capacity = KVStore(capacity), capacity
        self._routes: NDArray[np.int16] | None = None  # by slot

    @torch.inference_mode()
    def run(self, plan: Plan) -> list[Drawn]:
        """The next token of each job of `plan.sampling`."""
        spans = sorted(plan.spans, key=lambda span: _lineage(span[0]))  # relatives side by side
        tokens = [token for job, start in spans for token in job.tokens[start : len(job.slots)]]
        positions = [position for job, start in spans for position in range(start, len(job.slots))]
        row_of = {slot: row for row, slot in enumerate(slot for job, start in spans for slot in job.slots[start:])}
        rows, row_of_job = np.unique([row_of[job.slots[-1]] for job in plan.sampling], return_inverse=True)
        device = self._model.device
        self._model.routing.forced = None
        logits = self._model(
            torch.tensor(tokens, device=device),
            torch.tensor(positions, device=device),
            CachedLayout(self.store, [(np.array(job.slots), start) for job, start in spans], device),
            lambda head, hidden: head.logits(hidden[rows.tolist()]) if len(rows) else None,
            sight_of_jobs([(job, start, len(job.slots)) for job, start in spans]),
        )
        if self._model.routing.recorded:
            self._record_routes(list(row_of), plan.sampling)
        return draw(logits[row_of_job.tolist()], plan.sampling) if plan.sampling else []

    def _record_routes(self, slots: list[int], jobs: list[Job]) -> None:
        taken = self._model.routing.taken().sort().values.cpu().numpy()  # sorted, so that equal routes compare equal
        if self._routes is None:
            self._routes = np.empty((self._capacity, *taken.shape[1:]), np.int16)
        self._routes[slots] = taken
        for job in jobs:
            job.routes.extend(self._routes[job.slots[len(job.routes) :]])


def _lineage(job: Job) -> tuple[list[str], list[int]]:
    return [image.digest for image in job.request.images], job.tokens


def sight_of_jobs(spans: list[tuple[Job, int, int]]) -> Sight | None:
    if not any(job.request.images for job, _, _ in spans):
        return None
    return sight_of([Span(job.request.images, start, stop) for job, start, stop in spans])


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
