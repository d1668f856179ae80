"""The loss of a step: the sum of three parts, rl, ce and ref_kl, each a weighted mean over its own member tokens."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ramet.model.head import ChunkLoss
from ramet.records import Metrics, Sample
from ramet.train.losses import Losses, RLLoss, cross_entropy, ref_kl

INPUTS = {"rl": ("logprob", "advantage"), "ce": (), "ref_kl": ("logprob", "ref_logprob")}
"""The fields of a target that each part's formula takes, after the trainer's log-probabilities."""


def members(targets: NDArray[np.void]) -> dict[str, NDArray[np.bool_]]:
    """By part, the targets that are in its sum and its count."""
    masks = {part: targets[f"{part}_weight"] != 0 for part in INPUTS}
    masks["rl"] &= targets["advantage"] != 0
    return masks


def policy_members(targets: NDArray[np.void]) -> NDArray[np.bool_]:
    """The targets that are trained as draws of the policy, and so have a sampler's log-probability."""
    masks = members(targets)
    return masks["rl"] | masks["ref_kl"]


class StepLoss:
    """Tokens are counted over the whole step first, so the split into forests cannot matter."""

    def __init__(self, rl_loss: RLLoss, samples: Sequence[Sample]) -> None:
        self._formulas: dict[str, Callable[..., Losses]] = {"rl": rl_loss, "ce": cross_entropy, "ref_kl": ref_kl}
        self._totals: dict[str, Tensor | float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self.trained_tokens = 0
        self.samples: list[Sample] = []
        """What the model must score: the targets that are members of some part."""
        for sample in samples:
            masks = members(sample.targets)
            self._counts.update({part: int(mask.sum()) for part, mask in masks.items()})
            self.trained_tokens += int(np.any(list(masks.values()), axis=0).sum())
            self.samples += _trained(sample, masks)
        self.scored_tokens = sum(len(sample.targets) for sample in self.samples)
        self.sampled_tokens = sum(int(policy_members(sample.targets).sum()) for sample in self.samples)

    def on(self, targets: NDArray[np.void], device: torch.device) -> ChunkLoss:
        parts = [self._part_on(part, targets, mask, device) for part, mask in members(targets).items() if mask.any()]
        return lambda span, logprobs: sum((part(span, logprobs) for part in parts), logprobs.new_zeros(()))

    def metrics(self) -> Metrics:
        """Once this rank's targets have been scored. The step's are the sum over ranks."""
        metrics = {key: float(total) for key, total in self._totals.items()}
        return {"loss/mean": sum(metrics.get(f"loss/{part}", 0.0) for part in INPUTS)} | metrics

    def _part_on(
        self, part: str, targets: NDArray[np.void], mask: NDArray[np.bool_], device: torch.device
    ) -> ChunkLoss:
        numbers, count = np.flatnonzero(mask), self._counts[part]
        places = torch.as_tensor(numbers, device=device)
        weights, *inputs = (
            torch.as_tensor(targets[name][mask], device=device) for name in (f"{part}_weight", *INPUTS[part])
        )

        def token_loss(span: slice, logprobs: Tensor) -> Tensor:
            own = slice(*np.searchsorted(numbers, [span.start, span.stop]).tolist())
            if own.start == own.stop:
                return logprobs.new_zeros(())
            losses, outside = self._formulas[part](logprobs[places[own] - span.start], *(x[own] for x in inputs))
            loss = (losses * weights[own]).sum() / count
            self._totals[f"loss/{part}"] += loss.detach()
            if outside is not None:
                self._totals[f"outside_trust_region/{part}"] += outside.sum() / count
            return loss

        return token_loss


def _trained(sample: Sample, masks: dict[str, NDArray[np.bool_]]) -> Iterator[Sample]:
    if sample.sampling_mask is None:
        yield replace(sample, targets=_only(sample.targets, masks)[0])
        return
    # Only what the policy drew is normalised over a kept set. For ce, the same token stands again without one.
    targets, chosen = _only(sample.targets, {part: masks[part] for part in ("rl", "ref_kl")})
    yield replace(
        sample,
        targets=targets,
        sampling_mask=[ids for ids, used in zip(sample.sampling_mask, chosen, strict=True) if used],
    )
    yield replace(sample, targets=_only(sample.targets, {"ce": masks["ce"]})[0], sampling_mask=None)


def _only(targets: NDArray[np.void], masks: dict[str, NDArray[np.bool_]]) -> tuple[NDArray[np.void], NDArray[np.bool_]]:
    """The members of these parts, and which they are. Fields that they do not use are 0, so a NaN there is gone."""
    clean, chosen = np.zeros_like(targets), np.zeros(len(targets), bool)
    for part, mask in masks.items():
        chosen |= mask
        for name in ("index", "temperature", f"{part}_weight", *INPUTS[part]):
            np.copyto(clean[name], targets[name], where=mask)
    return clean[chosen], chosen
