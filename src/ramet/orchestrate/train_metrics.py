"""Groups in numbers."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from ramet.monitor.intervals import RewardRange
from ramet.monitor.scores import CaughtCounts, NamedMeans
from ramet.records import Episode, Group, Metrics


def train_metrics(groups: Sequence[Group], version: int, ranges: Mapping[str, RewardRange]) -> Metrics:
    """`version` is the one that is trained on them, and `ranges` has the rewards of each source so far."""
    episodes = [episode for group in groups for episode in group.episodes]
    outcomes = Counter(episode.outcome for episode in episodes)
    metrics: Metrics = {
        "episodes/ok": outcomes["ok"],
        "episodes/errors": outcomes["error"],
        "episodes/timeouts": outcomes["timeout"],
        "episodes/misses": outcomes["miss"],
        "episodes/overflowed": sum(any(t.reply.finish_reason == "context" for t in e.turns) for e in episodes),
        "tokens/sampled": sum(episode.sampled_tokens for episode in episodes),
    }
    metrics |= Counter(
        f"failures/{group.source}/{episode.cause}"
        for group in groups
        for episode in group.episodes
        if episode.outcome in ("error", "timeout")
    )
    metrics |= _caught_metrics(groups)
    if outcomes["miss"] or any(ranges[group.source].extremes for group in groups):
        metrics |= _reward_metrics(groups, ranges)
    scored = [episode for group in groups for episode in group.scored]
    if not scored:
        return metrics
    staleness = [version - min(episode.versions, default=version) for episode in scored]
    metrics |= {
        "episodes/cut_off": fmean(episode.cut_off for episode in scored),
        "episodes/tokens": fmean(episode.sampled_tokens for episode in scored),
        "episodes/turns": fmean(len(episode.turns) for episode in scored),
        "staleness/mean": fmean(staleness),
        "staleness/max": max(staleness),
    }
    if any(episode.advantage is not None for episode in scored):
        metrics["groups/no_signal"] = fmean(
            not any(any(e.advantages.values()) for e in group.episodes) for group in groups
        )
    return metrics


def explain_no_signal(groups: Sequence[Group]) -> str:
    episodes = [episode for group in groups for episode in group.episodes]
    answered = [episode for episode in episodes if episode.outcome in ("ok", "miss")]
    if not answered:
        return "every episode failed"
    if not any(turn.train for episode in answered for turn in episode.turns):
        return "no episode made a model call that is trained"
    if all(any(error.kind == "tool_bug" for error in episode.caught.counts) for episode in answered):
        return "a tool failed in every episode, with what looks like a bug in its code"
    if all(episode.cut_off for episode in answered):
        return (
            "every reply was cut off, and rewards are equal within each group. Raise max_completion_tokens or seq_len"
        )
    if all(episode.outcome == "miss" for episode in answered):
        return f"the agent's SDK could use none of the model's replies ({answered[0].cause})"
    return "rewards are equal within each group. The tasks may be too hard or too easy, or the reward too coarse"


def _caught_metrics(groups: Sequence[Group]) -> Metrics:
    overall = CaughtCounts()
    by_source: defaultdict[str, CaughtCounts] = defaultdict(CaughtCounts)
    for group in groups:
        for episode in group.episodes:
            record = episode.caught.as_record()
            overall.add(record)
            by_source[group.source].add(record)
    metrics: Metrics = {f"episodes/{name}": count for name, count in overall.totals().items()}
    for source, counts in by_source.items():
        metrics |= {f"caught/{source}/{cause}": count for cause, count in counts.by_cause.items()}
    return metrics


def _reward_metrics(groups: Sequence[Group], ranges: Mapping[str, RewardRange]) -> Metrics:
    """Means over every episode. An error counts as the lowest reward, and in the upper bound as the highest."""
    metrics: Metrics = {}
    every_low: list[float] = []
    every_high: list[float] = []
    for name in sorted({group.source for group in groups}):
        episodes = [episode for group in groups if group.source == name for episode in group.episodes]
        low = [_counted_reward(episode, ranges[name], if_error=ranges[name].floor) for episode in episodes]
        high = [_counted_reward(episode, ranges[name], if_error=ranges[name].ceiling) for episode in episodes]
        metrics[f"train/{name}/reward"] = fmean(low)
        if high != low:
            metrics[f"train/{name}/reward_upper_bound"] = fmean(high)
        metrics |= {f"train/{name}/{key}": mean for key, mean in _named_means(episodes).items()}
        every_low += low
        every_high += high
    metrics["reward/mean"] = fmean(every_low)
    if every_high != every_low:
        metrics["reward/upper_bound"] = fmean(every_high)
    return metrics


def _counted_reward(episode: Episode, rewards: RewardRange, if_error: float) -> float:
    if episode.outcome == "ok" and episode.reward is not None:
        return episode.reward
    return if_error if episode.outcome == "error" else rewards.floor


def _named_means(episodes: Sequence[Episode]) -> Metrics:
    named = NamedMeans()
    for episode in episodes:
        if episode.outcome == "ok" and episode.result:
            named.add("seats", episode.seat_rewards)
            named.add("parts", episode.result.parts)
            named.add("metrics", episode.result.metrics)
    means = named.means(unfinished=sum(episode.outcome != "ok" for episode in episodes))
    return {f"{kind}/{name}": mean for kind, own in means.items() for name, mean in own.items()}
