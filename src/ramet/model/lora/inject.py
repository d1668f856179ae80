"""Putting an adapter on a model, taking it off, and merging it. Every weight keeps its place and its name.

A layer's `weight` gets `lora_A` [rank, in] and `lora_B` [out, rank] beside it. A stack of experts such as `down_proj`
gets `down_proj_lora_A` and `down_proj_lora_B`, with the experts as their first dimension.
An embedding or a head may get `token_rows` instead, which stand in for the rows of a few tokens.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.pytorch_utils import Conv1D

from ramet.model.config import LoraConfig
from ramet.model.language_model import LanguageModel
from ramet.model.lora import targets
from ramet.model.lora.adapter import (
    TOKEN_ROWS,
    AdapterSpec,
    factor_names,
    is_adapter_parameter,
    layer_of,
)
from ramet.model.lora.layers import LoraLinear, TokenRowsLinear, add_to_conv1d, add_to_embedding, replace_token_rows
from ramet.model.lora.targets import vocabulary_layers
from ramet.model.named_weights import full_weights
from ramet.model.parallel.mesh import gather_full, to_local


@dataclass
class Attached:
    """What a stock model remembers of its adapter, as `attached_adapter`."""

    spec: AdapterSpec
    tied_weights_keys: dict[str, str]
    """Those of the base model."""
    hooks: list[RemovableHandle] = field(default_factory=list)
    base_weights: dict[str, Tensor] = field(default_factory=dict)
    """The weights that the adapter replaced, if they are to come back."""


def install_new_adapter(hf_model: Any, config: LoraConfig, seed: int) -> None:
    """Freeze the model, and give it the new adapter that the table describes."""
    install_adapter(hf_model, targets.resolve(hf_model, config), seed)


@torch.no_grad()
def install_adapter(hf_model: Any, spec: AdapterSpec, seed: int = 0, removable: bool = False) -> None:
    """Freeze the model, and give it an adapter that starts as no change.

    With `removable`, the weights that the adapter replaces stay in memory, for `remove_adapter` to restore.
    """
    layers = vocabulary_layers(hf_model)
    attached = hf_model.attached_adapter = Attached(spec, dict(hf_model.all_tied_weights_keys))
    hf_model.requires_grad_(False)
    originals = hf_model.state_dict(keep_vars=True)
    if removable:
        for name in spec.replaced_weights:
            _set_weight(hf_model, name, originals[name].clone())
    if spec.vocabulary_size:
        for name in resized_weights(hf_model):
            _set_weight(hf_model, name, _with_rows(_get_weight(hf_model, name), spec.vocabulary_size))
    if layers.tied:
        embedding = hf_model.get_input_embeddings().weight
        _set_weight(hf_model, f"{layers.head}.weight", embedding.clone() if spec.unties_head else embedding)
    _update_config(hf_model, attached)
    if removable:
        attached.base_weights = {name: old for name, old in originals.items() if _get_weight(hf_model, name) is not old}
    for name in spec.trained_weights:
        hf_model.get_parameter(name).requires_grad_(True)
    for weight in spec.factors:
        _add_factors(hf_model, attached, weight, seed)
    for layer in spec.token_rows:
        _add_token_rows(hf_model, attached, layer)


def remove_adapter(hf_model: Any) -> None:
    """Take the adapter away, if there is one."""
    attached = vars(hf_model).pop("attached_adapter", None)
    if attached is None:
        return
    for name in [name for name, _ in hf_model.named_parameters() if is_adapter_parameter(name)]:
        delattr(hf_model.get_submodule(layer_of(name)), name.rpartition(".")[2])
    for hook in attached.hooks:
        hook.remove()
    for module in hf_model.modules():
        if isinstance(module, LoraLinear | TokenRowsLinear):
            module.packed = None
            module.__class__ = nn.Linear  # type: ignore[assignment]
    for name, weight in attached.base_weights.items():
        _set_weight(hf_model, name, weight)
    _update_config(hf_model, attached)


def resized_weights(hf_model: Any) -> list[str]:
    """The names of the weights that have a row for each token."""
    layers = vocabulary_layers(hf_model)
    bias = [] if hf_model.get_output_embeddings().bias is None else [f"{layers.head}.bias"]
    return [f"{layers.embedding}.weight", f"{layers.head}.weight", *bias]


def factor_shapes(hf_model: Any, spec: AdapterSpec, weight: str) -> tuple[torch.Size, torch.Size]:
    """The shapes of A and B, once the vocabulary has the adapter's size."""
    shape = list(hf_model.get_parameter(weight).shape)
    if spec.vocabulary_size and hf_model.get_submodule(layer_of(weight)) in _vocabulary_modules(hf_model):
        shape[0] = spec.vocabulary_size
    *stack, outputs, inputs = shape
    if _is_transposed(hf_model, weight):
        outputs, inputs = inputs, outputs
    rank = spec.factors[weight].rank
    return torch.Size([*stack, rank, inputs]), torch.Size([*stack, outputs, rank])


