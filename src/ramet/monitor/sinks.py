"""Sends the lines of `metrics.jsonl` to Weights & Biases and TensorBoard.

A *sink* is a context manager that connects to one such service, and yields a function that writes one line. `Monitor`
wraps each sink in an `AsyncSink`, which runs it in a thread, so that a service that fails or hangs never stops a run.
"""

import hashlib
import importlib.util
import logging
import os
import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from typing import Any

from ramet.errors import UserError
from ramet.monitor.config import MonitorsConfig, WandbConfig
from ramet.rundir.run_directory import RunDirectory, read_run

logger = logging.getLogger(__name__)

MAX_QUEUED_LINES = 10_000
CLOSE_TIMEOUT_SECONDS = 60

MetricsLine = dict[str, Any]
"""One line of `metrics.jsonl`: `step`, `time`, and the metrics. The step of a line of gauges is None."""
WriteLine = Callable[[MetricsLine], None]


class AsyncSink:
    """Runs a sink in its own thread, behind a queue. Each kind of trouble gives one warning, and never an error."""

    def __init__(self, name: str, sink: AbstractContextManager[WriteLine]) -> None:
        self._name = name
        self._sink = sink
        self._queue: queue.SimpleQueue[MetricsLine | None] = queue.SimpleQueue()  # None ends the thread.
        self._reported_problems: set[str] = set()
        self._thread = threading.Thread(target=self._forward_lines, name=name, daemon=True)
        self._thread.start()

    def send(self, line: MetricsLine) -> None:
        """Queue a line without waiting. The line is dropped if the sink has failed or is too far behind."""
        if self._queue.qsize() >= MAX_QUEUED_LINES:
            self._warn_once(f"is {MAX_QUEUED_LINES:,} lines behind, and misses new ones")
        elif self._thread.is_alive():
            self._queue.put(line)

    def close(self) -> None:
        """Wait, for a limited time, until the sink has taken the queued lines and has shut down."""
        self._queue.put(None)
        self._thread.join(CLOSE_TIMEOUT_SECONDS)
        if self._thread.is_alive():
            self._warn_once(f"has not finished in {CLOSE_TIMEOUT_SECONDS} s, and may lack the last lines")

    def _forward_lines(self) -> None:
        try:
            with self._sink as write:
                for line in iter(self._queue.get, None):
                    try:
                        write(line)
                    except Exception as error:
                        self._warn_once("did not take a line", error)
        except Exception as error:
            self._warn_once("has failed, and gets no more lines", error)

    def _warn_once(self, problem: str, error: Exception | None = None) -> None:
        if problem in self._reported_problems:
            return
        self._reported_problems.add(problem)
        cause = f" ({type(error).__name__}: {error})" if error else ""
        logger.warning("%s %s%s. metrics.jsonl still has every line.", self._name, problem, cause)


def check_installed(config: MonitorsConfig) -> None:
    """Raise `UserError` if the config turns on a sink whose package is not installed."""
    for name in ("wandb", "tensorboard"):
        if getattr(config, name) and not importlib.util.find_spec(name):
            raise UserError(f"[monitors.{name}] needs the package {name}. Install it with: pip install 'ramet[{name}]'")


def metric_values(line: MetricsLine) -> dict[str, float]:
    """Return the metrics of a line, without its step and time, and without values that were not finite."""
    return {key: value for key, value in line.items() if key not in ("step", "time") and value is not None}


@contextmanager
def tensorboard(run: RunDirectory, history: Iterable[MetricsLine]) -> Iterator[WriteLine]:
    """Open a sink that writes event files to `tensorboard/` in the run directory.

    A resume may have removed lines from `metrics.jsonl`. So every attempt deletes the old event files, and first writes
    `history`, the lines that remain. Gauges have no step, and are charted against the run's age in seconds.
    """
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    folder = run.path / "tensorboard"
    for event_file in folder.glob("events.out.tfevents.*"):
        event_file.unlink()

    with closing(EventFileWriter(str(folder), flush_secs=5)) as writer:

        def write(line: MetricsLine) -> None:
            step = line["step"]
            if step is None:
                step = round(line["time"] - run.created)
            values = [Summary.Value(tag=key, simple_value=value) for key, value in metric_values(line).items()]
            writer.add_event(Event(wall_time=line["time"], step=step, summary=Summary(value=values)))

        for line in history:
            write(line)
        yield write


@contextmanager
def weights_and_biases(run: RunDirectory, options: WandbConfig, config: dict[str, Any]) -> Iterator[WriteLine]:
    """Open a sink that logs to W&B. All attempts at a run share one W&B run, which shows `config` as its config."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    wandb_run = wandb.init(
        **options.model_dump(include={"project", "entity", "group", "tags"}),
        name=options.name or run.path.name,
        id=hashlib.blake2b(f"{run.path.name} {run.created}".encode(), digest_size=8).hexdigest(),
        dir=run.path,
        config=config,
        mode="offline" if options.offline else None,
        resume=None if options.offline else "allow",
        reinit="create_new",
        # W&B gets neither the command line nor the console's output, since both may hold secrets.
        settings=wandb.Settings(console="off", silent=True, x_disable_meta=True, save_code=False, disable_git=True),
    )
    defined_keys: set[str] = set()

    def write(line: MetricsLine) -> None:
        values = metric_values(line)
        if line["step"] is not None:
            # W&B drops a row whose own step goes back, as ours does on a resume. So ours is logged as a metric, and
            # each other metric is told to use that one as its x axis.
            for key in values.keys() - defined_keys:
                defined_keys.add(key)
                wandb_run.define_metric(key, step_metric="step")
            values["step"] = line["step"]
        wandb_run.log(values)

    yield write
    status = (read_run(run.path) or {}).get("status")
    wandb_run.finish(exit_code=1 if status == "failed" else 0)
