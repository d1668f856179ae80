"""Tells a file's format from its name, and tells data files from the other files in a dataset's folder."""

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
"""Maps each suffix that is read to the name of its format."""
_COMPRESSIBLE_FORMATS = ("JSON", "CSV", "text")

_NOT_DATA_SUFFIXES = {
    *(".md", ".rst", ".bib", ".cff", ".log", ".lock", ".bak", ".orig", ".swp", ".md5", ".sha256", ".dvc"),
    *(".py", ".pyc", ".ipynb", ".sh", ".jinja", ".toml", ".yaml", ".yml", ".ini", ".cfg"),
    *(".webp", ".flac", ".ogg", ".m4a", ".mkv"),  # Not every system's `mimetypes` knows these.
}
_NOT_DATA_NAMES = {
    *("dataset_info.json", "dataset_infos.json", "metadata.json", "manifest.json", "config.json", "stats.json"),
    *("thumbs.db", "makefile", "_success", "_metadata", "_common_metadata"),
}
_DOCUMENTATION_NAMES = {"readme", "license", "licence", "notice", "notes", "citation", "changelog", "requirements"}
_DOCUMENTATION_SUFFIXES = ("", ".txt", ".pdf", ".html")


def uncompressed(path: Path) -> Path:
    """Return the path without its compression suffix, so that `a.csv.gz` becomes `a.csv`."""
    return path.with_suffix("") if path.suffix.lower() in DECOMPRESSORS else path


def format_of(path: Path) -> str | None:
    """Return the name of the file's format, or None if ramet does not read files of that kind."""
    inner_path = uncompressed(path)
    file_format = FORMATS.get(inner_path.suffix.lower())
    if inner_path != path and file_format not in _COMPRESSIBLE_FORMATS:
        return None
    return file_format


def may_be_data(path: Path) -> bool:
    """Tell whether a file may hold rows, and is not documentation, code or media.

    A file of an unknown kind may hold rows, so that the user is told about it and it is never silently skipped.
    """
    name = path.name.lower()
    suffix = path.suffix.lower()
    if name in _NOT_DATA_NAMES or suffix in _NOT_DATA_SUFFIXES or name.endswith("~"):
        return False
    first_word = path.stem.lower().replace("_", "-").split("-")[0]
    if first_word in _DOCUMENTATION_NAMES and suffix in _DOCUMENTATION_SUFFIXES:
        return False
    media_type, _ = mimetypes.guess_type(name)
    is_media = media_type is not None and media_type.startswith(("image/", "audio/", "video/"))
    return format_of(path) is not None or not is_media
