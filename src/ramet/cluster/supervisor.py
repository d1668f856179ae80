"""Runs one command on a node, and ends it and all its descendants when the launcher goes, however that happens.

The launcher writes an `ProcessSpec` to our input, where no other user can read a key, and keeps that pipe open.
We answer with a free port, and exit as the command does.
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
"""An argument that stands for the port."""
GRACE_SECONDS = 3


class ProcessSpec(BaseModel):
    command: list[str]
    environment: dict[str, str]
    host: str
    devices: list[int]
    devices_on_node: int


def main() -> NoReturn:
    order = ProcessSpec.model_validate_json(sys.stdin.readline())
    leave_signals_to_the_launcher()
    signal.signal(signal.SIGTERM, lambda *_: None)  # The command would inherit an ignored one, and we end it by that.
    become_subreaper()
    port = str(free_port(order.host))
    try:
        child = subprocess.Popen(
            [port if argument == PORT_PLACEHOLDER else argument for argument in order.command],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            env=_environment(order),
            preexec_fn=lambda: set_parent_death_signal(signal.SIGKILL),
        )
    except OSError as error:
        sys.exit(f"{order.command[0]} cannot be started: {error.strerror}.")
    print(PORT_PLACEHOLDER, port, flush=True)
    threading.Thread(target=_end_with_the_launcher, args=(child,), daemon=True).start()
    code = child.wait()
    kill_descendants()
    os._exit(code if code >= 0 else 128 - code)


def _end_with_the_launcher(child: subprocess.Popen[bytes]) -> None:
    sys.stdin.read()
    child.terminate()
    threading.Timer(GRACE_SECONDS, child.kill).start()


def _environment(order: ProcessSpec) -> dict[str, str]:
    # Processes that each take every core slow each other several times over.
    threads = max(1, len(os.sched_getaffinity(0)) // order.devices_on_node)
    devices = [str(number) for number in order.devices]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        devices = [name for number, name in enumerate(visible.split(",")) if number in order.devices]
    own = {"CUDA_VISIBLE_DEVICES": ",".join(devices)}
    return {"OMP_NUM_THREADS": str(threads)} | dict(os.environ) | own | order.environment


if __name__ == "__main__":
    main()
