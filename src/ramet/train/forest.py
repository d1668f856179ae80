"""Packing samples into forests: trees of tokens laid out depth-first, in which a shared prefix stands once."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from ramet.model.moe import ROUTER_CHOOSES
from ramet.model.vision import TokenSpan
from ramet.records import Ints, Sample
from ramet.sampling_masks import SamplingMask

TOKEN_BITS = 24
PASS_COST = 16
"""What one more forward pass costs, in tokens, when choosing where to split."""
WHOLE_VOCABULARY = np.empty(0, np.int32)
"""The kept set of a target that was drawn without top-p or top-k."""


@dataclass(frozen=True)
class Forest:
    tokens: Ints  # [N]
    positions: Ints  # [N] a node's depth
    ends: Ints  # [N] where a node's subtree ends: query q sees key k when k <= q < ends[k]
    counted: NDArray[np.bool_]  # [N] false for padding, and for ancestors that an earlier forest has too
    routes: NDArray[np.int16] | None  # [N, layers, k] the experts to replay, or `ROUTER_CHOOSES`
    targets: NDArray[np.void]  # [T] `TARGET` records, ordered by node, temperature and kept set
    target_nodes: Ints  # [T] the node that predicts each target
    target_tokens: Ints  # [T]
    target_origins: Ints  # [T] each target's place among those of all the packed samples, one after another
    target_sets: Ints  # [T] each target's place in `sampling_masks`
    sampling_masks: list[NDArray[np.int32]]  # all different; the first is `WHOLE_VOCABULARY`
    spans: list[TokenSpan]  # the tokens again, as pieces of the samples' sequences

    @property
    def has_images(self) -> bool:
        return any(span.images for span in self.spans)


@dataclass
class _Path:
    """From a root to a leaf, with the samples that lie along it."""

    keys: Ints
    shared: int
    """How many nodes it has in common with the path before it."""
    samples: list[tuple[Sample, int]] = field(default_factory=list)
    """Each with the origin of its first target."""


def pack(samples: Sequence[Sample], budget: int, fill: int = 1) -> list[Forest]:
    """Forests of at most `budget` tokens, with each target in one. A single path over the budget stands alone.

    With `fill`, they are cut smaller, to come as near as they can to a multiple of that many.
    The result does not depend on the order of `samples`.
    """
    paths = _leaf_paths(samples)
    cuts = _cheapest_cuts(paths, budget, PASS_COST) if fill == 1 else _even_cuts(paths, budget, fill)
    return [_lay_out(paths[start:stop]) for start, stop in pairwise(cuts)]


def _keys(sample: Sample) -> Ints:
    """Nodes merge where these agree: the token in the low 24 bits, and a hash of its route and image above them."""
    keys = sample.token_ids[: sample.targets["index"].max()]  # those from the last target on predict nothing
    if sample.routes is not None or sample.images:
        keys = keys.copy()
    if sample.routes is not None:
        routes = sample.routes[: len(keys)].reshape(len(keys), -1) + 1
        keys += routes @ np.random.default_rng(0).integers(2**39, size=routes.shape[1]) << TOKEN_BITS
    for image in sample.images:
        keys[image.places[image.places < len(keys)]] += int(image.digest, 16) % 2**39 << TOKEN_BITS
    return keys


@dataclass(eq=False)
class _Entry:
    """A sample to be sorted. Its bytes are made for each comparison, since an episode's turns share their tokens."""

    sample: Sample
    origin: int
    keys: Ints

    def __lt__(self, other: "_Entry") -> bool:
        # Any order by content is depth-first, as it keeps those with a common prefix together.
        pairs = (
            (self.keys, other.keys),
            (self.sample.token_ids, other.sample.token_ids),
            (self.sample.targets, other.sample.targets),
        )
        for own, theirs in pairs:
            own_bytes = own.tobytes()
            their_bytes = theirs.tobytes()
            if own_bytes != their_bytes:
                return own_bytes < their_bytes
        return False


