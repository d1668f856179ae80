"""One forest through the model."""

import numpy as np
import torch

from ramet.model.forest_attention import ForestLayout
from ramet.model.head import HeadTargets, Scores, TokenLoss
from ramet.model.language_model import LanguageModel
from ramet.train.forest import Forest


def score_forest(model: LanguageModel, forest: Forest, token_loss: TokenLoss | None = None) -> Scores:
    """Scores in the order of `forest.targets`."""
    layout = ForestLayout(forest.ends, forest.positions, model.device)
    tokens, positions = (torch.as_tensor(array, device=model.device) for array in (forest.tokens, forest.positions))
    targets = _head_targets(forest, model.device)
    return model(tokens, positions, layout, lambda head, hidden: head.score(hidden, targets, token_loss))


def _head_targets(forest: Forest, device: torch.device) -> HeadTargets:
    nodes, temperatures = forest.target_nodes, forest.targets["temperature"]
    opens_row = np.ones(len(nodes), bool)
    opens_row[1:] = (nodes[1:] != nodes[:-1]) | (temperatures[1:] != temperatures[:-1])
    arrays = nodes[opens_row], temperatures[opens_row], np.cumsum(opens_row) - 1, forest.target_tokens
    return HeadTargets(*(torch.as_tensor(array, device=device) for array in arrays))
