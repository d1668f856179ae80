import math
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from ramet.model.config import TrainerModelConfig
from ramet.options import ImportPath, Marker, Options

Objective = Literal["rl", "sft"]
Beta = Annotated[float, Field(ge=0, lt=1)]
RatioLow = Annotated[float, Field(ge=0, le=1)]
RatioHigh = Annotated[float, Field(ge=1)]


class _LossOptions(Options):
    adv_tau: PositiveFloat = 1.0
    """Scales every advantage."""


class IPOConfig(_LossOptions):
    type: Literal["ipo"] = "ipo"
    """The policy gradient, on tokens whose probability is near the sampler's. Not the preference loss."""
    eps: PositiveFloat = 0.3
    """A token is trained while the trainer's probability is within this of the sampler's."""


class IcePopConfig(_LossOptions):
    type: Literal["icepop"] = "icepop"
    """The policy gradient, on tokens whose importance ratio is within bounds."""
    ratio_low: RatioLow = 0.2
    """A token whose importance ratio is below this is not trained."""
    ratio_high: RatioHigh = 5.0
    """A token whose importance ratio is above this is not trained."""


class PPOConfig(_LossOptions):
    type: Literal["ppo"] = "ppo"
    """The clipped surrogate."""
    ratio_low: RatioLow = 0.8
    """A token's importance ratio is not pushed below this."""
    ratio_high: RatioHigh = 1.2
    """A token's importance ratio is not pushed above this."""


class CISPOConfig(_LossOptions):
    type: Literal["cispo"] = "cispo"
    """The log-probability, weighted by the advantage and a clipped importance ratio."""
    ratio_low: RatioLow = 0.0
    """The smallest importance weight."""
    ratio_high: RatioHigh = 5.0
    """The largest importance weight."""


class CustomLossConfig(_LossOptions):
    type: Literal["custom"] = "custom"
    """Your own function."""
    import_path: ImportPath
    """A function of (log-probabilities, the sampler's log-probabilities, advantages) that gives a loss per token."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Passed to that function."""


LossConfig = IPOConfig | IcePopConfig | PPOConfig | CISPOConfig | CustomLossConfig


class _OptimizerOptions(Options):
    lr: NonNegativeFloat | Literal["auto"] = "auto"
    """The learning rate, at the schedule's peak. `auto` is 1e-6 for RL and 2e-5 for SFT."""
    weight_decay: NonNegativeFloat | Literal["auto"] = "auto"
    """`auto` is 0 for RL and 0.01 for SFT."""
    max_norm: Annotated[float, Field(allow_inf_nan=True)] | None = 1.0
    """The gradient is clipped to this norm. None, 0, inf and negative values all mean no clipping."""

    def lr_for(self, objective: Objective) -> float:
        return {"rl": 1e-6, "sft": 2e-5}[objective] if self.lr == "auto" else self.lr

    def weight_decay_for(self, objective: Objective) -> float:
        return {"rl": 0.0, "sft": 0.01}[objective] if self.weight_decay == "auto" else self.weight_decay

    @field_validator("max_norm")
    @classmethod
    def _none_unless_it_clips(cls, value: float | None) -> float | None:
        if value is not None and math.isnan(value):
            raise ValueError("max_norm cannot be NaN. For no clipping, set it to 0.")
        return value if value is not None and 0 < value < math.inf else None


class AdamWConfig(_OptimizerOptions):
    type: Annotated[Literal["adamw"], Marker.FIXED] = "adamw"
    """Adam with decoupled weight decay."""
    betas1: Beta = 0.9
    """Decay of the gradient's moving average."""
    betas2: Beta = 0.999
    """Decay of the squared gradient's moving average."""


class MuonConfig(_OptimizerOptions):
    type: Annotated[Literal["muon"], Marker.FIXED] = "muon"
    """Muon for matrices and experts, and AdamW for embeddings, the head and vectors."""
    mu: Beta = 0.95
    """The momentum of matrices."""
    betas1: Beta = 0.9
    """For the weights that AdamW updates: decay of the gradient's moving average."""
    betas2: Beta = 0.95
    """For the weights that AdamW updates: decay of the squared gradient's moving average."""


class SignSGDConfig(_OptimizerOptions):
    type: Annotated[Literal["sign_sgd"], Marker.FIXED] = "sign_sgd"
    """Steps by the gradient's sign, and keeps no state."""


OptimizerConfig = AdamWConfig | MuonConfig | SignSGDConfig


class _SchedulerOptions(Options):
    warmup_steps: NonNegativeInt = 10
    """The learning rate rises in a line, and reaches its peak at this step."""
    min_lr: NonNegativeFloat = 0.0
    """Where the warm-up starts and the decay ends."""


class ConstantSchedulerConfig(_SchedulerOptions):
    type: Literal["constant"] = "constant"
    """The peak rate, after any warm-up."""
    warmup_steps: NonNegativeInt = 0
    """The learning rate rises in a line, and reaches its peak at this step."""

    @property
    def needs_total_steps(self) -> bool:
        return False


class LinearSchedulerConfig(_SchedulerOptions):
    type: Literal["linear"] = "linear"
    """A warm-up, the peak rate, then a decay in a line."""
    decay_steps: NonNegativeInt = 10
    """The learning rate falls in a line over this many steps at the run's end."""

    @property
    def needs_total_steps(self) -> bool:
        return self.decay_steps > 0


class CosineSchedulerConfig(_SchedulerOptions):
    type: Literal["cosine"] = "cosine"
    """A warm-up, then half a cosine to the run's end."""

    @property
    def needs_total_steps(self) -> bool:
        return True


SchedulerConfig = ConstantSchedulerConfig | LinearSchedulerConfig | CosineSchedulerConfig


class TrainingOptions(Options):
    """What RL has under `[trainer]`, and SFT at its top."""

    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    """Forest tokens per forward pass. It sets memory, never the result. `auto`: up to 1280 on a CPU, else 8192.

    A longer sequence runs alone, so a prompt over this size is computed again for each reply. On a CPU, `auto` then
    takes up to 1.5 times the longest sequence.
    """
    optim: OptimizerConfig = Field(default_factory=AdamWConfig, discriminator="type")
    """The optimizer, and gradient clipping."""
    scheduler: SchedulerConfig = Field(default_factory=ConstantSchedulerConfig, discriminator="type")
    """How the learning rate moves over the run."""

    @model_validator(mode="after")
    def _floor_is_below_peak(self) -> Self:
        if self.optim.lr != "auto" and self.scheduler.min_lr > self.optim.lr:
            raise ValueError(f"scheduler.min_lr ({self.scheduler.min_lr}) is above optim.lr ({self.optim.lr}).")
        return self


class TrainerConfig(TrainingOptions):
    loss: LossConfig = Field(default_factory=IPOConfig, discriminator="type")
    """The loss on tokens that have an advantage."""
    model: TrainerModelConfig = Field(default_factory=TrainerModelConfig)
    """How the model is trained: adapters, sharding, memory and kernels."""
