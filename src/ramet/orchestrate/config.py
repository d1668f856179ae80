from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from ramet.algorithms.config import AlgorithmConfig, GRPOConfig
from ramet.options import Options
from ramet.orchestrate.source_config import OnlineEvalConfig, TrainSources


class ConcurrencyConfig(Options):
    max_inflight: PositiveInt = 1024
    """The most episodes at a time, over all sources."""


class OrchestratorConfig(Options):
    batch_size: PositiveInt = 128
    """Episodes per step."""
    group_size: PositiveInt = 8
    """Episodes per task."""
    max_off_policy_steps: NonNegativeInt = 8
    """How many updates older than the trained weights a token's sampler may be. 0 is synchronous RL."""
    algo: AlgorithmConfig = Field(default_factory=GRPOConfig)
    concurrency: ConcurrencyConfig = Field(default_factory=ConcurrencyConfig)
    train: TrainSources
    eval: OnlineEvalConfig | None = None

    @model_validator(mode="after")
    def _groups_fill_a_batch(self) -> Self:
        if self.group_size == 1 and self.algo.compares_siblings:
            raise ValueError(f"{self.algo.type} compares the episodes of a group, so group_size must be at least 2.")
        if self.batch_size % self.group_size:
            raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of group_size ({self.group_size}).")
        return self
