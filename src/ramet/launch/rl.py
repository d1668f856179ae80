"""`ramet rl`: putting the parts together."""

from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import TYPE_CHECKING

from ramet.algorithms.build import build_algorithm
from ramet.algorithms.config import SFTDistillationConfig
from ramet.errors import UserError
from ramet.launch.cast import Cast
from ramet.launch.config import RLConfig
from ramet.launch.loop import Measurement, TrainingLoop
from ramet.launch.preflight import check_layout, check_models, check_sources
from ramet.launch.stopping import Stop
from ramet.monitor.checkpoints import latest_checkpoint
from ramet.monitor.monitor import Monitor
from ramet.orchestrate.evaluate import Evaluator, eval_sources
from ramet.orchestrate.mixture import Mixture
from ramet.orchestrate.orchestrator import Orchestrator
from ramet.orchestrate.source import Source, started
from ramet.user_code import import_object

if TYPE_CHECKING:
    from ramet.launch.local_model import LocalModel


def check(config: RLConfig, offline: bool, thorough: bool) -> list[str]:
    settings = config.orchestrator
    check_layout(config)
    if config.deployment.num_train_devices > 1:
        raise UserError("RL cannot train on several devices yet. Set deployment.num_train_devices = 1.")
    if thorough:
        check_sources(lambda logs: [*_train_sources(config, logs), *eval_sources(settings.eval, config.seed, logs)])
    for part in (*settings.algorithms.values(), config.trainer.loss):
        if path := getattr(part, "import_path", None):
            import_object(path)
    return check_models([config.model.name, *settings.teachers, *config.local_frozen_models], config.seq_len, offline)


async def main(config: RLConfig, monitor: Monitor, stop: Stop) -> None:
    from ramet.launch.local_model import local_model  # brings in torch, which a dry run does without

    run, settings = monitor.run, config.orchestrator
    checkpoint, state = latest_checkpoint(run.path)
    sources, held_out = _train_sources(config, run.log_stem), eval_sources(settings.eval, config.seed, run.log_stem)
    async with AsyncExitStack() as stack:
        await stop.unless_stopped(stack.enter_async_context(started([*sources, *held_out])))
        monitor.doing(f"loading {config.model.name}")
        model = await stack.enter_async_context(local_model(config, checkpoint))
        monitor.use_vocabulary(model.renderer.decode)

        cast = Cast(config, stack, settings.concurrency, model.device, lockstep=config.deterministic)
        teachers = {name: _check_teacher(await cast.frozen(name), model) for name in settings.teachers}
        policies = dict.fromkeys([*sources, *held_out], cast.speaker(model))
        for source in sources:
            if isinstance(algo := settings.algorithms[source.name], SFTDistillationConfig):
                policies[source] = cast.speaker(teachers[algo.teacher.name], rendered_as=model)
        player = await cast.player(policies, settings.tasks_per_minute)

        # Sources with the same settings share an algorithm, whose means are then over all of their groups.
        distinct = {
            repr(algo): build_algorithm(algo, model, model.renderer, teachers) for algo in settings.algorithms.values()
        }
        algorithms = {name: distinct[repr(algo)] for name, algo in settings.algorithms.items()}
        mixture = Mixture(dict(zip(sources, settings.train.source, strict=True)), config.epoch_limit)
        orchestrator = Orchestrator(
            settings, config.max_steps, mixture, algorithms, player, model.sampler, model, monitor
        )
        await stack.enter_async_context(aclosing(orchestrator))
        measurements: list[Measurement] = []
        if settings.eval:
            measurements.append(Evaluator(held_out, settings.eval.interval, player, monitor))

        loop = TrainingLoop(config, orchestrator, measurements, model.save, monitor, stop)
        await loop.restore(state)
        model.plan(orchestrator.total_steps)
        await model.sampler.publish(orchestrator.version)
        await loop.run()
        for source in sources:
            player.health[source].check_ever_worked()
        monitor.doing("exporting")
        await model.export(run.path / "model")
    monitor.summarise(run.path / "model")


def _train_sources(config: RLConfig, logs: Path) -> list[Source]:
    settings = config.orchestrator
    return [
        Source("train", own, own.group_size or settings.group_size, config.seed, logs) for own in settings.train.source
    ]


def _check_teacher(teacher: "LocalModel", policy: "LocalModel") -> "LocalModel":
    if teacher.renderer.tokenizer.get_vocab() != policy.renderer.tokenizer.get_vocab():
        raise UserError(
            f"The teacher {teacher.name} has another vocabulary than the policy, so it cannot share tokens."
        )
    return teacher
