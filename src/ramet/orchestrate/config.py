"""How a model is sampled in an episode.

Sources, and the groups of sources whose keys are defaults for them.
"""

from collections import Counter
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializationInfo,
    SerializerFunctionWrapHandler,
    field_validator,
    model_serializer,
    model_validator,
)

from ramet.algorithms.config import AlgorithmConfig, GRPOConfig, OPDConfig, SFTDistillationConfig, TeacherConfig
from ramet.env.builtin.config import BUILTINS
from ramet.env.config import EnvConfig, SharedEnvConfig
from ramet.options import Location, Marker, Options
from ramet.web.config import EndpointConfig

TEMPLATE_FIELD = "chat_template_kwargs"
MAX_TOKENS_FIELDS = ("max_completion_tokens", "max_tokens")
"""The two names that endpoints have for the length of the longest reply."""
_SET_BY_THE_CALL = ("model", "messages", "tools", "stream", "n")


class SamplingConfig(Options):
    """An endpoint is sent only the keys that are set, so its own defaults apply to the others."""

    temperature: NonNegativeFloat | None = None
    """0 is greedy, for evaluation only. Unset, it is 1, or an endpoint's own default."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability. The trainer uses the same set."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens. The trainer uses the same set."""
    max_completion_tokens: PositiveInt | None = None
    """The longest reply. Unset, a reply may fill `seq_len`."""
    reasoning_effort: str | None = Field(None, min_length=1)
    """Such as `low`. It is sent to an endpoint, or given to the chat template. For training, set it in `[renderer]`."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """More fields of each request to an endpoint. A model that ramet runs takes only `chat_template_kwargs`."""
    send_seed: bool = False
    """Send an endpoint a seed for each call, keyed by the run's. A model that ramet runs is always seeded."""

    @property
    def truncates(self) -> bool:
        return (self.top_p or 1) < 1 or self.top_k is not None

    @property
    def local_temperature(self) -> float:
        """The temperature of a model that ramet runs."""
        return 1.0 if self.temperature is None else self.temperature

    @property
    def template_args(self) -> dict[str, Any]:
        """What these settings give the chat template of a model that ramet runs."""
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return effort | self.extra_body.get(TEMPLATE_FIELD, {})

    def filled_with(self, asked: dict[str, float]) -> Self:
        """Return these settings, with what a call asks for in each key that is not set."""
        unset = [name for name in asked if getattr(self, name) is None and name not in self.extra_body]
        return self.model_copy(update={name: asked[name] for name in unset})

    def refuse_endpoint_fields(self, owner: str) -> None:
        """Raise a `ValueError` for the fields that a model that ramet runs would ignore."""
        fields = [name for name in self.extra_body if name != TEMPLATE_FIELD]
        if fields:
            raise ValueError(
                f"sampling.extra_body of {owner} has {', '.join(fields)}, which only a model at a base_url is sent. "
                "Leave that out, or use sampling.temperature, top_p, top_k and max_completion_tokens."
            )

    @model_validator(mode="after")
    def _extra_body_only_adds(self) -> Self:
        for name in self.extra_body:
            if name in _SET_BY_THE_CALL:
                raise ValueError(f"extra_body cannot hold {name}, which ramet sets for each call.")
            own_key = "max_completion_tokens" if name in MAX_TOKENS_FIELDS else name
            if own_key in type(self).model_fields and getattr(self, own_key) is not None:
                raise ValueError(f"extra_body.{name} and {own_key} set the same thing. Give one of them.")
        if self.send_seed and "seed" in self.extra_body:
            raise ValueError("extra_body.seed and send_seed set the same thing. Give one of them.")
        if not isinstance(self.extra_body.get(TEMPLATE_FIELD, {}), dict):
            raise ValueError(f"extra_body.{TEMPLATE_FIELD} must be a table.")
        return self


MAX_NAME_BYTES = 200
StoppingStrategy = Literal["all_exhausted", "first_exhausted", "all_exhausted_without_replacement"]


class TaskSet(Options):
    idx: list[NonNegativeInt | Annotated[str, Field(pattern=r"^\d*:\d*(:[1-9]\d*)?$")]] = Field(default_factory=list)
    """Indices, and slices such as "10:20"."""
    ids: list[str | int] = Field(default_factory=list)
    """Values of the tasks' `id`."""

    @property
    def slices(self) -> list[slice]:
        return [
            slice(entry, entry + 1)
            if isinstance(entry, int)
            else slice(*(int(n) if n else None for n in entry.split(":")))
            for entry in self.idx
        ]


class SelectConfig(Options):
    """Applied in this order."""

    include: TaskSet | None = None
    """Take only these tasks."""
    exclude: TaskSet | None = None
    """Leave out these tasks."""
    shuffle: bool | None = None
    """`true` shuffles before `skip` and `limit`. Unset, training shuffles the tasks that they chose. `false` never."""
    seed: NonNegativeInt | None = None
    """For the shuffle. Unset, it is the run's seed."""
    skip: NonNegativeInt = 0
    """Leave out this many tasks."""
    limit: PositiveInt | None = None
    """Take at most this many tasks."""

    @property
    def by_id(self) -> bool:
        return any(tasks and tasks.ids for tasks in (self.include, self.exclude))


