"""The trainer of one rank. It accumulates gradients, and steps the optimizer.

It does not know what it is training for: RL, SFT and a user's own loop differ only in the samples and the loss.
A session drives one trainer on each rank. All ranks make each call together, and all get the same metrics back.
"""

import math
import time
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from ramet.errors import RunError
from ramet.model import tensor_store
from ramet.model.language_model import LanguageModel
from ramet.model.named_weights import checkpoint_weights
from ramet.records import Metrics
from ramet.train.config import OptimizerConfig
from ramet.train.forward import score_forest
from ramet.train.loss_parts import LossSpec
from ramet.train.losses import BatchLoss
from ramet.train.metrics import ExpertLoad, TokenStatistics, Utilisation
from ramet.train.micro_batches import RankBatch
from ramet.train.updater import Updater, clip_gradient


class OptimResult(NamedTuple):
    """What an optimizer step did."""

    metrics: Metrics
    updated: bool
    """False if the weights are as they were, because no token was trained or the gradient was not finite."""


class ForestTrainer:
    """Trains a model on batches that have been packed into forests."""

    def __init__(self, model: LanguageModel, optim: OptimizerConfig, offload: bool = False) -> None:
        """With `offload`, the optimizer's state is kept in the host's memory."""
        self.model = model
        self.updater = Updater(model, optim, offload)
        self._max_norm = optim.max_norm
        self._utilisation = Utilisation(model)
        self._has_gradient = False
        self._is_half_loaded = False
        self._shards: dict[str, Tensor] | None = None
        """This rank's part of each weight. A pass that fails can leave the model showing gathered weights instead."""

    def forward_backward(self, batch: RankBatch, spec: LossSpec) -> Metrics:
        """Add the gradient of the batch's loss to the gradient so far, and return the batch's metrics.

        If this fails, part of the batch may have been added already, so the whole gradient is discarded.
        """
        try:
            metrics = self._run_passes(batch, spec)
        except BaseException:
            self.zero_grad()
            raise
        self._has_gradient |= batch.rounds > 0
        if self._shards is None and self._has_gradient and self.model.mesh.dims.ranks > 1:
            self._shards = checkpoint_weights(self.model)  # FSDP has now settled where they lie.
        return metrics

    def optim_step(self, lr: float) -> OptimResult:
        """Clip the gradient, update the weights, and clear the gradient. A gradient that is not finite is skipped."""
        try:
            norm = clip_gradient(list(self.updater.gradients().values()), self._max_norm, self.model.mesh)
            is_finite = math.isfinite(norm)
            updated = is_finite and self._has_gradient
            if updated:
                self.updater.step(lr)
        finally:
            self.zero_grad()
        return OptimResult({"optim/lr": lr, "optim/grad_norm": norm, "optim/skipped": int(not is_finite)}, updated)

    def zero_grad(self) -> None:
        self.updater.clear_gradients()
        self._has_gradient = False

    def check_weights_are_whole(self) -> None:
        """Refuse to hand out weights that a failed update or load has changed only in part."""
        if self._is_half_loaded:
            raise RunError("A checkpoint failed to load, so the weights are those of no step. Load one again.")
        if self.updater.is_half_done:
            raise RunError("The optimizer failed during its update, so the weights are those of no step.")

    def tensors(self) -> dict[str, Tensor]:
        """Return the weights and the optimizer's state under their keys in a checkpoint. They are not copies."""
        self.check_weights_are_whole()
        weights = self._shards or checkpoint_weights(self.model)
        return weights | self.updater.state()

    def load(self, checkpoint: Path) -> None:
        """Replace the weights and the optimizer's state, and clear the gradient. Any number of ranks may have saved."""
        self.zero_grad()
        self._is_half_loaded = True
        tensor_store.load_into(checkpoint, checkpoint_weights(self.model))
        self.updater.load(checkpoint)
        self._is_half_loaded = False
        self.updater.is_half_done = False

    def _run_passes(self, batch: RankBatch, spec: LossSpec) -> Metrics:
        mesh = self.model.mesh
        loss = BatchLoss(spec, defer_errors=mesh.dims.ranks > 1)
        statistics = TokenStatistics()
        expert_load = ExpertLoad(self.model)

        started = time.perf_counter()
        for forest in batch.micro_batches(mesh):
            chunk_loss = loss.for_targets(forest.targets, self.model.device)
            scores = score_forest(self.model, forest, chunk_loss, batch.has_images)
            expert_load.add(forest)
            scores.loss.backward()
            statistics.add(forest.targets, scores)
        seconds = time.perf_counter() - started

        # The ranks of a context-parallel group share their forests, so only the first of them counts the work.
        flops = self._utilisation.flops(batch.forests) if mesh.cp_rank == 0 else 0.0
        results = mesh.all_gather_object(_RankResult(loss.metrics(), statistics, flops, loss.failure))

        metrics = dict(batch.token_counts)
        for result in results:
            if result.failure:
                raise result.failure
            for key, value in result.losses.items():
                metrics[key] = metrics.get(key, 0.0) + value
        metrics |= TokenStatistics.means([result.statistics for result in results])
        metrics |= expert_load.metrics()
        total_flops = sum(result.flops for result in results)
        return metrics | self._utilisation.metrics(total_flops, metrics["tokens/computed"], seconds)


class _RankResult(NamedTuple):
    """What one rank tells the others after its passes."""

    losses: Metrics
    statistics: TokenStatistics
    flops: float
    failure: Exception | None
