"""Files of a model on the Hugging Face hub."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any


def snapshot(name: str, patterns: Sequence[str], ignored: Sequence[str] = (), revision: str | None = None) -> Path:
    """The folder in the cache with the model's top-level files that match. If the hub fails, the cache as it stands.

    `snapshot_download` needs a route for listing files that mirrors may lack, and then passes off whatever is cached as
    complete. The hub's client raises a dozen kinds of error, from several libraries.
    """
    from huggingface_hub import hf_hub_download, model_info, resolve_revision, snapshot_download
    from huggingface_hub.utils import filter_repo_objects

    selection: dict[str, Any] = {"allow_patterns": list(patterns), "ignore_patterns": ["*/*", *ignored]}
    try:
        listed = [file.rfilename for file in model_info(name, revision=revision).siblings or []]
    except Exception:
        with suppress(OSError):
            return Path(snapshot_download(name, revision=revision, local_files_only=True, **selection))
        raise
    # Weights come last, so that an interrupted download cannot load without, say, its chat template.
    wanted = sorted(filter_repo_objects(listed, **selection), key=lambda file: file.endswith(".safetensors"))
    if not wanted:
        raise FileNotFoundError(f"it has none of {', '.join(patterns)}")
    # The listing names the commit too, but only this records it in the cache, for use offline.
    commit = resolve_revision(name, revision=revision)
    fetched = [hf_hub_download(name, file, revision=commit) for file in wanted]
    return Path(fetched[0]).parent
