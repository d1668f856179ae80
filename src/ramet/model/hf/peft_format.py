"""Writing an adapter in peft's format. `peft_reader.py` reads one.

Reading an adapter in peft's format. Each of its tensors finds its place in the model, or the adapter is refused.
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
from ramet.model.hf.peft_config import MERGE_IT, alpha_of, check_settings
from ramet.model.hf.weight_reader import match_names
from ramet.model.lora import inject
from ramet.model.lora.adapter import TOKEN_ROWS, AdapterRecord, AdapterSpec, Factors, factor_names, layer_of
from ramet.model.lora.targets import adaptable_weights, vocabulary_layers
from ramet.model.model_files import ADAPTER_SETTINGS

SETTINGS_FILE = ADAPTER_SETTINGS
WEIGHTS_FILE = "adapter_model.safetensors"
PREFIX = "base_model.model."
PEFT_TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
"""Despite its name, it holds the rows themselves."""


def write_adapter(adapter: AdapterRecord, tensors: dict[str, Tensor], folder: Path, dtype: str) -> None:
    settings, stored = to_peft(adapter, tensors)
    folder.mkdir(exist_ok=True)
    write_json(folder / SETTINGS_FILE, settings)
    for name, tensor in stored.items():
        stored[name] = tensor.to("cpu", getattr(torch, dtype) if tensor.is_floating_point() else None).contiguous()
    save_file(stored, folder / WEIGHTS_FILE, metadata={"format": "pt"})


def to_peft(adapter: AdapterRecord, tensors: dict[str, Tensor]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the content of peft's two files."""
    spec = adapter.spec_for(tensors)
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision,
        "lora_dropout": 0.0,
    }
    return settings | _settings(spec), _stored(spec, tensors)


def _settings(spec: AdapterSpec) -> dict[str, Any]:
    # Whole names mean the same to peft, whatever patterns chose them.
    targets = {weight.removesuffix(".weight"): factors for weight, factors in spec.factors.items()}
    rank, alpha = Counter((factors.rank, factors.alpha) for factors in targets.values()).most_common(1)[0][0]
    settings = {
        "r": rank,
        "lora_alpha": alpha,
        "bias": spec.bias,
        "target_modules": sorted(name for name, factors in targets.items() if factors.kind != "experts"),
        "target_parameters": sorted(name for name, factors in targets.items() if factors.kind == "experts") or None,
    }
    optional = {
        "rank_pattern": {name: factors.rank for name, factors in targets.items() if factors.rank != rank},
        "alpha_pattern": {name: factors.alpha for name, factors in targets.items() if factors.alpha != alpha},
        "use_rslora": spec.use_rslora,
        "fan_in_fan_out": any(factors.kind == "conv1d" for factors in targets.values()),
        "modules_to_save": spec.modules_to_save,
        "trainable_token_indices": spec.token_rows,
    }
    # Older versions of peft do not know all of these keys.
    return settings | {key: value for key, value in optional.items() if value}


