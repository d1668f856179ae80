"""What the launcher and a worker say to each other, and the socket that carries it."""

import asyncio
import pickle
import socket
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self, cast

from ramet.env.jobs import (
    JobResult,
    RolloutJob,
)
from ramet.env.tasks import own_copy
from ramet.rollouts import Task


def not_plain_data(error: Exception) -> JobResult:
    return JobResult("error", None, "pickle", f"Tasks and tools must be plain data, like JSON's: {error}")


# To the worker:   ("start", job number, Job), ("cancel", job number, None), ("answer", question number, value or error)
# To the launcher: ("ask", job number, (question number, Chat)), ("withdraw", job number, question number),
#                  ("report", job number, caught_errors.Report), ("end", job number, Ending)
# Between the two channels alone: ("task", key, Task), ("rollout", job number, (key, Rollout)), ("forget", key, None)

_HEADER = struct.Struct("!16sQQ")
"""A frame starts with its verb, its number, and the length of its pickled payload."""


class Channel(asyncio.Protocol):
    """Pickled frames, over a socket pair that only our two processes hold.

    What is sent in one turn of the loop arrives together, so an episode's concurrent calls are seen at once.
    A task is sent once for all of its rollouts that run at the same time, and each is given a copy of its own.
    """

    def __init__(self, receive: Callable[[str, int, Any], None]) -> None:
        self._receive = receive
        self._incoming = bytearray()
        self._outgoing: list[bytes] = []
        self._tasks: dict[int, Task] = {}
        """The tasks that the worker holds, by the `id` that they have in the launcher."""
        self._task_keys: dict[int, int] = {}
        """In the launcher, the key of each running rollout's task."""
        self.closed = asyncio.Event()

    @classmethod
    async def open(cls, connection: socket.socket, receive: Callable[[str, int, Any], None]) -> Self:
        _, channel = await asyncio.get_running_loop().create_unix_connection(lambda: cls(receive), sock=connection)
        return channel

    def send(self, verb: str, number: int, payload: Any) -> None:
        if not isinstance(payload, RolloutJob):
            self._write(verb, number, payload)
            return
        key = id(payload.task)
        if key not in self._tasks:
            self._write("task", key, payload.task)
            self._tasks[key] = payload.task
        self._task_keys[number] = key
        self._write("rollout", number, (key, replace(payload, task={})))

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._tasks.clear()
        self._task_keys.clear()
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
                except Exception as error:  # an object of a class that only the worker has imported
                    verb, payload = "end", not_plain_data(error)
            del buffer[:end]
            self._deliver(verb, number, payload)

    def _deliver(self, verb: str, number: int, payload: Any) -> None:
        if verb == "task":
            self._tasks[number] = payload
        elif verb == "forget":
            del self._tasks[number]
        elif verb == "rollout":
            key, rollout = payload
            self._receive("start", number, replace(rollout, task=own_copy(self._tasks[key])))
        else:
            if verb == "end" and number in self._task_keys:
                self._forget_if_unused(self._task_keys.pop(number))
            self._receive(verb, number, payload)

    def _forget_if_unused(self, key: int) -> None:
        if key not in self._task_keys.values():
            del self._tasks[key]
            self._write("forget", key, None)

    def _write(self, verb: str, number: int, payload: Any) -> None:
        data = pickle.dumps(payload)
        if not self._outgoing:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outgoing += [_HEADER.pack(verb.encode(), number, len(data)), data]

    def _flush(self) -> None:
        frames = self._outgoing
        self._outgoing = []
        if not self._transport.is_closing():
            self._transport.write(b"".join(frames))
