"""The model worker, which holds a model on one device and does all of a session's tensor work.

The same class runs in the session's own process and on each rank of a sharded trainer.
Its methods block. On several ranks, every rank gets the same call at the same time (see `worker_group.py`).
"""

from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ramet.chat.renderer import Renderer
from ramet.config.schemas import SessionConfig
from ramet.model import model_files, packed_weights, tensor_store
from ramet.model.adapter import AdapterRecord
from ramet.model.hf import export, load
from ramet.model.hf.load_sharded import load_sharded
from ramet.model.hf.peft_config import trained_lora_config
from ramet.model.hf.source_files import read_source_files
from ramet.model.hf.training_setup import RunStart, recorded_adapter
from ramet.model.language_model import LanguageModel
from ramet.model.named_weights import checkpoint_weights
from ramet.model.parallel.dims import plan_parallelism
from ramet.model.parallel.mesh import mesh_for
from ramet.records import Metrics
from ramet.runtime.tokenizer import template_tokens
from ramet.train.checkpoint_writer import CheckpointWriter, WriteResult
from ramet.train.forward import ScoredTargets, score_rank_batch
from ramet.train.loss_parts import LossSpec
from ramet.train.micro_batches import Packer, RankBatch
from ramet.train.optimizers import optimizer_that_wrote
from ramet.train.trainer import ForestTrainer, OptimResult
from ramet.train.updater import STATE_PREFIX
from ramet.weights.broadcast import Rendezvous
from ramet.weights.sender import WeightSender
from ramet.weights.vllm_adapters import vllm_refusal


@dataclass(frozen=True)
class WorkerSpec:
    """Tells a worker what to load. It is sent to every rank."""

    config: SessionConfig
    folder: Path
    """Where the model's files are."""
    tokenizer: Any
    stop_ids: frozenset[int]
    start: RunStart | None
    """The checkpoint or the new adapter that training starts from. None stands for a frozen model."""
    takes_updates: bool = False
    """Whether the model is served, and may be sent another adapter than the one in its folder."""

    @classmethod
    def for_training(
        cls, config: SessionConfig, folder: Path, renderer: Renderer, checkpoint: Path | None = None
    ) -> "WorkerSpec":
        """Return the spec of a model to train, either from a checkpoint or from the weights in `folder`."""
        start = RunStart(checkpoint)
        if not checkpoint and config.train_template_tokens and trained_lora_config(config.trainer.model, folder):
            start = RunStart(template_tokens=template_tokens(config.model.name, folder, config.renderer, renderer))
        return cls(config, folder, renderer.tokenizer, renderer.stop_ids, start)


@dataclass(frozen=True)
class ModelInfo:
    """What a session needs to know about the model that its workers have loaded."""

    packer: Packer
    vocabulary_size: int
    source_folders: list[Path]
    """The folders that the weights came from. Exports, and checkpoints of an adapter, depend on them."""
    routed_blocks: tuple[int, ...]
    """With router replay, the indices of the blocks that have experts."""
    vllm_refusal: str | None
    """Why vLLM could not sample from the adapter that is trained, if there is a reason."""


