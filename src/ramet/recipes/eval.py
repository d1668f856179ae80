"""`ramet eval`: putting the parts together."""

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
from ramet.recipes.preflight import check_models, check_sources
from ramet.rundir.run_directory import RunDirectory, read_run
from ramet.runtime.model_registry import ModelRegistry
from ramet.system import code_versions
from ramet.system.signals import Stop

SUMMARY = "summary.json"


def check(config: EvalConfig, offline: bool, thorough: bool) -> list[str]:
    skipped = check_sources(lambda logs: eval_sources(config, config.seed, logs), offline) if thorough else []
    if not config.client.base_url:
        return skipped + check_models([config.model.name, *config.local_frozen_models], config.seq_len, offline)
    config.client.credentials()
    skipped += check_models(config.local_frozen_models, config.seq_len, offline)
    return [*skipped, f"that the endpoint answers, and serves {config.model.name}"]


async def main(config: EvalConfig, monitor: Monitor, stop: Stop) -> None:
    sources = eval_sources(config, config.seed, monitor.run.log_stem)
    evaluator, began, runner = StandaloneEvaluator(sources, monitor, config.model.name), time.monotonic(), None
    async with AsyncExitStack() as stack:
        await stop.unless_stopped(stack.enter_async_context(running_sources(sources)))
        code_versions.warn_about_edits((read_run(monitor.run.path) or {}).get("code"))
        _note_code(monitor.run)
        stack.callback(_note_code, monitor.run)  # By then, the workers may have imported more.
        (monitor.run.path / SUMMARY).unlink(missing_ok=True)
        await stop.unless_stopped(evaluator.load_progress())
        if not evaluator.complete:
            registry = ModelRegistry(config, stack, config.concurrency)
            policy = await _policy(config, registry, stack, monitor)
            runner = await registry.rollout_runner(dict.fromkeys(sources, policy), config.tasks_per_minute)
            monitor.add_component(runner)
            began = time.monotonic()
            await stop.unless_stopped(evaluator.run(runner, config.concurrency.max_inflight))
        _report(evaluator.summaries, time.monotonic() - began, monitor)
    if runner:
        runner.check_errors()


def _note_code(run: RunDirectory) -> None:
    with suppress(OSError):
        run.update(code=code_versions.loaded_versions())


async def _policy(config: EvalConfig, registry: ModelRegistry, stack: AsyncExitStack, monitor: Monitor) -> ChatClient:
    if config.client.base_url:
        return await stack.enter_async_context(aclosing(EndpointChatClient(config.model.name, config.client)))
    monitor.set_activity(f"loading {config.model.name}")
    model = await registry.frozen(config.model.name, config.renderer)
    monitor.set_token_decoder(model.renderer.decode)
    return await registry.policy(model.name, model.renderer, model.sampler)


def _report(summaries: dict[str, EvalSummary], seconds: float, monitor: Monitor) -> None:
    monitor.record(STANDALONE_STEP, {"time/eval": seconds} | summaries_to_metrics(summaries))
    write_json(monitor.run.path / SUMMARY, summaries)
    monitor.announce(f"\n{format_results(summaries)}\n")
    for name, summary in summaries.items():
        if summary["bounds"]:
            monitor.announce(
                f"In {name}, {summary['errors']:,} of {summary['episodes']:,} episodes ended in an error. Each score "
                "has two bounds: with all of them at the lowest reward, and at the highest. --resume runs them again."
            )
        lowest = summary["range"][0] if summary["range"] else 0
        if summary["reward"] is None and summary["timeouts"] + summary["misses"]:
            monitor.announce(
                f"{name} has no score: too few of its episodes finished to show what the others should count as. "
                "Give them more time, or use `ramet eval compare` with a run in which they finished."
            )
        elif lowest < 0 and summary["errors"] + summary["timeouts"] + summary["misses"]:
            monitor.announce(
                f"The lowest reward of {name} in this run is {lowest:g}, and episodes without a reward count as that. "
                "Another run may have met a lower one: `ramet eval compare` holds both to the same."
            )
