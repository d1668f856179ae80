"""Everything that a run reports goes through here: to its files, its log, the console and the optional monitors."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ramet.files.durable import write_text_atomically
from ramet.files.json_values import to_json_text, to_jsonable
from ramet.monitor import sinks
from ramet.monitor.config import HEARTBEAT_VARIABLE, ReportingConfig
from ramet.monitor.formatting import printable
from ramet.monitor.scores import upgrade_format_1_metrics
from ramet.monitor.sinks import AsyncSink
from ramet.monitor.status import LIVE_FILE, PeriodicTasks, RunStatus
from ramet.records import Group, Metrics, Watched
from ramet.redaction import redact_record, without_secrets
from ramet.rundir.episode_records import EpisodeRecord, TokenTexts, episode_record, make_token_texts
from ramet.rundir.json_lines import JsonLines, read_lines
from ramet.rundir.run_directory import RunDirectory

logger = logging.getLogger("ramet")

RECORD_FILES = "metrics.jsonl", "episodes.jsonl"
LIVE_SECONDS = 2.0


class _LogFile(logging.FileHandler):
    """On a full disk it loses lines, and prints no traceback for each."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        pass

    def close(self) -> None:
        with suppress(OSError):
            super().close()


class Monitor:
    def __init__(self, run: RunDirectory, config: ReportingConfig) -> None:
        from ramet.monitor.console import ConsoleView  # brings in rich, which `--help` and a dry run do without

        self.run = run
        self.config = config
        self.log_path = Path(f"{run.log_stem}.launcher.log")
        self.console, self.status, self.periodic_tasks = ConsoleView(), RunStatus(), PeriodicTasks()
        self._metrics, self._episodes = (JsonLines(run.path / name) for name in RECORD_FILES)
        self._writing = threading.Lock()  # gauges come from another thread
        self._relays: list[AsyncSink] = []
        self._latest_groups: Sequence[Group] = ()
        self._token_texts: TokenTexts = lambda ids: list(map(str, ids))
        self._log_file = _LogFile(self.log_path, encoding="utf-8", errors="replace")
        self._log_file.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.setLevel(logging.INFO)
        logger.addHandler(self._log_file)
        logger.addHandler(self.console)
        self.send_heartbeat = self._heartbeat()
        """Call it after a step, or an episode of an evaluation."""
        self.periodic_tasks.every(LIVE_SECONDS, self._write_live)

    def begin_recording(self) -> None:
        """Once the files are rewound to where the run goes on from."""
        options = self.config.monitors
        if options.tensorboard:
            history = read_lines(self._metrics.path, self._metrics.path.stat().st_size)
            self._relays.append(AsyncSink("TensorBoard", sinks.tensorboard(self.run, history)))
        if options.wandb:
            config = without_secrets(self.config.model_dump(mode="json"))
            self._relays.append(AsyncSink("W&B", sinks.weights_and_biases(self.run, options.wandb, config)))
        self.periodic_tasks.every(options.gauge_interval, lambda: self._write(None, self.status.gauges(self.run.path)))

    def close(self) -> None:
        self.periodic_tasks.close()
        with suppress(OSError):
            (self.run.path / LIVE_FILE).unlink()
        for relay in self._relays:
            relay.close()
        for handler in (self._log_file, self.console):
            logger.removeHandler(handler)
            handler.close()

    def set_token_decoder(self, decode: Callable[[list[int]], str]) -> None:
        self._token_texts = make_token_texts(decode)

    def add_component(self, part: Watched) -> None:
        self.status.components.append(part)

    def set_activity(self, activity: str) -> None:
        self.status.begin(activity)
        self.console.update_progress(description=activity)

    def set_total(self, total: int | None) -> None:
        self.status.total = total
        self.console.update_progress(total=total)
        with suppress(OSError):
            self.run.update(total=total)

    def set_completed(self, completed: int) -> None:
        self.status.completed = completed
        self.console.update_progress(completed=completed)

    def announce(self, text: str) -> None:
        logger.info(text)
        self.console.say(text)

    def record(self, step: int, metrics: Metrics, groups: Sequence[Group] = ()) -> None:
        self.record_episodes(step, groups)
        self._write(step, metrics)
        self.run.recorded = True
        self.console.print_metrics(step, metrics)

    def record_episodes(self, step: int, groups: Sequence[Group]) -> list[EpisodeRecord]:
        records = [episode_record(step, group, e, self._token_texts) for group in groups for e in group.episodes]
        records = redact_record(records)
        self._episodes.append(records)
        self.run.recorded |= bool(records)
        self._latest_groups = groups or self._latest_groups
        return records

    def read_episodes(self) -> Iterator[EpisodeRecord]:
        return read_lines(self._episodes.path)

    def read_metrics(self) -> Iterator[EpisodeRecord]:
        return map(upgrade_format_1_metrics, read_lines(self._metrics.path))

    def retain_episodes(self, wanted: Callable[[EpisodeRecord], bool]) -> None:
        """Move the others to `logs/`, and the metrics too, which may have counted them."""
        self.run.recorded |= self._metrics.rewind(0, self._leftovers(self._metrics))
        if moved := self._episodes.retain(wanted, self._leftovers(self._episodes)):
            self.run.recorded = True
            self.announce(
                f"Episodes that no longer count: {moved:,}. They are now in {self._leftovers(self._episodes)}"
            )

    def print_summary(self, model: Path) -> None:
        self.console.summary(self.read_metrics(), self._latest_groups, model)

    def sync_files(self) -> dict[str, int]:
        with self._writing:
            return {file.path.name: file.durable_size() for file in (self._metrics, self._episodes)}

    def rewind(self, state: dict[str, int]) -> None:
        """Back to a checkpoint's moment, so that each step stands once. What came after is moved to `logs/`."""
        for file in (self._metrics, self._episodes):
            self.run.recorded |= file.rewind(state.get(file.path.name, 0), self._leftovers(file))

    def _write(self, step: int | None, metrics: Metrics) -> None:
        line = to_jsonable({"step": step, "time": time.time(), **metrics})
        with self._writing:
            self._metrics.append([line])
            for relay in self._relays:
                relay.send(line)

    def _write_live(self) -> None:
        snapshot = redact_record(self.status.snapshot(self._token_texts))
        write_text_atomically(self.run.path / LIVE_FILE, to_json_text(snapshot), durable=False)

    def _heartbeat(self) -> Callable[[], None]:
        if self.config.heartbeat and (url := self.config.heartbeat.address):
            from ramet.monitor.heartbeat import Heartbeat  # brings in httpx, which `--help` does without

            return Heartbeat(url).beat
        if self.config.heartbeat:
            logger.warning("No heartbeat is sent: neither heartbeat.url nor %s is set.", HEARTBEAT_VARIABLE)
        return lambda: None

    def _leftovers(self, file: JsonLines) -> Path:
        return Path(f"{self.run.log_stem}.rewound.{file.path.name}")
