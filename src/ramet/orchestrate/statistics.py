"""Groups in numbers."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from ramet.records import Episode, Group, Metrics


def train_metrics(groups: Sequence[Group], version: int) -> Metrics:
    """`version` is the one that is trained on them."""
    episodes = [episode for group in groups for episode in group.episodes]
    successful = [episode for group in groups for episode in group.successful]
    metrics: Metrics = {
        "episodes/ok": len(successful),
        "episodes/errors": sum(episode.outcome == "error" for episode in episodes),
        "episodes/timeouts": sum(episode.outcome == "timeout" for episode in episodes),
        "episodes/overflowed": sum(any(t.reply.finish_reason == "context" for t in e.turns) for e in episodes),
        "tokens/sampled": sum(episode.sampled_tokens for episode in episodes),
    }
    metrics |= Counter(f"failures/{g.source}/{e.cause}" for g in groups for e in g.episodes if e.outcome != "ok")
    if not successful:
        return metrics
    staleness = [version - min(episode.versions, default=version) for episode in successful]
    metrics |= {
        "reward/mean": _mean_reward(groups),
        "episodes/cut_off": fmean(episode.cut_off for episode in successful),
        "episodes/tokens": fmean(episode.sampled_tokens for episode in successful),
        "episodes/turns": fmean(len(episode.turns) for episode in successful),
        "staleness/mean": fmean(staleness),
        "staleness/max": max(staleness),
    }
    if any(episode.advantage is not None for episode in successful):
        metrics["groups/no_signal"] = fmean(
            not any(any(e.advantages.values()) for e in group.episodes) for group in groups
        )
    for name in sorted({group.source for group in groups if group.successful}):
        own = [group for group in groups if group.source == name]
        means = {"reward": _mean_reward(own)} | named_means([e for group in own for e in group.successful])
        metrics |= {f"train/{name}/{key}": mean for key, mean in means.items()}
    return metrics


def named_means(episodes: Sequence[Episode]) -> Metrics:
    """Of rewards by seat, parts and metrics, each over the episodes that have it."""
    values = defaultdict(list)
    for episode in episodes:
        if result := episode.result:
            for kind, named in (("seats", episode.seat_rewards), ("parts", result.parts), ("metrics", result.metrics)):
                for name, value in named.items():
                    values[f"{kind}/{name}"].append(value)
    return {key: fmean(found) for key, found in values.items()}


def why_no_signal(groups: Sequence[Group]) -> str:
    successful = [episode for group in groups for episode in group.successful]
    if not successful:
        return "every episode failed"
    if not any(turn.train for episode in successful for turn in episode.turns):
        return "no episode made a model call that is trained"
    if all(episode.cut_off for episode in successful):
        return (
            "every reply was cut off, and rewards are equal within each group. Raise max_completion_tokens or seq_len"
        )
    return "rewards are equal within each group. The tasks may be too hard or too easy, or the reward too coarse"


def _mean_reward(groups: Sequence[Group]) -> float:
    return fmean(episode.reward or 0.0 for group in groups for episode in group.successful)
