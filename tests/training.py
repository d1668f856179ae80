"""A trainer that takes whole steps on samples, for tests of the model and the trainer that need no session."""

from dataclasses import dataclass

from ramet.config.schemas import RL_OPTIMIZER_DEFAULTS, SFT_OPTIMIZER_DEFAULTS
from ramet.runtime.tokenizer import load_renderer
from ramet.runtime.worker import WorkerSpec, load_language_model
from ramet.train.config import IPOConfig
from ramet.train.loss_parts import LossSpec, count_members
from ramet.train.micro_batches import Packer
from ramet.train.schedule import Schedule
from ramet.train.trainer import ForestTrainer


@dataclass
class Step:
    metrics: dict
    updated: bool


class StepTrainer(ForestTrainer):
    """Packs, averages and schedules as the recipes do. On several ranks, all make each call together."""

    def __init__(self, model, config, recipe="rl", offload=False):
        defaults = RL_OPTIMIZER_DEFAULTS if recipe == "rl" else SFT_OPTIMIZER_DEFAULTS
        self.optim = config.optim.with_defaults(**defaults)
        super().__init__(model, self.optim, offload)
        self.config = config
        self.parameters = self.updater.parameters
        self.optimizer = self.updater.optimizer
        self.total_steps = None

    def backward(self, samples):
        """Add the gradient of the samples' mean loss, and return the metrics that do not depend on timing."""
        batches = Packer.for_model(self.model, self.config.micro_batch_tokens).for_training(samples)
        loss = LossSpec(getattr(self.config, "loss", IPOConfig()), count_members(samples))
        metrics = self.forward_backward(batches[self.model.mesh.rank], loss)
        metrics["loss/mean"] = metrics.pop("loss")
        return {key: value for key, value in metrics.items() if not key.startswith("perf/")}

    def step(self, step, samples):
        lr = Schedule(self.config.scheduler, self.optim.lr, self.total_steps)(step)
        metrics = self.backward(samples)
        result = self.optim_step(lr)
        return Step(metrics | result.metrics, result.updated)


def trainer_of_run(device, config, folder):
    """Load the model as a run of this config would, whole or as this rank's shard, and return its trainer."""
    renderer = load_renderer(config.model.name, folder, config.renderer)
    model = load_language_model(device, WorkerSpec.for_training(config.session_config(), folder, renderer))
    return StepTrainer(model, config.training, config.command, config.training_model.optim_cpu_offload)
