"""A few groups of each training source, played by the model as it is before the first step.

The checks of errors that end no episode, and so would not show among the failed ones.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from ramet.algorithms.base import trained_turns, trajectories_of
from ramet.algorithms.config import AlgorithmConfig, OPDConfig, OPSDConfig, SFTDistillationConfig
from ramet.caught_errors import CaughtError
from ramet.check.report import Finding, Report, judged, skipped
from ramet.config.schemas import RLConfig
from ramet.errors import RunError, UserError
from ramet.orchestrate.rollout_runner import RolloutRunner
from ramet.orchestrate.sdk_tool_errors import tool_names
from ramet.orchestrate.source import Source, running_sources
from ramet.orchestrate.train_metrics import explain_no_signal
from ramet.recipes.rl import build_rollout_runner, train_sources
from ramet.records import Episode, Group, Turn
from ramet.runtime.async_session import AsyncSession
from ramet.runtime.model_registry import ModelRegistry
from ramet.system.concurrency import gather_or_cancel

EPISODES = 64
"""Of each source, but no more than a step takes, and no fewer than two groups."""
MAX_FAILED = 0.1
MAX_CUT_OFF = 0.9
"""An untrained model may ramble in most replies, and still learn to stop from the few that end."""
NAMES = "episodes failed", "rewards vary", "replies cut off"


async def check_episodes(config: RLConfig, session: AsyncSession, report: Report, log_stem: Path) -> list[Turn]:
    """Returns the turns that would be trained."""
    settings, turns, sources = config.orchestrator, [], train_sources(config, log_stem)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(running_sources(sources))
        registry = ModelRegistry(config, stack, settings.concurrency, session)
        runner = await build_rollout_runner(config, registry, session, sources)
        for source in sources:
            failed, rewards, cut_off = (f"{name} ({source.name})" for name in NAMES)
            try:
                groups = await _play(runner, source, min(EPISODES, settings.batch_size))
            except (RunError, UserError) as error:
                report.add(Finding(failed, "fail", str(error)))
                report.add(*(skipped(name, "the source does not work") for name in (rewards, cut_off)))
                continue
            algo = settings.algorithms[source.name]
            report.add(_failed(failed, groups), _rewards(rewards, groups, algo), _cut_off(cut_off, groups))
            episodes = [episode for group in groups for episode in group.episodes]
            report.add(*check_caught_errors(source.name, episodes))
            turns += [turn for group in groups for turn in trained_turns(group.successful)]
    return turns


async def _play(runner: RolloutRunner, source: Source, episodes: int) -> list[Group]:
    instances = [await source.next_task(epochs=1) for _ in range(max(2, episodes // source.group_size))]
    groups = await gather_or_cancel(
        runner.run_group(source, instance, instance.epoch) for instance in instances if instance
    )
    runner.health[source].check_ever_worked()
    return groups


def _failed(name: str, groups: list[Group]) -> Finding:
    episodes = [episode for group in groups for episode in group.episodes]
    failures = [episode for episode in episodes if episode.outcome in ("error", "timeout")]
    share = len(failures) / len(episodes)
    causes = "".join(f", {count} by {cause}" for cause, count in Counter(e.cause for e in failures).most_common())
    detail = f"{len(failures)} of {len(episodes)}, {share:.0%} (at most {MAX_FAILED:.0%}){causes}"
    first = failures[0].error if failures else None
    advice = (
        "An error is not trained on, and a timeout gets the lowest reward. "
        f"Mend the environment, or raise env.timeout. The first:\n{first}"
    )
    return judged(name, share <= MAX_FAILED, detail, advice)


def _rewards(name: str, groups: list[Group], algo: AlgorithmConfig) -> Finding:
    if isinstance(algo, OPDConfig | OPSDConfig | SFTDistillationConfig):
        return skipped(name, f"{algo.type} learns from a teacher, and not from rewards")
    if len(groups[0].episodes) == 1:
        return skipped(name, "a group has one episode")
    rewards = [
        [trajectory.reward for trajectory in trajectories_of(group) if trained_turns([trajectory])] for group in groups
    ]
    varied, every = sum(len(set(own)) > 1 for own in rewards), [reward for own in rewards for reward in own]
    spread = f", from {min(every):.3g} to {max(every):.3g}" if every else ""
    detail = f"within {varied} of {len(groups)} groups (at least 1){spread}"
    return judged(name, varied > 0, detail, f"A step on these would learn nothing: {explain_no_signal(groups)}.")


def _cut_off(name: str, groups: list[Group]) -> Finding:
    ends = Counter(turn.completion.finish_reason for g in groups for e in g.episodes for turn in e.own_turns)
    if not ends:
        return skipped(name, "no episode called the policy")
    cut = ends["length"] + ends["context"]
    share = cut / ends.total()
    limit = "sampling.max_completion_tokens" if ends["length"] >= ends["context"] else "seq_len"
    detail = f"{cut} of {ends.total()}, {share:.0%} (at most {MAX_CUT_OFF:.0%})"
    advice = f"Hardly any reply ends, so the rewards are for unfinished ones. Raise {limit}."
    return judged(name, share <= MAX_CUT_OFF, detail, advice)


MAX_SHARE = 0.1
"""Of a tool's calls that meet a bug, and of the episodes in which a background task or thread fails."""
ENOUGH_CALLS = 4
"""With fewer, a tool that has only raised `ValueError` may have had only bad input from an untrained model."""


