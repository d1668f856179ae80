"""Output to a closed pipe or terminal, or a full disk, raises nothing, and Python's own reports are escaped."""

import os
import pty
import subprocess
import sys

import pytest

WRITER = """
import logging, subprocess, sys
from pathlib import Path
from rich.console import Console
from ramet.system.streams import protect_streams

logging.basicConfig()
protect_streams()
with open(sys.argv[1], "w") as result:
    for stream in (sys.stdout, sys.stderr):
        print("text " * 5000, "\\u27e6\\ud800", file=stream, flush=True)
    Console().print("through rich")
    logging.warning("through a handler")
    print("left for the flush at exit", end="")
    result.write(f"done, in descriptor {'above 2' if result.fileno() > 2 else result.fileno()}")
"""


def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    return writer


def closed_terminal():
    window, terminal = pty.openpty()
    os.close(window)
    return terminal


def full_disk():
    return os.open("/dev/full", os.O_WRONLY)


@pytest.mark.parametrize(
    ("sink", "shell"),
    [
        (closed_pipe, 'exec "$@"'),
        (closed_terminal, 'PYTHONUNBUFFERED=1 exec "$@"'),
        (full_disk, 'PYTHONIOENCODING=ascii exec "$@"'),
        (full_disk, 'exec "$@" >&- 2>&-'),
    ],
)
def test_no_write_fails_and_the_exit_code_stays(tmp_path, sink, shell):
    with open(sink(), "wb") as output:
        command = ["sh", "-c", shell, "sh", sys.executable, "-c", WRITER, tmp_path / "result"]
        assert subprocess.run(command, stdout=output, stderr=output).returncode == 0
    assert (tmp_path / "result").read_text() == "done, in descriptor above 2"


def test_what_python_prints_of_an_exception_is_escaped():
    program = """
import logging, threading, warnings
from ramet.cli.main import escape_python_reports

def fail(where):
    raise ValueError(f"{where} \\x1b[2J")

class Doomed:
    def __del__(self):
        fail("finalizer")

escape_python_reports()
warnings.warn("warning \\x1b[2J")
logging.getLogger("asyncio").error("record \\x1b[2J")
thread = threading.Thread(target=fail, args=["thread"])
thread.start()
thread.join()
Doomed()
fail("main")
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "\x1b" not in printed
    for where in ("warning", "record", "thread", "finalizer", "main"):
        assert f"{where} \\x1b[2J" in printed
