"""Choosing what a new LoRA adapter trains.

`spec_from_config` turns the `lora` config table into an `AdapterSpec` for one model. `add_new_token_rows` then handles
`trainable_token_indices = "auto"`, which also needs the chat template and the values of the embedding.

Every adapter that is chosen here must load in peft and give the same logits there. That is the reason for the special
cases around a *tied* head, which is an LM head that shares its weight with the embedding.
"""

import logging
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ramet.errors import UserError
from ramet.model.adapter import AdapterSpec, FactorSpec, LayerKind
from ramet.model.blocks import decoder_blocks
from ramet.model.config import LoraConfig, target_pattern
from ramet.model.lora.layers import LoraLinear, TokenRowsLinear
from ramet.model.moe import moe_layers
from ramet.model.packed_weights import PackedLinear

logger = logging.getLogger(__name__)

ROUTER_PATTERN = target_pattern("gate|router|shared_expert_gate")
"""Matches the names of MoE routers, and of the weights inside them."""
ALL_LINEAR = "all-linear"
"""peft's name for the default targets, which are the linear layers and the experts in the decoder blocks."""
UNTRAINED_ROW_DISTANCE = 0.1
"""How near a token's row must be to another to count as untrained, as a fraction of its median distance to all rows."""


class VocabularyLayers(NamedTuple):
    """The two layers that have one row for each token: the input embedding and the LM head."""

    embedding: str
    """The name of the embedding module."""
    head: str
    """The name of the head module."""
    tied: bool
    """Whether the base model has one weight for both layers, even if an adapter has untied them since."""
    tied_by_config: bool
    """The config's `tie_word_embeddings`. peft believes this flag even where the weights contradict it."""


class TemplateTokens(NamedTuple):
    """The ids of the special tokens that a run's conversations contain."""

    used: frozenset[int] = frozenset()
    """The special tokens that the run's chat template writes, and the tokens that end a reply."""
    introduced: frozenset[int] = frozenset()
    """The used tokens that are neither in the model's original template nor among its original end tokens."""


def vocabulary_layers(hf_model: Any) -> VocabularyLayers:
    """Return the names of the model's embedding and head, and whether the two are tied."""
    module_names = {module: name for name, module in hf_model.named_modules()}
    embedding = hf_model.get_input_embeddings()
    head = hf_model.get_output_embeddings()
    attached = getattr(hf_model, "attached_adapter", None)
    untied_by_adapter = bool(attached and attached.spec.unties_head)
    return VocabularyLayers(
        embedding=module_names[embedding],
        head=module_names[head],
        tied=embedding.weight is head.weight or untied_by_adapter,
        tied_by_config=getattr(hf_model.config, "tie_word_embeddings", False),
    )


def adaptable_weights(hf_model: Any) -> dict[str, LayerKind]:
    """Return the name of every weight that can take LoRA factors, with the kind of its layer."""
    moe = list(moe_layers(hf_model))
    router_modules = {module for layer in moe for module in layer.router.modules()}
    kinds: dict[str, LayerKind] = {}
    for name, module in hf_model.named_modules():
        # Types are compared exactly, because a model's own subclass may have a different forward pass.
        if type(module) in (nn.Linear, PackedLinear, LoraLinear, TokenRowsLinear) and module not in router_modules:
            kinds[f"{name}.weight"] = "linear"
        elif type(module) is Conv1D:
            kinds[f"{name}.weight"] = "conv1d"
        elif type(module) is nn.Embedding or module is hf_model.get_input_embeddings():
            kinds[f"{name}.weight"] = "embedding"
    for layer in moe:
        for name, weight in layer.experts.named_parameters(layer.name):
            if weight.ndim == 3 and "_lora_" not in name:
                kinds[name] = "experts"
    return kinds


