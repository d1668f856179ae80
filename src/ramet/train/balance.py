"""Sharing a step's samples out among the ranks. Every rank works out the same plan, and takes its part."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ramet.model.mesh import Mesh
from ramet.model.moe import FREE
from ramet.model.sight import Span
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
    kept_sets=[WHOLE_VOCABULARY],
    spans=[],
)


def pack_for(samples: Sequence[Sample], budget: int, ranks: int) -> list[Forest]:
    """In as few rounds as the budget allows, cut as evenly as fills those rounds, the costliest first."""
    forests = pack(samples, budget, fill=ranks)
    return sorted(forests, key=cost, reverse=True) if ranks > 1 else forests


def own_forests(forests: list[Forest], mesh: Mesh) -> list[Forest]:
    """A forest for every round, even if it is idle, since all ranks must run the same collectives."""
    rounds = math.ceil(len(forests) / mesh.data_ranks)
    own = forests[mesh.data_rank :: mesh.data_ranks]
    return [_own_targets(_padded(forest, mesh.layout.cp), mesh) for forest in own + [IDLE] * (rounds - len(own))]


def own_span(forest: Forest, mesh: Mesh) -> slice:
    """Under context parallelism, the tokens that this rank has outside attention."""
    size = len(forest.tokens) // mesh.layout.cp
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
        spans=forest.spans + [Span((), 0, 1)] * extra,
        counted=np.pad(forest.counted, (0, extra)),
        routes=None if routes is None else np.pad(routes, [(0, extra), (0, 0), (0, 0)], constant_values=FREE),
    )


def _own_targets(forest: Forest, mesh: Mesh) -> Forest:
    span = own_span(forest, mesh)
    own = slice(*np.searchsorted(forest.target_nodes, [span.start, span.stop]))
    columns = "targets", "target_nodes", "target_tokens", "target_origins", "target_sets"
    return replace(forest, **{name: getattr(forest, name)[own] for name in columns})
