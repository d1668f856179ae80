"""Runs the model on the batch that the scheduler chose, and samples the next tokens.

`ModelRunner` runs the whole batch in one forward pass over the shared KV cache. A model with recurrent or sparse
attention layers cannot use that cache, so `SequentialModelRunner` runs its sequences one at a time.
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
from ramet.records import Request
from ramet.sample.engine.attention import CachedLayout, KVCache, SlotPath
from ramet.sample.engine.sampler import SampledToken, sample_tokens
from ramet.sample.engine.scheduler import Chunk, ScheduledBatch, SequenceState

MAX_LOGIT_ROWS = 128
"""While a prompt is scored, the logits of at most this many positions exist at a time."""


class ModelRunner:
    """Runs each batch in one forward pass, over a KV cache of `capacity` slots that all sequences share."""

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self._model = model
        self._capacity = capacity
        self.kv_cache = KVCache(capacity)
        self._routes_by_slot: NDArray[np.int16] | None = None

    @torch.inference_mode()
    def run(self, batch: ScheduledBatch) -> list[SampledToken]:
        """Run the batch's chunks, and return the next token of each sequence in `batch.to_sample`."""
        chunks = sorted(batch.chunks, key=_prefix_order)
        tokens: list[int] = []
        positions: list[int] = []
        slots: list[int] = []
        for seq, start in chunks:
            tokens += seq.tokens[start : len(seq.slots)]
            positions += range(start, len(seq.slots))
            slots += seq.slots[start:]

        # Sequences whose tokens are all the same end in the same slot, so they share one row of logits.
        row_by_slot = {slot: row for row, slot in enumerate(slots)}
        last_rows = [row_by_slot[seq.slots[-1]] for seq in batch.to_sample]
        distinct_rows, logit_row_of_seq = np.unique(last_rows, return_inverse=True)

        def compute_logits(head: LMHead, hidden: Tensor) -> Tensor | None:
            _score_prompts(head, hidden, chunks)
            return head.logits(hidden[distinct_rows.tolist()]) if last_rows else None

        model = self._model
        model.routing.forced_routes = None
        paths = [SlotPath(np.array(seq.slots), start) for seq, start in chunks]
        logits = model(
            torch.tensor(tokens, device=model.device),
            torch.tensor(positions, device=model.device),
            CachedLayout(self.kv_cache, paths, model.device),
            compute_logits,
            _image_inputs(chunks),
        )
        if model.routing.records_routes:
            self._record_routes(slots, batch.to_sample)
        if not batch.to_sample:
            return []
        return sample_tokens(logits[logit_row_of_seq.tolist()], batch.to_sample)

    def _record_routes(self, slots: list[int], sequences: list[SequenceState]) -> None:
        """Store the experts of the tokens that just ran, and bring each sequence's `routes` up to date.

        They are stored by slot, because a sequence also needs the experts of a prefix that another sequence ran.
        """
        routes = self._model.routing.last_routes_for_replay()
        if self._routes_by_slot is None:
            self._routes_by_slot = np.empty((self._capacity, *routes.shape[1:]), np.int16)
        self._routes_by_slot[slots] = routes
        for seq in sequences:
            new_slots = seq.slots[len(seq.routes) :]
            seq.routes.extend(self._routes_by_slot[new_slots])


class SequentialModelRunner:
    """Runs one sequence at a time, each with a Hugging Face cache of its own."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model

    @torch.inference_mode()
    def run(self, batch: ScheduledBatch) -> list[SampledToken]:
        """Return the next token of each sequence in `batch.to_sample`.

        Chunks are ignored. A prompt runs whole once it has all its slots, because the Hugging Face caches of these
        models can only be continued by one token at a time.
        """
        self._model.routing.forced_routes = None
        if not batch.to_sample:
            return []
        logits = torch.cat([self._next_token_logits(seq) for seq in batch.to_sample])
        return sample_tokens(logits, batch.to_sample)

    def _next_token_logits(self, seq: SequenceState) -> Tensor:
        model = self._model
        if seq.model_state is None:
            seq.model_state = SingleSequence(use_cache=True)
        start = seq.model_state.length
        logits = model(
            torch.tensor(seq.tokens[start:], device=model.device),
            torch.arange(start, len(seq.tokens), device=model.device),
            seq.model_state,
            lambda head, hidden: head.logits(hidden[-1:]),
            _image_inputs([Chunk(seq, start)]),
        )
        if model.routing.records_routes:
            # After a preemption, the sequence runs tokens again whose routes it has already.
            seq.routes.extend(model.routing.last_routes_for_replay()[len(seq.routes) - start :])
        return logits


def measure_bytes_per_slot(model: LanguageModel) -> int:
    """Return the size of one token's keys and values in all layers, by running one token through the model."""
    runner = ModelRunner(model, capacity=1)
    seq = SequenceState(Request([0], 1), tokens=[0], slots=[0])
    runner.run(ScheduledBatch(chunks=[Chunk(seq, 0)]))
    return runner.kv_cache.bytes_per_slot


def _prefix_order(chunk: Chunk) -> tuple[list[str], list[int]]:
    """Return a sort key that puts sequences with a common prefix side by side, so that attention reads it once."""
    return [image.digest for image in chunk.seq.request.images], chunk.seq.tokens


def _image_inputs(chunks: Sequence[Chunk]) -> ImageInputs | None:
    if not any(seq.request.images for seq, _ in chunks):
        return None
    return build_image_inputs([TokenSpan(seq.request.images, start, len(seq.slots)) for seq, start in chunks])


def _score_prompts(head: LMHead, hidden: Tensor, chunks: Sequence[Chunk]) -> None:
    """Extend each sequence's `target_logprobs` by the positions that ran. `hidden` has the chunks' rows, in order."""
    first_row = 0
    for seq, start in chunks:
        # A sequence that was preempted may run positions again that it has scored already.
        while len(seq.target_logprobs) < min(len(seq.slots), len(seq.targets)):
            position = len(seq.target_logprobs)
            targets = seq.targets[position : min(position + MAX_LOGIT_ROWS, len(seq.slots))]
            row = first_row + position - start
            logprobs = head.logits(hidden[row : row + len(targets)]).log_softmax(-1)
            target_column = torch.tensor(targets, device=hidden.device)[:, None]
            seq.target_logprobs += logprobs.gather(1, target_column)[:, 0].tolist()
        first_row += len(seq.slots) - start
