"""The one trainer. Objectives differ only in the samples that they give it."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ramet.errors import RunError
from ramet.model import tensor_store
from ramet.model.language_model import LanguageModel
from ramet.model.load import checkpoint_weights
from ramet.records import Metrics, Sample, StepResult
from ramet.train.config import IPOConfig, Objective, TrainerConfig, TrainingOptions
from ramet.train.forest import Forest, pack
from ramet.train.forward import score_forest, token_budget
from ramet.train.grad_norm import clip_gradient
from ramet.train.losses import build_rl_loss
from ramet.train.optimizers import build_optimizer
from ramet.train.schedule import learning_rate
from ramet.train.step_loss import StepLoss, policy_members

logger = logging.getLogger(__name__)

MAX_NON_FINITE_STREAK = 10


class ForestTrainer:
    def __init__(self, model: LanguageModel, config: TrainingOptions, objective: Objective = "rl") -> None:
        self.model, self.config = model, config
        self.parameters = {name: weight for name, weight in model.stock.named_parameters() if weight.requires_grad}
        self.optimizer = build_optimizer(config.optim, objective, model)
        self.total_steps: int | None = None
        """The run's last step. A schedule that decays needs it before the first."""
        self._peak_lr = config.optim.lr_for(objective)
        self._rl_loss = build_rl_loss(config.loss if isinstance(config, TrainerConfig) else IPOConfig())
        self._budget = token_budget(config.micro_batch_tokens, model.device)
        self._non_finite_streak = 0

    def step(self, step: int, samples: Sequence[Sample]) -> StepResult:
        lr = learning_rate(self.config.scheduler, self._peak_lr, step, self.total_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        metrics = self.backward(samples) | {"optim/lr": lr}
        norm = metrics["optim/grad_norm"] = clip_gradient(self.parameters.values(), self.config.optim.max_norm)
        metrics["optim/skipped"] = int(not math.isfinite(norm))
        updated = math.isfinite(norm) and metrics["tokens/trained"] > 0
        if updated:
            self.optimizer.step()
            self._non_finite_streak = 0
        self.optimizer.zero_grad()
        if not math.isfinite(norm):
            self._count_non_finite(step)
        return StepResult(metrics, updated)

    def backward(self, samples: Sequence[Sample]) -> Metrics:
        """Add the gradient of the samples' loss to the parameters."""
        loss = StepLoss(self._rl_loss, samples)
        computed, entropies, log_ratios = 0, [], []
        for forest in self._forests(loss.samples):
            scores = score_forest(self.model, forest, loss.on(forest.targets, self.model.device))
            scores.loss.backward()
            computed += len(forest.tokens)
            entropies.append(scores.entropies.cpu().numpy())
            if (sampled := policy_members(forest.targets)).any():
                log_ratios.append((scores.logprobs.cpu().double().numpy() - forest.targets["logprob"])[sampled])
        metrics: Metrics = {
            "tokens/flat": sum(len(sample.token_ids) for sample in samples),
            "tokens/computed": computed,
            "tokens/trained": loss.trained_tokens,
        }
        if entropies:
            metrics["entropy/mean"] = float(np.concatenate(entropies).mean())
        if log_ratios:
            log_ratio = np.concatenate(log_ratios)
            metrics["mismatch_kl/mean"] = float((np.expm1(log_ratio) - log_ratio).mean())
        return metrics | loss.metrics()

    def save(self, checkpoint: Path) -> None:
        tensor_store.save(checkpoint, checkpoint_weights(self.model) | self._optimizer_tensors())

    def load(self, checkpoint: Path) -> None:
        """Weights and optimizer state. The optimizer's settings stay those of the config."""
        for key, (shape, dtype) in tensor_store.shapes(checkpoint).items():
            if key.startswith("optim."):
                name, _, slot = key.removeprefix("optim.").rpartition(".")
                parameter = self.parameters[name]
                self.optimizer.state[parameter][slot] = torch.empty(shape, dtype=dtype, device=parameter.device)
        tensor_store.load_into(checkpoint, checkpoint_weights(self.model) | self._optimizer_tensors())

    def _forests(self, samples: Sequence[Sample]) -> list[Forest]:
        forests = pack(samples, self._budget)
        if len(forests) > 1 and self.config.micro_batch_tokens == "auto":
            # Every forest but the first shares the memory with the gradient.
            return pack(samples, int(0.7 * self._budget))
        return forests

    def _optimizer_tensors(self) -> dict[str, Tensor]:
        return {
            f"optim.{name}.{slot}": tensor
            for name, parameter in self.parameters.items()
            for slot, tensor in self.optimizer.state.get(parameter, {}).items()
        }

    def _count_non_finite(self, step: int) -> None:
        self._non_finite_streak += 1
        if self._non_finite_streak >= MAX_NON_FINITE_STREAK:
            raise RunError(f"The gradient was not finite at {MAX_NON_FINITE_STREAK} steps in a row, up to step {step}.")
        logger.warning("Step %d is skipped: its gradient is not finite.", step)
