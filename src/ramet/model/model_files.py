"""Finding the files of the model that `model.name` names, on disk or on the Hugging Face hub.

A model comes in one of three kinds of folder:

- A *model folder* has `config.json`, the tokenizer and the weights, as transformers saves them.
- An *adapter folder* has a LoRA adapter as peft saves it, and names the base model that the adapter belongs to.
- A *checkpoint* is written by a ramet run. It has the config and the tokenizer in `base/`, and weights in `tensors/`.

This module imports neither torch nor transformers, so that a mistaken name is reported at once.
"""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ramet.errors import UserError, first_line
from ramet.files.hub import download_model_files

METADATA_FOLDER = "base"
"""The subfolder of a checkpoint that has the model's config and tokenizer."""
TENSORS_FOLDER = "tensors"
"""The subfolder of a checkpoint that has the weights and the optimizer state."""
ADAPTER_SETTINGS = "adapter_config.json"
"""The file that makes a folder an adapter folder."""

_METADATA_PATTERNS = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.spm", "*.codes", "tokenizer*"]
_ADAPTER_PATTERNS = ["adapter_model.safetensors", "adapter_model.bin"]
_WEIGHT_PATTERNS = ["*.safetensors", "pytorch_model.bin", "pytorch_model-*.bin"]
_IGNORED_PATTERNS = ["consolidated*", "*_results.json", "trainer_state.json"]
_VOCABULARY_PATTERNS = ["tokenizer.json", "*.model", "vocab.*", "*.tiktoken", "tekken.json"]
_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def fetch(name: str, weights: bool = True) -> Path:
    """Return the model's folder, after downloading the model or an adapter's base model if that is necessary.

    With `weights=False`, only the config, the tokenizer and an adapter's own small weights are downloaded.
    """
    folder = local_folder(name) or download(name, weights=weights)
    if is_adapter(folder):
        adapter_base(folder, weights)
    return folder


def local_folder(name: str) -> Path | None:
    """Return the folder that `name` is a path to, or None if `name` could be a hub id.

    Raise a `UserError` if `name` is neither, or if the folder holds no model.
    """
    folder = Path(name)
    if not folder.exists():
        if name.startswith((".", "/", "~")) or name.count("/") > 1:
            raise UserError(f"The model {name} does not exist: there is no such folder.")
        if not _HUB_ID.fullmatch(name):
            raise UserError(f"The model {name} is not a folder here, and is not a valid hub id.")
        return None
    has_model = is_adapter(folder) or (metadata_folder(folder) / "config.json").is_file()
    # A run directory has a config.json too, but that is the config of the run.
    is_run_directory = (folder / "run.json").exists()
    if not has_model or is_run_directory:
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise UserError(f"{name} is not a model folder or a checkpoint.{hint}")
    return folder


def local_or_cached_folder(name: str) -> Path | None:
    """Return a folder with the model's config, on disk or in the hub's cache, or None if that needs a download."""
    folder = local_folder(name)
    if folder:
        return folder
    from huggingface_hub import try_to_load_from_cache  # This import is slow, and a local model does not need it.

    try:
        cached_config = try_to_load_from_cache(name, "config.json")
    except ValueError as error:
        raise UserError(f"The model {name} is not a folder here, and is not a valid hub id: {error}") from None
    return Path(cached_config).parent if isinstance(cached_config, str) else None


def download(name: str, revision: str | None = None, weights: bool = True) -> Path:
    """Download a model or an adapter from the hub, and return its folder in the hub's cache."""
    patterns = _METADATA_PATTERNS + _ADAPTER_PATTERNS
    if weights:
        patterns += _WEIGHT_PATTERNS
    try:
        return download_model_files(name, patterns, _IGNORED_PATTERNS, revision)
    except Exception as error:  # The hub's client raises many kinds of error, from several libraries.
        reason = first_line(error)
        raise UserError(
            f"The model {name} is not a folder here, and could not be fetched from the Hugging Face hub: {reason}\n"
            "Check the name. For a private or gated model, log in with `hf auth login`."
        ) from None


def is_checkpoint(folder: Path) -> bool:
    """Return whether the folder is a checkpoint of a ramet run."""
    return (folder / TENSORS_FOLDER).is_dir() and (folder / METADATA_FOLDER).is_dir()


def is_adapter(folder: Path) -> bool:
    """Return whether the folder holds an adapter in peft's format. A LoRA checkpoint does not count as one."""
    return (folder / ADAPTER_SETTINGS).is_file()


def metadata_folder(folder: Path) -> Path:
    """Return the folder that has the model's `config.json`. For an adapter, that is the folder of its base model."""
    if is_adapter(folder):
        _, folder = adapter_base(folder, weights=False)
    return folder / METADATA_FOLDER if is_checkpoint(folder) else folder


def tokenizer_folder(folder: Path) -> Path:
    """Return the folder that has the model's tokenizer. An adapter without a tokenizer uses that of its base model."""
    if is_adapter(folder) and _has_any_file(folder, _VOCABULARY_PATTERNS):
        return folder
    return metadata_folder(folder)


def read_config(folder: Path) -> dict[str, Any]:
    """Return the content of the model's `config.json`."""
    file = metadata_folder(folder) / "config.json"
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def read_adapter_settings(folder: Path) -> dict[str, Any]:
    """Return the content of an adapter's `adapter_config.json`."""
    file = folder / ADAPTER_SETTINGS
    try:
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def adapter_base(folder: Path, weights: bool = True) -> tuple[str, Path]:
    """Return the name and the folder of an adapter's base model, which is downloaded if that is necessary."""
    has_weights = _has_any_file(folder, ["model*.safetensors*", "pytorch_model*.bin*"])
    if has_weights and (folder / "config.json").is_file():
        # An adapter that lies beside a whole model belongs to that model, as it does in transformers.
        return str(folder), folder

    settings = read_adapter_settings(folder)
    name = settings.get("base_model_name_or_path")
    advice = f"Set base_model_name_or_path in {folder / ADAPTER_SETTINGS} to the model that it was trained on."
    if not name or not isinstance(name, str):
        raise UserError(f"The adapter {folder} does not name its base model. {advice}")
    base = _find_base_on_disk(name, folder)
    if base:
        name = str(base)
    else:
        try:
            base = local_folder(name) or download(name, settings.get("revision"), weights)
        except UserError as error:
            raise UserError(f"The base of the adapter {folder} was not found. {error}\n{advice}") from None
    if is_adapter(base):
        raise UserError(f"The base of the adapter {folder} is {name}, which holds an adapter too. {advice}")
    return name, base


def _find_base_on_disk(path: str, adapter_folder: Path) -> Path | None:
    """Look for a model at `path`, starting from the working directory and then from each folder above the adapter.

    peft stores the path as it was typed, so a relative one starts wherever the adapter was trained.
    """
    for start in [Path(), *adapter_folder.resolve().parents]:
        candidate = start / Path(path).expanduser()
        if (candidate / "config.json").is_file() or is_checkpoint(candidate):
            return candidate
    return None


def _has_any_file(folder: Path, patterns: Iterable[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)
