"""The formulas of the per-token losses, and `BatchLoss`, which applies them to the targets of a batch.

In the formulas, p is a token's probability under the trainer and q is its probability under the sampler.
The importance ratio is r = p / q, and A is the advantage. Every argument is a tensor with one value for each token.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ramet.errors import UserError, is_out_of_memory
from ramet.model.head import ChunkLoss
from ramet.records import Metrics, Targets
from ramet.system.user_code import user_traceback
from ramet.train.config import CISPOConfig, CustomLossConfig, IcePopConfig, IPOConfig, LossConfig, PPOConfig
from ramet.train.loss_parts import PART_INPUTS, LossSpec, Mask, part_members

MAX_LOG_RATIO = math.log(1e4)
"""The importance ratio is capped at 10,000, so that a very unlikely token cannot overflow the loss."""
REF_KL_MAX_DROP = 0.2
"""Distillation skips a token whose probability has already fallen this far below the sampler's."""


class TokenLosses(NamedTuple):
    """What a formula returns."""

    losses: Tensor
    outside_trust_region: Tensor | None = None
    """A mask of the tokens that the formula clipped or skipped, if it has a trust region."""


RLLoss = Callable[[Tensor, Tensor, Tensor], TokenLosses]
"""A formula of log p, log q and A."""


