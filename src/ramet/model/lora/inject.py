"""Installing a LoRA adapter in a Hugging Face model, filling in its values, merging it and removing it.

No module is wrapped, so every base weight keeps its name, and sharding, checkpoints and exports treat it as before.
The adapter's parameters are registered beside the weights that they adapt:

- A layer's `weight` gets `lora_A` [rank, in] and `lora_B` [out, rank].
- A stack of experts, such as `down_proj`, gets `down_proj_lora_A` and `down_proj_lora_B`, whose first dimension is the
  expert.
- An embedding or an LM head may get `token_rows` instead, which replace the rows of a few tokens.

The model loaders install the adapter that a run trains. An inference engine installs each adapter that it is sent.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers.pytorch_utils import Conv1D

from ramet.model.adapter import TOKEN_ROWS, AdapterSpec, factor_names, is_adapter_parameter, layer_of
from ramet.model.config import LoraConfig
from ramet.model.language_model import LanguageModel
from ramet.model.lora.layers import (
    LoraLinear,
    TokenRowsLinear,
    conv1d_lora_hook,
    embedding_lora_hook,
    embedding_token_rows_hook,
)
from ramet.model.lora.targets import spec_from_config, vocabulary_layers
from ramet.model.named_weights import full_weights
from ramet.model.parallel.mesh import gather_full, to_local


@dataclass
class AttachedAdapter:
    """An installed adapter, with what is needed to remove it. The model holds this as `attached_adapter`."""

    spec: AdapterSpec
    tied_weights_keys: dict[str, str]
    """The base model's `all_tied_weights_keys`, from before the adapter untied anything."""
    hooks: list[RemovableHandle] = field(default_factory=list)
    """The forward hooks that the adapter registered."""
    base_weights: dict[str, Tensor] = field(default_factory=dict)
    """The original weights that the adapter replaced, by name. They are kept only if the adapter is removable."""


def install_new_adapter(hf_model: Any, config: LoraConfig, seed: int) -> None:
    """Freeze the model, and give it the new adapter that the `lora` table describes."""
    install_adapter(hf_model, spec_from_config(hf_model, config), seed)


@torch.no_grad()
def install_adapter(hf_model: Any, spec: AdapterSpec, seed: int = 0, removable: bool = False) -> None:
    """Freeze the model, and give it the parameters that `spec` lists. They start out changing nothing.

    With `removable`, the weights that the adapter replaces stay in memory, so that `remove_adapter` can restore them.
    """
    layers = vocabulary_layers(hf_model)
    attached = AttachedAdapter(spec, dict(hf_model.all_tied_weights_keys))
    hf_model.attached_adapter = attached
    hf_model.requires_grad_(False)

    originals = hf_model.state_dict(keep_vars=True)
    if removable:
        for name in spec.replaced_weights:
            _set_weight(hf_model, name, originals[name].clone())
    if spec.vocabulary_size:
        for name in resized_weights(hf_model):
            _set_weight(hf_model, name, _resize_rows(_get_weight(hf_model, name), spec.vocabulary_size))
    if layers.tied:
        # Cloning or resizing the embedding breaks the tie, so the head's weight is set even if it is to stay tied.
        embedding_weight = hf_model.get_input_embeddings().weight
        head_weight = embedding_weight.clone() if spec.unties_head else embedding_weight
        _set_weight(hf_model, f"{layers.head}.weight", head_weight)
    _update_config(hf_model, attached)
    if removable:
        for name, original in originals.items():
            if _get_weight(hf_model, name) is not original:
                attached.base_weights[name] = original

    for name in spec.trained_weights:
        hf_model.get_parameter(name).requires_grad_(True)
    for weight_name in spec.factors:
        _add_factors(hf_model, attached, weight_name, seed)
    for layer_name in spec.token_rows:
        _add_token_rows(hf_model, attached, layer_name)


def _add_factors(hf_model: Any, attached: AttachedAdapter, weight_name: str, seed: int) -> None:
    """Register the factors and the scale of one weight, and make its layer apply them."""
    spec = attached.spec
    layer = hf_model.get_submodule(layer_of(weight_name))
    weight = hf_model.get_parameter(weight_name)
    shapes = factor_shapes(hf_model, spec, weight_name)
    for name, value in initial_factors(spec, weight_name, seed, shapes).items():
        layer.register_parameter(_attribute_of(name), nn.Parameter(value.to(weight)))
    setattr(layer, f"{_attribute_of(weight_name)}_lora_scale", spec.scale(weight_name))

    # Experts need nothing more, because their forward pass looks for factors itself.
    kind = spec.factors[weight_name].kind
    if kind == "linear":
        layer.__class__ = LoraLinear
    elif kind == "conv1d":
        attached.hooks.append(layer.register_forward_hook(conv1d_lora_hook))
    elif kind == "embedding":
        attached.hooks.append(layer.register_forward_hook(embedding_lora_hook))


