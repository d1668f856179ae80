from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ramet.options import ImportPath, Marker, Options


class TimeoutConfig(Options):
    rollout: PositiveFloat | None = 21_600
    """Seconds that an episode may take, model calls included."""
    idle: PositiveFloat = 1800
    """Seconds that an episode may go without a model call."""


class BudgetConfig(Options):
    calls: PositiveInt | None = 2_000
    """Model calls that an episode may make, by all of its seats."""
    tokens: PositiveInt | None = 2_000_000
    """Tokens that the models may write in an episode, after which it may make no more calls."""
    overflows: PositiveInt | None = 256
    """Calls in a row with a growing prompt that leaves no room for a reply. Through the endpoint, each counts as 8."""


class SharedEnvConfig(Options):
    """The keys that a group of sources may set for all of them."""

    timeout: TimeoutConfig = Field(default_factory=TimeoutConfig)
    """Deadlines of an episode."""
    budget: BudgetConfig = Field(default_factory=BudgetConfig)
    """What an episode may spend. One that wants more ends as a timeout does."""
    retries: NonNegativeInt = 0
    """How often an episode that ends in an error is run again, with the same seeds."""
    max_error_share: float = Field(0.5, ge=0, le=1)
    """The command fails if a larger share of a source's episodes ends in an error."""
    train_unfinished: bool = True
    """Train on timeouts and misses, with the lowest reward. If false, they leave their group, as errors do."""


class EnvConfig(SharedEnvConfig):
    id: Annotated[ImportPath | None, Marker.FIXED] = None
    """`dataset`, `reasoning-gym`, or `file.py:object` or `module:object`: an `Environment` or its maker."""
    args: Annotated[dict[str, Any], Marker.FIXED] = Field(default_factory=dict)
    """Keyword arguments for that function."""
    taskset: Annotated[dict[str, Any] | None, Marker.FIXED] = None
    """In place of `id`: a verifiers taskset, as its `id` and its own keys. `args` are then verifiers' other keys."""
    agent: Annotated[dict[str, Any], Marker.FIXED] = Field(default_factory=dict)
    """With `taskset`: verifiers' keys for its agent, such as `harness.id`, `runtime.type` and `max_turns`."""
    workers: NonNegativeInt = 1
    """Processes that run the rollouts. 0 runs them in the launcher, for a debugger."""
    max_inflight: PositiveInt | None = None
    """The most episodes of this source at a time."""
    max_outage: PositiveFloat = 1800
    """Seconds for which a source that worked may fail throughout, before the run ends."""

    @model_validator(mode="after")
    def _names_one_environment(self) -> Self:
        if self.id is None and self.taskset is None:
            raise ValueError("Set env.id to an environment, or env.taskset.id to a verifiers taskset.")
        if self.id is not None and self.taskset is not None:
            raise ValueError("Set env.id or env.taskset, not both. To pair a verifiers Env with it, set env.args.id.")
        if self.taskset is None:
            if self.agent:
                raise ValueError("env.agent is for a verifiers taskset, and env.taskset is not set.")
        elif not isinstance(name := self.taskset.get("id"), str) or not name:
            raise ValueError("env.taskset.id must name the package of a verifiers taskset.")
        elif misplaced := sorted(self.args.keys() & {"taskset", "agent"}):
            raise ValueError(f"Write env.args.{misplaced[0]} as env.{misplaced[0]}.")
        return self

    @property
    def target(self) -> tuple[str, dict[str, Any]]:
        """What a worker imports, and the arguments that it calls it with."""
        if self.id is None:
            table = self.args | {"taskset": self.taskset} | ({"agent": self.agent} if self.agent else {})
            return "ramet.env.verifiers_taskset:environment", {"table": table}
        return self.id, self.args
