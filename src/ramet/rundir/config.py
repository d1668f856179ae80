from pydantic import Field

from ramet.options import Options


class RunConfig(Options):
    name: str | None = Field(None, min_length=1)
    """The run's folder under `output_dir`. Unset, it is the command and the time."""
