"""The recipe of `ramet eval`: it runs a model on the tasks of some environments, and reports its scores.

A model on this machine is a frozen session, and one at `client.base_url` is asked over HTTP.
Episodes are written as they finish, so a resumed evaluation runs only those that are missing.
"""

import time
from contextlib import AsyncExitStack, aclosing, suppress

from ramet.config.schemas import EvalConfig
from ramet.files.durable import write_json
from ramet.monitor.formatting import format_results
from ramet.monitor.monitor import Monitor
from ramet.monitor.scores import EvalSummary, summaries_to_metrics
from ramet.orchestrate.chat_clients import ChatClient
from ramet.orchestrate.endpoint_client import EndpointChatClient
from ramet.orchestrate.evaluation import STANDALONE_STEP, StandaloneEvaluator, eval_sources
from ramet.orchestrate.source import running_sources
from ramet.recipes.preflight import check_sources
from ramet.recipes.supervision import RunContext
from ramet.rundir.run_directory import RunDirectory, read_run
from ramet.runtime.model_registry import ModelRegistry
from ramet.runtime.preflight import check_models
from ramet.system import code_versions

SUMMARY_FILE = "summary.json"


async def main(config: EvalConfig, context: RunContext) -> None:
    """Run the episodes that the run directory does not have yet, and report the scores of all."""
    monitor = context.monitor
    stop = context.stop
    sources = eval_sources(config, config.seed, monitor.run.log_stem)
    evaluator = StandaloneEvaluator(sources, monitor, config.model.name)
    started = time.monotonic()
    runner = None

    async with AsyncExitStack() as stack:
        await stop.unless_stopped(stack.enter_async_context(running_sources(sources)))
        code_versions.warn_about_edits((read_run(monitor.run.path) or {}).get("code"))
        _record_code_versions(monitor.run)
        stack.callback(_record_code_versions, monitor.run)  # By the end, the workers may have imported more files.
        (monitor.run.path / SUMMARY_FILE).unlink(missing_ok=True)
        await stop.unless_stopped(evaluator.load_progress())

        if not evaluator.complete:
            registry = ModelRegistry(config, stack, config.concurrency)
            client = await _open_model(config, registry, stack, monitor)
            runner = await registry.rollout_runner(dict.fromkeys(sources, client), config.tasks_per_minute)
            monitor.add_component(runner)
            started = time.monotonic()
            await stop.unless_stopped(evaluator.run(runner, config.concurrency.max_inflight))
        _report(evaluator.summaries, time.monotonic() - started, monitor)

    if runner:
        runner.check_errors()


def check(config: EvalConfig, offline: bool, thorough: bool) -> list[str]:
    """Refuse a config that cannot run, and return the checks that were skipped. See `launch.Command`."""
    skipped = []
    if thorough:
        skipped += check_sources(lambda log_stem: eval_sources(config, config.seed, log_stem), offline)
    if not config.client.base_url:
        return skipped + check_models([config.model.name, *config.local_frozen_models], config.seq_len, offline)
    config.client.credentials()  # This raises if the variable with the key is not set.
    skipped += check_models(config.local_frozen_models, config.seq_len, offline)
    return [*skipped, f"that the endpoint answers, and serves {config.model.name}"]


async def _open_model(
    config: EvalConfig, registry: ModelRegistry, stack: AsyncExitStack, monitor: Monitor
) -> ChatClient:
    if config.client.base_url:
        return await stack.enter_async_context(aclosing(EndpointChatClient(config.model.name, config.client)))
    monitor.set_activity(f"loading {config.model.name}")
    session = await registry.frozen_session(config.model.name, config.renderer)
    monitor.set_token_decoder(session.renderer.decode)
    return await registry.policy_client(session)


def _record_code_versions(run: RunDirectory) -> None:
    """Note which versions of the user's files were loaded, so that a resume can say if one has been edited."""
    with suppress(OSError):
        run.update(code=code_versions.loaded_versions())


def _report(summaries: dict[str, EvalSummary], seconds: float, monitor: Monitor) -> None:
    monitor.record(STANDALONE_STEP, {"time/eval": seconds} | summaries_to_metrics(summaries))
    write_json(monitor.run.path / SUMMARY_FILE, summaries)
    monitor.announce(f"\n{format_results(summaries)}\n")
    for name, summary in summaries.items():
        for caveat in _caveats(name, summary):
            monitor.announce(caveat)


def _caveats(name: str, summary: EvalSummary) -> list[str]:
    """Explain how the episodes that got no reward have shaped a source's score."""
    caveats = []
    if summary["bounds"]:
        caveats.append(
            f"In {name}, {summary['errors']:,} of {summary['episodes']:,} episodes ended in an error. Each score "
            "has two bounds: with all of them at the lowest reward, and at the highest. --resume runs them again."
        )
    unfinished = summary["timeouts"] + summary["misses"]
    lowest_reward = summary["range"][0] if summary["range"] else 0
    if summary["reward"] is None and unfinished:
        caveats.append(
            f"{name} has no score: too few of its episodes finished to show what the others should count as. "
            "Give them more time, or use `ramet eval compare` with a run in which they finished."
        )
    elif lowest_reward < 0 and (unfinished or summary["errors"]):
        caveats.append(
            f"The lowest reward of {name} in this run is {lowest_reward:g}, and episodes without a reward count as "
            "that. Another run may have met a lower one: `ramet eval compare` holds both to the same."
        )
    return caveats
