"""Starts a `ramet` command, and watches it from outside: its processes, its output and its end.

The launcher is the process that a user would have started. Here the fork server (fork_server.py) makes it.
"""

import atexit
import json
import os
import pty
import re
import select
import socket
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

POLL_SECONDS = 0.005
HANG_SECONDS = 300
"""A wait that takes this long counts as a hang."""

_ESCAPE = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")
_STEP_LINE = re.compile(r"\bstep +(\d+)  (?:reward|loss)")
_starting = threading.Lock()


class _ForkServer:
    """The client of the fork server's process."""

    def __init__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="fault-requests-")
        self.fault_requests = Path(self._folder.name)
        """The folder that injection/sitecustomize.py reads."""
        (self.fault_requests / "skipped-seconds").write_bytes(struct.pack("d", 0))
        self._requests, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        here = Path(__file__).parent
        paths = [here / "injection", here.parents[1], os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(str(path) for path in paths if path),
            "FAULT_REQUESTS": str(self.fault_requests),
            "TERM": "xterm",
        }
        with server_end:
            command = [sys.executable, "-m", "tests.faults.fork_server"]
            self._process = subprocess.Popen(command, stdin=server_end, env=environment)
        atexit.register(self._close)

    def start(self, arguments, output):
        """Start a command that writes to the descriptor `output`, and return the stream of the server's report."""
        report, server_end = os.pipe()
        socket.send_fds(self._requests, [json.dumps(arguments).encode()], [output, server_end])
        os.close(server_end)
        return os.fdopen(report, "rb", buffering=0)

    def _close(self):
        self._requests.close()
        self._process.wait()
        self._folder.cleanup()


@cache
def fork_server():
    """Start the server, once. Its imports go on in the background."""
    return _ForkServer()


class Launch:
    """A `ramet` command whose output goes to a "file", a "pipe" or a "terminal". All of it ends up in `log`."""

    def __init__(self, arguments, run, log, output="file"):
        self.run = run
        self.log = log
        self.exit_code = None
        self._reader = None
        self._printed = ""
        self._printed_bytes = 0
        log.write_bytes(b"")
        if output == "file":
            writer = os.open(log, os.O_WRONLY)
        else:
            self._reader, writer = pty.openpty() if output == "terminal" else os.pipe()
            os.set_blocking(self._reader, False)
        if output == "terminal":
            termios.tcsetwinsize(writer, (50, 200))
        with _starting:
            self._report = fork_server().start(list(map(str, arguments)), writer)
        os.close(writer)
        self.process = psutil.Process(int(self._report.readline()))
        self._shell = self.process.parent()

    @classmethod
    def of(cls, kind, config, *flags):
        """Launch the run that this config describes."""
        run = Path(config["output_dir"], config["run"]["name"])
        file = run.with_suffix(".json")
        file.write_text(json.dumps(config))
        return cls([kind, "@", file, *flags], run, run.with_suffix(".out"))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        while self.processes():
            for process in self.processes():
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            time.sleep(POLL_SECONDS)
        self.close_output()
        self._report.close()

    @property
    def alive(self):
        if self.exit_code is None and select.select([self._report], [], [], 0)[0]:
            self.exit_code = int(self._report.readline())
        return self.exit_code is None

    @property
    def printed(self):
        """All that the command has printed so far, without colours."""
        self._read_output()
        size = self.log.stat().st_size
        if size != self._printed_bytes:
            self._printed_bytes = size
            self._printed = _ESCAPE.sub("", self.log.read_text(errors="replace"))
        return self._printed

    @property
    def printed_steps(self):
        return list(map(int, _STEP_LINE.findall(self.printed)))

    def close_output(self):
        """Close the terminal, or the reading end of the pipe."""
        self._read_output()
        if self._reader is not None:
            os.close(self._reader)
            self._reader = None

    def until(self, condition, seconds=HANG_SECONDS):
        """Wait for the condition. Return False if the launcher ends first."""
        deadline = time.monotonic() + seconds
        while self.alive and not condition():
            assert time.monotonic() < deadline, f"The run has hung for {seconds} s."
            self._read_output()
            time.sleep(POLL_SECONDS)
        return self.alive

    def wait(self, seconds=HANG_SECONDS):
        """Wait for the launcher to end, and return its exit code."""
        self.until(lambda: False, seconds)
        return self.exit_code

    def wait_for_descendants(self, seconds=HANG_SECONDS):
        """Once the launcher has ended, return the seconds for which its last descendant lived on."""
        started = time.monotonic()
        ended = select.select([self._report], [], [], seconds)[0]
        assert ended, f"These outlived the launcher: {self.processes()}"
        return time.monotonic() - started

    def processes(self):
        """Return the launcher and its descendants, parents first. Its shell adopts those that lose their parent."""
        with suppress(psutil.NoSuchProcess):
            if self._shell and self._shell.is_running():
                return self._shell.children(recursive=True)
        return []

    def find(self, role):
        """Return the processes that are a "launcher", a "rank", an "engine" or a "worker"."""
        if role == "launcher":
            return [self.process]
        return [process for process in self.processes() if role_of(process) == role]

    def exhaust_memory(self, process, place, after):
        """Have a process run out of memory in "forward", "backward" or "sampler", once that many modules have run.

        Return a function that says whether it has happened yet.
        """
        request = fork_server().fault_requests / str(process.pid)
        draft = request.with_suffix(".draft")
        draft.write_text(f"{place} {after}")
        draft.rename(request)
        return lambda: not request.exists()

    def skip_time(self, seconds):
        """Move `time.monotonic` forward in the processes of every launch, without waiting."""
        with (fork_server().fault_requests / "skipped-seconds").open("r+b") as file:
            (skipped,) = struct.unpack("d", file.read())
            file.seek(0)
            file.write(struct.pack("d", skipped + seconds))

    def _read_output(self):
        if self._reader is None:
            return
        # A terminal that nobody holds any more raises, where a pipe gives no bytes.
        with suppress(OSError):
            while data := os.read(self._reader, 65_536):
                with self.log.open("ab") as log:
                    log.write(data)


def role_of(process):
    """Return "worker", "reaper", "rank" or "engine" by a process's command line, or None for any other process."""
    with suppress(psutil.Error):
        command = process.cmdline()
        if "ramet.env.workers.worker" in command:
            # A worker is forked from its reaper, so the two have the same command line.
            parent_command = psutil.Process(process.ppid()).cmdline()
            return "worker" if "ramet.env.workers.worker" in parent_command else "reaper"
        if "ramet.cluster.rank" in command and "torch.distributed.run" not in command:
            return "rank"
        if "serve" in command:
            return "engine"
    return None