def _add_token_rows(hf_model: Any, attached: AttachedAdapter, layer_name: str) -> None:
    """Register the token rows of the embedding or the head. A head that is tied to the embedding uses them too."""
    layer = hf_model.get_submodule(layer_name)
    layer.token_ids = attached.spec.token_rows[layer_name]
    layer.register_parameter(TOKEN_ROWS, nn.Parameter(layer.weight[layer.token_ids]))
    head = hf_model.get_output_embeddings()
    if layer is not head:
        attached.hooks.append(layer.register_forward_hook(embedding_token_rows_hook))
    if layer.weight is head.weight:
        head.__class__ = TokenRowsLinear
        head.rows_owner = (layer,)


def resized_weights(hf_model: Any) -> list[str]:
    """Return the names of the weights that have one row for each token, and so change size with the vocabulary."""
    layers = vocabulary_layers(hf_model)
    names = [f"{layers.embedding}.weight", f"{layers.head}.weight"]
    if hf_model.get_output_embeddings().bias is not None:
        names.append(f"{layers.head}.bias")
    return names


def factor_shapes(hf_model: Any, spec: AdapterSpec, weight_name: str) -> tuple[torch.Size, torch.Size]:
    """Return the shapes of a weight's factors A and B, for a model whose vocabulary has the adapter's size."""
    shape = list(hf_model.get_parameter(weight_name).shape)
    layer = hf_model.get_submodule(layer_of(weight_name))
    if spec.vocabulary_size and layer in (hf_model.get_input_embeddings(), hf_model.get_output_embeddings()):
        shape[0] = spec.vocabulary_size
    if _is_transposed(hf_model, weight_name):
        *experts, in_features, out_features = shape
    else:
        *experts, out_features, in_features = shape
    rank = spec.factors[weight_name].rank
    return torch.Size([*experts, rank, in_features]), torch.Size([*experts, out_features, rank])


def initial_factors(
    spec: AdapterSpec, weight_name: str, seed: int, shapes: tuple[torch.Size, ...]
) -> dict[str, Tensor]:
    """Return a weight's factors by name, initialised as in peft: one is random and the other is zero.

    The values depend only on the seed and the name, so neither the other targets nor the sharding can change them.
    """
    name_a, name_b = factor_names(weight_name)
    shape_a, shape_b = shapes
    a = torch.zeros(shape_a, device="cpu")
    b = torch.zeros(shape_b, device="cpu")
    digest = hashlib.sha256(f"{seed} {name_a}".encode()).digest()
    generator = torch.Generator().manual_seed(int.from_bytes(digest[:8]))
    if spec.factors[weight_name].kind == "embedding":
        b.normal_(generator=generator)
    else:
        bound = a.shape[-1] ** -0.5
        a.uniform_(-bound, bound, generator=generator)
    return {name_a: a, name_b: b}


@torch.no_grad()
def fill_adapter(model: LanguageModel, spec: AdapterSpec, values: Mapping[str, Tensor]) -> None:
    """Write `values` into the installed adapter. All ranks must call this together.

    Token rows that are not among the values start as copies of the rows that they replace.
    """
    weights = full_weights(model)
    for name, value in values.items():
        copy_local_rows(model, name, weights[name], value)
    for layer_name, token_ids in spec.token_rows.items():
        name = f"{layer_name}.{TOKEN_ROWS}"
        if name not in values:
            base_rows = gather_full(weights[f"{layer_name}.weight"])[token_ids]
            copy_local_rows(model, name, weights[name], base_rows)


def copy_local_rows(model: LanguageModel, name: str, weight: Tensor, value: Tensor) -> None:
    """Overwrite this rank's shard of the weight `name` with its rows of `value`, which has the full shape."""
    if name in model.shards:
        value = value[model.shards[name].rows]
    to_local(weight).copy_(value)


