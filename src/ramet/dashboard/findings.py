"""Looks for reasons why a run may not be learning, and puts them in plain words for the top of the overview.

Each check is a function that yields its findings. docs/dashboard.md lists them all, with their thresholds.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from ramet.dashboard.metric_index import MetricIndex
from ramet.monitor.scores import EvalSummary

RECENT_STEPS = 10
"""The checks of training look at this many of the latest steps."""
EARLIER_STEPS = 100
"""To see whether a metric is rising, they compare it with this many steps before those."""
STALLED_AFTER_SECONDS = 120

Level = Literal["error", "warning", "note"]

CAUGHT_ERROR_TITLES: dict[str, tuple[Level, str]] = {
    "tool_bug": ("error", "A tool is broken"),
    "tool_error": ("warning", "Tool calls fail"),
    "background": ("warning", "Background tasks fail"),
    "logged": ("warning", "The environment logs exceptions"),
    "refused": ("warning", "The agent's requests are refused"),
    "retried": ("note", "Episodes are retried"),
    "bad_call": ("note", "The model makes bad tool calls"),
}
"""The level and title for each kind of caught error, which is an error that did not end its episode."""

_FAILED_OUTCOMES = (
    ("error", "errors", "Episodes failed", "So the score is known only within bounds. --resume runs them again."),
    ("timeout", "timeouts", "Episodes timed out", "They count as the lowest reward."),
    ("miss", "misses", "Replies could not be used", "The agent's SDK raised. They count as the lowest reward."),
)
"""For each outcome without a reward: its name, the key of its count in a summary, a title, and an explanation."""


class Finding(NamedTuple):
    """One message at the top of a run's overview."""

    level: Level
    title: str
    text: str
    episodes: Mapping[str, str | float] | None = None
    """The fields of an `EpisodeFilter` that shows the episodes concerned. The page makes a link of it."""


# Findings about any run


def status_findings(listing: Mapping[str, Any], live: Mapping[str, Any]) -> Iterator[Finding]:
    """Report a run that has failed, vanished or stalled, given its `run_listing` and its `live.json`."""
    if listing.get("status") == "failed":
        yield Finding("error", "The run failed", listing["error"] or "See the logs/ folder of its run directory.")
    if listing.get("status") == "lost":
        text = "Its launcher has stopped writing, and left no status. It was probably killed. --resume continues it."
        yield Finding("error", "The run has gone silent", text)
    if live.get("still_seconds", 0) > STALLED_AFTER_SECONDS:
        yield Finding("warning", f"Nothing has moved for {live['still_seconds']:.0f} s", "\n".join(live["waits"]))


def damaged_line_findings(count: int) -> Iterator[Finding]:
    """Report that `count` lines of the metrics and episodes could not be read, unless that is zero."""
    if count:
        yield Finding("warning", "Damaged lines", f"Lines that cannot be read are left out: {count:,}.")


# Findings about an evaluation


def eval_findings(summaries: Mapping[str, EvalSummary]) -> Iterator[Finding]:
    """Yield the findings of a run of `ramet eval`, given the summary of each source."""
    for source, summary in summaries.items():
        of_all = f"of {summary['episodes']:,} episodes of {source}"
        for outcome, key, title, explanation in _FAILED_OUTCOMES:
            if summary[key]:
                text = f"{summary[key]:,} {of_all}. {explanation}"
                yield Finding("warning", title, text, {"source": source, "outcome": outcome})
        if summary["cut_off"] > 0.1 * summary["episodes"]:
            text = f"{summary['cut_off']:,} {of_all}. Raise max_completion_tokens or seq_len."
            yield Finding("warning", "Replies are cut off", text)
        yield from _caught_error_findings(source, summary["caught"], "this evaluation")


def _caught_error_findings(source: str, counts: Mapping[str, float], period: str) -> Iterator[Finding]:
    """Yield a finding for each kind of error in `counts`, whose keys are `<kind>/[<tool>/]<cause>`."""
    for kind, (level, title) in CAUGHT_ERROR_TITLES.items():
        of_this_kind = {key: count for key, count in counts.items() if count and key.startswith(f"{kind}/")}
        if not of_this_kind:
            continue
        tool, _, cause = _commonest(of_this_kind).removeprefix(f"{kind}/").rpartition("/")
        in_tool = f", in the tool {tool}" if tool else ""
        text = (
            f"In {period}, {source} had {sum(of_this_kind.values()):,.0f} such errors. "
            f"The commonest is {cause}{in_tool}. The run's log shows the first of each cause."
        )
        yield Finding(level, title, text, {"source": source})


