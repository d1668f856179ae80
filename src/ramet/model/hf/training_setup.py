"""Applying the trainer's model options to a loaded model: frozen parts, LoRA, kernels and activation checkpointing.

Both `load_model` and `load_sharded` call `prepare_for_training`. Most of this module chooses the LoRA adapter, which
comes from the first of these that exists:

1. the checkpoint that the run resumes from;
2. the peft adapter that `model.name` names, which is then trained further;
3. the `lora` table, which describes a new adapter.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ramet.errors import UserError
from ramet.model import model_files, tensor_store
from ramet.model.adapter import AdapterRecord, AdapterSpec
from ramet.model.blocks import checkpoint_activations, compile_blocks
from ramet.model.config import LoraConfig, TrainerModelConfig
from ramet.model.hf.peft_config import trained_lora_config
from ramet.model.hf.peft_format import read_adapter
from ramet.model.language_model import LanguageModel
from ramet.model.lora.inject import install_adapter
from ramet.model.lora.targets import TemplateTokens, add_new_token_rows, spec_from_config
from ramet.model.named_weights import KEY_PREFIX
from ramet.model.packed_weights import swap_linears
from ramet.model.parallel.dims import count_experts


@dataclass(frozen=True)
class RunStart:
    """The facts about a run that decide its LoRA adapter, apart from the model and the `lora` table."""

    checkpoint: Path | None = None
    """The checkpoint that the run resumes from, or None for a new run."""
    template_tokens: TemplateTokens = field(default_factory=TemplateTokens)
    """The special tokens of the run's chat template, whose rows the adapter may have to train."""


NEW_RUN = RunStart()


class InitialAdapter(NamedTuple):
    """The LoRA adapter with which a run starts."""

    record: AdapterRecord
    """What the run's checkpoints will say about the adapter and its base model."""
    spec: AdapterSpec
    values: Mapping[str, Tensor]
    """The tensors of a peft adapter that is trained further. A resumed run's tensors are loaded by the trainer."""


def prepare_for_training(
    model: LanguageModel,
    name: str,
    folder: Path,
    options: TrainerModelConfig,
    seed: int,
    start: RunStart = NEW_RUN,
    read_weight: Callable[[str], Tensor] | None = None,
) -> InitialAdapter | None:
    """Apply the options to the model in place, and return the LoRA adapter that was installed, if any.

    The caller passes that adapter to `fill_adapter` once the model has its weights. A model on the meta device has no
    weights yet, so it needs `read_weight`, which reads one weight of the base model by its name.
    """
    hf_model = model.hf_model
    # Experts that do not use transformers' experts interface are not found by `routing`, and run as ordinary layers.
    has_unrecognised_experts = not model.routing.layers and count_experts(hf_model.config.to_dict())
    if has_unrecognised_experts and not start.checkpoint:
        _refuse_moe_options(name, options)
    model.routing.configure(options)
    # SFT has turned "auto" into False by now, in `TrainerModelConfig.with_trained_router`.
    if options.freeze_moe_router in ("auto", True):
        for layer in model.routing.layers:
            layer.router.requires_grad_(False)

    adapter = _choose_adapter(hf_model, name, folder, options, start, read_weight or hf_model.get_parameter)
    if adapter:
        install_adapter(hf_model, adapter.spec, seed)
        model.adapter = adapter.record
    if model.vision and (options.freeze_vision_tower or adapter):
        model.vision.freeze()

    _select_kernels(model, options)
    if options.ac:
        checkpoint_activations(hf_model, options.ac)
    return adapter


def _refuse_moe_options(name: str, options: TrainerModelConfig) -> None:
    """Raise a `UserError` if any option is set that acts on routers or experts."""
    is_set = {
        "freeze_moe_router": options.freeze_moe_router is True,
        "moe_router_dtype": options.moe_router_dtype == "float32",
        "router_replay": options.router_replay,
        "force_balanced_routing": options.force_balanced_routing,
        "experts_backend": options.experts_backend != "auto",
    }
    for key in is_set:
        if is_set[key]:
            raise UserError(f"The experts of {name} are of a kind that {key} cannot act on. Leave {key} out.")


def _select_kernels(model: LanguageModel, options: TrainerModelConfig) -> None:
    """Choose how the head, attention, experts and linear layers are computed, and compile the blocks if asked to."""
    model.head.fp32 = options.fp32_lm_head
    model.flex_attention = options.attn == "auto"
    for layer in model.routing.layers:
        layer.experts.backend = options.experts_backend
    if options.fp8:
        try:
            from ramet.model.cuda.fp8 import use_fp8
        except ImportError:
            raise UserError("fp8 needs torchao. Install it with: pip install 'ramet[fp8]'") from None
        use_fp8(model.hf_model)
    swap_linears(model)
    if options.compile:
        compile_blocks(model.hf_model)


