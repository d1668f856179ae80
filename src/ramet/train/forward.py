"""Runs forests through the model, to get the log-probabilities of their targets.

`score_forest` is the forward pass of one micro-batch, which the trainer also uses. The other functions score a whole
batch without a gradient, as validation, teachers and `Session.forward` do.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule

from ramet.model.attention.forest_attention import ForestLayout
from ramet.model.attention.interface import AttentionLayout, SingleSequence
from ramet.model.cuda.flex_attention import FLEX_DEVICES, FlexLayout
from ramet.model.head import ChunkLoss, HeadTargets, TokenScores
from ramet.model.language_model import LanguageModel
from ramet.model.parallel.context_parallel import ContextParallelLayout
from ramet.model.vision import build_image_inputs
from ramet.records import Floats, Ints, Sample
from ramet.train.forest import Forest
from ramet.train.micro_batches import Packer, RankBatch, TokenBudget, local_nodes


class ScoredTargets(NamedTuple):
    """The log-probabilities of some of a batch's targets."""

    origins: Ints
    """Which targets they are, as in `Forest.target_origins`."""
    logprobs: Floats


def score_forest(
    model: LanguageModel, forest: Forest, loss: ChunkLoss | None = None, has_images: bool = False
) -> TokenScores:
    """Run one forest through the model, and return scores in the order of `forest.targets`.

    With `loss`, the result's `loss` can be backpropagated.
    `has_images` says that another forest of the batch has an image, so that the vision tower must run here too.
    """
    device = model.mesh.device
    nodes = local_nodes(forest, model.mesh)
    tokens = torch.as_tensor(forest.tokens[nodes], device=device)
    positions = torch.as_tensor(forest.positions[nodes], device=device)
    targets = _head_targets(forest, nodes.start, device)

    model.routing.forced_routes = None
    if forest.routes is not None:
        model.routing.forced_routes = torch.as_tensor(forest.routes[nodes], device=device).long()
    image_inputs = None
    if has_images or forest.has_images:
        image_inputs = build_image_inputs(forest.spans, nodes)

    layout = _attention_layout(model, forest)
    return model(tokens, positions, layout, lambda head, hidden: head.score(hidden, targets, loss), image_inputs)


def score_rank_batch(model: LanguageModel, batch: RankBatch) -> list[ScoredTargets]:
    """Score this rank's share of a batch, without a gradient. All ranks must call this together."""
    scored = []
    with torch.no_grad():
        for forest in batch.micro_batches(model.mesh):
            scores = score_forest(model, forest, has_images=batch.has_images)
            scored.append(ScoredTargets(forest.target_origins, scores.logprobs.float().cpu().numpy()))
    if isinstance(model, FSDPModule):
        model.reshard()  # The root module keeps its weights gathered for a backward pass, which does not come.
    return scored


def logprobs_by_sample(samples: Sequence[Sample], results: Iterable[list[ScoredTargets]]) -> list[Floats]:
    """Put the results of all ranks back in order, as one array for each sample."""
    bounds = list(accumulate((len(sample.targets) for sample in samples), initial=0))
    logprobs = np.zeros(bounds[-1], np.float32)
    for rank_result in results:
        for scored in rank_result:
            logprobs[scored.origins] = scored.logprobs
    return [logprobs[start:stop] for start, stop in pairwise(bounds)]


def score_samples(model: LanguageModel, samples: Sequence[Sample], budget: TokenBudget) -> list[Floats]:
    """Pack and score samples in the process that holds the model. On several ranks, all must call this together."""
    batch = Packer.for_model(model, budget).for_scoring(samples)[model.mesh.rank]
    results = model.mesh.all_gather_object(score_rank_batch(model, batch))
    return logprobs_by_sample(samples, results)


def _attention_layout(model: LanguageModel, forest: Forest) -> AttentionLayout | SingleSequence:
    if not model.shares_prefixes:
        assert forest.positions[-1] == len(forest.tokens) - 1, "such a model gets one path at a time"
        return SingleSequence()
    layout: AttentionLayout
    if model.flex_attention and model.device.type in FLEX_DEVICES:
        layout = FlexLayout(forest.ends, forest.positions, model.device)
    else:
        layout = ForestLayout(forest.ends, forest.positions, model.device)
    if model.mesh.cp_group:
        return ContextParallelLayout(layout, model.mesh.cp_group)
    return layout


def _head_targets(forest: Forest, first_node: int, device: torch.device) -> HeadTargets:
    """Group the targets into rows of logits. Targets with the same node, temperature and mask share a row."""
    nodes = forest.target_nodes - first_node
    masks = forest.target_masks
    # A token that was sampled greedily is scored at temperature 1.
    temperatures = np.where(forest.targets["temperature"] == 0, 1, forest.targets["temperature"])
    starts_row = np.ones(len(nodes), bool)
    starts_row[1:] = (nodes[1:] != nodes[:-1]) | (temperatures[1:] != temperatures[:-1]) | (masks[1:] != masks[:-1])

    row_masks = None
    if masks.any():
        row_masks = [forest.sampling_masks[index] for index in masks[starts_row]]
    return HeadTargets(
        torch.as_tensor(nodes[starts_row], device=device),
        torch.as_tensor(temperatures[starts_row], device=device),
        torch.as_tensor(np.cumsum(starts_row) - 1, device=device),
        torch.as_tensor(forest.target_tokens, device=device),
        row_masks,
    )
