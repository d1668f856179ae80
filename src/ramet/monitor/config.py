from pydantic import Field, PositiveFloat, PositiveInt

from ramet.options import Options


class RunConfig(Options):
    name: str | None = Field(None, pattern=r"^\w[\w.=+@-]*$")
    """The run's folder under `output_dir`. Unset, it is the command and the time."""


class CheckpointConfig(Options):
    """A checkpoint is also written at the end, and when the run is stopped."""

    interval: PositiveInt | None = None
    """Steps between checkpoints."""
    interval_minutes: PositiveFloat | None = 30
    """The longest time between checkpoints."""
    keep_last: PositiveInt | None = None
    """Keep only this many of the latest checkpoints."""
    keep_interval: PositiveInt | None = None
    """Keep those at multiples of this step all the same."""
