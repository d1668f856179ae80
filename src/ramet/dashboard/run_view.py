"""Builds the JSON that the page shows for a run: its row in the list of runs, its overview, charts and episodes.

Each public method of `RunView` answers one route of `app`. Earlier releases stored a run's secrets (in format 1 of the
run directory), so whatever comes from a run's files is redacted again on its way to the page.
"""

import os
import time
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ramet.checkpoint.folder import READABLE_FORMATS
from ramet.dashboard.episode_index import EpisodeFilter, EpisodeIndex, reward_histogram
from ramet.dashboard.files import Folder, parse_object
from ramet.dashboard.findings import damaged_line_findings, eval_findings, status_findings, training_findings
from ramet.dashboard.metric_index import MetricIndex
from ramet.monitor.formatting import display_text
from ramet.monitor.scores import upgrade_format_1_metrics
from ramet.monitor.status import LIVE_FILE
from ramet.redaction import redact, redact_record, remember_secrets, without_secrets
from ramet.rundir.episode_records import EpisodeRecord, is_cut_off, policy_turns, sampled_tokens

Json = dict[str, Any]

LOST_AFTER_SECONDS = 120
"""A run that says that it is running, and has written nothing for this long, is shown as lost."""
PAGE_SIZE = 50
PREVIEW_CHARACTERS = 240
TAIL_BYTES = 2**24
"""The list of runs looks for a run's latest scores in this much of the end of `metrics.jsonl`."""


def run_listing(folder: Folder) -> Json | None:
    """Return a run's row in the list of runs, or None if the folder holds no readable run. This needs no index."""
    run = folder.read_json("run.json")
    if run.get("format") not in READABLE_FORMATS or not isinstance(run.get("created"), int | float):
        return None
    updated = max(folder.modified(file) for file in ("run.json", "metrics.jsonl", LIVE_FILE))
    config = folder.read_json("config.json")
    remember_secrets(config)
    model = config.get("model")
    return {
        **{key: run.get(key) for key in ("kind", "created", "total", "attempt")},
        "error": redact(run["error"]) if isinstance(run.get("error"), str) else None,
        "name": folder.name,
        "title": folder.root.name if folder.name == "." else folder.name,
        "status": _displayed_status(run, updated),
        "updated": updated,
        "model": model.get("name") if isinstance(model, dict) else None,
        "latest": _latest_metrics(folder, folder.modified("metrics.jsonl")),
    }


def _displayed_status(run: Json, updated: float) -> str | None:
    """Return the status in `run.json`, or "queued" or "lost" for a run that only claims to be running."""
    if run.get("status") != "running":
        return run.get("status")
    if run.get("slurm_job") and run.get("queued"):
        return "queued"
    if time.time() - updated > LOST_AFTER_SECONDS:
        return "lost"
    return "running"


@lru_cache(4096)
def _latest_metrics(folder: Folder, _modified: float) -> Json:
    """Merge the lines of the last evaluation, validation and training step. `_modified` only keys the cache."""
    tail = b""
    with suppress(OSError), folder.open("metrics.jsonl") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - TAIL_BYTES))
        tail = file.read(TAIL_BYTES).rpartition(b"\n")[0]  # The last line may be half-written.

    latest: Json = {}
    for marker in (b'"time/eval"', b'"time/val"', b'"time/step"'):  # Each kind of line has one of these keys.
        position = tail.rfind(marker)
        if position >= 0:
            line_start = tail.rfind(b"\n", 0, position) + 1
            line = tail[line_start:].partition(b"\n")[0]
            latest |= upgrade_format_1_metrics(parse_object(line))
    return latest


