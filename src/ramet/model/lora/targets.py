"""Which of a model's weights a `lora` table selects.

Finding the tokens of a chat template that a model has never learnt, and that LoRA's factors cannot teach it.
"""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ramet.errors import UserError
from ramet.model.blocks import decoder_blocks
from ramet.model.config import LoraConfig, target_pattern
from ramet.model.lora.adapter import AdapterSpec, Factors, LayerKind
from ramet.model.lora.layers import LoraLinear, TokenRowsLinear
from ramet.model.moe import moe_layers
from ramet.model.packed_weights import PackedLinear

ROUTER_PATTERN = target_pattern("gate|router|shared_expert_gate")
ALL_LINEAR = "all-linear"
"""peft's name for the default targets."""


class VocabularyLayers(NamedTuple):
    """The names of the two layers that have a row for each token."""

    embedding: str
    head: str
    tied: bool
    """Whether the base model has one weight for both, whatever an adapter has done since."""
    tied_by_config: bool
    """What the config says, which peft believes even where the weights say otherwise."""


def vocabulary_layers(hf_model: Any) -> VocabularyLayers:
    names = {module: name for name, module in hf_model.named_modules()}
    embedding = hf_model.get_input_embeddings()
    head = hf_model.get_output_embeddings()
    attached = getattr(hf_model, "attached_adapter", None)
    tied = embedding.weight is head.weight or bool(attached and attached.spec.unties_head)
    return VocabularyLayers(names[embedding], names[head], tied, getattr(hf_model.config, "tie_word_embeddings", False))


def adaptable_weights(hf_model: Any) -> dict[str, LayerKind]:
    """Every weight that can take factors, by name."""
    experts = list(moe_layers(hf_model))
    routers = {module for layer in experts for module in layer.router.modules()}
    kinds: dict[str, LayerKind] = {}
    for name, module in hf_model.named_modules():
        if type(module) in (nn.Linear, PackedLinear, LoraLinear, TokenRowsLinear) and module not in routers:
            kinds[f"{name}.weight"] = "linear"
        elif type(module) is Conv1D:
            kinds[f"{name}.weight"] = "conv1d"
        elif type(module) is nn.Embedding or module is hf_model.get_input_embeddings():
            kinds[f"{name}.weight"] = "embedding"
    for layer in experts:
        for name, weight in layer.experts.named_parameters(layer.name):
            if weight.ndim == 3 and "_lora_" not in name:
                kinds[name] = "experts"
    return kinds


def resolve(hf_model: Any, config: LoraConfig) -> AdapterSpec:
    """The adapter that the table describes. The rows of `trainable_token_indices = "auto"` are left to the caller."""
    saved = _modules_to_save(hf_model, config.modules_to_save)
    spec = AdapterSpec(modules_to_save=saved)
    for module in saved:
        parameters = dict(hf_model.get_submodule(module).named_parameters(module))
        spec.trained_weights += list(parameters)
        buffers = hf_model.get_submodule(module).state_dict(prefix=f"{module}.")
        spec.frozen_weights += [name for name in buffers if name not in parameters]
    for weight, kind in _target_weights(hf_model, config.target_modules).items():
        if weight not in spec.trained_weights:
            spec.factors[weight] = Factors(kind=kind, rank=config.rank, alpha=config.alpha)
    if not spec.factors:
        raise UserError("lora.modules_to_save covers every target, which leaves nothing for LoRA. Name fewer modules.")
    layers = vocabulary_layers(hf_model)
    spec.unties_head = layers.tied and (spec.changes(layers.embedding) or spec.changes(layers.head))
    if config.trainable_token_indices != "auto" and config.trainable_token_indices:
        ids = sorted(set(config.trainable_token_indices))
        size = hf_model.get_input_embeddings().num_embeddings
        if ids[-1] >= size:
            raise UserError(f"lora.trainable_token_indices has {ids[-1]}, and the embedding has only {size} rows.")
        if layers.tied and spec.changes(layers.head) and not spec.changes(layers.embedding):
            raise UserError(
                "lora.trainable_token_indices cannot go with an adapter on a tied head, since peft could not load it. "
                f"Leave it out, and add {layers.embedding.split('.')[-1]} to modules_to_save."
            )
        add_token_rows(spec, layers, ids)
    return spec


