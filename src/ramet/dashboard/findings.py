"""Why a run may not be learning, in plain words."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np

from ramet.dashboard.metric_index import MetricIndex
from ramet.monitor.scores import EvalSummary

RECENT_STEPS = 10
EARLIER_STEPS = 100


Level = Literal["error", "warning", "note"]

CAUGHT_TITLES: dict[str, tuple[Level, str]] = {
    "tool_bug": ("error", "A tool is broken"),
    "tool_error": ("warning", "Tool calls fail"),
    "background": ("warning", "Background tasks fail"),
    "logged": ("warning", "The environment logs exceptions"),
    "refused": ("warning", "The agent's requests are refused"),
    "retried": ("note", "Episodes are retried"),
    "bad_call": ("note", "The model makes bad tool calls"),
}
"""By the kind of an error that did not end its episode."""


class Finding(NamedTuple):
    level: Level
    title: str
    text: str
    episodes: Mapping[str, str | float] | None = None
    """A filter that shows those concerned."""


class Trend:
    """A run's latest steps, beside those before them."""

    def __init__(self, metrics: MetricIndex) -> None:
        self._metrics, steps = metrics, metrics.between("time/step", 0, math.inf)[0]
        self.count = min(RECENT_STEPS, math.ceil(len(steps) / 2))
        self.start = float(steps[-self.count]) if self.count else math.inf
        self.span = "the last step" if self.count == 1 else f"the last {self.count} steps"

    def recent(self, key: str) -> np.ndarray:
        return self._metrics.between(key, self.start, math.inf)[1]

    def earlier(self, key: str) -> np.ndarray:
        return self._metrics.between(key, self.start - EARLIER_STEPS, self.start - 1)[1]

    def mean(self, key: str) -> float:
        return _mean(self.recent(key))

    def totals(self, prefix: str) -> dict[str, float]:
        return {key: self.recent(key).sum() for key in self._metrics.columns if key.startswith(prefix)}


def training_findings(metrics: MetricIndex) -> list[Finding]:
    trend = Trend(metrics)
    checks = _no_signal, _cut_off, _mismatch, _failures, _caught_in_training, _skipped, _rows, _waiting
    if not trend.count:
        return []
    return [finding for check in checks for finding in check(trend)] + list(_caught_in_the_last_eval(metrics))


def eval_findings(summaries: Mapping[str, EvalSummary]) -> Iterator[Finding]:
    kinds = (
        ("errors", "Episodes failed", "So the score is known only within bounds. --resume runs them again.", "error"),
        ("timeouts", "Episodes timed out", "They count as the lowest reward.", "timeout"),
        ("misses", "Replies could not be used", "The agent's SDK raised. They count as the lowest reward.", "miss"),
        ("cut_off", "Replies are cut off", "Raise max_completion_tokens or seq_len.", ""),
    )
    for source, summary in summaries.items():
        for key, title, advice, outcome in kinds:
            if summary[key] > (0 if outcome else 0.1 * summary["episodes"]):
                text = f"{summary[key]:,} of {summary['episodes']:,} episodes of {source}. {advice}"
                yield Finding("warning", title, text, {"source": source, "outcome": outcome} if outcome else None)
        yield from _caught(source, summary["caught"], "this evaluation")


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0


def _no_signal(trend: Trend) -> Iterator[Finding]:
    if (share := trend.mean("groups/no_signal")) >= 0.75:
        reward = trend.mean("reward/mean")
        why = "are too easy by now" if reward >= 0.9 else "are too hard or too easy, or the reward is too coarse"
        text = (
            f"In {trend.span}, {share:.0%} of groups gave all their episodes the same reward, and so taught nothing. "
            f"The mean reward is {reward:.3g}. It may be that the tasks {why}."
        )
        yield Finding("warning", "No signal", text, {"kind": "train", "step_min": trend.start})


def _cut_off(trend: Trend) -> Iterator[Finding]:
    if (share := trend.mean("episodes/cut_off")) >= 0.3:
        text = (
            f"In {trend.span}, {share:.0%} of episodes reached a token limit before the model had finished. "
            "Unless that is meant, raise max_completion_tokens or seq_len."
        )
        yield Finding("warning", "Replies are cut off", text, {"step_min": trend.start, "sort": "-tokens"})


