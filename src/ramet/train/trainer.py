"""The one trainer. Objectives differ only in the samples that they give it."""

import logging
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ramet.errors import RunError
from ramet.model import tensor_store
from ramet.model.language_model import LanguageModel
from ramet.model.load import weights
from ramet.records import Metrics, Sample, StepResult
from ramet.train.config import TrainerConfig
from ramet.train.forest import pack
from ramet.train.forward import score_forest
from ramet.train.grad_norm import clip_gradient
from ramet.train.losses import StepLoss, has_signal
from ramet.train.optimizers import build_optimizer

logger = logging.getLogger(__name__)

MAX_NON_FINITE_STREAK = 10


class ForestTrainer:
    def __init__(self, model: LanguageModel, config: TrainerConfig) -> None:
        self.model, self.config = model, config
        self.parameters = {name: weight for name, weight in model.stock.named_parameters() if weight.requires_grad}
        self.optimizer = build_optimizer(config.optim, self.parameters)
        default_budget = 1280 if model.device.type == "cpu" else 8192
        self._budget = default_budget if config.micro_batch_tokens == "auto" else config.micro_batch_tokens
        self._non_finite_streak = 0

    def step(self, step: int, samples: Sequence[Sample]) -> StepResult:
        metrics = self.backward(samples)
        metrics["optim/lr"] = self.config.optim.lr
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
        flat_tokens = sum(len(sample.token_ids) for sample in samples)
        samples = [replace(sample, targets=sample.targets[has_signal(sample.targets)]) for sample in samples]
        loss = StepLoss(self.config.loss, samples)
        sums: Metrics = defaultdict(int)
        for forest in pack(samples, self._budget):
            scores = score_forest(self.model, forest, loss.on(forest.targets, self.model.device))
            scores.loss.backward()
            log_ratios = scores.logprobs.cpu().numpy().astype(np.float64) - forest.targets["logprob"]
            sums["loss"] += scores.loss.item()
            sums["entropy"] += scores.entropies.sum().item()
            sums["mismatch"] += float((np.expm1(log_ratios) - log_ratios).sum())
            sums["computed"] += len(forest.tokens)
            sums["trained"] += len(forest.targets)
        metrics: Metrics = {
            "tokens/flat": flat_tokens,
            "tokens/computed": sums["computed"],
            "tokens/trained": sums["trained"],
            "loss/mean": sums["loss"],
        }
        if count := sums["trained"]:
            metrics |= {"entropy/mean": sums["entropy"] / count, "mismatch_kl/mean": sums["mismatch"] / count}
        return metrics

    def save(self, checkpoint: Path) -> None:
        tensor_store.save(checkpoint, weights(self.model.stock) | self._optimizer_tensors())

    def load(self, checkpoint: Path) -> None:
        """Weights and optimizer state. The optimizer's settings stay those of the config."""
        for key, (shape, dtype) in tensor_store.shapes(checkpoint).items():
            if key.startswith("optim."):
                name, _, slot = key.removeprefix("optim.").rpartition(".")
                parameter = self.parameters[name]
                self.optimizer.state[parameter][slot] = torch.empty(shape, dtype=dtype, device=parameter.device)
        tensor_store.load_into(checkpoint, weights(self.model.stock) | self._optimizer_tensors())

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
