"""Inside a worker, reports the exceptions that do not end a rollout, so that they are not lost in a log file.

Reports come from two places. `tool_loop` calls `report` for each tool call. `watch_background_errors` installs hooks
for the exceptions that end a thread or an asyncio task, or that the user's code logs. Each report is sent as an event
of some running rollout to the launcher, the main process of the run, where `ramet.caught_errors` counts it.
"""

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

MAX_QUEUED_EVENTS = 64
"""How many errors are kept for the next rollout while none is running."""
AWAIT_SECONDS = 0.1
"""A failed task that belongs to no running rollout is reported if nothing has awaited it after this long."""


class _Reporter:
    """Sends the events of one rollout to the launcher. It may be called from any thread."""

    def __init__(self, send: Callable[[RolloutEvent], None]) -> None:
        self._send = send
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.current_thread()
        self.failed_tasks: list[asyncio.Task[Any]] = []
        """The failed tasks that the rollout has started, and may still await."""

    def send(self, event: RolloutEvent) -> None:
        if threading.current_thread() is self._loop_thread:
            self._send(event)
        else:
            with suppress(RuntimeError):  # The loop is closed if the worker is shutting down.
                self._loop.call_soon_threadsafe(self._send, event)


_current_reporter: ContextVar[_Reporter | None] = ContextVar("current_reporter", default=None)
_active_reporters: dict[_Reporter, None] = {}
"""The reporters of the running rollouts, as an ordered set with the oldest first."""
_queued_events: deque[RolloutEvent] = deque(maxlen=MAX_QUEUED_EVENTS)
"""Errors that came while no rollout was running. They are reported with the next one."""


@contextmanager
def reporting_to(send: Callable[[RolloutEvent], None]) -> Iterator[None]:
    """Pass the events of the rollout that runs in this block to `send`, which is only called on the event loop."""
    reporter = _Reporter(send)
    _current_reporter.set(reporter)
    _active_reporters[reporter] = None
    try:
        while _queued_events:
            send(_queued_events.popleft())
        yield
    finally:
        for task in reporter.failed_tasks:
            _log_if_unawaited(task)
        del _active_reporters[reporter]


def report(event: RolloutEvent) -> None:
    """Report an event of the current rollout. Outside a rollout, as in a user's own tests, nothing happens."""
    reporter = _current_reporter.get()
    if reporter:
        reporter.send(event)


def describe_exception(kind: ErrorKind, error: BaseException, tool: str | None = None) -> CaughtError:
    """Return the record of an exception, with the part of its traceback that is in the user's code."""
    text = user_traceback(error)
    return CaughtError(kind, type(error).__name__, tool, error_location(text), truncate_middle(text))


def watch_background_errors() -> None:
    """From now on, report the exceptions that end a thread or a task, and those that are logged.

    They still reach the worker's log file too. This wraps the running loop's task factory, which must be set already.
    """
    loop = asyncio.get_running_loop()
    make_task: Any = loop.get_task_factory()
    print_thread_error = threading.excepthook
    make_log_record = logging.getLogRecordFactory()

    def make_watched_task(*arguments: Any, **keywords: Any) -> Any:
        task = make_task(*arguments, **keywords)
        task.add_done_callback(_on_task_done)
        return task

    def on_thread_error(arguments: threading.ExceptHookArgs) -> None:
        _report_to_any_rollout("background", arguments.exc_value)
        print_thread_error(arguments)

    # A handler on the root logger would be simpler, but would make the user's `logging.basicConfig` do nothing.
    def make_watched_log_record(*arguments: Any, **keywords: Any) -> logging.LogRecord:
        record = make_log_record(*arguments, **keywords)
        if record.exc_info and record.levelno >= logging.WARNING:
            _report_to_any_rollout("background" if record.name == "asyncio" else "logged", record.exc_info[1])
        return record

    loop.set_task_factory(make_watched_task)
    threading.excepthook = on_thread_error
    logging.setLogRecordFactory(make_watched_log_record)


def _on_task_done(task: asyncio.Task[Any]) -> None:
    """Arrange for a failed task to be logged soon, unless something awaits it first.

    asyncio itself logs such a task only when it is garbage collected, which may be many episodes later, or never.
    """
    if not _has_unretrieved_exception(task):
        return
    reporter = _current_reporter.get()
    if reporter and reporter in _active_reporters:
        reporter.failed_tasks = [*filter(_has_unretrieved_exception, reporter.failed_tasks), task]
    else:
        task.get_loop().call_later(AWAIT_SECONDS, _log_if_unawaited, task)


def _has_unretrieved_exception(task: asyncio.Task[Any]) -> bool:
    # asyncio has no public way to ask this, since calling `task.exception()` would itself retrieve the exception.
    return getattr(task, "_log_traceback", False)


def _log_if_unawaited(task: asyncio.Task[Any]) -> None:
    if _has_unretrieved_exception(task):
        details = {"message": "A task failed, and nothing awaited it.", "exception": task.exception()}
        task.get_loop().call_exception_handler(details)


def _report_to_any_rollout(kind: ErrorKind, error: BaseException | None) -> None:
    """Report a background error to the rollout that it came from, or else to the oldest one that is running.

    The fallback is needed because a thread does not know its rollout, and a task may outlive its rollout.
    """
    if not isinstance(error, Exception) or isinstance(error, EpisodeOver):
        return
    event = describe_exception(kind, error)
    active = list(_active_reporters)
    current = _current_reporter.get()
    if current and current in active:
        current.send(event)
    elif active:
        active[0].send(event)
    else:
        _queued_events.append(event)