def _mismatch(trend: Trend) -> Iterator[Finding]:
    now, before = trend.mean("mismatch_kl/mean"), _mean(trend.earlier("mismatch_kl/mean"))
    if (rising := trend.start > 1 and now > max(0.01, 3 * before)) or now > 0.1:
        was = f", and was {before:.2g}" if rising else ""
        text = (
            f"The sampler and the trainer disagree: mismatch_kl is {now:.2g} in {trend.span}{was}. "
            "Lower max_off_policy_steps or the learning rate. At staleness 0, suspect the sampler's weights."
        )
        yield Finding("warning", "Mismatch is rising" if rising else "Mismatch is high", text)


def _failures(trend: Trend) -> Iterator[Finding]:
    keys = "episodes/errors", "episodes/timeouts", "episodes/ok", "episodes/misses"
    counts = [[period(key).sum() for key in keys] for period in (trend.recent, trend.earlier)]
    now, before = ((errors + timeouts) / max(1, errors + timeouts + sum(rest)) for errors, timeouts, *rest in counts)
    if (rising := trend.start > 1 and now > max(0.05, 2 * before)) or now > 0.1:
        causes = trend.totals("failures/")
        source, _, cause = max(causes, key=causes.__getitem__, default="").removeprefix("failures/").rpartition("/")
        was = f", against {before:.0%} before" if rising else ""
        text = f"In {trend.span}, {now:.0%} of episodes failed{was}. The commonest cause is {cause}, in {source}."
        outcome = "timeout" if cause in ("timeout", "idle", "budget") else "error"
        shown: dict[str, str | float] = {"kind": "train", "source": source, "outcome": outcome, "step_min": trend.start}
        yield Finding("warning", "Errors are rising" if rising else "Many episodes fail", text, shown)


def _caught_in_training(trend: Trend) -> Iterator[Finding]:
    by_source: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for key, count in trend.totals("caught/").items():
        _, source, cause = key.split("/", 2)
        by_source[source][cause] = count
    for source, counts in by_source.items():
        yield from _caught(source, counts, trend.span)


def _caught_in_the_last_eval(metrics: MetricIndex) -> Iterator[Finding]:
    steps, _ = metrics.between("time/eval", 0, math.inf)
    by_source: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for key in metrics.columns:
        match key.split("/", 3):
            case ["eval", source, "caught", cause] if len(steps):
                by_source[source][cause] = metrics.between(key, steps[-1], steps[-1])[1].sum()
    for source, counts in by_source.items():
        yield from _caught(source, counts, f"the evaluation at step {steps[-1]:.0f}")


def _caught(source: str, counts: Mapping[str, float], span: str) -> Iterator[Finding]:
    """Yield a finding for each kind in `counts`, whose keys are `<kind>/<cause>` or `<kind>/<tool>/<cause>`."""
    for kind, (level, title) in CAUGHT_TITLES.items():
        own = {key: count for key, count in counts.items() if count and key.startswith(f"{kind}/")}
        if not own:
            continue
        tool, _, cause = max(own, key=own.__getitem__).removeprefix(f"{kind}/").rpartition("/")
        where = f", in the tool {tool}" if tool else ""
        text = (
            f"In {span}, {source} had {sum(own.values()):,.0f} such errors. The commonest is {cause}{where}. "
            "The run's log shows the first of each cause."
        )
        yield Finding(level, title, text, {"source": source})


def _skipped(trend: Trend) -> Iterator[Finding]:
    if count := trend.recent("optim/skipped").sum():
        yield Finding("warning", "Steps are skipped", f"The gradient was not finite in {count:.0f} of {trend.span}.")


def _rows(trend: Trend) -> Iterator[Finding]:
    lost = trend.recent("data/cut").sum() + trend.recent("data/dropped").sum()
    if (share := lost / max(1, trend.recent("data/read").sum())) >= 0.1:
        text = f"In {trend.span}, {share:.0%} of rows lost trained tokens to data.seq_len, or had none."
        yield Finding("warning", "Rows are cut", text)


def _waiting(trend: Trend) -> Iterator[Finding]:
    if not (busy := trend.mean("time/wait") + trend.mean("time/train")):
        return
    waiting, idle = trend.mean("time/wait") / busy, trend.mean("time/sampler_idle") / busy
    text = f"In {trend.span}, the trainer waited for episodes {waiting:.0%} of the time"
    if min(waiting, idle) > 0.5:
        advice = "Speed up the rollouts, or raise env.workers or max_off_policy_steps."
        yield Finding("warning", "Both wait for the environment", f"{text}, and the sampler idled {idle:.0%}. {advice}")
    elif waiting > 0.5:
        yield Finding("note", "The trainer waits for the sampler", f"{text}. Sampling sets the pace.")
    else:
        yield Finding("note", "The sampler waits for the trainer", f"{text}. Training sets the pace.")