class RunView:
    """One run, with the indices of its metrics and episodes.

    Most answers have a field `indexed`, the share of the file that has been read. While it is below 1, the page asks
    again at once.
    """

    def __init__(self, folder: Folder, kind: str, created: float) -> None:
        self._folder = folder
        self._is_eval = kind == "eval"
        self._metrics = MetricIndex(folder, created)
        self._episodes = EpisodeIndex(folder, scored=self._is_eval)
        remember_secrets(folder.read_json("config.json"))

    def describe(self) -> Json:
        """Return the run's listing, with its config, live status, metric keys, evaluation scores and findings."""
        listing = run_listing(self._folder) or {}
        live = self._read_live()
        live.pop("episodes", None)
        findings = list(status_findings(listing, live))

        with self._metrics.current() as metrics:
            findings += training_findings(metrics)
            keys = {
                key: {"gauge": column.is_gauge, "last": column.y[-1], "at": column.x[-1]}
                for key, column in metrics.columns.items()
            }
            indexed = metrics.indexed_share
            unreadable_lines = metrics.unreadable_lines

        scores = {}
        if self._is_eval:
            with self._episodes.current() as episodes:
                scores = {source: scoreboard.summary() for source, scoreboard in episodes.scoreboards.items()}
                indexed = episodes.indexed_share
            findings += eval_findings(scores)
        findings += damaged_line_findings(unreadable_lines + self._episodes.unreadable_lines)

        return listing | {
            "config": without_secrets(self._folder.read_json("config.json")),
            "live": redact_record(live),
            "keys": keys,
            "scores": scores,
            "findings": [redact_record(finding._asdict()) for finding in findings],
            "indexed": indexed,
        }

    def series(self, keys: list[str], episode_filter: EpisodeFilter) -> Json:
        """Return the chart data of each metric in `keys`, within the filter's steps."""
        with self._metrics.current() as metrics:
            return {key: metrics.series(key, episode_filter.step_min, episode_filter.step_max) for key in keys}

    def episode_table(self, episode_filter: EpisodeFilter, page: int) -> Json:
        """Return one page of the episodes that pass the filter, with statistics over all that pass."""
        running = self._running_episodes(episode_filter)
        with self._episodes.current() as episodes:
            rows, indexed = episodes.select(episode_filter)
            low, high = episodes.mean_reward(rows) or (None, None)
            records = episodes.read(rows[page * PAGE_SIZE :][:PAGE_SIZE])
            return {
                "rows": [_table_row(redact_record(record)) for record in records],
                "running": [_table_row(record) for record in running],
                "count": len(rows),
                "recorded": len(episodes.table),
                "page_size": PAGE_SIZE,
                "mean_reward": low,
                "mean_reward_upper_bound": high,
                "histogram": reward_histogram(episodes.table["reward"][rows]),
                "categories": episodes.categories,
                "indexed": indexed,
            }

    def episode(self, episode_id: str, episode_filter: EpisodeFilter) -> Json:
        """Return an episode with its group, and the ids of the previous and the next episode under the filter.

        The field `episode` is None if the episode is neither recorded nor running.
        """
        with self._episodes.current() as episodes:
            common = {"categories": episodes.categories, "indexed": episodes.indexed_share}
            recorded = _recorded_episode(episodes, episode_id, episode_filter)
        return common | (recorded or self._running_episode(episode_id, episode_filter))

    def _running_episode(self, episode_id: str, episode_filter: EpisodeFilter) -> Json:
        running = self._running_episodes(EpisodeFilter())
        record = next((record for record in running if record["id"] == episode_id), None)
        group = [other for other in running if record and other["group_id"] == record["group_id"]]
        ids = [other["id"] for other in running if episode_filter.matches_running(other)]
        next_ids = dict(pairwise(ids))
        previous_ids = {later: earlier for earlier, later in pairwise(ids)}
        return {
            "episode": record,
            "group": group,
            "previous": previous_ids.get(episode_id),
            "next": next_ids.get(episode_id),
        }

    def _running_episodes(self, episode_filter: EpisodeFilter) -> list[EpisodeRecord]:
        records = self._read_live().get("episodes", ())
        return [redact_record(record) for record in records if episode_filter.matches_running(record)]

    def _read_live(self) -> Json:
        """Return the content of `live.json`, unless it was left behind by a launcher that was killed."""
        if time.time() - self._folder.modified(LIVE_FILE) > LOST_AFTER_SECONDS:
            return {}
        return self._folder.read_json(LIVE_FILE)


def _recorded_episode(episodes: EpisodeIndex, episode_id: str, episode_filter: EpisodeFilter) -> Json | None:
    """Return the answer of `RunView.episode` for an episode in `episodes.jsonl`, or None if it is not there."""
    latest_row = episodes.find_rows("id", episode_id)[-1:]
    records = episodes.read(latest_row)
    if not records:
        return None
    record = records[0]
    group = episodes.read(episodes.find_rows("group_id", record["group_id"]))
    rows, indexed = episodes.select(episode_filter)

    def id_at(position: int) -> str | None:
        neighbours = episodes.read(rows[position : position + 1]) if position >= 0 else []
        return neighbours[0]["id"] if neighbours else None

    # An episode that does not pass the filter gets the position -1, so the next one is the first that does.
    positions = np.flatnonzero(rows == latest_row[0]).tolist()
    position = positions[0] if positions else -1
    return {
        "episode": redact_record(record),
        "group": redact_record(group),
        "previous": id_at(position - 1),
        "next": id_at(position + 1),
        "position": position + 1 if positions else None,
        "count": len(rows),
        "indexed": indexed,
    }


def _table_row(record: EpisodeRecord) -> Json:
    """Return what the table shows of an episode, with the start of its question and of the policy's last reply."""
    messages = record["messages"]
    turns = record["turns"]
    first_prompt = turns[0]["prompt"] if turns else record.get("unanswered", ())
    questions = [messages[index] for index in first_prompt if messages[index].get("role") == "user"]
    replies = [messages[turn["reply"]] for turn in policy_turns(record)]
    fields = ("id", "kind", "source", "step", "outcome", "cause", "reward", "advantage", "seconds")
    return {field: record.get(field) for field in fields} | {
        "tokens": sampled_tokens(record),
        "cut_off": is_cut_off(record),
        "prompt": _preview_of_last(questions),
        "reply": _preview_of_last(replies),
    }


def _preview_of_last(messages: list[Json]) -> str:
    return display_text(messages[-1].get("content"))[:PREVIEW_CHARACTERS] if messages else ""
