"""The adapter that a run trains: a new one, the one in the model's folder, or the one in the run's checkpoint.

What the trainer's options change in a loaded model: what is frozen, adapters, kernels and checkpointing.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from ramet.errors import UserError
from ramet.model import model_files, tensor_store
from ramet.model.blocks import checkpoint_activations, compile_blocks
from ramet.model.config import LoraConfig, TrainerModelConfig
from ramet.model.hf.peft_config import trained_lora_config
from ramet.model.hf.peft_format import read_adapter
from ramet.model.language_model import LanguageModel
from ramet.model.lora import inject, targets
from ramet.model.lora.adapter import AdapterRecord, AdapterSpec
from ramet.model.lora.targets import TemplateTokens, untrained_tokens
from ramet.model.named_weights import KEY_PREFIX
from ramet.model.packed_weights import swap_linears
from ramet.model.parallel.dims import count_experts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunStart:
    """What decides a run's adapter, beside the model and the `lora` table."""

    checkpoint: Path | None = None
    """The checkpoint that the run resumes from."""
    template_tokens: TemplateTokens = field(default_factory=TemplateTokens)


NEW_RUN = RunStart()


class InitialAdapter(NamedTuple):
    adapter: AdapterRecord
    spec: AdapterSpec
    values: Mapping[str, Tensor]
    """Those of an adapter that was trained before."""


def resolve_base_model(name: str, folder: Path, checkpoint: Path | None = None) -> tuple[str, Path]:
    """The name and the folder of the frozen weights. A resumed adapter must go back on the very same ones."""
    if not model_files.is_adapter(folder):
        return name, folder
    recorded = AdapterRecord.read(checkpoint) if checkpoint else None
    if checkpoint and recorded:
        return recorded.base, recorded.find_base(checkpoint)
    return model_files.adapter_base(folder)


def recorded_adapter(checkpoint: Path) -> AdapterRecord | None:
    """The adapter of a LoRA checkpoint, with its spec even in format 1."""
    adapter = AdapterRecord.read(checkpoint)
    if adapter and adapter.spec is None:
        keys = [key for key in tensor_store.shapes(checkpoint) if key.startswith(KEY_PREFIX)]
        adapter.spec = adapter.spec_for(key.removeprefix(KEY_PREFIX) for key in keys)
    return adapter


def choose_adapter(
    hf_model: Any,
    name: str,
    folder: Path,
    options: TrainerModelConfig,
    start: RunStart,
    read_weight: Callable[[str], Tensor],
) -> InitialAdapter | None:
    """`hf_model` is the base model, which does not change. `read_weight` gives one of its weights, whole."""
    settings = trained_lora_config(options, folder)
    if settings is None:
        return None
    base = resolve_base_model(name, folder, start.checkpoint)
    recorded = recorded_adapter(start.checkpoint) if start.checkpoint else None
    if recorded and recorded.spec:
        return InitialAdapter(
            AdapterRecord.on(*base, recorded.lora, recorded.spec, recorded.continued), recorded.spec, {}
        )
    values: dict[str, Tensor] = {}
    if model_files.is_adapter(folder):
        spec, values = read_adapter(hf_model, folder)
        _check_agreement(hf_model, name, spec, options)
    else:
        spec = targets.resolve(hf_model, settings)

    def read_current(weight: str) -> Tensor:
        return values[weight] if weight in values else read_weight(weight)

    if (options.lora or settings).trainable_token_indices == "auto" and not spec.token_rows:
        _add_new_tokens(hf_model, spec, start.template_tokens, read_current)
    return InitialAdapter(
        AdapterRecord.on(*base, settings, spec, continued=model_files.is_adapter(folder)), spec, values
    )


def _add_new_tokens(hf_model: Any, spec: AdapterSpec, tokens: TemplateTokens, read: Callable[[str], Tensor]) -> None:
    layers = targets.vocabulary_layers(hf_model)
    size = spec.vocabulary_size or hf_model.get_input_embeddings().num_embeddings
    used = frozenset(token for token in tokens.used if token < size)
    if not used:
        return
    ids = set(used & tokens.introduced)
    for layer in [layers.embedding] if layers.tied else [layers.embedding, layers.head]:
        ids |= untrained_tokens(read(f"{layer}.weight"), used)
    if ids:
        targets.add_token_rows(spec, layers, sorted(ids))
    if spec.token_rows:
        logger.info("The tokens %s are new to the model, so their rows are trained with the adapter.", sorted(ids))