class PoolConfig(Options):
    threshold: float
    """A task is in the lowest pool whose threshold its last mean reward does not pass, or else in the highest."""
    weight: PositiveFloat
    """Against the largest weight, the chance that a task of this pool is taken when its turn comes."""


class CurriculumConfig(Options):
    pools: dict[str, PoolConfig] = Field(
        min_length=1,
        default_factory=lambda: {
            "hard": PoolConfig(threshold=0.25, weight=0.2),
            "normal": PoolConfig(threshold=0.75, weight=1.0),
            "easy": PoolConfig(threshold=1.0, weight=0.2),
        },
    )
    """Pools of tasks by difficulty, under names of your choice."""


class SourceDefaults(Options):
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    """How the policy samples."""
    select: SelectConfig = Field(default_factory=SelectConfig)
    """Which tasks are played, and in what order."""


class SourceConfig(SourceDefaults):
    name: str = Field(pattern=r"^[\w-]+$")
    """Letters, digits, `_` and `-`. It names the source in flags, metrics and episodes."""
    env: EnvConfig
    """The environment, and its workers."""

    @field_validator("name")
    @classmethod
    def _fits_a_file_name(cls, name: str) -> str:
        if len(name.encode()) > MAX_NAME_BYTES:
            raise ValueError(f"must have at most {MAX_NAME_BYTES} bytes, as it is part of the names of log files.")
        return name


class TrainDefaults(Options):
    group_size: PositiveInt | None = None
    """Unset, it is `orchestrator.group_size`."""
    algo: AlgorithmConfig | None = None
    """Unset, it is `orchestrator.algo`."""
    curriculum: CurriculumConfig | None = None
    """Take tasks more or less often by their last mean reward."""


class TrainSourceConfig(TrainDefaults, SourceConfig):
    select: Annotated[SelectConfig, Marker.FIXED] = Field(default_factory=SelectConfig)
    """Which tasks are played, and in what order."""
    ratio: PositiveFloat | None = None
    """Its share of the groups. Unset, it is 1; but if no source has one, an epoch takes each task once."""

    @model_validator(mode="after")
    def _samples_at_random(self) -> Self:
        if self.sampling.temperature == 0 or self.sampling.top_k == 1:
            raise ValueError("Training needs a temperature above 0 and a top_k above 1: greedy replies are all alike.")
        return self


class EvalSourceConfig(SourceConfig):
    group_size: PositiveInt = 1
    """Episodes per task."""
    allow_overlap: bool = False
    """Let it have tasks that are also trained on."""

    @model_validator(mode="after")
    def _is_held_out_by_default(self) -> Self:
        if builtin := BUILTINS.get(self.env.id or ""):
            unset = {key: value for key, value in builtin.eval_defaults.items() if self.env.args.get(key) is None}
            self.env = self.env.model_copy(update={"args": self.env.args | unset})
        return self


