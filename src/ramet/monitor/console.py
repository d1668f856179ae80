"""What a run shows in the terminal."""

import logging
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from ramet.monitor.formatting import display_text, format_bounds, format_with_interval, mark_trained, printable
from ramet.records import Group, Metrics

STEP_COLUMNS = {
    "loss/mean": "loss {:7.4f}",
    "entropy/mean": "entropy {:.2f}",
    "mismatch_kl/mean": "mismatch {:.0e}",
    "optim/grad_norm": "grad {:.2f}",
    "time/step": "{:.1f} s",
}
ERROR_COLUMNS = "errors", "timeouts", "misses", "tool_errors", "tool_bugs", "other_errors"
SAMPLE_REPLIES = 5


def plain(text: str, style: str = "") -> Text:
    """Text from a model or a user, in which neither markup nor terminal escapes act."""
    return Text(printable(text), style=style)


class ConsoleView(logging.Handler):
    """Also shows warnings, above the progress bar."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._console = Console(highlight=False)
        columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TimeRemainingColumn()
        self._progress = Progress(
            *columns,
            TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            speed_estimate_period=600,
            disable=not (self._console.is_terminal or self._console.is_jupyter),
        )
        self._bar = self._progress.add_task("starting", total=None)
        self._progress.start()

    def close(self) -> None:
        self._progress.stop()
        super().close()

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage(), "yellow")

    def say(self, text: str | Text, style: str = "") -> None:
        self._console.print(plain(text, style) if isinstance(text, str) else text, soft_wrap=True)

    def update_progress(self, **fields: Any) -> None:
        """Any of `description`, `completed` and `total`."""
        self._progress.update(self._bar, **fields)

    def print_metrics(self, step: int, metrics: Metrics) -> None:
        columns = [form.format(metrics[key]) for key, form in STEP_COLUMNS.items() if key in metrics]
        if "reward/mean" in metrics:
            columns.insert(0, f"reward {format_bounds(metrics['reward/mean'], metrics.get('reward/upper_bound'))}")
        columns += _error_columns(metrics, "episodes")
        if columns:
            seats = [f"{key.rpartition('/')[2]} {value:.3f}" for key, value in metrics.items() if "/seats/" in key]
            self.say("  ".join([f"step {step:>4}", *columns, *seats]))
        for name, score in _scores(metrics).items():
            errors = _error_columns(metrics, name.rpartition("/")[0])
            self.say("  ".join([f"step {step:>4}", f"{name} {score}", *errors]), "cyan")

    def print_first_row(self, origin: str, pieces: list[tuple[str, bool]]) -> None:
        self.say(f"The first row ({origin}), with the trained tokens in ⟦ ⟧:", "bold")
        shown = (plain(mark_trained(text, trained), "green" if trained else "dim") for text, trained in pieces)
        self.say(Text.assemble(*shown, "\n"))

    def summary(self, history: Iterable[dict[str, Any]], groups: Sequence[Group], model: Path) -> None:
        """The first and last scores, some of the latest replies, and where the model is."""
        self._progress.stop()
        before: dict[str, str] = {}
        after: dict[str, str] = {}
        for metrics in history:
            before, after = _scores(metrics) | before, after | _scores(metrics)
        if after:
            scores = Table("", "before", "after", box=None, padding=(0, 2, 0, 0))
            for name in after:
                scores.add_row(plain(name), plain(before[name]), plain(after[name]))
            self._console.print("", scores)
        if episodes := [e for group in groups for e in group.successful[:1] if e.own_turns][:SAMPLE_REPLIES]:
            replies = Table("prompt", "reply", "reward", box=None, padding=(0, 2, 0, 0))
            for episode in episodes:
                turn = episode.own_turns[-1]
                asked = " … ".join(
                    display_text(message.get("content")) for message in turn.messages if message["role"] == "user"
                )
                texts = asked[-200:], turn.reply.text[:200]
                replies.add_row(*map(plain, texts), f"{episode.reward:.2f}")
            self._console.print("", replies)
        self.say(f"\nThe model is in {model}", "green")


def _error_columns(metrics: Metrics, prefix: str) -> list[str]:
    """Return a column for each count under `prefix` that is not zero."""
    counts = {name.replace("_", " "): metrics.get(f"{prefix}/{name}") for name in ERROR_COLUMNS}
    return [f"{name} {count}" for name, count in counts.items() if count]


def _scores(metrics: Metrics) -> dict[str, str]:
    """The held-out ones, each with its 95% interval if it has one."""
    scores = {}
    for key, value in metrics.items():
        if re.fullmatch(r"eval/[^/]+/reward|val/loss", key):
            source = key.rpartition("/")[0]
            ends = (f"{source}/interval/{end}" for end in ("low", "high"))
            score = format_bounds(value, metrics.get(f"{source}/bounds/reward/high"))
            scores[key] = format_with_interval(score, [metrics[end] for end in ends if end in metrics])
        elif re.fullmatch(r"eval/[^/]+/episodes", key):
            # An evaluation without a score must not be shown with that of another step.
            scores.setdefault(f"{key.rpartition('/')[0]}/reward", "-")
    return scores
