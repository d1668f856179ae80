"""Starting the trainer's ranks, and calling functions on all of them.

This runs in the launcher, the process that the user started. `Ranks` starts one torchrun on each of the trainer's
nodes, and torchrun starts a process for each device, which runs `rank.py`. Every rank connects back to the launcher
over TCP. A call then sends a pickled function to each rank, and waits for all their replies.

A listener thread reads everything that the ranks send. So a rank that dies or freezes is noticed even between calls.
"""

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
from ramet.cluster.rank import (
    HANDSHAKE,
    HEARTBEAT_SECONDS,
    TOKEN_VARIABLE,
    Call,
    CpuTimeLimitReached,
    Notice,
    RankMessage,
    Reply,
)
from ramet.errors import RunError, UserError
from ramet.monitor.config import WatchdogConfig
from ramet.records import Watched
from ramet.system import clock
from ramet.system.user_code import startup_variables
from ramet.web.addresses import LOOPBACK, free_port, listen

T = TypeVar("T")

START_SECONDS = 600
"""How long the ranks may take to start and connect."""
HANDSHAKE_SECONDS = 5
"""How long a new connection may take to send its token."""
SHUTDOWN_SECONDS = 24 * 3600
"""How long torchrun lets its ranks live after a SIGTERM. Its default of 30 s would cut off the last checkpoint.

The launcher ends the ranks itself, once it has saved.
"""


