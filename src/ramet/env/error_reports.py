"""Inside a worker: telling the launcher of exceptions that would otherwise be swallowed, or only reach a log file."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from ramet.caught_errors import CaughtError, ErrorKind, RolloutEvent, error_location, truncate_middle
from ramet.env.jobs import EpisodeOver
from ramet.system.user_code import user_traceback

MAX_WAITING = 64
AWAIT_SECONDS = 0.1
"""A failed task that belongs to no running rollout is reported if nothing has awaited it by then."""


class _Reporter:
    """Passes on the reports of one rollout, from any thread."""

    def __init__(self, send: Callable[[RolloutEvent], None]) -> None:
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.current_thread()
        self.failed_tasks: list[asyncio.Task[Any]] = []
        """Those that the rollout has started, and may yet await."""

    def send(self, report: RolloutEvent) -> None:
        if threading.current_thread() is self._loop_thread:
            self._send(report)
        else:
            with suppress(RuntimeError):  # The loop has closed, since the worker is leaving.
                self._loop.call_soon_threadsafe(self._send, report)


_own_reporter: ContextVar[_Reporter | None] = ContextVar("own_reporter", default=None)
_running: dict[_Reporter, None] = {}
"""The reporters of the rollouts that are running, oldest first."""
_waiting: deque[RolloutEvent] = deque(maxlen=MAX_WAITING)
"""Errors that came while no rollout was running. The next one takes them."""


@contextmanager
def reporting_to(send: Callable[[RolloutEvent], None]) -> Iterator[None]:
    """Pass what is reported during a rollout to `send`, which is only ever called on the event loop."""
    reporter = _Reporter(send)
    _own_reporter.set(reporter)
    _running[reporter] = None
    try:
        while _waiting:
            send(_waiting.popleft())
        yield
    finally:
        for task in reporter.failed_tasks:
            _log_if_unawaited(task)
        del _running[reporter]


def report(event: RolloutEvent) -> None:
    """Report a tool call of the current rollout. Outside a rollout, as in a user's own tests, nothing happens."""
    if reporter := _own_reporter.get():
        reporter.send(event)


def caught(kind: ErrorKind, error: BaseException, tool: str | None = None) -> CaughtError:
    text = user_traceback(error)
    return CaughtError(kind, type(error).__name__, tool, error_location(text), truncate_middle(text))


def watch_background_errors() -> None:
    """Report the exceptions that end a thread or a task, and those that are logged.

    They still reach the worker's log file. Call this once the running loop has its task factory.
    """
    loop = asyncio.get_running_loop()
    make_task: Any = loop.get_task_factory()
    print_thread_error = threading.excepthook
    make_record = logging.getLogRecordFactory()

    def make_watched_task(*arguments: Any, **keywords: Any) -> Any:
        task = make_task(*arguments, **keywords)
        task.add_done_callback(_on_task_done)
        return task

    def on_thread_error(arguments: threading.ExceptHookArgs) -> None:
        _report_to_any_rollout("background", arguments.exc_value)
        print_thread_error(arguments)

    # A handler on the root logger would turn the user's `logging.basicConfig` into a no-op.
    def on_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_record(*arguments, **keywords)
        if record.exc_info and record.levelno >= logging.WARNING:
            _report_to_any_rollout("background" if record.name == "asyncio" else "logged", record.exc_info[1])
        return record

    loop.set_task_factory(make_watched_task)
    threading.excepthook = on_thread_error
    logging.setLogRecordFactory(on_record)


def _on_task_done(task: asyncio.Task[Any]) -> None:
    """asyncio logs a failed task only once it is garbage, which may be many episodes later, or never."""
    if not _has_unseen_exception(task):
        return
    reporter = _own_reporter.get()
    if reporter and reporter in _running:
        reporter.failed_tasks = [*filter(_has_unseen_exception, reporter.failed_tasks), task]
    else:
        task.get_loop().call_later(AWAIT_SECONDS, _log_if_unawaited, task)


def _has_unseen_exception(task: asyncio.Task[Any]) -> bool:
    """asyncio has no public way to ask this. Calling `exception` would itself count as seeing it."""
    return getattr(task, "_log_traceback", False)


def _log_if_unawaited(task: asyncio.Task[Any]) -> None:
    if _has_unseen_exception(task):
        details = {"message": "A task failed, and nothing awaited it.", "exception": task.exception()}
        task.get_loop().call_exception_handler(details)


def _report_to_any_rollout(kind: ErrorKind, error: BaseException | None) -> None:
    """A thread does not know its rollout, and a task may outlive it. Such an error goes to the oldest that runs."""
    if not isinstance(error, Exception) or isinstance(error, EpisodeOver):
        return
    running = list(_running)
    own = _own_reporter.get()
    if running:
        (own if own and own in running else running[0]).send(caught(kind, error))
    else:
        _waiting.append(caught(kind, error))
