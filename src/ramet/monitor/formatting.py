"""Text from a model or a user, made fit to show.

Results as plain text, which stays whole in a narrow terminal and in a log.
"""

import re
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

from ramet.redaction import redact

PASSAGE_END = 200
"""Characters shown at each end of a long passage."""
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Return the text so that no terminal escape acts, and no secret shows."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", redact(text))


def mark_trained(passage: str, trained: bool) -> str:
    """A piece of an SFT row, in ⟦ ⟧ if it is trained."""
    if len(passage) > 2 * PASSAGE_END:
        passage = f"{passage[:PASSAGE_END]} … {passage[-PASSAGE_END:]}"
    return f"⟦{passage}⟧" if trained else passage


def display_text(content: Any) -> str:
    """Of a message."""
    if isinstance(content, list):
        return "".join(str(part.get("text", "[image] ")) if isinstance(part, dict) else str(part) for part in content)
    return "" if content is None else str(content)


def format_bounds(value: float, upper_bound: float | None, form: str = ".3f") -> str:
    """Write a score as `0.200`, or as `0.200 to 1.000` where errors leave it open."""
    return f"{value:{form}}" + ("" if upper_bound in (None, value) else f" to {upper_bound:{form}}")


def format_with_interval(score: str, interval: Sequence[float] | None, form: str = ".3f") -> str:
    return score + (f" [{interval[0]:{form}}, {interval[1]:{form}}]" if interval else "")


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def format_results(summaries: Mapping[str, Mapping[str, Any]]) -> str:
    """A column per source of `summary.json`."""
    columns = [_result_column(summary) for summary in summaries.values()]
    labels = dict.fromkeys(label for column in sorted(columns, key=len, reverse=True) for label in column)
    return format_table(
        [["", *summaries], *([label, *(column.get(label, "-") for column in columns)] for label in labels)]
    )


def _result_column(summary: Mapping[str, Any]) -> dict[str, str]:
    def score(key: str) -> str:
        return "-" if summary[key] is None else format_bounds(*summary["bounds"].get(key, (summary[key], None)))

    reward = format_with_interval(score("reward"), summary["interval"])
    if summary["reward"] is not None and summary["timeouts"] + summary["misses"] and _has_negative_rewards(summary):
        reward = f"at most {reward}"  # They count as the lowest reward seen, and a lower one may exist.
    column = {"reward [95% interval]": reward}
    column |= {key: score(key) for key in summary if key.startswith("pass") and key != "pass^1"}
    for kind in ("seats", "parts", "metrics"):
        column |= {f"{kind}/{name}": f"{mean:.3f}" for name, mean in summary[kind].items()}
    counts = {key: summary[key] for key in ("tasks", "episodes", "errors", "timeouts", "misses", "cut_off")}
    counts |= {f"failures/{cause}": count for cause, count in summary["failures"].items()}
    for key in ("tool_calls", "tool_errors", "tool_bugs", "other_errors"):
        if key in summary:
            counts[key] = summary[key]
    counts |= {f"caught/{cause}": count for cause, count in summary.get("caught", {}).items()}
    counts |= summary["usage"]
    column |= {key: f"{count:,}" for key, count in counts.items()}
    return column | {"seconds per episode": f"{summary['seconds']['mean']:.2f}"}


def _has_negative_rewards(summary: Mapping[str, Any]) -> bool:
    return bool(summary["range"]) and summary["range"][0] < 0
