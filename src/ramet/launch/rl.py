"""`ramet rl`: putting the parts together."""

from contextlib import AsyncExitStack, aclosing
from pathlib import Path

from ramet.algorithms.build import build_algorithm
from ramet.algorithms.config import OPDConfig, SFTDistillationConfig
from ramet.errors import UserError
from ramet.launch.config import RLConfig
from ramet.launch.loop import Measurement, TrainingLoop
from ramet.launch.preflight import check_model, check_sources
from ramet.launch.stopping import Stop
from ramet.monitor.checkpoints import latest_checkpoint
from ramet.monitor.monitor import Monitor
from ramet.orchestrate.dispatch import Dispatcher
from ramet.orchestrate.evaluate import Evaluator, eval_sources
from ramet.orchestrate.mixture import Mixture
from ramet.orchestrate.orchestrator import Orchestrator
from ramet.orchestrate.player import Player
from ramet.orchestrate.source import Source, started
from ramet.user_code import import_object


def check(config: RLConfig, offline: bool, thorough: bool) -> list[str]:
    if thorough:
        check_sources(lambda logs: [*_train_ratios(config, logs), *_eval_sources(config, logs)])
    for part in (config.orchestrator.algo, config.trainer.loss):
        if path := getattr(part, "import_path", None):
            import_object(path)
    names = [config.model.name, *_teacher_names(config)]
    return [skipped for name in names for skipped in check_model(name, config.seq_len, offline)]


async def main(config: RLConfig, monitor: Monitor, stop: Stop) -> None:
    from ramet.launch.local_model import frozen_model, local_model  # brings in torch, which a dry run does without

    run, settings = monitor.run, config.orchestrator
    checkpoint, state = latest_checkpoint(run.path)
    mixture = Mixture(_train_ratios(config, run.log_stem), config.epoch_limit)
    held_out = _eval_sources(config, run.log_stem)
    async with AsyncExitStack() as stack:
        await stack.enter_async_context(started([*mixture.sources, *held_out]))
        monitor.doing(f"loading {config.model.name}")
        model = await stack.enter_async_context(local_model(config, checkpoint))
        model.renderer.require_template()
        monitor.use_vocabulary(model.renderer.decode)
        teachers = {}
        for name in _teacher_names(config):
            teachers[name] = await stack.enter_async_context(frozen_model(model.device, config, name))
            if teachers[name].renderer.tokenizer.get_vocab() != model.renderer.tokenizer.get_vocab():
                raise UserError(
                    f"The teacher {name} has another vocabulary than the policy, so it cannot share tokens."
                )
        samplers = dict.fromkeys([*mixture.sources, *held_out], model.sampler)
        if isinstance(settings.algo, SFTDistillationConfig):
            samplers |= dict.fromkeys(mixture.sources, teachers[settings.algo.teacher.name].sampler)
            await teachers[settings.algo.teacher.name].sampler.resume()

        dispatcher = Dispatcher(settings.concurrency.max_inflight, lockstep=config.deterministic)
        player = await stack.enter_async_context(aclosing(Player(dispatcher, model.renderer, config.seq_len, samplers)))
        algorithm = build_algorithm(settings.algo, model, model.renderer, teachers)
        orchestrator = Orchestrator(
            settings, config.max_steps, mixture, algorithm, player, model.sampler, model, monitor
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
        for source in mixture.sources:
            player.health(source).check_ever_worked()
        monitor.doing("exporting")
        await model.export(run.path / "model")
    monitor.summarise(run.path / "model")


def _teacher_names(config: RLConfig) -> list[str]:
    algo = config.orchestrator.algo
    return [algo.teacher.name] if isinstance(algo, OPDConfig | SFTDistillationConfig) else []


def _train_ratios(config: RLConfig, logs: Path) -> dict[Source, float]:
    settings = config.orchestrator
    return {Source("train", c, settings.group_size, config.seed, logs): c.ratio for c in settings.train.source}


def _eval_sources(config: RLConfig, logs: Path) -> list[Source]:
    return eval_sources(config.orchestrator.eval, config.seed, logs)