class SourceGroup(SourceDefaults):
    """A key that both a group and its sources have is a default for the sources."""

    source_type: ClassVar[type[SourceConfig]]
    env: SharedEnvConfig = Field(default_factory=SharedEnvConfig)
    """Defaults for each source's `env`."""

    @model_validator(mode="before")
    @classmethod
    def _hand_down_defaults(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("source"), list):
            return data
        defaults = {key: value for key, value in data.items() if key in cls.source_type.model_fields}
        return data | {"source": [_over(defaults, source) for source in data["source"]]}

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        names = Counter(source.name for source in getattr(self, "source", ()))
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(f"Two sources are named {twice[0]!r}. Give each its own name.")
        return self

    @model_serializer(mode="wrap")
    def _leave_defaults_to_the_group(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        """In `config.json`, so that a flag that changes the group's value still reaches the sources."""
        data = dump(self)
        if info.context == "stored":
            for key in [key for key in data if key in self.source_type.model_fields]:
                # Merging cannot take an entry away, so a table that a source has less of stays with the sources.
                if any(_over(data[key], source[key]) != source[key] for source in data["source"]):
                    del data[key]
            data["source"] = [_without(data, source) for source in data["source"]]
        return data


class TrainSources(TrainDefaults, SourceGroup):
    source_type = TrainSourceConfig
    source: list[TrainSourceConfig] = Field(min_length=1)
    """Each is an environment with its own settings."""
    stopping_strategy: StoppingStrategy = "all_exhausted"
    """With a `ratio`: the run ends when the last source has done its epochs, or the first, or each ends by itself."""


class EvalSources(SourceGroup):
    source_type = EvalSourceConfig
    group_size: PositiveInt = 1
    """Episodes per task."""
    allow_overlap: bool = False
    """Let the sources have tasks that are also trained on."""
    source: list[EvalSourceConfig] = Field(min_length=1)
    """Each is an environment, and is scored apart from the others."""


class OnlineEvalConfig(EvalSources):
    interval: PositiveInt = 100
    """Steps between evaluations. There is also one before the first step, and one after the last."""


def _mergeable(default: Any, own: Any) -> bool:
    return isinstance(default, dict) and isinstance(own, dict) and own.get("type") in (None, default.get("type"))


def _over(default: Any, own: Any) -> Any:
    if not _mergeable(default, own):
        return own
    return default | {key: _over(default.get(key), value) for key, value in own.items()}


def _without(default: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without(default[key], value) if _mergeable(default.get(key), value) else value
        for key, value in own.items()
        if key not in default or default[key] != value
    }


class FrozenModelConfig(EndpointConfig):
    """A model that a seat may name: an opponent, a judge, a simulated user. It is never trained."""

    name: Location = Field(min_length=1)
    """A hub id, a folder or a checkpoint; or with `base_url`, its name there."""
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    """How this model samples."""

    @model_validator(mode="after")
    def _a_local_model_ignores_nothing(self) -> Self:
        if not self.base_url:
            self.sampling.refuse_endpoint_fields(f"the model {self.name}")
        return self


class ConcurrencyConfig(Options):
    max_inflight: PositiveInt = 1024
    """The most episodes at a time, over all sources. Below this, the cap follows the KV cache's usage."""
    min_inflight: PositiveInt = 1
    """The cap is never cut below this."""
    initial_inflight: PositiveInt | None = None
    """The cap at the start. Unset, it is `max_inflight`."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if not self.min_inflight <= (self.initial_inflight or self.max_inflight) <= self.max_inflight:
            raise ValueError("min_inflight, initial_inflight and max_inflight must not decrease, in that order.")
        return self


class OrchestratorConfig(Options):
    batch_size: PositiveInt = 128
    """Episodes per step."""
    group_size: PositiveInt = 8
    """Episodes per task."""
    max_off_policy_steps: NonNegativeInt = 8
    """How many updates older than the trained weights a token's sampler may be. 0 is synchronous RL."""
    algo: AlgorithmConfig = Field(default_factory=GRPOConfig)
    """How rewards, or a teacher, become a training signal."""
    concurrency: ConcurrencyConfig = Field(default_factory=ConcurrencyConfig)
    """How many episodes run at a time."""
    tasks_per_minute: PositiveFloat | None = None
    """The most groups that start in a minute."""
    train: TrainSources
    """The sources to train on."""
    eval: OnlineEvalConfig | None = None
    """The sources to evaluate on during the run."""

    @property
    def algorithms(self) -> dict[str, AlgorithmConfig]:
        """By source."""
        return {source.name: source.algo or self.algo for source in self.train.source}

    @property
    def sampled_by_the_policy(self) -> list[TrainSourceConfig]:
        return [own for own in self.train.source if not isinstance(self.algorithms[own.name], SFTDistillationConfig)]

    @property
    def local_teachers(self) -> list[str]:
        return [name for name, teacher in self.teachers.items() if not teacher.base_url]

    @property
    def teachers(self) -> dict[str, TeacherConfig]:
        """By name."""
        taught = (algo for algo in self.algorithms.values() if isinstance(algo, OPDConfig | SFTDistillationConfig))
        return {algo.teacher.name: algo.teacher for algo in taught}

    @model_validator(mode="after")
    def _groups_fill_a_batch(self) -> Self:
        for source in self.train.source:
            size, algo = source.group_size or self.group_size, self.algorithms[source.name]
            if size == 1 and algo.compares_siblings:
                raise ValueError(f"{algo.type} compares the episodes of a group, so group_size must be at least 2.")
            if self.batch_size % size:
                raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of group_size ({size}).")
        return self

    @model_validator(mode="after")
    def _the_policy_ignores_nothing(self) -> Self:
        for source in [*self.train.source, *(self.eval.source if self.eval else [])]:
            source.sampling.refuse_endpoint_fields(f"source {source.name!r}")
        for source in self.train.source:
            for name in source.sampling.template_args:
                raise ValueError(
                    f"Source {source.name!r} sets {name} in its sampling. For training, set renderer.{name}, "
                    "which is saved with the model."
                )
        return self

    @model_validator(mode="after")
    def _teachers_can_teach(self) -> Self:
        for source in self.train.source:
            if not isinstance(algo := self.algorithms[source.name], OPDConfig | SFTDistillationConfig):
                continue
            if algo.teacher != self.teachers[algo.teacher.name]:
                raise ValueError(f"Two sources give the teacher {algo.teacher.name} different settings.")
            plain = source.sampling.local_temperature == 1 and not source.sampling.truncates
            if isinstance(algo, OPDConfig) and algo.teacher.base_url and not plain:
                raise ValueError(
                    "A teacher at a base_url scores at temperature 1 over the whole vocabulary, "
                    f"so source {source.name!r} must sample that way, without top_p or top_k."
                )
        return self
