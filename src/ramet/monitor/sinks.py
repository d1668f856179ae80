"""Monitors outside the run directory's own files. Each has a thread, so one that fails or hangs never stops a run.

W&B and TensorBoard. Each is a context that yields the function which takes a line of `metrics.jsonl`.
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

MAX_BACKLOG = 10_000
CLOSE_SECONDS = 60

Line = dict[str, Any]
"""Of `metrics.jsonl`."""
Destination = AbstractContextManager[Callable[[Line], None]]


def metric_values(line: Line) -> dict[str, float]:
    return {key: value for key, value in line.items() if key not in ("step", "time") and value is not None}


class AsyncSink:
    def __init__(self, name: str, destination: Destination) -> None:
        self._name, self._destination = name, destination
        self._lines: queue.SimpleQueue[Line | None] = queue.SimpleQueue()
        self._warned: set[str] = set()
        self._thread = threading.Thread(target=self._pass_on, name=name, daemon=True)
        self._thread.start()

    def send(self, line: Line) -> None:
        if self._lines.qsize() >= MAX_BACKLOG:
            self._warn_once(f"is {MAX_BACKLOG:,} lines behind, and misses new ones")
        elif self._thread.is_alive():
            self._lines.put(line)

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(CLOSE_SECONDS)
        if self._thread.is_alive():
            self._warn_once(f"has not finished in {CLOSE_SECONDS} s, and may lack the last lines")

    def _pass_on(self) -> None:
        try:
            with self._destination as write:
                while line := self._lines.get():
                    try:
                        write(line)
                    except Exception as error:
                        self._warn_once("did not take a line", error)
        except Exception as error:
            self._warn_once("has failed, and is left out", error)

    def _warn_once(self, what: str, error: Exception | None = None) -> None:
        if what not in self._warned:
            self._warned.add(what)
            cause = f" ({type(error).__name__}: {error})" if error else ""
            logger.warning("%s %s%s. metrics.jsonl has everything.", self._name, what, cause)


def check_installed(config: MonitorsConfig) -> None:
    for name in ("wandb", "tensorboard"):
        if getattr(config, name) and not importlib.util.find_spec(name):
            raise UserError(f"[monitors.{name}] needs the package {name}. Install it with: pip install 'ramet[{name}]'")


@contextmanager
def tensorboard(run: RunDirectory, history: Iterable[Line]) -> Iterator[Callable[[Line], None]]:
    """Written anew from `history` at every attempt, so that it follows a rewind. A gauge's step is the run's age."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    def write(line: Line) -> None:
        step = round(line["time"] - run.created) if line["step"] is None else line["step"]
        values = [Summary.Value(tag=key, simple_value=value) for key, value in metric_values(line).items()]
        writer.add_event(Event(wall_time=line["time"], step=step, summary=Summary(value=values)))

    folder = run.path / "tensorboard"
    for events in folder.glob("events.out.tfevents.*"):
        events.unlink()
    with closing(EventFileWriter(str(folder), flush_secs=5)) as writer:
        for line in history:
            write(line)
        yield write


@contextmanager
def weights_and_biases(
    run: RunDirectory, options: WandbConfig, config: dict[str, Any]
) -> Iterator[Callable[[Line], None]]:
    """All attempts are one W&B run. Our step is a value of each row, since W&B drops a row whose own step goes back."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    def write(line: Line) -> None:
        values = metric_values(line)
        if line["step"] is not None:
            for key in values.keys() - by_step:
                by_step.add(key)
                remote.define_metric(key, step_metric="step")
            values["step"] = line["step"]
        remote.log(values)

    by_step: set[str] = set()
    remote = wandb.init(
        **options.model_dump(include={"project", "entity", "group", "tags"}),
        name=options.name or run.path.name,
        id=hashlib.blake2b(f"{run.path.name} {run.created}".encode(), digest_size=8).hexdigest(),
        dir=run.path,
        config=config,
        mode="offline" if options.offline else None,
        resume=None if options.offline else "allow",
        reinit="create_new",
        # The command line and the console may hold secrets.
        settings=wandb.Settings(console="off", silent=True, x_disable_meta=True, save_code=False, disable_git=True),
    )
    yield write
    remote.finish(exit_code=int((read_run(run.path) or {}).get("status") == "failed"))
