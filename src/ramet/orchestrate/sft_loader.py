"""Tokenizes the examples of an SFT dataset into batches of samples for the trainer.

The renderer applies the chat template and says which tokens are trained. This module cuts each sequence to
`data.seq_len`, checks that the model can take it, and gives each trained token a cross-entropy weight of 1. The SFT
recipe calls it for every step, and `row_check` calls it for every row before the first step.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from ramet.chat.renderer import Renderer, TokenLimit, TrainingSequence
from ramet.data.config import DataConfig
from ramet.data.sft_dataset import SFTDataset
from ramet.data.shapes import SFTExample
from ramet.errors import UserError
from ramet.files.images import with_data_urls
from ramet.records import Sample, targets_at


@dataclass
class SFTBatch:
    """The samples that some rows gave. A row may give no sample, one, or one for each of its turns."""

    samples: list[Sample] = field(default_factory=list)
    row_counts: Counter[str] = field(default_factory=lambda: Counter(read=0, cut=0, dropped=0))
    """A row is `cut` if it loses trained tokens to `seq_len`, and `dropped` if it is invalid or has none left."""


@dataclass(frozen=True)
class ModelLimits:
    """The longest sequence that the model takes, and the size of its embedding. None stands for no limit."""

    tokens: int | None = None
    vocabulary: int | None = None


class SFTLoader:
    """Makes batches from a dataset. It keeps no position, so any range of rows can be asked for at any time."""

    def __init__(
        self, config: DataConfig, dataset: SFTDataset, renderer: Renderer, limits: ModelLimits | None = None
    ) -> None:
        self.config = config
        self.dataset = dataset
        self._renderer = renderer
        self._limits = limits or ModelLimits()
        # The renderer need not tokenize a long row far past the point where it is cut or refused.
        max_tokens = config.seq_len or self._limits.tokens
        self._token_limit = TokenLimit(max_tokens, truncates=bool(config.seq_len)) if max_tokens else None
        roles = {role for role, is_trained in config.loss_mask if is_trained}
        if "system" in roles:
            roles.add("developer")
        self._trained_roles = frozenset(roles)

    def batch(self, start: int, stop: int) -> SFTBatch:
        """Return the rows from `start` up to `stop` as a batch. The numbering continues across epochs."""
        batch = SFTBatch()
        for rows_so_far in range(start, stop):
            epoch, position = divmod(rows_so_far, len(self.dataset))
            try:
                samples, is_cut = self.samples(self.dataset.at(epoch, position))
            except UserError:
                if not self.config.drop_invalid_rows:
                    raise
                samples = []
                is_cut = False
            batch.samples += samples
            batch.row_counts.update(read=1, cut=int(is_cut), dropped=int(not samples))
        return batch

    def samples(self, example: SFTExample) -> tuple[list[Sample], bool]:
        """Return the samples of one example, and whether `seq_len` cut it. An invalid example raises `UserError`."""
        seq_len = self.config.seq_len
        try:
            sequences = self._render(example)
            for sequence in sequences:
                if not seq_len and not sequence.is_complete and sequence.trains_from(1):
                    raise self._too_long_error(f"over {self._limits.tokens}")
            samples = [self._to_sample(sequence) for sequence in sequences]
            samples = [sample for sample in samples if len(sample.targets)]
            for sample in samples:
                self._check_fits_model(sample)
        except UserError as error:
            raise UserError(f"{example.location}: {error}") from None
        if not samples or not seq_len:
            return samples, False
        return samples, any(sequence.trains_from(seq_len) for sequence in sequences)

    def preview(self, start: int = 0) -> tuple[str, list[tuple[str, bool]]] | None:
        """Decode the first row from `start` on that has trained tokens, to show the user what is trained.

        Return the row's location, and its last sample as pieces of text, each with whether it is trained. Return None
        if there is no such row within one batch.
        """
        for position in range(start, min(start + self.config.batch_size, len(self.dataset))):
            samples = self.batch(position, position + 1).samples
            if samples:
                return self.dataset.at(0, position).location, self._decode_in_pieces(samples[-1])
        return None

    def _decode_in_pieces(self, sample: Sample) -> list[tuple[str, bool]]:
        trained_indices = set(sample.targets["index"].tolist())
        token_ids = sample.token_ids.tolist()
        pieces = []
        for is_trained, indices in groupby(range(len(token_ids)), key=lambda index: index in trained_indices):
            text = self._renderer.decode([token_ids[index] for index in indices])
            pieces.append((text, is_trained))
        return pieces

    def _render(self, example: SFTExample) -> list[TrainingSequence]:
        """Tokenize an example. A template that rewrites earlier turns makes a conversation several sequences."""
        if not example.trained:
            return []
        if example.token_ids is not None:
            return [TrainingSequence(example.token_ids, [True] * len(example.token_ids))]
        if example.messages is None:
            return [self._renderer.text_sequence(example.text or "", self._token_limit)]
        messages = with_data_urls(example.messages)
        sequences = self._renderer.training_sequences(
            messages, example.tools, self._trained_roles, example.template_args, self._token_limit
        )
        has_trained_role = any(message["role"] in self._trained_roles for message in messages)
        if not has_trained_role and not any(sequence.trains_from(0) for sequence in sequences):
            roles = " or ".join(role for role, is_trained in self.config.loss_mask if is_trained) or "none"
            raise UserError(f"this row has no message of a role that data.loss_mask trains ({roles}).")
        return sequences

    def _to_sample(self, sequence: TrainingSequence) -> Sample:
        """Cut a sequence to `seq_len`, and make its trained tokens the targets."""
        seq_len = self.config.seq_len
        indices = 1 + np.flatnonzero(sequence.trained[1:seq_len])  # Nothing predicts the first token.
        targets = targets_at(indices, temperature=1, ce_weight=1)
        return Sample(np.array(sequence.token_ids[:seq_len], np.int64), targets, images=sequence.images)

    def _check_fits_model(self, sample: Sample) -> None:
        if self._limits.tokens and len(sample.token_ids) > self._limits.tokens:
            raise self._too_long_error(str(len(sample.token_ids)))
        highest_id = int(sample.token_ids.max())
        if self._limits.vocabulary and highest_id >= self._limits.vocabulary:
            raise UserError(
                f"this row has the token {self._renderer.decode([highest_id])!r} (id {highest_id}), and the model's "
                f"embedding has only {self._limits.vocabulary} rows. Use the model's own tokenizer and template, "
                "or save a model whose embedding was resized for this tokenizer."
            )

    def _too_long_error(self, token_count: str) -> UserError:
        return UserError(
            f"this row has {token_count} tokens, and the model takes at most {self._limits.tokens}. "
            f"To cut such rows, set data.seq_len = {self._limits.tokens}."
        )
