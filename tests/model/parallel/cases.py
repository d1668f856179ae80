"""A short piece of training that runs by the same code in one process and on every rank of several.

A test describes the training as a `Case`, runs it with the fixture `run_on`, and compares what the ranks observed.
"""

from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch
from zlib import crc32

import numpy as np
import torch

from ramet.config.loader import load_dict
from ramet.config.schemas import RLConfig, SFTConfig
from ramet.model.hf import export, load
from ramet.model.named_weights import full_weights
from ramet.model.parallel.mesh import gather_full, to_local
from ramet.train.checkpoint_writer import CheckpointWriter, merge_checksums
from ramet.train.forward import score_samples
from tests import tiny
from tests.samples import random_samples
from tests.training import StepTrainer, trainer_of_run

MICRO_BATCH_TOKENS = 40


@dataclass
class Case:
    """What to train, and what to do before and after."""

    folder: Path
    recipe: str = "sft"
    layout: dict = field(default_factory=dict)
    """Options of the model that apply only on several ranks."""
    model: dict = field(default_factory=dict)
    """Options of the model that always apply."""
    optim: dict = field(default_factory=dict)
    batches: list = field(default_factory=list)
    """The samples of each step."""
    validate: bool = False
    """Whether to score samples without a gradient before each step, and after the last."""
    keep_adapter: bool = False
    """Whether to leave the adapter's values as they were loaded."""
    resume: Path | None = None
    save: Path | None = None
    export: Path | None = None
    nan_rank: int | None = None
    """The rank whose activations are made NaN."""
    compute_dtype: torch.dtype = torch.float32
    """The compute dtype on the ranks. A single process always computes in fp32."""

    def config(self, ranks):
        """Return the config of a run that trains this case on this many ranks."""
        model = self.model | (self.layout if ranks > 1 else {})
        training = {"micro_batch_tokens": MICRO_BATCH_TOKENS, "optim": {"lr": 1e-2} | self.optim}
        top = {"deployment": {"num_train_devices": ranks}, "model": {"name": str(self.folder)}}
        if self.recipe == "sft":
            return load_dict(SFTConfig, top | training | {"model": top["model"] | model, "data": {"type": "fake"}})
        orchestrator = {"train": {"source": [{"name": "recorded", "env": {"id": "none:none"}}]}}
        return load_dict(RLConfig, top | {"trainer": training | {"model": model}, "orchestrator": orchestrator})


def batch(recipe, seed=0, **shape):
    """Return random samples that have only this recipe's loss."""
    samples = random_samples(seed, **shape)
    for sample in samples:
        sample.targets["rl_weight"] *= recipe == "rl"
        sample.targets["ce_weight"] = recipe == "sft"
    return samples


def run_in_this_process(case):
    """Run a case on an unsharded model."""
    config = case.config(1)
    name = str(case.folder)
    options = config.training_model
    model = load.load_model(name, case.folder, load.load_config(name, case.folder, 64), tiny.CPU, options, 0)
    return _run(StepTrainer(model, config.training, case.recipe, options.optim_cpu_offload), case)


def run_on_rank(rank, case):
    """Run a case as one of several ranks."""
    config = case.config(torch.distributed.get_world_size())
    with patch("ramet.model.language_model.compute_dtype", lambda _: case.compute_dtype):
        return _run(trainer_of_run(rank.device, config, case.folder), case)


def _run(trainer, case):
    """Train, and return what was observed.

    "metrics" and "grads" have an entry for each step. "before" and "after" hold the whole weights, "scores" the last
    validation's log-probabilities, and "share" the fraction of the weights that this rank holds.
    """
    model = trainer.model
    if not case.keep_adapter:
        _randomise_zero_factors(trainer)
    if case.resume:
        trainer.load(case.resume)
    if case.nan_rank == model.mesh.rank:
        model.hf_model.model.norm.register_forward_hook(lambda _module, _inputs, output: output * np.nan)

    observed = {"metrics": [], "grads": [], "before": _whole_arrays(full_weights(model))}
    optimizer_step = trainer.updater.step

    def record_gradients_and_step(lr):
        observed["grads"].append(_whole_arrays(trainer.updater.gradients()))
        return optimizer_step(lr)

    trainer.updater.step = record_gradients_and_step
    for step, samples in enumerate(case.batches, 1):
        if case.validate:
            observed["scores"] = np.concatenate(score_samples(model, samples, MICRO_BATCH_TOKENS))
        observed["metrics"].append(trainer.step(step, samples).metrics)
    if case.validate:
        score_samples(model, case.batches[0], MICRO_BATCH_TOKENS)
    observed["after"] = _whole_arrays(full_weights(model))
    local_size = sum(to_local(weight).numel() for weight in model.parameters())
    observed["share"] = local_size / sum(weight.size for weight in observed["after"].values())

    if case.save:
        writer = CheckpointWriter(trainer, lambda folder: None)
        written = writer.begin(case.save, in_background=True)
        merge_checksums([written.result()])
    if case.export:
        export.export(model, tiny.tokenizer(), case.folder, case.export)
    return observed


@torch.no_grad()
def _randomise_zero_factors(trainer):
    """Fill the LoRA factors that start at zero, alike in every layout. Otherwise their partners get no gradient."""
    model = trainer.model
    for name, weight in trainer.parameters.items():
        if name.endswith(("lora_B", "embed_tokens.lora_A")):
            generator = torch.Generator().manual_seed(crc32(name.encode()))
            whole = torch.randn(model.global_view(name, weight).shape, generator=generator) / 30
            to_local(weight).copy_(whole[model.shards[name].rows] if model.shards else whole)


def _whole_arrays(tensors):
    return {name: gather_full(tensor).detach().numpy().copy() for name, tensor in tensors.items()}
