"""Groups in numbers."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from ramet.records import Group, Metrics


def train_metrics(groups: Sequence[Group], version: int) -> Metrics:
    """`version` is the one that is trained on them."""
    episodes = [episode for group in groups for episode in group.episodes]
    successful = [episode for group in groups for episode in group.successful]
    metrics: Metrics = {
        "episodes/ok": len(successful),
        "episodes/errors": sum(episode.outcome == "error" for episode in episodes),
        "episodes/timeouts": sum(episode.outcome == "timeout" for episode in episodes),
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
        metrics["groups/no_signal"] = fmean(not any(e.advantage for e in group.episodes) for group in groups)
    for name in sorted({group.source for group in groups if group.successful}):
        metrics[f"train/{name}/reward"] = _mean_reward([group for group in groups if group.source == name])
    return metrics


def eval_metrics(groups: Sequence[Group]) -> Metrics:
    """Of one source. A timeout is a miss, and an error is left out."""
    episodes = [episode for group in groups for episode in group.episodes]
    scored = [[e.reward or 0.0 for e in group.episodes if e.outcome in ("ok", "timeout")] for group in groups]
    metrics: Metrics = {
        "episodes": len(episodes),
        "errors": sum(episode.outcome == "error" for episode in episodes),
        "timeouts": sum(episode.outcome == "timeout" for episode in episodes),
        "cut_off": sum(episode.cut_off for episode in episodes),
    }
    if any(scored):
        metrics["reward"] = fmean(fmean(rewards) for rewards in scored if rewards)
    return metrics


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