def _check_agreement(hf_model: Any, name: str, spec: AdapterSpec, options: TrainerModelConfig) -> None:
    """Refuse options that ask for something other than the adapter that is to be trained further."""
    if options.fp8 or options.experts_backend != "auto":
        raise UserError(
            f"{name} is a LoRA adapter, which cannot go with {'fp8' if options.fp8 else 'experts_backend'}."
        )
    table = options.lora
    if table is None:
        return
    asked = _keys_that_were_set(table)
    wanted = targets.resolve(hf_model, table)
    ranks = sorted({factors.rank for factors in spec.factors.values()})
    alphas = sorted({factors.alpha for factors in spec.factors.values()})
    tokens = sorted({token for ids in spec.token_rows.values() for token in ids})
    agrees = {
        "rank": table.rank in ranks,
        "alpha": table.alpha in alphas,
        "target_modules": wanted.factors.keys() - set(spec.trained_weights) == spec.factors.keys(),
        "modules_to_save": set(wanted.modules_to_save) == set(spec.modules_to_save),
        "trainable_token_indices": table.trainable_token_indices == "auto"
        or sorted(set(table.trainable_token_indices)) == tokens,
    }
    for key in agrees:
        if key in asked and not agrees[key]:
            raise UserError(
                f"lora.{key} is {getattr(table, key)}, which the adapter {name} does not have "
                f"(its rank is {ranks[0]} and its alpha {alphas[0]:g}). Training goes on in that adapter, so leave "
                f"lora.{key} out. For a new adapter, give the merged model as model.name."
            )


def _keys_that_were_set(table: LoraConfig) -> set[str]:
    """A run's `config.json` has every key, so there only a value other than the default shows a choice."""
    if table.model_fields_set == LoraConfig.model_fields.keys():
        return set(table.model_dump(exclude_defaults=True))
    return table.model_fields_set


def prepare_for_training(
    model: LanguageModel,
    name: str,
    folder: Path,
    options: TrainerModelConfig,
    seed: int,
    start: RunStart = NEW_RUN,
    read_weight: Callable[[str], Tensor] | None = None,
) -> InitialAdapter | None:
    """Return the adapter that was installed, if any, for the caller to fill once the model has its weights.

    A model on the meta device needs `read_weight`, which gives a weight of the base by its name.
    """
    routing = model.routing
    if not routing.layers and count_experts(model.hf_model.config.to_dict()) and not start.checkpoint:
        _refuse_moe_options(name, options)
    routing.configure(options)
    if options.freeze_moe_router in ("auto", True):
        for layer in routing.layers:
            layer.router.requires_grad_(False)
    chosen = choose_adapter(model.hf_model, name, folder, options, start, read_weight or model.hf_model.get_parameter)
    if chosen:
        inject.install_adapter(model.hf_model, chosen.spec, seed)
        model.adapter = chosen.adapter
    if model.vision and (options.freeze_vision_tower or chosen):
        model.vision.freeze()
    _speed_up(model, options)
    if options.ac:
        checkpoint_activations(model.hf_model, options.ac)
    return chosen


def _refuse_moe_options(name: str, options: TrainerModelConfig) -> None:
    """This is for a model whose experts do not use transformers' experts interface, and so run as ordinary layers."""
    asked = {
        "freeze_moe_router": options.freeze_moe_router is True,
        "moe_router_dtype": options.moe_router_dtype == "float32",
        "router_replay": options.router_replay,
        "force_balanced_routing": options.force_balanced_routing,
        "experts_backend": options.experts_backend != "auto",
    }
    for key, is_set in asked.items():
        if is_set:
            raise UserError(f"The experts of {name} are of a kind that {key} cannot act on. Leave it out.")


def _speed_up(model: LanguageModel, options: TrainerModelConfig) -> None:
    model.head.fp32 = options.fp32_lm_head
    model.flex_attention = options.attn == "auto"
    for layer in model.routing.layers:
        layer.experts.backend = options.experts_backend
    if options.fp8:
        try:
            from ramet.model.cuda.fp8 import use_fp8
        except ImportError:
            raise UserError("fp8 needs torchao: pip install 'ramet[fp8]'") from None
        use_fp8(model.hf_model)
    swap_linears(model)
    if options.compile:
        compile_blocks(model.hf_model)
