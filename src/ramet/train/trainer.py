"""The one trainer. Objectives differ only in the samples that they give it.

On several ranks, each makes every call with the same arguments and gets the same result.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor

from ramet.errors import RunError, UserError
from ramet.model import tensor_store
from ramet.model.language_model import LanguageModel
from ramet.model.named_weights import checkpoint_weights
from ramet.records import Metrics, Sample, StepResult
from ramet.train.config import IPOConfig, Objective, TrainerConfig, TrainingOptions
from ramet.train.forward import score_forest
from ramet.train.losses import Losses, RLLoss, build_rl_loss
from ramet.train.metrics import ExpertLoad, Utilisation
from ramet.train.micro_batches import forests_for, own_forests, token_count
from ramet.train.schedule import learning_rate
from ramet.train.step_loss import StepLoss, policy_members
from ramet.train.updater import Updater, clip_gradient

logger = logging.getLogger(__name__)

MAX_NON_FINITE_STREAK = 10


class _DeferringLoss:
    """Holds back an error of the user's loss until the pass ends, since the other ranks wait for this one in it."""

    def __init__(self, loss: RLLoss) -> None:
        self._loss = loss
        self.failure: UserError | None = None

    def __call__(self, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> Losses:
        if self.failure is None:
            try:
                return self._loss(logprobs, sampler_logprobs, advantages)
            except UserError as error:
                self.failure = UserError(str(error))
        return logprobs * 0, None


class ForestTrainer:
    def __init__(
        self, model: LanguageModel, config: TrainingOptions, objective: Objective = "rl", offload: bool = False
    ) -> None:
        self.model, self.config = model, config
        self.updater = Updater(model, config.optim, objective, offload)
        self.parameters, self.optimizer = self.updater.parameters, self.updater.optimizer
        self.total_steps: int | None = None
        """The run's last step. A schedule that decays needs it before the first."""
        self.budget = config.micro_batch_tokens
        self._peak_lr = config.optim.lr_for(objective)
        self._rl_loss = build_rl_loss(config.loss if isinstance(config, TrainerConfig) else IPOConfig())
        self._utilisation, self._speed = Utilisation(model), Metrics()
        self._non_finite_streak = 0
        self._shards: dict[str, Tensor] | None = None
        """This rank's weights, once FSDP has settled them. During a pass, the model shows gathered ones instead."""

    def step(self, step: int, samples: Sequence[Sample]) -> StepResult:
        """If this raises, `tensors` are still those of the step before, or it refuses to give them."""
        lr = learning_rate(self.config.scheduler, self._peak_lr, step, self.total_steps)
        try:
            metrics = self.backward(samples)
            norm = clip_gradient(list(self.updater.gradients().values()), self.config.optim.max_norm, self.model.mesh)
            metrics |= {"optim/lr": lr, "optim/grad_norm": norm, "optim/skipped": int(not math.isfinite(norm))}
            updated = math.isfinite(norm) and metrics["tokens/trained"] > 0
            if updated:
                self.updater.step(lr)
                self._non_finite_streak = 0
        finally:
            self.updater.clear_gradients()
        if self._shards is None and self.model.mesh.dims.ranks > 1:
            self._shards = checkpoint_weights(self.model)
        if not math.isfinite(norm):
            self._count_non_finite(step)
        return StepResult(metrics, updated, self._speed)

    def backward(self, samples: Sequence[Sample]) -> Metrics:
        """Add the gradient of the samples' loss to the parameters."""
        mesh = self.model.mesh
        rl_loss = _DeferringLoss(self._rl_loss)
        loss = StepLoss(rl_loss if mesh.dims.ranks > 1 else self._rl_loss, samples)
        load = ExpertLoad(self.model)
        started, forests = time.perf_counter(), forests_for(self.model, loss.samples, self.budget)
        has_images = any(forest.has_images for forest in forests)
        sums: Metrics = defaultdict(float)
        for forest in own_forests(forests, mesh):
            scores = score_forest(self.model, forest, loss.on(forest.targets, self.model.device), has_images)
            load.add(forest)
            scores.loss.backward()
            log_ratios = (scores.logprobs.cpu().double().numpy() - forest.targets["logprob"])[
                policy_members(forest.targets)
            ]
            sums["entropy/mean"] += float(scores.entropies.sum()) / loss.scored_tokens
            if loss.sampled_tokens:
                sums["mismatch_kl/mean"] += float((np.expm1(log_ratios) - log_ratios).sum()) / loss.sampled_tokens
        self._speed = self._utilisation.metrics(forests, time.perf_counter() - started)
        metrics: Metrics = defaultdict(float)
        for of_rank, failure in mesh.all_gather_object((dict(sums) | loss.metrics(), rl_loss.failure)):
            if failure:
                raise failure
            for key, value in of_rank.items():
                metrics[key] += value
        return {
            "tokens/flat": sum(len(sample.token_ids) for sample in samples),
            "tokens/computed": token_count(forests),
            "tokens/trained": loss.trained_tokens,
            **metrics,
            **load.metrics(),
        }

    def tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds. They are the live ones."""
        if self.updater.is_half_done:
            raise RunError("The optimizer failed during its update, so the weights are those of no step.")
        return (self._shards or checkpoint_weights(self.model)) | self.updater.state()

    def load(self, checkpoint: Path) -> None:
        """Weights and optimizer state, whatever layout wrote them. The optimizer's settings stay the config's."""
        tensor_store.load_into(checkpoint, checkpoint_weights(self.model))
        self.updater.load(checkpoint)

    def _count_non_finite(self, step: int) -> None:
        self._non_finite_streak += 1
        if self._non_finite_streak >= MAX_NON_FINITE_STREAK:
            raise RunError(f"The gradient was not finite at {MAX_NON_FINITE_STREAK} steps in a row, up to step {step}.")
        logger.warning("Step %d is skipped: its gradient is not finite.", step)
