"""Everything that a run reports goes through here: to its files, its log and the console."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path

from ramet.monitor.console import ConsoleView
from ramet.monitor.episode_records import Record, episode_record
from ramet.monitor.json_lines import JsonLines, read_lines
from ramet.monitor.run_directory import RunDirectory
from ramet.records import Group, Metrics

logger = logging.getLogger("ramet")


class Monitor:
    def __init__(self, run: RunDirectory) -> None:
        self.run = run
        self.log = Path(f"{run.log_stem}.launcher.log")
        self.console = ConsoleView()
        self._metrics, self._episodes = JsonLines(run.path / "metrics.jsonl"), JsonLines(run.path / "episodes.jsonl")
        self._latest_groups: Sequence[Group] = ()
        self._token_text: Callable[[int], str] = str
        self._log_file = logging.FileHandler(self.log, encoding="utf-8", errors="replace")
        self._log_file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.setLevel(logging.INFO)
        logger.addHandler(self._log_file)
        logger.addHandler(self.console)

    def close(self) -> None:
        for handler in (self._log_file, self.console):
            logger.removeHandler(handler)
            handler.close()

    def use_vocabulary(self, decode: Callable[[list[int]], str]) -> None:
        self._token_text = cache(lambda token: decode([token]))

    def doing(self, activity: str) -> None:
        self.console.progress(description=activity)

    def say(self, text: str) -> None:
        logger.info(text)
        self.console.say(text)

    def record(self, step: int, metrics: Metrics, groups: Sequence[Group] = ()) -> None:
        self.record_episodes(step, groups)
        self._metrics.append([{"step": step, "time": time.time(), **metrics}])
        self.console.metrics(step, metrics)

    def record_episodes(self, step: int, groups: Sequence[Group]) -> list[Record]:
        records = [episode_record(step, group, e, self._token_text) for group in groups for e in group.episodes]
        self._episodes.append(records)
        self._latest_groups = groups or self._latest_groups
        return records

    def episodes(self) -> Iterator[Record]:
        return read_lines(self._episodes.path)

    def retain_episodes(self, wanted: Callable[[Record], bool]) -> None:
        """Move the others to `logs/`, and the metrics too, which may have counted them."""
        self._metrics.rewind(0, self._leftovers(self._metrics))
        if moved := self._episodes.retain(wanted, self._leftovers(self._episodes)):
            self.say(f"Episodes that no longer count: {moved:,}. They are now in {self._leftovers(self._episodes)}")

    def summarise(self, model: Path) -> None:
        self.console.summary(read_lines(self._metrics.path), self._latest_groups, model)

    def state(self) -> dict[str, int]:
        return {file.path.name: file.durable_size() for file in (self._metrics, self._episodes)}

    def rewind(self, state: dict[str, int]) -> None:
        """Back to a checkpoint's moment, so that each step stands once. What came after is moved to `logs/`."""
        for file in (self._metrics, self._episodes):
            file.rewind(state.get(file.path.name, 0), self._leftovers(file))

    def _leftovers(self, file: JsonLines) -> Path:
        return Path(f"{self.run.log_stem}.rewound.{file.path.name}")
