"""The steps of SFT: rows become samples whose marked tokens have a cross-entropy loss."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from ramet.chat.renderer import Renderer, TokenLimit, TrainingSequence
from ramet.data.config import DataConfig
from ramet.data.sft_dataset import SFTDataset, SFTExample
from ramet.errors import UserError
from ramet.files.images import with_data_urls
from ramet.records import Sample, targets_at


@dataclass
class SFTBatch:
    samples: list[Sample] = field(default_factory=list)
    row_counts: Counter[str] = field(default_factory=lambda: Counter(read=0, cut=0, dropped=0))
    """A row is cut if `seq_len` takes some of its trained tokens. It is dropped if none is left, or it is invalid."""


@dataclass(frozen=True)
class ModelLimits:
    """What the model can take. None stands for no limit."""

    tokens: int | None = None
    vocabulary: int | None = None


class SFTLoader:
    """The rows of a dataset as samples, numbered through all epochs."""

    def __init__(
        self, config: DataConfig, dataset: SFTDataset, renderer: Renderer, limits: ModelLimits | None = None
    ) -> None:
        self.config = config
        self.dataset = dataset
        self._renderer = renderer
        self._limits = limits or ModelLimits()
        usable = config.seq_len or self._limits.tokens
        self._token_limit = TokenLimit(usable, truncates=bool(config.seq_len)) if usable else None
        roles = {role for role, trained in config.loss_mask if trained}
        self._roles = frozenset(roles | {"developer"} if "system" in roles else roles)

    def batch(self, start: int, stop: int) -> SFTBatch:
        batch = SFTBatch()
        for number in range(start, stop):
            try:
                samples, cut = self.samples(self.dataset.at(*divmod(number, len(self.dataset))))
            except UserError:
                if not self.config.drop_invalid_rows:
                    raise
                samples, cut = [], False
            batch.samples += samples
            batch.row_counts.update(read=1, cut=int(cut), dropped=int(not samples))
        return batch

    def samples(self, example: SFTExample) -> tuple[list[Sample], bool]:
        """Return what is trained of a row, and whether it is cut. An invalid row raises `UserError`."""
        try:
            sequences = self._render(example)
            for sequence in sequences:
                if not (sequence.is_complete or self.config.seq_len) and sequence.trains_from(1):
                    raise self._too_long(f"over {self._limits.tokens}")
            samples = [sample for sample in map(self._cut, sequences) if len(sample.targets)]
            for sample in samples:
                self._check_fits_the_model(sample)
        except UserError as error:
            raise UserError(f"{example.location}: {error}") from None
        seq_len = self.config.seq_len
        cut = bool(samples and seq_len and any(sequence.trains_from(seq_len) for sequence in sequences))
        return samples, cut

    def preview(self, start: int = 0) -> tuple[str, list[tuple[str, bool]]] | None:
        """Show the first row from `start` on that trains something, if the next batch has one.

        The result is where the row is from, and its last sequence in pieces, each with whether it is trained.
        """
        for number in range(start, min(start + self.config.batch_size, len(self.dataset))):
            if samples := self.batch(number, number + 1).samples:
                trained = set(samples[-1].targets["index"].tolist())
                runs = groupby(enumerate(samples[-1].token_ids.tolist()), key=lambda pair: pair[0] in trained)
                pieces = [(self._renderer.decode([token for _, token in run]), is_trained) for is_trained, run in runs]
                return self.dataset.at(0, number).location, pieces
        return None

    def _render(self, example: SFTExample) -> list[TrainingSequence]:
        if not example.trained:
            return []
        if example.token_ids is not None:
            return [TrainingSequence(example.token_ids, [True] * len(example.token_ids))]
        if example.messages is None:
            return [self._renderer.text_sequence(example.text or "", self._token_limit)]
        sequences = self._renderer.training_sequences(
            with_data_urls(example.messages), example.tools, self._roles, example.template_args, self._token_limit
        )
        has_trained_role = any(message["role"] in self._roles for message in example.messages)
        if not has_trained_role and not any(sequence.trains_from(0) for sequence in sequences):
            roles = " or ".join(role for role, trained in self.config.loss_mask if trained) or "none"
            raise UserError(f"this row has no message of a role that data.loss_mask trains ({roles}).")
        return sequences

    def _cut(self, sequence: TrainingSequence) -> Sample:
        seq_len = self.config.seq_len
        indices = 1 + np.flatnonzero(sequence.trained[1:seq_len])  # nothing predicts the first token
        targets = targets_at(indices, temperature=1, ce_weight=1)
        return Sample(np.array(sequence.token_ids[:seq_len], np.int64), targets, images=sequence.images)

    def _check_fits_the_model(self, sample: Sample) -> None:
        longest = self._limits.tokens
        if longest and len(sample.token_ids) > longest:
            raise self._too_long(str(len(sample.token_ids)))
        highest = int(sample.token_ids.max())
        if self._limits.vocabulary and highest >= self._limits.vocabulary:
            raise UserError(
                f"this row has the token {self._renderer.decode([highest])!r} (id {highest}), and the model's "
                f"embedding has only {self._limits.vocabulary} rows. Use the model's own tokenizer and template, "
                "or save a model whose embedding was resized for this tokenizer."
            )

    def _too_long(self, count: str) -> UserError:
        longest = self._limits.tokens
        return UserError(
            f"this row has {count} tokens, and the model takes at most {longest}. "
            f"To cut such rows, set data.seq_len = {longest}."
        )
