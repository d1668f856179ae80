"""What the checks found, printed as it comes."""

import logging
import sys
import textwrap
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from ramet.errors import RunError
from ramet.monitor.formatting import printable

INDENT = " " * 9


@dataclass(frozen=True)
class Finding:
    name: str
    verdict: Literal["pass", "fail", "skipped"]
    detail: str
    """The figures and their thresholds, or why there are none. Lines after the first add to it."""
    advice: str = ""

    def __str__(self) -> str:
        first, _, more = "\n".join(filter(None, (self.detail, self.advice))).partition("\n")
        return f"{self.verdict:<{len(INDENT)}}{self.name}: {first}\n{textwrap.indent(more, INDENT)}".rstrip()


def judged(name: str, passed: bool, detail: str, advice: str) -> Finding:
    return Finding(name, "pass", detail) if passed else Finding(name, "fail", detail, advice)


def skipped(name: str, reason: str) -> Finding:
    return Finding(name, "skipped", reason)


class Warnings(logging.Handler):
    """Prints the warnings of the trial, and remembers them, since one may name a log file that must be kept."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())
        print(printable(record.getMessage()), file=sys.stderr, flush=True)


class Report:
    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def say(self, text: str) -> None:
        print(printable(text), flush=True)

    def add(self, *findings: Finding) -> None:
        for finding in findings:
            self.findings.append(finding)
            self.say(str(finding))

    def conclude(self) -> None:
        counts = Counter(finding.verdict for finding in self.findings)
        self.say(f"\n{counts['pass']} passed, {counts['fail']} failed, {counts['skipped']} skipped.")
        if failed := [finding.name for finding in self.findings if finding.verdict == "fail"]:
            raise RunError("; ".join(failed))