def merged_weights(hf_model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole weights by name, with the factors and token rows among them folded in. The given tensors do not change."""
    result = {}
    for name, weight in weights.items():
        a, b = (weights.get(factor) for factor in factor_names(name))
        rows = weights.get(f"{layer_of(name)}.{TOKEN_ROWS}") if name.endswith(".weight") else None
        if a is not None and b is not None:
            change = (b @ a).mT if _is_transposed(hf_model, name) else b @ a
            result[name] = weight.add(change, alpha=hf_model.attached_adapter.spec.scale(name))
        elif rows is not None:
            ids = torch.tensor(hf_model.attached_adapter.spec.token_rows[layer_of(name)], device=weight.device)
            result[name] = weight.index_copy(0, ids, rows)
        elif not is_adapter_parameter(name):
            result[name] = weight
    return result


@torch.no_grad()
def merge_adapter(hf_model: Any) -> None:
    """Fold the adapter into the weights, which leaves a plain model with nothing frozen."""
    spec = hf_model.attached_adapter.spec
    for layer in dict.fromkeys([*map(layer_of, spec.factors), *spec.token_rows]):
        weights = dict(hf_model.get_submodule(layer).named_parameters(layer))
        for name, value in merged_weights(hf_model, weights).items():
            weights[name].copy_(value)
    remove_adapter(hf_model)
    hf_model.requires_grad_(True)


def initial_factors(spec: AdapterSpec, weight: str, seed: int, shapes: tuple[torch.Size, ...]) -> dict[str, Tensor]:
    """Draw a weight's factors as peft does, keyed by seed and name, so that no order or sharding can change them."""
    name_a, name_b = factor_names(weight)
    a, b = (torch.zeros(shape, device="cpu") for shape in shapes)
    key = int.from_bytes(hashlib.sha256(f"{seed} {name_a}".encode()).digest()[:8])
    generator = torch.Generator().manual_seed(key)
    if spec.factors[weight].kind == "embedding":
        b.normal_(generator=generator)
    else:
        bound = a.shape[-1] ** -0.5
        a.uniform_(-bound, bound, generator=generator)
    return {name_a: a, name_b: b}


def _add_factors(hf_model: Any, attached: Attached, weight: str, seed: int) -> None:
    spec = attached.spec
    layer = hf_model.get_submodule(layer_of(weight))
    for name, value in initial_factors(spec, weight, seed, factor_shapes(hf_model, spec, weight)).items():
        layer.register_parameter(name.rpartition(".")[2], nn.Parameter(value.to(hf_model.get_parameter(weight))))
    setattr(layer, f"{weight.rpartition('.')[2]}_lora_scale", spec.scale(weight))
    kind = spec.factors[weight].kind
    if kind == "linear":
        layer.__class__ = LoraLinear
    elif kind != "experts":
        attached.hooks.append(layer.register_forward_hook(add_to_conv1d if kind == "conv1d" else add_to_embedding))


def _add_token_rows(hf_model: Any, attached: Attached, name: str) -> None:
    layer = hf_model.get_submodule(name)
    layer.token_ids = attached.spec.token_rows[name]
    layer.register_parameter(TOKEN_ROWS, nn.Parameter(layer.weight[layer.token_ids]))
    head = hf_model.get_output_embeddings()
    if layer is not head:
        attached.hooks.append(layer.register_forward_hook(replace_token_rows))
    if layer.weight is head.weight:
        head.__class__ = TokenRowsLinear
        head.rows_owner = (layer,)


def _update_config(hf_model: Any, attached: Attached) -> None:
    """Make what the model says of its vocabulary and its ties true of the weights that it now has."""
    embedding, head = _vocabulary_modules(hf_model)
    text = hf_model.config.get_text_config()
    if embedding.num_embeddings != len(embedding.weight):
        text.vocab_size = embedding.num_embeddings = head.out_features = len(embedding.weight)
    if attached.spec.unties_head:
        tied = embedding.weight is head.weight
        hf_model.config.tie_word_embeddings = text.tie_word_embeddings = tied
        hf_model.all_tied_weights_keys = attached.tied_weights_keys if tied else {}


def _vocabulary_modules(hf_model: Any) -> tuple[Any, Any]:
    return hf_model.get_input_embeddings(), hf_model.get_output_embeddings()


def _is_transposed(hf_model: Any, weight: str) -> bool:
    """Whether the weight is stored as [in, out]."""
    layer = hf_model.get_submodule(layer_of(weight))
    return isinstance(layer, Conv1D | nn.Embedding) or getattr(layer, "is_transposed", False)


def _with_rows(weight: Tensor, rows: int) -> Tensor:
    """Cut the weight to this many rows, or pad it with zeros."""
    if len(weight) == rows:
        return weight
    return torch.cat([weight[:rows], weight.new_zeros(max(0, rows - len(weight)), *weight.shape[1:])])


def _get_weight(hf_model: Any, name: str) -> Tensor:
    layer, _, attribute = name.rpartition(".")
    return getattr(hf_model.get_submodule(layer), attribute)


def _set_weight(hf_model: Any, name: str, value: Tensor) -> None:
    if isinstance(_get_weight(hf_model, name), nn.Parameter) and not isinstance(value, nn.Parameter):
        value = nn.Parameter(value, requires_grad=False)
    layer, _, attribute = name.rpartition(".")
    setattr(hf_model.get_submodule(layer), attribute, value)


@torch.no_grad()
def fill_adapter(model: LanguageModel, spec: AdapterSpec, values: Mapping[str, Tensor]) -> None:
    """Write values into the model's adapter. Token rows that have none start as the rows that they stand in for.

    All ranks must call this together.
    """
    weights = full_weights(model)
    for name, value in values.items():
        copy_local_rows(model, name, weights[name], value)
    for layer, ids in spec.token_rows.items():
        name = f"{layer}.{TOKEN_ROWS}"
        if name not in values:
            copy_local_rows(model, name, weights[name], gather_full(weights[f"{layer}.weight"])[ids])


def copy_local_rows(model: LanguageModel, name: str, weight: Tensor, value: Tensor) -> None:
    """Copy this rank's rows of a whole value."""
    to_local(weight).copy_(value[model.shards[name].rows] if name in model.shards else value)
