"""Forests through the model."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch.distributed.fsdp import FSDPModule

from ramet.model.attention.forest_attention import ForestLayout
from ramet.model.attention.interface import AttentionLayout, SingleSequence
from ramet.model.cuda.flex_attention import FLEX_DEVICES, FlexLayout
from ramet.model.head import ChunkLoss, HeadTargets, TokenScores
from ramet.model.language_model import LanguageModel
from ramet.model.parallel.context_parallel import ContextParallelLayout
from ramet.model.vision import build_image_inputs
from ramet.records import Sample
from ramet.train.forest import Forest
from ramet.train.micro_batches import Budget, forests_for, own_forests, own_span


def score_samples(model: LanguageModel, samples: Sequence[Sample], budget: Budget) -> list[NDArray[np.float32]]:
    """The log-probability of each sample's targets, at their temperature and over their kept sets. No gradient."""
    bounds = list(accumulate((len(sample.targets) for sample in samples), initial=0))
    logprobs = torch.zeros(bounds[-1], device=model.device)
    with torch.no_grad():
        for forest in own_forests(forests_for(model, samples, budget), model.mesh):
            logprobs[torch.as_tensor(forest.target_origins, device=model.device)] = score_forest(model, forest).logprobs
    if isinstance(model, FSDPModule):
        model.reshard()  # the root keeps its weights gathered for a backward pass, which does not come
    values = model.mesh.all_reduce(logprobs).cpu().numpy()
    return [values[start:stop] for start, stop in pairwise(bounds)]


def score_forest(
    model: LanguageModel, forest: Forest, token_loss: ChunkLoss | None = None, has_images: bool = False
) -> TokenScores:
    """Scores in the order of `forest.targets`. With `has_images`, another forest of the step has an image."""
    mesh, span = model.mesh, own_span(forest, model.mesh)
    tokens, positions = (
        torch.as_tensor(array[span], device=mesh.device) for array in (forest.tokens, forest.positions)
    )
    routes = forest.routes
    model.routing.forced_routes = None if routes is None else torch.as_tensor(routes[span], device=mesh.device).long()
    targets = _head_targets(forest, span.start, mesh.device)
    image_inputs = build_image_inputs(forest.spans, span) if has_images or forest.has_images else None
    return model(
        tokens,
        positions,
        _layout(model, forest),
        lambda head, hidden: head.score(hidden, targets, token_loss),
        image_inputs,
    )


def _layout(model: LanguageModel, forest: Forest) -> AttentionLayout | SingleSequence:
    if not model.shares_prefixes:
        assert forest.positions[-1] == len(forest.tokens) - 1
        return SingleSequence()
    kind = FlexLayout if model.flex_attention and model.device.type in FLEX_DEVICES else ForestLayout
    whole = kind(forest.ends, forest.positions, model.device)
    return ContextParallelLayout(whole, model.mesh.cp_group) if model.mesh.cp_group else whole


def _head_targets(forest: Forest, first_node: int, device: torch.device) -> HeadTargets:
    nodes, temperatures, sets = forest.target_nodes - first_node, forest.targets["temperature"], forest.target_sets
    temperatures = np.where(temperatures == 0, 1, temperatures)  # a greedy draw has the log-probabilities of 1
    opens_row = np.ones(len(nodes), bool)
    opens_row[1:] = (nodes[1:] != nodes[:-1]) | (temperatures[1:] != temperatures[:-1]) | (sets[1:] != sets[:-1])
    arrays = nodes[opens_row], temperatures[opens_row], np.cumsum(opens_row) - 1, forest.target_tokens
    row_nodes, row_temperatures, rows, tokens = (torch.as_tensor(array, device=device) for array in arrays)
    sampling_mask = [forest.sampling_masks[number] for number in sets[opens_row]] if sets.any() else None
    return HeadTargets(row_nodes, row_temperatures, rows, tokens, sampling_mask)
