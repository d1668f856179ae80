"""Standard output and error that never fail, so that a closed terminal or pipe, or a full disk, ends no work."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any


def protect_streams() -> None:
    """From now on, text that stdout or stderr cannot take is dropped, and no error is raised.

    The file object under each stream is changed in place. That also covers whoever holds the stream already, such as
    a logging handler, and the flush at the interpreter's exit.
    """
    _fill_closed_descriptors()
    for stream in (sys.stdout, sys.stderr):
        file = _file_under(stream)
        if file is not None:
            vars(file)["write"] = partial(_write_or_drop, file)
        if isinstance(stream, io.TextIOWrapper) and stream.errors in ("strict", "surrogateescape"):
            stream.reconfigure(errors="backslashreplace")


@contextmanager
def protected_streams() -> Iterator[None]:
    """Protect the streams for a while, in a program that is the user's own."""
    unprotected = []
    for stream in (sys.stdout, sys.stderr):
        file = _file_under(stream)
        if file is not None and "write" not in vars(file):
            unprotected.append((stream, file))
    protect_streams()
    try:
        yield
    finally:
        for stream, file in unprotected:
            with suppress(ValueError):  # The program has closed it.
                stream.flush()
            vars(file).pop("write", None)


def _file_under(stream: Any) -> io.FileIO | None:
    """Return None for a stream that has no file, as in a notebook."""
    buffer = getattr(stream, "buffer", None)
    file = getattr(buffer, "raw", buffer)  # Under `python -u`, there is no buffer in between.
    return file if isinstance(file, io.FileIO) else None


def _write_or_drop(file: io.FileIO, data: Any) -> int:
    try:
        written = io.FileIO.write(file, data)
    except BrokenPipeError:
        # The reader never returns. A program that we start later would inherit the pipe, and die of SIGPIPE.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), file.fileno())
        written = None
    except OSError:
        written = None  # The next write is tried again, since a disk may have room by then.
    return memoryview(data).nbytes if written is None else written


def _fill_closed_descriptors() -> None:
    """After `>&-`, the next file that is opened would become stdout, and get whatever a library prints."""
    while True:
        descriptor = os.open(os.devnull, os.O_RDWR)
        if descriptor > 2:
            os.close(descriptor)
            return
        os.set_inheritable(descriptor, True)