def policy_gradient(logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> TokenLosses:
    """Return -A * log p, which is also cross-entropy with a weight for each token."""
    return TokenLosses(-advantages * logprobs)


def ipo(config: IPOConfig, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> TokenLosses:
    """Return -A * r for the tokens where p is within `eps` of q, and 0 for the others."""
    outside = (logprobs.detach().exp() - sampler_logprobs.exp()).abs() > config.eps
    ratio = _capped_ratio(logprobs, sampler_logprobs)
    return TokenLosses(-advantages.masked_fill(outside, 0) * ratio, outside)


def icepop(config: IcePopConfig, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> TokenLosses:
    """Return -A * r for the tokens where r is within its bounds, and 0 for the others."""
    log_ratio = logprobs - sampler_logprobs
    low, high = _log_bounds(config)
    outside = (log_ratio < low) | (log_ratio > high)
    ratio = log_ratio.masked_fill(outside, 0).exp()
    return TokenLosses(-advantages.masked_fill(outside, 0) * ratio, outside)


def ppo(config: PPOConfig, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> TokenLosses:
    """Return PPO's clipped surrogate, max(-A * r, -A * clip(r))."""
    low, high = _log_bounds(config)
    unclipped = -advantages * _capped_ratio(logprobs, sampler_logprobs)
    clipped = -advantages * (logprobs - sampler_logprobs).clamp(low, high).exp()
    outside = clipped > unclipped
    return TokenLosses(clipped.where(outside, unclipped), outside)


def cispo(config: CISPOConfig, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> TokenLosses:
    """Return -clip(r) * A * log p, where no gradient flows through the clipped ratio."""
    log_ratio = logprobs.detach() - sampler_logprobs
    low, high = _log_bounds(config)
    outside = (log_ratio < low) | (log_ratio > high)
    return TokenLosses(-log_ratio.clamp(low, high).exp() * advantages * logprobs, outside)


def cross_entropy(logprobs: Tensor) -> TokenLosses:
    """Return -log p."""
    return TokenLosses(-logprobs)


def ref_kl(logprobs: Tensor, sampler_logprobs: Tensor, ref_logprobs: Tensor) -> TokenLosses:
    """Return the reverse KL to a teacher, as a policy gradient whose advantage is log p_teacher - log p."""
    outside = logprobs.detach().exp() - sampler_logprobs.exp() < -REF_KL_MAX_DROP
    advantages = (ref_logprobs - logprobs.detach()).masked_fill(outside, 0)
    return TokenLosses(-advantages * _capped_ratio(logprobs, sampler_logprobs), outside)


def _capped_ratio(logprobs: Tensor, sampler_logprobs: Tensor) -> Tensor:
    """Return min(r, cap). Unlike a plain clamp, this still passes a gradient, of the cap's size, above the cap."""
    log_ratio = (logprobs.detach() - sampler_logprobs).clamp(max=MAX_LOG_RATIO)
    return (log_ratio + (logprobs - logprobs.detach())).exp()


def _log_bounds(config: IcePopConfig | PPOConfig | CISPOConfig) -> tuple[float, float]:
    low = math.log(config.ratio_low) if config.ratio_low else -math.inf
    return low, math.log(config.ratio_high)


class CustomLoss:
    """Calls the user's per-token loss, and reports whatever goes wrong in it as the user's mistake."""

    def __init__(self, config: CustomLossConfig) -> None:
        self._function = config.load_function()
        self._kwargs = config.kwargs
        self._name = f"The loss {config.import_path}"

    def __call__(self, logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> TokenLosses:
        leaf = logprobs.detach().requires_grad_()
        try:
            with torch.enable_grad():
                losses = self._function(leaf.clone(), sampler_logprobs, advantages, **self._kwargs)
                self._check_result(losses, len(leaf))
                # The function's backward pass runs here too, so that a failure in it is also reported as the user's.
                (grads,) = torch.autograd.grad(losses.sum(), leaf)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            raise UserError(f"{self._name} failed:\n{user_traceback(error)}") from None
        # This has the value and the gradient of the user's loss, without its graph.
        return TokenLosses(losses.detach() + grads * (logprobs - logprobs.detach()))

    def _check_result(self, losses: object, count: int) -> None:
        if not isinstance(losses, Tensor) or losses.shape != (count,):
            found = f"shape {list(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise UserError(f"{self._name} must return one loss per token, a tensor of shape [{count}], not {found}.")
        if not losses.requires_grad:
            raise UserError(f"{self._name} returned a loss with no gradient. It must depend on its first argument.")


def build_rl_loss(config: LossConfig | None) -> RLLoss:
    """Return the formula that a `trainer.loss` table selects, or the plain policy gradient for None."""
    if config is None:
        return policy_gradient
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

    def with_scaled_advantages(logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor) -> TokenLosses:
        return formula(logprobs, sampler_logprobs, advantages * config.adv_tau)

    return with_scaled_advantages


class BatchLoss:
    """Computes the loss of one batch on one rank, a micro-batch at a time, and keeps running totals of it.

    Every part is a sum over tokens, divided by a number that is fixed beforehand.
    The result therefore cannot depend on how the batch is split into micro-batches.
    """

    def __init__(self, spec: LossSpec, defer_errors: bool = False) -> None:
        """With `defer_errors`, an error in the user's loss is kept in `failure`, and the pass goes on without it.

        That is needed on several ranks, where the others wait for this one in the collectives of the pass.
        """
        self._formulas: dict[str, Callable[..., TokenLosses]] = {
            "rl": build_rl_loss(spec.rl),
            "ce": cross_entropy,
            "ref_kl": ref_kl,
        }
        self._divisors = spec.divisors
        self._defer_errors = defer_errors
        self._totals: dict[str, Tensor | float] = defaultdict(float)
        self.failure: UserError | None = None

    def for_targets(self, targets: Targets, device: torch.device) -> ChunkLoss:
        """Return the function that the output head calls for each chunk of a micro-batch's targets."""
        part_losses = []
        for part, mask in part_members(targets).items():
            if mask.any():
                part_losses.append(self._part_loss(part, targets, mask, device))

        def chunk_loss(chunk: slice, logprobs: Tensor) -> Tensor:
            total = logprobs.new_zeros(())
            for part_loss in part_losses:
                total = total + part_loss(chunk, logprobs)
            return total

        return chunk_loss

    def metrics(self) -> Metrics:
        """Return this rank's share of the loss and of its parts. The batch's values are the sums over all ranks."""
        metrics = {key: float(total) for key, total in self._totals.items()}
        loss = sum(metrics.get(f"loss/{part}", 0.0) for part in PART_INPUTS)
        return {"loss": loss} | metrics

    def _part_loss(self, part: str, targets: Targets, mask: Mask, device: torch.device) -> ChunkLoss:
        member_indices = np.flatnonzero(mask)
        member_indices_on_device = torch.as_tensor(member_indices, device=device)
        weights = torch.as_tensor(targets[f"{part}_weight"][mask], device=device)
        inputs = [torch.as_tensor(targets[name][mask], device=device) for name in PART_INPUTS[part]]
        divisor = self._divisors.get(part) or 1

        def part_loss(chunk: slice, logprobs: Tensor) -> Tensor:
            first, last = np.searchsorted(member_indices, [chunk.start, chunk.stop]).tolist()
            if first == last:
                return logprobs.new_zeros(())
            member_logprobs = logprobs[member_indices_on_device[first:last] - chunk.start]
            result = self._apply(part, member_logprobs, [values[first:last] for values in inputs])
            loss = (result.losses * weights[first:last]).sum() / divisor
            self._totals[f"loss/{part}"] += loss.detach()
            if result.outside_trust_region is not None:
                self._totals[f"outside_trust_region/{part}"] += result.outside_trust_region.sum() / divisor
            return loss

        return part_loss

    def _apply(self, part: str, logprobs: Tensor, inputs: list[Tensor]) -> TokenLosses:
        if self.failure is None:
            try:
                return self._formulas[part](logprobs, *inputs)
            except UserError as error:
                if not self._defer_errors:
                    raise
                self.failure = UserError(str(error))  # A new error has no traceback to keep tensors alive.
        return TokenLosses(logprobs * 0)
