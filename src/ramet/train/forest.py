"""Packs samples into forests, which are the trainer's only batch format.

A forest is a set of token trees, laid out depth-first in one flat array. Samples that start with the same tokens
share those nodes, so a prompt with eight replies is computed once, and so are the earlier turns of a conversation.
A node attends to its ancestors and to itself, and its position is its depth. Each sample therefore gets exactly the
result that it would get alone.

Packing has three steps. The samples are sorted into root-to-leaf paths, the list of paths is cut into runs that fit
the token budget, and each run is laid out as one forest.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from ramet.model.moe import ROUTER_CHOOSES
from ramet.model.vision import TokenSpan
from ramet.records import Ints, Sample, Targets
from ramet.sampling_masks import SamplingMask

TOKEN_BITS = 24
"""A node's key holds its token id in this many low bits."""
PASS_COST = 16
"""One more forward pass is taken to cost as much as this many tokens, when choosing where to cut."""
WHOLE_VOCABULARY = np.empty(0, np.int32)
"""The sampling mask of a target that was sampled without top-p or top-k."""


@dataclass(frozen=True)
class Forest:
    """One micro-batch. It has N nodes and T targets, where a target is a token whose log-probability is wanted."""

    tokens: Ints
    """[N] The token id of each node."""
    positions: Ints
    """[N] The depth of each node."""
    ends: Ints
    """[N] Where each node's subtree ends. Query `q` sees key `k` when `k <= q < ends[k]`."""
    is_first_copy: NDArray[np.bool_]
    """[N] False for padding, and for ancestors that an earlier forest of the batch holds too."""
    routes: NDArray[np.int16] | None
    """[N, layers, k] With router replay, the experts that each node must use, or `ROUTER_CHOOSES`."""
    targets: Targets
    """[T] The targets, ordered by node, temperature and sampling mask."""
    target_nodes: Ints
    """[T] The node whose output predicts each target."""
    target_tokens: Ints
    """[T] The token id of each target."""
    target_origins: Ints
    """[T] Each target's index among the targets of all the batch's samples, taken one sample after another."""
    target_masks: Ints
    """[T] Each target's index in `sampling_masks`."""
    sampling_masks: list[NDArray[np.int32]]
    """The distinct sampling masks of the targets. The first is always `WHOLE_VOCABULARY`."""
    spans: list[TokenSpan]
    """The nodes once more, as consecutive pieces of the samples, which tells the model where their images lie."""

    @property
    def has_images(self) -> bool:
        return any(span.images for span in self.spans)


@dataclass(eq=False)
class _KeyedSample:
    """A sample with the keys of its nodes. Sorting these brings the samples that share a prefix together."""

    sample: Sample
    first_target: int
    """The index of the sample's first target among the targets of the whole batch."""
    keys: Ints

    def __lt__(self, other: "_KeyedSample") -> bool:
        # Any order by content is depth-first. The bytes are made anew for each comparison, because the turns of
        # an episode share one array of tokens, and keeping a copy for each turn would take quadratic memory.
        pairs = (
            (self.keys, other.keys),
            (self.sample.token_ids, other.sample.token_ids),
            (self.sample.targets, other.sample.targets),
        )
        for left, right in pairs:
            left_bytes = left.tobytes()
            right_bytes = right.tobytes()
            if left_bytes != right_bytes:
                return left_bytes < right_bytes
        return False


@dataclass
class _Path:
    """The nodes from a root to a leaf, with the samples that lie along them."""

    keys: Ints
    shared: int
    """How many of its nodes the path before it has too."""
    samples: list[_KeyedSample] = field(default_factory=list)
    """Each is a prefix of the next, so the last one reaches the leaf."""


def pack(samples: Sequence[Sample], budget: int, multiple: int = 1) -> list[Forest]:
    """Pack the samples into forests of at most `budget` tokens. A single path over the budget gets a forest alone.

    With `multiple`, the forests are cut smaller, so that their number comes as near as it can to a multiple of it.
    Every target ends up in exactly one forest, and the result does not depend on the order of `samples`.
    """
    paths = _leaf_paths(samples)
    cuts = _cheapest_cuts(paths, budget, PASS_COST) if multiple == 1 else _even_cuts(paths, budget, multiple)
    return [_lay_out(paths[start:stop]) for start, stop in pairwise(cuts)]


def _node_keys(sample: Sample) -> Ints:
    """Return a key for each node of a sample. Two samples share their nodes for as long as the keys agree.

    A key holds the token id in its low bits, and above them a hash of the token's replayed experts and of its image.
    """
    # The tokens from the last target on predict nothing that is wanted, so they need no node.
    keys = sample.token_ids[: sample.targets["index"].max()]
    if sample.routes is not None or sample.images:
        keys = keys.copy()
    if sample.routes is not None:
        routes = sample.routes[: len(keys)].reshape(len(keys), -1) + 1
        multipliers = np.random.default_rng(0).integers(2**39, size=routes.shape[1])
        keys += (routes @ multipliers) << TOKEN_BITS
    for image in sample.images:
        image_hash = int(image.digest, 16) % 2**39
        keys[image.places[image.places < len(keys)]] += image_hash << TOKEN_BITS
    return keys


