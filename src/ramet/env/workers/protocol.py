"""The messages between the launcher (the main process of a run) and one environment worker, and their socket.

Every message is a verb, a number and a pickled payload.

From the launcher to the worker:

    verb           number        payload
    start          job number    the `WorkerJob` to run
    cancel         job number    None
    reply          call number   the `Reply` to a model call, or the `UserError` that the call raises

From the worker to the launcher:

    call           job number    (call number, `ChatCall`)
    cancel_call    job number    the number of a call that the rollout no longer waits for
    event          job number    a `RolloutEvent`, such as a tool's error
    limit_hit      job number    the name of the resource limit on which the job is about to fail
    end            job number    the `JobResult`
    unhealthy      0             why the worker should be replaced
    loaded_files   0             the user's Python files that the worker has loaded since it last sent this

`Channel` uses three more verbs internally, to send a task only once for all the rollouts of a group:

    task           task key      the task
    rollout        job number    (task key, a `RolloutJob` without its task), which is delivered as `start`
    forget_task    task key      None
"""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, cast

from ramet.env.jobs import JobResult, RolloutJob
from ramet.env.tasks import copy_task
from ramet.rollouts import Task

MessageHandler = Callable[[str, int, Any], None]
"""A function that is called with the verb, the number and the payload of each message that arrives."""

_HEADER = struct.Struct("!16sQQ")
"""A message starts with its verb, its number, and the length of its pickled payload."""


def pickling_failure(error: Exception) -> JobResult:
    """Return the result of a job whose data could not be passed from one process to the other."""
    return JobResult("error", cause="pickle", error=f"Tasks and tools must be plain data, like JSON's: {error}")


class Channel(asyncio.Protocol):
    """One end of the connection. Pickle is safe here, since only the two processes hold the socket pair.

    Messages that are sent in one iteration of the event loop arrive together, so the launcher sees an episode's
    concurrent calls at the same time.
    """

    def __init__(self, on_message: MessageHandler) -> None:
        self._on_message = on_message
        self._incoming = bytearray()
        self._outgoing: list[bytes] = []
        self._tasks: dict[int, Task] = {}
        """The tasks that the worker holds. A task's key is the `id()` that it has in the launcher."""
        self._task_key_by_job: dict[int, int] = {}
        """In the launcher, the task key of each running rollout."""
        self.closed = asyncio.Event()

    @classmethod
    async def open(cls, connection: socket.socket, on_message: MessageHandler) -> Self:
        """Return a channel over one end of a socket pair."""
        loop = asyncio.get_running_loop()
        _, channel = await loop.create_unix_connection(lambda: cls(on_message), sock=connection)
        return channel

    def send(self, verb: str, number: int, payload: Any) -> None:
        """Queue a message. The payload is pickled at once, so a pickling error is raised here."""
        if not isinstance(payload, RolloutJob):
            self._write(verb, number, payload)
            return
        task_key = id(payload.task)
        if task_key not in self._tasks:
            self._write("task", task_key, payload.task)
            self._tasks[task_key] = payload.task
        self._task_key_by_job[number] = task_key
        self._write("rollout", number, (task_key, replace(payload, task={})))

    def close(self) -> None:
        """Close the connection at once, and drop any messages that have not been sent."""
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._tasks.clear()
        self._task_key_by_job.clear()
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        buffer = self._incoming
        buffer += data
        while len(buffer) >= _HEADER.size:
            padded_verb, number, length = _HEADER.unpack_from(buffer)
            end = _HEADER.size + length
            if len(buffer) < end:
                break
            verb = padded_verb.rstrip(b"\0").decode()
            with memoryview(buffer)[_HEADER.size : end] as pickled:
                try:
                    payload = pickle.loads(pickled)
                except Exception as error:  # The payload may hold an object of a class that only the worker has.
                    verb = "end"
                    payload = pickling_failure(error)
            del buffer[:end]
            self._deliver(verb, number, payload)

    def _deliver(self, verb: str, number: int, payload: Any) -> None:
        if verb == "task":
            self._tasks[number] = payload
        elif verb == "forget_task":
            del self._tasks[number]
        elif verb == "rollout":
            task_key, job = payload
            self._on_message("start", number, replace(job, task=copy_task(self._tasks[task_key])))
        else:
            if verb == "end" and number in self._task_key_by_job:
                self._forget_task_if_unused(self._task_key_by_job.pop(number))
            self._on_message(verb, number, payload)

    def _forget_task_if_unused(self, task_key: int) -> None:
        if task_key not in self._task_key_by_job.values():
            del self._tasks[task_key]
            self._write("forget_task", task_key, None)

    def _write(self, verb: str, number: int, payload: Any) -> None:
        pickled = pickle.dumps(payload)
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outgoing += [_HEADER.pack(verb.encode(), number, len(pickled)), pickled]

    def _flush(self) -> None:
        pieces = self._outgoing
        self._outgoing = []
        if not self._transport.is_closing():
            self._transport.write(b"".join(pieces))
