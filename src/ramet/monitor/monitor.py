"""The `Monitor`, through which a run reports its progress, metrics and episodes.

The launcher (the process that the user started) creates one each time a run starts or resumes, and hands it to the
recipe, which is the RL, SFT or evaluation loop. The recipe then calls, in this order:

1. `rewind` (or, in an evaluation, `retain_episodes`), to drop the records that a resume is about to make again.
2. `begin_recording`, which starts the gauges and the optional sinks.
3. `record`, after each step.

`set_activity` and `announce` may be called at any time.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ramet.files.durable import write_text_atomically
from ramet.files.json_values import to_json_text, to_jsonable
from ramet.monitor import sinks
from ramet.monitor.config import HEARTBEAT_VARIABLE, HeartbeatConfig, ReportingConfig
from ramet.monitor.formatting import printable
from ramet.monitor.scores import upgrade_format_1_metrics
from ramet.monitor.sinks import AsyncSink
from ramet.monitor.status import LIVE_FILE, PeriodicTasks, RunStatus
from ramet.records import Group, Metrics, Watched
from ramet.redaction import redact_record, without_secrets
from ramet.rundir.episode_records import EpisodeRecord, TokenTexts, episode_record, make_token_texts
from ramet.rundir.json_lines import JsonLines, read_lines
from ramet.rundir.run_directory import RunDirectory

if TYPE_CHECKING:
    from ramet.monitor.heartbeat import Heartbeat

logger = logging.getLogger("ramet")  # This is the parent of every module's logger, so its handlers get all messages.

METRICS_FILE = "metrics.jsonl"
EPISODES_FILE = "episodes.jsonl"
RECORD_FILES = (METRICS_FILE, EPISODES_FILE)
LIVE_INTERVAL_SECONDS = 2.0
"""How often `live.json` is rewritten for the dashboard."""


class Monitor:
    """Sends what a run reports to its run directory, its log, the console and the optional services.

    From its creation until `close`, it also handles ramet's log messages. All of them go to the launcher's log file,
    and warnings appear on the console too.
    """

    def __init__(self, run: RunDirectory, config: ReportingConfig) -> None:
        from ramet.monitor.console import ConsoleView  # It imports rich, which `--help` and a dry run do not need.

        self.run = run
        self.config = config
        self.console = ConsoleView()
        self.status = RunStatus()
        self.periodic_tasks = PeriodicTasks()
        self.log_path = Path(f"{run.log_stem}.launcher.log")

        self._metrics = JsonLines(run.path / METRICS_FILE)
        self._episodes = JsonLines(run.path / EPISODES_FILE)
        self._metrics_lock = threading.Lock()  # Gauges are written from another thread.
        self._sinks: list[AsyncSink] = []
        self._latest_groups: Sequence[Group] = ()
        self._token_texts: TokenTexts = _ids_as_texts

        self._log_handler = _LogFileHandler(self.log_path, encoding="utf-8", errors="replace")
        self._log_handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        logger.setLevel(logging.INFO)
        logger.addHandler(self._log_handler)
        logger.addHandler(self.console)

        self._heartbeat = _make_heartbeat(config.heartbeat)
        self.periodic_tasks.every(LIVE_INTERVAL_SECONDS, self._write_live_file)

    def begin_recording(self) -> None:
        """Start the gauges, TensorBoard and W&B. Call this once the files have been rewound."""
        options = self.config.monitors
        if options.tensorboard:
            # The sink reads these lines later, in its own thread. The size keeps it from reading newer ones twice.
            history = read_lines(self._metrics.path, self._metrics.path.stat().st_size)
            self._sinks.append(AsyncSink("TensorBoard", sinks.tensorboard(self.run, history)))
        if options.wandb:
            config = without_secrets(self.config.model_dump(mode="json"))
            self._sinks.append(AsyncSink("W&B", sinks.weights_and_biases(self.run, options.wandb, config)))
        self.periodic_tasks.every(options.gauge_interval, self._write_gauges)

    def close(self) -> None:
        """Stop the background threads, let the sinks finish, and stop handling log messages."""
        self.periodic_tasks.close()
        with suppress(OSError):
            (self.run.path / LIVE_FILE).unlink()
        for sink in self._sinks:
            sink.close()
        for handler in (self._log_handler, self.console):
            logger.removeHandler(handler)
            handler.close()

    # Progress

    def add_component(self, part: Watched) -> None:
        """Include a part of the run, such as the engine pool, in the gauges and in the reports of waits."""
        self.status.components.append(part)

    def set_activity(self, activity: str) -> None:
        """Say what the launcher is doing now, such as "training step 3". The watchdog counts this as progress."""
        self.status.set_activity(activity)
        self.console.update_progress(description=activity)

    def set_total(self, total: int | None) -> None:
        """Set how many steps the run will have, or episodes for an evaluation. None means that this is unknown."""
        self.status.total = total
        self.console.update_progress(total=total)
        with suppress(OSError):
            self.run.update(total=total)

    def set_completed(self, completed: int) -> None:
        """Set how many steps are done, or episodes for an evaluation."""
        self.status.completed = completed
        self.console.update_progress(completed=completed)

    def send_heartbeat(self) -> None:
        """Tell the uptime service, if there is one, that a step or an evaluated episode has finished."""
        if self._heartbeat:
            self._heartbeat.send()

    def announce(self, text: str) -> None:
        """Print a message on the console, and write it to the log."""
        logger.info(text)
        self.console.print(text)

    def print_summary(self, model: Path) -> None:
        """Print the closing summary of a training run, whose final model is in the folder `model`."""
        self.console.print_summary(self.read_metrics(), self._latest_groups, model)

    # Metrics and episodes

    def set_token_decoder(self, decode: Callable[[list[int]], str]) -> None:
        """Give the monitor the policy's tokenizer, so that episode records hold the text of each sampled token."""
        self._token_texts = make_token_texts(decode)

    def record(self, step: int, metrics: Metrics, groups: Sequence[Group] = ()) -> None:
        """Write a line of metrics and the episodes of `groups`, and print the main metrics on the console."""
        self.record_episodes(step, groups)
        self._write_metrics(step, metrics)
        self.run.recorded = True
        self.console.print_metrics(step, metrics)

    def record_episodes(self, step: int, groups: Sequence[Group]) -> list[EpisodeRecord]:
        """Write the episodes of `groups` to `episodes.jsonl`, and return their records as they were written."""
        records = []
        for group in groups:
            for episode in group.episodes:
                records.append(redact_record(episode_record(step, group, episode, self._token_texts)))
        self._episodes.append(records)
        if records:
            self.run.recorded = True
        if groups:
            self._latest_groups = groups
        return records

    def read_metrics(self) -> Iterator[dict[str, Any]]:
        """Yield the lines of `metrics.jsonl`, including those of earlier attempts."""
        return map(upgrade_format_1_metrics, read_lines(self._metrics.path))

    def read_episodes(self) -> Iterator[EpisodeRecord]:
        """Yield the lines of `episodes.jsonl`, including those of earlier attempts."""
        return read_lines(self._episodes.path)

    # Checkpoints and resuming

    def sync_files(self) -> dict[str, int]:
        """Force the metrics and episodes to disk, and return each file's size, which a checkpoint stores."""
        with self._metrics_lock:
            return {file.path.name: file.durable_size() for file in (self._metrics, self._episodes)}

    def rewind(self, state: dict[str, int]) -> None:
        """Cut the files back to the sizes that `sync_files` once returned. The later lines move to `logs/`."""
        for file in (self._metrics, self._episodes):
            self._rewind_file(file, state.get(file.path.name, 0))

    def retain_episodes(self, wanted: Callable[[EpisodeRecord], bool]) -> None:
        """Keep only the wanted episodes. The others move to `logs/`, as do all metrics, which may have counted them."""
        self._rewind_file(self._metrics, 0)
        leftovers = self._leftovers_path(self._episodes)
        moved = self._episodes.retain(wanted, leftovers)
        if moved:
            self.run.recorded = True
            self.announce(f"Episodes that no longer count: {moved:,}. They are now in {leftovers}")

    def _rewind_file(self, file: JsonLines, size: int) -> None:
        if file.rewind(size, self._leftovers_path(file)):
            self.run.recorded = True

    def _leftovers_path(self, file: JsonLines) -> Path:
        return Path(f"{self.run.log_stem}.rewound.{file.path.name}")

    def _write_metrics(self, step: int | None, metrics: Metrics) -> None:
        line = to_jsonable({"step": step, "time": time.time(), **metrics})
        with self._metrics_lock:
            self._metrics.append([line])
            for sink in self._sinks:
                sink.send(line)

    def _write_gauges(self) -> None:
        self._write_metrics(None, self.status.gauges(self.run.path))

    def _write_live_file(self) -> None:
        snapshot = redact_record(self.status.snapshot(self._token_texts))
        write_text_atomically(self.run.path / LIVE_FILE, to_json_text(snapshot), durable=False)


class _LogFileHandler(logging.FileHandler):
    """Writes the launcher's log, without secrets or terminal escapes. On a full disk it silently loses lines."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))

    def handleError(self, record: logging.LogRecord) -> None:
        pass  # The default prints a traceback for each line that is lost.

    def close(self) -> None:
        with suppress(OSError):
            super().close()


def _ids_as_texts(ids: list[int]) -> list[str]:
    """Stand in for a tokenizer until `Monitor.set_token_decoder` is called."""
    return [str(token) for token in ids]


def _make_heartbeat(config: HeartbeatConfig | None) -> "Heartbeat | None":
    if not config:
        return None
    if not config.address:
        logger.warning("No heartbeat is sent: neither heartbeat.url nor %s is set.", HEARTBEAT_VARIABLE)
        return None
    from ramet.monitor.heartbeat import Heartbeat  # It imports httpx, which `--help` does not need.

    return Heartbeat(config.address)
