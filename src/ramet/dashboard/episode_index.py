"""Filters, sorts and searches a run's `episodes.jsonl` without holding the episodes in memory.

The file can have gigabytes. `EpisodeIndex` keeps one fixed-size row of numbers for each episode, in a NumPy structured
array, and reads an episode from the file only when the page shows it. Episodes are referred to by their row numbers.
"""

import json
import math
import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, NonNegativeInt

from ramet.dashboard.files import READ_BUDGET_SECONDS, Folder, LineIndex, parse_object
from ramet.monitor.intervals import Interval, RewardRange
from ramet.monitor.scores import Scoreboard
from ramet.records import Ints
from ramet.rundir.episode_records import EpisodeRecord, sampled_tokens

MAX_CACHED_SEARCHES = 4

_SEARCHED_FIELDS = ("id", "task_id", "messages", "error", "cause", "info")
_UNSEARCHED_KEYS = ("role", "type", "image_url")

# The columns of a row. A string is stored as its hash, and a missing number as NaN.
_CATEGORIES = ("kind", "source", "outcome")
_INTEGER_COLUMNS = ("offset", "length", "id", "group_id", "step", *_CATEGORIES)
_FLOAT_COLUMNS = ("reward", "advantage", "tokens", "seconds")
_ROW_DTYPE = np.dtype([(name, "<i8") for name in _INTEGER_COLUMNS] + [(name, "<f8") for name in _FLOAT_COLUMNS])
_ROW_STRUCT = struct.Struct(f"<{len(_INTEGER_COLUMNS)}q{len(_FLOAT_COLUMNS)}d")


class EpisodeFilter(BaseModel):
    """The filter and the sort order that the page sends with every request. An empty string matches everything."""

    kind: str = ""
    source: str = ""
    outcome: str = ""
    step_min: float = -math.inf
    step_max: float = math.inf
    reward_min: float = -math.inf
    reward_max: float = math.inf
    text: str = ""
    """Text that the episode must contain, in upper or lower case."""
    sort: str = Field("-step", pattern="^-?(step|reward|advantage|tokens|seconds)$")
    """The column to sort by, with a leading minus for descending order."""
    upto: NonNegativeInt | None = None
    """Consider only this many episodes from the start of the file, so that pages do not shift while the file grows."""

    @property
    def ranges(self) -> dict[str, Interval]:
        """The limits on the step and on the reward, for each of the two that has any."""
        ranges = {"step": (self.step_min, self.step_max), "reward": (self.reward_min, self.reward_max)}
        return {name: limits for name, limits in ranges.items() if limits != (-math.inf, math.inf)}

    def matches_running(self, record: EpisodeRecord) -> bool:
        """Return whether a running episode passes. It has no step or reward yet, so it is outside any range."""
        matches_categories = all(getattr(self, name) in ("", record[name]) for name in _CATEGORIES)
        return matches_categories and not self.ranges and _contains_text(record, self.text.lower())


class Selection(NamedTuple):
    """The episodes that pass a filter."""

    rows: Ints
    """Their row numbers, in the filter's order."""
    indexed_share: float
    """The share of the file that has been indexed and searched. While it is below 1, more episodes may follow."""


