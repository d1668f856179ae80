"""The recipe of `ramet rl`: reinforcement learning on the episodes of the user's environments.

`RLRecipe.step` is the whole algorithm. `main` builds its parts, and hands it to the training loop.
"""

import logging
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ramet.algorithms.config import CustomAlgorithmConfig, SFTDistillationConfig
from ramet.algorithms.per_source import PerSourceAlgorithm
from ramet.config.schemas import RLConfig
from ramet.orchestrate.evaluation import OnlineEvaluator, eval_sources
from ramet.orchestrate.mixture import Mixture
from ramet.orchestrate.overlap import hold_out_eval_tasks
from ramet.orchestrate.rollout_buffer import RolloutBuffer
from ramet.orchestrate.rollout_runner import RolloutRunner
from ramet.orchestrate.source import Source, running_sources
from ramet.orchestrate.train_metrics import explain_no_signal
from ramet.recipes.loop import Measurement, ResumePoint, StepResult, TrainingLoop, open_session
from ramet.recipes.preflight import check_sources, check_template_tokens, check_training_deployment
from ramet.recipes.prompt_check import check_prompts, check_sample_of_prompts
from ramet.recipes.supervision import RunContext
from ramet.records import Group, Metrics
from ramet.runtime.batches import TokenLoss
from ramet.runtime.model_registry import ModelRegistry
from ramet.runtime.preflight import check_models
from ramet.system.user_code import import_object
from ramet.train.schedule import Schedule

if TYPE_CHECKING:
    from ramet.runtime.async_session import AsyncSession

logger = logging.getLogger(__name__)

HIGH_MISMATCH_KL = 0.1
FIRST_WARNING_AT = 3
WARNING_INTERVAL = 25
"""A problem is explained once it has lasted `FIRST_WARNING_AT` steps in a row, and again at this interval."""


class RLRecipe:
    """Trains a session on batches of rollouts. The buffer keeps sampling the next batches while a step trains."""

    def __init__(
        self,
        config: RLConfig,
        context: RunContext,
        session: "AsyncSession",
        buffer: RolloutBuffer,
        algorithm: PerSourceAlgorithm,
    ) -> None:
        self._config = config
        self._monitor = context.monitor
        self._stop = context.stop
        self._session = session
        self._buffer = buffer
        self._algorithm = algorithm
        self._loss = TokenLoss(config.trainer.loss)
        self._warnings = _LearningWarnings()

    async def step(self, step: int) -> StepResult | None:
        """Train on the next batch of rollouts. Return None if the tasks have run out."""
        self._monitor.set_activity(f"sampling for step {step}")
        groups = await self._stop.unless_stopped(self._buffer.next_batch(step))
        if not groups:
            return None

        self._monitor.set_activity(f"training step {step}")
        samples = await self._algorithm.samples(groups)
        metrics = self._buffer.batch_metrics(self._session.version)
        metrics |= await self._session.forward_backward(samples, self._loss.averaged_over(samples))
        metrics |= await self._session.optim_step(self._schedule(step))

        self._algorithm.finish_batch()
        metrics |= self._buffer.finish_batch()
        self._warnings.check(step, groups, metrics)
        return StepResult(metrics, groups)

    @property
    def total_steps(self) -> int | None:
        return self._buffer.total_steps

    async def start(self, state: dict[str, Any] | None) -> None:
        if state:
            self._algorithm.restore(state["algorithms"])
            await self._buffer.restore(state)
        self._schedule = Schedule(self._config.trainer.scheduler, self._session.lr, self.total_steps)

    def state(self) -> dict[str, Any]:
        return {"version": self._session.version, "algorithms": self._algorithm.saved_state} | self._buffer.state()


async def main(config: RLConfig, context: RunContext) -> None:
    """Start the environments and the session, train, and export the model."""
    monitor = context.monitor
    stop = context.stop
    settings = config.orchestrator
    resume = ResumePoint(context)
    sources = train_sources(config, monitor.run.log_stem)
    held_out = eval_sources(settings.eval, config.seed, monitor.run.log_stem)
    all_sources = [*sources, *held_out]

    async with AsyncExitStack() as stack:
        await stop.unless_stopped(stack.enter_async_context(running_sources(all_sources)))
        held_out_tasks = await stop.unless_stopped(hold_out_eval_tasks(all_sources))
        session = await open_session(config, context, resume, stack)
        if resume.checkpoint is None:
            await stop.unless_stopped(check_prompts(config, all_sources, session.renderer, monitor))

        registry = ModelRegistry(config, stack, settings.concurrency, session, lockstep=config.deterministic)
        algorithm = await _build_algorithm(config, registry, session)
        runner = await build_rollout_runner(config, registry, session, all_sources)
        monitor.add_component(runner)
        source_configs = dict(zip(sources, settings.train.source, strict=True))
        mixture = Mixture(source_configs, config.epoch_limit, settings.train.stopping_strategy, held_out_tasks)
        buffer = RolloutBuffer(settings, config.max_steps, mixture, runner, session.sampler)
        await stack.enter_async_context(aclosing(buffer))

        measurements: list[Measurement] = []
        if settings.eval:
            measurements.append(OnlineEvaluator(held_out, settings.eval.interval, runner, session.sampler, monitor))
        recipe = RLRecipe(config, context, session, buffer, algorithm)
        loop = TrainingLoop(config, context, session, recipe, measurements)
        await loop.run(resume)
        for source in sources:
            runner.health[source].check_ever_worked()
        await loop.export()

    monitor.print_summary(monitor.run.path / "model")
    runner.check_errors()  # The model has been saved by now, so a failure here loses nothing.


