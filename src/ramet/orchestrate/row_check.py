"""Reading and rendering the rows of an SFT run before its first step, so that no bad row can end it later."""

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

import numpy as np
from numpy.typing import NDArray

from ramet.data.sft_dataset import SFTDataset, SFTExample
from ramet.errors import UserError
from ramet.orchestrate.sft_loader import SFTLoader

CHUNK_ROWS = 256
"""A process checks this many rows at a time."""
MAX_FAULTS = 1000
"""A check that is going to refuse the data stops when it has found this many invalid rows."""
SHOWN_CAUSES = 5
NAMED_ROWS = 20


@dataclass
class RowCheckResult:
    """What was found in some rows. The lists hold only the first few of their kind, so memory stays flat."""

    counts: Counter[str] = field(default_factory=Counter)
    """How many rows were `read`, and how many of those are `trained`, `cut`, `invalid` or `overlapping`."""
    max_tokens: int = 0
    invalid_rows: list[tuple[str, str]] = field(default_factory=list)
    """Where an invalid row is, and the message that says why."""
    overlaps: list[tuple[str, str]] = field(default_factory=list)
    """Where a validation row is, and the training row that equals it."""

    def add(self, other: "RowCheckResult") -> None:
        self.counts.update(other.counts)
        self.max_tokens = max(self.max_tokens, other.max_tokens)
        self.invalid_rows = (self.invalid_rows + other.invalid_rows)[:NAMED_ROWS]
        self.overlaps = (self.overlaps + other.overlaps)[:SHOWN_CAUSES]


