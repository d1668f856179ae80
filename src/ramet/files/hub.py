"""Downloads the files of a model from the Hugging Face hub into the hub's local cache.

Model loading and chat templates both get their files here. Datasets do not: the `datasets` library downloads those.
"""

import fnmatch
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

_TEMPLATES_FOLDER = "additional_chat_templates"
_PICKLED_COPIES = {"model*.safetensors": "pytorch_model*", "adapter_model.safetensors": "adapter_model.bin"}
"""Many repositories hold their weights twice. The pickled files are fetched only where the safetensors are missing."""


def download_model_files(
    name: str, patterns: Sequence[str], ignored: Sequence[str] = (), revision: str | None = None
) -> Path:
    """Download the model's top-level files that match the glob `patterns`, and return their folder in the cache.

    If the hub fails or does not answer in time, the files that are already cached are used. A process makes each
    request only once, so it waits at most once and always sees the same revision.
    """
    return _download(name, tuple(patterns), tuple(ignored), revision)


@cache
def _download(name: str, patterns: tuple[str, ...], ignored: tuple[str, ...], revision: str | None) -> Path:
    # `snapshot_download` is used only offline. Online, it lists files through a route that mirrors may lack, and then
    # reports whatever is cached as a complete download.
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
                ignore_patterns=["*/*", *ignored, *_PICKLED_COPIES.values()],
            )
            return Path(folder)
        raise

    available = [file.rfilename for file in info.siblings or []]
    wanted = _select_files(available, patterns, ignored)
    if not wanted:
        raise FileNotFoundError(f"it has none of {', '.join(patterns)}")

    # Fetching the first file by the branch's name records the commit in the cache, for use offline. The cached folder
    # is named after that commit, and the other files are pinned to it.
    first, *others = wanted
    first_path = Path(hf_hub_download(name, first, revision=revision))
    commit_folder = first_path.parents[first.count("/")]
    for file in others:
        hf_hub_download(name, file, revision=commit_folder.name)
    return commit_folder


def _select_files(available: list[str], patterns: Sequence[str], ignored: Sequence[str]) -> list[str]:
    """Return the files to download, in order.

    The weights come last, so that an interrupted download cannot be loaded without, say, its chat template.
    """
    candidates = [file for file in available if file.rpartition("/")[0] in ("", _TEMPLATES_FOLDER)]
    duplicates = [pickled for preferred, pickled in _PICKLED_COPIES.items() if fnmatch.filter(candidates, preferred)]
    wanted: set[str] = set()
    for pattern in patterns:
        wanted.update(fnmatch.filter(candidates, pattern))
    for pattern in [*ignored, *duplicates]:
        wanted.difference_update(fnmatch.filter(candidates, pattern))
    return sorted(wanted, key=lambda file: (file.endswith((".safetensors", ".bin")), file))
