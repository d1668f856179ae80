"""The output of `ramet check`: one finding for each check, printed as soon as it is known, and then a summary."""

import logging
import sys
import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from ramet.errors import RunError
from ramet.monitor.formatting import printable

VERDICT_WIDTH = 9
"""The width of the first column of the output. A finding's further lines are indented by as much."""


@dataclass(frozen=True)
class Finding:
    """The result of one check."""

    name: str
    verdict: Literal["pass", "fail", "skipped"]
    detail: str
    """The measured figures and their limits, or the reason for skipping. It may have several lines."""
    advice: str = ""
    """What the user should do about a failure."""

    def __str__(self) -> str:
        text = "\n".join(part for part in (self.detail, self.advice) if part)
        first_line, _, further_lines = text.partition("\n")
        heading = f"{self.verdict:<{VERDICT_WIDTH}}{self.name}: {first_line}"
        return f"{heading}\n{textwrap.indent(further_lines, ' ' * VERDICT_WIDTH)}".rstrip()


def judged(name: str, passed: bool, detail: str, advice: str) -> Finding:
    """Return the finding of a check that ran. The advice is included only if the check failed."""
    if passed:
        return Finding(name, "pass", detail)
    return Finding(name, "fail", detail, advice)


def skipped(name: str, reason: str) -> Finding:
    """Return the finding of a check that does not apply, or that cannot run here."""
    return Finding(name, "skipped", reason)


class Report:
    """Prints findings as they arrive, and keeps them for the summary."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def print(self, text: str) -> None:
        """Print text that is not a finding."""
        print(printable(text), flush=True)

    def add(self, *findings: Finding) -> None:
        """Record the findings, and print them."""
        for finding in findings:
            self.findings.append(finding)
            self.print(str(finding))

    def conclude(self) -> None:
        """Print the summary, and raise a `RunError` that names the failed checks if there are any."""
        counts = Counter(finding.verdict for finding in self.findings)
        self.print(f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['skipped']} skipped.")
        failed = [finding.name for finding in self.findings if finding.verdict == "fail"]
        if failed:
            raise RunError("; ".join(failed))


class WarningPrinter(logging.Handler):
    """Prints logged warnings to stderr. It keeps them too, since one may name a log file that must not be deleted."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        self.messages.append(message)
        print(printable(message), file=sys.stderr, flush=True)
