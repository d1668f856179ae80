"""The checks of an RL config's environments in `ramet check`.

The untrained model runs a few groups of episodes on each training source, where a group is the episodes on one task.
The checks then ask whether a step on those would learn anything: whether episodes fail, whether rewards vary, and
whether replies end. They also look at errors that were caught without ending an episode, as when a tool raises.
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

CHECK_NAMES = ("episodes failed", "rewards vary", "replies cut off")
EPISODES_PER_SOURCE = 64
"""A source runs this many episodes, but no more than one step takes, and no fewer than two groups."""
MAX_FAILED_SHARE = 0.1
"""The limit for the episodes that end in an error or a timeout."""
MAX_CUT_OFF_SHARE = 0.9
"""The limit for the replies that run out of tokens. It is high, because a model can learn from the few that end."""
MAX_CAUGHT_ERROR_SHARE = 0.1
"""The limit for the calls of a tool that hit a bug, and for the episodes in which a background task or thread fails."""
MIN_CALLS_TO_JUDGE = 4
"""With fewer calls, a tool that has only raised `ValueError` may just have had bad input from an untrained model."""


async def check_episodes(config: RLConfig, session: AsyncSession, report: Report, log_stem: Path) -> list[Turn]:
    """Run and check a few groups of each training source. Return the turns that would be trained, for later checks."""
    orchestrator = config.orchestrator
    sources = train_sources(config, log_stem)
    turns: list[Turn] = []
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(running_sources(sources))
        registry = ModelRegistry(config, stack, orchestrator.concurrency, session)
        runner = await build_rollout_runner(config, registry, session, sources)
        for source in sources:
            failures_name, rewards_name, cut_off_name = (f"{name} ({source.name})" for name in CHECK_NAMES)
            try:
                groups = await _run_groups(runner, source, min(EPISODES_PER_SOURCE, orchestrator.batch_size))
            except (RunError, UserError) as error:
                report.add(Finding(failures_name, "fail", str(error)))
                report.add(*(skipped(name, "the source does not work") for name in (rewards_name, cut_off_name)))
                continue
            episodes = [episode for group in groups for episode in group.episodes]
            report.add(_check_failures(failures_name, episodes))
            report.add(_check_rewards(rewards_name, groups, orchestrator.algorithms[source.name]))
            report.add(_check_cut_off_replies(cut_off_name, episodes))
            report.add(*check_caught_errors(source.name, episodes))
            for group in groups:
                turns += trained_turns(group.successful)
    return turns


async def _run_groups(runner: RolloutRunner, source: Source, episode_count: int) -> list[Group]:
    """Run groups on the source's first tasks, or raise an error if not one episode works."""
    group_count = max(2, episode_count // source.group_size)
    tasks = [await source.next_task(epochs=1) for _ in range(group_count)]  # These are None once the tasks run out.
    groups = await gather_or_cancel(runner.run_group(source, task, task.epoch) for task in tasks if task)
    runner.health[source].check_ever_worked()
    return groups


def _check_failures(name: str, episodes: list[Episode]) -> Finding:
    """Check that few episodes ended in an error or a timeout."""
    failures = [episode for episode in episodes if episode.outcome in ("error", "timeout")]
    share = len(failures) / len(episodes)
    detail = f"{len(failures)} of {len(episodes)}, {share:.0%} (at most {MAX_FAILED_SHARE:.0%})"
    for cause, count in Counter(episode.cause for episode in failures).most_common():
        detail += f", {count} by {cause}"
    first_error = failures[0].error if failures else None
    advice = (
        "An episode with an error is not trained on, and one that times out gets the lowest reward. "
        f"Fix the environment, or raise env.timeout. The first failure was:\n{first_error}"
    )
    return judged(name, share <= MAX_FAILED_SHARE, detail, advice)


def _check_rewards(name: str, groups: list[Group], algorithm: AlgorithmConfig) -> Finding:
    """Check that rewards differ within at least one group, since advantages come from those differences."""
    if isinstance(algorithm, OPDConfig | OPSDConfig | SFTDistillationConfig):
        return skipped(name, f"{algorithm.type} learns from a teacher, not from rewards")
    if len(groups[0].episodes) == 1:
        return skipped(name, "each group has only one episode")
    all_rewards = []
    varied_groups = 0
    for group in groups:
        rewards = [trajectory.reward for trajectory in trajectories_of(group) if trained_turns([trajectory])]
        all_rewards += rewards
        if len(set(rewards)) > 1:
            varied_groups += 1
    detail = f"within {varied_groups} of {len(groups)} groups (at least 1)"
    if all_rewards:
        detail += f", from {min(all_rewards):.3g} to {max(all_rewards):.3g}"
    advice = f"A step on these groups would learn nothing: {explain_no_signal(groups)}."
    return judged(name, varied_groups > 0, detail, advice)


def _check_cut_off_replies(name: str, episodes: list[Episode]) -> Finding:
    """Check that at least some of the policy's replies end before they reach a token limit."""
    finish_reasons = Counter(turn.completion.finish_reason for episode in episodes for turn in episode.own_turns)
    if not finish_reasons:
        return skipped(name, "no episode called the policy")
    cut_off = finish_reasons["length"] + finish_reasons["context"]
    share = cut_off / finish_reasons.total()
    limit_key = "sampling.max_completion_tokens" if finish_reasons["length"] >= finish_reasons["context"] else "seq_len"
    detail = f"{cut_off} of {finish_reasons.total()}, {share:.0%} (at most {MAX_CUT_OFF_SHARE:.0%})"
    advice = f"Hardly any reply ends, so the rewards are given for unfinished replies. Raise {limit_key}."
    return judged(name, share <= MAX_CUT_OFF_SHARE, detail, advice)


def check_caught_errors(source: str, episodes: Sequence[Episode]) -> list[Finding]:
    """Return a finding for each tool that the model was offered, and one for background errors if there were any."""
    tools: set[str] = set()
    for episode in episodes:
        for turn in episode.turns:
            tools.update(tool_names(turn))
    findings = [_check_tool(f"tool {tool} ({source})", tool, episodes) for tool in sorted(tools)]
    background = _check_background_errors(f"background errors ({source})", episodes)
    if background:
        findings.append(background)
    return findings


def _check_tool(name: str, tool: str, episodes: Sequence[Episode]) -> Finding:
    """Check that the tool sometimes returns a result, and seldom hits a bug in its own code."""
    raised: Counter[CaughtError] = Counter()
    bad_calls = 0  # These had the wrong arguments, so the tool never ran.
    for episode in episodes:
        for error, count in episode.caught.counts.items():
            if error.tool == tool and error.kind == "bad_call":
                bad_calls += count
            elif error.tool == tool:
                raised[error] += count
    failures = raised.total()
    calls = failures + sum(episode.caught.tool_successes[tool] for episode in episodes)
    if not calls:
        reason = _why_tool_never_ran(tool, episodes, bad_calls)
        return skipped(name, f"it has not been tried. In {len(episodes)} episodes, {reason}")

    bugs = Counter({error: count for error, count in raised.items() if error.kind == "tool_bug"})
    detail = (
        f"{failures} of {calls} calls failed, {bugs.total()} by a bug in its code "
        f"(at most {MAX_CAUGHT_ERROR_SHARE:.0%})"
    )
    if raised:
        most_common_error, _ = (bugs or raised).most_common(1)[0]
        detail += f"\n{most_common_error.text}"

    if failures == calls:
        if calls < MIN_CALLS_TO_JUDGE and all(error.cause == "ValueError" for error in raised):
            return skipped(name, f"it has not worked yet, but these are too few calls to tell: {detail}")
        advice = "It never returned a result. Fix the tool, or its description if the model's input is at fault."
        return Finding(name, "fail", detail, advice)
    # When an agent SDK runs the tool, errors are guessed from the tool messages, and a success is not certain.
    if any(episode.caught.inferred_from_messages and episode.caught.tool_successes[tool] for episode in episodes):
        return skipped(name, f"it runs outside ramet.tool_loop. {failures} of its {calls} results look like errors")
    advice = "The model gets the error instead of a result, and is trained on that. Fix the tool."
    return judged(name, bugs.total() <= MAX_CAUGHT_ERROR_SHARE * calls, detail, advice)


def _why_tool_never_ran(tool: str, episodes: Sequence[Episode], bad_calls: int) -> str:
    if bad_calls:
        return f"the model's {bad_calls} calls all had wrong arguments"
    for episode in episodes:
        for turn in episode.turns:
            tool_calls = turn.reply.message.get("tool_calls") or ()
            if any(call["function"]["name"] == tool for call in tool_calls):
                return "no call of it was answered with a tool message"
    return "the model never called it"


def _check_background_errors(name: str, episodes: Sequence[Episode]) -> Finding | None:
    """Check that few episodes had a task or a thread die unnoticed. Return None if no episode had."""
    first_errors = []
    for episode in episodes:
        errors = [error for error in episode.caught.counts if error.kind == "background"]
        if errors:
            first_errors.append(errors[0])
    if not first_errors:
        return None
    share = len(first_errors) / len(episodes)
    detail = (
        f"in {len(first_errors)} of {len(episodes)} episodes, {share:.0%} (at most {MAX_CAUGHT_ERROR_SHARE:.0%})\n"
        f"{first_errors[0].text}"
    )
    advice = "A task or thread of the environment failed, and the rollout went on without it. Fix it, or await it."
    return judged(name, share <= MAX_CAUGHT_ERROR_SHARE, detail, advice)
