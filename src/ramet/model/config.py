from typing import Annotated, Literal

from pydantic import Field

from ramet.options import Location, Marker, Options


class ModelConfig(Options):
    name: Annotated[Location, Marker.FIXED] = Field(min_length=1)
    """A hub id, a folder, or one of our checkpoints."""


class ExportConfig(Options):
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Of the exported weights. Small updates can vanish in the rounding to 16 bits."""
