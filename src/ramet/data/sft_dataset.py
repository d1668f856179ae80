"""Which row of which part comes at each position of an epoch: mixing and shuffling.

The examples of an SFT run, in the order in which it trains on them.
"""

import hashlib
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
_ROWS, _TURNS, _TOKENS = range(3)


class Order:
    """Each part gets exactly its share of an epoch, and goes through all of its rows before it repeats one."""

    def __init__(self, sizes: list[int], config: DataConfig, seed: int) -> None:
        self._sizes, self._shuffle, self._seed = sizes, config.shuffle, seed
        self._starts = np.cumsum([0, *sizes])
        self._counts = _rows_per_epoch(sizes, config)
        # A batch can straddle two epochs.
        self._epoch = lru_cache(maxsize=2)(self._lay_out)

    def __len__(self) -> int:
        return sum(self._counts)

    def at(self, epoch: int, position: int) -> tuple[int, int]:
        """The part, and the row in it."""
        row = self._epoch(epoch)[position]
        part = int(np.searchsorted(self._starts, row, side="right")) - 1
        return part, int(row - self._starts[part])

    def _lay_out(self, epoch: int) -> NDArray[np.intp]:
        """Rows are numbered through all parts."""
        rows = np.concatenate([self._starts[part] + self._draws(part, epoch) for part in range(len(self._sizes))])
        if len(self._sizes) == 1:
            return rows
        if self._shuffle:
            return rows[self._permutation(len(rows), _TURNS, epoch)]
        evenly_spread = np.concatenate([(np.arange(count) + 0.5) / count for count in self._counts])
        return rows[np.argsort(evenly_spread, kind="stable")]

    def _draws(self, part: int, epoch: int) -> NDArray[np.intp]:
        """A part is an endless series of passes over its rows, and an epoch takes up where the last one stopped."""
        size, count = self._sizes[part], self._counts[part]
        first_pass, skipped = divmod(epoch * count, size)
        if not self._shuffle:
            return np.arange(skipped, skipped + count) % size
        passes = range(first_pass, first_pass + -(-(skipped + count) // size))
        rows = np.concatenate([self._permutation(size, _ROWS, part, number) for number in passes])
        return rows[skipped : skipped + count]

    def _permutation(self, size: int, *purpose: int) -> NDArray[np.intp]:
        return np.argsort(_random_numbers(size, self._seed, *purpose), kind="stable")


def _rows_per_epoch(sizes: list[int], config: DataConfig) -> list[int]:
    """Return how many rows each part gives to an epoch. By default it gives each of its rows once."""
    stops_at_first = config.stopping_strategy == "first_exhausted"
    if config.probabilities is None and not stops_at_first:
        return sizes
    shares = config.probabilities or [1.0] * len(sizes)
    last = min if stops_at_first else max
    rows_per_share = last(size / share for size, share in zip(sizes, shares, strict=True))
    if rows_per_share * sum(shares) > MAX_EPOCH_ROWS:
        raise UserError(f"With these `probabilities`, an epoch is over the limit of {MAX_EPOCH_ROWS:,} rows.")
    return [max(1, round(rows_per_share * share)) for share in shares]


def random_tokens(count: int, vocabulary: int, seed: int, row: int) -> list[int]:
    return (_random_numbers(count, seed, _TOKENS, row) % vocabulary).tolist()


def _random_numbers(count: int, seed: int, *purpose: int) -> NDArray[np.uint64]:
    """NumPy keeps a bit generator's raw stream the same in every release, unlike its shuffles."""
    return np.random.PCG64(np.random.SeedSequence(seed % 2**64, spawn_key=purpose)).random_raw(count)


FAKE_LENGTH = 2048
FAKE_VOCABULARY = 256
"""Every tokenizer has this many tokens, and which ones a step runs makes no difference to its cost."""


class SFTDataset(ABC):
    """Rows are numbered from 0 through all parts of a mixture, in the order in which they are stored."""

    def __init__(self, sizes: list[int], config: DataConfig, seed: int) -> None:
        self._order = Order(sizes, config, seed)
        self._starts = [0, *accumulate(sizes)]

    def __len__(self) -> int:
        """The rows of an epoch, after mixing."""
        return len(self._order)

    @property
    def row_count(self) -> int:
        """The rows that are stored, each counted once."""
        return self._starts[-1]

    def at(self, epoch: int, position: int) -> SFTExample:
        """Both count from 0. It depends on nothing but them, the seed and the data, so a resume needs no state."""
        return self._example(*self._order.at(epoch, position))

    def row_number_at(self, epoch: int, position: int) -> int:
        part, index = self._order.at(epoch, position)
        return self._starts[part] + index

    def row(self, number: int) -> SFTExample:
        return self._example(*self._locate(number))

    def location(self, number: int) -> str:
        """Return the row's `file:line`, which is known even if the row cannot be read."""
        return self._where(*self._locate(number))

    def check_shapes(self) -> None:
        """Read every row, and raise `UserError` for the first whose shape is wrong."""
        for number in range(self.row_count):
            self.row(number)

    def rows_among_first(self, count: int) -> NDArray[np.bool_]:
        """Return, for each stored row, whether it is among the first `count` that a run takes, through all epochs."""
        taken = np.zeros(self.row_count, np.bool_)
        for number in range(count):
            epoch, position = divmod(number, len(self))
            if position == 0 and taken.all():
                break
            taken[self.row_number_at(epoch, position)] = True
        return taken

    @property
    def fingerprint(self) -> str:
        """It changes when a row is edited, added or moved, and not when a file is moved or encoded anew."""
        return hashlib.sha256(self._content().encode()).hexdigest()[:16]

    def _locate(self, number: int) -> tuple[int, int]:
        part = bisect_right(self._starts, number) - 1
        return part, number - self._starts[part]

    @abstractmethod
    def _where(self, part: int, index: int) -> str: ...

    @abstractmethod
    def _example(self, part: int, index: int) -> SFTExample: ...

    @abstractmethod
    def _content(self) -> str: ...


def open_sft_dataset(
    config: DataConfig, seed: int, *, held_out: bool = False, vocabulary: int = FAKE_VOCABULARY
) -> SFTDataset:
    """With `held_out`, the default split is the validation or test split. Fake token ids are below `vocabulary`."""
    if config.type == "fake":
        return _FakeExamples(config, seed, vocabulary)
    return _StoredExamples(config, seed, held_out)


class _StoredExamples(SFTDataset):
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

    def _where(self, part: int, index: int) -> str:
        return self._readers[part].rows.location(index)

    def _example(self, part: int, index: int) -> SFTExample:
        reader = self._readers[part]
        return reader.example(index, reader.rows[index])

    def _content(self) -> str:
        return " ".join(reader.rows.fingerprint for reader in self._readers)


class _FakeExamples(SFTDataset):
    def __init__(self, config: DataConfig, seed: int, vocabulary: int) -> None:
        self._length = config.seq_len or FAKE_LENGTH
        self._seed = seed
        self._vocabulary = vocabulary
        super().__init__([config.size], config.model_copy(update={"probabilities": None}), seed)

    def _where(self, part: int, index: int) -> str:
        return f"fake:{index + 1}"

    def _example(self, part: int, index: int) -> SFTExample:
        token_ids = random_tokens(self._length, self._vocabulary, self._seed, index)
        return SFTExample(self._where(part, index), token_ids=token_ids)

    def _content(self) -> str:
        return f"fake {len(self)} {self._seed}"
