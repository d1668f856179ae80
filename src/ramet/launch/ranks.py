"""The launcher's side of the trainer's ranks: starting them through torchrun, and calling a function on all."""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from ramet.errors import RunError

T = TypeVar("T")

START_SECONDS = 600
EXIT_SECONDS = 10


class Ranks:
    """Its methods block. The first failure of any rank ends them all, and is what every later call raises."""

    def __init__(self, count: int, log_stem: Path) -> None:
        self._count, self._log_stem = count, log_stem
        self._connections: dict[int, Connection] = {}
        self._failure: Exception | None = None
        self._calling = threading.Lock()
        with tempfile.TemporaryDirectory() as private, socket.socket(socket.AF_UNIX) as server:
            server.bind(address := f"{private}/ranks")
            server.listen(count)
            self._torchrun = self._spawn(address)
            try:
                self._accept(server)
            except BaseException:
                self.close()
                raise

    def call(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """`function(rank, *arguments)` on every rank. It is sent by name, so it must be a module's own."""
        with self._calling:
            if self._failure:
                raise self._failure
            try:
                return self._call(pickle.dumps((function, arguments)))
            except Exception as failure:
                self._failure = failure
                raise

    def close(self) -> None:
        for connection in self._connections.values():
            # A shutdown also wakes a call that is waiting on another thread.
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as link:
                link.shutdown(socket.SHUT_RDWR)
        try:
            self._torchrun.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._torchrun.terminate()  # it ends its ranks, by force if it must
            self._torchrun.wait()
        for connection in self._connections.values():
            connection.close()

    def _spawn(self, address: str) -> subprocess.Popen[bytes]:
        defaults = {
            # Processes that each take every core slow each other several times over.
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // self._count)),
            "GLOO_SOCKET_IFNAME": "lo",
        }
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=0"]
        rank = [f"--nproc-per-node={self._count}", "-m", "ramet.launch.rank", address, str(self._log_stem)]
        with open(f"{self._log_stem}.torchrun.log", "ab") as log:
            return subprocess.Popen(
                [sys.executable, *torchrun, *rank],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=defaults | os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,  # Ctrl-C goes to the launcher alone, which saves first
            )

    def _accept(self, server: socket.socket) -> None:
        server.settimeout(0.2)
        deadline = time.monotonic() + START_SECONDS
        while len(self._connections) < self._count:
            if self._torchrun.poll() is not None or time.monotonic() > deadline:
                raise RunError(f"The trainer's ranks did not start. See {self._log_stem}.torchrun.log.")
            with contextlib.suppress(TimeoutError):
                connection = Connection(server.accept()[0].detach())
                self._connections[connection.recv()] = connection

    def _call(self, message: bytes) -> list[Any]:
        for connection in self._connections.values():
            with contextlib.suppress(OSError):  # a dead rank is named below
                connection.send_bytes(message)
        results: dict[int, Any] = {}
        while owed := {number: link for number, link in self._connections.items() if number not in results}:
            ready = wait(list(owed.values()))
            # A death is looked for before any error, since the other ranks' errors follow from it.
            answers = {number: self._answer(number) for number, link in owed.items() if link in ready}
            for number, (result, error) in answers.items():
                if isinstance(error, str):
                    raise RunError(f"Trainer rank {number} failed: {error}\nSee {self._log(number)}.")
                if error:
                    raise error
                results[number] = result
        return [results[number] for number in sorted(results)]

    def _answer(self, number: int) -> tuple[Any, Exception | str | None]:
        try:
            return self._connections[number].recv()
        except (EOFError, OSError):
            raise RunError(f"Trainer rank {number} died. See {self._log(number)}.") from None

    def _log(self, number: int) -> str:
        return f"{self._log_stem}.rank-{number}.log"