def _leaf_paths(samples: Sequence[Sample]) -> list[_Path]:
    """Return the root-to-leaf paths of the samples' trees, in depth-first order."""
    keyed_samples = []
    first_target = 0
    for sample in samples:
        if len(sample.targets):
            keyed_samples.append(_KeyedSample(sample, first_target, _node_keys(sample)))
        first_target += len(sample.targets)

    paths: list[_Path] = []
    for keyed in sorted(keyed_samples):
        shared = _common_prefix_length(paths[-1].keys, keyed.keys) if paths else 0
        if paths and shared == len(paths[-1].keys):
            paths[-1].keys = keyed.keys  # This sample extends the latest path.
        else:
            paths.append(_Path(keyed.keys, shared))
        paths[-1].samples.append(keyed)
    return paths


def _common_prefix_length(first: Ints, second: Ints) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


def _cheapest_cuts(paths: list[_Path], budget: int, pass_cost: int) -> list[int]:
    """Return the indices in `paths` at which forests start and end, chosen so that the fewest nodes are repeated.

    A forest that starts in the middle of a tree has to repeat the ancestors of its first path.
    Dynamic programming finds the cuts: `best_cost[stop]` is the lowest cost of packing `paths[:stop]`.
    """
    shared = np.array([path.shared for path in paths], dtype=np.int64)
    nodes_before = np.cumsum([0, *(len(path.keys) - path.shared for path in paths)])
    best_cost = np.zeros(len(paths) + 1)
    best_start = [0] * (len(paths) + 1)
    for stop in range(1, len(paths) + 1):
        earliest = min(int(np.searchsorted(nodes_before, nodes_before[stop] - budget)), stop - 1)
        starts = np.arange(earliest, stop)
        sizes = shared[starts] + nodes_before[stop] - nodes_before[starts]
        is_allowed = (sizes <= budget) | (starts == stop - 1)
        costs = np.where(is_allowed, best_cost[starts] + shared[starts] + pass_cost, np.inf)
        best_cost[stop] = costs.min()
        best_start[stop] = earliest + int(costs.argmin())

    cuts = [len(paths)]
    while cuts[-1]:
        cuts.append(best_start[cuts[-1]])
    return cuts[::-1]


def _even_cuts(paths: list[_Path], budget: int, multiple: int) -> list[int]:
    """Return cuts for the smallest forests that take no more rounds than the largest would, at `multiple` a round."""

    def fewest_cuts(size: int) -> list[int]:
        return _cheapest_cuts(paths, size, pass_cost=budget)

    def forest_count(size: int) -> int:
        return len(fewest_cuts(size)) - 1

    allowed_count = math.ceil(forest_count(budget) / multiple) * multiple
    smallest_size = bisect_left(range(budget), True, key=lambda size: forest_count(size) <= allowed_count)
    return fewest_cuts(smallest_size)


def _lay_out(paths: list[_Path]) -> Forest:
    """Write consecutive paths into the flat arrays of one forest."""
    size = paths[0].shared + sum(len(path.keys) - path.shared for path in paths)
    tokens = np.empty(size, np.int64)
    positions = np.empty(size, np.int64)
    ends = np.empty(size, np.int64)
    routes = None
    spans = []
    target_columns = []
    masks: list[SamplingMask] = []

    path_nodes = np.empty(0, np.int64)
    filled = 0
    for path in paths:
        shared = path.shared if filled else 0  # The first path has nothing before it to share nodes with.
        new_nodes = np.arange(filled, filled + len(path.keys) - shared)
        filled += len(new_nodes)
        path_nodes = np.concatenate([path_nodes[:shared], new_nodes])
        tokens[new_nodes] = path.keys[shared:] % 2**TOKEN_BITS
        positions[new_nodes] = np.arange(shared, len(path.keys))
        ends[path_nodes] = filled

        longest = path.samples[-1].sample
        spans.append(TokenSpan(longest.images, shared, len(path.keys)))
        if longest.routes is not None:
            if routes is None:
                routes = np.full((size, *longest.routes.shape[1:]), ROUTER_CHOOSES, np.int16)
            routes[new_nodes] = longest.routes[shared : len(path.keys)]

        for keyed in path.samples:
            sample = keyed.sample
            indices = sample.targets["index"]
            origins = keyed.first_target + np.arange(len(indices))
            target_columns.append((sample.targets, path_nodes[indices - 1], sample.token_ids[indices], origins))
            masks += [WHOLE_VOCABULARY] * len(indices) if sample.sampling_mask is None else sample.sampling_mask

    targets, target_nodes, target_tokens, target_origins = map(np.concatenate, zip(*target_columns, strict=True))
    target_masks, distinct_masks = _deduplicate(masks)
    order = np.lexsort((target_masks, targets["temperature"], target_nodes))
    return Forest(
        tokens=tokens,
        positions=positions,
        ends=ends,
        is_first_copy=np.arange(size) >= paths[0].shared,
        routes=routes,
        targets=targets[order],
        target_nodes=target_nodes[order],
        target_tokens=target_tokens[order],
        target_origins=target_origins[order],
        target_masks=target_masks[order],
        sampling_masks=distinct_masks,
        spans=spans,
    )


def _deduplicate(masks: list[SamplingMask]) -> tuple[Ints, list[NDArray[np.int32]]]:
    """Return each mask's index among the distinct masks, and the distinct masks, ordered by their content."""
    contents = [np.asarray(mask, np.int32).tobytes() for mask in masks]
    distinct = sorted({WHOLE_VOCABULARY.tobytes(), *contents})
    index_of = {content: index for index, content in enumerate(distinct)}
    indices = np.array([index_of[content] for content in contents])
    return indices, [np.frombuffer(content, np.int32) for content in distinct]
