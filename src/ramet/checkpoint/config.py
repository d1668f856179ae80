"""The `[ckpt]` table of a training config."""

from pydantic import PositiveFloat, PositiveInt

from ramet.options import Options


class CheckpointConfig(Options):
    """When checkpoints are written, and which are kept. One is also written whenever the run ends or is stopped."""

    interval: PositiveInt | None = None
    """Write a checkpoint every this many steps."""
    interval_minutes: PositiveFloat | None = 30
    """Write a checkpoint when this many minutes have passed since the last one."""
    keep_last: PositiveInt | None = None
    """Keep only this many of the latest checkpoints."""
    keep_timed: PositiveInt | None = 3
    """Keep only this many of the checkpoints that were due only to `interval_minutes`. `keep_last` overrides it."""
    keep_interval: PositiveInt | None = None
    """Never remove a checkpoint whose step is a multiple of this number."""