def spec_from_config(hf_model: Any, config: LoraConfig) -> AdapterSpec:
    """Return the adapter that the `lora` table describes for this model, or raise a `UserError`.

    With `trainable_token_indices = "auto"`, the spec has no token rows yet. `add_new_token_rows` adds them.
    """
    spec = AdapterSpec(modules_to_save=_match_modules_to_save(hf_model, config.modules_to_save))
    for module_name in spec.modules_to_save:
        module = hf_model.get_submodule(module_name)
        parameters = dict(module.named_parameters(module_name))
        buffers = [name for name in module.state_dict(prefix=f"{module_name}.") if name not in parameters]
        spec.trained_weights += list(parameters)
        spec.frozen_weights += buffers

    for weight, kind in _match_target_modules(hf_model, config.target_modules).items():
        if weight not in spec.trained_weights:
            spec.factors[weight] = FactorSpec(kind=kind, rank=config.rank, alpha=config.alpha)
    if not spec.factors:
        raise UserError("lora.modules_to_save covers every target, which leaves nothing for LoRA. Name fewer modules.")

    layers = vocabulary_layers(hf_model)
    spec.unties_head = layers.tied and (spec.changes(layers.embedding) or spec.changes(layers.head))
    if config.trainable_token_indices != "auto" and config.trainable_token_indices:
        token_ids = sorted(set(config.trainable_token_indices))
        _check_listed_tokens(hf_model, spec, layers, token_ids)
        _set_token_rows(spec, layers, token_ids)
    return spec


def _match_modules_to_save(hf_model: Any, patterns: list[str]) -> list[str]:
    """Return the full names of the modules whose names end in a pattern, leaving out any inside another match."""
    candidates = [name for name, module in hf_model.named_modules() if name and list(module.parameters())]
    matched: list[str] = []
    for pattern in patterns:
        matches = [name for name in candidates if re.search(rf"(?:^|\.)(?:{pattern})$", name)]
        if not matches:
            raise UserError(
                f"lora.modules_to_save: {pattern!r} matches no module. The model has {_list_briefly(candidates)}."
            )
        matched += matches
    matched_prefixes = tuple(f"{name}." for name in matched)
    return [name for name in candidates if name in matched and not name.startswith(matched_prefixes)]


def _match_target_modules(hf_model: Any, patterns: list[str] | None) -> dict[str, LayerKind]:
    """Return the weights that `target_modules` selects, in the model's order, each with the kind of its layer."""
    kinds = adaptable_weights(hf_model)
    weight_of_layer = {weight.removesuffix(".weight"): weight for weight in kinds}
    block_prefixes = tuple(f"{name}." for name in decoder_blocks(hf_model))
    default_layers = [
        layer
        for layer, weight in weight_of_layer.items()
        if layer.startswith(block_prefixes) and kinds[weight] != "embedding" and not ROUTER_PATTERN.search(layer)
    ]
    vocabulary = vocabulary_layers(hf_model)
    embedding_and_head = [vocabulary.embedding, vocabulary.head]

    selected: set[str] = set()
    for pattern in patterns or [ALL_LINEAR]:
        if pattern == ALL_LINEAR:
            matches = default_layers
        else:
            # The embedding and the head are large, so a broad pattern such as `model` or `.*` leaves them out.
            named_explicitly = [layer for layer in embedding_and_head if layer.split(".")[-1] in pattern]
            regex = target_pattern(pattern)
            matches = [layer for layer in default_layers + named_explicitly if regex.search(layer)]
        if not matches:
            raise UserError(
                f"lora.target_modules: {pattern!r} matches no linear layer or embedding. The layers that take an "
                f"adapter are {_list_briefly(default_layers + embedding_and_head)}."
            )
        selected.update(matches)
    return {weight: kinds[weight] for layer, weight in weight_of_layer.items() if layer in selected}


def _list_briefly(module_names: Iterable[str]) -> str:
    """Join names for a message. All blocks' `model.layers.N.mlp.up_proj` are listed once, as `mlp.up_proj`."""
    short_names = [re.split(r"\.\d+\.", name, maxsplit=1)[-1] for name in module_names]
    return ", ".join(dict.fromkeys(short_names))


