"""What the page is told about one run."""

import os
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from ramet.checkpoint.folder import FORMAT
from ramet.dashboard.episode_index import EpisodeIndex, Filter, spread
from ramet.dashboard.files import Folder, parse
from ramet.dashboard.findings import Finding, eval_findings, training_findings
from ramet.dashboard.metric_index import MetricIndex
from ramet.monitor.formatting import display_text
from ramet.monitor.scores import upgrade_format_1_metrics
from ramet.monitor.status import LIVE_FILE
from ramet.redaction import redact, redact_record, remember_secrets, without_secrets
from ramet.rundir.episode_records import EpisodeRecord, is_cut_off, sampled_tokens

Json = dict[str, Any]

LOST_SECONDS = 120
STILL_SECONDS = 120
PAGE_SIZE = 50
TAIL_BYTES = 2**24
PREVIEW = 240


def headline(folder: Folder) -> Json | None:
    """A row of the list of runs, which needs no index. None if the folder holds no run that we can read."""
    run = folder.read("run.json")
    if run.get("format") not in range(1, FORMAT + 1) or not isinstance(run.get("created"), int | float):
        return None
    status, updated = run.get("status"), max(map(folder.modified, ("run.json", "metrics.jsonl", LIVE_FILE)))
    if status == "running" and run.get("slurm_job") and run.get("queued"):
        status = "queued"
    elif status == "running" and time.time() - updated > LOST_SECONDS:
        status = "lost"
    config = folder.read("config.json")
    remember_secrets(config)  # A run of format 1 stored them, and they must not reach the page.
    model = config.get("model")
    return {
        **{key: run.get(key) for key in ("kind", "created", "total", "attempt")},
        "error": redact(run["error"]) if isinstance(run.get("error"), str) else None,
        "name": folder.name,
        "title": folder.root.name if folder.name == "." else folder.name,
        "status": status,
        "updated": updated,
        "model": model.get("name") if isinstance(model, dict) else None,
        "latest": _latest(folder, folder.modified("metrics.jsonl")),
    }


@lru_cache(4096)
def _latest(folder: Folder, _modified: float) -> Json:
    """The last step's line, over those of the last evaluation and validation."""
    tail, lines = b"", []
    with suppress(OSError), folder.open("metrics.jsonl") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
        tail = file.read(TAIL_BYTES).rpartition(b"\n")[0]
    for key in (b'"time/eval"', b'"time/val"', b'"time/step"'):
        if (place := tail.rfind(key)) >= 0:
            lines.append(parse(tail[tail.rfind(b"\n", 0, place) + 1 :].partition(b"\n")[0]) or {})
    return {key: value for line in lines for key, value in upgrade_format_1_metrics(line).items()}


