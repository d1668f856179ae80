"""The `env` table of a config: which environment to run, in how many worker processes, and with what limits.

Each *source* has such a table. A source is an environment together with its settings (see `ramet.orchestrate.config`),
and an *episode* is one run of its rollout function. The fields' docstrings are shown by `--help`.
"""

from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from ramet.env.pickling import EnvironmentObject
from ramet.options import ImportPath, Marker, Options


class TimeoutConfig(Options):
    """The deadlines of an episode."""

    rollout: PositiveFloat | None = 21_600
    """How many seconds an episode may take, model calls included."""
    idle: PositiveFloat = 1800
    """How many seconds an episode may go without a model call."""


class BudgetConfig(Options):
    """The limits on an episode's use of the models."""

    calls: PositiveInt | None = 2_000
    """How many model calls an episode may make, counted over all of its agents."""
    tokens: PositiveInt | None = 2_000_000
    """How many tokens the models may write in an episode. After that, it may make no more calls."""
    overflows: PositiveInt | None = 256
    """How many calls in a row may have a growing prompt that leaves no room for a reply.

    A call to the OpenAI endpoint counts as 8."""


class SharedEnvConfig(Options):
    """The `env` keys that can be set once for a whole list of sources."""

    timeout: TimeoutConfig = Field(default_factory=TimeoutConfig)
    """The deadlines of an episode."""
    budget: BudgetConfig = Field(default_factory=BudgetConfig)
    """The limits on an episode's model calls and tokens. An episode that exceeds them ends as a timeout."""
    retries: NonNegativeInt = 0
    """How many times an episode that ends in an error is run again, with the same seeds."""
    max_error_share: float = Field(0.5, ge=0, le=1)
    """The command fails if a larger share of a source's episodes ends in an error."""
    train_unfinished: bool = True
    """Train with the lowest reward on episodes that timed out, or whose agent could not use a reply.

    If false, they are left out of their group, like errors."""


class EnvConfig(SharedEnvConfig):
    """The `env` table of one source."""

    id: Annotated[ImportPath | None, Marker.FIXED] = None
    """`dataset`, `reasoning-gym`, or the `file.py:name` or `module:name` of an `Environment` or its factory."""
    args: Annotated[dict[str, Any], Marker.FIXED] = Field(default_factory=dict)
    """The options of a built-in environment, or keyword arguments for the factory function that `id` names."""
    taskset: Annotated[dict[str, Any] | None, Marker.FIXED] = None
    """A verifiers taskset to run in place of `id`: its `id` and its own keys. `args` then has verifiers' other keys."""
    agent: Annotated[dict[str, Any], Marker.FIXED] = Field(default_factory=dict)
    """The verifiers keys for the agent of a `taskset`, such as `harness.id`, `runtime.type` and `max_turns`."""
    workers: NonNegativeInt = 1
    """How many processes run the rollouts. With 0 they run in the main process, where a debugger works."""
    max_inflight: PositiveInt | None = None
    """The most episodes of this source that may run at a time."""
    max_outage: PositiveFloat = 1800
    """For how many seconds every episode of a source that once worked may fail, before the run ends."""

    _object: EnvironmentObject | None = None

    @model_validator(mode="after")
    def _check_names_one_environment(self) -> Self:
        if self.id is None and self.taskset is None:
            raise ValueError("Set env.id to an environment, or env.taskset.id to a verifiers taskset.")
        if self.id is not None and self.taskset is not None:
            raise ValueError("Set env.id or env.taskset, not both. To pair a verifiers Env with it, set env.args.id.")
        if self.taskset is None:
            if self.agent:
                raise ValueError("env.agent is for a verifiers taskset, and env.taskset is not set.")
            return self

        package = self.taskset.get("id")
        if not isinstance(package, str) or not package:
            raise ValueError("env.taskset.id must name the package of a verifiers taskset.")
        misplaced = sorted(self.args.keys() & {"taskset", "agent"})
        if misplaced:
            raise ValueError(f"Write env.args.{misplaced[0]} as env.{misplaced[0]}.")
        return self

    @property
    def given_object(self) -> EnvironmentObject | None:
        """The `Environment` that was passed to `ramet.run` in place of an id, if there is one."""
        return self._object

    def use_object(self, given: EnvironmentObject) -> None:
        """Run an `Environment` object. `id` becomes a marker for it, which is all that a stored config holds."""
        self._object = given
        self.id = given.marker

    @property
    def target(self) -> tuple[str, dict[str, Any]]:
        """The name that a worker loads, and the arguments to call it with.

        Two sources run the same environment if their targets are equal.
        """
        if self._object is not None:
            return self._object.unique_name, {}
        if self.id is not None:
            return self.id, self.args
        table = self.args | {"taskset": self.taskset}
        if self.agent:
            table["agent"] = self.agent
        return "ramet.env.verifiers_taskset:environment", {"table": table}
