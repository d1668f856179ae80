"""Writing and reading LoRA adapters in the file format of the peft library, without needing peft itself.

Exports and weight updates for engines are written this way, and `model.name` may be such an adapter.

peft wraps each adapted layer in a new module, so its tensor names differ from ramet's. Behind `KEY_PREFIX`, they are:

    in ramet                       in peft
    q_proj.lora_A                  q_proj.lora_A.weight
    q_proj.bias                    q_proj.base_layer.bias
    embed_tokens.lora_A            embed_tokens.lora_embedding_A
    embed_tokens.token_rows        embed_tokens.token_adapter.trainable_tokens_delta
    experts.down_proj_lora_A       experts.lora_A.weight
    experts.gate_up_proj_lora_A    experts.base_layer.lora_A.weight, if down_proj is adapted too

Reading is strict: either every stored tensor has its place in the model, or the adapter is refused.
"""

import copy
import pickle
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ramet.errors import UserError, first_line
from ramet.files.durable import write_json
from ramet.model import model_files
from ramet.model.adapter import TOKEN_ROWS, AdapterRecord, AdapterSpec, FactorSpec, factor_names, layer_of
from ramet.model.hf.peft_config import MERGE_ADVICE, check_settings, target_alpha
from ramet.model.hf.weight_reader import match_names
from ramet.model.lora.inject import factor_shapes, resized_weights
from ramet.model.lora.targets import adaptable_weights, vocabulary_layers

SETTINGS_FILE = model_files.ADAPTER_SETTINGS
WEIGHTS_FILE = "adapter_model.safetensors"
PICKLED_WEIGHTS_FILE = "adapter_model.bin"
KEY_PREFIX = "base_model.model."
PEFT_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
"""peft's name for token rows. Despite the word "delta", the tensor holds the rows themselves."""

_FACTOR_A_KEY = re.compile(r"(?P<layer>.+?)(?P<inner>\.base_layer)?\.(lora_A\.weight|lora_embedding_A)")
_WRAPPER_IN_KEY = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")
_BACKUP_COPY_KEY = re.compile(r"\.(original_module|trainable_tokens_original)\b")


def write_adapter(adapter: AdapterRecord, tensors: dict[str, Tensor], folder: Path, dtype: str) -> None:
    """Write peft's two files into `folder`. `tensors` are the adapter's full tensors, by their names in the model."""
    settings, peft_tensors = to_peft(adapter, tensors)
    folder.mkdir(exist_ok=True)
    write_json(folder / SETTINGS_FILE, settings)
    for key, tensor in peft_tensors.items():
        stored_dtype = getattr(torch, dtype) if tensor.is_floating_point() else tensor.dtype
        peft_tensors[key] = tensor.to("cpu", stored_dtype).contiguous()
    save_file(peft_tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})


def to_peft(adapter: AdapterRecord, tensors: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the contents of peft's settings file and of its weights file."""
    spec = adapter.spec_for(tensors)
    return _peft_settings(adapter, spec), _peft_tensors(spec, tensors)


def _peft_settings(adapter: AdapterRecord, spec: AdapterSpec) -> dict[str, Any]:
    # Targets are listed by their full names, because peft would interpret the user's patterns differently.
    targets = {weight.removesuffix(".weight"): factors for weight, factors in spec.factors.items()}
    expert_targets = {name for name, factors in targets.items() if factors.kind == "experts"}
    counts = Counter((factors.rank, factors.alpha) for factors in targets.values())
    (usual_rank, usual_alpha), _ = counts.most_common(1)[0]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision,
        "lora_dropout": 0.0,
        "r": usual_rank,
        "lora_alpha": usual_alpha,
        "bias": spec.bias,
        "target_modules": sorted(targets.keys() - expert_targets),
        "target_parameters": sorted(expert_targets) or None,
    }
    # These are written only where they are used, because older versions of peft do not know all of them.
    optional = {
        "rank_pattern": {name: factors.rank for name, factors in targets.items() if factors.rank != usual_rank},
        "alpha_pattern": {name: factors.alpha for name, factors in targets.items() if factors.alpha != usual_alpha},
        "use_rslora": spec.use_rslora,
        "fan_in_fan_out": any(factors.kind == "conv1d" for factors in targets.values()),
        "modules_to_save": spec.modules_to_save,
        "trainable_token_indices": spec.token_rows,
    }
    return settings | {key: value for key, value in optional.items() if value}


