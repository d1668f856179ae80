"""Reading the chat template that `renderer.chat_template` names."""

import json
from pathlib import Path

from ramet.errors import UserError, first_line
from ramet.hub_files import snapshot
from ramet.text_files import read_text

_NAMES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")


def read_template(location: str) -> str | dict[str, str]:
    """From a file, a model folder or the hub. A model may have several templates, by name."""
    path = Path(location)
    for file in [path] if path.is_file() else [_folder(location) / name for name in _NAMES]:
        if file.is_file() and (template := _read(file)):
            return template
    raise UserError(f"renderer.chat_template: {location} holds no chat template.")


def _folder(location: str) -> Path:
    if Path(location).is_dir():
        return Path(location)
    if location.startswith((".", "/")) or location.endswith((".jinja", ".j2", ".json")) or location.count("/") > 1:
        raise UserError(f"renderer.chat_template: there is no file {location}.")
    if "{%" in location or "{{" in location:
        raise UserError("renderer.chat_template names a file or a hub id. Save the template's text in a file.")
    try:
        return snapshot(location, _NAMES)
    except Exception as error:
        reason = first_line(error)
        raise UserError(
            f"renderer.chat_template: {location} is not a file here, and could not be fetched from the hub: {reason}"
        ) from None


def _read(file: Path) -> str | dict[str, str] | None:
    text = read_text(file)
    if file.suffix != ".json":
        return text if text.strip() else None
    try:
        found = json.loads(text).get("chat_template")
        return {entry["name"]: entry["template"] for entry in found} if isinstance(found, list) else found
    except (ValueError, AttributeError, KeyError, TypeError) as error:
        raise UserError(f"renderer.chat_template: {file} is not a tokenizer's JSON file: {error}") from None