class EpisodeIndex(LineIndex):
    """The index of `episodes.jsonl`. With `scored`, the whole file is one evaluation, and is also scored by source."""

    def __init__(self, folder: Folder, scored: bool) -> None:
        self._scored = scored
        super().__init__(folder, "episodes.jsonl")

    def _clear(self) -> None:
        self.scoreboards: defaultdict[str, Scoreboard] = defaultdict(Scoreboard)
        self._table = np.empty(0, _ROW_DTYPE)
        self._new_rows = bytearray()  # Rows gather here, since appending each to the array would copy it every time.
        self._categories: dict[str, set[str]] = {name: set() for name in _CATEGORIES}
        self._searches: dict[str, bytearray] = {}
        """For each recently searched text, a flag for each episode searched so far. The latest search comes last."""

    def _add(self, record: EpisodeRecord, offset: int, length: int) -> None:
        categories = [str(record[name]) for name in _CATEGORIES]
        integers = [offset, length, hash(record["id"]), hash(record["group_id"]), int(record["step"])]
        integers += map(hash, categories)
        numbers = [record["reward"], record["advantage"], sampled_tokens(record), record["seconds"]]
        floats = [np.nan if number is None else float(number) for number in numbers]
        row = _ROW_STRUCT.pack(*integers, *floats)

        if self._scored:
            self.scoreboards[record["source"]].add(record)
        self._new_rows += row
        for name, value in zip(_CATEGORIES, categories, strict=True):
            self._categories[name].add(value)

    @property
    def table(self) -> np.ndarray:
        """The structured array with a row for each episode, in the order of the file."""
        if self._new_rows:
            self._table = np.append(self._table, np.frombuffer(self._new_rows, _ROW_DTYPE))
            self._new_rows = bytearray()
        return self._table

    @property
    def categories(self) -> dict[str, list[str]]:
        """The values of `kind`, `source` and `outcome` that occur, for the page's menus."""
        return {name: sorted(values) for name, values in self._categories.items()}

    def find_rows(self, column: str, value: str) -> list[int]:
        """Return the numbers of the rows that have this string in a column such as `id`."""
        return np.flatnonzero(self.table[column] == hash(value)).tolist()

    def read(self, rows: Iterable[int]) -> list[EpisodeRecord]:
        """Read episodes from the file. Any that a resume has removed since the index was updated are left out."""
        records = map(parse_object, self._read_lines(rows))
        return [record for record in records if "turns" in record]

    def select(self, episode_filter: EpisodeFilter) -> Selection:
        """Return the episodes that pass the filter, in its order. Among equal ones, the latest comes first."""
        table = self.table[: episode_filter.upto]
        passes = np.ones(len(table), bool)
        for name in _CATEGORIES:
            value = getattr(episode_filter, name)
            if value:
                passes &= table[name] == hash(value)
        for name, (low, high) in episode_filter.ranges.items():
            passes &= (low <= table[name]) & (table[name] <= high)

        searched_share = 1.0
        if episode_filter.text and len(table):
            has_text = np.array(self._search(episode_filter.text.lower()), bool)[: len(table)]
            passes &= np.pad(has_text, (0, len(table) - len(has_text)))
            searched_share = len(has_text) / len(table)

        rows = np.flatnonzero(passes)[::-1]
        sort_keys = table[episode_filter.sort.removeprefix("-")][rows]
        if episode_filter.sort.startswith("-"):
            sort_keys = -sort_keys
        return Selection(rows[np.argsort(sort_keys, kind="stable")], min(self.indexed_share, searched_share))

    def mean_reward(self, rows: Ints) -> Interval | None:
        """Return the bounds of these episodes' mean reward, or None if there are no rows or the run has no reward.

        As in `Scoreboard`, an episode without a reward counts as the lowest reward of its source, except that an error
        counts as the highest in the upper bound.
        """
        table = self.table
        is_finished = table["outcome"] == hash("ok")
        is_error = table["outcome"] == hash("error")
        if not (len(rows) and is_finished.any()):
            return None
        lows = table["reward"].copy()
        highs = lows.copy()
        for source in np.unique(table["source"]):
            in_source = table["source"] == source
            rewards = table["reward"][in_source & is_finished]
            reward_range = RewardRange(rewards.min(initial=np.inf), rewards.max(initial=-np.inf))
            lows[in_source & ~is_finished] = reward_range.floor
            highs[in_source & ~is_finished] = reward_range.floor
            highs[in_source & is_error] = reward_range.ceiling
        return lows[rows].mean(), highs[rows].mean()

    def _search(self, text: str) -> bytearray:
        """Go on searching for lower-case text, within the time budget. Return a flag for each row searched so far."""
        flags = self._searches.pop(text, bytearray())
        self._searches[text] = flags
        if len(self._searches) > MAX_CACHED_SEARCHES:
            oldest = next(iter(self._searches))
            del self._searches[oldest]

        # Most lines can be ruled out without parsing them. That needs ASCII, since `bytes.lower` changes nothing else.
        text_in_json = json.dumps(text)[1:-1].encode() if text.isascii() else b""
        deadline = time.monotonic() + READ_BUDGET_SECONDS
        for line in self._read_lines(range(len(flags), len(self.table))):
            flags.append(text_in_json in line.lower() and _contains_text(parse_object(line), text))
            if time.monotonic() > deadline:
                break
        return flags

    def _read_lines(self, rows: Iterable[int]) -> Iterator[bytes]:
        if not len(self.table):
            return  # The file may not exist.
        offsets = self.table["offset"]
        lengths = self.table["length"]
        with self._folder.open(self._name) as file:
            for row in rows:
                file.seek(offsets[row])
                yield file.read(lengths[row])


def reward_histogram(rewards: np.ndarray, bins: int = 20) -> list[dict[str, Any]]:
    """Return bars with a `low`, a `high` and a `count`. If there are few distinct rewards, each gets its own bar."""
    values, counts = np.unique(rewards[np.isfinite(rewards)], return_counts=True)
    lows = values
    highs = values
    if len(values) > bins:
        edges = np.linspace(values[0], values[-1], bins + 1)
        counts, _ = np.histogram(values, edges, weights=counts)
        lows = edges[:-1]
        highs = edges[1:]
    return [
        {"low": low, "high": high, "count": count}
        for low, high, count in zip(lows.tolist(), highs.tolist(), counts.tolist(), strict=True)
    ]


def _contains_text(record: EpisodeRecord, lower_case_text: str) -> bool:
    fields = [record.get(field) for field in _SEARCHED_FIELDS]
    return any(lower_case_text in text.lower() for text in _leaf_texts(fields))


def _leaf_texts(value: Any) -> Iterator[str]:
    """Yield the strings and numbers in a JSON value as text, without the keys and without a message's structure."""
    if isinstance(value, dict):
        for key, item in value.items():
            if key not in _UNSEARCHED_KEYS:
                yield from _leaf_texts(item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaf_texts(item)
    elif value is not None:
        yield str(value)
