"""Checks the rows of an SFT run before its first step, so that a bad row cannot end the run hours later.

Each row is *read*, which checks its shape. The rows that the run will use are also *rendered*, which tokenizes them as
`SFTLoader` will. Large data is checked in chunks, by one forked process for each core. `recipes/sft_data.py` decides
which rows to check.
"""

import asyncio
import gc
import hashlib
import multiprocessing
import os
import signal
import sys
import threading
from collections import Counter, deque
from collections.abc import AsyncGenerator, Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ramet.data.sft_dataset import SFTDataset
from ramet.data.shapes import SFTExample
from ramet.errors import UserError
from ramet.orchestrate.sft_loader import SFTLoader

CHUNK_ROWS = 256
"""A process checks this many rows at a time."""
_QUEUED_CHUNKS_PER_PROCESS = 4
_MAX_INVALID_ROWS = 1000
"""A check that is going to refuse the data stops once it has found this many invalid rows."""
_MAX_CAUSES_IN_MESSAGE = 5
_MAX_ROWS_IN_MESSAGE = 20


class InvalidRow(NamedTuple):
    """A row that cannot be trained, and the error message that says why."""

    location: str
    message: str


class LeakedRow(NamedTuple):
    """The two locations of a row that is in both the validation data and the training data."""

    validation_location: str
    training_location: str


@dataclass
class RowCheckResult:
    """What a check found in some rows. The lists keep only their first few entries, so that memory stays flat."""

    counts: Counter[str] = field(default_factory=Counter)
    """How many rows were `read`, and how many of those are `trained`, `cut`, `invalid` or `overlapping`."""
    max_tokens: int = 0
    """The length of the longest sample that was rendered."""
    invalid_rows: list[InvalidRow] = field(default_factory=list)
    leaked_rows: list[LeakedRow] = field(default_factory=list)

    def add(self, other: "RowCheckResult") -> None:
        """Merge in the result for later rows."""
        self.counts.update(other.counts)
        self.max_tokens = max(self.max_tokens, other.max_tokens)
        self.invalid_rows = (self.invalid_rows + other.invalid_rows)[:_MAX_ROWS_IN_MESSAGE]
        self.leaked_rows = (self.leaked_rows + other.leaked_rows)[:_MAX_CAUSES_IN_MESSAGE]


