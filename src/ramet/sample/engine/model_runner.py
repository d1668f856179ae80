"""Running a plan through the model, over the shared cache.

Running a plan through a model that cannot share prefixes: a request at a time, each on a stock cache of its own.

Scoring a prompt within the engine's steps, so that a long one is computed in chunks like any other prefill.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ramet.model.attention.interface import SingleSequence
from ramet.model.head import LMHead
from ramet.model.language_model import LanguageModel
from ramet.model.vision import ImageInputs, TokenSpan, build_image_inputs
from ramet.sample.engine.attention import CachedLayout, KVStore
from ramet.sample.engine.sampler import SampledToken, sample_tokens
from ramet.sample.engine.scheduler import ScheduledBatch, SequenceState


class ModelRunner:
    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self._model = model
        self.store, self._capacity = KVStore(capacity), capacity
        self._routes: NDArray[np.int16] | None = None  # by slot

    @torch.inference_mode()
    def run(self, plan: ScheduledBatch) -> list[SampledToken]:
        """The next token of each job of `plan.to_sample`."""
        spans = sorted(plan.spans, key=lambda span: _lineage(span[0]))  # relatives side by side
        tokens = [token for job, start in spans for token in job.tokens[start : len(job.slots)]]
        positions = [position for job, start in spans for position in range(start, len(job.slots))]
        row_of = {slot: row for row, slot in enumerate(slot for job, start in spans for slot in job.slots[start:])}
        rows, row_of_job = np.unique([row_of[job.slots[-1]] for job in plan.to_sample], return_inverse=True)

        def read_out(head: LMHead, hidden: Tensor) -> Tensor | None:
            score_prompts(head, hidden, spans)
            return head.logits(hidden[rows.tolist()]) if len(rows) else None

        device = self._model.device
        self._model.routing.forced_routes = None
        logits = self._model(
            torch.tensor(tokens, device=device),
            torch.tensor(positions, device=device),
            CachedLayout(self.store, [(np.array(job.slots), start) for job, start in spans], device),
            read_out,
            sight_of_jobs([(job, start, len(job.slots)) for job, start in spans]),
        )
        if self._model.routing.records_routes:
            self._record_routes(list(row_of), plan.to_sample)
        return sample_tokens(logits[row_of_job.tolist()], plan.to_sample) if plan.to_sample else []

    def _record_routes(self, slots: list[int], jobs: list[SequenceState]) -> None:
        taken = self._model.routing.last_routes_for_replay()
        if self._routes is None:
            self._routes = np.empty((self._capacity, *taken.shape[1:]), np.int16)
        self._routes[slots] = taken
        for job in jobs:
            job.routes.extend(self._routes[job.slots[len(job.routes) :]])


def _lineage(job: SequenceState) -> tuple[list[str], list[int]]:
    return [image.digest for image in job.request.images], job.tokens


def sight_of_jobs(spans: list[tuple[SequenceState, int, int]]) -> ImageInputs | None:
    if not any(job.request.images for job, _, _ in spans):
        return None
    return build_image_inputs([TokenSpan(job.request.images, start, stop) for job, start, stop in spans])


class PathRunner:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    @torch.inference_mode()
    def run(self, plan: ScheduledBatch) -> list[SampledToken]:
        """A prompt runs whole, once it has all its slots: stock caches are made to go on by one token only."""
        self._model.routing.forced_routes = None
        return (
            sample_tokens(torch.cat([self._logits(job) for job in plan.to_sample]), plan.to_sample)
            if plan.to_sample
            else []
        )

    def _logits(self, job: SequenceState) -> Tensor:
        model, path = self._model, job.state or SingleSequence(use_cache=True)
        job.state, start = path, path.length
        tokens = torch.tensor(job.tokens[start:], device=model.device)
        positions = torch.arange(start, len(job.tokens), device=model.device)
        image_inputs = sight_of_jobs([(job, start, len(job.tokens))])
        logits = model(tokens, positions, path, lambda head, hidden: head.logits(hidden[-1:]), image_inputs)
        if model.routing.records_routes:
            job.routes.extend(model.routing.last_routes_for_replay()[len(job.routes) - start :])
        return logits


MAX_ROWS = 128
"""So many rows of logits are held at a time."""


def score_prompts(head: LMHead, hidden: Tensor, spans: Sequence[tuple[SequenceState, int]]) -> None:
    """Record the log-probabilities that the step's tokens give to the jobs' `targets`. `hidden` has the spans' rows."""
    first_row = 0
    for job, start in spans:
        # A job that was preempted may run tokens again that it has scored already.
        while len(job.scores) < min(len(job.slots), len(job.targets)):
            position = len(job.scores)
            targets = job.targets[position : min(position + MAX_ROWS, len(job.slots))]
            row = first_row + position - start
            logprobs = head.logits(hidden[row : row + len(targets)]).log_softmax(-1)
            job.scores += logprobs.gather(1, torch.tensor(targets, device=hidden.device)[:, None])[:, 0].tolist()
        first_row += len(job.slots) - start
