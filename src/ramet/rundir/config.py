"""The `[run]` table of a config."""

from pydantic import Field

from ramet.options import Options


class RunConfig(Options):
    """Names the run, and with it the run directory."""

    name: str | None = Field(None, min_length=1)
    """The name of the run's folder under `output_dir`. By default it is made of the command and the time."""