class ModelWorker:
    """Holds this device's part of a model and, unless the model is frozen, the trainer for it."""

    def __init__(self, device: torch.device, spec: WorkerSpec) -> None:
        self._spec = spec
        self.model = load_language_model(device, spec)
        if spec.start is None:
            return
        options = spec.config.trainer
        self.trainer = ForestTrainer(self.model, options.optim, options.model.optim_cpu_offload)
        # These are read now, since the model's folder may have been moved or removed by the time of a save.
        self._source_files = read_source_files(spec.folder) if self.model.mesh.rank == 0 else None
        self._writer = CheckpointWriter(self.trainer, self._write_metadata, spec.config.deployment.num_train_devices)
        self._sender = WeightSender(self.model)
        if spec.start.checkpoint:
            self.trainer.load(spec.start.checkpoint)

    def describe_model(self) -> ModelInfo:
        config = self._spec.config
        routing = self.model.routing
        source_folders = [self._spec.folder]
        if self.model.adapter:
            source_folders.append(Path(self.model.adapter.base))
        return ModelInfo(
            packer=Packer.for_model(self.model, config.trainer.micro_batch_tokens),
            vocabulary_size=self.model.hf_model.get_input_embeddings().num_embeddings,
            source_folders=source_folders,
            routed_blocks=tuple(routing.block_indices) if routing.records_routes else (),
            vllm_refusal=vllm_refusal(self.model) if config.has_engines else None,
        )

    def score(self, batch: RankBatch) -> list[ScoredTargets]:
        return score_rank_batch(self.model, batch)

    def forward_backward(self, batch: RankBatch, loss: LossSpec) -> Metrics:
        return self.trainer.forward_backward(batch, loss)

    def optim_step(self, lr: float) -> OptimResult:
        return self.trainer.optim_step(lr)

    def zero_grad(self) -> None:
        self.trainer.zero_grad()

    def begin_save(self, folder: Path, in_background: bool, metadata_rank: int) -> Future[WriteResult]:
        """Start to write this rank's files. The rank `metadata_rank` also writes the config and the tokenizer."""
        return self._writer.begin(folder, in_background, metadata_rank)

    def check_checkpoint(self, checkpoint: Path) -> str | None:
        """Return the reason why a checkpoint cannot be loaded into this model, or None if it can."""
        reason = _adapter_mismatch(recorded_adapter(checkpoint), self.model.adapter)
        if reason:
            return reason

        stored = tensor_store.shapes(checkpoint)
        stored_shapes = {key: shape for key, (shape, _) in stored.items() if not key.startswith(STATE_PREFIX)}
        shapes = {key: tensor.shape for key, tensor in checkpoint_weights(self.model).items()}
        for key in sorted(stored_shapes | shapes):
            if stored_shapes.get(key) != shapes.get(key):
                return f"it is of another model, and the first weight that differs is {key}"

        slots = {key.rpartition(".")[2] for key in stored if key.startswith(STATE_PREFIX)}
        stored_optimizer = optimizer_that_wrote(slots)
        optimizer = self._spec.config.trainer.optim.type
        if stored_optimizer not in (None, optimizer):
            return f"it holds the state of the optimizer {stored_optimizer}, and this session uses {optimizer}"
        return None

    def load(self, checkpoint: Path) -> None:
        packed_weights.drop_all(self.model)  # A checkpoint may also replace weights that are frozen here.
        self.trainer.load(checkpoint)

    def export(self, folder: Path) -> None:
        self.trainer.check_weights_are_whole()
        spec = self._spec
        dtype = spec.config.export.dtype
        export.export(self.model, spec.tokenizer, spec.folder, folder, dtype, spec.stop_ids, self._source_files)

    def write_weights(self, folder: Path) -> str | None:
        """Write the weights for engines to load. Return the reason if they could not be written."""
        return self._sender.write(folder)

    def open_rendezvous(self, engine_host: str) -> tuple[str, int] | None:
        """On the first rank, return the host and the port at which engines can join a broadcast."""
        return self._sender.rendezvous_address(engine_host)

    def broadcast(self, rendezvous: Rendezvous) -> None:
        self._sender.broadcast(rendezvous)

    def _write_metadata(self, folder: Path) -> None:
        spec = self._spec
        export.write_checkpoint_metadata(
            self.model, spec.tokenizer, spec.folder, folder, stop_ids=spec.stop_ids, source=self._source_files
        )


def load_language_model(device: torch.device, spec: WorkerSpec) -> LanguageModel:
    """Load the model: frozen, whole, or as this rank's shard. On several ranks, all must call this together."""
    config = spec.config
    name = config.model.name
    hf_config = load.load_config(name, spec.folder, config.context)
    if spec.start is None:
        model = load.load_model(name, spec.folder, hf_config, device, takes_updates=spec.takes_updates)
        return model.requires_grad_(False)

    options = config.trainer.model
    if config.deployment.ranks == 1:
        return load.load_model(name, spec.folder, hf_config, device, options, config.seed, spec.start)
    dims = plan_parallelism(config.deployment.ranks, options, model_files.read_config(spec.folder))
    return load_sharded(name, spec.folder, hf_config, mesh_for(device, dims), options, config.seed, spec.start)


def _adapter_mismatch(stored: AdapterRecord | None, current: AdapterRecord | None) -> str | None:
    if stored is None and current is None:
        return None
    if stored is None:
        return "it holds a whole model, and this session trains a LoRA adapter"
    if current is None:
        return "it holds a LoRA adapter, and this session trains the whole model"
    if (stored.fingerprint, stored.revision) != (current.fingerprint, current.revision):
        return f"its adapter was trained on other base weights, those of {stored.base}"
    if stored.spec != current.spec:
        return "its adapter has another rank, alpha or set of layers than this session's"
    return None