def _check_listed_tokens(hf_model: Any, spec: AdapterSpec, layers: VocabularyLayers, token_ids: list[int]) -> None:
    """Raise a `UserError` if the adapter cannot train the rows that `trainable_token_indices` lists."""
    rows = hf_model.get_input_embeddings().num_embeddings
    if max(token_ids) >= rows:
        raise UserError(f"lora.trainable_token_indices has {max(token_ids)}, but the embedding has only {rows} rows.")
    if layers.tied and spec.changes(layers.head) and not spec.changes(layers.embedding):
        raise UserError(
            "lora.trainable_token_indices cannot be combined with an adapter on a tied head, because peft could not "
            f"load the result. Leave it out, and add {layers.embedding.split('.')[-1]} to modules_to_save."
        )


def _set_token_rows(spec: AdapterSpec, layers: VocabularyLayers, token_ids: list[int]) -> None:
    """Make the spec train these tokens' rows in the embedding and the head, unless it changes a whole layer anyway."""
    if layers.tied and not spec.unties_head:
        owners = [layers.embedding]
    elif layers.tied or (layers.tied_by_config and spec.changes(layers.head)):
        # The embedding gets no rows here, because peft would put them into the head as well.
        owners = [layers.head]
    else:
        owners = [layers.embedding, layers.head]
    spec.token_rows = {layer: token_ids for layer in owners if not spec.changes(layer)}
    if len(spec.token_rows) == 2 and layers.tied_by_config:
        # peft would share the embedding's rows with the head, unless the two layers list different tokens.
        # So the head also trains the lowest id that is not in the list.
        extra_token = min(set(range(len(token_ids) + 1)) - set(token_ids))
        spec.token_rows[layers.head] = [*token_ids, extra_token]


def add_new_token_rows(
    hf_model: Any, spec: AdapterSpec, tokens: TemplateTokens, read_weight: Callable[[str], Tensor]
) -> None:
    """Make the spec train the rows of the chat template's tokens that the model has never learnt.

    Factors in the blocks cannot teach a model to write such a token, so its replies would never end.
    `read_weight` returns the full value of a weight, given its name.
    """
    layers = vocabulary_layers(hf_model)
    rows = spec.vocabulary_size or hf_model.get_input_embeddings().num_embeddings
    used = frozenset(token for token in tokens.used if token < rows)
    if not used:
        return
    new_tokens = set(used & tokens.introduced)
    new_tokens |= _untrained_tokens(read_weight(f"{layers.embedding}.weight"), used)
    if not layers.tied:
        new_tokens |= _untrained_tokens(read_weight(f"{layers.head}.weight"), used)
    token_ids = sorted(new_tokens)
    if token_ids:
        _set_token_rows(spec, layers, token_ids)
    if spec.token_rows:
        logger.info("The tokens %s are new to the model, so their rows are trained with the adapter.", token_ids)


@torch.no_grad()
def _untrained_tokens(weight: Tensor, candidates: frozenset[int]) -> set[int]:
    """Return the candidates whose rows in an embedding or a head lie next to another row, to zero or to the mean row.

    Tokens that pre-training never saw all get the same gradient, so their rows end up together, or at zero.
    Tokens that were added after pre-training usually start at the mean of the other rows.
    """
    token_ids = sorted(candidates)
    weight = weight.float()
    rows = weight[token_ids]
    distances = torch.cdist(rows, weight)
    median_distance = distances.median(dim=1).values
    distances[range(len(token_ids)), token_ids] = torch.inf  # A row is not its own neighbour.
    to_another_row = distances.amin(1)
    to_zero = rows.norm(dim=1)
    to_mean_row = (rows - weight.mean(0)).norm(dim=1)
    nearest = torch.stack([to_another_row, to_zero, to_mean_row]).amin(0)
    is_untrained = nearest < UNTRAINED_ROW_DISTANCE * median_distance
    return {token for token, untrained in zip(token_ids, is_untrained.tolist(), strict=True) if untrained}
