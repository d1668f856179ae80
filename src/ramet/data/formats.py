"""What a file's name says about its format, and which files are not data at all."""

import mimetypes
from pathlib import Path

from ramet.files.text import DECOMPRESSORS

FORMATS = {
    ".jsonl": "JSON",
    ".ndjson": "JSON",
    ".jsonlines": "JSON",
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "CSV",
    ".tab": "CSV",
    ".txt": "text",
    ".xlsx": "Excel",
    ".xlsm": "Excel",
    ".parquet": "Parquet",
    ".pq": "Parquet",
    ".arrow": "Arrow",
    ".feather": "Arrow",
}
_COMPRESSIBLE = ("JSON", "CSV", "text")

_NOT_DATA_SUFFIXES = {
    *(".md", ".rst", ".bib", ".cff", ".log", ".lock", ".bak", ".orig", ".swp", ".md5", ".sha256", ".dvc"),
    *(".py", ".pyc", ".ipynb", ".sh", ".jinja", ".toml", ".yaml", ".yml", ".ini", ".cfg"),
    *(".webp", ".flac", ".ogg", ".m4a", ".mkv"),  # Not every system's `mimetypes` knows these.
}
_NOT_DATA_NAMES = {
    *("dataset_info.json", "dataset_infos.json", "metadata.json", "manifest.json", "config.json", "stats.json"),
    *("thumbs.db", "makefile", "_success", "_metadata", "_common_metadata"),
}
_DOCUMENTS = {"readme", "license", "licence", "notice", "notes", "citation", "changelog", "requirements"}


def uncompressed(path: Path) -> Path:
    """Return the path without the suffix of its compression."""
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def format_of(path: Path) -> str | None:
    """Return the name of the file's format, or None if we do not read files of its kind."""
    inner = uncompressed(path)
    found = FORMATS.get(inner.suffix.lower())
    return found if inner == path or found in _COMPRESSIBLE else None


def may_be_data(path: Path) -> bool:
    """Tell a file that may hold rows from documentation, code and media.

    A file of an unknown kind may hold rows, so it is refused by name and never passed over.
    """
    name = path.name.lower()
    suffix = path.suffix.lower()
    if name in _NOT_DATA_NAMES or suffix in _NOT_DATA_SUFFIXES or name.endswith("~"):
        return False
    if suffix in ("", ".txt", ".pdf", ".html") and path.stem.lower().replace("_", "-").split("-")[0] in _DOCUMENTS:
        return False
    media_type, _ = mimetypes.guess_type(name)
    return format_of(path) is not None or not (media_type or "").startswith(("image/", "audio/", "video/"))
