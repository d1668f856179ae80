"""A small program that runs one command on a node, and makes sure that nothing of it outlives the launcher.

The launcher (the process that the user started) runs every engine and every torchrun under a supervisor, through
`nodes.SupervisedProcess`. They talk over the supervisor's standard streams, which also works through Slurm's `srun`:

1. The launcher writes a `ProcessSpec` to standard input, as one line of JSON. It may hold API keys, which other users
   could read if they were on a command line.
2. The supervisor picks a free port, starts the command, and prints the port to standard output.
3. The launcher keeps the pipe open. It closes when the launcher is done or dies, even by SIGKILL. The supervisor then
   ends the command and all its descendants.

The supervisor exits with the command's exit code.
"""

import os
import signal
import subprocess
import sys
import threading
from typing import NoReturn

from pydantic import BaseModel

from ramet.system.reaper import become_subreaper, kill_descendants, set_parent_death_signal
from ramet.system.signals import leave_signals_to_the_launcher
from ramet.web.addresses import free_port

PORT_PLACEHOLDER = "<port>"
"""An argument of the command that is replaced with the free port. It also starts the line that reports the port."""
GRACE_SECONDS = 3
"""How long the command has between SIGTERM and SIGKILL."""


class ProcessSpec(BaseModel):
    """The command that a supervisor is to run."""

    command: list[str]
    environment: dict[str, str]
    """Variables to set, on top of the supervisor's own."""
    host: str
    """The address on which the port must be free."""
    devices: list[int]
    """The indices of the GPUs that the command may use, among those that the supervisor sees."""
    devices_on_node: int
    """How many devices the whole run uses on this node. They divide its cores between them."""


def main() -> NoReturn:
    """Run the command that arrives on standard input, until it exits or the launcher goes."""
    spec = ProcessSpec.model_validate_json(sys.stdin.readline())
    leave_signals_to_the_launcher()
    # SIGTERM gets an empty handler in place of SIG_IGN, which the command would inherit. It has to stop on that signal.
    signal.signal(signal.SIGTERM, lambda *_: None)
    become_subreaper()
    port = str(free_port(spec.host))
    try:
        child = subprocess.Popen(
            [port if argument == PORT_PLACEHOLDER else argument for argument in spec.command],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            env=_child_environment(spec),
            preexec_fn=lambda: set_parent_death_signal(signal.SIGKILL),
        )
    except OSError as error:
        sys.exit(f"{spec.command[0]} cannot be started: {error.strerror}.")
    print(PORT_PLACEHOLDER, port, flush=True)
    threading.Thread(target=_stop_when_launcher_goes, args=(child,), daemon=True).start()
    exit_code = child.wait()
    kill_descendants()
    # As in a shell, death by signal N is reported as 128 + N.
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


def _stop_when_launcher_goes(child: subprocess.Popen[bytes]) -> None:
    sys.stdin.read()  # This returns when the launcher's end of the pipe closes.
    child.terminate()
    threading.Timer(GRACE_SECONDS, child.kill).start()


def _child_environment(spec: ProcessSpec) -> dict[str, str]:
    """Return the command's environment, which limits it to its GPUs and to its share of the cores."""
    environment = dict(os.environ)
    # Processes that each take every core slow each other down several times over.
    threads = max(1, len(os.sched_getaffinity(0)) // spec.devices_on_node)
    environment.setdefault("OMP_NUM_THREADS", str(threads))

    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_gpus is None:
        gpus = [str(index) for index in spec.devices]
    else:
        gpus = [name for index, name in enumerate(visible_gpus.split(",")) if index in spec.devices]
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return environment | spec.environment


if __name__ == "__main__":
    main()
