"""Sharing a step's samples out among the ranks. Every rank works out the same plan, and takes its part.

How many tokens go through the model at a time.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import torch

from ramet.model.language_model import LanguageModel
from ramet.model.moe import ROUTER_CHOOSES
from ramet.model.parallel.mesh import Mesh
from ramet.model.vision import TokenSpan
from ramet.records import TARGET, Sample
from ramet.train.forest import WHOLE_VOCABULARY, Forest, pack

PAIRS_PER_TOKEN = 16_384
"""About how many query-key pairs cost as much as a token's pass through the linear layers."""

_NOTHING = np.empty(0, np.int64)
IDLE = Forest(
    tokens=_NOTHING,
    positions=_NOTHING,
    ends=_NOTHING,
    counted=np.empty(0, bool),
    routes=None,
    targets=np.empty(0, TARGET),
    target_nodes=_NOTHING,
    target_tokens=_NOTHING,
    target_origins=_NOTHING,
    target_sets=_NOTHING,
    sampling_masks=[WHOLE_VOCABULARY],
    spans=[],
)


def pack_for(samples: Sequence[Sample], budget: int, ranks: int) -> list[Forest]:
    """In as few rounds as the budget allows, cut as evenly as fills those rounds, the costliest first."""
    forests = pack(samples, budget, fill=ranks)
    return sorted(forests, key=cost, reverse=True) if ranks > 1 else forests


def own_forests(forests: list[Forest], mesh: Mesh) -> list[Forest]:
    """A forest for every round, even if it is idle, since all ranks must run the same collectives."""
    rounds = math.ceil(len(forests) / mesh.dp_size)
    own = forests[mesh.dp_rank :: mesh.dp_size]
    return [_own_targets(_padded(forest, mesh.dims.cp), mesh) for forest in own + [IDLE] * (rounds - len(own))]


def own_span(forest: Forest, mesh: Mesh) -> slice:
    """Under context parallelism, the tokens that this rank has outside attention."""
    size = len(forest.tokens) // mesh.dims.cp
    return slice(mesh.cp_rank * size, (mesh.cp_rank + 1) * size)


def cost(forest: Forest) -> float:
    return len(forest.tokens) + int(forest.positions.sum()) / PAIRS_PER_TOKEN


def _padded(forest: Forest, multiple: int) -> Forest:
    """With tokens that are trees of their own."""
    length = len(forest.tokens)
    if not (extra := -length % multiple if length else multiple):
        return forest
    routes = forest.routes
    return replace(
        forest,
        tokens=np.pad(forest.tokens, (0, extra)),
        positions=np.pad(forest.positions, (0, extra)),
        ends=np.concatenate([forest.ends, length + 1 + np.arange(extra)]),
        spans=forest.spans + [TokenSpan((), 0, 1)] * extra,
        counted=np.pad(forest.counted, (0, extra)),
        routes=None if routes is None else np.pad(routes, [(0, extra), (0, 0), (0, 0)], constant_values=ROUTER_CHOOSES),
    )


def _own_targets(forest: Forest, mesh: Mesh) -> Forest:
    span = own_span(forest, mesh)
    own = slice(*np.searchsorted(forest.target_nodes, [span.start, span.stop]))
    columns = "targets", "target_nodes", "target_tokens", "target_origins", "target_sets"
    return replace(forest, **{name: getattr(forest, name)[own] for name in columns})


Budget = int | Literal["auto"]
"""`micro_batch_tokens`"""
LONG_PATH_ROOM = {"cpu": 1.5}
"""Under `auto`, a forest may be this many times the longest path, where that spares a long prompt's repeats."""


def forests_for(model: LanguageModel, samples: Sequence[Sample], budget: Budget) -> list[Forest]:
    ranks = model.mesh.dp_size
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