def _peft_tensors(spec: AdapterSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    for weight, factors in spec.factors.items():
        layer = layer_of(weight)
        name_a, name_b = factor_names(weight)
        a = tensors[name_a]
        b = tensors[name_b]
        if factors.kind == "experts":
            # peft concatenates the factors of all experts into one pair of matrices.
            a = a.flatten(0, 1)
            b = b.permute(1, 2, 0).flatten(1)
            # It wraps the experts' module once for each adapted stack, and the wrapper of `down_proj` is outermost.
            if not weight.endswith(".down_proj") and f"{layer}.down_proj" in spec.factors:
                layer += ".base_layer"
        if factors.kind == "embedding":
            stored[f"{layer}.lora_embedding_A"] = a
            stored[f"{layer}.lora_embedding_B"] = b
        else:
            stored[f"{layer}.lora_A.weight"] = a
            stored[f"{layer}.lora_B.weight"] = b

    for layer in spec.token_rows:
        stored[f"{layer}.{PEFT_TOKEN_ROWS}"] = tensors[f"{layer}.{TOKEN_ROWS}"]

    for name in spec.replaced_weights:
        layer, _, attribute = name.rpartition(".")
        if layer in spec.token_rows:
            layer += ".token_adapter.base_layer"
        elif f"{layer}.weight" in spec.factors:
            layer += ".base_layer"
        stored[f"{layer}.{attribute}"] = tensors[name]
    return {KEY_PREFIX + key: tensor for key, tensor in stored.items()}


class PeftAdapter(NamedTuple):
    """An adapter that was read from peft's format, ready for `install_adapter` and `fill_adapter`."""

    spec: AdapterSpec
    values: dict[str, Tensor]
    """The tensors, by the names that they have in a model in which the spec is installed."""


def read_adapter(hf_model: Any, folder: Path) -> PeftAdapter:
    """Read the adapter in `folder`, or raise a `UserError` if it does not fit the model."""
    settings = model_files.read_adapter_settings(folder)
    return from_peft(hf_model, settings, _read_tensors(folder), str(folder))


def from_peft(hf_model: Any, settings: Mapping[str, Any], tensors: Mapping[str, Tensor], name: str) -> PeftAdapter:
    """Convert the contents of peft's two files, or raise a `UserError` if the adapter `name` does not fit the model.

    Only the model's structure is used, so it may be on the meta device. It is left unchanged.
    """
    check_settings(settings, name)
    return _AdapterReader(hf_model, settings, tensors, name).read()


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    try:
        if (folder / PICKLED_WEIGHTS_FILE).is_file() and not (folder / WEIGHTS_FILE).is_file():
            return dict(torch.load(folder / PICKLED_WEIGHTS_FILE, map_location="cpu", weights_only=True))
        return load_file(folder / WEIGHTS_FILE)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError, SafetensorError) as error:
        raise UserError(f"The adapter in {folder} cannot be read: {first_line(error)}") from None


