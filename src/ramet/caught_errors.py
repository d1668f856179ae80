"""Counts the errors that did not end an episode, such as an exception in a tool or in a background task.

A worker process reports each one as it happens (`ramet.env.error_reports`). The episode collects them in a
`CaughtErrors`, from which they reach the terminal, the metrics and `episodes.jsonl`.
"""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

ErrorKind = Literal["bad_call", "tool_error", "tool_bug", "background", "logged", "refused", "retried"]
"""Where a caught error came from.

- `bad_call`: the model's tool call named no tool, did not parse, or had the wrong arguments. No tool ran.
- `tool_error`: a tool raised an exception that its input may explain.
- `tool_bug`: a tool raised an exception that points at the tool's own code.
- `background`: an exception ended a task or thread of the environment, and nothing awaited it.
- `logged`: the environment, or a library that it uses, logged an exception and went on.
- `refused`: the episode's OpenAI-compatible endpoint refused a request of the agent.
- `retried`: an attempt at the episode failed, and `env.retries` ran it again.
"""

TOOL_KINDS = ("bad_call", "tool_error", "tool_bug")
"""The kinds that stand for a failed tool call."""

MAX_CAUSES = 16
"""How many different errors of one kind an episode stores with their text. Further ones are only counted."""

MAX_TEXT = 8_000
"""The most characters of a traceback that are stored."""

_TRACEBACK_FRAME = re.compile(r'^[ |]*File "(.*)", line (\d+)', re.MULTILINE)
_INTERACTIVE_INPUT = ("<ipython-input-", "<python-input-")


def error_location(text: str) -> str:
    """Return a key that tells one error from another of the same type, whichever reply led to it.

    For a traceback, the key is the innermost `file:line` outside Python's library and the installed packages, if
    there is one. For any other text, it is the first three words.
    """
    frames = [f"{file}:{line}" for file, line in _TRACEBACK_FRAME.findall(text) if _is_source_code(file)]
    if not frames:
        words = re.findall(r"[^\W\d]+", text[:200])
        return " ".join(words[:3])
    user_frames = [frame for frame in frames if "/lib/python3" not in frame]
    return (user_frames or frames)[-1]


def _is_source_code(filename: str) -> bool:
    """Tell a file or an interactive cell from a name such as `<string>`, which `eval` gives to a model's text."""
    return not filename.startswith("<") or filename.startswith(_INTERACTIVE_INPUT)


def truncate_middle(text: str) -> str:
    """Cut the middle out of a long traceback, since an exception's message may hold a whole file."""
    if len(text) <= MAX_TEXT:
        return text
    half = MAX_TEXT // 2
    return f"{text[:half]}\n[... {len(text) - MAX_TEXT:,} more characters ...]\n{text[-half:]}"


@dataclass(frozen=True)
class CaughtError:
    """An error that its episode survived. Two errors that differ only in their text are equal, and counted together."""

    kind: ErrorKind
    cause: str
    """The name under which the error is counted, which is usually the exception's type."""
    tool: str | None = None
    location: str = ""
    """Where the error was raised, as `error_location` gives it."""
    text: str = field(default="", compare=False)
    """The traceback, or the message if there is no traceback."""


@dataclass(frozen=True)
class ToolSuccess:
    """A tool call that returned a result. Successes are counted to show what share of a tool's calls fail."""

    tool: str


RolloutEvent = CaughtError | ToolSuccess
"""What a worker process reports to the run's main process while a rollout runs."""


@dataclass
class CaughtErrors:
    """The errors and successful tool calls of one episode, with the text of the first error of each cause."""

    counts: Counter[CaughtError] = field(default_factory=Counter)
    tool_successes: Counter[str] = field(default_factory=Counter)
    """How many calls of each tool returned a result."""
    inferred_from_messages: bool = False
    """Whether the tools ran outside `tool_loop`, so that only their messages to the model are known."""
    _last_attempt_failure: CaughtError | None = None

    def add(self, event: RolloutEvent) -> None:
        """Count an error or a successful tool call."""
        if isinstance(event, ToolSuccess):
            self.tool_successes[event.tool] += 1
        elif event in self.counts or sum(error.kind == event.kind for error in self.counts) < MAX_CAUSES:
            self.counts[event] += 1
        else:
            self.counts[CaughtError(event.kind, event.cause, event.tool)] += 1

    def add_refusal(self, message: str) -> None:
        """Count a request that the episode's endpoint refused. An agent may swallow that error and go on."""
        self.add(CaughtError("refused", "BadRequest", None, error_location(message), truncate_middle(message)))

    def attempt_failed(self, cause: str | None, text: str | None) -> None:
        """Remember the error that ended an attempt at the episode. It is counted only if another attempt follows."""
        text = text or ""
        self._last_attempt_failure = CaughtError(
            "retried", cause or "error", None, error_location(text), truncate_middle(text)
        )

    def begin_attempt(self) -> None:
        """Start a new attempt at the episode. Of earlier attempts, only the errors that ended them are kept."""
        self.counts = Counter({error: count for error, count in self.counts.items() if error.kind == "retried"})
        self.tool_successes.clear()
        if self._last_attempt_failure:
            self.add(self._last_attempt_failure)
            self._last_attempt_failure = None

    def as_record(self) -> dict[str, Any]:
        """Return the fields for the episode's line in `episodes.jsonl`."""
        errors = [
            {"kind": error.kind, "tool": error.tool, "cause": error.cause, "count": count, "error": error.text}
            for error, count in self.counts.items()
        ]
        return {"caught_errors": errors, "tool_successes": dict(self.tool_successes)}
