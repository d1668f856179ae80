"""What a model holds in a device's memory, in bytes by part. Worked out on the meta device: no weight is read.

The estimated peak of a device's memory, against what the device has.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ramet.check.gradients import SEQUENCE_TOKENS
from ramet.check.report import Finding, judged
from ramet.config.schemas import RLConfig, SFTConfig
from ramet.errors import UserError
from ramet.model import head, model_files
from ramet.model.architecture import auto_model_class
from ramet.model.blocks import decoder_blocks
from ramet.model.config import TrainerModelConfig
from ramet.model.hf import load
from ramet.model.hf.peft_config import trained_lora_config
from ramet.model.hf.training_setup import prepare_for_training
from ramet.model.language_model import LanguageModel, compute_dtype
from ramet.model.lora import inject
from ramet.model.parallel.dims import ParallelDims, plan_parallelism
from ramet.sample.engine.core import default_cache_bytes
from ramet.system.host_memory import total_host_memory
from ramet.train.config import OptimizerConfig
from ramet.train.micro_batches import largest_forest
from ramet.train.optimizers import hidden_matrices

FP32 = 4
EXPERT_OVERHEAD = 1.5
"""Experts also keep their reordered rows, and some gate in more steps than an MLP does."""


class ModelFootprint:
    def __init__(self, description: Any, device: torch.device, options: TrainerModelConfig | None) -> None:
        """Without `options`, the model is frozen."""
        with torch.device("meta"):
            hf_model: Any = auto_model_class(description).from_config(description, dtype=torch.float32)
        self._hf_model, self._text, self._device = hf_model, description.get_text_config(), device
        self._width = compute_dtype(device).itemsize
        self._options = options or TrainerModelConfig()
        model = LanguageModel(hf_model.requires_grad_(options is not None))
        self.cache_per_token = model.cache_bytes_per_token
        self._experts = {weight for layer in model.routing.layers for weight in layer.experts.parameters()}
        if options:
            # The adapter is attached apart, since recording its base would read every weight file.
            prepare_for_training(model, "", Path(), options.model_copy(update={"lora": None}), seed=0)
            if options.lora:
                inject.install_new_adapter(hf_model, options.lora, seed=0)
        self._trained = [weight for weight in hf_model.parameters() if weight.requires_grad]

    @property
    def weights(self) -> int:
        return FP32 * _count(self._hf_model.parameters())

    @property
    def gradients(self) -> int:
        return FP32 * _count(self._trained)

    def optimizer_state(self, config: OptimizerConfig) -> int:
        if config.type == "sign_sgd":
            return 0
        with_one_slot = hidden_matrices(self._hf_model) & set(self._trained) if config.type == "muon" else ()
        return 2 * self.gradients - FP32 * _count(with_one_slot)

    def packed_copies(self, trained: bool) -> int:
        linears = (module.weight for module in self._hf_model.modules() if isinstance(module, nn.Linear))
        return self._width * _count(weight for weight in linears if weight.requires_grad == trained)

    def activations(self, tokens: int, layout: ParallelDims) -> int:
        """All that a forward pass keeps for the backward pass, and the head's two buffers of logits."""
        kept = [self._kept_by(block, tokens, layout) for block in self._blocks()]
        if ac := self._options.ac:
            recomputed = kept[:: ac.freq]
            kept += [max(recomputed) - sum(recomputed), len(recomputed) * tokens * self._text.hidden_size * FP32]
        return sum(kept) + 2 * FP32 * min(head.chunk_logits(self._device), tokens * self._text.vocab_size)

    def gathered(self, layout: ParallelDims) -> int:
        """Whole under sharding: what is outside the blocks, a block with its gradient, and the block after it."""
        if layout.shard_group == 1:
            return 0
        inside = {weight for block in self._blocks() for weight in block.parameters()}
        outside = [weight for weight in self._hf_model.parameters() if weight not in inside]
        largest = max(([*block.parameters()] for block in self._blocks()), key=_count)
        trained = [weight for weight in (*outside, *largest) if weight.requires_grad]
        return FP32 * self._count_on_a_rank([*outside, *largest, *largest, *trained], layout)

    def _blocks(self) -> list[nn.Module]:
        try:
            return list(decoder_blocks(self._hf_model).values())
        except UserError:  # a model that does not mark them can still be trained, on one rank
            return [self._hf_model.base_model]

    def _kept_by(self, block: nn.Module, tokens: int, layout: ParallelDims) -> int:
        """A block keeps about the input and the output of each product. A token meets only its own experts."""
        matrices = [w for name, w in block.named_parameters() if name.endswith(("weight", "proj")) and w.ndim > 1]
        chosen = getattr(self._text, "num_experts_per_tok", None) or 1
        shares = {weight: EXPERT_OVERHEAD * chosen if weight in self._experts else 1 for weight in matrices}
        values = round(sum(share * sum(weight.shape[-2:]) for weight, share in shares.items()))
        if self._width == FP32:
            return FP32 * tokens * values
        # Under autocast the residual stream and the norms stay in fp32, and each product keeps its weight's cast.
        casts = self._count_on_a_rank(matrices, layout) if layout.ranks == 1 else 0  # shards are gathered in 16 bits
        return (self._width + 1) * tokens * values + self._width * casts

    def _count_on_a_rank(self, weights: Iterable[Tensor], layout: ParallelDims) -> int:
        return sum(weight.numel() // (layout.ep if weight in self._experts else 1) for weight in weights)


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


NAME = "memory"
GB = 10**9
RUNTIME = {"cpu": GB // 2, "cuda": 3 * GB // 2}
"""Python and its libraries, or CUDA's context and workspaces."""
REMEDIES = {
    "activations": "lower micro_batch_tokens or seq_len, or set ac",
    "optimizer state": "use lora, optim_cpu_offload on a GPU, or more devices",
    "cache": "lower inference.kv_cache_tokens",
    "frozen models": "use a smaller teacher, or give the models of seats a base_url",
}


class Memory:
    def __init__(self, config: RLConfig | SFTConfig, device: torch.device, longest: int) -> None:
        """`longest` is the most tokens that a trained sequence has."""
        self._longest = longest
        self._config, self._device, self._on_cpu = config, device, device.type == "cpu"
        lora = trained_lora_config(config.training_model, model_files.fetch(config.model.name))
        options = config.training_model.model_copy(update={"lora": lora})
        self._model = self._footprint(config.model.name, options)
        description = model_files.read_config(model_files.fetch(config.model.name))
        self._layout = plan_parallelism(config.deployment.ranks, options, description)
        self._capacity = total_host_memory() if self._on_cpu else torch.cuda.get_device_properties(device).total_memory
        if isinstance(config, RLConfig):
            self._batch_size, teachers = config.orchestrator.batch_size, config.orchestrator.local_teachers
        else:
            self._batch_size, teachers = config.data.batch_size, []
        self._frozen = [self._footprint(name, None) for name in {*teachers, *config.local_frozen_models}]

    def finding(self) -> Finding:
        parts = self._of_a_run()
        sharers = self._config.deployment.num_train_devices if self._on_cpu else 1
        needed, available = sum(parts.values()), self._capacity / sharers
        among = f", its share of {self._capacity / GB:.1f} GB" if sharers > 1 else ""
        listed = ", ".join(f"{name} {size / GB:.2f}" for name, size in parts.items() if size)
        detail = f"about {needed / GB:.1f} GB on each device (at most {available / GB:.1f} GB{among})\nIn GB: {listed}."
        largest = max(parts, key=parts.__getitem__)
        advice = f"The largest part is the {largest}: {REMEDIES.get(largest, 'use more devices, or a smaller model')}."
        return judged(NAME, needed <= available, detail, advice)

    def fits_the_checks(self, sequences: int) -> bool:
        """Whether one device holds the whole model with a sampler and a gradient. No optimizer is needed."""
        model, tokens = self._model, sequences * min(SEQUENCE_TOKENS, self._config.context)
        needed = (
            RUNTIME[self._device.type] + model.weights + model.gradients + model.activations(tokens, ParallelDims())
        )
        if self._config.samples:
            needed += sum(self._of_the_sampler().values())
        if not self._on_cpu:  # the host holds the two gradients that are compared
            return needed <= self._capacity and 2 * model.gradients <= total_host_memory()
        if self._layout.ranks > 1:  # they share the host with this process, which keeps what it has once allocated
            needed += self._layout.ranks * sum(self._of_a_rank(tokens // self._layout.ranks).values())
        return needed + model.gradients <= self._capacity

    def _of_a_run(self) -> dict[str, int]:
        config, layout = self._config, self._layout
        tokens = largest_forest(config.training.micro_batch_tokens, self._device, self._batch_size, self._longest)
        parts = self._of_a_rank(tokens // layout.cp)
        if self._on_cpu or not config.training_model.optim_cpu_offload:
            parts["optimizer state"] = self._model.optimizer_state(config.training.optim) // layout.shard_group
        if config.samples and not config.has_engines:
            parts |= self._of_the_sampler()
            # The copies of trained weights are dropped for a step, so they count only beyond what the step takes.
            step = parts["gradients"] + parts["activations"]
            parts["packed copies"] += max(0, self._model.packed_copies(trained=True) - step)
        return parts

    def _of_a_rank(self, tokens: int) -> dict[str, int]:
        model, layout = self._model, self._layout
        return {
            "runtime": RUNTIME[self._device.type],
            "weights": model.weights // layout.shard_group,
            "gathered weights": model.gathered(layout),
            "gradients": model.gradients // layout.shard_group,
            "activations": model.activations(tokens, layout),
        }

    def _of_the_sampler(self) -> dict[str, int]:
        frozen = (model.weights + model.packed_copies(trained=False) + self._cache(model) for model in self._frozen)
        return {
            "packed copies": self._model.packed_copies(trained=False),
            "cache": self._cache(self._model),
            "frozen models": sum(frozen),
        }

    def _cache(self, model: ModelFootprint) -> int:
        config, tokens = self._config, self._config.inference.kv_cache_tokens
        if tokens == "auto":
            tokens = max(config.context, default_cache_bytes(self._device) // model.cache_per_token)
        if self._on_cpu and model is self._model and isinstance(config, RLConfig):
            # A page that is never written takes no memory, and an update frees the slots that no episode holds.
            tokens = min(tokens, (config.orchestrator.max_off_policy_steps + 1) * self._batch_size * config.context)
        return tokens * model.cache_per_token

    def _footprint(self, name: str, options: TrainerModelConfig | None) -> ModelFootprint:
        description = load.load_config(name, model_files.fetch(name), self._config.context)
        return ModelFootprint(description, self._device, options)
