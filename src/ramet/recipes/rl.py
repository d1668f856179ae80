"""`ramet rl`: putting the parts together."""

from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import TYPE_CHECKING

from ramet.algorithms.build import build_algorithm
from ramet.algorithms.config import SFTDistillationConfig
from ramet.checkpoint.folder import latest_checkpoint
from ramet.config.schemas import RLConfig
from ramet.monitor.monitor import Monitor
from ramet.orchestrate.evaluation import OnlineEvaluator, eval_sources
from ramet.orchestrate.mixture import Mixture
from ramet.orchestrate.orchestrator import Orchestrator
from ramet.orchestrate.overlap import hold_out_eval_tasks
from ramet.orchestrate.rollout_runner import RolloutRunner
from ramet.orchestrate.source import Source, running_sources
from ramet.recipes.loop import Measurement, TrainingLoop
from ramet.recipes.preflight import check_deployment, check_layout, check_models, check_sources, check_template_tokens
from ramet.recipes.prompt_check import check_prompts, check_sample_of_prompts
from ramet.records import Sampler
from ramet.runtime.model_registry import ModelRegistry
from ramet.system.signals import Stop
from ramet.system.user_code import import_object

if TYPE_CHECKING:
    from ramet.chat.renderer import Renderer


def check(config: RLConfig, offline: bool, thorough: bool) -> list[str]:
    settings = config.orchestrator
    skipped = check_layout(config) + check_deployment(config)
    if thorough:
        skipped += check_sources(
            lambda logs: [*train_sources(config, logs), *eval_sources(settings.eval, config.seed, logs)], offline
        )
    for part in (*settings.algorithms.values(), config.trainer.loss):
        if path := getattr(part, "import_path", None):
            import_object(path)
    for teacher in settings.teachers.values():
        if teacher.base_url:
            teacher.credentials()
            skipped.append(f"that the teacher {teacher.name} answers")
    names = [config.model.name, *settings.local_teachers, *config.local_frozen_models]
    skipped = check_models(names, config.seq_len, offline) + skipped
    if not offline:
        check_template_tokens(config)
    if thorough:
        skipped += check_sample_of_prompts(config, offline)
    return skipped


async def main(config: RLConfig, monitor: Monitor, stop: Stop) -> None:
    from ramet.runtime.deploy import deploy  # brings in torch, which a dry run does without

    run, settings = monitor.run, config.orchestrator
    checkpoint, state = latest_checkpoint(run.path)
    sources, held_out = train_sources(config, run.log_stem), eval_sources(settings.eval, config.seed, run.log_stem)
    async with AsyncExitStack() as stack:
        await stop.unless_stopped(stack.enter_async_context(running_sources([*sources, *held_out])))
        held_out_tasks = await stop.unless_stopped(hold_out_eval_tasks([*sources, *held_out]))
        model, sampler = await deploy(config, checkpoint, stack, monitor, stop)
        assert sampler
        monitor.set_token_decoder(model.renderer.decode)
        if checkpoint is None:
            await stop.unless_stopped(check_prompts(config, [*sources, *held_out], model.renderer, monitor))

        registry = ModelRegistry(config, stack, settings.concurrency, model.device, lockstep=config.deterministic)
        teachers = {
            name: (await registry.teacher(own, model.renderer)).scorer for name, own in settings.teachers.items()
        }
        runner = await build_rollout_runner(config, registry, [*sources, *held_out], model.renderer, sampler)
        monitor.add_component(runner)

        # Sources with the same settings share an algorithm, whose means are then over all of their groups.
        distinct = {
            repr(algo): build_algorithm(algo, model, model.renderer, teachers) for algo in settings.algorithms.values()
        }
        algorithms = {name: distinct[repr(algo)] for name, algo in settings.algorithms.items()}
        source_configs = dict(zip(sources, settings.train.source, strict=True))
        mixture = Mixture(source_configs, config.epoch_limit, settings.train.stopping_strategy, held_out_tasks)
        orchestrator = Orchestrator(settings, config.max_steps, mixture, algorithms, runner, sampler, model, monitor)
        await stack.enter_async_context(aclosing(orchestrator))
        measurements: list[Measurement] = []
        if settings.eval:
            measurements.append(OnlineEvaluator(held_out, settings.eval.interval, runner, monitor))

        loop = TrainingLoop(config, orchestrator, measurements, model, monitor, stop)
        await loop.restore(state)
        model.plan(orchestrator.total_steps)
        await sampler.publish(orchestrator.version)
        await loop.run()
        for source in sources:
            runner.health[source].check_ever_worked()
        await loop.export(model.export)
    monitor.print_summary(run.path / "model")
    runner.check_errors()  # The model is saved first, so that a failure here loses nothing.


def train_sources(config: RLConfig, logs: Path) -> list[Source]:
    settings = config.orchestrator
    return [
        Source("train", own, own.group_size or settings.group_size, config.seed, logs) for own in settings.train.source
    ]


async def build_rollout_runner(
    config: RLConfig, registry: ModelRegistry, sources: list[Source], renderer: "Renderer", sampler: Sampler
) -> RolloutRunner:
    """The policy plays every source but those whose teacher does."""
    settings = config.orchestrator
    clients = dict.fromkeys(sources, await registry.policy(config.model.name, renderer, sampler))
    for source in sources:
        if source.kind == "train" and isinstance(algo := settings.algorithms[source.name], SFTDistillationConfig):
            teacher = await registry.teacher(algo.teacher, renderer)
            clients[source] = registry.chat_client(algo.teacher.name, renderer, teacher.sampler)
    return await registry.rollout_runner(clients, settings.tasks_per_minute)