def _commonest(counts: Mapping[str, float]) -> str:
    return max(counts, key=lambda key: counts[key], default="")


# Findings about training


class _Trend:
    """A run's metrics over its latest steps, and over the steps before those. A short run is split in half."""

    def __init__(self, metrics: MetricIndex) -> None:
        self._metrics = metrics
        steps = metrics.points("time/step").x
        self.count = min(RECENT_STEPS, math.ceil(len(steps) / 2))
        """How many steps count as recent."""
        self.start = float(steps[-self.count]) if self.count else math.inf
        """The first recent step."""
        self.has_earlier_steps = self.start > 1
        self.period = "the last step" if self.count == 1 else f"the last {self.count} steps"

    def recent(self, key: str) -> np.ndarray:
        return self._metrics.points(key, self.start).y

    def earlier(self, key: str) -> np.ndarray:
        return self._metrics.points(key, self.start - EARLIER_STEPS, self.start - 1).y

    def recent_mean(self, key: str) -> float:
        return _mean(self.recent(key))

    def recent_totals(self, prefix: str) -> dict[str, float]:
        """Return the sum over the recent steps of each metric whose key starts with `prefix`."""
        return {key: self.recent(key).sum() for key in self._metrics.columns if key.startswith(prefix)}


def training_findings(metrics: MetricIndex) -> list[Finding]:
    """Return the findings of an RL or SFT run. A run without a training step has none."""
    trend = _Trend(metrics)
    if not trend.count:
        return []
    return [
        *_check_signal(trend),
        *_check_cut_off_replies(trend),
        *_check_mismatch(trend),
        *_check_failed_episodes(trend),
        *_check_caught_errors(trend),
        *_check_skipped_steps(trend),
        *_check_cut_rows(trend),
        *_check_bottleneck(trend),
        *_check_last_evaluation(metrics),
    ]


def _mean(values: np.ndarray) -> float:
    return float(values.mean()) if len(values) else 0.0


def _check_signal(trend: _Trend) -> Iterator[Finding]:
    """Warn if most groups have equal rewards, so that all their advantages are zero."""
    share = trend.recent_mean("groups/no_signal")
    if share < 0.75:
        return
    reward = trend.recent_mean("reward/mean")
    guess = "are too easy by now" if reward >= 0.9 else "are too hard or too easy, or the reward is too coarse"
    text = (
        f"In {trend.period}, {share:.0%} of groups gave all their episodes the same reward, and so taught nothing. "
        f"The mean reward is {reward:.3g}. It may be that the tasks {guess}."
    )
    yield Finding("warning", "No signal", text, {"kind": "train", "step_min": trend.start})


def _check_cut_off_replies(trend: _Trend) -> Iterator[Finding]:
    share = trend.recent_mean("episodes/cut_off")
    if share < 0.3:
        return
    text = (
        f"In {trend.period}, {share:.0%} of episodes reached a token limit before the model had finished. "
        "Unless that is intended, raise max_completion_tokens or seq_len."
    )
    yield Finding("warning", "Replies are cut off", text, {"step_min": trend.start, "sort": "-tokens"})


def _check_mismatch(trend: _Trend) -> Iterator[Finding]:
    """Warn if the sampler and the trainer give the sampled tokens different probabilities."""
    recent = trend.recent_mean("mismatch_kl/mean")
    earlier = _mean(trend.earlier("mismatch_kl/mean"))
    is_rising = trend.has_earlier_steps and recent > max(0.01, 3 * earlier)
    if not (is_rising or recent > 0.1):
        return
    comparison = f", and was {earlier:.2g}" if is_rising else ""
    text = (
        f"The sampler and the trainer disagree: mismatch_kl is {recent:.2g} in {trend.period}{comparison}. "
        "Lower max_off_policy_steps or the learning rate. At staleness 0, suspect the sampler's weights."
    )
    yield Finding("warning", "Mismatch is rising" if is_rising else "Mismatch is high", text)


