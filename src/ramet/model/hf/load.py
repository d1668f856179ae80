"""Loading a model, its config and its tokenizer from a model folder, a peft adapter or a ramet checkpoint.

A caller finds the folder with `model_files.fetch`, and then calls `load_config` and `load_model`. Most functions also
take the model's `name` as the user wrote it, for messages. Code that ships with a model is never run.

`load_model` puts the whole model on one device. `load_sharded` is its counterpart for several ranks.
"""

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
from ramet.model import tensor_store
from ramet.model.architecture import auto_model_class, check_config, vocabulary_size
from ramet.model.config import TrainerModelConfig
from ramet.model.hf import verify
from ramet.model.hf.peft_format import read_adapter
from ramet.model.hf.source_files import GENERATION_CONFIG, PROCESSOR_TEMPLATE, TEMPLATE, as_id_list
from ramet.model.hf.training_setup import NEW_RUN, RunStart, prepare_for_training, recorded_adapter, resolve_base_model
from ramet.model.hf.weight_reader import match_names, missing_weights_error, original_names, untie_if_stored_apart
from ramet.model.language_model import LanguageModel
from ramet.model.lora import inject
from ramet.model.model_files import ADAPTER_SETTINGS, is_adapter, is_checkpoint, metadata_folder, tokenizer_folder
from ramet.model.named_weights import adapter_weights, named_weights, with_checkpoint_keys

transformers.logging.disable_progress_bar()


def load_config(name: str, folder: Path, seq_len: int | None = None) -> Any:
    """Return the model's transformers config, or raise a `UserError` if ramet cannot train it on `seq_len` tokens.

    An adapter is checked against its base model. It gets the base model's config, with its own vocabulary size.
    """
    config = base_config(name, folder)
    check_config(name, config, seq_len)
    if is_adapter(folder):
        with reporting_load_errors(name), torch.device("meta"):
            empty_model = auto_model_class(config).from_config(copy.deepcopy(config))
        spec = read_adapter(empty_model, folder).spec
        config.get_text_config().vocab_size = spec.vocabulary_size or vocabulary_size(config)
    return config


def base_config(name: str, folder: Path) -> Any:
    """Return the config as the files have it, unchecked and without any change that an adapter makes."""
    with reporting_load_errors(name):
        return AutoConfig.from_pretrained(metadata_folder(folder), trust_remote_code=False)


def load_tokenizer(name: str, folder: Path) -> Any:
    """Return the model's tokenizer, with the chat template of its processor or its adapter if either has one."""
    with reporting_load_errors(name):
        source = tokenizer_folder(folder)
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        # The processor's template is preferred to the tokenizer's, because it can render images.
        if (source / PROCESSOR_TEMPLATE).is_file():
            tokenizer.chat_template = json.loads((source / PROCESSOR_TEMPLATE).read_bytes())["chat_template"]
        # An adapter may bring a template and no tokenizer.
        if is_adapter(folder) and source != folder and (folder / TEMPLATE).is_file():
            tokenizer.chat_template = (folder / TEMPLATE).read_text(encoding="utf-8")
    return tokenizer


def load_generation_config(folder: Path) -> Any:
    """Return the model's `GenerationConfig`, or None if it has none. An adapter without one gets its base model's."""
    adapter_has_one = is_adapter(folder) and (folder / GENERATION_CONFIG).is_file()
    source = folder if adapter_has_one else metadata_folder(folder)
    if not (source / GENERATION_CONFIG).is_file():
        return None
    return GenerationConfig.from_pretrained(source)


