"""Says which tokens of a batch belong to which part of the loss. This module does not import torch.

The loss is the sum of three parts:

- `rl` is a policy-gradient loss, on tokens that have an advantage.
- `ce` is cross-entropy, as in supervised fine-tuning.
- `ref_kl` is the reverse KL divergence to a teacher, as in on-policy distillation.

Each target of a `Sample` has a weight for each part, and is a member of the parts for which that weight is not 0.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from ramet.records import Sample, Targets
from ramet.train.config import LossConfig

Mask = NDArray[np.bool_]

PART_INPUTS = {"rl": ("logprob", "advantage"), "ce": (), "ref_kl": ("logprob", "ref_logprob")}
"""The fields of a target that each part's formula takes, after the trainer's own log-probabilities."""


@dataclass(frozen=True)
class LossSpec:
    """Tells the trainer which loss to take the gradient of."""

    rl: LossConfig | None = None
    """The formula of the `rl` part. None stands for the plain `-advantage * log p`."""
    divisors: Mapping[str, int] = field(default_factory=dict)
    """The number that each part's sum is divided by. A part that is not listed stays a sum."""


def part_members(targets: Targets) -> dict[str, Mask]:
    """Return, for each part of the loss, a mask of the targets that are its members."""
    masks = {part: targets[f"{part}_weight"] != 0 for part in PART_INPUTS}
    masks["rl"] &= targets["advantage"] != 0
    return masks


def sampled_members(targets: Targets) -> Mask:
    """Return a mask of the trained targets that the policy sampled, and for which the sampler's value is known."""
    masks = part_members(targets)
    return (masks["rl"] | masks["ref_kl"]) & ~np.isnan(targets["logprob"])


def count_members(samples: Iterable[Sample]) -> dict[str, int]:
    """Count the members of each part of the loss. Dividing by these counts turns each sum into a mean."""
    counts = dict.fromkeys(PART_INPUTS, 0)
    for sample in samples:
        for part, mask in part_members(sample.targets).items():
            counts[part] += int(mask.sum())
    return counts


def count_trained_tokens(samples: Iterable[Sample]) -> int:
    """Count the targets that are members of at least one part."""
    total = 0
    for sample in samples:
        masks = list(part_members(sample.targets).values())
        total += int(np.any(masks, axis=0).sum())
    return total


def keep_trained_targets(samples: Iterable[Sample]) -> list[Sample]:
    """Return the samples without the targets that belong to no part, so that nothing is computed for those."""
    trained = []
    for sample in samples:
        if sample.sampling_mask is None:
            targets, _ = _select(sample.targets, list(PART_INPUTS))
            trained.append(replace(sample, targets=targets))
            continue
        # A token that top-p or top-k sampled is normalised over its sampling mask, but only as a sample of the policy.
        # For cross-entropy the same token stands a second time, without a mask.
        policy_targets, is_selected = _select(sample.targets, ["rl", "ref_kl"])
        masks = [mask for mask, selected in zip(sample.sampling_mask, is_selected, strict=True) if selected]
        trained.append(replace(sample, targets=policy_targets, sampling_mask=masks))
        ce_targets, _ = _select(sample.targets, ["ce"])
        trained.append(replace(sample, targets=ce_targets, sampling_mask=None))
    return trained


def _select(targets: Targets, parts: Sequence[str]) -> tuple[Targets, Mask]:
    """Return the members of these parts, and a mask that says which of the targets they are.

    Fields that the parts do not read are set to 0, so a NaN in such a field cannot reach the gradient.
    """
    members = part_members(targets)
    cleaned = np.zeros_like(targets)
    is_selected = np.zeros(len(targets), bool)
    for part in parts:
        is_selected |= members[part]
        for name in ("index", "temperature", f"{part}_weight", *PART_INPUTS[part]):
            np.copyto(cleaned[name], targets[name], where=members[part])
    return cleaned[is_selected], is_selected