def _leaf_paths(samples: Sequence[Sample]) -> list[_Path]:
    origins = accumulate((len(sample.targets) for sample in samples), initial=0)
    trained = [(sample, origin) for sample, origin in zip(samples, origins, strict=False) if len(sample.targets)]
    paths: list[_Path] = []
    for entry in sorted(_Entry(sample, origin, _keys(sample)) for sample, origin in trained):
        keys = entry.keys
        shared = _common_length(paths[-1].keys, keys) if paths else 0
        if paths and shared == len(paths[-1].keys):
            paths[-1].keys = keys
        else:
            paths.append(_Path(keys, shared))
        paths[-1].samples.append((entry.sample, entry.origin))
    return paths


def _common_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _even_cuts(paths: list[_Path], budget: int, multiple: int) -> list[int]:
    def fewest(size: int) -> list[int]:
        return _cheapest_cuts(paths, size, pass_cost=budget)

    room = math.ceil((len(fewest(budget)) - 1) / multiple) * multiple
    return fewest(bisect_left(range(budget), True, key=lambda size: len(fewest(size)) - 1 <= room))


def _cheapest_cuts(paths: list[_Path], budget: int, pass_cost: int) -> list[int]:
    """Where forests start and end in `paths`, so that the fewest ancestors are repeated."""
    shared = np.array([path.shared for path in paths], dtype=np.int64)
    own_before = np.cumsum([0, *(len(path.keys) - path.shared for path in paths)])
    cost, start_of = np.zeros(len(paths) + 1), [0] * (len(paths) + 1)
    for stop in range(1, len(paths) + 1):
        earliest = min(int(np.searchsorted(own_before, own_before[stop] - budget)), stop - 1)
        starts = np.arange(earliest, stop)
        fits = (shared[starts] + own_before[stop] - own_before[starts] <= budget) | (starts == stop - 1)
        costs = np.where(fits, cost[starts] + shared[starts] + pass_cost, np.inf)
        cost[stop], start_of[stop] = costs.min(), earliest + int(costs.argmin())
    cuts = [len(paths)]
    while cuts[-1]:
        cuts.append(start_of[cuts[-1]])
    return cuts[::-1]


def _lay_out(paths: list[_Path]) -> Forest:
    size = paths[0].shared + sum(len(path.keys) - path.shared for path in paths)
    tokens, positions, ends = (np.empty(size, np.int64) for _ in range(3))
    columns, spans = [], []
    routes = None
    sampling_mask: list[SamplingMask] = []
    nodes, filled = np.empty(0, np.int64), 0  # nodes: those of the current path
    for path in paths:
        shared = path.shared if filled else 0
        own = np.arange(filled, filled + len(path.keys) - shared)
        tokens[own], positions[own] = path.keys[shared:] % 2**TOKEN_BITS, np.arange(shared, len(path.keys))
        nodes, filled = np.concatenate([nodes[:shared], own]), filled + len(own)
        ends[nodes] = filled
        spans.append(TokenSpan(path.samples[-1][0].images, shared, len(path.keys)))
        if (route := path.samples[-1][0].routes) is not None:  # that sample is the longest
            routes = np.full((size, *route.shape[1:]), ROUTER_CHOOSES, np.int16) if routes is None else routes
            routes[own] = route[shared : len(path.keys)]
        for sample, origin in path.samples:
            at = sample.targets["index"]
            columns.append((sample.targets, nodes[at - 1], sample.token_ids[at], origin + np.arange(len(at))))
            sampling_mask += [WHOLE_VOCABULARY] * len(at) if sample.sampling_mask is None else sample.sampling_mask
    targets, target_nodes, target_tokens, origins = map(np.concatenate, zip(*columns, strict=True))
    sets, sampling_masks = _distinct(sampling_mask)
    order = np.lexsort((sets, targets["temperature"], target_nodes))
    by_target = targets[order], target_nodes[order], target_tokens[order], origins[order], sets[order]
    return Forest(
        tokens, positions, ends, np.arange(size) >= paths[0].shared, routes, *by_target, sampling_masks, spans
    )


def _distinct(sampling_mask: list[SamplingMask]) -> tuple[Ints, list[NDArray[np.int32]]]:
    """Each set's place among the different ones, and those, ordered by content."""
    contents = [np.asarray(ids, np.int32).tobytes() for ids in sampling_mask]
    places = {content: place for place, content in enumerate(sorted({WHOLE_VOCABULARY.tobytes(), *contents}))}
    return np.array([places[content] for content in contents]), [np.frombuffer(content, np.int32) for content in places]