@dataclass(frozen=True)
class RowCheck:
    """A check of some rows of one dataset."""

    loader: SFTLoader
    key: str
    """The config table that describes the data, such as `val.data`. Error messages name it."""
    read: NDArray[np.bool_]
    """For each stored row, whether to read it and check its shape."""
    rendered: NDArray[np.bool_]
    """For each row that is read, whether to render it too."""
    held_out: Mapping[bytes, str] = field(default_factory=dict)
    """The validation rows, as `content_hashes` returns them. No checked row may equal one of them."""

    async def run(self, advance: Callable[[int], None] = lambda rows: None) -> RowCheckResult:
        """Check the rows, and raise `UserError` if any is invalid or held out.

        With `drop_invalid_rows`, invalid rows are only counted. `advance` is called with the number of rows done.
        """
        result = RowCheckResult()
        refuses_invalid_rows = not self.loader.config.drop_invalid_rows
        async with aclosing(self._check_in_chunks()) as chunk_results:
            async for chunk_result in chunk_results:
                result.add(chunk_result)
                advance(result.counts["read"])
                if refuses_invalid_rows and result.counts["invalid"] >= _MAX_INVALID_ROWS:
                    break
        if refuses_invalid_rows and result.invalid_rows:
            raise UserError(self._describe_invalid_rows(result))
        if result.leaked_rows:
            raise UserError(_describe_leaked_rows(result))
        return result

    def require_something_to_train(self, result: RowCheckResult) -> None:
        """Raise `UserError`, with the likeliest cause, if none of the rendered rows has a trained token."""
        if result.counts["trained"]:
            return
        if result.invalid_rows:
            first_error = result.invalid_rows[0].message
            raise UserError(f"No row of {self.key} is left to use. The first is invalid:\n  {first_error}")
        seq_len = self.loader.config.seq_len
        if seq_len:
            raise UserError(
                f"No row has a token to train within {self.key}.seq_len ({seq_len}). Raise it, or unset it."
            )
        raise UserError(f"No row of {self.key} has a token to train. Check {self.key}.loss_mask, and the rows' marks.")

    def check_chunk(self, row_numbers: NDArray[np.intp]) -> RowCheckResult:
        """Check some rows in this process."""
        result = RowCheckResult()
        for number in row_numbers.tolist():
            result.counts["read"] += 1
            try:
                self._check_row(number, result)
            except UserError as error:
                result.counts["invalid"] += 1
                result.invalid_rows.append(InvalidRow(self.loader.dataset.location(number), str(error)))
        return result

    def _check_row(self, number: int, result: RowCheckResult) -> None:
        example = self.loader.dataset.row(number)
        validation_location = self.held_out.get(_content_hash(example)) if self.held_out else None
        if validation_location:
            result.counts["overlapping"] += 1
            result.leaked_rows.append(LeakedRow(validation_location, example.location))
        if self.rendered[number]:
            samples, is_cut = self.loader.samples(example)
            result.counts.update(trained=int(bool(samples)), cut=int(is_cut))
            for sample in samples:
                result.max_tokens = max(result.max_tokens, len(sample.token_ids))

    async def _check_in_chunks(self) -> AsyncGenerator[RowCheckResult, None]:
        """Yield the result of each chunk of rows, in order."""
        row_numbers = np.flatnonzero(self.read)
        chunks = [row_numbers[start : start + CHUNK_ROWS] for start in range(0, len(row_numbers), CHUNK_ROWS)]
        if not chunks:
            return
        # Checking the first chunk here loads all that rendering needs before the fork, and small data needs no pool.
        first_chunk, *other_chunks = chunks
        yield self.check_chunk(first_chunk)
        if not other_chunks:
            return

        processes = min(len(os.sched_getaffinity(0)), len(other_chunks))
        # A forked process inherits the open data and the tokenizer, which a new one would take seconds to load.
        pool = ProcessPoolExecutor(
            processes, mp_context=multiprocessing.get_context("fork"), initializer=_start_worker, initargs=(self,)
        )
        pending: deque[asyncio.Future[RowCheckResult]] = deque()
        try:
            for chunk in other_chunks:
                pending.append(asyncio.wrap_future(pool.submit(_check_chunk_in_worker, chunk)))
                if len(pending) > _QUEUED_CHUNKS_PER_PROCESS * processes:
                    yield await pending.popleft()
            while pending:
                yield await pending.popleft()
        finally:
            pool.shutdown(cancel_futures=True)

    def _describe_invalid_rows(self, result: RowCheckResult) -> str:
        """Return a message that gives the first few causes in full, and only the locations of the other rows."""
        locations_by_cause: dict[str, list[str]] = {}
        for location, message in result.invalid_rows:
            cause = message.removeprefix(f"{location}: ")
            locations_by_cause.setdefault(cause, []).append(location)

        invalid_count = result.counts["invalid"]
        read_count = result.counts["read"]
        lines = [f"Of {read_count:,} rows checked in {self.loader.config.name}, {invalid_count:,} cannot be used:"]
        other_locations = []
        for index, (cause, locations) in enumerate(locations_by_cause.items()):
            if index < _MAX_CAUSES_IN_MESSAGE:
                lines.append(f"  {locations.pop(0)}: {cause}")
            other_locations += locations
        if other_locations:
            others = ", ".join(os.path.basename(location) for location in other_locations)
            unlisted_count = invalid_count - len(result.invalid_rows)
            if unlisted_count:
                others += f", and {unlisted_count:,} more"
            lines.append(f"  The others are {others}.")
        if invalid_count < read_count:
            lines.append(f"Fix them, or set {self.key}.drop_invalid_rows = true to leave them out.")
        return "\n".join(lines)


def content_hashes(dataset: SFTDataset) -> dict[bytes, str]:
    """Map a hash of each row's content to the row's location. Invalid rows are skipped, since a check reports them."""
    locations: dict[bytes, str] = {}
    for number in range(dataset.row_count):
        with suppress(UserError):
            example = dataset.row(number)
            locations.setdefault(_content_hash(example), example.location)
    return locations


def _content_hash(example: SFTExample) -> bytes:
    content = ascii((example.messages, example.text, example.tools))
    return hashlib.blake2b(content.encode(), digest_size=16).digest()


def _describe_leaked_rows(result: RowCheckResult) -> str:
    lines = [f"The validation data is not held out: it has {result.counts['overlapping']:,} of the training rows."]
    for row in result.leaked_rows:
        lines.append(f"  {row.validation_location} is the same as {row.training_location}.")
    lines.append("Give val.data other rows, or set val.allow_overlap = true to validate on these anyway.")
    return "\n".join(lines)


_worker_check: RowCheck
"""In a forked process, this is the check that the process works on."""


def _start_worker(check: RowCheck) -> None:
    """Prepare a process that has just been forked to check chunks."""
    global _worker_check
    _worker_check = check
    # The parent decides what Ctrl-C means, and a worker never outlives the parent.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.freeze()  # Garbage collection would otherwise touch, and so copy, all of the parent's objects.
    # The thread pools of these libraries do not survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.set_num_threads(1)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _check_chunk_in_worker(row_numbers: NDArray[np.intp]) -> RowCheckResult:
    return _worker_check.check_chunk(row_numbers)
