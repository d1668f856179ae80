"""The errors that end a command with a message instead of a traceback, and phrases for those messages."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A mistake in the user's config, files or code. The command exits with 2."""


class RunError(Exception):
    """A run that started and could not go on. The command exits with 1."""


def first_line(error: object) -> str:
    """Of a library's error, whose other lines are seldom for our user."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """A sentence to append, or nothing if none is near."""
    return "".join(f' Did you mean "{match}"?' for match in get_close_matches(word, list(valid), n=1))
