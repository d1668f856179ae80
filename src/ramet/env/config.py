from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from ramet.options import ImportPath, Marker, Options


class TimeoutConfig(Options):
    rollout: PositiveFloat | None = None
    """Seconds that an episode may take, model calls included."""
    idle: PositiveFloat = 1800
    """Seconds that an episode may go without a model call."""


class SharedEnvConfig(Options):
    """The keys that a group of sources may set for all of them."""

    timeout: TimeoutConfig = Field(default_factory=TimeoutConfig)


class EnvConfig(SharedEnvConfig):
    id: Annotated[ImportPath, Marker.FIXED]
    """`file.py:object` or `module:object`: an `Environment`, or a function that returns one."""
    args: Annotated[dict[str, Any], Marker.FIXED] = Field(default_factory=dict)
    """Keyword arguments for that function."""
    workers: NonNegativeInt = 1
    """Processes that run the rollouts. 0 runs them in the launcher, for a debugger."""
    max_inflight: PositiveInt | None = None
    """The most episodes of this source at a time."""
    max_outage: PositiveFloat = 1800
    """Seconds for which a source that worked may fail throughout, before the run ends."""