class Ranks(Watched):
    """The trainer's ranks, as the launcher sees them. The methods block.

    When a call fails on one rank, the others may be left waiting in a collective. So every later `call` raises that
    same failure, and only `call_after_failure` still reaches the ranks.
    """

    def __init__(self, places: Sequence[tuple[Node, Placement]], log_stem: Path) -> None:
        """Start the ranks on the given nodes, the first of which must be the launcher's own. This does not wait.

        Each rank logs to `<log_stem>.rank-<index>.log`.
        """
        self.failed_rank: int | None = None
        """The rank on which a call has failed, if any. Set it to None once `call_after_failure` would hang too."""
        self.call_lock = threading.RLock()
        """Every call holds this lock. Hold it to keep other threads' calls out between several of your own."""
        self.silence_seconds = WatchdogConfig().rank_silence
        """A rank that sends no heartbeat for this long counts as dead."""
        self.on_death: Callable[[RunError], None] = lambda _: None
        """The listener thread calls this when a rank dies or freezes, also between calls."""
        self.on_time_limit: Callable[[], None] = lambda: None
        """The listener thread calls this when a rank is about to be killed for its CPU time."""

        self._count = sum(len(placement.devices) for _, placement in places)
        self._log_stem = log_stem
        self._connections: dict[int, Connection] = {}
        self._listener = threading.Thread(target=self._listen, name="ranks", daemon=True)
        self._replies: queue.SimpleQueue[tuple[int, Reply] | Exception] = queue.SimpleQueue()
        self._notices: queue.SimpleQueue[Notice | RunError] = queue.SimpleQueue()
        self._call_id = 0
        self._pending_ranks = set(range(self._count))
        """The ranks that have not yet replied. Other threads read this set, so it is replaced and never changed."""
        self._activity = "start"
        """What the pending ranks are doing, such as "begin save". It completes the sentence that `waits` returns."""
        self._failure: Exception | None = None
        self._closing = False

        # Unpickling runs code, so nothing is read from a connection until it has shown this token.
        self._token = secrets.token_hex(16)
        first_node, _ = places[0]
        host = first_node.address if len(places) > 1 else LOOPBACK
        self._server = listen(host)
        rendezvous_port = free_port(host)
        self._torchruns = [
            self._start_torchrun(node, placement, len(places), rendezvous_port) for node, placement in places
        ]

    @classmethod
    def on_this_node(cls, count: int, log_stem: Path) -> Self:
        """Start `count` ranks on the launcher's own machine."""
        return cls([(Node(), Placement(0, range(count), count))], log_stem)

    def call(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Run `function(rank, *arguments)` on every rank, and return the results in rank order.

        The function is pickled by name, so it must be defined at the top level of a module.
        """
        return self.call_each(function, [arguments] * self._count)

    def call_each(self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]]) -> list[T]:
        """Call the function on every rank, with that rank's own arguments, and return the results in rank order."""
        with self.call_lock:
            if self._failure:
                raise self._failure
            try:
                if not self._connections:
                    self._accept_connections()
                return self._call(function, arguments, after_failure=False)
            except Exception as failure:
                # A single rank leaves nobody in a collective, so it can carry on after a mistake of the user's.
                if self._count == 1 and isinstance(failure, UserError):
                    self.failed_rank = None
                else:
                    self._failure = failure
                raise

    def call_after_failure(self, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Run a function like `call`, but on each rank's second thread, as its first may be stuck in a collective."""
        with self.call_lock:
            return self._call(function, [arguments] * self._count, after_failure=True)

    def notices(self) -> list[Any]:
        """Wait until every rank has sent a `Notice`, and return their values in the order of arrival."""
        values: list[Any] = []
        while len(values) < self._count:
            notice = self._notices.get()
            if isinstance(notice, RunError):
                raise notice
            values.append(notice.value)
        return values

    def give_up(self, failure: Exception) -> None:
        """Make the call that another thread is waiting for, if there is one, raise `failure`."""
        if self._pending_ranks:
            self._replies.put(failure)

    def waits(self) -> list[str]:
        """Return a sentence on the ranks that the launcher is waiting for, for the report of a stalled run."""
        pending = sorted(self._pending_ranks)
        if not pending:
            return []
        return [f"The run waits for the trainer's ranks {pending} to {self._activity}. See {self._log(pending[0])}."]

    def close(self) -> None:
        """End the ranks, and wait until their processes are gone."""
        self._closing = True
        self._hang_up()
        close_processes(self._torchruns)
        with self.call_lock:
            if self._listener.is_alive():
                self._listener.join()
            self._server.close()
            for connection in self._connections.values():
                connection.close()

    def _start_torchrun(
        self, node: Node, placement: Placement, node_count: int, rendezvous_port: int
    ) -> SupervisedProcess:
        host, port, *_ = self._server.getsockname()
        environment = startup_variables(
            {TOKEN_VARIABLE: self._token, "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(SHUTDOWN_SECONDS)}
        )
        command = [sys.executable, "-m", "torch.distributed.run"]
        if node_count == 1:
            command += ["--standalone", f"--local-addr={host}"]
            environment["GLOO_SOCKET_IFNAME"] = os.environ.get("GLOO_SOCKET_IFNAME", "lo")
        else:
            command += [f"--nnodes={node_count}", f"--node-rank={placement.node}"]
            command += [f"--master-addr={host}", f"--master-port={rendezvous_port}", f"--local-addr={node.address}"]
        command += ["--max-restarts=0", f"--nproc-per-node={len(placement.devices)}"]
        command += ["-m", "ramet.cluster.rank", host, str(port), str(self._log_stem)]
        log = Path(f"{self._log_stem}.torchrun-{placement.node}.log")
        return SupervisedProcess(node, placement, command, environment, log)

    def _accept_connections(self) -> None:
        """Wait until every rank has connected, and start the listener thread."""
        deadline = clock.now() + START_SECONDS
        while len(self._connections) < self._count:
            exited = [torchrun for torchrun in self._torchruns if torchrun.exit_code is not None]
            if exited or clock.now() > deadline:
                torchrun = exited[0] if exited else self._torchruns[0]
                raise RunError(f"The trainer's ranks did not start. See {torchrun.log}.")
            if wait([self._server], timeout=0.2):
                peer, _ = self._server.accept()
                self._admit_if_rank(peer)
        self._server.close()
        self._listener.start()

    def _admit_if_rank(self, peer: socket.socket) -> None:
        """Keep a new connection if it shows the token, and close it otherwise."""
        with peer, contextlib.suppress(OSError):
            peer.settimeout(HANDSHAKE_SECONDS)
            token, rank = HANDSHAKE.unpack(peer.recv(HANDSHAKE.size).ljust(HANDSHAKE.size))
            if hmac.compare_digest(token, self._token.encode()):
                peer.setblocking(True)
                # Without a timeout, a rank that freezes halfway through a message would block the listener for good.
                timeout = struct.pack("ll", math.ceil(self.silence_seconds), 0)
                peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, timeout)
                self._connections[rank] = Connection(peer.detach())

    def _call(self, function: Callable[..., T], arguments: Sequence[tuple[Any, ...]], after_failure: bool) -> list[T]:
        """Send the call to every rank, and wait for all the results or for the first error."""
        self._call_id += 1
        self._pending_ranks = set(self._connections)
        self._activity = function.__name__.strip("_").replace("_", " ")
        # Everything is pickled before anything is sent, so that no rank starts a call that the others never get.
        payloads = [pickle.dumps((function, rank_arguments)) for rank_arguments in arguments]
        for rank, connection in self._connections.items():
            with contextlib.suppress(OSError):  # The listener reports a dead rank, with a better message.
                connection.send(Call(self._call_id, payloads[rank], after_failure))

        results: dict[int, T] = {}
        while self._pending_ranks:
            item = self._replies.get()
            if isinstance(item, Exception):
                raise item
            rank, reply = item
            if reply.call_id != self._call_id:  # This is a late reply to an earlier call that failed.
                continue
            self._pending_ranks = self._pending_ranks - {rank}
            if reply.error is not None:
                self.failed_rank = rank
                raise self._as_exception(rank, reply.error)
            results[rank] = reply.result
        return [results[rank] for rank in sorted(results)]

    def _as_exception(self, rank: int, error: Exception | str) -> Exception:
        """Return the exception to raise in the launcher for the error in a rank's reply."""
        if isinstance(error, str):
            return RunError(f"Trainer rank {rank} failed: {error}\nSee {self._log(rank)}.")
        if isinstance(error, MemoryError):
            return MemoryError(f"On trainer rank {rank}: {error}\nSee {self._log(rank)}.")
        return error

    def _listen(self) -> None:
        """Run the listener thread. When a rank is lost, end the others and tell everyone who may be waiting."""
        try:
            self._dispatch_messages()
        except RunError as death:
            self._replies.put(death)
            self._notices.put(death)
            self._hang_up()
            if not (self._closing or self._failure):
                self.on_death(death)

    def _dispatch_messages(self) -> NoReturn:
        """Pass on what the ranks send, until one of them dies or stays silent for too long. Then raise `RunError`."""
        seconds_silent = dict.fromkeys(self._connections, 0.0)
        last_check = clock.now()
        while True:
            ready = wait(list(self._connections.values()), HEARTBEAT_SECONDS)
            # All are read before any is passed on. A death is then reported first, and not the errors that it caused.
            messages = {
                rank: self._receive(rank) for rank, connection in self._connections.items() if connection in ready
            }
            for rank, message in messages.items():
                if isinstance(message, Reply):
                    self._replies.put((rank, message))
                elif isinstance(message, Notice):
                    self._notices.put(message)
                elif isinstance(message, CpuTimeLimitReached):
                    self.on_time_limit()

            # The cap keeps any time in which the launcher itself was suspended from counting against the ranks.
            now = clock.now()
            elapsed = min(now - last_check, 2 * HEARTBEAT_SECONDS)
            last_check = now
            for rank in seconds_silent:
                seconds_silent[rank] = 0.0 if rank in messages else seconds_silent[rank] + elapsed
            quietest = max(seconds_silent, key=seconds_silent.__getitem__)
            if seconds_silent[quietest] > self.silence_seconds:
                raise self._frozen_error(quietest)

    def _receive(self, rank: int) -> RankMessage:
        """Read one message from a rank, or raise `RunError` if the rank is dead or frozen."""
        try:
            return self._connections[rank].recv()
        except BlockingIOError:
            raise self._frozen_error(rank) from None
        except (EOFError, OSError):
            raise RunError(
                f"Trainer rank {rank} died. See {self._log(rank)}.\n"
                "If that log shows no error, the rank was killed from outside, most often because memory ran out."
            ) from None
        except Exception as error:  # The message could not be unpickled, which fails the present call.
            return Reply(self._call_id, error=f"{type(error).__name__}: {error}")

    def _hang_up(self) -> None:
        """Shut the connections down. That ends the ranks, and wakes any thread that is waiting for them."""
        for connection in list(self._connections.values()):
            with contextlib.suppress(OSError), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
                duplicate.shutdown(socket.SHUT_RDWR)

    def _frozen_error(self, rank: int) -> RunError:
        return RunError(
            f"Trainer rank {rank} has shown no life for {self.silence_seconds:g} s (watchdog.rank_silence). "
            f"It is frozen, or its node is lost. See {self._log(rank)}."
        )

    def _log(self, rank: int) -> str:
        return f"{self._log_stem}.rank-{rank}.log"