def add_token_rows(spec: AdapterSpec, layers: VocabularyLayers, ids: list[int]) -> None:
    """Train these tokens' rows in the embedding and the head, unless the adapter changes the whole layer anyway."""
    if layers.tied and not spec.unties_head:
        owners = [layers.embedding]
    elif layers.tied or (layers.tied_by_config and spec.changes(layers.head)):
        # peft would give the rows of a tied embedding to the head as well.
        owners = [layers.head]
    else:
        owners = [layers.embedding, layers.head]
    spec.token_rows = {layer: ids for layer in owners if not spec.changes(layer)}
    if len(spec.token_rows) == 2 and layers.tied_by_config:
        # peft would give the embedding's rows to the head too, unless the two have different lists of tokens.
        spec.token_rows[layers.head] = [*ids, min(set(range(len(ids) + 1)) - set(ids))]


def _modules_to_save(hf_model: Any, wanted: list[str]) -> list[str]:
    modules = [name for name, module in hf_model.named_modules() if name and any(True for _ in module.parameters())]
    matches: list[str] = []
    for target in wanted:
        found = [name for name in modules if re.search(rf"(?:^|\.)(?:{target})$", name)]
        if not found:
            raise UserError(f"lora.modules_to_save: {target!r} matches no module. The model has {_kinds(modules)}.")
        matches += found
    inside = tuple(f"{name}." for name in matches)
    return [name for name in modules if name in matches and not name.startswith(inside)]


def _target_weights(hf_model: Any, wanted: list[str] | None) -> dict[str, LayerKind]:
    kinds = adaptable_weights(hf_model)
    in_blocks = tuple(f"{name}." for name in decoder_blocks(hf_model))
    by_layer = {weight.removesuffix(".weight"): weight for weight in kinds}
    defaults = [
        layer
        for layer, weight in by_layer.items()
        if layer.startswith(in_blocks) and kinds[weight] != "embedding" and not ROUTER_PATTERN.search(layer)
    ]
    vocabulary = vocabulary_layers(hf_model)
    chosen: set[str] = set()
    for target in wanted or [ALL_LINEAR]:
        # These two are large, so a broad pattern such as `model` or `.*` leaves them out.
        named = [layer for layer in (vocabulary.embedding, vocabulary.head) if layer.split(".")[-1] in target]
        found = defaults if target == ALL_LINEAR else list(filter(target_pattern(target).search, defaults + named))
        if not found:
            raise UserError(
                f"lora.target_modules: {target!r} matches no linear layer or embedding. The layers that take an "
                f"adapter are {_kinds([*defaults, vocabulary.embedding, vocabulary.head])}."
            )
        chosen.update(found)
    return {weight: kinds[weight] for layer, weight in by_layer.items() if layer in chosen}


def _kinds(names: Iterable[str]) -> str:
    """Each name once, from its block down."""
    return ", ".join(dict.fromkeys(re.split(r"\.\d+\.", name, maxsplit=1)[-1] for name in names))


NEAR = 0.1
"""A row is untrained if another lies within this share of its median distance to all rows."""


class TemplateTokens(NamedTuple):
    used: frozenset[int] = frozenset()
    """The special tokens that the run's chat template writes, and those that end a reply."""
    introduced: frozenset[int] = frozenset()
    """Those among them that the model's own template and end tokens do not have."""


@torch.no_grad()
def untrained_tokens(weight: Tensor, candidates: frozenset[int]) -> set[int]:
    """The candidates whose rows in this embedding or head cannot be told apart from others.

    Tokens that pre-training never saw all get the same gradient, so their rows end up together, or at zero.
    Tokens that were added later usually start at the mean of the other rows.
    """
    ids = sorted(candidates)
    weight = weight.float()
    rows = weight[ids]
    distances = torch.cdist(rows, weight)
    typical = distances.median(dim=1).values
    distances[range(len(ids)), ids] = torch.inf
    to_the_mean = (rows - weight.mean(0)).norm(dim=1)
    nearest = torch.stack([distances.amin(1), rows.norm(dim=1), to_the_mean]).amin(0)
    return {token for token, is_near in zip(ids, (nearest < NEAR * typical).tolist(), strict=True) if is_near}
