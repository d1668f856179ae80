"""The launcher's side of the trainer's ranks: starting them through torchrun, and calling a function on all."""

import contextlib
import hmac
import os
import pickle
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, Self, TypeVar

from ramet.errors import RunError, UserError
from ramet.launch.cluster.nodes import Child, Node, close_together, same_imports
from ramet.launch.cluster.plan import Placement
from ramet.launch.cluster.rank import GREETING, TOKEN_VARIABLE
from ramet.web.addresses import free_port, listen

T = TypeVar("T")

START_SECONDS = 600
GREETING_SECONDS = 5


class Ranks:
    """`call` blocks. The first failure of any rank ends them all, and is what every later call raises."""

    def __init__(self, places: Sequence[tuple[Node, Placement]], log_stem: Path) -> None:
        """The first node must be this one."""
        self._count, self._log_stem = sum(len(place.devices) for _, place in places), log_stem
        self._connections: dict[int, Connection] = {}
        self._failure: Exception | None = None
        self._calling = threading.Lock()
        self._token = secrets.token_hex(16)  # nothing is unpickled from a caller who lacks it
        host = places[0][0].address if len(places) > 1 else Node().address
        self._server, meeting_port = listen(host), free_port(host)
        self._torchruns = [self._spawn(node, place, len(places), meeting_port) for node, place in places]

    @classmethod
    def here(cls, count: int, log_stem: Path) -> Self:
        return cls([(Node(), Placement(0, range(count), count))], log_stem)

    def call(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """`function(rank, *arguments)` on every rank. It is sent by name, so it must be a module's own."""
        with self._calling:
            if self._failure:
                raise self._failure
            try:
                self._accept()
                return self._call(pickle.dumps((function, arguments)))
            except Exception as failure:
                if self._count > 1 or not isinstance(failure, UserError):  # alone, it is not left in a collective
                    self._failure = failure
                raise

    def close(self) -> None:
        for connection in list(self._connections.values()):
            # A shutdown also wakes a call that is waiting on another thread.
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as link:
                link.shutdown(socket.SHUT_RDWR)
        close_together(self._torchruns)
        with self._calling:
            self._server.close()
            for connection in self._connections.values():
                connection.close()

    def _spawn(self, node: Node, place: Placement, nodes: int, meeting_port: int) -> Child:
        host, port, *_ = self._server.getsockname()
        environment = {TOKEN_VARIABLE: self._token} | same_imports()
        if nodes == 1:
            meeting = ["--standalone", f"--local-addr={host}"]
            environment["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
        else:
            meeting = [f"--nnodes={nodes}", f"--node-rank={place.node}", f"--master-addr={host}"]
            meeting += [f"--master-port={meeting_port}", f"--local-addr={node.address}"]
        torchrun = [
            "-m",
            "torch.distributed.run",
            *meeting,
            "--max-restarts=0",
            f"--nproc-per-node={len(place.devices)}",
        ]
        rank = ["-m", "ramet.launch.cluster.rank", host, str(port), str(self._log_stem)]
        log = Path(f"{self._log_stem}.torchrun-{place.node}.log")
        return Child(node, place, [sys.executable, *torchrun, *rank], environment, log)

    def _accept(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        while len(self._connections) < self._count:
            ended = [torchrun for torchrun in self._torchruns if torchrun.exit_code is not None]
            if ended or time.monotonic() > deadline:
                raise RunError(f"The trainer's ranks did not start. See {(ended or self._torchruns)[0].log}.")
            if wait([self._server], timeout=0.2):
                self._greet(self._server.accept()[0])
        self._server.close()

    def _greet(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError):
            caller.settimeout(GREETING_SECONDS)
            token, number = GREETING.unpack(caller.recv(GREETING.size).ljust(GREETING.size))
            if hmac.compare_digest(token, self._token.encode()):
                caller.setblocking(True)
                self._connections[number] = Connection(caller.detach())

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
