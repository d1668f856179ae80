"""How many tokens go through the model at a time."""

from collections.abc import Sequence
from typing import Literal

import torch

from ramet.model.language_model import LanguageModel
from ramet.records import Sample
from ramet.train.balance import pack_for
from ramet.train.forest import Forest

Budget = int | Literal["auto"]
"""`micro_batch_tokens`"""
LONG_PATH_ROOM = {"cpu": 1.5}
"""Under `auto`, a forest may be this many times the longest path, where that spares a long prompt's repeats."""


def forests_for(model: LanguageModel, samples: Sequence[Sample], budget: Budget) -> list[Forest]:
    ranks = model.mesh.data_ranks
    if not model.shares_prefixes:
        return pack_for(samples, 0, ranks)  # each path stands alone, with the samples that lie along it
    forests = pack_for(samples, usual := _usual_size(budget, model.device), ranks)
    if budget != "auto" or len(forests) <= ranks:
        return forests
    # Every forest but the first shares the memory with the gradient.
    forests = pack_for(samples, reduced := int(0.9 * usual), ranks)
    if (room := _room_around(max(len(sample.token_ids) for sample in samples), model.device)) > reduced:
        larger = pack_for(samples, room, ranks)
        if token_count(larger) < 0.75 * token_count(forests):
            return larger
    return forests


def largest_forest(budget: Budget, device: torch.device, sequences: int, length: int) -> int:
    """In tokens, for that many sequences of up to that length. One that is over the budget runs alone."""
    room = _room_around(length, device) if budget == "auto" else 0
    return min(max(length, room, _usual_size(budget, device)), sequences * length)


def token_count(forests: Sequence[Forest]) -> int:
    return sum(len(forest.tokens) for forest in forests)


def _usual_size(budget: Budget, device: torch.device) -> int:
    if budget != "auto":
        return budget
    return 1280 if device.type == "cpu" else 8192


def _room_around(path: int, device: torch.device) -> int:
    return int(LONG_PATH_ROOM.get(device.type, 0) * path)
