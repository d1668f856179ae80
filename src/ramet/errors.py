"""The two errors that end a command with a message instead of a traceback, and helpers for writing such messages."""

import errno
import re
from collections.abc import Iterable
from difflib import get_close_matches

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|Cannot allocate memory|not enough memory|bad_alloc|_ALLOC_FAILED"
    r"|can't start new thread"
)
"""torch raises a `RuntimeError` with one of these phrases, depending on the allocator. The last is Python's own."""


class UserError(Exception):
    """There is a mistake in the user's config, files or code. A command exits with 2."""


class RunError(Exception):
    """A run started and could not go on. A command exits with 1."""


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an error means that the host or a device ran out of memory. This does not import torch."""
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError) and bool(_OUT_OF_MEMORY.search(str(error)))


def first_line(error: object) -> str:
    """Return the first line of a library's error message. The other lines are seldom of use to ramet's users."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the closest valid word, to append to a message. It is empty if none is close."""
    matches = get_close_matches(word, list(valid), n=1)
    return f' Did you mean "{matches[0]}"?' if matches else ""
