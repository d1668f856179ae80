"""Inside a trainer rank, which torchrun has started: runs the functions that the launcher sends."""

import faulthandler
import importlib
import logging
import os
import pickle
import queue
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ramet.errors import RunError, UserError, first_line, is_out_of_memory
from ramet.model.device import free_tensors_of, keep_freed_memory, return_freed_memory
from ramet.redaction import redact_streams
from ramet.system.signals import leave_signals_to_the_launcher
from ramet.system.streams import protect_streams
from ramet.system.user_code import restore_environment

COLLECTIVE_TIMEOUT = timedelta(minutes=30)
TOKEN_VARIABLE = "RAMET_RANK_TOKEN"
GREETING = struct.Struct("!32sI")
"""The token, and the rank's number."""
BEAT_SECONDS = 1.0


@dataclass
class Call:
    number: int
    work: bytes
    """A function and its arguments, pickled apart so that a failure to load them is this call's error."""
    after_failure: bool


@dataclass
class Answer:
    call: int
    result: Any = None
    error: Exception | str | None = None
    """One of ours, a `MemoryError` for any kind of running out of memory, or the text of any other."""


@dataclass
class Notice:
    value: Any


class ProcessorTimeIsUp:
    """A rank has had SIGXCPU. The limit is each process's own, and a rank reaches it long before the launcher."""


@dataclass
class Rank:
    """The first argument of every function that runs on the ranks."""

    device: torch.device
    notify: Callable[[Notice], None]
    """Tells the launcher something, from any thread and also between calls."""
    state: dict[str, Any] = field(default_factory=dict)
    """What one call leaves for the next."""


def main(host: str, port: str, log_stem: str) -> NoReturn:
    number = int(os.environ["RANK"])
    with open(f"{log_stem}.rank-{number}.log", "ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    protect_streams()
    redact_streams()
    faulthandler.enable()  # so that the log of a crash says where
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    leave_signals_to_the_launcher()
    link = socket.create_connection((host, int(port)))
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    link.sendall(GREETING.pack(os.environ[TOKEN_VARIABLE].encode(), number))
    restore_environment()
    launcher = Connection(link.detach())
    calls = queue.SimpleQueue[Call]()
    calls_after_failure = queue.SimpleQueue[Call]()
    threading.Thread(target=_listen, args=(launcher, calls, calls_after_failure), daemon=True).start()
    sending = threading.Lock()

    def send(message: Answer | Notice | ProcessorTimeIsUp | None) -> None:
        with sending:
            launcher.send(message)

    time_is_up = threading.Event()
    signal.signal(signal.SIGXCPU, lambda *_: time_is_up.set())
    threading.Thread(target=_show_life, args=(send, time_is_up), daemon=True).start()
    rank = Rank(_join_the_others(), send)
    threading.Thread(target=_answer_after_failure, args=(rank, calls_after_failure, send), daemon=True).start()
    _answer(rank, calls, send)


def _answer(rank: Rank, calls: queue.SimpleQueue[Call], send: Callable[[Answer], None]) -> NoReturn:
    while True:
        call = calls.get()
        try:
            function, arguments = pickle.loads(call.work)
            result = function(rank, *arguments)
            if rank.device.type == "cuda":  # A save after a failure reads the weights from another stream.
                torch.cuda.current_stream().synchronize()
            send(Answer(call.number, result))
        except Exception as error:
            traceback.print_exc()
            free_tensors_of(error)
            send(Answer(call.number, error=_sendable(error)))


def _answer_after_failure(rank: Rank, calls: queue.SimpleQueue[Call], send: Callable[[Answer], None]) -> NoReturn:
    """The main thread may wait in a collective for good, and with it everything that follows on its CUDA stream."""
    if rank.device.type == "cuda":
        torch.cuda.set_device(rank.device)
        torch.cuda.set_stream(torch.cuda.Stream())
    _answer(rank, calls, send)


def _sendable(error: Exception) -> Exception | str:
    if is_out_of_memory(error):
        return MemoryError(first_line(error))
    if isinstance(error, UserError | RunError | OSError):
        return error
    return f"{type(error).__name__}: {error}"


def _join_the_others() -> torch.device:
    if not torch.cuda.is_available():
        if os.environ["WORLD_SIZE"] == "1":
            keep_freed_memory()
        else:
            return_freed_memory()
        dist.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
        return torch.device("cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("cpu:gloo,cuda:nccl", timeout=COLLECTIVE_TIMEOUT)
    return device


def _show_life(send: Callable[[ProcessorTimeIsUp | None], None], time_is_up: threading.Event) -> NoReturn:
    while True:
        send(ProcessorTimeIsUp() if time_is_up.is_set() else None)
        time.sleep(BEAT_SECONDS)


def _listen(
    launcher: Connection, calls: queue.SimpleQueue[Call], calls_after_failure: queue.SimpleQueue[Call]
) -> NoReturn:
    """On a thread of its own, so that the rank goes when the launcher does, even from inside a collective."""
    try:
        while True:
            call = launcher.recv()
            (calls_after_failure if call.after_failure else calls).put(call)
    finally:
        os._exit(0)


if __name__ == "__main__":
    # What we send is pickled by the name of its module, which for the launcher is not `__main__`.
    importlib.import_module("ramet.cluster.rank").main(*sys.argv[1:])
