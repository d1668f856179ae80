"""The memory check of `ramet check`: an estimate of a run's peak memory on one device, against what the device has.

`ModelFootprint` counts the bytes of each part of one model. `MemoryEstimate` adds up what a config puts on a device.
No weight is read, because the models are built on the meta device. So this also works for a model that is too large.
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

CHECK_NAME = "memory"
GB = 10**9
FP32_BYTES = 4
RUNTIME_BYTES = {"cpu": GB // 2, "cuda": 3 * GB // 2}
"""The fixed cost on each type of device: Python and its libraries, or CUDA's context and workspaces."""
EXPERT_OVERHEAD = 1.5
"""An expert saves this many times the activations of an MLP, since it also saves its tokens sorted by expert, and some
experts compute their gate in more steps."""
REMEDIES = {
    "activations": "lower micro_batch_tokens or seq_len, or set ac",
    "optimizer state": "use lora, optim_cpu_offload on a GPU, or more devices",
    "cache": "lower inference.kv_cache_tokens",
    "frozen models": "use a smaller teacher, or give the entries of [models] a base_url",
}
"""What the user can do, by the part that takes the most memory."""
DEFAULT_REMEDY = "use more devices, or a smaller model"


class ModelFootprint:
    """The number of bytes that each part of one model takes. Weights, gradients and state are counted unsharded."""

    def __init__(self, hf_config: Any, device: torch.device, options: TrainerModelConfig | None) -> None:
        """Build the model without its weights. With `options` it is set up for training, and without it is frozen."""
        with torch.device("meta"):
            hf_model: Any = auto_model_class(hf_config).from_config(hf_config, dtype=torch.float32)
        hf_model.requires_grad_(options is not None)
        model = LanguageModel(hf_model)
        self._hf_model = hf_model
        self._text_config = hf_config.get_text_config()
        self._device = device
        self._compute_bytes = compute_dtype(device).itemsize
        self._options = options or TrainerModelConfig()
        self._expert_weights = {weight for layer in model.routing.layers for weight in layer.experts.parameters()}
        self.cache_per_token = model.cache_bytes_per_token
        """The bytes of KV cache that one token takes."""
        if options:
            # The adapter is installed separately, because `prepare_for_training` would hash the base model's files.
            prepare_for_training(model, "", Path(), options.model_copy(update={"lora": None}), seed=0)
            if options.lora:
                inject.install_new_adapter(hf_model, options.lora, seed=0)
        self._trained_weights = [weight for weight in hf_model.parameters() if weight.requires_grad]

    @property
    def weights(self) -> int:
        """The bytes of all weights, trained or frozen."""
        return FP32_BYTES * _numel(self._hf_model.parameters())

    @property
    def gradients(self) -> int:
        """The bytes of the trained weights' gradients."""
        return FP32_BYTES * _numel(self._trained_weights)

    def optimizer_state(self, config: OptimizerConfig) -> int:
        """Return the bytes of the optimizer's state. AdamW keeps two values for each weight, and Muon keeps one."""
        if config.type == "sign_sgd":
            return 0
        state = 2 * self.gradients
        if config.type == "muon":
            muon_weights = hidden_matrices(self._hf_model) & set(self._trained_weights)
            state -= FP32_BYTES * _numel(muon_weights)
        return state

    def packed_copies(self, trained: bool) -> int:
        """Return the bytes of the sampler's own copies of the trained linear layers, or of the frozen ones."""
        weights = [module.weight for module in self._hf_model.modules() if isinstance(module, nn.Linear)]
        return self._compute_bytes * _numel(weight for weight in weights if weight.requires_grad == trained)

    def activations(self, tokens: int, dims: ParallelDims) -> int:
        """Return the bytes that a forward pass saves for the backward pass, plus the head's two buffers of logits."""
        per_block = [self._block_activations(block, tokens, dims) for block in self._blocks()]
        saved = sum(per_block)
        if self._options.ac:
            # A checkpointed block saves only its input, and just one such block is recomputed at a time.
            checkpointed = per_block[:: self._options.ac.freq]
            block_inputs = len(checkpointed) * tokens * self._text_config.hidden_size * FP32_BYTES
            saved += block_inputs + max(checkpointed) - sum(checkpointed)
        logits = min(head.chunk_logits(self._device), tokens * self._text_config.vocab_size)
        return saved + 2 * FP32_BYTES * logits

    def gathered_weights(self, dims: ParallelDims) -> int:
        """Return the bytes that FSDP holds unsharded at one time.

        These are the weights outside the blocks and those of the current block, with their gradients, and the weights
        of the next block.
        """
        if dims.shard_group == 1:
            return 0
        weights_by_block = [list(block.parameters()) for block in self._blocks()]
        inside_blocks = {weight for weights in weights_by_block for weight in weights}
        outside_blocks = [weight for weight in self._hf_model.parameters() if weight not in inside_blocks]
        largest_block = max(weights_by_block, key=_numel)
        in_use = outside_blocks + largest_block
        with_gradients = [weight for weight in in_use if weight.requires_grad]
        return FP32_BYTES * self._numel_on_rank(in_use + with_gradients + largest_block, dims)

    def _blocks(self) -> list[nn.Module]:
        try:
            return list(decoder_blocks(self._hf_model).values())
        except UserError:
            # A model that does not declare its blocks can still be trained on one rank. It counts as one block.
            return [self._hf_model.base_model]

    def _block_activations(self, block: nn.Module, tokens: int, dims: ParallelDims) -> int:
        """Return the bytes that one block saves, which are roughly the input and the output of each matmul."""
        matrices = [
            weight for name, weight in block.named_parameters() if name.endswith(("weight", "proj")) and weight.ndim > 1
        ]
        experts_per_token = getattr(self._text_config, "num_experts_per_tok", None) or 1
        total_width = 0.0
        for weight in matrices:
            uses = EXPERT_OVERHEAD * experts_per_token if weight in self._expert_weights else 1
            total_width += uses * sum(weight.shape[-2:])
        values = tokens * round(total_width)
        if self._compute_bytes == FP32_BYTES:
            return FP32_BYTES * values
        # Under autocast, the residual stream and the norms stay in fp32, which costs about one more byte per value.
        saved = (self._compute_bytes + 1) * values
        if dims.ranks == 1:
            # Each matmul also saves a 16-bit cast of its weight. Sharded weights are gathered in 16 bits already.
            saved += self._compute_bytes * self._numel_on_rank(matrices, dims)
        return saved

    def _numel_on_rank(self, weights: Iterable[Tensor], dims: ParallelDims) -> int:
        """Count the elements of gathered weights. Even then, a rank has only its own share of the experts."""
        return sum(weight.numel() // (dims.ep if weight in self._expert_weights else 1) for weight in weights)


def _numel(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


class MemoryEstimate:
    """Estimates what a config needs on one device, both for its run and for `ramet check` itself."""

    def __init__(self, config: RLConfig | SFTConfig, device: torch.device, longest: int) -> None:
        """`longest` is the number of tokens in the longest sequence that will be trained."""
        self._config = config
        self._device = device
        self._longest = longest
        self._on_cpu = device.type == "cpu"
        self._capacity = total_host_memory() if self._on_cpu else torch.cuda.get_device_properties(device).total_memory

        folder = model_files.fetch(config.model.name)
        lora = trained_lora_config(config.training_model, folder)
        options = config.training_model.model_copy(update={"lora": lora})
        self._model = self._footprint(config.model.name, options)
        self._dims = plan_parallelism(config.deployment.ranks, options, model_files.read_config(folder))

        frozen_names = set(config.local_frozen_models)
        if isinstance(config, RLConfig):
            self._batch_size = config.orchestrator.batch_size
            frozen_names.update(config.orchestrator.local_teachers)
        else:
            self._batch_size = config.data.batch_size
        self._frozen_models = [self._footprint(name, None) for name in frozen_names]

    def finding(self) -> Finding:
        """Return whether the run fits each of its devices, with the estimate for every part."""
        parts = self._run_parts()
        needed = sum(parts.values())
        # Ranks on a CPU share the machine's memory.
        sharing_ranks = self._config.deployment.num_train_devices if self._on_cpu else 1
        available = self._capacity / sharing_ranks

        limit = f"at most {available / GB:.1f} GB"
        if sharing_ranks > 1:
            limit += f", its share of {self._capacity / GB:.1f} GB"
        breakdown = ", ".join(f"{name} {size / GB:.2f}" for name, size in parts.items() if size)
        detail = f"about {needed / GB:.1f} GB on each device ({limit})\nIn GB: {breakdown}."
        largest = max(parts, key=lambda name: parts[name])
        advice = f"The largest part is the {largest}: {REMEDIES.get(largest, DEFAULT_REMEDY)}."
        return judged(CHECK_NAME, needed <= available, detail, advice)

    def fits_the_checks(self, sequences: int) -> bool:
        """Return whether the other checks can run on the whole model with this many sequences.

        They need the unsharded model on one device, with its gradient and a sampler, but with no optimizer.
        """
        model = self._model
        tokens = sequences * min(SEQUENCE_TOKENS, self._config.context)
        needed = RUNTIME_BYTES[self._device.type] + model.weights + model.gradients
        needed += model.activations(tokens, ParallelDims())
        if self._config.samples:
            needed += sum(self._sampler_parts().values())
        if not self._on_cpu:
            # The two gradients that are compared are both held in the host's memory.
            return needed <= self._capacity and 2 * model.gradients <= total_host_memory()
        needed += model.gradients  # This is the second of the two gradients.
        ranks = self._dims.ranks
        if ranks > 1:
            # The ranks share the machine with this process, which does not give back memory that it has freed.
            needed += ranks * sum(self._trainer_parts(tokens // ranks).values())
        return needed <= self._capacity

    def _run_parts(self) -> dict[str, int]:
        """Return the bytes of everything that one training device holds at the peak of a step, by part."""
        config = self._config
        tokens = largest_forest(config.training.micro_batch_tokens, self._device, self._batch_size, self._longest)
        parts = self._trainer_parts(tokens // self._dims.cp)
        if self._on_cpu or not config.training_model.optim_cpu_offload:
            parts["optimizer state"] = self._model.optimizer_state(config.training.optim) // self._dims.shard_group
        if config.samples and not config.has_engines:
            parts |= self._sampler_parts()
            # The copies of trained weights are dropped during a step, so they count only where they exceed its needs.
            step_bytes = parts["gradients"] + parts["activations"]
            parts["packed copies"] += max(0, self._model.packed_copies(trained=True) - step_bytes)
        return parts

    def _trainer_parts(self, tokens: int) -> dict[str, int]:
        """Return the bytes that one rank needs for a backward pass over this many tokens, by part."""
        return {
            "runtime": RUNTIME_BYTES[self._device.type],
            "weights": self._model.weights // self._dims.shard_group,
            "gathered weights": self._model.gathered_weights(self._dims),
            "gradients": self._model.gradients // self._dims.shard_group,
            "activations": self._model.activations(tokens, self._dims),
        }

    def _sampler_parts(self) -> dict[str, int]:
        """Return the bytes that sampling on the trainer's device holds even during a step, by part."""
        frozen_bytes = 0
        for model in self._frozen_models:
            frozen_bytes += model.weights + model.packed_copies(trained=False) + self._cache_bytes(model)
        return {
            "packed copies": self._model.packed_copies(trained=False),
            "cache": self._cache_bytes(self._model),
            "frozen models": frozen_bytes,
        }

    def _cache_bytes(self, model: ModelFootprint) -> int:
        """Return the size of the KV cache of the trained model or of a frozen one."""
        config = self._config
        tokens = config.inference.kv_cache_tokens
        if tokens == "auto":
            tokens = max(config.context, default_cache_bytes(self._device) // model.cache_per_token)
        if self._on_cpu and model is self._model and isinstance(config, RLConfig):
            # A page that is never written takes no memory, and each weight update frees the slots that no episode
            # holds. So only the episodes in flight count.
            episodes_in_flight = (config.orchestrator.max_off_policy_steps + 1) * self._batch_size
            tokens = min(tokens, episodes_in_flight * config.context)
        return tokens * model.cache_per_token

    def _footprint(self, name: str, options: TrainerModelConfig | None) -> ModelFootprint:
        hf_config = load.load_config(name, model_files.fetch(name), self._config.context)
        return ModelFootprint(hf_config, self._device, options)