def _check_failed_episodes(trend: _Trend) -> Iterator[Finding]:
    recent = _failed_share(trend.recent)
    earlier = _failed_share(trend.earlier)
    is_rising = trend.has_earlier_steps and recent > max(0.05, 2 * earlier)
    if not (is_rising or recent > 0.1):
        return
    source, _, cause = _commonest(trend.recent_totals("failures/")).removeprefix("failures/").rpartition("/")
    comparison = f", against {earlier:.0%} before" if is_rising else ""
    text = (
        f"In {trend.period}, {recent:.0%} of episodes failed{comparison}. The commonest cause is {cause}, in {source}."
    )
    outcome = "timeout" if cause in ("timeout", "idle", "budget") else "error"
    episodes: dict[str, str | float] = {"kind": "train", "source": source, "outcome": outcome, "step_min": trend.start}
    yield Finding("warning", "Errors are rising" if is_rising else "Many episodes fail", text, episodes)


def _failed_share(values_of: Callable[[str], np.ndarray]) -> float:
    """Return the share of episodes that ended in an error or a timeout, over the steps that `values_of` covers."""
    failed = values_of("episodes/errors").sum() + values_of("episodes/timeouts").sum()
    others = values_of("episodes/ok").sum() + values_of("episodes/misses").sum()
    return failed / max(1, failed + others)


def _check_caught_errors(trend: _Trend) -> Iterator[Finding]:
    counts_by_source: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for key, count in trend.recent_totals("caught/").items():
        _, source, cause = key.split("/", 2)
        counts_by_source[source][cause] = count
    for source, counts in counts_by_source.items():
        yield from _caught_error_findings(source, counts, trend.period)


def _check_last_evaluation(metrics: MetricIndex) -> Iterator[Finding]:
    """Report the caught errors of the latest evaluation during training."""
    steps = metrics.points("time/eval").x
    if not len(steps):
        return
    step = steps[-1]
    counts_by_source: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for key in metrics.columns:
        match key.split("/", 3):
            case ["eval", source, "caught", cause]:
                counts_by_source[source][cause] = metrics.points(key, step, step).y.sum()
    for source, counts in counts_by_source.items():
        yield from _caught_error_findings(source, counts, f"the evaluation at step {step:.0f}")


def _check_skipped_steps(trend: _Trend) -> Iterator[Finding]:
    count = trend.recent("optim/skipped").sum()
    if count:
        yield Finding("warning", "Steps are skipped", f"The gradient was not finite in {count:.0f} of {trend.period}.")


def _check_cut_rows(trend: _Trend) -> Iterator[Finding]:
    """Warn if many SFT rows are too long, or have nothing to train on."""
    affected = trend.recent("data/cut").sum() + trend.recent("data/dropped").sum()
    share = affected / max(1, trend.recent("data/read").sum())
    if share >= 0.1:
        text = f"In {trend.period}, {share:.0%} of rows lost trained tokens to data.seq_len, or had none."
        yield Finding("warning", "Rows are cut", text)


def _check_bottleneck(trend: _Trend) -> Iterator[Finding]:
    """Say whether the environment, the sampler or the trainer sets the pace of an RL run."""
    step_seconds = trend.recent_mean("time/wait") + trend.recent_mean("time/train")
    if not step_seconds:
        return
    trainer_idle = trend.recent_mean("time/wait") / step_seconds
    sampler_idle = trend.recent_mean("time/sampler_idle") / step_seconds
    opening = f"In {trend.period}, the trainer waited for episodes {trainer_idle:.0%} of the time"
    if trainer_idle > 0.5 and sampler_idle > 0.5:
        text = (
            f"{opening}, and the sampler idled {sampler_idle:.0%}. "
            "Speed up the rollouts, or raise env.workers or max_off_policy_steps."
        )
        yield Finding("warning", "Both wait for the environment", text)
    elif trainer_idle > 0.5:
        yield Finding("note", "The trainer waits for the sampler", f"{opening}. Sampling sets the pace.")
    else:
        yield Finding("note", "The sampler waits for the trainer", f"{opening}. Training sets the pace.")
