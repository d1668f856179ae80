"""The one filter of episodes, as every view sends it.

`episodes.jsonl` as a row of numbers per episode. The episodes themselves stay in the file.
"""

import json
import math
import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from ramet.dashboard.files import SLICE_SECONDS, Folder, LineIndex, parse
from ramet.monitor.intervals import Interval, RewardRange
from ramet.monitor.scores import Scoreboard
from ramet.records import Ints
from ramet.rundir.episode_records import EpisodeRecord, sampled_tokens

_SEARCHED = "id", "task_id", "messages", "error", "cause", "info"


class Filter(BaseModel):
    kind: str = ""
    source: str = ""
    outcome: str = ""
    step_min: float = -math.inf
    step_max: float = math.inf
    reward_min: float = -math.inf
    reward_max: float = math.inf
    text: str = ""
    sort: str = Field("-step", pattern="^-?(step|reward|advantage|tokens|seconds)$")
    upto: NonNegativeInt | None = None
    """Only the first so many episodes of the file, so that pages do not shift while it grows."""

    @property
    def ranges(self) -> dict[str, tuple[float, float]]:
        ranges = {"step": (self.step_min, self.step_max), "reward": (self.reward_min, self.reward_max)}
        return {name: ends for name, ends in ranges.items() if ends != (-math.inf, math.inf)}

    def admits_running(self, record: EpisodeRecord) -> bool:
        """Such an episode has no step and no reward yet."""
        words = all(getattr(self, name) in ("", record[name]) for name in ("kind", "source", "outcome"))
        return words and not self.ranges and holds_text(record, self.text.lower())


def holds_text(record: EpisodeRecord, lower_case: str) -> bool:
    return any(lower_case in text.lower() for text in _texts([record.get(field) for field in _SEARCHED]))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from _texts([item for key, item in value.items() if key not in ("role", "type", "image_url")])
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None:
        yield str(value)


_WHOLE, _REAL = ("offset", "length", "id", "group_id", "step"), ("reward", "advantage", "tokens", "seconds")
_WORDS = "kind", "source", "outcome"
_ROW = np.dtype([*((name, "<i8") for name in _WHOLE + _WORDS), *((name, "<f8") for name in _REAL)])
_PACKED = struct.Struct(f"<{len(_WHOLE + _WORDS)}q{len(_REAL)}d")
SEARCHES_KEPT = 4


class EpisodeIndex(LineIndex):
    """An episode's number is its place in the file. Texts are held as their hashes."""

    def __init__(self, folder: Folder, scored: bool) -> None:
        """With `scored`, the whole file is one evaluation."""
        self._scored = scored
        super().__init__(folder, "episodes.jsonl")

    def _clear(self) -> None:
        self._packed = bytearray()
        self._table = np.empty(0, _ROW)
        self._searches: dict[str, bytearray] = {}  # by text: whether each episode so far holds it
        self._words: dict[str, set[str]] = {name: set() for name in _WORDS}
        self.boards: defaultdict[str, Scoreboard] = defaultdict(Scoreboard)

    def _add(self, record: EpisodeRecord, offset: int, length: int) -> None:
        whole = offset, length, hash(record["id"]), hash(record["group_id"]), int(record["step"])
        reals = record["reward"], record["advantage"], sampled_tokens(record), record["seconds"]
        words = [str(record[name]) for name in _WORDS]
        row = _PACKED.pack(*whole, *map(hash, words), *(np.nan if real is None else float(real) for real in reals))
        if self._scored:
            self.boards[record["source"]].add(record)
        self._packed += row
        for name, word in zip(_WORDS, words, strict=True):
            self._words[name].add(word)

    @property
    def table(self) -> np.ndarray:
        if self._packed:
            self._table, self._packed = np.append(self._table, np.frombuffer(self._packed, _ROW)), bytearray()
        return self._table

    @property
    def words(self) -> dict[str, list[str]]:
        """The kinds, sources and outcomes that occur."""
        return {name: sorted(words) for name, words in self._words.items()}

    def numbers(self, field: str, text: str) -> list[int]:
        return np.flatnonzero(self.table[field] == hash(text)).tolist()

    def read(self, numbers: Iterable[int]) -> list[EpisodeRecord]:
        """Without those that a rewind has just taken away."""
        return [record for line in self._lines(numbers) if (record := parse(line)) and "turns" in record]

    def select(self, wanted: Filter) -> tuple[Ints, float]:
        """The numbers in the filter's order, and the share of the episodes that have been searched for its text."""
        table = self.table[: wanted.upto]
        passing, searched = np.ones(len(table), bool), 1.0
        for name in _WORDS:
            if word := getattr(wanted, name):
                passing &= table[name] == hash(word)
        for name, (low, high) in wanted.ranges.items():
            passing &= (low <= table[name]) & (table[name] <= high)
        if wanted.text and len(table):
            found = np.array(self._search(wanted.text.lower()), bool)[: len(table)]
            passing &= np.pad(found, (0, len(table) - len(found)))
            searched = len(found) / len(table)
        numbers = np.flatnonzero(passing)[::-1]
        keys = table[wanted.sort.lstrip("-")][numbers] * (-1 if wanted.sort.startswith("-") else 1)
        return numbers[np.argsort(keys, kind="stable")], searched

    def mean_reward(self, numbers: Ints) -> Interval | None:
        """Return the bounds of these episodes' mean reward, in which those that have none count as in a score."""
        table = self.table
        finished = table["outcome"] == hash("ok")
        if not (len(numbers) and finished.any()):
            return None
        lows = table["reward"].copy()
        highs = lows.copy()
        for source in np.unique(table["source"]):
            own = table["source"] == source
            rewards = table["reward"][own & finished]
            seen = RewardRange(rewards.min(initial=np.inf), rewards.max(initial=-np.inf))
            lows[own & ~finished] = highs[own & ~finished] = seen.floor
            highs[own & (table["outcome"] == hash("error"))] = seen.ceiling
        return lows[numbers].mean(), highs[numbers].mean()

    def _search(self, text: str) -> bytearray:
        found = self._searches[text] = self._searches.pop(text, bytearray())
        if len(self._searches) > SEARCHES_KEPT:
            del self._searches[next(iter(self._searches))]
        # Most lines can be ruled out unparsed. Bytes change case only within ASCII.
        written = json.dumps(text)[1:-1].encode() if text.isascii() else b""
        deadline = time.monotonic() + SLICE_SECONDS
        for line in self._lines(range(len(found), len(self.table))):
            found.append(written in line.lower() and holds_text(parse(line) or {}, text))
            if time.monotonic() > deadline:
                break
        return found

    def _lines(self, numbers: Iterable[int]) -> Iterator[bytes]:
        offsets, lengths = self.table["offset"], self.table["length"]
        if len(offsets):
            with self._folder.open(self._name) as file:
                for number in numbers:
                    file.seek(offsets[number])
                    yield file.read(lengths[number])


def spread(rewards: np.ndarray, bins: int = 20) -> list[dict[str, Any]]:
    """A histogram. A few distinct rewards get a bar each."""
    values, counts = np.unique(rewards[np.isfinite(rewards)], return_counts=True)
    lows = highs = values
    if len(values) > bins:
        edges = np.linspace(values[0], values[-1], bins + 1)
        counts, lows, highs = np.histogram(values, edges, weights=counts)[0], edges[:-1], edges[1:]
    return [
        {"low": low, "high": high, "count": count}
        for low, high, count in zip(lows.tolist(), highs.tolist(), counts.tolist(), strict=True)
    ]