def check_caught_errors(source: str, episodes: Sequence[Episode]) -> list[Finding]:
    """Return a finding for each tool that the model was offered, and one for background errors if there were any."""
    tools = sorted({name for episode in episodes for turn in episode.turns for name in tool_names(turn)})
    findings = [_check_tool(f"tool {tool} ({source})", tool, episodes) for tool in tools]
    return findings + _check_background(f"background errors ({source})", episodes)


def _check_tool(name: str, tool: str, episodes: Sequence[Episode]) -> Finding:
    raised: Counter[CaughtError] = Counter()
    bad_calls = 0
    for episode in episodes:
        for error, count in episode.caught.counts.items():
            if error.tool == tool and error.kind == "bad_call":
                bad_calls += count
            elif error.tool == tool:
                raised[error] += count
    failures = raised.total()
    calls = failures + sum(episode.caught.tool_successes[tool] for episode in episodes)
    if not calls:
        return skipped(
            name, f"it has not been tried. In {len(episodes)} episodes, {_why_untried(tool, episodes, bad_calls)}"
        )

    bugs = Counter({error: count for error, count in raised.items() if error.kind == "tool_bug"})
    detail = f"{failures} of {calls} calls failed, {bugs.total()} by a bug in its code (at most {MAX_SHARE:.0%})"
    if raised:
        commonest, _ = (bugs or raised).most_common(1)[0]
        detail += f"\n{commonest.text}"
    if failures == calls:
        if calls < ENOUGH_CALLS and all(error.cause == "ValueError" for error in raised):
            return skipped(name, f"it has not worked yet, but these are too few calls to tell: {detail}")
        advice = "It never returned a result. Mend the tool, or its description if the model's input is at fault."
        return Finding(name, "fail", detail, advice)
    if any(episode.caught.inferred_from_messages and episode.caught.tool_successes[tool] for episode in episodes):
        return skipped(name, f"it runs outside ramet.tool_loop. {failures} of its {calls} results read as errors")
    advice = "The model gets the error in place of a result, and is trained on that. Mend the tool."
    return judged(name, bugs.total() <= MAX_SHARE * calls, detail, advice)


def _why_untried(tool: str, episodes: Sequence[Episode], bad_calls: int) -> str:
    if bad_calls:
        return f"the model's {bad_calls} calls all had wrong arguments"
    replies = (turn.reply.message for episode in episodes for turn in episode.turns)
    if any(call["function"]["name"] == tool for reply in replies for call in reply.get("tool_calls") or ()):
        return "no call of it was answered with a tool message"
    return "the model never called it"


def _check_background(name: str, episodes: Sequence[Episode]) -> list[Finding]:
    errors = [[error for error in episode.caught.counts if error.kind == "background"] for episode in episodes]
    affected = [own for own in errors if own]
    if not affected:
        return []
    share = len(affected) / len(episodes)
    detail = f"in {len(affected)} of {len(episodes)} episodes, {share:.0%} (at most {MAX_SHARE:.0%})"
    advice = "A task or thread of the environment failed, and the rollout went on without it. Mend it, or await it."
    return [judged(name, share <= MAX_SHARE, f"{detail}\n{affected[0][0].text}", advice)]
