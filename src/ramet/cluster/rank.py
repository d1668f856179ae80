"""The program that each of the trainer's ranks runs, and the messages that it exchanges with the launcher.

The launcher is the process that the user started, and `ranks.py` is its side of this protocol. torchrun starts this
module once for each device. The rank connects back to the launcher, joins the other ranks' process group, and then
runs whichever functions the launcher sends it. It decides nothing by itself.

A rank has four threads:

- The main thread runs the launcher's calls, one at a time.
- A second thread runs the calls that follow a failure, because the main thread may be stuck in a collective by then.
- A third receives messages, and ends the process as soon as the launcher's connection closes.
- A fourth sends a heartbeat, by which the launcher tells a slow rank from a frozen one.
"""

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
HEARTBEAT_SECONDS = 1.0
TOKEN_VARIABLE = "RAMET_RANK_TOKEN"
"""The variable that holds the secret with which a rank proves itself to the launcher."""
HANDSHAKE = struct.Struct("!32sI")
"""The first bytes that a rank sends: the secret token, and its rank. Every later message is a pickle."""


@dataclass
class Call:
    """The launcher's request to run a function."""

    id: int
    payload: bytes
    """The function and its arguments. They are pickled separately, so that a failure to load them fails this call."""
    after_failure: bool
    """Whether to run the function on the second thread."""


@dataclass
class Reply:
    """A rank's answer to a `Call`."""

    call_id: int
    result: Any = None
    error: Exception | str | None = None
    """If the call raised: a `MemoryError` for any lack of memory, a `UserError`, `RunError` or `OSError` as it is, or
    the text of any other error, which might not survive pickling."""


@dataclass
class Notice:
    """A value that a rank sends outside any reply, such as the result of a save that ran in the background."""

    value: Any


class Heartbeat:
    """Tells the launcher that the rank is still alive."""


class CpuTimeLimitReached:
    """Replaces the heartbeat once the rank has had SIGXCPU, and so is about to be killed for its CPU time.

    That limit applies to each process separately, and a rank reaches it long before the launcher does.
    """


RankMessage = Reply | Notice | Heartbeat | CpuTimeLimitReached


@dataclass
class Rank:
    """The first argument of every function that the launcher runs on the ranks."""

    device: torch.device
    notify: Callable[[Notice], None]
    """Sends the launcher a notice. It may be called from any thread, and also between calls."""
    state: dict[str, Any] = field(default_factory=dict)
    """Objects that one call leaves for later ones, such as the trainer."""


def main(host: str, port: str, log_stem: str) -> NoReturn:
    """Connect to the launcher at this address, and run its calls until it hangs up."""
    rank_index = int(os.environ["RANK"])
    _log_to(f"{log_stem}.rank-{rank_index}.log")
    leave_signals_to_the_launcher()
    launcher = _connect(host, int(port), rank_index)
    restore_environment()

    calls = queue.SimpleQueue[Call]()
    calls_after_failure = queue.SimpleQueue[Call]()
    _start_thread(_receive_calls, launcher, calls, calls_after_failure)
    send_lock = threading.Lock()

    def send(message: RankMessage) -> None:
        with send_lock:
            launcher.send(message)

    cpu_time_is_up = threading.Event()
    signal.signal(signal.SIGXCPU, lambda *_: cpu_time_is_up.set())
    _start_thread(_send_heartbeats, send, cpu_time_is_up)

    rank = Rank(_init_process_group(), send)
    _start_thread(_run_calls_after_failure, rank, calls_after_failure, send)
    _run_calls(rank, calls, send)


def _log_to(path: str) -> None:
    """Append everything that this process prints or logs to a file, with secrets redacted."""
    with open(path, "ab") as log:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(log.fileno(), stream.fileno())
    protect_streams()
    redact_streams()
    faulthandler.enable()  # After a crash in native code, the log then shows where it happened.
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")


def _connect(host: str, port: int, rank_index: int) -> Connection:
    launcher = socket.create_connection((host, port))
    launcher.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    launcher.sendall(HANDSHAKE.pack(os.environ[TOKEN_VARIABLE].encode(), rank_index))
    return Connection(launcher.detach())


def _start_thread(target: Callable[..., object], *args: Any) -> None:
    threading.Thread(target=target, args=args, daemon=True).start()


def _init_process_group() -> torch.device:
    """Join the other ranks, and return this rank's device."""
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
        dist.init_process_group("cpu:gloo,cuda:nccl", timeout=COLLECTIVE_TIMEOUT)
        return device
    if os.environ["WORLD_SIZE"] == "1":
        keep_freed_memory()
    else:
        return_freed_memory()
    dist.init_process_group("gloo", timeout=COLLECTIVE_TIMEOUT)
    return torch.device("cpu")


def _receive_calls(
    launcher: Connection, calls: queue.SimpleQueue[Call], calls_after_failure: queue.SimpleQueue[Call]
) -> NoReturn:
    """Queue each call for its thread. End the process when the launcher goes, even in the middle of a collective."""
    try:
        while True:
            call = launcher.recv()
            if call.after_failure:
                calls_after_failure.put(call)
            else:
                calls.put(call)
    finally:
        os._exit(0)


def _send_heartbeats(send: Callable[[RankMessage], None], cpu_time_is_up: threading.Event) -> NoReturn:
    while True:
        send(CpuTimeLimitReached() if cpu_time_is_up.is_set() else Heartbeat())
        time.sleep(HEARTBEAT_SECONDS)


def _run_calls(rank: Rank, calls: queue.SimpleQueue[Call], send: Callable[[Reply], None]) -> NoReturn:
    """Run each call from the queue, and reply with its result or its error."""
    while True:
        call = calls.get()
        try:
            function, arguments = pickle.loads(call.payload)
            result = function(rank, *arguments)
            if rank.device.type == "cuda":
                # A save after a failure reads the weights from another CUDA stream, so this one must have finished.
                torch.cuda.current_stream().synchronize()
            send(Reply(call.id, result))
        except Exception as error:
            traceback.print_exc()
            free_tensors_of(error)
            send(Reply(call.id, error=_picklable_error(error)))


def _run_calls_after_failure(rank: Rank, calls: queue.SimpleQueue[Call], send: Callable[[Reply], None]) -> NoReturn:
    """Run calls on a CUDA stream of their own, since a stuck collective blocks everything on the main thread's."""
    if rank.device.type == "cuda":
        torch.cuda.set_device(rank.device)
        torch.cuda.set_stream(torch.cuda.Stream())
    _run_calls(rank, calls, send)


def _picklable_error(error: Exception) -> Exception | str:
    if is_out_of_memory(error):
        return MemoryError(first_line(error))
    if isinstance(error, UserError | RunError | OSError):
        return error
    return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    # A pickle names its class by module, and the launcher does not know this module as `__main__`. So the module is
    # imported again under its real name, and that copy runs.
    importlib.import_module("ramet.cluster.rank").main(*sys.argv[1:])
