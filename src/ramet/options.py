"""The base class and the field annotations from which each package builds its `config.py`.

They live below all the packages, so that a package can declare its options without importing the config loader
(`ramet.config`), which reads these annotations.
"""

from enum import Enum, auto
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """One table of the config. Unknown keys are refused, and the docstring below a field is its help text."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)


class Marker(Enum):
    """An instruction to the config loader, which goes in a field's `Annotated` metadata."""

    IMPORT_PATH = auto()
    """The value is `file.py:object` or `module:object`. A file is relative to the config file that names it."""
    LOCATION = auto()
    """The value is a path if that exists beside the config file or in the working directory, and else a hub id."""
    FIXED = auto()
    """Neither the value nor anything inside it may change on `--resume`."""


ImportPath = Annotated[str, Marker.IMPORT_PATH]
Location = Annotated[str, Marker.LOCATION]


class ResolvedLocation(str):
    """A `Location` after the loader has made it absolute, if it is a path. Only "before" validators see this type."""

    typed: str
    """The value as the user typed it."""


def with_name_as_typed(table: Any) -> Any:
    """Return a model's table with its `name` as the user typed it.

    A server knows its model by name, so that name must not turn into a path just because such a folder exists here.
    """
    if isinstance(table, dict) and isinstance(table.get("name"), ResolvedLocation):
        return table | {"name": table["name"].typed}
    return table
