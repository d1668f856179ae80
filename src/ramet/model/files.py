"""Finding a model's files: in a folder, in one of our checkpoints, or on the hub."""

import json
import re
from pathlib import Path
from typing import Any

from ramet.errors import UserError, first_line
from ramet.hub_files import snapshot

DESCRIPTION = "base"
"""In a checkpoint, the folder with the model's config and tokenizer."""
TENSORS = "tensors"

_PATTERNS = ["*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.safetensors"]
_IGNORED = ["consolidated*", "*_results.json", "trainer_state.json"]


def is_checkpoint(folder: Path) -> bool:
    return (folder / TENSORS).is_dir() and (folder / DESCRIPTION).is_dir()


def description_folder(folder: Path) -> Path:
    return folder / DESCRIPTION if is_checkpoint(folder) else folder


def read_config(folder: Path) -> dict[str, Any]:
    file = description_folder(folder) / "config.json"
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"{file} cannot be read: {error}") from None


def folder_at_hand(name: str) -> Path | None:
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
    if not (description_folder(folder) / "config.json").is_file() or (folder / "run.json").exists():
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise UserError(f"{name} is not a model folder or a checkpoint.{hint}")
    return folder


def fetch(name: str) -> Path:
    """The model's folder, downloaded if need be."""
    return local_folder(name) or download(name)


def download(name: str, revision: str | None = None) -> Path:
    try:
        return snapshot(name, _PATTERNS, _IGNORED, revision)
    except Exception as error:
        reason = first_line(error)
        raise UserError(
            f"The model {name} is not a folder here, and could not be fetched from the Hugging Face hub: {reason}\n"
            "Check the name. For a private or gated model, log in with `hf auth login`."
        ) from None
