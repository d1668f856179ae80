from pydantic import PositiveFloat, PositiveInt

from ramet.options import Options


class CheckpointConfig(Options):
    """A checkpoint is also written at the end, and when the run is stopped."""

    interval: PositiveInt | None = None
    """Steps between checkpoints."""
    interval_minutes: PositiveFloat | None = 30
    """The longest time between checkpoints."""
    keep_last: PositiveInt | None = None
    """Keep only this many of the latest checkpoints."""
    keep_timed: PositiveInt | None = 3
    """Without `keep_last`, keep only this many of the checkpoints that `interval_minutes` alone called for."""
    keep_interval: PositiveInt | None = None
    """Keep those at multiples of this step all the same."""