def resolve_base_model(name: str, folder: Path, checkpoint: Path | None = None) -> tuple[str, Path]:
    """Return the name and the folder of the weights to load: the model itself, or the base model of an adapter folder.

    A run that resumes from `checkpoint` gets exactly the base model that the checkpoint recorded.
    """
    if not model_files.is_adapter(folder):
        return name, folder
    if checkpoint:
        record = AdapterRecord.read(checkpoint)
        if record:
            return record.base, record.find_base(checkpoint)
    return model_files.adapter_base(folder)


def recorded_adapter(checkpoint: Path) -> AdapterRecord | None:
    """Return the record of a LoRA checkpoint, or None. The record has a spec even if the checkpoint is of format 1."""
    record = AdapterRecord.read(checkpoint)
    if record and record.spec is None:
        weight_keys = [key for key in tensor_store.shapes(checkpoint) if key.startswith(KEY_PREFIX)]
        record.spec = record.spec_for(key.removeprefix(KEY_PREFIX) for key in weight_keys)
    return record


def _choose_adapter(
    hf_model: Any,
    name: str,
    folder: Path,
    options: TrainerModelConfig,
    start: RunStart,
    read_weight: Callable[[str], Tensor],
) -> InitialAdapter | None:
    """Return the adapter that the run trains, or None if it trains every weight. The model is left unchanged."""
    lora = trained_lora_config(options, folder)
    if lora is None:
        return None
    base_name, base_folder = resolve_base_model(name, folder, start.checkpoint)

    resumed = recorded_adapter(start.checkpoint) if start.checkpoint else None
    if resumed and resumed.spec:
        record = AdapterRecord.for_base(base_name, base_folder, resumed.lora, resumed.spec, resumed.continued)
        return InitialAdapter(record, resumed.spec, {})

    continues_adapter = model_files.is_adapter(folder)
    values: dict[str, Tensor] = {}
    if continues_adapter:
        spec, values = read_adapter(hf_model, folder)
        _check_options_match_adapter(hf_model, name, spec, options)
    else:
        spec = spec_from_config(hf_model, lora)

    def read_adapted_weight(weight_name: str) -> Tensor:
        return values[weight_name] if weight_name in values else read_weight(weight_name)

    if (options.lora or lora).trainable_token_indices == "auto" and not spec.token_rows:
        add_new_token_rows(hf_model, spec, start.template_tokens, read_adapted_weight)
    record = AdapterRecord.for_base(base_name, base_folder, lora, spec, continues_adapter)
    return InitialAdapter(record, spec, values)


def _check_options_match_adapter(hf_model: Any, name: str, spec: AdapterSpec, options: TrainerModelConfig) -> None:
    """Raise a `UserError` if the options ask for anything other than `spec`, the adapter that is trained further."""
    if options.fp8 or options.experts_backend != "auto":
        key = "fp8" if options.fp8 else "experts_backend"
        raise UserError(f"{name} is a LoRA adapter, and LoRA cannot be combined with {key}. Leave {key} out.")
    table = options.lora
    if table is None:
        return

    requested = spec_from_config(hf_model, table)
    ranks = {factors.rank for factors in spec.factors.values()}
    alphas = {factors.alpha for factors in spec.factors.values()}
    trained_tokens = {token for token_ids in spec.token_rows.values() for token in token_ids}
    requested_tokens = table.trainable_token_indices
    matches = {
        "rank": table.rank in ranks,
        "alpha": table.alpha in alphas,
        "target_modules": requested.factors.keys() - set(spec.trained_weights) == spec.factors.keys(),
        "modules_to_save": set(requested.modules_to_save) == set(spec.modules_to_save),
        "trainable_token_indices": requested_tokens == "auto" or set(requested_tokens) == trained_tokens,
    }
    explicit_keys = _explicit_keys(table)
    for key in matches:
        if key in explicit_keys and not matches[key]:
            raise UserError(
                f"lora.{key} is {getattr(table, key)}, which does not match the adapter {name} "
                f"(its rank is {min(ranks)} and its alpha is {min(alphas):g}). Training continues in that adapter, "
                f"so leave lora.{key} out. To train a new adapter, give the merged model as model.name."
            )


def _explicit_keys(table: LoraConfig) -> set[str]:
    """Return the keys of the `lora` table that the user chose.

    A run's saved `config.json` sets every key. In such a table, only a value other than the default shows a choice.
    """
    if table.model_fields_set == LoraConfig.model_fields.keys():
        return set(table.model_dump(exclude_defaults=True))
    return table.model_fields_set
