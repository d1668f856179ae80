"""Formats text, scores and tables as plain strings, for the console, the log and the dashboard.

Tables are laid out here and not by rich, which fits a table to the terminal by wrapping or cutting its cells. These
stay whole in a narrow terminal, and read the same in a log file.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from ramet.redaction import redact

PASSAGE_END_CHARACTERS = 200
"""How many characters are shown at each end of a long passage."""
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Make text from a model or a user safe to print: hide its secrets, and spell out its control characters.

    Without this, an escape sequence in a model's reply would act on the user's terminal. Tabs and newlines stay.
    """
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", redact(text))


def mark_trained(passage: str, trained: bool) -> str:
    """Return a passage of an SFT row, shortened if it is long, and in ⟦ ⟧ if its tokens are trained."""
    if len(passage) > 2 * PASSAGE_END_CHARACTERS:
        passage = f"{passage[:PASSAGE_END_CHARACTERS]} … {passage[-PASSAGE_END_CHARACTERS:]}"
    return f"⟦{passage}⟧" if trained else passage


def display_text(content: Any) -> str:
    """Return the `content` of a message as one string, with "[image]" for each part that has no text."""
    if content is None:
        return ""
    if not isinstance(content, list):
        return str(content)
    texts = [part.get("text", "[image] ") if isinstance(part, dict) else part for part in content]
    return "".join(map(str, texts))


def format_bounds(value: float, upper_bound: float | None, form: str = ".3f") -> str:
    """Format a score as `0.200`, or as `0.200 to 1.000` if failed episodes leave it known only within bounds."""
    if upper_bound is None or upper_bound == value:
        return f"{value:{form}}"
    return f"{value:{form}} to {upper_bound:{form}}"


def format_with_interval(score: str, interval: Sequence[float] | None, form: str = ".3f") -> str:
    """Append a confidence interval to a formatted score, as in `0.200 [0.081, 0.416]`, if there is one."""
    if not interval:
        return score
    return f"{score} [{interval[0]:{form}}, {interval[1]:{form}}]"


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Lay out rows of cells in left-aligned columns. A row may have fewer cells than the others."""
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    return "\n".join(lines)


def format_results(summaries: Mapping[str, Mapping[str, Any]]) -> str:
    """Format the content of an evaluation's `summary.json` as a table, with a column for each source."""
    columns = [_result_column(summary) for summary in summaries.values()]
    longest_first = sorted(columns, key=len, reverse=True)  # The fullest column sets the order of the rows.
    labels = dict.fromkeys(label for column in longest_first for label in column)
    rows = [["", *summaries]]
    for label in labels:
        rows.append([label, *(column.get(label, "-") for column in columns)])
    return format_table(rows)


def _result_column(summary: Mapping[str, Any]) -> dict[str, str]:
    """Return the cells of one source, by the label of their row."""
    column = {"reward [95% interval]": _reward_cell(summary)}
    for key in summary:
        if key.startswith("pass") and key != "pass^1":  # pass^1 equals pass@1.
            column[key] = _score_cell(summary, key)
    for kind in ("seats", "parts", "metrics"):
        for name, mean in summary[kind].items():
            column[f"{kind}/{name}"] = f"{mean:.3f}"
    for label, count in _result_counts(summary).items():
        column[label] = f"{count:,}"
    column["seconds per episode"] = f"{summary['seconds']['mean']:.2f}"
    return column


def _score_cell(summary: Mapping[str, Any], key: str) -> str:
    if summary[key] is None:
        return "-"
    low, high = summary["bounds"].get(key, (summary[key], None))
    return format_bounds(low, high)


def _reward_cell(summary: Mapping[str, Any]) -> str:
    cell = format_with_interval(_score_cell(summary, "reward"), summary["interval"])
    has_timeouts_or_misses = summary["timeouts"] or summary["misses"]
    has_negative_rewards = summary["range"] and summary["range"][0] < 0
    if summary["reward"] is not None and has_timeouts_or_misses and has_negative_rewards:
        # Those episodes count as the lowest reward that was seen, and the environment may have lower ones.
        return f"at most {cell}"
    return cell


def _result_counts(summary: Mapping[str, Any]) -> dict[str, int]:
    counts = {key: summary[key] for key in ("tasks", "episodes", "errors", "timeouts", "misses", "cut_off")}
    counts |= {f"failures/{cause}": count for cause, count in summary["failures"].items()}
    for key in ("tool_calls", "tool_errors", "tool_bugs", "other_errors"):
        if key in summary:
            counts[key] = summary[key]
    counts |= {f"caught/{cause}": count for cause, count in summary.get("caught", {}).items()}
    return counts | summary["usage"]
