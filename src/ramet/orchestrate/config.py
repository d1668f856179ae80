from typing import Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ramet.algorithms.config import AlgorithmConfig, GRPOConfig, OPDConfig, SFTDistillationConfig
from ramet.options import Location, Options
from ramet.orchestrate.source_config import OnlineEvalConfig, SamplingConfig, TrainSources


class EndpointConfig(Options):
    base_url: str | None = Field(None, pattern=r"^https?://")
    """An OpenAI-compatible endpoint, such as http://localhost:8000/v1. Unset, the model is loaded here."""
    api_key_var: str = "OPENAI_API_KEY"
    """The environment variable that holds the endpoint's key."""
    timeout: PositiveFloat = 4 * 3600
    """Seconds that a request may take."""
    max_retries: NonNegativeInt = 5
    """Of a request that gets a 429, a 5xx, or a broken answer."""


class FrozenModelConfig(EndpointConfig):
    """A model that a seat may name: an opponent, a judge, a simulated user. It is never trained."""

    name: Location = Field(min_length=1)
    """A hub id, a folder or a checkpoint; or with `base_url`, its name there."""
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)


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
    tasks_per_minute: PositiveFloat | None = None
    """The most groups that start in a minute."""
    train: TrainSources
    eval: OnlineEvalConfig | None = None

    @property
    def algorithms(self) -> dict[str, AlgorithmConfig]:
        """By source."""
        return {source.name: source.algo or self.algo for source in self.train.source}

    @property
    def teachers(self) -> list[str]:
        taught = (algo for algo in self.algorithms.values() if isinstance(algo, OPDConfig | SFTDistillationConfig))
        return sorted({algo.teacher.name for algo in taught})

    @model_validator(mode="after")
    def _groups_fill_a_batch(self) -> Self:
        for source in self.train.source:
            size, algo = source.group_size or self.group_size, self.algorithms[source.name]
            if size == 1 and algo.compares_siblings:
                raise ValueError(f"{algo.type} compares the episodes of a group, so group_size must be at least 2.")
            if self.batch_size % size:
                raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of group_size ({size}).")
        return self