def check(config: RLConfig, offline: bool, thorough: bool) -> list[str]:
    """Refuse a config that cannot run, and return the checks that were skipped. See `launch.Command`."""
    settings = config.orchestrator

    def build_sources(log_stem: Path) -> list[Source]:
        return [*train_sources(config, log_stem), *eval_sources(settings.eval, config.seed, log_stem)]

    skipped = check_training_deployment(config)
    if thorough:
        skipped += check_sources(build_sources, offline)
    for algorithm in settings.algorithms.values():
        if isinstance(algorithm, CustomAlgorithmConfig):
            import_object(algorithm.import_path)
    TokenLoss(config.trainer.loss)  # This imports a custom loss, and checks its signature.
    for teacher in settings.teachers.values():
        if teacher.base_url:
            teacher.credentials()  # This raises if the variable with the key is not set.
            skipped.append(f"that the teacher {teacher.name} answers")

    names = [config.model.name, *settings.local_teachers, *config.local_frozen_models]
    skipped = check_models(names, config.seq_len, offline) + skipped
    if not offline:
        check_template_tokens(config)
    if thorough:
        skipped += check_sample_of_prompts(config, offline)
    return skipped


def train_sources(config: RLConfig, log_stem: Path) -> list[Source]:
    """Return the config's training sources, which have not been started yet."""
    settings = config.orchestrator
    return [
        Source("train", source, source.group_size or settings.group_size, config.seed, log_stem)
        for source in settings.train.source
    ]


async def build_rollout_runner(
    config: RLConfig, registry: ModelRegistry, session: "AsyncSession", sources: list[Source]
) -> RolloutRunner:
    """Return the runner of these sources. The policy samples for all, except where it imitates a teacher's episodes."""
    settings = config.orchestrator
    clients = dict.fromkeys(sources, await registry.policy_client(session))
    for source in sources:
        algorithm = settings.algorithms[source.name] if source.kind == "train" else None
        if isinstance(algorithm, SFTDistillationConfig):
            teacher = await registry.teacher(algorithm.teacher, session.renderer)
            clients[source] = registry.chat_client(algorithm.teacher.name, session.renderer, teacher.sampler)
    return await registry.rollout_runner(clients, settings.tasks_per_minute)


async def _build_algorithm(config: RLConfig, registry: ModelRegistry, session: "AsyncSession") -> PerSourceAlgorithm:
    teachers = {}
    for name, teacher_config in config.orchestrator.teachers.items():
        teacher = await registry.teacher(teacher_config, session.renderer)
        teachers[name] = teacher.scorer
    return PerSourceAlgorithm(config.orchestrator.algorithms, session, session.renderer, teachers)


class _LearningWarnings:
    """Warns when steps learn nothing, or when the sampler and the trainer disagree for long."""

    def __init__(self) -> None:
        self._steps_without_signal = 0
        self._steps_with_mismatch = 0

    def check(self, step: int, groups: list[Group], metrics: Metrics) -> None:
        self._steps_without_signal = 0 if metrics["tokens/trained"] else self._steps_without_signal + 1
        if self._steps_without_signal % WARNING_INTERVAL == FIRST_WARNING_AT:
            reason = explain_no_signal(groups)
            logger.warning("%d steps in a row have had no signal: %s.", self._steps_without_signal, reason)
        elif self._steps_without_signal:
            logger.warning("Step %d had no signal, and updated nothing.", step)

        is_mismatched = metrics.get("mismatch_kl/mean", 0.0) > HIGH_MISMATCH_KL
        self._steps_with_mismatch = self._steps_with_mismatch + 1 if is_mismatched else 0
        if self._steps_with_mismatch % WARNING_INTERVAL == FIRST_WARNING_AT:
            logger.warning(
                "mismatch_kl has been above %g for %d steps. The sampler may not have the trainer's weights, "
                "or they move too far within max_off_policy_steps.",
                HIGH_MISMATCH_KL,
                self._steps_with_mismatch,
            )
