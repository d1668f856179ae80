"""The examples of an SFT run, and the order in which the run trains on them.

`open_sft_dataset` opens each *part* of the data, which is a subset or a split, and mixes and shuffles their rows. The
example at a position depends only on the seed, the epoch and the data, so a run resumes from a count of rows alone.
`orchestrate/sft_loader.py` tokenizes the examples into batches.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from ramet.data.config import DataConfig
from ramet.data.load import open_rows
from ramet.data.shapes import ExampleReader, SFTExample, expected_columns
from ramet.errors import UserError

MAX_EPOCH_ROWS = 1_000_000_000
FAKE_LENGTH = 2048
FAKE_VOCABULARY = 256
"""Every tokenizer has at least this many tokens, and the cost of a step does not depend on which ids it runs."""

# Each use of the seed has a random stream of its own. Changing these numbers would change the order of resumed runs.
_SHUFFLE_STREAM = 0
_MIXING_STREAM = 1
_FAKE_TOKENS_STREAM = 2


class SFTDataset(ABC):
    """The examples of all parts of a dataset.

    An example is addressed in one of two ways. Its *row number* counts from 0 through the parts, in the order in which
    they are stored. Its *position* counts from 0 through an epoch, after mixing and shuffling.
    """

    def __init__(self, part_sizes: list[int], config: DataConfig, seed: int) -> None:
        self._order = _EpochOrder(part_sizes, config, seed)
        self._part_starts = [0, *accumulate(part_sizes)]

    def __len__(self) -> int:
        """Return the number of positions in an epoch. In a mixture, that may differ from `row_count`."""
        return len(self._order)

    @property
    def row_count(self) -> int:
        """Return the number of stored rows."""
        return self._part_starts[-1]

    @property
    def fingerprint(self) -> str:
        """Return a hash that changes when a row is edited, added or moved, but not when a file is moved or recoded."""
        return hashlib.sha256(self._describe_content().encode()).hexdigest()[:16]

    def at(self, epoch: int, position: int) -> SFTExample:
        """Return the example at a position of an epoch. Raise `UserError` if its row is invalid."""
        return self.row(self.row_number_at(epoch, position))

    def row_number_at(self, epoch: int, position: int) -> int:
        return self._order.row_number_at(epoch, position)

    def row(self, number: int) -> SFTExample:
        """Return the example with a row number. Raise `UserError` if its row is invalid."""
        return self._read_example(*self._part_and_index(number))

    def location(self, number: int) -> str:
        """Return the `file:line` of a row number, which is known even if the row is invalid."""
        return self._location(*self._part_and_index(number))

    def check_shapes(self) -> None:
        """Read every row, and raise `UserError` for the first that cannot be made into an example."""
        for number in range(self.row_count):
            self.row(number)

    def rows_among_first(self, count: int) -> NDArray[np.bool_]:
        """Return, for each row number, whether a run uses that row within its first `count` rows, over all epochs."""
        is_used = np.zeros(self.row_count, np.bool_)
        for rows_so_far in range(count):
            epoch, position = divmod(rows_so_far, len(self))
            if position == 0 and is_used.all():
                break
            is_used[self.row_number_at(epoch, position)] = True
        return is_used

    def _part_and_index(self, number: int) -> tuple[int, int]:
        part = bisect_right(self._part_starts, number) - 1
        return part, number - self._part_starts[part]

    @abstractmethod
    def _location(self, part: int, index: int) -> str: ...

    @abstractmethod
    def _read_example(self, part: int, index: int) -> SFTExample: ...

    @abstractmethod
    def _describe_content(self) -> str:
        """Return the text that the fingerprint hashes."""


def open_sft_dataset(
    config: DataConfig, seed: int, *, held_out: bool = False, vocabulary: int = FAKE_VOCABULARY
) -> SFTDataset:
    """Open the data that `config` describes.

    With `held_out`, the default split is the validation or test split. The ids of fake tokens are below `vocabulary`.
    """
    if config.type == "fake":
        return _FakeDataset(config, seed, vocabulary)
    return _StoredDataset(config, seed, held_out)


class _StoredDataset(SFTDataset):
    """Examples from files or from the hub."""

    def __init__(self, config: DataConfig, seed: int, held_out: bool) -> None:
        expected = expected_columns(config.columns)
        tables = [
            open_rows(
                str(config.name),
                revision=config.revision,
                subset=subset,
                split=split,
                held_out=held_out,
                files=config.files,
                reader=config.reader,
                expected=expected,
            )
            for subset, split in config.parts
        ]
        self._readers = [ExampleReader(rows, config.columns) for rows in tables]
        super().__init__([len(rows) for rows in tables], config, seed)

    def _location(self, part: int, index: int) -> str:
        return self._readers[part].rows.location(index)

    def _read_example(self, part: int, index: int) -> SFTExample:
        reader = self._readers[part]
        return reader.example(index, reader.rows[index])

    def _describe_content(self) -> str:
        return " ".join(reader.rows.fingerprint for reader in self._readers)


class _FakeDataset(SFTDataset):
    """Examples of seeded random token ids, for trying a setup without data."""

    def __init__(self, config: DataConfig, seed: int, vocabulary: int) -> None:
        self._length = config.seq_len or FAKE_LENGTH
        self._seed = seed
        self._vocabulary = vocabulary
        super().__init__([config.size], config.model_copy(update={"probabilities": None}), seed)

    def _location(self, part: int, index: int) -> str:
        return f"fake:{index + 1}"

    def _read_example(self, part: int, index: int) -> SFTExample:
        token_ids = _random_integers(self._length, self._seed, _FAKE_TOKENS_STREAM, index) % self._vocabulary
        return SFTExample(self._location(part, index), token_ids=token_ids.tolist())

    def _describe_content(self) -> str:
        return f"fake {len(self)} {self._seed}"


class _EpochOrder:
    """Maps the positions of each epoch to row numbers.

    Each part gets exactly its share of an epoch, and goes through all of its rows before it repeats one.
    """

    def __init__(self, part_sizes: list[int], config: DataConfig, seed: int) -> None:
        self._part_sizes = part_sizes
        self._part_starts = np.cumsum([0, *part_sizes])
        self._rows_per_epoch = _rows_per_epoch(part_sizes, config)
        self._shuffle = config.shuffle
        self._seed = seed
        # Two epochs are cached, because a batch can span the end of one and the start of the next.
        self._cached_epoch = lru_cache(maxsize=2)(self._build_epoch)

    def __len__(self) -> int:
        return sum(self._rows_per_epoch)

    def row_number_at(self, epoch: int, position: int) -> int:
        return int(self._cached_epoch(epoch)[position])

    def _build_epoch(self, epoch: int) -> NDArray[np.intp]:
        """Return the row number at every position of an epoch."""
        parts = range(len(self._part_sizes))
        rows = np.concatenate([self._part_starts[part] + self._rows_of_part(part, epoch) for part in parts])
        if len(parts) == 1:
            return rows
        if self._shuffle:
            return rows[self._permutation(len(rows), _MIXING_STREAM, epoch)]
        # Spread each part evenly over the epoch, so that the parts take turns.
        fractions_of_epoch = np.concatenate([(np.arange(count) + 0.5) / count for count in self._rows_per_epoch])
        return rows[np.argsort(fractions_of_epoch, kind="stable")]

    def _rows_of_part(self, part: int, epoch: int) -> NDArray[np.intp]:
        """Return the indices, within one part, of the rows that it contributes to an epoch.

        A part is an endless series of passes over its rows, and each epoch goes on where the previous one stopped.
        """
        size = self._part_sizes[part]
        count = self._rows_per_epoch[part]
        first_pass, start = divmod(epoch * count, size)
        stop = start + count
        if not self._shuffle:
            return np.arange(start, stop) % size
        passes = range(first_pass, first_pass + math.ceil(stop / size))
        rows = np.concatenate([self._permutation(size, _SHUFFLE_STREAM, part, number) for number in passes])
        return rows[start:stop]

    def _permutation(self, size: int, *stream: int) -> NDArray[np.intp]:
        return np.argsort(_random_integers(size, self._seed, *stream), kind="stable")


def _rows_per_epoch(part_sizes: list[int], config: DataConfig) -> list[int]:
    """Return how many rows each part contributes to an epoch. By default it contributes each of its rows once."""
    stops_at_first = config.stopping_strategy == "first_exhausted"
    if config.probabilities is None and not stops_at_first:
        return part_sizes
    shares = config.probabilities or [1.0] * len(part_sizes)
    # Multiplied by one of these scales, a part's share is exactly its size.
    scales = [size / share for size, share in zip(part_sizes, shares, strict=True)]
    scale = min(scales) if stops_at_first else max(scales)
    if scale * sum(shares) > MAX_EPOCH_ROWS:
        raise UserError(
            f"With these `probabilities`, an epoch is over the limit of {MAX_EPOCH_ROWS:,} rows. "
            'Make them more even, or set `stopping_strategy = "first_exhausted"`.'
        )
    return [max(1, round(scale * share)) for share in shares]


def _random_integers(count: int, seed: int, *stream: int) -> NDArray[np.uint64]:
    """Return raw output of a bit generator, which NumPy keeps the same in every release, unlike its shuffles."""
    seed_sequence = np.random.SeedSequence(seed % 2**64, spawn_key=stream)
    return np.random.PCG64(seed_sequence).random_raw(count)
