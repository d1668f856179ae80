"""The machines of a run, and starting a command on one of them."""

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


@dataclass(frozen=True)
class Node:
    address: str = LOOPBACK
    """Where the run's other nodes reach it."""
    way_there: tuple[str, ...] = ()
    """What goes before a command. Nothing, for the launcher's own node."""


def find_nodes(count: int) -> list[Node]:
    """The launcher's own comes first. Several are those of the Slurm job that we are in."""
    if count == 1:
        return [Node()]
    names = run_slurm_command("scontrol", "show", "hostnames", os.environ["SLURM_JOB_NODELIST"]).split()
    others = []
    for name in [name for name in names if name != os.environ["SLURMD_NODENAME"]][: count - 1]:
        address = re.findall(r"NodeAddr=(\S+)", run_slurm_command("scontrol", "show", "node", name))[0]
        srun = "srun", "--nodes=1", "--ntasks=1", f"--nodelist={name}", "--overlap", "--whole", "--export=ALL"
        others.append(Node(socket.gethostbyname(address), srun))
    if len(others) < count - 1:
        raise RunError(f"The run needs {count} nodes, and its job has {len(names)}.")
    return [Node(local_address_toward(others[0].address)), *others]


class SupervisedProcess:
    """A command under a `keeper`, so that nothing of it outlives the launcher. Its methods block."""

    def __init__(
        self, node: Node, place: Placement, command: Sequence[str], environment: dict[str, str], log: Path
    ) -> None:
        self.log = log
        with open(log, "ab") as file:
            self._keeper = subprocess.Popen(
                [*node.way_there, sys.executable, "-m", "ramet.cluster.supervisor"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=file,
                bufsize=0,
                start_new_session=True,  # Ctrl-C goes to the launcher alone, which saves first
            )
        assert self._keeper.stdin and self._keeper.stdout
        self._orders, self._answers = self._keeper.stdin, self._keeper.stdout
        order = ProcessSpec(
            command=list(command),
            environment=environment,
            host=node.address,
            devices=list(place.devices),
            devices_on_node=place.devices_on_node,
        )
        with contextlib.suppress(BrokenPipeError):  # `exit_code` tells
            self._orders.write(order.model_dump_json().encode() + b"\n")

    @property
    def exit_code(self) -> int | None:
        return self._keeper.poll()

    def read_port(self) -> int:
        """Call it once. 0 if the command could not be started."""
        with self._answers:
            lines = (line.split() for line in self._answers)  # a site's prolog may print some first
            return next((int(words[1]) for words in lines if words[:1] == [PORT_PLACEHOLDER.encode()]), 0)

    def log_tail(self) -> str:
        with open(self.log, "rb") as file:
            file.seek(max(0, self.log.stat().st_size - 1000))
            return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-5:])

    def dismiss(self) -> None:
        self._orders.close()

    def close(self) -> None:
        self.dismiss()
        try:
            self._keeper.wait(4 * GRACE_SECONDS)
        except subprocess.TimeoutExpired:
            self._keeper.kill()
            self._keeper.wait()


def close_processes(children: Sequence[SupervisedProcess]) -> None:
    for child in children:
        child.dismiss()
    for child in children:
        child.close()
