"""Files of a model on the Hugging Face hub."""

from collections.abc import Sequence
from contextlib import suppress
from fnmatch import filter as matching
from functools import cache
from pathlib import Path

_TEMPLATES_FOLDER = "additional_chat_templates"
_PICKLED_FORMS = {"model*.safetensors": "pytorch_model*", "adapter_model.safetensors": "adapter_model.bin"}
"""Many repositories hold their weights twice. The pickled files are fetched only where the safetensors are missing."""


def download_model_files(
    name: str, patterns: Sequence[str], ignored: Sequence[str] = (), revision: str | None = None
) -> Path:
    """Download the model's top-level files that match, and return their folder in the cache.

    If the hub fails or does not answer in time, the cache is used as it stands.
    A process asks once, so that it waits once and sees one revision.
    """
    return _snapshot(name, tuple(patterns), tuple(ignored), revision)


@cache
def _snapshot(name: str, patterns: tuple[str, ...], ignored: tuple[str, ...], revision: str | None) -> Path:
    # Online, `snapshot_download` needs a route for listing files that mirrors may lack, and then passes off whatever is
    # cached as complete.
    from huggingface_hub import constants, hf_hub_download, model_info, snapshot_download

    try:
        info = model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception:  # The hub's client raises a dozen kinds of error, from several libraries.
        with suppress(OSError):
            folder = snapshot_download(
                name,
                revision=revision,
                local_files_only=True,
                allow_patterns=list(patterns),
                ignore_patterns=["*/*", *ignored, *_PICKLED_FORMS.values()],
            )
            return Path(folder)
        raise
    wanted = _select([file.rfilename for file in info.siblings or []], patterns, ignored)
    if not wanted:
        raise FileNotFoundError(f"it has none of {', '.join(patterns)}")
    # Fetching a file by the branch's name records the commit in the cache, for use offline.
    root = Path(hf_hub_download(name, wanted[0], revision=revision)).parents[wanted[0].count("/")]
    for file in wanted[1:]:
        hf_hub_download(name, file, revision=root.name)
    return root


def _select(listed: list[str], patterns: Sequence[str], ignored: Sequence[str]) -> list[str]:
    """Weights come last, so that an interrupted download cannot load without, say, its chat template."""
    listed = [file for file in listed if file.rpartition("/")[0] in ("", _TEMPLATES_FOLDER)]
    duplicates = [pickled for preferred, pickled in _PICKLED_FORMS.items() if matching(listed, preferred)]
    wanted = {file for pattern in patterns for file in matching(listed, pattern)}
    wanted -= {file for pattern in [*ignored, *duplicates] for file in matching(listed, pattern)}
    return sorted(wanted, key=lambda file: (file.endswith((".safetensors", ".bin")), file))
