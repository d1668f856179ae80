"""Finding the machines of a run, and starting a command on one of them.

This runs in the launcher, the process that the user started. Every command runs under a supervisor (`supervisor.py`),
which ends it when the launcher goes. On another node of a Slurm job the supervisor is started through `srun`, and
nothing else differs from a local run.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ramet.cluster.placement import Placement
from ramet.cluster.slurm import run_slurm_command
from ramet.cluster.supervisor import GRACE_SECONDS, PORT_PLACEHOLDER, ProcessSpec
from ramet.errors import RunError
from ramet.web.addresses import LOOPBACK, local_address_toward

LOG_TAIL_BYTES = 1000
LOG_TAIL_LINES = 5


@dataclass(frozen=True)
class Node:
    """One machine of a run. The default is the launcher's own, in a run that has no other."""

    address: str = LOOPBACK
    """The address at which the run's other nodes reach this one."""
    command_prefix: tuple[str, ...] = ()
    """The `srun` arguments that run a command on this node. The launcher's own node needs none."""


def find_nodes(count: int) -> list[Node]:
    """Return `count` nodes, with the launcher's own first. The others come from the current Slurm job."""
    if count == 1:
        return [Node()]
    names = run_slurm_command("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    other_names = [name for name in names if name != os.environ["SLURMD_NODENAME"]]
    if len(other_names) < count - 1:
        raise RunError(f"The run needs {count} nodes, but its Slurm job has only {len(names)}.")
    other_nodes = [_slurm_node(name) for name in other_names[: count - 1]]
    return [Node(local_address_toward(other_nodes[0].address)), *other_nodes]


def _slurm_node(name: str) -> Node:
    description = run_slurm_command("scontrol", "show", "node", name)
    host = re.findall(r"NodeAddr=(\S+)", description)[0]
    srun = ("srun", "--nodes=1", "--ntasks=1", f"--nodelist={name}", "--overlap", "--whole", "--export=ALL")
    return Node(socket.gethostbyname(host), srun)


class SupervisedProcess:
    """A command that runs on a node under a supervisor, with its output appended to a log. The methods block."""

    def __init__(
        self, node: Node, placement: Placement, command: Sequence[str], environment: dict[str, str], log: Path
    ) -> None:
        self.log = log
        with open(log, "ab") as log_file:
            self._supervisor = subprocess.Popen(
                [*node.command_prefix, sys.executable, "-m", "ramet.cluster.supervisor"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                bufsize=0,
                start_new_session=True,  # Ctrl-C then reaches only the launcher, which saves before it stops anything.
            )
        assert self._supervisor.stdin and self._supervisor.stdout
        self._stdin = self._supervisor.stdin
        self._stdout = self._supervisor.stdout
        spec = ProcessSpec(
            command=list(command),
            environment=environment,
            host=node.address,
            devices=list(placement.devices),
            devices_on_node=placement.devices_on_node,
        )
        # If the supervisor has died already, the caller learns that from `exit_code`.
        with contextlib.suppress(BrokenPipeError):
            self._stdin.write(spec.model_dump_json().encode() + b"\n")

    @property
    def exit_code(self) -> int | None:
        """The command's exit code, or None while it runs."""
        return self._supervisor.poll()

    def read_port(self) -> int:
        """Return the port that the supervisor chose, or 0 if the command did not start. Call this only once."""
        with self._stdout:
            # A cluster's Slurm prolog may print other lines first.
            for line in self._stdout:
                words = line.split()
                if words and words[0] == PORT_PLACEHOLDER.encode():
                    return int(words[1])
        return 0

    def log_tail(self) -> str:
        """Return the last few lines of the log, for an error message."""
        with open(self.log, "rb") as log_file:
            log_file.seek(max(0, self.log.stat().st_size - LOG_TAIL_BYTES))
            lines = log_file.read().decode(errors="replace").strip().splitlines()
        return "\n".join(lines[-LOG_TAIL_LINES:])

    def request_stop(self) -> None:
        """Tell the supervisor to end the command, without waiting for it."""
        self._stdin.close()

    def close(self) -> None:
        """End the command, and wait until the supervisor has exited."""
        self.request_stop()
        try:
            self._supervisor.wait(4 * GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._supervisor.kill()
            self._supervisor.wait()


def close_processes(processes: Sequence[SupervisedProcess]) -> None:
    """End several processes at once, so that their grace periods overlap."""
    for process in processes:
        process.request_stop()
    for process in processes:
        process.close()
