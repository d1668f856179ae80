"""What a run shows in the terminal or notebook: a progress bar, a line for each step, warnings, and a summary."""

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
from ramet.records import Episode, Group, Metrics

STEP_COLUMNS = {
    "loss/mean": "loss {:7.4f}",
    "entropy/mean": "entropy {:.2f}",
    "mismatch_kl/mean": "mismatch {:.0e}",
    "optim/grad_norm": "grad {:.2f}",
    "time/step": "{:.1f} s",
}
"""The metrics that a step's line shows after the reward, each with its format."""
ERROR_COLUMNS = ("errors", "timeouts", "misses", "tool_errors", "tool_bugs", "other_errors")
"""The counts that a line shows only when they are not zero."""
SUMMARY_REPLIES = 5
SUMMARY_CHARACTERS = 200
"""How much of each prompt and reply the summary shows."""


class ConsoleView(logging.Handler):
    """A run's console output. It is also a logging handler, so that warnings are printed above the progress bar."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._console = Console(highlight=False)
        self._progress = Progress(
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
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
        self.print(record.getMessage(), "yellow")

    def print(self, text: str | Text, style: str = "") -> None:
        """Print a line. Neither rich's markup nor terminal escapes take effect in a string."""
        if isinstance(text, str):
            text = _literal(text, style)
        self._console.print(text, soft_wrap=True)

    def update_progress(self, **fields: Any) -> None:
        """Set any of the progress bar's `description`, `completed` and `total`."""
        self._progress.update(self._bar, **fields)

    def print_metrics(self, step: int, metrics: Metrics) -> None:
        """Print a line for the training metrics, if there are any, and a line for each held-out score."""
        label = f"step {step:>4}"
        columns = _training_columns(metrics)
        if columns:
            self.print("  ".join([label, *columns, *_seat_columns(metrics)]))
        for key, score in _held_out_scores(metrics).items():
            errors = _error_columns(metrics, prefix=key.rpartition("/")[0])
            self.print("  ".join([label, f"{key} {score}", *errors]), "cyan")

    def print_first_row(self, origin: str, pieces: list[tuple[str, bool]]) -> None:
        """Show which tokens of the first SFT row are trained. Each piece is a text, and whether it is trained."""
        self.print(f"The first row ({origin}), with the trained tokens in ⟦ ⟧:", "bold")
        texts = [_literal(mark_trained(text, trained), "green" if trained else "dim") for text, trained in pieces]
        self.print(Text.assemble(*texts, "\n"))

    def print_summary(self, history: Iterable[dict[str, Any]], groups: Sequence[Group], model: Path) -> None:
        """Print the first and last held-out scores in `history`, some replies from `groups`, and where the model is."""
        self._progress.stop()
        for table in (_before_and_after_table(history), _replies_table(groups)):
            if table.row_count:
                self._console.print("", table)
        self.print(f"\nThe model is in {model}", "green")


def _literal(text: str, style: str = "") -> Text:
    """Wrap text from a model or a user so that rich prints it as it is."""
    return Text(printable(text), style=style)


def _training_columns(metrics: Metrics) -> list[str]:
    columns = []
    if "reward/mean" in metrics:
        columns.append(f"reward {format_bounds(metrics['reward/mean'], metrics.get('reward/upper_bound'))}")
    columns += [form.format(metrics[key]) for key, form in STEP_COLUMNS.items() if key in metrics]
    return columns + _error_columns(metrics, prefix="episodes")


def _seat_columns(metrics: Metrics) -> list[str]:
    """Return a column for the mean reward of each seat in a multi-agent environment."""
    return [f"{key.rpartition('/')[2]} {value:.3f}" for key, value in metrics.items() if "/seats/" in key]


def _error_columns(metrics: Metrics, prefix: str) -> list[str]:
    """Return a column for each count of errors under `prefix` that is not zero."""
    columns = []
    for name in ERROR_COLUMNS:
        count = metrics.get(f"{prefix}/{name}")
        if count:
            columns.append(f"{name.replace('_', ' ')} {count}")
    return columns


def _held_out_scores(metrics: Metrics) -> dict[str, str]:
    """Format the evaluation rewards and the validation loss, each with its 95% interval if it has one."""
    scores = {}
    for key, value in metrics.items():
        prefix = key.rpartition("/")[0]
        if re.fullmatch(r"eval/[^/]+/reward|val/loss", key):
            score = format_bounds(value, metrics.get(f"{prefix}/bounds/reward/high"))
            interval_keys = (f"{prefix}/interval/low", f"{prefix}/interval/high")
            scores[key] = format_with_interval(score, [metrics[end] for end in interval_keys if end in metrics])
        elif re.fullmatch(r"eval/[^/]+/episodes", key):
            # An evaluation that has no score gets a dash. Otherwise the summary would show the score of another step.
            scores.setdefault(f"{prefix}/reward", "-")
    return scores


def _new_table(*headings: str) -> Table:
    return Table(*headings, box=None, padding=(0, 2, 0, 0))


def _before_and_after_table(history: Iterable[dict[str, Any]]) -> Table:
    first: dict[str, str] = {}
    last: dict[str, str] = {}
    for metrics in history:
        for key, score in _held_out_scores(metrics).items():
            first.setdefault(key, score)
            last[key] = score
    table = _new_table("", "before", "after")
    for key in last:
        table.add_row(_literal(key), _literal(first[key]), _literal(last[key]))
    return table


def _replies_table(groups: Sequence[Group]) -> Table:
    """Build a table of the policy's last reply in the first successful episode of each of a few groups."""
    episodes: list[Episode] = [group.successful[0] for group in groups if group.successful]
    episodes = [episode for episode in episodes if episode.own_turns]
    table = _new_table("prompt", "reply", "reward")
    for episode in episodes[:SUMMARY_REPLIES]:
        turn = episode.own_turns[-1]
        user_texts = [display_text(message.get("content")) for message in turn.messages if message["role"] == "user"]
        prompt = " … ".join(user_texts)[-SUMMARY_CHARACTERS:]
        reply = turn.reply.text[:SUMMARY_CHARACTERS]
        table.add_row(_literal(prompt), _literal(reply), f"{episode.reward:.2f}")
    return table