def load_stop_ids(folder: Path, config: Any) -> frozenset[int]:
    """Return every `eos_token_id` in the model's config and generation config, and in those of an adapter's base.

    These ids are all that ramet uses of a generation config. Its sampling settings are ignored.
    """
    configs = [
        config.get_text_config(),
        load_generation_config(metadata_folder(folder)),
        load_generation_config(folder),
    ]
    stop_ids: set[int] = set()
    for each_config in configs:
        stop_ids.update(as_id_list(getattr(each_config, "eos_token_id", None)))
    return frozenset(stop_ids)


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
    """Load the model on one device, and verify that it computes what transformers computes.

    The weights are fp32 whatever the files hold, because small optimizer steps would be lost in 16 bits.

    With `training`, the trainer's options are applied, and `seed` and `start` decide the LoRA adapter.
    An adapter folder is merged into its base model, unless it is trained further, or `takes_updates` says that a weight
    update may replace it. A LoRA checkpoint is always merged.
    """
    base_name, base_folder = resolve_base_model(name, folder, start.checkpoint)
    with reporting_load_errors(name):
        if is_adapter(folder):
            hf_model = _load_merged(base_name, base_folder, base_config(base_name, base_folder))
            hf_model.generation_config = load_generation_config(folder) or hf_model.generation_config
        else:
            hf_model = _load_merged(base_name, base_folder, config)
    model = verify.wrap_and_verify(name, hf_model.to(device))

    if training:
        adapter = prepare_for_training(model, name, folder, training, seed, start)
        if adapter:
            inject.fill_adapter(model, adapter.spec, adapter.values)
    elif is_adapter(folder):
        spec, values = read_adapter(hf_model, folder)
        inject.install_adapter(hf_model, spec, removable=takes_updates)
        inject.fill_adapter(model, spec, values)
        if not takes_updates:
            inject.merge_adapter(hf_model)
    return model


def load_unmerged(checkpoint: Path) -> LanguageModel:
    """Load a checkpoint on the CPU, with its LoRA adapter still separate from the weights, as an export needs it."""
    name = str(checkpoint)
    config = load_config(name, checkpoint)
    with reporting_load_errors(name):
        model = LanguageModel(_load_checkpoint(checkpoint, config))
    model.adapter = recorded_adapter(checkpoint)
    return model


@contextmanager
def reporting_load_errors(name: str) -> Iterator[None]:
    """Turn the errors that bad model files cause in transformers into a `UserError` that names the model."""
    try:
        yield
    except (OSError, ValueError, KeyError, RuntimeError, SafetensorError) as error:
        reason = first_line(error)
        raise UserError(f"The model {name} could not be loaded: {reason}") from None


def _load_merged(name: str, folder: Path, config: Any) -> Any:
    """Return the Hugging Face model of a model folder or a checkpoint, with a checkpoint's adapter merged in."""
    if not is_checkpoint(folder):
        return _load_pretrained(name, folder, config)
    hf_model = _load_checkpoint(folder, config)
    if hasattr(hf_model, "attached_adapter"):
        inject.merge_adapter(hf_model)
    return hf_model


def _load_pretrained(name: str, folder: Path, config: Any) -> Any:
    """Return the Hugging Face model of a model folder, or raise a `UserError` if the folder lacks any weight."""
    with _hiding_adapter(folder) as plain_folder:
        loaded: Any = auto_model_class(config).from_pretrained(
            plain_folder, config=config, dtype=torch.float32, trust_remote_code=False, output_loading_info=True
        )
    hf_model, loading_info = loaded
    if loading_info["missing_keys"]:
        raise missing_weights_error(name, hf_model, loading_info["missing_keys"])
    return hf_model


@contextmanager
def _hiding_adapter(folder: Path) -> Iterator[Path]:
    """Yield a folder with the same files but no `adapter_config.json`.

    If an adapter lies beside the weights, transformers wraps the model in peft's layers, and no option turns that off.
    """
    if not is_adapter(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as links:
        for file in folder.resolve().iterdir():
            if file.name != ADAPTER_SETTINGS:
                Path(links, file.name).symlink_to(file)
        yield Path(links)


def _load_checkpoint(checkpoint: Path, config: Any) -> Any:
    """Return the Hugging Face model of a checkpoint. A LoRA checkpoint gives its base with the adapter installed."""
    record = recorded_adapter(checkpoint)
    if record and record.spec:
        base_folder = record.find_base(checkpoint)
        hf_model = _load_merged(record.base, base_folder, base_config(record.base, base_folder))
        inject.install_adapter(hf_model, record.spec)
        stored_weights = adapter_weights(hf_model, named_weights(hf_model))
    else:
        hf_model = auto_model_class(config).from_config(config, dtype=torch.float32)
        untie_if_stored_apart(hf_model, checkpoint)
        # Matching records the name conversions on the model, so that its export gets the original tensor names.
        match_names(hf_model, original_names(checkpoint))
        stored_weights = named_weights(hf_model)
    hf_model.generation_config = load_generation_config(checkpoint) or hf_model.generation_config
    tensor_store.load_into(checkpoint, with_checkpoint_keys(stored_weights))
    return hf_model
