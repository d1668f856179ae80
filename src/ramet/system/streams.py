"""Keeps writes to stdout and stderr from raising, so that a closed terminal or pipe, or a full disk, never ends a run.

Each of ramet's own processes calls `protect_streams` when it starts. `ramet.run`, which runs inside the user's program,
uses `protected_streams` instead, and so leaves the streams writing as they did before.
"""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any


def protect_streams() -> None:
    """From now on, drop any text that stdout or stderr cannot take, and raise no error.

    The raw file under each stream is patched in place, and `sys.stdout` is not replaced. That also covers code which
    already holds the stream, such as a logging handler, and the flush at the interpreter's exit.
    """
    _fill_closed_descriptors()
    for stream in (sys.stdout, sys.stderr):
        file = _raw_file(stream)
        if file is not None:
            vars(file)["write"] = partial(_write_or_drop, file)
        if isinstance(stream, io.TextIOWrapper) and stream.errors in ("strict", "surrogateescape"):
            stream.reconfigure(errors="backslashreplace")  # A model may write what the encoding cannot hold.


@contextmanager
def protected_streams() -> Iterator[None]:
    """Protect the streams as `protect_streams` does, but only during the `with` block."""
    newly_protected = []
    for stream in (sys.stdout, sys.stderr):
        file = _raw_file(stream)
        if file is not None and "write" not in vars(file):
            newly_protected.append((stream, file))
    protect_streams()
    try:
        yield
    finally:
        for stream, file in newly_protected:
            with suppress(ValueError):  # The user's program may have closed the stream.
                stream.flush()
            vars(file).pop("write", None)


def _raw_file(stream: Any) -> io.FileIO | None:
    """Return the unbuffered file under a text stream, or None if it has none, as in a notebook."""
    buffer = getattr(stream, "buffer", None)
    file = getattr(buffer, "raw", buffer)  # Under `python -u`, there is no buffer in between.
    return file if isinstance(file, io.FileIO) else None


def _write_or_drop(file: io.FileIO, data: Any) -> int:
    """Write to the file. If that fails, report all of `data` as written, so that the buffer above discards it."""
    try:
        written = io.FileIO.write(file, data)
    except BrokenPipeError:
        # The reader is gone for good. A program that is started later would inherit the pipe and die of SIGPIPE.
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), file.fileno())
        written = None
    except OSError:
        written = None  # The next write is tried again, since the disk may have room by then.
    return memoryview(data).nbytes if written is None else written


def _fill_closed_descriptors() -> None:
    """Open /dev/null on each of the descriptors 0, 1 and 2 that is closed.

    Otherwise, after the shell's `>&-`, the next file to be opened would become stdout, and get what libraries print.
    """
    while True:
        descriptor = os.open(os.devnull, os.O_RDWR)
        if descriptor > 2:
            os.close(descriptor)
            return
        os.set_inheritable(descriptor, True)
