"""A trainer put through its paces, by the same code on one process and on every rank of several."""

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

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
MODELS = {
    "even": ("qwen3_moe", EXPERTS),
    # Tied. No first dimension divides by four, and the shared expert's gate has a single row.
    "uneven": (
        "qwen2_moe",
        {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 5, "shared_expert_intermediate_size": 7}
        | {"vocab_size": 267, "hidden_size": 30, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 6}
        | {"tie_word_embeddings": True},
    ),
    "sinks": ("gpt_oss", {}),  # with windows, and experts that are transposed and have biases
    "dense": ("llama", {}),
}


@dataclass
class Case:
    folder: Path
    objective: str = "sft"
    layout: dict = field(default_factory=dict)
    model: dict = field(default_factory=dict)
    optim: dict = field(default_factory=dict)
    batches: list = field(default_factory=list)
    validate: bool = False
    keep_adapter: bool = False
    resume: Path | None = None
    save: Path | None = None
    export: Path | None = None
    poisoned_rank: int | None = None
    compute_dtype: torch.dtype = torch.float32
    """On the ranks."""

    def config(self, ranks):
        model = self.model | (self.layout if ranks > 1 else {})
        training = {"micro_batch_tokens": 40, "optim": {"lr": 1e-2} | self.optim}
        top = {"deployment": {"num_train_devices": ranks}, "model": {"name": str(self.folder)}}
        if self.objective == "sft":
            return load_dict(SFTConfig, top | training | {"model": top["model"] | model, "data": {"type": "fake"}})
        orchestrator = {"train": {"source": [{"name": "recorded", "env": {"id": "none:none"}}]}}
        return load_dict(RLConfig, top | {"trainer": training | {"model": model}, "orchestrator": orchestrator})


def batch(objective, seed=0, **shape):
    samples = random_samples(seed, **shape)
    for sample in samples:
        sample.targets["rl_weight"] *= objective == "rl"
        sample.targets["ce_weight"] = objective == "sft"
    return samples


def alone(case):
    config = case.config(1)
    name, options = str(case.folder), config.training_model
    model = load.load_model(name, case.folder, load.load_config(name, case.folder, 64), tiny.CPU, options, 0)
    return _run(StepTrainer(model, config.training, case.objective, options.optim_cpu_offload), case)


def on_ranks(rank, case):
    with patch("ramet.model.language_model.compute_dtype", lambda _: case.compute_dtype):
        return _run(trainer_of_run(rank.device, case.config(torch.distributed.get_world_size()), case.folder), case)


def _run(trainer, case):
    model, seen = trainer.model, {"metrics": [], "grads": []}

    def arrays(tensors):
        return {name: gather_full(tensor).detach().numpy().copy() for name, tensor in tensors.items()}

    with torch.no_grad():
        for name, weight in trainer.parameters.items():
            if name.endswith(("lora_B", "embed_tokens.lora_A")) and not case.keep_adapter:  # or one gets no gradient
                generator = torch.Generator().manual_seed(crc32(name.encode()))
                whole = torch.randn(model.global_view(name, weight).shape, generator=generator) / 30
                to_local(weight).copy_(whole[model.shards[name].rows] if model.shards else whole)
    if case.resume:
        trainer.load(case.resume)
    if case.poisoned_rank == model.mesh.rank:
        model.hf_model.model.norm.register_forward_hook(lambda _module, _inputs, output: output * np.nan)
    update = trainer.updater.step
    trainer.updater.step = lambda lr: (seen["grads"].append(arrays(trainer.updater.gradients())), update(lr))
    seen["before"] = arrays(full_weights(model))
    for step, samples in enumerate(case.batches, 1):
        if case.validate:
            seen["scores"] = np.concatenate(score_samples(model, samples, 40))
        seen["metrics"].append(trainer.step(step, samples).metrics)
    if case.validate:
        score_samples(model, case.batches[0], 40)
    seen["after"] = arrays(full_weights(model))
    seen["share"] = sum(to_local(w).numel() for w in model.parameters()) / sum(w.size for w in seen["after"].values())
    if case.save:
        writer = CheckpointWriter(trainer, lambda folder: None)
        written = writer.begin(case.save, in_background=True)
        merge_checksums([written.result()])
    if case.export:
        export.export(model, tiny.tokenizer(), case.folder, case.export)
    return seen