def _stored(spec: AdapterSpec, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    for weight, factors in spec.factors.items():
        layer = layer_of(weight)
        a, b = (tensors[name] for name in factor_names(weight))
        if factors.kind == "experts":
            # peft lays all experts' factors side by side. It wraps the experts once for each stack, the last outermost.
            a = a.flatten(0, 1)
            b = b.permute(1, 2, 0).flatten(1)
            if not weight.endswith(".down_proj") and f"{layer}.down_proj" in spec.factors:
                layer += ".base_layer"
        if factors.kind == "embedding":
            stored |= {f"{layer}.lora_embedding_A": a, f"{layer}.lora_embedding_B": b}
        else:
            stored |= {f"{layer}.lora_A.weight": a, f"{layer}.lora_B.weight": b}
    for layer in spec.token_rows:
        stored[f"{layer}.{PEFT_TOKEN_ROWS}"] = tensors[f"{layer}.{TOKEN_ROWS}"]
    for name in spec.replaced_weights:
        layer, _, attribute = name.rpartition(".")
        if layer in spec.token_rows:
            layer += ".token_adapter.base_layer"
        elif f"{layer}.weight" in spec.factors:
            layer += ".base_layer"
        stored[f"{layer}.{attribute}"] = tensors[name]
    return {PREFIX + name: tensor for name, tensor in stored.items()}


PICKLED_WEIGHTS = "adapter_model.bin"

_FACTOR_A = re.compile(r"(?P<layer>.+?)(?P<inner>\.base_layer)?\.(lora_A\.weight|lora_embedding_A)")
_WRAPPERS = re.compile(r"\.(base_layer|token_adapter|modules_to_save)(?=\.)")
_UNUSED_COPIES = re.compile(r"\.(original_module|trainable_tokens_original)\b")


class PeftAdapter(NamedTuple):
    spec: AdapterSpec
    values: dict[str, Tensor]
    """By the names that they have in a model on which the spec is installed."""


def read_adapter(hf_model: Any, folder: Path) -> PeftAdapter:
    return from_peft(hf_model, model_files.read_adapter_settings(folder), _read_tensors(folder), str(folder))


def from_peft(hf_model: Any, settings: Mapping[str, Any], tensors: Mapping[str, Tensor], name: str) -> PeftAdapter:
    """Check the content of peft's two files against the model, which does not change."""
    check_settings(settings, name)
    return _Reader(hf_model, settings, tensors, name).read()


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    try:
        if (folder / PICKLED_WEIGHTS).is_file() and not (folder / WEIGHTS_FILE).is_file():
            return dict(torch.load(folder / PICKLED_WEIGHTS, map_location="cpu", weights_only=True))
        return load_file(folder / WEIGHTS_FILE)
    except (OSError, EOFError, RuntimeError, pickle.UnpicklingError, SafetensorError) as error:
        raise UserError(f"The adapter in {folder} cannot be read: {first_line(error)}") from None


class _Reader:
    def __init__(self, hf_model: Any, settings: Mapping[str, Any], tensors: Mapping[str, Tensor], name: str) -> None:
        self._hf_model = hf_model
        self._settings = settings
        self._name = name
        self._unread = {key.removeprefix(PREFIX): value for key, value in tensors.items()}
        self._weights = hf_model.state_dict()
        self._layers = vocabulary_layers(hf_model)
        self._spec = AdapterSpec(use_rslora=bool(settings.get("use_rslora")), bias=settings.get("bias") or "none")
        self._values: dict[str, Tensor] = {}

    def read(self) -> PeftAdapter:
        self._read_factors()
        self._read_token_rows()
        self._read_whole_weights()
        if not self._spec.factors:
            raise self._refusal("holds no LoRA matrices.")
        self._settle_the_tie()
        self._check_shapes()
        return PeftAdapter(self._spec, self._values)

    def _read_factors(self) -> None:
        kinds = adaptable_weights(self._hf_model)
        stored = set(self._unread)
        for match in filter(None, map(_FACTOR_A.fullmatch, list(self._unread))):
            key_b = "B".join(match.string.rsplit("A", 1))
            if key_b not in stored:
                raise self._refusal(f"lacks the tensor {key_b}.")
            a = self._unread.pop(match.string)
            b = self._unread.pop(key_b)
            if a.ndim != 2 or b.ndim != 2 or not a.numel():
                raise self._refusal(f"has no matrices for {match['layer']}, but tensors of shape {list(a.shape)}.")
            weight = self._own_name(f"{match['layer']}.weight") or self._stack_of_experts(match, stored)
            if weight not in kinds:
                raise self._refusal(f"adapts {match['layer']}, which takes no adapter in this model here. {MERGE_IT}")
            rank = len(a)
            if kinds[weight] == "experts":
                experts = len(self._weights[weight])
                if rank % experts or b.shape[1] != rank:
                    raise self._refusal(f"does not fit the {experts} experts of {match['layer']}.")
                rank //= experts
                a = a.unflatten(0, (experts, rank))
                b = b.unflatten(1, (rank, experts)).permute(2, 0, 1)
            target = weight if kinds[weight] == "experts" else match["layer"]
            self._spec.factors[weight] = Factors(kind=kinds[weight], rank=rank, alpha=alpha_of(self._settings, target))
            self._values |= dict(zip(factor_names(weight), (a, b), strict=True))

    def _stack_of_experts(self, match: re.Match[str], stored: set[str]) -> str | None:
        """peft names a stack only by how deep its wrapper lies, and `down_proj` has the outer one."""
        layer = match["layer"]
        first = self._own_name(f"{layer}.gate_up_proj") or self._own_name(f"{layer}.up_proj")
        last = self._own_name(f"{layer}.down_proj")
        if match["inner"]:
            return first
        if f"{layer}.base_layer.lora_A.weight" in stored:
            return last
        targets = [*(self._settings.get("target_parameters") or []), *(self._settings.get("target_modules") or [])]
        return last if any(f".{last}".endswith(f".{target}") for target in targets) else first

    def _read_token_rows(self) -> None:
        indices = self._settings.get("trainable_token_indices") or {}
        for key in [key for key in self._unread if key.endswith(PEFT_TOKEN_ROWS)]:
            stored_layer = key.removesuffix(f".{PEFT_TOKEN_ROWS}")
            layer = layer_of(self._own_name(f"{stored_layer}.weight") or "")
            if isinstance(indices, list):
                ids = indices
            else:
                ids = next((ids for name, ids in indices.items() if stored_layer.endswith(name)), [])
            if indices and not ids and self._layers.tied and layer == self._layers.head:
                ids = next(iter(indices.values()), [])
            if layer not in (self._layers.embedding, self._layers.head) or len(set(ids)) != len(ids):
                raise self._refusal(f"has trainable_token_indices that ramet cannot put in {stored_layer}. {MERGE_IT}")
            self._spec.token_rows[layer] = list(ids)
            self._values[f"{layer}.{TOKEN_ROWS}"] = self._unread.pop(key)
        if indices and not self._spec.token_rows:
            raise self._refusal("lacks the rows of its trainable_token_indices.")

    def _read_whole_weights(self) -> None:
        spec = self._spec
        parameters = dict(self._hf_model.named_parameters(remove_duplicate=False))
        to_save = tuple(self._settings.get("modules_to_save") or ())
        for key, value in self._unread.items():
            if _UNUSED_COPIES.search(key):
                continue
            name = self._own_name(_WRAPPERS.sub("", key))
            if name is None:
                raise self._refusal(f"has the tensor {key}, which the model does not.")
            parts = name.split(".")
            ancestors = [".".join(parts[:length]) for length in range(1, len(parts))]
            module = next((ancestor for ancestor in ancestors if ancestor.endswith(to_save)), None)
            if module and module not in spec.modules_to_save:
                spec.modules_to_save.append(module)
            is_trained = name in parameters and (module or (spec.bias != "none" and name.endswith("bias")))
            if name not in self._values:
                (spec.trained_weights if is_trained else spec.frozen_weights).append(name)
            self._values[name] = value

    def _settle_the_tie(self) -> None:
        """peft leaves the base's one weight in both layers, and what it trains in one does not reach the other."""
        spec, layers, values = self._spec, self._layers, self._values
        pair = [f"{layers.embedding}.weight", f"{layers.head}.weight"]
        spec.vocabulary_size = next((len(values[name]) for name in pair if name in values), None)
        if any(spec.changes(layer) for layer in spec.token_rows):
            raise self._refusal(f"has trainable_token_indices in a layer that it adapts as well. {MERGE_IT}")
        if not layers.tied:
            if layers.tied_by_config and list(spec.token_rows) == [layers.embedding]:  # peft puts them in the head too
                raise self._refusal(f"has token rows for a tied head, and its base has a head of its own. {MERGE_IT}")
            return
        self._drop_the_heads_copy_of_shared_rows()
        saved = [name for name in pair if name in spec.frozen_weights]
        changed = spec.changes(layers.embedding) or spec.changes(layers.head)
        if changed and layers.embedding in spec.token_rows:
            raise self._refusal(f"has trainable_token_indices in an embedding whose tied head it adapts. {MERGE_IT}")
        spec.unties_head = changed or layers.head in spec.token_rows
        if not saved:
            return
        # peft loads both names into the one weight, so the head's is the one that stays.
        shared = values[saved[-1]]
        for name in saved:
            spec.frozen_weights.remove(name)
            del values[name]
        for name in pair if spec.unties_head else pair[:1]:
            if name not in values:
                spec.frozen_weights.append(name)
                values[name] = shared

    def _drop_the_heads_copy_of_shared_rows(self) -> None:
        """When peft saves a tied head, it writes the rows that the head shares with the embedding a second time."""
        names = [f"{layer}.{TOKEN_ROWS}" for layer in (self._layers.embedding, self._layers.head)]
        if all(name in self._values for name in names) and self._values[names[0]].equal(self._values[names[1]]):
            del self._values[names[1]]
            del self._spec.token_rows[self._layers.head]

    def _check_shapes(self) -> None:
        spec = self._spec
        rows = len(self._weights[f"{self._layers.embedding}.weight"])
        size = spec.vocabulary_size or rows
        expected = {name: self._weights[name].shape for name in spec.replaced_weights}
        for name in inject.resized_weights(self._hf_model):
            is_shared = self._layers.tied and not spec.unties_head and name == f"{self._layers.head}.weight"
            if name in expected:
                expected[name] = (size, *expected[name][1:])
            elif size != rows and not is_shared:
                raise self._refusal(f"has a vocabulary of {size} tokens, not {rows}, and lacks the resized {name}.")
        for weight in spec.factors:
            expected |= dict(zip(factor_names(weight), inject.factor_shapes(self._hf_model, spec, weight), strict=True))
        for layer, ids in spec.token_rows.items():
            expected[f"{layer}.{TOKEN_ROWS}"] = (len(ids), self._weights[f"{layer}.weight"].shape[1])
            if not all(0 <= token < size for token in ids):
                raise self._refusal(f"has trainable_token_indices outside the {size} rows of the embedding.")
        for name, shape in expected.items():
            found = list(self._values[name].shape)
            if found != list(shape):
                raise self._refusal(f"does not fit the model: {name} has the shape {found}, and not {list(shape)}.")

    def _own_name(self, weight: str) -> str | None:
        """The model's name for a weight, which an older transformers or a text-only class may have named otherwise."""
        for name in (weight, weight.replace("model.", "model.language_model.", 1)):
            if name in self._weights:
                return name
        match = match_names(copy.copy(self._hf_model), [weight]).get(
            weight
        )  # It leaves a note on the model that it gets.
        return match.weight if match and match.converter is None else None

    def _refusal(self, why: str) -> UserError:
        return UserError(f"The adapter {self._name} {why}")
