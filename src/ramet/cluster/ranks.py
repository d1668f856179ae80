"""The launcher's side of the trainer's ranks: starting them through torchrun, and calling a function on all."""

import contextlib
import hmac
import math
import os
import pickle
import queue
import secrets
import socket
import struct
import sys
import threading
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from ramet.cluster.nodes import Node, SupervisedProcess, close_processes
from ramet.cluster.placement import Placement
from ramet.cluster.rank import BEAT_SECONDS, GREETING, TOKEN_VARIABLE, Answer, Call, Notice, ProcessorTimeIsUp
from ramet.errors import RunError, UserError
from ramet.monitor.config import WatchdogConfig
from ramet.records import Watched
from ramet.system import clock
from ramet.system.user_code import startup_variables
from ramet.web.addresses import free_port, listen

T = TypeVar("T")

START_SECONDS = 600
GREETING_SECONDS = 5
SHUTDOWN_SECONDS = 24 * 3600
"""How long torchrun lets its ranks live after a SIGTERM. Its default of 30 s would cut off the last checkpoint.

The launcher ends the ranks itself, once it has saved.
"""
_KILLED = "If that shows no error, it was killed from outside, most often for want of memory."


class Ranks(Watched):
    """`call` blocks. The first failure of any rank is what every later call raises."""

    def __init__(self, places: Sequence[tuple[Node, Placement]], log_stem: Path) -> None:
        """The first node must be this one."""
        self._count, self._log_stem = sum(len(place.devices) for _, place in places), log_stem
        self._connections: dict[int, Connection] = {}
        self._answers: queue.SimpleQueue[tuple[int, Answer] | Exception] = queue.SimpleQueue()
        self._calls = 0
        self._notices: queue.SimpleQueue[Notice | RunError] = queue.SimpleQueue()
        self._failure: Exception | None = None
        self.failed_rank: int | None = None
        """The rank on which a function has raised, as long as all ranks can still take `call_after_failure`."""
        self.call_lock = threading.RLock()
        """While it is held, no other thread's call is under way."""
        self._closing = False
        self._listener = threading.Thread(target=self._listen, name="ranks", daemon=True)
        self._owing, self._doing = set(range(self._count)), "start"
        self.silence_seconds = WatchdogConfig().rank_silence
        self.on_death: Callable[[RunError], None] = lambda _: None
        """Called from another thread, also between calls."""
        self.on_time_limit: Callable[[], None] = lambda: None
        """Called likewise, when a rank is about to be killed for its processor time."""
        self._token = secrets.token_hex(16)  # nothing is unpickled from a caller who lacks it
        host = places[0][0].address if len(places) > 1 else Node().address
        self._server, meeting_port = listen(host), free_port(host)
        self._torchruns = [self._spawn(node, place, len(places), meeting_port) for node, place in places]

    @classmethod
    def on_this_node(cls, count: int, log_stem: Path) -> Self:
        return cls([(Node(), Placement(0, range(count), count))], log_stem)

    def call(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """`function(rank, *arguments)` on every rank. It is sent by name, so it must be a module's own."""
        return self.call_each(function, [arguments] * self._count)

    def call_each(self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> list[T]:
        """Call the function on every rank, with that rank's own arguments, and return the results in rank order."""
        with self.call_lock:
            if self._failure:
                raise self._failure
            try:
                if not self._connections:
                    self._accept()
                return self._call(function, arguments, after_failure=False)
            except Exception as failure:
                if self._count > 1 or not isinstance(failure, UserError):  # alone, it is not left in a collective
                    self._failure = failure
                else:
                    self.failed_rank = None
                raise

    def call_after_failure(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Like `call`, but on a second thread, since a rank may still wait in a collective for the one that failed."""
        with self.call_lock:
            return self._call(function, [arguments] * self._count, after_failure=True)

    def notices(self) -> list[Any]:
        """Blocks until every rank has sent one."""
        values: list[Any] = []
        while len(values) < self._count:
            if isinstance(notice := self._notices.get(), RunError):
                raise notice
            values.append(notice.value)
        return values

    def give_up(self, failure: Exception) -> None:
        if self._owing:
            self._answers.put(failure)

    def waits(self) -> list[str]:
        owing = sorted(self._owing)
        sentence = f"It waits for the trainer's ranks {owing} to {self._doing}. See {self._log(min(owing, default=0))}."
        return [sentence] if owing else []

    def close(self) -> None:
        self._closing = True
        self._hang_up()
        close_processes(self._torchruns)
        with self.call_lock:
            if self._listener.is_alive():
                self._listener.join()
            self._server.close()
            for connection in self._connections.values():
                connection.close()

    def _hang_up(self) -> None:
        """It ends the ranks, and wakes whatever is waiting for them on another thread."""
        for connection in list(self._connections.values()):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as link:
                link.shutdown(socket.SHUT_RDWR)

    def _spawn(self, node: Node, place: Placement, nodes: int, meeting_port: int) -> SupervisedProcess:
        host, port, *_ = self._server.getsockname()
        environment = startup_variables(
            {TOKEN_VARIABLE: self._token, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SHUTDOWN_SECONDS)}
        )
        if nodes == 1:
            rendezvous = ["--standalone", f"--local-addr={host}"]
            environment["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
        else:
            rendezvous = [f"--nnodes={nodes}", f"--node-rank={place.node}", f"--master-addr={host}"]
            rendezvous += [f"--master-port={meeting_port}", f"--local-addr={node.address}"]
        torchrun = [
            "-m",
            "torch.distributed.run",
            *rendezvous,
            "--max-restarts=0",
            f"--nproc-per-node={len(place.devices)}",
        ]
        rank = ["-m", "ramet.cluster.rank", host, str(port), str(self._log_stem)]
        log = Path(f"{self._log_stem}.torchrun-{place.node}.log")
        return SupervisedProcess(node, place, [sys.executable, *torchrun, *rank], environment, log)

    def _accept(self) -> None:
        deadline = clock.now() + START_SECONDS
        while len(self._connections) < self._count:
            ended = [torchrun for torchrun in self._torchruns if torchrun.exit_code is not None]
            if ended or clock.now() > deadline:
                raise RunError(f"The trainer's ranks did not start. See {(ended or self._torchruns)[0].log}.")
            if wait([self._server], timeout=0.2):
                self._greet(self._server.accept()[0])
        self._server.close()
        self._listener.start()

    def _greet(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(OSError):
            caller.settimeout(GREETING_SECONDS)
            token, number = GREETING.unpack(caller.recv(GREETING.size).ljust(GREETING.size))
            if hmac.compare_digest(token, self._token.encode()):
                caller.setblocking(True)
                patience = struct.pack("ll", math.ceil(self.silence_seconds), 0)  # for the rest of a message
                caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, patience)
                self._connections[number] = Connection(caller.detach())

    def _call(self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]], after_failure: bool) -> list[T]:
        self._calls += 1
        self._owing = set(self._connections)
        self._doing = function.__name__.strip("_").replace("_", " ")
        # Everything is pickled before anything is sent, so that no rank starts a call that the others never get.
        calls = [Call(self._calls, pickle.dumps((function, own)), after_failure) for own in arguments]
        for number, connection in self._connections.items():
            with contextlib.suppress(OSError):  # the listener names a dead rank
                connection.send(calls[number])
        results: dict[int, T] = {}
        while self._owing:
            heard = self._answers.get()
            if isinstance(heard, Exception):
                raise heard
            number, answer = heard
            if answer.call != self._calls:  # It is a late one, to the call that failed.
                continue
            self._owing = self._owing - {number}
            if answer.error is not None:
                self.failed_rank = number
                raise self._as_exception(number, answer.error)
            results[number] = answer.result
        return [results[number] for number in sorted(results)]

    def _as_exception(self, number: int, error: Exception | str) -> Exception:
        if isinstance(error, str):
            return RunError(f"Trainer rank {number} failed: {error}\nSee {self._log(number)}.")
        if isinstance(error, MemoryError):
            return MemoryError(f"On trainer rank {number}: {error}\nSee {self._log(number)}.")
        return error

    def _listen(self) -> None:
        try:
            self._pass_on_answers()
        except RunError as death:
            self._answers.put(death)
            self._notices.put(death)
            self._hang_up()
            if not (self._closing or self._failure):
                self.on_death(death)

    def _pass_on_answers(self) -> NoReturn:
        silence, checked = dict.fromkeys(self._connections, 0.0), clock.now()
        while True:
            ready = wait(list(self._connections.values()), BEAT_SECONDS)
            # A death is looked for before any error, since the other ranks' errors follow from it.
            heard = {number: self._receive(number) for number, link in self._connections.items() if link in ready}
            for number, answer in heard.items():
                if isinstance(answer, Notice):
                    self._notices.put(answer)
                elif isinstance(answer, ProcessorTimeIsUp):
                    self.on_time_limit()
                elif answer is not None:
                    self._answers.put((number, answer))
            # Time in which we were suspended ourselves does not count.
            passed, checked = min(clock.now() - checked, 2 * BEAT_SECONDS), clock.now()
            silence = {number: 0.0 if number in heard else seconds + passed for number, seconds in silence.items()}
            if silence[quietest := max(silence, key=silence.__getitem__)] > self.silence_seconds:
                raise self._frozen(quietest)

    def _receive(self, number: int) -> Answer | Notice | ProcessorTimeIsUp | None:
        """None is a sign of life."""
        try:
            return self._connections[number].recv()
        except BlockingIOError:
            raise self._frozen(number) from None
        except (EOFError, OSError):
            raise RunError(f"Trainer rank {number} died. See {self._log(number)}.\n{_KILLED}") from None
        except Exception as error:  # what it sent cannot be unpickled
            return Answer(self._calls, error=f"{type(error).__name__}: {error}")

    def _frozen(self, number: int) -> RunError:
        silent = f"has shown no life for watchdog.rank_silence ({self.silence_seconds:g} s)"
        return RunError(f"Trainer rank {number} {silent}: it is frozen, or its node is lost. See {self._log(number)}.")

    def _log(self, number: int) -> str:
        return f"{self._log_stem}.rank-{number}.log"
