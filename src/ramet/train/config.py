import logging
import math
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from ramet.options import Marker, Options

logger = logging.getLogger(__name__)

Beta = Annotated[float, Field(ge=0, lt=1)]


class IPOConfig(Options):
    type: Literal["ipo"] = "ipo"
    eps: PositiveFloat = 0.3
    """A token is trained while the trainer's probability is within this of the sampler's."""
    adv_tau: PositiveFloat = 1.0
    """Scales every advantage."""


class AdamWConfig(Options):
    type: Annotated[Literal["adamw"], Marker.FIXED] = "adamw"
    lr: NonNegativeFloat = 1e-6
    """The learning rate."""
    weight_decay: NonNegativeFloat | Literal["auto"] = "auto"
    """`auto` is 0."""
    max_norm: Annotated[float, Field(allow_inf_nan=True)] | None = 1.0
    """The gradient is clipped to this norm. None, 0, inf and negative values all mean no clipping."""
    betas1: Beta = 0.9
    """Decay of the gradient's moving average."""
    betas2: Beta = 0.999
    """Decay of the squared gradient's moving average."""

    @field_validator("max_norm")
    @classmethod
    def _none_unless_it_clips(cls, value: float | None) -> float | None:
        if value is not None and math.isnan(value):
            raise ValueError("max_norm cannot be NaN. For no clipping, set it to 0.")
        if value is not None and value < 0:
            logger.warning("max_norm is negative (%s), so gradients are not clipped.", value)
        return value if value is not None and 0 < value < math.inf else None


class TrainerConfig(Options):
    micro_batch_tokens: PositiveInt | Literal["auto"] = "auto"
    """Forest tokens per forward pass. It sets memory, never the result. `auto`: 1280 on a CPU, else 8192."""
    loss: IPOConfig = Field(default_factory=IPOConfig)
    optim: AdamWConfig = Field(default_factory=AdamWConfig)
