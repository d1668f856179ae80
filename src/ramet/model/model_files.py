"""Finding a model's files: in a folder, in one of our checkpoints, or on the hub."""

import json
import re
from pathlib import Path
from typing import Any

from ramet.errors import UserError, first_line
from ramet.files.hub import download_model_files

METADATA_FOLDER = "base"
"""In a checkpoint, the folder with the model's config and tokenizer."""
TENSORS_FOLDER = "tensors"
ADAPTER_SETTINGS = "adapter_config.json"
"""The file that makes a folder an adapter in peft's format."""

_DESCRIPTION_PATTERNS = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.spm", "*.codes", "tokenizer*"]
_ADAPTER_PATTERNS = ["adapter_model.safetensors", "adapter_model.bin"]
_WEIGHT_PATTERNS = ["*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin"]
_IGNORED = ["consolidated*", "*_results.json", "trainer_state.json"]
_VOCABULARY_FILES = ["tokenizer.json", "*.model", "vocab.*", "*.tiktoken", "tekken.json"]


def is_checkpoint(folder: Path) -> bool:
    return (folder / TENSORS_FOLDER).is_dir() and (folder / METADATA_FOLDER).is_dir()


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_SETTINGS).is_file()


def metadata_folder(folder: Path) -> Path:
    """The folder with the model's config. An adapter has that of its base."""
    if is_adapter(folder):
        folder = adapter_base(folder, weights=False)[1]
    return folder / METADATA_FOLDER if is_checkpoint(folder) else folder


def tokenizer_folder(folder: Path) -> Path:
    """The folder with the model's tokenizer. An adapter may have its own."""
    if is_adapter(folder) and any(any(folder.glob(pattern)) for pattern in _VOCABULARY_FILES):
        return folder
    return metadata_folder(folder)


def read_adapter_settings(folder: Path) -> dict[str, Any]:
    file = folder / ADAPTER_SETTINGS
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def adapter_base(folder: Path, weights: bool = True) -> tuple[str, Path]:
    """The name and the folder of the model that a peft adapter sits on, which is downloaded if need be."""
    holds_weights = any(folder.glob("model*.safetensors*")) or any(folder.glob("pytorch_model*.bin*"))
    if holds_weights and (folder / "config.json").is_file():  # transformers, too, puts the adapter on these weights
        return str(folder), folder
    settings = read_adapter_settings(folder)
    name = settings.get("base_model_name_or_path")
    remedy = f"Set base_model_name_or_path in {folder / ADAPTER_SETTINGS} to the model that it was trained on."
    if not name or not isinstance(name, str):
        raise UserError(f"The adapter {folder} does not name its base model. {remedy}")
    # peft stores a path as it was typed, so a relative one starts wherever the adapter was trained.
    places = [start / Path(name).expanduser() for start in [Path(), *folder.resolve().parents]]
    base = next((place for place in places if (place / "config.json").is_file() or is_checkpoint(place)), None)
    if base:
        name = str(base)
    try:
        base = base or local_folder(name) or download(name, settings.get("revision"), weights)
    except UserError as error:
        raise UserError(f"The base of the adapter {folder} was not found. {error}\n{remedy}") from None
    if is_adapter(base):
        raise UserError(f"The base of the adapter {folder} is {name}, which holds an adapter too. {remedy}")
    return name, base


def read_config(folder: Path) -> dict[str, Any]:
    file = metadata_folder(folder) / "config.json"
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def local_or_cached_folder(name: str) -> Path | None:
    """A folder that has the model's config, if there is one without a download."""
    if folder := local_folder(name):
        return folder
    from huggingface_hub import try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(name, "config.json")
    except ValueError as error:
        raise UserError(f"The model {name} is not a folder here, and is no hub id: {error}") from None
    return Path(cached).parent if isinstance(cached, str) else None


def local_folder(name: str) -> Path | None:
    """The folder that `name` names, or None for what may be a hub id."""
    folder = Path(name)
    if not folder.exists():
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise UserError(f"The model {name} does not exist: there is no such folder.")
        if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
            raise UserError(f"The model {name} is not a folder here, and is no hub id.")
        return None
    is_model = is_adapter(folder) or (metadata_folder(folder) / "config.json").is_file()
    if not is_model or (folder / "run.json").exists():
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise UserError(f"{name} is not a model folder or a checkpoint.{hint}")
    return folder


def fetch(name: str, weights: bool = True) -> Path:
    """The model's folder, downloaded if need be, as is the base of an adapter."""
    folder = local_folder(name) or download(name, weights=weights)
    if is_adapter(folder):
        adapter_base(folder, weights)
    return folder


def download(name: str, revision: str | None = None, weights: bool = True) -> Path:
    patterns = _DESCRIPTION_PATTERNS + _ADAPTER_PATTERNS + (_WEIGHT_PATTERNS if weights else [])
    try:
        return download_model_files(name, patterns, _IGNORED, revision)
    except Exception as error:
        reason = first_line(error)
        raise UserError(
            f"The model {name} is not a folder here, and could not be fetched from the Hugging Face hub: {reason}\n"
            "Check the name. For a private or gated model, log in with `hf auth login`."
        ) from None
