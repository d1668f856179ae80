"""Cuts a batch into micro-batches, and deals them out to the trainer's ranks.

A micro-batch is one forest of tokens (see `forest.py`). The session packs a batch once with a `Packer`, and sends each
rank only its own `RankBatch`. The ranks work in rounds, with one forest for each data-parallel rank in a round.
The size of the micro-batches decides how much memory a pass takes, and never changes its result.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Self

import numpy as np
import torch

from ramet.model.language_model import LanguageModel
from ramet.model.moe import ROUTER_CHOOSES
from ramet.model.parallel.mesh import Mesh
from ramet.model.vision import TokenSpan
from ramet.records import TARGET, Metrics, Sample
from ramet.train.forest import WHOLE_VOCABULARY, Forest, pack
from ramet.train.loss_parts import count_trained_tokens, keep_trained_targets

TokenBudget = int | Literal["auto"]
"""The value of the option `micro_batch_tokens`."""

CPU_BUDGET = 1280
ACCELERATOR_BUDGET = 8192
CPU_LONG_PATH_FACTOR = 1.5
"""With `auto` on a CPU, a forest may grow to this many times the longest sample, to avoid repeating a long prompt."""
PAIRS_PER_TOKEN = 16_384
"""About this many query-key pairs cost as much as one token's pass through the linear layers."""

_NO_INTS = np.empty(0, np.int64)
_EMPTY_FOREST = Forest(
    tokens=_NO_INTS,
    positions=_NO_INTS,
    ends=_NO_INTS,
    is_first_copy=np.empty(0, bool),
    routes=None,
    targets=np.empty(0, TARGET),
    target_nodes=_NO_INTS,
    target_tokens=_NO_INTS,
    target_origins=_NO_INTS,
    target_masks=_NO_INTS,
    sampling_masks=[WHOLE_VOCABULARY],
    spans=[],
)


@dataclass(frozen=True)
class RankBatch:
    """One rank's share of a batch."""

    forests: list[Forest]
    rounds: int
    """How many passes every rank must run. This rank may have one forest fewer."""
    has_images: bool
    """Whether any rank's forests have an image. If so, every rank must run the vision tower."""
    token_counts: Metrics = field(default_factory=dict)
    """The `tokens/` metrics of the whole batch, if it is to be trained on."""

    def micro_batches(self, mesh: Mesh) -> Iterator[Forest]:
        """Yield a forest for every round, even an empty one, because all ranks must run the same collectives."""
        for forest in self.forests + [_EMPTY_FOREST] * (self.rounds - len(self.forests)):
            yield _with_local_targets(_pad(forest, mesh.dims.cp), mesh)


@dataclass(frozen=True)
class Packer:
    """Packs batches for one model. It holds no tensors, so it also works in a process that does not hold the model."""

    budget: TokenBudget
    shares_prefixes: bool
    """Whether the model can run a tree. If it cannot, every path gets a forest of its own."""
    device_type: str
    dp_size: int
    cp_size: int

    @classmethod
    def for_model(cls, model: LanguageModel, budget: TokenBudget) -> Self:
        return cls(budget, model.shares_prefixes, model.device.type, model.mesh.dp_size, model.mesh.dims.cp)

    def for_scoring(self, samples: Sequence[Sample]) -> list[RankBatch]:
        """Return each rank's share of a forward pass over all the samples' targets."""
        return self._deal(self._pack(samples), {})

    def for_training(self, samples: Sequence[Sample]) -> list[RankBatch]:
        """Return each rank's share of a forward and backward pass over the targets that the loss uses."""
        forests = self._pack(keep_trained_targets(samples))
        token_counts: Metrics = {
            "tokens/flat": sum(len(sample.token_ids) for sample in samples),
            "tokens/computed": token_count(forests),
            "tokens/trained": count_trained_tokens(samples),
        }
        return self._deal(forests, token_counts)

    def _pack(self, samples: Sequence[Sample]) -> list[Forest]:
        if not self.shares_prefixes:
            return pack_for_ranks(samples, 0, self.dp_size)
        size = _forest_size(self.budget, self.device_type)
        forests = pack_for_ranks(samples, size, self.dp_size)
        if self.budget != "auto" or len(forests) <= self.dp_size:
            return forests

        # From the second round on, the activations share the memory with the gradient.
        size = int(0.9 * size)
        forests = pack_for_ranks(samples, size, self.dp_size)
        longest = max(len(sample.token_ids) for sample in samples)
        larger_size = _size_for_long_path(longest, self.device_type)
        if larger_size > size:
            larger_forests = pack_for_ranks(samples, larger_size, self.dp_size)
            if token_count(larger_forests) < 0.75 * token_count(forests):
                return larger_forests
        return forests

    def _deal(self, forests: list[Forest], token_counts: Metrics) -> list[RankBatch]:
        rounds = math.ceil(len(forests) / self.dp_size)
        has_images = any(forest.has_images for forest in forests)
        batches = []
        for dp_rank in range(self.dp_size):
            batch = RankBatch(forests[dp_rank :: self.dp_size], rounds, has_images, token_counts)
            batches += [batch] * self.cp_size  # The ranks of a context-parallel group work on the same forests.
        return batches


