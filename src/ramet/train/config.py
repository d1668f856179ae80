"""The trainer's options: the loss, the optimizer, the schedule of the learning rate, and the micro-batch size."""

import inspect
import math
from collections.abc import Callable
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

from ramet.errors import UserError
from ramet.model.config import TrainerModelConfig
from ramet.options import ImportPath, Marker, Options
from ramet.system.user_code import import_object

Beta = Annotated[float, Field(ge=0, lt=1)]
RatioLow = Annotated[float, Field(ge=0, le=1)]
RatioHigh = Annotated[float, Field(ge=1)]


class _LossOptions(Options):
    adv_tau: PositiveFloat = 1.0
    """Every advantage is multiplied by this."""


class IPOConfig(_LossOptions):
    type: Literal["ipo"] = "ipo"
    """Trains the tokens whose probability is still near the sampler's. This is not the IPO of preference training."""
    eps: PositiveFloat = 0.3
    """A token is trained while the trainer's probability is within this of the sampler's."""


class IcePopConfig(_LossOptions):
    type: Literal["icepop"] = "icepop"
    """Trains the tokens whose importance ratio is within bounds, and skips the others."""
    ratio_low: RatioLow = 0.2
    """A token whose importance ratio is below this is not trained."""
    ratio_high: RatioHigh = 5.0
    """A token whose importance ratio is above this is not trained."""


class PPOConfig(_LossOptions):
    type: Literal["ppo"] = "ppo"
    """Uses PPO's clipped surrogate objective."""
    ratio_low: RatioLow = 0.8
    """A token's importance ratio is not pushed below this."""
    ratio_high: RatioHigh = 1.2
    """A token's importance ratio is not pushed above this."""


class CISPOConfig(_LossOptions):
    type: Literal["cispo"] = "cispo"
    """Weights each log-probability by its advantage and by a clipped importance ratio."""
    ratio_low: RatioLow = 0.0
    """The smallest importance weight."""
    ratio_high: RatioHigh = 5.0
    """The largest importance weight."""


class CustomLossConfig(_LossOptions):
    type: Literal["custom"] = "custom"
    """Uses a function of your own."""
    import_path: ImportPath
    """A function of (log-probabilities, the sampler's log-probabilities, advantages) that gives a loss per token."""
    kwargs: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments that are passed to that function."""

    def load_function(self) -> Callable[..., Any]:
        """Import the user's function, and refuse one that cannot be called with the loss's arguments."""
        function = import_object(self.import_path)
        arguments = ["logprobs", "sampler_logprobs", "advantages"]
        try:
            inspect.signature(function).bind(*arguments, **self.kwargs)
        except (TypeError, ValueError) as error:
            call = ", ".join([*arguments, *(f"{key}=..." for key in self.kwargs)])
            raise UserError(f"The loss {self.import_path} must be a function that takes ({call}): {error}.") from None
        return function


LossConfig = IPOConfig | IcePopConfig | PPOConfig | CISPOConfig | CustomLossConfig


class _OptimizerOptions(Options):
    lr: NonNegativeFloat | Literal["auto"] = "auto"
    """The learning rate, at the schedule's peak. `auto` is 1e-6 for RL and 2e-5 for SFT."""
    weight_decay: NonNegativeFloat | Literal["auto"] = "auto"
    """The decoupled weight decay. `auto` is 0 for RL and 0.01 for SFT."""
    max_norm: Annotated[float, Field(allow_inf_nan=True)] | None = 1.0
    """The gradient is clipped to this norm. None, 0, inf and negative values all mean no clipping."""

    def with_defaults(self, lr: float, weight_decay: float) -> Self:
        """Return these options with each `auto` replaced by the value that is given for it."""
        defaults = {"lr": lr, "weight_decay": weight_decay}
        return self.model_copy(update={key: value for key, value in defaults.items() if getattr(self, key) == "auto"})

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
    """The decay rate of the gradient's moving average."""
    betas2: Beta = 0.999
    """The decay rate of the squared gradient's moving average."""


class MuonConfig(_OptimizerOptions):
    type: Annotated[Literal["muon"], Marker.FIXED] = "muon"
    """Muon for matrices and experts, and AdamW for embeddings, the head and vectors."""
    mu: Beta = 0.95
    """The momentum of matrices."""
    betas1: Beta = 0.9
    """For the weights that AdamW updates, the decay rate of the gradient's moving average."""
    betas2: Beta = 0.95
    """For the weights that AdamW updates, the decay rate of the squared gradient's moving average."""


class SignSGDConfig(_OptimizerOptions):
    type: Annotated[Literal["sign_sgd"], Marker.FIXED] = "sign_sgd"
    """Steps by the sign of the gradient, and keeps no state."""


OptimizerConfig = AdamWConfig | MuonConfig | SignSGDConfig


class _SchedulerOptions(Options):
    warmup_steps: NonNegativeInt = 10
    """The learning rate rises linearly, and reaches its peak at this step."""
    min_lr: NonNegativeFloat = 0.0
    """The rate at which the warm-up starts and the decay ends."""


class ConstantSchedulerConfig(_SchedulerOptions):
    type: Literal["constant"] = "constant"
    """Stays at the peak rate, after any warm-up."""
    warmup_steps: NonNegativeInt = 0
    """The learning rate rises linearly, and reaches its peak at this step."""

    @property
    def needs_total_steps(self) -> bool:
        return False


class LinearSchedulerConfig(_SchedulerOptions):
    type: Literal["linear"] = "linear"
    """Warms up, stays at the peak rate, and then decays linearly."""
    decay_steps: NonNegativeInt = 10
    """The learning rate falls linearly over this many steps at the end of the run."""

    @property
    def needs_total_steps(self) -> bool:
        return self.decay_steps > 0


class CosineSchedulerConfig(_SchedulerOptions):
    type: Literal["cosine"] = "cosine"
    """Warms up, and then decays along half a cosine until the run ends."""

    @property
    def needs_total_steps(self) -> bool:
        return True


SchedulerConfig = ConstantSchedulerConfig | LinearSchedulerConfig | CosineSchedulerConfig


class TrainingOptions(Options):
    """The options that an RL config has under `[trainer]`, and an SFT config at its top level."""

    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    """The most tokens in one forward pass. It decides how much memory is used, and never changes the result.

    `auto` is up to 1280 on a CPU, and 8192 on a GPU. A longer sequence runs alone, so a prompt over this size is
    computed again for each reply. To avoid that on a CPU, `auto` takes up to 1.5 times the longest sequence.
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
    """The `[trainer]` table of an RL config."""

    loss: LossConfig = Field(default_factory=IPOConfig, discriminator="type")
    """The loss on tokens that have an advantage."""
    model: TrainerModelConfig = Field(default_factory=TrainerModelConfig)
    """How the model is trained: adapters, sharding, memory and kernels."""
