"""Per-token losses. p is the trainer's probability, q the sampler's, r = p / q, and A the advantage."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ramet.model.head import TokenLoss
from ramet.records import Sample
from ramet.train.config import IPOConfig

MAX_LOG_RATIO = math.log(1e4)


def capped_ratio(logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """min(r, C), with the gradient of log p kept at that size where a plain clamp would drop it."""
    log_ratio = (logprobs.detach() - sampler_logprobs).clamp(max=MAX_LOG_RATIO)
    return (log_ratio + (logprobs - logprobs.detach())).exp()


def ipo(config: IPOConfig, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> Tensor:
    trusted = (logprobs.detach().exp() - sampler_logprobs.exp()).abs() <= config.eps
    return -advantages * trusted * capped_ratio(logprobs, sampler_logprobs)


def has_signal(targets: NDArray[np.void]) -> NDArray[np.bool_]:
    """The targets that are members of the loss. The rest cost nothing, and cannot spread a NaN."""
    return (targets["rl_weight"] != 0) & (targets["advantage"] != 0)


class StepLoss:
    """The loss of one step. Tokens are counted over the whole step first, so the split into forests cannot matter."""

    def __init__(self, config: IPOConfig, samples: Sequence[Sample]) -> None:
        self._config = config
        self._count = sum(len(sample.targets) for sample in samples)

    def on(self, targets: NDArray[np.void], device: torch.device) -> TokenLoss:
        sampler_logprobs, advantages, weights = (
            torch.as_tensor(targets[name].copy(), device=device) for name in ("logprob", "advantage", "rl_weight")
        )

        def token_loss(span: slice, logprobs: Tensor) -> Tensor:
            losses = ipo(self._config, logprobs, sampler_logprobs[span], advantages[span] * self._config.adv_tau)
            return (losses * weights[span]).sum() / self._count

        return token_loss