@dataclass(frozen=True)
class RowCheck:
    loader: SFTLoader
    key: str
    """The config's table for this data, such as `val.data`."""
    read: NDArray[np.bool_]
    """For each stored row, whether to read it and check its shape."""
    rendered: NDArray[np.bool_]
    """For each row that is read, whether to render it too."""
    held_out: Mapping[bytes, str] = field(default_factory=dict)
    """The validation rows, which no row may equal, as `content_hashes` gives them."""

    async def run(self, advance: Callable[[int], None] = lambda rows: None) -> RowCheckResult:
        """Raise `UserError` unless the rows can be trained. `advance` is told how many rows are done."""
        findings = RowCheckResult()
        drops = self.loader.config.drop_invalid_rows
        async with aclosing(self._findings_by_chunk()) as chunks:
            async for chunk in chunks:
                findings.add(chunk)
                advance(findings.counts["read"])
                if not drops and findings.counts["invalid"] >= MAX_FAULTS:
                    break
        if findings.invalid_rows and not drops:
            raise UserError(self._refusal(findings))
        if findings.overlaps:
            raise UserError(_overlap_refusal(findings))
        return findings

    def require_something_to_train(self, findings: RowCheckResult) -> None:
        if findings.counts["trained"]:
            return
        if findings.invalid_rows:
            raise UserError(
                f"No row of {self.key} is left to use. The first is invalid:\n  {findings.invalid_rows[0][1]}"
            )
        if seq_len := self.loader.config.seq_len:
            raise UserError(
                f"No row has a token to train within {self.key}.seq_len ({seq_len}). Raise it, or unset it."
            )
        raise UserError(f"No row of {self.key} has a token to train. Check {self.key}.loss_mask, and the rows' marks.")

    def check_chunk(self, numbers: NDArray[np.intp]) -> RowCheckResult:
        findings = RowCheckResult()
        for number in numbers.tolist():
            findings.counts["read"] += 1
            try:
                self._check_row(number, findings)
            except UserError as error:
                findings.counts["invalid"] += 1
                findings.invalid_rows.append((self.loader.dataset.location(number), str(error)))
        return findings

    def _check_row(self, number: int, findings: RowCheckResult) -> None:
        example = self.loader.dataset.row(number)
        if self.held_out and (twin := self.held_out.get(_content_hash(example))):
            findings.counts["overlapping"] += 1
            findings.overlaps.append((twin, example.location))
        if self.rendered[number]:
            samples, cut = self.loader.samples(example)
            findings.counts.update(trained=int(bool(samples)), cut=int(cut))
            findings.max_tokens = max([findings.max_tokens, *(len(sample.token_ids) for sample in samples)])

    async def _findings_by_chunk(self) -> AsyncGenerator[RowCheckResult, None]:
        numbers = np.flatnonzero(self.read)
        chunks = [numbers[start : start + CHUNK_ROWS] for start in range(0, len(numbers), CHUNK_ROWS)]
        # The first chunk is checked here. That loads all that rendering needs, and spares small data the processes.
        for chunk in chunks[:1]:
            yield self.check_chunk(chunk)
        if len(chunks) < 2:
            return
        processes = min(len(os.sched_getaffinity(0)), len(chunks) - 1)
        # A forked process has the open data and the tokenizer at once, where a new one would take seconds to load them.
        pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _start_worker, (self,))
        pending: deque[asyncio.Future[RowCheckResult]] = deque()
        try:
            for chunk in chunks[1:]:
                pending.append(asyncio.wrap_future(pool.submit(_check_in_worker, chunk)))
                if len(pending) > 4 * processes:
                    yield await pending.popleft()
            while pending:
                yield await pending.popleft()
        finally:
            pool.shutdown(cancel_futures=True)

    def _refusal(self, findings: RowCheckResult) -> str:
        invalid = findings.counts["invalid"]
        read = findings.counts["read"]
        lines = [f"Of {read:,} rows checked in {self.loader.config.name}, {invalid:,} cannot be used:"]
        # Rows that fail for the same reason share one message.
        places_by_cause: dict[str, list[str]] = {}
        for place, message in findings.invalid_rows:
            places_by_cause.setdefault(message.removeprefix(f"{place}: "), []).append(place)
        others = []
        for number, (cause, places) in enumerate(places_by_cause.items()):
            if number < SHOWN_CAUSES:
                lines.append(f"  {places[0]}: {cause}")
                places = places[1:]
            others += places
        if others:
            unnamed = invalid - len(findings.invalid_rows)
            names = ", ".join(os.path.basename(place) for place in others)
            lines.append(f"  The others are {names}{f', and {unnamed:,} more' if unnamed else ''}.")
        if invalid < read:
            lines.append(f"Mend them, or set {self.key}.drop_invalid_rows = true to leave them out.")
        return "\n".join(lines)


def content_hashes(dataset: SFTDataset) -> dict[bytes, str]:
    """Return where each row is, by a hash of what it says. Invalid rows are left to their own check."""
    places: dict[bytes, str] = {}
    for number in range(dataset.row_count):
        with suppress(UserError):
            example = dataset.row(number)
            places.setdefault(_content_hash(example), example.location)
    return places


def _content_hash(example: SFTExample) -> bytes:
    content = ascii((example.messages, example.text, example.tools))
    return hashlib.blake2b(content.encode(), digest_size=16).digest()


def _overlap_refusal(findings: RowCheckResult) -> str:
    return "\n".join(
        [
            f"The validation data is not held out: it has {findings.counts['overlapping']:,} of the training rows.",
            *(f"  {held_out} is the same as {trained}." for held_out, trained in findings.overlaps),
            "Give val.data other rows, or set val.allow_overlap = true to validate on these all the same.",
        ]
    )


_worker_check: RowCheck


def _start_worker(check: RowCheck) -> None:
    global _worker_check
    _worker_check = check
    # The launcher decides what Ctrl-C means, and a worker never outlives it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_the_launcher, daemon=True).start()
    gc.freeze()  # Collections would otherwise walk, and so copy, all of the launcher's objects.
    # The thread pools of these libraries do not survive a fork.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _exit_with_the_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher
    launcher.join()
    os._exit(1)


def _check_in_worker(numbers: NDArray[np.intp]) -> RowCheckResult:
    return _worker_check.check_chunk(numbers)
