"""The exceptions that did not end an episode, such as a tool's. Workers report them, and the episode keeps them."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

ErrorKind = Literal["bad_call", "tool_error", "tool_bug", "background", "logged", "refused", "retried"]
"""
- `bad_call`: the model's call named no tool, did not parse, or had the wrong arguments. No tool ran.
- `tool_error`: a tool raised an exception that its input may explain.
- `tool_bug`: a tool raised an exception that points at its own code.
- `background`: an exception ended a task or thread of the environment, and nothing awaited it.
- `logged`: the environment, or a library that it uses, logged an exception and went on.
- `refused`: the episode's OpenAI-compatible endpoint refused a request of the agent.
- `retried`: an attempt at the episode failed, and `env.retries` ran it again.
"""

TOOL_KINDS = "bad_call", "tool_error", "tool_bug"

MAX_CAUSES = 16
"""An episode keeps this many errors of each kind apart. Further ones are counted without their text."""
MAX_TEXT = 8_000

_FRAME = re.compile(r'^[ |]*File "(.*)", line (\d+)', re.MULTILINE)


def error_location(text: str) -> str:
    """Return what tells one failure from another of its type, whatever the reply that led to it.

    That is the innermost line of a traceback outside Python's library and the installed packages, if there is one.
    For a text that has no traceback, it is the first three words.
    """
    frames = [f"{file}:{line}" for file, line in _FRAME.findall(text) if not file.startswith("<")]
    if not frames:
        return " ".join(re.findall(r"[^\W\d]+", text[:200])[:3])
    own_frames = [frame for frame in frames if "/lib/python3" not in frame]
    return (own_frames or frames)[-1]


def truncate_middle(text: str) -> str:
    """Leave out the middle of a long traceback. An exception's message may hold a whole file."""
    if len(text) <= MAX_TEXT:
        return text
    half = MAX_TEXT // 2
    return f"{text[:half]}\n[... {len(text) - MAX_TEXT:,} more characters ...]\n{text[-half:]}"


@dataclass(frozen=True)
class CaughtError:
    """Two of these are equal if they differ only in their text."""

    kind: ErrorKind
    cause: str
    """The word to count it by, which is usually the exception's type."""
    tool: str | None = None
    place: str = ""
    text: str = field(default="", compare=False)
    """The traceback, or the message where there is none."""


@dataclass(frozen=True)
class ToolSuccess:
    tool: str


RolloutEvent = CaughtError | ToolSuccess


@dataclass
class CaughtErrors:
    """Counts the errors of one episode, with the text of the first of each cause."""

    counts: Counter[CaughtError] = field(default_factory=Counter)
    tool_successes: Counter[str] = field(default_factory=Counter)
    """How many calls of each tool returned a result."""
    inferred_from_messages: bool = False
    """Whether the tools ran outside `tool_loop`, so that only their messages to the model are known."""
    _failure: CaughtError | None = None

    def add(self, report: RolloutEvent) -> None:
        if isinstance(report, ToolSuccess):
            self.tool_successes[report.tool] += 1
        elif report in self.counts or sum(error.kind == report.kind for error in self.counts) < MAX_CAUSES:
            self.counts[report] += 1
        else:
            self.counts[CaughtError(report.kind, report.cause, report.tool)] += 1

    def add_refusal(self, message: str) -> None:
        """Count a request that the endpoint refused. An agent may swallow that, and go on without the model."""
        self.add(CaughtError("refused", "BadRequest", None, error_location(message), truncate_middle(message)))

    def attempt_failed(self, cause: str | None, text: str | None) -> None:
        """Remember the error that ended an attempt. It is counted only if another attempt takes its place."""
        text = text or ""
        self._failure = CaughtError("retried", cause or "error", None, error_location(text), truncate_middle(text))

    def begin_attempt(self) -> None:
        """Forget the calls of an earlier attempt, as the episode forgets its turns."""
        self.counts = Counter({error: count for error, count in self.counts.items() if error.kind == "retried"})
        self.tool_successes.clear()
        if self._failure:
            self.add(self._failure)
            self._failure = None

    def as_record(self) -> dict[str, Any]:
        """Return the fields for the episode's line in `episodes.jsonl`."""
        errors = [
            {"kind": error.kind, "tool": error.tool, "cause": error.cause, "count": count, "error": error.text}
            for error, count in self.counts.items()
        ]
        return {"caught_errors": errors, "tool_successes": dict(self.tool_successes)}