def pack_for_ranks(samples: Sequence[Sample], budget: int, ranks: int) -> list[Forest]:
    """Pack the samples into as few rounds as the budget allows, with forests of similar cost in each round."""
    forests = pack(samples, budget, multiple=ranks)
    if ranks > 1:
        forests.sort(key=forest_cost, reverse=True)
    return forests


def forest_cost(forest: Forest) -> float:
    """Estimate the time of a pass over the forest, in units of one token's time without attention."""
    return len(forest.tokens) + int(forest.positions.sum()) / PAIRS_PER_TOKEN


def token_count(forests: Sequence[Forest]) -> int:
    return sum(len(forest.tokens) for forest in forests)


def largest_forest(budget: TokenBudget, device: torch.device, sequences: int, length: int) -> int:
    """Return the most tokens that a forest can have, in a batch of that many sequences of up to that length."""
    sizes = [length, _forest_size(budget, device.type)]  # A sequence that is over the budget still runs whole.
    if budget == "auto":
        sizes.append(_size_for_long_path(length, device.type))
    return min(max(sizes), sequences * length)


def local_nodes(forest: Forest, mesh: Mesh) -> slice:
    """Return the nodes that this rank holds outside attention. Without context parallelism, that is all of them."""
    size = len(forest.tokens) // mesh.dims.cp
    return slice(mesh.cp_rank * size, (mesh.cp_rank + 1) * size)


def _forest_size(budget: TokenBudget, device_type: str) -> int:
    if budget != "auto":
        return budget
    return CPU_BUDGET if device_type == "cpu" else ACCELERATOR_BUDGET


def _size_for_long_path(length: int, device_type: str) -> int:
    return int(CPU_LONG_PATH_FACTOR * length) if device_type == "cpu" else 0


def _pad(forest: Forest, multiple: int) -> Forest:
    """Pad the forest to a positive multiple of that many nodes. Each padding token is a tree of its own."""
    length = len(forest.tokens)
    padding = -length % multiple if length else multiple
    if not padding:
        return forest
    routes = forest.routes
    if routes is not None:
        routes = np.pad(routes, [(0, padding), (0, 0), (0, 0)], constant_values=ROUTER_CHOOSES)
    return replace(
        forest,
        tokens=np.pad(forest.tokens, (0, padding)),
        positions=np.pad(forest.positions, (0, padding)),
        ends=np.concatenate([forest.ends, length + 1 + np.arange(padding)]),
        spans=forest.spans + [TokenSpan((), 0, 1)] * padding,
        is_first_copy=np.pad(forest.is_first_copy, (0, padding)),
        routes=routes,
    )


def _with_local_targets(forest: Forest, mesh: Mesh) -> Forest:
    """Keep only the targets that are predicted by this rank's nodes."""
    nodes = local_nodes(forest, mesh)
    first, last = np.searchsorted(forest.target_nodes, [nodes.start, nodes.stop])
    return replace(
        forest,
        targets=forest.targets[first:last],
        target_nodes=forest.target_nodes[first:last],
        target_tokens=forest.target_tokens[first:last],
        target_origins=forest.target_origins[first:last],
        target_masks=forest.target_masks[first:last],
    )
