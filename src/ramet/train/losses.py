"""Per-token losses. p is the trainer's probability, q the sampler's, r = p / q, and A the advantage.

Each is given only the tokens that are its members, as tensors [T].

The user's own per-token loss, held to its contract.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ramet.errors import UserError, is_out_of_memory
from ramet.system.user_code import import_object, user_traceback
from ramet.train.config import CISPOConfig, CustomLossConfig, IcePopConfig, IPOConfig, LossConfig, PPOConfig

MAX_LOG_RATIO = math.log(1e4)
REF_KL_MAX_DROP = 0.2

Losses = tuple[Tensor, Tensor | None]
"""A loss per token and, where there is a trust region, which tokens are outside it."""
RLLoss = Callable[[Tensor, Tensor, Tensor], Losses]
"""Of log p, log q and A."""


def build_rl_loss(config: LossConfig) -> RLLoss:
    formula: RLLoss
    match config.type:
        case "ipo":
            formula = partial(ipo, config)
        case "icepop":
            formula = partial(icepop, config)
        case "ppo":
            formula = partial(ppo, config)
        case "cispo":
            formula = partial(cispo, config)
        case "custom":
            formula = CustomLoss(config)
    return lambda logprobs, sampled, advantages: formula(logprobs, sampled, advantages * config.adv_tau)


def ipo(config: IPOConfig, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> Losses:
    outside = (logprobs.detach().exp() - sampler_logprobs.exp()).abs() > config.eps
    return -advantages.masked_fill(outside, 0) * _capped_ratio(logprobs, sampler_logprobs), outside


def icepop(config: IcePopConfig, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> Losses:
    log_ratio, (low, high) = logprobs - sampler_logprobs, _log_bounds(config)
    outside = (log_ratio < low) | (log_ratio > high)
    return -advantages.masked_fill(outside, 0) * log_ratio.masked_fill(outside, 0).exp(), outside


def ppo(config: PPOConfig, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> Losses:
    free = -advantages * _capped_ratio(logprobs, sampler_logprobs)
    clipped = -advantages * (logprobs - sampler_logprobs).clamp(*_log_bounds(config)).exp()
    outside = clipped > free
    return clipped.where(outside, free), outside


def cispo(config: CISPOConfig, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> Losses:
    log_ratio, (low, high) = logprobs.detach() - sampler_logprobs, _log_bounds(config)
    return -log_ratio.clamp(low, high).exp() * advantages * logprobs, (log_ratio < low) | (log_ratio > high)


def cross_entropy(logprobs: Tensor) -> Losses:
    return -logprobs, None


def ref_kl(logprobs: Tensor, sampler_logprobs: Tensor, ref_logprobs: Tensor) -> Losses:
    """The reverse KL to a teacher, as a policy gradient whose advantage is log p_ref - log p."""
    outside = logprobs.detach().exp() - sampler_logprobs.exp() < -REF_KL_MAX_DROP
    advantages = (ref_logprobs - logprobs.detach()).masked_fill(outside, 0)
    return -advantages * _capped_ratio(logprobs, sampler_logprobs), outside


def _capped_ratio(logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """min(r, C), with the gradient of log p kept at that size where a plain clamp would drop it."""
    log_ratio = (logprobs.detach() - sampler_logprobs).clamp(max=MAX_LOG_RATIO)
    return (log_ratio + (logprobs - logprobs.detach())).exp()


def _log_bounds(config: IcePopConfig | PPOConfig | CISPOConfig) -> tuple[float, float]:
    return math.log(config.ratio_low) if config.ratio_low else -math.inf, math.log(config.ratio_high)


ARGUMENTS = "logprobs", "sampler_logprobs", "advantages"


class CustomLoss:
    def __init__(self, config: CustomLossConfig) -> None:
        self._function, self._kwargs = import_object(config.import_path), config.kwargs
        self._name = f"The loss {config.import_path}"
        try:
            inspect.signature(self._function).bind(*ARGUMENTS, **self._kwargs)
        except (TypeError, ValueError) as error:
            call = ", ".join([*ARGUMENTS, *(f"{key}=..." for key in self._kwargs)])
            raise UserError(f"{self._name} must be a function that takes ({call}): {error}.") from None

    def __call__(self, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> tuple[Tensor, None]:
        leaf = logprobs.detach().requires_grad_()
        try:
            with torch.enable_grad():
                losses = self._function(leaf.clone(), sampler_logprobs, advantages, **self._kwargs)
                self._check(losses, len(leaf))
                # Its backward pass runs here too, so that a failure in that is also reported as the user's.
                (slopes,) = torch.autograd.grad(losses.sum(), leaf)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            raise UserError(f"{self._name} failed:\n{user_traceback(error)}") from None
        return losses.detach() + slopes * (logprobs - logprobs.detach()), None

    def _check(self, losses: object, count: int) -> None:
        if not isinstance(losses, Tensor) or losses.shape != (count,):
            found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise UserError(f"{self._name} must return one loss per token, a tensor of shape [{count}], not {found}.")
        if not losses.requires_grad:
            raise UserError(f"{self._name} returned a loss with no gradient. It must depend on its first argument.")