class RunView:
    def __init__(self, folder: Folder, kind: str, created: float) -> None:
        self._folder, self._is_eval = folder, kind == "eval"
        remember_secrets(folder.read("config.json"))
        self._metrics, self._episodes = MetricIndex(folder, created), EpisodeIndex(folder, scored=self._is_eval)

    def describe(self) -> Json:
        run = headline(self._folder) or {}
        live = self._live()
        live.pop("episodes", None)
        findings, scores = list(_state_findings(run, live)), {}
        with self._metrics.current() as metrics:
            findings += training_findings(metrics)
            keys = {
                key: {"gauge": c.gauge, "last": c.values[-1], "at": c.places[-1]} for key, c in metrics.columns.items()
            }
            indexed, unreadable = metrics.share, metrics.unreadable
        if self._is_eval:
            with self._episodes.current() as episodes:
                scores = {source: board.summary() for source, board in episodes.boards.items()}
                indexed = episodes.share
            findings += eval_findings(scores)
        if unreadable := unreadable + self._episodes.unreadable:
            findings.append(
                Finding("warning", "Damaged lines", f"Lines that cannot be read are left out: {unreadable:,}.")
            )
        return run | {
            "config": without_secrets(self._folder.read("config.json")),
            "live": redact_record(live),
            "keys": keys,
            "scores": scores,
            "findings": [redact_record(finding._asdict()) for finding in findings],
            "indexed": indexed,
        }

    def series(self, keys: list[str], wanted: Filter) -> Json:
        with self._metrics.current() as metrics:
            return {key: metrics.series(key, wanted.step_min, wanted.step_max) for key in keys}

    def table(self, wanted: Filter, page: int) -> Json:
        running = self._running(wanted)
        with self._episodes.current() as episodes:
            numbers, searched = episodes.select(wanted)
            low, high = episodes.mean_reward(numbers) or (None, None)
            records = episodes.read(numbers[page * PAGE_SIZE :][:PAGE_SIZE])
            return {
                "rows": [_row(redact_record(record)) for record in records],
                "running": [_row(record) for record in running],
                "count": len(numbers),
                "recorded": len(episodes.table),
                "page_size": PAGE_SIZE,
                "mean_reward": low,
                "mean_reward_upper_bound": high,
                "spread": spread(episodes.table["reward"][numbers]),
                "words": episodes.words,
                "indexed": min(episodes.share, searched),
            }

    def episode(self, id_: str, wanted: Filter) -> Json:
        """With its group, and its neighbours under the filter. `episode` is None if it is in neither file."""
        with self._episodes.current() as episodes:
            own = episodes.numbers("id", id_)[-1:]
            if found := episodes.read(own):
                numbers, searched = episodes.select(wanted)
                siblings = episodes.read(episodes.numbers("group_id", found[0]["group_id"]))
                places = np.flatnonzero(numbers == own[0]).tolist()
                before = episodes.read(numbers[places[0] - 1 : places[0]] if places else [])
                after = episodes.read(numbers[places[0] + 1 if places else 0 :][:1])
                return {
                    "episode": redact_record(found[0]),
                    "group": redact_record(siblings),
                    "previous": before[0]["id"] if before else None,
                    "next": after[0]["id"] if after else None,
                    "place": places[0] + 1 if places else None,
                    "count": len(numbers),
                    "words": episodes.words,
                    "indexed": min(episodes.share, searched),
                }
            indexed, words = episodes.share, episodes.words
        running = self._running(Filter())
        record = next((record for record in running if record["id"] == id_), None)
        group = [other for other in running if record and other["group_id"] == record["group_id"]]
        ids = [other["id"] for other in running if wanted.admits_running(other)]
        return {"episode": record, "group": group, "words": words, "indexed": indexed} | {
            "previous": dict(zip(ids[1:], ids, strict=False)).get(id_),
            "next": dict(pairwise(ids)).get(id_),
        }

    def _live(self) -> Json:
        return self._folder.read(LIVE_FILE) if time.time() - self._folder.modified(LIVE_FILE) <= LOST_SECONDS else {}

    def _running(self, wanted: Filter) -> list[EpisodeRecord]:
        return [redact_record(record) for record in self._live().get("episodes", ()) if wanted.admits_running(record)]


def _state_findings(run: Json, live: Json) -> Iterator[Finding]:
    if run.get("status") == "failed":
        yield Finding("error", "The run failed", run["error"] or "See its logs/.")
    if run.get("status") == "lost":
        text = "Its launcher has stopped writing, and left no status. It was probably killed. --resume goes on."
        yield Finding("error", "The run has gone silent", text)
    if live.get("still_seconds", 0) > STILL_SECONDS:
        yield Finding("warning", f"Nothing has moved for {live['still_seconds']:.0f} s", "\n".join(live["waits"]))


def _row(record: EpisodeRecord) -> Json:
    messages, turns = record["messages"], record["turns"]
    first_prompt = turns[0]["prompt"] if turns else record.get("unanswered", ())
    asked = [messages[index] for index in first_prompt if messages[index].get("role") == "user"]
    replies = [messages[turn["reply"]] for turn in turns if not turn["model"]]
    fields = "id", "kind", "source", "step", "outcome", "cause", "reward", "advantage", "seconds"
    return {field: record.get(field) for field in fields} | {
        "tokens": sampled_tokens(record),
        "cut_off": is_cut_off(record),
        "prompt": display_text(asked[-1].get("content"))[:PREVIEW] if asked else "",
        "reply": display_text(replies[-1].get("content"))[:PREVIEW] if replies else "",
    }
