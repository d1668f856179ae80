"""Computes the metrics that describe an RL step's episodes: their outcomes, rewards, lengths and staleness.

The metrics of the loss and the optimizer come from `ramet.train`. docs/run-directory.md describes every key.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean

from ramet.monitor.intervals import RewardRange
from ramet.monitor.scores import CaughtCounts, NamedMeans
from ramet.records import Episode, Group, Metrics


def train_metrics(groups: Sequence[Group], version: int, ranges: Mapping[str, RewardRange]) -> Metrics:
    """Return the metrics of a step's groups, after the algorithm has given them their advantages.

    `version` is the version of the weights that the step trains. `ranges` holds the range of each source's rewards so
    far, which decides what an episode without a reward counts as.
    """
    metrics = _outcome_metrics(groups) | _caught_error_metrics(groups)
    # Until a source has had a reward or a miss, nothing shows what its failed episodes should count as.
    if metrics["episodes/misses"] or any(ranges[group.source].extremes for group in groups):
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
    # Distillation gives no advantages.
    if any(episode.advantage is not None for episode in scored):
        metrics["groups/no_signal"] = fmean(not _has_signal(group) for group in groups)
    return metrics


def explain_no_signal(groups: Sequence[Group]) -> str:
    """Return the likeliest reason why these groups give nothing to train on, worded to follow a colon in a message."""
    episodes = [episode for episode in _all_episodes(groups) if episode.outcome in ("ok", "miss")]
    if not episodes:
        return "every episode failed"
    if not any(turn.train for episode in episodes for turn in episode.turns):
        return "no episode made a model call that is trained"
    if all(_hit_tool_bug(episode) for episode in episodes):
        return "a tool failed in every episode, with what looks like a bug in its code"
    if all(episode.cut_off for episode in episodes):
        return (
            "every reply was cut off, and rewards are equal within each group. Raise max_completion_tokens or seq_len"
        )
    if all(episode.outcome == "miss" for episode in episodes):
        return f"the agent's SDK could use none of the model's replies ({episodes[0].cause})"
    return "rewards are equal within each group. The tasks may be too hard or too easy, or the reward too coarse"


def _outcome_metrics(groups: Sequence[Group]) -> Metrics:
    """Count the episodes by their outcome, and the failures by their source and cause."""
    episodes = _all_episodes(groups)
    outcomes = Counter(episode.outcome for episode in episodes)
    metrics: Metrics = {
        "episodes/ok": outcomes["ok"],
        "episodes/errors": outcomes["error"],
        "episodes/timeouts": outcomes["timeout"],
        "episodes/misses": outcomes["miss"],
        "episodes/overflowed": sum(_ran_out_of_context(episode) for episode in episodes),
        "tokens/sampled": sum(episode.sampled_tokens for episode in episodes),
    }
    for group in groups:
        for episode in group.episodes:
            if episode.outcome in ("error", "timeout"):
                key = f"failures/{group.source}/{episode.cause}"
                metrics[key] = metrics.get(key, 0) + 1
    return metrics


def _caught_error_metrics(groups: Sequence[Group]) -> Metrics:
    """Count the tool calls, and the errors that did not end their episodes, overall and by source and cause."""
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
    """Return the mean reward over all episodes, for each source and overall.

    What an error would have earned is unknown. It counts as the lowest reward in the mean, and as the highest in an
    upper bound, which is reported only where the two differ.
    """
    metrics: Metrics = {}
    all_lows: list[float] = []
    all_highs: list[float] = []
    for source in sorted({group.source for group in groups}):
        episodes = _all_episodes([group for group in groups if group.source == source])
        rewards = ranges[source]
        lows = [_counted_reward(episode, rewards, if_error=rewards.floor) for episode in episodes]
        highs = [_counted_reward(episode, rewards, if_error=rewards.ceiling) for episode in episodes]
        metrics[f"train/{source}/reward"] = fmean(lows)
        if highs != lows:
            metrics[f"train/{source}/reward_upper_bound"] = fmean(highs)
        metrics |= {f"train/{source}/{key}": mean for key, mean in _named_means(episodes).items()}
        all_lows += lows
        all_highs += highs
    metrics["reward/mean"] = fmean(all_lows)
    if all_highs != all_lows:
        metrics["reward/upper_bound"] = fmean(all_highs)
    return metrics


def _counted_reward(episode: Episode, rewards: RewardRange, if_error: float) -> float:
    """Return the reward that an episode counts as in a mean. A timeout or a miss counts as the lowest."""
    if episode.outcome == "ok" and episode.reward is not None:
        return episode.reward
    if episode.outcome == "error":
        return if_error
    return rewards.floor


def _named_means(episodes: Sequence[Episode]) -> Metrics:
    """Return the means of the seats' rewards, the parts of the reward, and the metrics that the rollouts logged."""
    named = NamedMeans()
    for episode in episodes:
        if episode.outcome == "ok" and episode.result:
            named.add("seats", episode.seat_rewards)
            named.add("parts", episode.result.parts)
            named.add("metrics", episode.result.metrics)
    unfinished = sum(episode.outcome != "ok" for episode in episodes)
    metrics: Metrics = {}
    for kind, means in named.means(unfinished=unfinished).items():
        metrics |= {f"{kind}/{name}": mean for name, mean in means.items()}
    return metrics


def _all_episodes(groups: Sequence[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def _has_signal(group: Group) -> bool:
    """Return whether any episode of the group has an advantage other than 0."""
    return any(any(episode.advantages.values()) for episode in group.episodes)


def _ran_out_of_context(episode: Episode) -> bool:
    return any(turn.reply.finish_reason == "context" for turn in episode.turns)


def _hit_tool_bug(episode: Episode) -> bool:
    return any(error.kind == "tool_bug" for error in episode.caught.counts)