class _AdapterReader:
    """Builds a `PeftAdapter` by moving peft's tensors from `_unread` to `_values`, one kind of tensor at a time.

    Here a *key* is the name of a tensor in peft's file, and a *name* is its name in the model.
    """

    def __init__(self, hf_model: Any, settings: Mapping[str, Any], tensors: Mapping[str, Tensor], name: str) -> None:
        self._hf_model = hf_model
        self._model_weights = hf_model.state_dict()
        self._layers = vocabulary_layers(hf_model)
        self._settings = settings
        self._adapter_name = name
        self._unread = {key.removeprefix(KEY_PREFIX): value for key, value in tensors.items()}
        self._all_keys = set(self._unread)
        self._spec = AdapterSpec(use_rslora=bool(settings.get("use_rslora")), bias=settings.get("bias") or "none")
        self._values: dict[str, Tensor] = {}

    def read(self) -> PeftAdapter:
        """Return the adapter, or raise a `UserError`."""
        self._read_factors()
        self._read_token_rows()
        self._read_replaced_weights()
        if not self._spec.factors:
            raise self._error("holds no LoRA matrices.")
        self._read_vocabulary_size()
        if self._layers.tied:
            self._drop_duplicate_head_rows()
        self._check_token_rows()
        if self._layers.tied:
            self._resolve_tied_weights()
        self._check_shapes()
        return PeftAdapter(self._spec, self._values)

    def _read_factors(self) -> None:
        """Take each pair of factors A and B, and find the weight that it adapts."""
        kinds = adaptable_weights(self._hf_model)
        for key_a in list(self._unread):
            match = _FACTOR_A_KEY.fullmatch(key_a)
            if not match:
                continue
            layer = match["layer"]
            before, _, after = key_a.rpartition("A")
            key_b = f"{before}B{after}"
            if key_b not in self._all_keys:
                raise self._error(f"lacks the tensor {key_b}.")
            a = self._unread.pop(key_a)
            b = self._unread.pop(key_b)
            if a.ndim != 2 or b.ndim != 2 or not a.numel():
                raise self._error(f"has no matrices for {layer}, but tensors of shape {list(a.shape)}.")

            weight = self._name_in_model(f"{layer}.weight") or self._expert_stack(layer, bool(match["inner"]))
            if weight not in kinds:
                raise self._error(f"adapts {layer}, which ramet cannot adapt in this model. {MERGE_ADVICE}")
            if kinds[weight] == "experts":
                a, b = self._split_by_expert(weight, a, b)
                alpha = target_alpha(self._settings, weight)
            else:
                alpha = target_alpha(self._settings, layer)
            self._spec.factors[weight] = FactorSpec(kind=kinds[weight], rank=a.shape[-2], alpha=alpha)
            name_a, name_b = factor_names(weight)
            self._values[name_a] = a
            self._values[name_b] = b

    def _expert_stack(self, layer: str, in_inner_wrapper: bool) -> str | None:
        """Return the name of the stack of experts that a pair of factors on the module `layer` adapts.

        peft's keys do not name the stack. If both stacks are adapted, the up projection has the inner wrapper and the
        down projection has the outer one. If only one is adapted, the settings tell which.
        """
        up_stack = self._name_in_model(f"{layer}.gate_up_proj") or self._name_in_model(f"{layer}.up_proj")
        down_stack = self._name_in_model(f"{layer}.down_proj")
        if in_inner_wrapper:
            return up_stack
        if f"{layer}.base_layer.lora_A.weight" in self._all_keys:
            return down_stack
        targets = [*(self._settings.get("target_parameters") or []), *(self._settings.get("target_modules") or [])]
        down_is_targeted = any(f".{down_stack}".endswith(f".{target}") for target in targets)
        return down_stack if down_is_targeted else up_stack

    def _split_by_expert(self, weight: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Reshape peft's concatenated factors to [experts, rank, in] and [experts, out, rank]."""
        experts = len(self._model_weights[weight])
        if len(a) % experts or b.shape[1] != len(a):
            raise self._error(f"does not fit the {experts} experts of {layer_of(weight)}.")
        rank = len(a) // experts
        return a.unflatten(0, (experts, rank)), b.unflatten(1, (rank, experts)).permute(2, 0, 1)

    def _read_token_rows(self) -> None:
        """Take the token rows of the embedding and the head."""
        indices = self._settings.get("trainable_token_indices") or {}
        row_keys = [key for key in self._unread if key.endswith(PEFT_TOKEN_ROWS)]
        for key in row_keys:
            peft_layer = key.removesuffix(f".{PEFT_TOKEN_ROWS}")
            layer = layer_of(self._name_in_model(f"{peft_layer}.weight") or "")
            token_ids = self._token_ids(indices, peft_layer, layer)
            has_duplicates = len(set(token_ids)) != len(token_ids)
            if layer not in (self._layers.embedding, self._layers.head) or has_duplicates:
                raise self._error(f"has trainable_token_indices that ramet cannot put in {peft_layer}. {MERGE_ADVICE}")
            self._spec.token_rows[layer] = list(token_ids)
            self._values[f"{layer}.{TOKEN_ROWS}"] = self._unread.pop(key)
        if indices and not self._spec.token_rows:
            raise self._error("lacks the rows of its trainable_token_indices.")

    def _token_ids(self, indices: list[int] | dict[str, list[int]], peft_layer: str, layer: str) -> list[int]:
        """Return one layer's ids from `trainable_token_indices`, which is either one list, or a list for each layer."""
        if isinstance(indices, list):
            return indices
        token_ids = next((ids for suffix, ids in indices.items() if peft_layer.endswith(suffix)), [])
        if not token_ids and self._layers.tied and layer == self._layers.head:
            return next(iter(indices.values()), [])  # A tied head has the tokens of the embedding.
        return token_ids

    def _read_replaced_weights(self) -> None:
        """Take all remaining tensors, each of which must replace a weight of the model."""
        spec = self._spec
        parameters = dict(self._hf_model.named_parameters(remove_duplicate=False))
        for key, value in self._unread.items():
            if _BACKUP_COPY_KEY.search(key):
                continue
            name = self._name_in_model(_WRAPPER_IN_KEY.sub("", key))
            if name is None:
                raise self._error(f"has the tensor {key}, which the model does not have.")
            saved_module = self._enclosing_module_to_save(name)
            if saved_module and saved_module not in spec.modules_to_save:
                spec.modules_to_save.append(saved_module)
            if name not in self._values:
                is_trained_bias = spec.bias != "none" and name.endswith("bias")
                if name in parameters and (saved_module or is_trained_bias):
                    spec.trained_weights.append(name)
                else:
                    spec.frozen_weights.append(name)
            self._values[name] = value

    def _enclosing_module_to_save(self, name: str) -> str | None:
        """Return the outermost module around the named weight that `modules_to_save` selects, if there is one."""
        suffixes = tuple(self._settings.get("modules_to_save") or ())
        parts = name.split(".")
        for length in range(1, len(parts)):
            module = ".".join(parts[:length])
            if module.endswith(suffixes):
                return module
        return None

    def _read_vocabulary_size(self) -> None:
        """Take the vocabulary size from the adapter's own embedding or head, if it stores either."""
        for layer in (self._layers.embedding, self._layers.head):
            if f"{layer}.weight" in self._values:
                self._spec.vocabulary_size = len(self._values[f"{layer}.weight"])
                return

    def _drop_duplicate_head_rows(self) -> None:
        """Drop a tied head's token rows if they equal the embedding's, because peft saves shared rows twice."""
        embedding_rows = self._values.get(f"{self._layers.embedding}.{TOKEN_ROWS}")
        head_rows = self._values.get(f"{self._layers.head}.{TOKEN_ROWS}")
        if embedding_rows is not None and head_rows is not None and embedding_rows.equal(head_rows):
            del self._values[f"{self._layers.head}.{TOKEN_ROWS}"]
            del self._spec.token_rows[self._layers.head]

    def _check_token_rows(self) -> None:
        """Refuse the combinations with token rows that ramet would not compute as peft does."""
        spec = self._spec
        layers = self._layers
        if any(spec.changes(layer) for layer in spec.token_rows):
            raise self._error(f"has trainable_token_indices in a layer that it adapts as well. {MERGE_ADVICE}")
        if layers.tied and layers.embedding in spec.token_rows and spec.changes(layers.head):
            raise self._error(f"has trainable_token_indices in an embedding whose tied head it adapts. {MERGE_ADVICE}")
        # peft believes a config that says "tied", and so would put the embedding's rows into the separate head too.
        if layers.tied_by_config and not layers.tied and list(spec.token_rows) == [layers.embedding]:
            raise self._error(f"has token rows for a tied head, but its base has a separate head. {MERGE_ADVICE}")

    def _resolve_tied_weights(self) -> None:
        """Decide whether the adapter unties the embedding and the head, and which stored weight each of them gets.

        In peft both layers keep the one shared base weight, but what is trained in one layer does not reach the other.
        """
        spec = self._spec
        layers = self._layers
        spec.unties_head = spec.changes(layers.embedding) or spec.changes(layers.head) or layers.head in spec.token_rows

        embedding_weight = f"{layers.embedding}.weight"
        head_weight = f"{layers.head}.weight"
        frozen_copies = [name for name in (embedding_weight, head_weight) if name in spec.frozen_weights]
        if not frozen_copies:
            return
        # peft loads both copies into the one shared weight, so the head's copy, which comes last, is what remains.
        shared_value = self._values[frozen_copies[-1]]
        for name in frozen_copies:
            spec.frozen_weights.remove(name)
            del self._values[name]
        separate_weights = [embedding_weight, head_weight] if spec.unties_head else [embedding_weight]
        for name in separate_weights:
            if name not in self._values:
                spec.frozen_weights.append(name)
                self._values[name] = shared_value

    def _check_shapes(self) -> None:
        """Raise a `UserError` unless each tensor fits the model, once its vocabulary has the adapter's size."""
        spec = self._spec
        base_size = len(self._model_weights[f"{self._layers.embedding}.weight"])
        size = spec.vocabulary_size or base_size
        head_stays_tied = self._layers.tied and not spec.unties_head

        expected = {name: list(self._model_weights[name].shape) for name in spec.replaced_weights}
        for name in resized_weights(self._hf_model):
            follows_embedding = head_stays_tied and name == f"{self._layers.head}.weight"
            if name in expected:
                expected[name][0] = size
            elif size != base_size and not follows_embedding:
                raise self._error(f"has a vocabulary of {size} tokens, not {base_size}, but lacks the resized {name}.")
        for weight in spec.factors:
            for name, shape in zip(factor_names(weight), factor_shapes(self._hf_model, spec, weight), strict=True):
                expected[name] = list(shape)
        for layer, token_ids in spec.token_rows.items():
            if not all(0 <= token < size for token in token_ids):
                raise self._error(f"has trainable_token_indices outside the {size} rows of the embedding.")
            hidden_size = self._model_weights[f"{layer}.weight"].shape[1]
            expected[f"{layer}.{TOKEN_ROWS}"] = [len(token_ids), hidden_size]

        for name, expected_shape in expected.items():
            stored_shape = list(self._values[name].shape)
            if stored_shape != expected_shape:
                raise self._error(f"does not fit the model: {name} has the shape {stored_shape}, not {expected_shape}.")

    def _name_in_model(self, key: str) -> str | None:
        """Return the model's name for a weight, or None if it has no such weight.

        The adapter may have been trained in an older transformers, or on the text-only class of a multimodal model,
        where the weight had another name.
        """
        for name in (key, key.replace("model.", "model.language_model.", 1)):
            if name in self._model_weights:
                return name
        # `match_names` records its conversions on the model that it is given, so it gets a shallow copy.
        match = match_names(copy.copy(self._hf_model), [key]).get(key)
        if match and match.converter is None:
            return match.weight
        return None

    def _error(self, predicate: str) -> UserError:
        """Return an error whose message is "The adapter NAME", followed by `predicate`."""
        return UserError(f"The adapter {self._adapter_name} {predicate}")