def merged_weights(hf_model: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the base weights among `weights`, with the factors and token rows among `weights` merged into them.

    The tensors must not be sharded. They are left unchanged, and so is the model.
    """
    merged = {}
    for name, weight in weights.items():
        name_a, name_b = factor_names(name)
        rows_name = f"{layer_of(name)}.{TOKEN_ROWS}"
        if name_a in weights and name_b in weights:
            change = weights[name_b] @ weights[name_a]
            if _is_transposed(hf_model, name):
                change = change.mT
            merged[name] = weight.add(change, alpha=hf_model.attached_adapter.spec.scale(name))
        elif name.endswith(".weight") and rows_name in weights:
            token_ids = hf_model.attached_adapter.spec.token_rows[layer_of(name)]
            merged[name] = weight.index_copy(0, torch.tensor(token_ids, device=weight.device), weights[rows_name])
        elif not is_adapter_parameter(name):
            merged[name] = weight
    return merged


@torch.no_grad()
def merge_adapter(hf_model: Any) -> None:
    """Merge the adapter into the weights, in place. This leaves a plain model in which nothing is frozen."""
    spec = hf_model.attached_adapter.spec
    layers_with_factors = [layer_of(weight_name) for weight_name in spec.factors]
    for layer_name in dict.fromkeys([*layers_with_factors, *spec.token_rows]):
        weights = dict(hf_model.get_submodule(layer_name).named_parameters(layer_name))
        for name, value in merged_weights(hf_model, weights).items():
            weights[name].copy_(value)
    remove_adapter(hf_model)
    hf_model.requires_grad_(True)


def remove_adapter(hf_model: Any) -> None:
    """Remove the model's adapter, if it has one. Replaced weights come back only if it was installed as removable."""
    attached = vars(hf_model).pop("attached_adapter", None)
    if attached is None:
        return
    adapter_parameters = [name for name, _ in hf_model.named_parameters() if is_adapter_parameter(name)]
    for name in adapter_parameters:
        delattr(hf_model.get_submodule(layer_of(name)), _attribute_of(name))
    for hook in attached.hooks:
        hook.remove()
    for module in hf_model.modules():
        if isinstance(module, LoraLinear | TokenRowsLinear):
            module.packed = None
            module.__class__ = nn.Linear  # type: ignore[assignment]
    for name, weight in attached.base_weights.items():
        _set_weight(hf_model, name, weight)
    _update_config(hf_model, attached)


def _update_config(hf_model: Any, attached: AttachedAdapter) -> None:
    """Make the model's recorded vocabulary size and weight ties agree with the weights that it has now."""
    embedding = hf_model.get_input_embeddings()
    head = hf_model.get_output_embeddings()
    text_config = hf_model.config.get_text_config()
    rows = len(embedding.weight)
    if embedding.num_embeddings != rows:
        text_config.vocab_size = rows
        embedding.num_embeddings = rows
        head.out_features = rows
    if attached.spec.unties_head:
        tied = embedding.weight is head.weight
        hf_model.config.tie_word_embeddings = tied
        text_config.tie_word_embeddings = tied
        hf_model.all_tied_weights_keys = attached.tied_weights_keys if tied else {}


def _is_transposed(hf_model: Any, weight_name: str) -> bool:
    """Return whether the weight is stored as [in, out], and not as a linear layer's [out, in]."""
    layer = hf_model.get_submodule(layer_of(weight_name))
    return isinstance(layer, Conv1D | nn.Embedding) or getattr(layer, "is_transposed", False)


def _resize_rows(weight: Tensor, rows: int) -> Tensor:
    """Return the weight, cut to this many rows or padded with zeros."""
    if len(weight) == rows:
        return weight
    padding = weight.new_zeros(max(0, rows - len(weight)), *weight.shape[1:])
    return torch.cat([weight[:rows], padding])


def _attribute_of(name: str) -> str:
    """Return the last part of a dotted name, which is the attribute under which its module holds the tensor."""
    return name.rpartition(".")[2]


def _get_weight(hf_model: Any, name: str) -> Tensor:
    """Return the parameter or the buffer of this name."""
    return getattr(hf_model.get_submodule(layer_of(name)), _attribute_of(name))


def _set_weight(hf_model: Any, name: str, value: Tensor) -> None:
    """Replace the parameter or the buffer of this name. A plain tensor that replaces a parameter is frozen."""
    if isinstance(_get_weight(hf_model, name), nn.Parameter) and not isinstance(value, nn.Parameter):
        value = nn.Parameter(value, requires_grad=False)
    setattr(hf_model.get_submodule(layer_of(name)), _attribute_of(name), value)
