"""The examples of an SFT run, in the order in which it trains on them."""

import hashlib
from abc import ABC, abstractmethod

from ramet.data.config import DataConfig
from ramet.data.order import Order, random_tokens
from ramet.data.rows import open_rows
from ramet.data.shapes import Example, ExampleReader, expected_columns

__all__ = ["Example", "Examples", "open_examples"]


class Examples(ABC):
    _order: Order

    def __len__(self) -> int:
        """Rows per epoch, after mixing."""
        return len(self._order)

    def at(self, epoch: int, position: int) -> Example:
        """Both count from 0. It depends on nothing but them, the seed and the data, so a resume needs no state."""
        return self._example(*self._order.at(epoch, position))

    @property
    def fingerprint(self) -> str:
        """It changes when a row is edited, added or moved, and not when a file is moved or encoded anew."""
        return hashlib.sha256(self._content().encode()).hexdigest()[:16]

    @abstractmethod
    def check(self) -> None:
        """Reads every row, and raises `UserError` for the first bad one."""

    @abstractmethod
    def _example(self, part: int, index: int) -> Example: ...

    @abstractmethod
    def _content(self) -> str: ...


def open_examples(config: DataConfig, seed: int, *, vocabulary: int = 0) -> Examples:
    """Only fake data needs `vocabulary`, the number of token ids, and only to give an example."""
    return _FakeExamples(config, seed, vocabulary) if config.type == "fake" else _StoredExamples(config, seed)


class _StoredExamples(Examples):
    def __init__(self, config: DataConfig, seed: int) -> None:
        expected = expected_columns(config.columns)
        tables = [
            open_rows(str(config.name), revision=config.revision, subset=subset, split=split, expected=expected)
            for subset, split in config.parts
        ]
        self._readers = [ExampleReader(rows, config.columns) for rows in tables]
        self._order = Order([len(rows) for rows in tables], config, seed)

    def check(self) -> None:
        for reader in self._readers:
            for index, row in enumerate(reader.rows):
                reader.example(index, row)

    def _example(self, part: int, index: int) -> Example:
        reader = self._readers[part]
        return reader.example(index, reader.rows[index])

    def _content(self) -> str:
        return " ".join(reader.rows.fingerprint for reader in self._readers)


class _FakeExamples(Examples):
    def __init__(self, config: DataConfig, seed: int, vocabulary: int) -> None:
        self._length, self._seed, self._vocabulary = config.seq_len, seed, vocabulary
        self._order = Order([config.size], config.model_copy(update={"probabilities": None}), seed)

    def check(self) -> None:
        """No fake row is bad."""

    def _example(self, part: int, index: int) -> Example:
        if self._vocabulary < 1:
            raise ValueError("Fake examples need the size of the vocabulary.")
        return Example(f"fake:{index + 1}", token_ids=random_tokens(self._length, self._vocabulary, self._seed, index))

    def _content(self) -> str:
        return f"fake {len(self)} {self._seed}"
