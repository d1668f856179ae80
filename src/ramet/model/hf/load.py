"""Loading a model and its tokenizer, from a model folder or one of our checkpoints."""

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from ramet.errors import UserError, first_line
from ramet.model import architecture, tensor_store
from ramet.model.architecture import auto_model_class
from ramet.model.config import TrainerModelConfig
from ramet.model.hf import verify
from ramet.model.hf.peft_format import read_adapter
from ramet.model.hf.training_setup import NEW_RUN, RunStart, prepare_for_training, recorded_adapter, resolve_base_model
from ramet.model.hf.weight_reader import match_names, missing_weights_error, original_names, untie_if_stored_apart
from ramet.model.language_model import LanguageModel
from ramet.model.lora import inject
from ramet.model.lora.inject import fill_adapter
from ramet.model.model_files import ADAPTER_SETTINGS, is_adapter, is_checkpoint, metadata_folder, tokenizer_folder
from ramet.model.named_weights import adapter_weights, named_weights, with_checkpoint_keys

transformers.logging.disable_progress_bar()


def load_config(name: str, folder: Path, seq_len: int | None = None) -> Any:
    """An adapter is checked against its base, and has the base's config with its own size of vocabulary."""
    config = base_config(name, folder)
    architecture.check_config(name, config, seq_len)
    if is_adapter(folder):
        with reporting_load_errors(name), torch.device("meta"):
            hf_model = auto_model_class(config).from_config(copy.deepcopy(config))
        size = read_adapter(hf_model, folder).spec.vocabulary_size
        config.get_text_config().vocab_size = size or architecture.vocabulary_size(config)
    return config


def base_config(name: str, folder: Path) -> Any:
    """The config as the files have it, before an adapter changes anything."""
    with reporting_load_errors(name):
        return AutoConfig.from_pretrained(metadata_folder(folder), trust_remote_code=False)


def load_tokenizer(name: str, folder: Path) -> Any:
    with reporting_load_errors(name):
        tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder(folder), trust_remote_code=False)
        if (file := tokenizer_folder(folder) / "chat_template.json").is_file():  # a processor's, which knows images
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
        if is_adapter(folder) and tokenizer_folder(folder) != folder and (folder / "chat_template.jinja").is_file():
            tokenizer.chat_template = (folder / "chat_template.jinja").read_text(encoding="utf-8")
    return tokenizer


def load_stop_ids(folder: Path, config: Any) -> frozenset[int]:
    """Every id that the model's files name as an end of text. The rest of a generation config is never used."""
    sources = [
        config.get_text_config(),
        load_generation_config(metadata_folder(folder)),
        load_generation_config(folder),
    ]
    named = [getattr(source, "eos_token_id", None) for source in sources]
    return frozenset(token for ids in named if ids is not None for token in (ids if isinstance(ids, list) else [ids]))


def load_model(
    name: str,
    folder: Path,
    config: Any,
    device: torch.device,
    training: TrainerModelConfig | None = None,
    seed: int = 0,
    start: RunStart = NEW_RUN,
    takes_updates: bool = False,
) -> LanguageModel:
    """Load fp32 weights, whatever the files hold, since small steps must add up.

    A LoRA checkpoint comes merged. So does an adapter folder, unless it is trained further or an update may replace it.
    """
    base_name, base = resolve_base_model(name, folder, start.checkpoint)
    with reporting_load_errors(name):
        hf_model = _merged_stock(base_name, base, base_config(base_name, base) if is_adapter(folder) else config)
        if is_adapter(folder):
            hf_model.generation_config = load_generation_config(folder) or hf_model.generation_config
    model = verify.wrap_and_verify(name, hf_model.to(device))
    if training:
        chosen = prepare_for_training(model, name, folder, training, seed, start)
        if chosen:
            fill_adapter(model, chosen.spec, chosen.values)
    elif is_adapter(folder):
        spec, values = read_adapter(hf_model, folder)
        inject.install_adapter(hf_model, spec, removable=takes_updates)
        fill_adapter(model, spec, values)
        if not takes_updates:
            inject.merge_adapter(hf_model)
    return model


def load_unmerged(checkpoint: Path) -> LanguageModel:
    """A checkpoint's model as its trainer held it, on the CPU."""
    name = str(checkpoint)
    config = load_config(name, checkpoint)
    with reporting_load_errors(name):
        model = LanguageModel(_from_checkpoint(checkpoint, config))
    model.adapter = recorded_adapter(checkpoint)
    return model


def _merged_stock(name: str, folder: Path, config: Any) -> Any:
    if not is_checkpoint(folder):
        return _from_pretrained(name, folder, config)
    hf_model = _from_checkpoint(folder, config)
    if hasattr(hf_model, "attached_adapter"):
        inject.merge_adapter(hf_model)
    return hf_model


def _from_pretrained(name: str, folder: Path, config: Any) -> Any:
    with _without_its_adapter(folder) as weights:
        loaded: Any = auto_model_class(config).from_pretrained(
            weights, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    hf_model, report = loaded
    if missing := sorted(report["missing_keys"]):
        raise missing_weights_error(name, hf_model, missing)
    return hf_model


@contextmanager
def _without_its_adapter(folder: Path) -> Iterator[Path]:
    """transformers wraps a model in peft's layers if an adapter lies beside its weights, and has no switch for that."""
    if not is_adapter(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for file in folder.resolve().iterdir():
            if file.name != ADAPTER_SETTINGS:
                Path(links, file.name).symlink_to(file)
        yield Path(links)


def _from_checkpoint(folder: Path, config: Any) -> Any:
    adapter = recorded_adapter(folder)
    if adapter and adapter.spec:
        base = adapter.find_base(folder)
        hf_model = _merged_stock(adapter.base, base, base_config(adapter.base, base))
        inject.install_adapter(hf_model, adapter.spec)
        weights = adapter_weights(hf_model, named_weights(hf_model))
    else:
        hf_model = auto_model_class(config).from_config(config, dtype=torch.float32)
        untie_if_stored_apart(hf_model, folder)
        match_names(hf_model, original_names(folder))
        weights = named_weights(hf_model)
    hf_model.generation_config = load_generation_config(folder) or hf_model.generation_config
    tensor_store.load_into(folder, with_checkpoint_keys(weights))
    return hf_model


def load_generation_config(folder: Path) -> Any:
    """An adapter may have its own."""
    if not (is_adapter(folder) and (folder / "generation_config.json").is_file()):
        folder = metadata_folder(folder)
    return GenerationConfig.from_pretrained(folder) if (folder / "generation_config.json").is_file() else None


@contextmanager
def reporting_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        reason = first_line(error)
        raise UserError(f"The model {name} could not be loaded: {reason}") from None
