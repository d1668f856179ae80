"""The root config of each command."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ramet.model.config import ExportConfig, ModelConfig
from ramet.monitor.config import CheckpointConfig, RunConfig
from ramet.options import Marker, Options
from ramet.orchestrate.config import OrchestratorConfig
from ramet.sample.config import InferenceConfig
from ramet.train.config import TrainerConfig


class CommandConfig(Options):
    """Of a command that writes a run directory."""

    output_dir: Path = Path("outputs")
    """The folder that holds run directories."""
    run: RunConfig = Field(default_factory=RunConfig)
    seed: Annotated[NonNegativeInt, Marker.FIXED] = 0
    """Keys all randomness."""
    model: ModelConfig
    inference: InferenceConfig = Field(default_factory=InferenceConfig)


class TrainingConfig(CommandConfig):
    max_steps: PositiveInt | None = None
    """The run ends at this step, or after `epochs`."""
    epochs: PositiveInt | None = None
    """Passes over the data. Unset, it is 1 without `max_steps`, and has no limit with it."""
    ckpt: CheckpointConfig = Field(default_factory=CheckpointConfig)
    export: ExportConfig = Field(default_factory=ExportConfig)

    @property
    def epoch_limit(self) -> int | None:
        return self.epochs or (None if self.max_steps else 1)


class RLConfig(TrainingConfig):
    seq_len: int = Field(2048, ge=2)
    """The longest context of an episode, in tokens."""
    deterministic: bool = False
    """The same seed gives the same weights, bit for bit. Needs `orchestrator.max_off_policy_steps = 0`."""
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    orchestrator: OrchestratorConfig

    @model_validator(mode="after")
    def _parts_agree(self) -> Self:
        if self.deterministic and self.orchestrator.max_off_policy_steps:
            raise ValueError("deterministic = true needs orchestrator.max_off_policy_steps = 0.")
        if (cache := self.inference.kv_cache_tokens) != "auto" and cache < self.seq_len:
            raise ValueError(f"inference.kv_cache_tokens ({cache}) must hold one episode of seq_len ({self.seq_len}).")
        return self
