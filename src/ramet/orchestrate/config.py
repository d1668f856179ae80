"""The `orchestrator` table of an RL config, and the tables inside it that SFT and evaluation configs use too.

The classes go from the innermost table to the outermost:

- `SamplingConfig` says how a model samples.
- `SourceConfig` describes a *source*: an environment, together with its settings.
- `TrainSources` and `EvalSources` each hold a list of sources, and keys that are defaults for those sources.
- `OrchestratorConfig` holds the sources of an RL run, its algorithm and its batch sizes.

The docstring of each field is shown by `--help` and in docs/config-reference.md.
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
"""The field of a chat request that holds arguments for the chat template."""
MAX_TOKENS_FIELDS = ("max_completion_tokens", "max_tokens")
"""Endpoints use either of these two names for the limit on a reply's length."""
_RESERVED_REQUEST_FIELDS = ("model", "messages", "tools", "stream", "n")

MAX_NAME_BYTES = 200

StoppingStrategy = Literal["all_exhausted", "first_exhausted", "all_exhausted_without_replacement"]


class SamplingConfig(Options):
    """How a model samples. An endpoint is sent only the keys that are set, so its own defaults apply to the others."""

    temperature: NonNegativeFloat | None = None
    """The sampling temperature. 0 is greedy, and is for evaluation only. If unset, it is 1 or an endpoint's default."""
    top_p: float | None = Field(None, gt=0, le=1)
    """Sample from the likeliest tokens that hold this much probability. The trainer uses the same set of tokens."""
    top_k: PositiveInt | None = None
    """Sample from this many of the likeliest tokens. The trainer uses the same set of tokens."""
    max_completion_tokens: PositiveInt | None = None
    """The most tokens in one reply. If unset, a reply may fill `seq_len`."""
    reasoning_effort: str | None = Field(None, min_length=1)
    """A value such as `low`, for the endpoint or the chat template. For training, set it in `[renderer]` instead."""
    extra_body: dict[str, Any] = Field(default_factory=dict)
    """More fields for each request to an endpoint. A model that ramet runs takes only `chat_template_kwargs`."""
    send_seed: bool = False
    """Send an endpoint a seed for each call, derived from the run's seed. A model that ramet runs is always seeded."""

    @property
    def truncates(self) -> bool:
        """Whether top-p or top-k keeps some tokens from being sampled."""
        return (self.top_p or 1) < 1 or self.top_k is not None

    @property
    def local_temperature(self) -> float:
        """The temperature for a model that ramet runs, as opposed to one at an endpoint."""
        return 1.0 if self.temperature is None else self.temperature

    @property
    def template_args(self) -> dict[str, Any]:
        """The arguments that these settings pass to the chat template of a model that ramet runs."""
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return effort | self.extra_body.get(TEMPLATE_FIELD, {})

    def with_defaults(self, defaults: dict[str, float]) -> Self:
        """Return a copy in which the keys that the config leaves unset take their values from `defaults`."""
        unset = [name for name in defaults if getattr(self, name) is None and name not in self.extra_body]
        return self.model_copy(update={name: defaults[name] for name in unset})

    def refuse_endpoint_fields(self, owner: str) -> None:
        """Raise a `ValueError` if `extra_body` has fields that a model that ramet runs would ignore.

        `owner` says in the message whose settings these are.
        """
        fields = [name for name in self.extra_body if name != TEMPLATE_FIELD]
        if fields:
            raise ValueError(
                f"sampling.extra_body of {owner} has {', '.join(fields)}, which only a model at a base_url is sent. "
                "Leave that out, or use sampling.temperature, top_p, top_k and max_completion_tokens."
            )

    @model_validator(mode="after")
    def _check_extra_body(self) -> Self:
        """Refuse a field of `extra_body` that would replace one which ramet or another key sets."""
        for name in self.extra_body:
            if name in _RESERVED_REQUEST_FIELDS:
                raise ValueError(f"extra_body cannot hold {name}, which ramet sets for each call.")
            key = "max_completion_tokens" if name in MAX_TOKENS_FIELDS else name
            if key in type(self).model_fields and getattr(self, key) is not None:
                raise ValueError(f"extra_body.{name} and {key} set the same thing. Give one of them.")
        if self.send_seed and "seed" in self.extra_body:
            raise ValueError("extra_body.seed and send_seed set the same thing. Give one of them.")
        if not isinstance(self.extra_body.get(TEMPLATE_FIELD, {}), dict):
            raise ValueError(f"extra_body.{TEMPLATE_FIELD} must be a table.")
        return self


class FrozenModelConfig(EndpointConfig):
    """A model that a rollout may call and that is never trained, such as an opponent, a judge or a simulated user."""

    name: Location = Field(min_length=1)
    """A hub id, a folder or a checkpoint. With `base_url`, it is the model's name at that endpoint."""
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    """How this model samples."""

    @model_validator(mode="after")
    def _check_local_sampling(self) -> Self:
        if not self.base_url:
            self.sampling.refuse_endpoint_fields(f"the model {self.name}")
        return self


class TaskSet(Options):
    """Some of an environment's tasks, named by index or by id."""

    idx: list[NonNegativeInt | Annotated[str, Field(pattern=r"^\d*:\d*(:[1-9]\d*)?$")]] = Field(default_factory=list)
    """The indices of tasks, and slices of indices such as "10:20"."""
    ids: list[str | int] = Field(default_factory=list)
    """The values of the tasks' `id` field."""

    @property
    def slices(self) -> list[slice]:
        """Each entry of `idx` as a slice."""
        slices = []
        for entry in self.idx:
            if isinstance(entry, int):
                slices.append(slice(entry, entry + 1))
            else:
                bounds: list[Any] = [int(part) if part else None for part in entry.split(":")]
                slices.append(slice(*bounds))
        return slices


class SelectConfig(Options):
    """Which of an environment's tasks a source takes. The keys are applied in the order in which they are listed."""

    include: TaskSet | None = None
    """Take only these tasks."""
    exclude: TaskSet | None = None
    """Leave out these tasks."""
    shuffle: bool | None = None
    """`true` shuffles before `skip` and `limit`, and `false` never shuffles. If unset, training shuffles after them."""
    seed: NonNegativeInt | None = None
    """The seed of the shuffle. If unset, it is the run's seed."""
    skip: NonNegativeInt = 0
    """Leave out this many tasks at the start."""
    limit: PositiveInt | None = None
    """Take at most this many tasks."""

    @property
    def by_id(self) -> bool:
        """Whether tasks are selected by id, in which case the ids of all tasks have to be read."""
        return any(task_set and task_set.ids for task_set in (self.include, self.exclude))


class PoolConfig(Options):
    """One level of difficulty in a curriculum."""

    threshold: float
    """A task is in the lowest pool whose threshold its last mean reward does not exceed, or else in the highest."""
    weight: PositiveFloat
    """When its turn comes, a task of this pool is taken with a chance of this weight divided by the largest weight."""


class CurriculumConfig(Options):
    """A curriculum, which takes a task more or less often depending on its last mean reward."""

    pools: dict[str, PoolConfig] = Field(
        min_length=1,
        default_factory=lambda: {
            "hard": PoolConfig(threshold=0.25, weight=0.2),
            "normal": PoolConfig(threshold=0.75, weight=1.0),
            "easy": PoolConfig(threshold=1.0, weight=0.2),
        },
    )
    """The pools that tasks are sorted into by difficulty, under names of your choice."""


class SourceDefaults(Options):
    """The keys that both a source and a list of sources have."""

    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    """How the policy samples."""
    select: SelectConfig = Field(default_factory=SelectConfig)
    """Which of the environment's tasks are used, and in what order."""


class SourceConfig(SourceDefaults):
    """A source of tasks: an environment, together with its settings."""

    name: str = Field(pattern=r"^[\w-]+$")
    """The source's name in flags, metrics and episodes. It may contain letters, digits, `_` and `-`."""
    env: EnvConfig
    """The environment, and the settings of its workers."""

    @field_validator("name")
    @classmethod
    def _check_name_length(cls, name: str) -> str:
        if len(name.encode()) > MAX_NAME_BYTES:
            raise ValueError(f"must have at most {MAX_NAME_BYTES} bytes, as it is part of the names of log files.")
        return name


class TrainDefaults(Options):
    """The keys that both a training source and the list of training sources have."""

    group_size: PositiveInt | None = None
    """The number of episodes for each task. If unset, it is `orchestrator.group_size`."""
    algo: AlgorithmConfig | None = None
    """How rewards, or a teacher, become a training signal. If unset, it is `orchestrator.algo`."""
    curriculum: CurriculumConfig | None = None
    """Take a task more or less often depending on its last mean reward."""


class TrainSourceConfig(TrainDefaults, SourceConfig):
    """A source to train on."""

    # A checkpoint stores a position among the selected tasks, so the selection cannot change on resume.
    select: Annotated[SelectConfig, Marker.FIXED] = Field(default_factory=SelectConfig)
    """Which of the environment's tasks are used, and in what order."""
    ratio: PositiveFloat | None = None
    """This source's relative share of the groups, by default 1. If no source sets it, an epoch takes each task once."""

    @model_validator(mode="after")
    def _refuse_greedy_sampling(self) -> Self:
        if self.sampling.temperature == 0 or self.sampling.top_k == 1:
            raise ValueError("Training needs a temperature above 0 and a top_k above 1: greedy replies are all alike.")
        return self


class EvalSourceConfig(SourceConfig):
    """A source to evaluate on."""

    group_size: PositiveInt = 1
    """The number of episodes for each task."""
    allow_overlap: bool = False
    """Allow this source to have tasks that are also trained on."""

    @model_validator(mode="after")
    def _default_to_held_out_tasks(self) -> Self:
        """Give a built-in environment the arguments that select its held-out tasks, where the config sets no others."""
        builtin = BUILTINS.get(self.env.id or "")
        if builtin:
            defaults = {key: value for key, value in builtin.eval_defaults.items() if self.env.args.get(key) is None}
            self.env = self.env.model_copy(update={"args": self.env.args | defaults})
        return self


class SourceList(SourceDefaults):
    """A table with a list of sources under `source`. A key that its sources also have is a default for them."""

    source_type: ClassVar[type[SourceConfig]]
    env: SharedEnvConfig = Field(default_factory=SharedEnvConfig)
    """The defaults for each source's `env`."""

    @model_validator(mode="before")
    @classmethod
    def _apply_defaults_to_sources(cls, data: Any) -> Any:
        if not isinstance(data, dict) or not isinstance(data.get("source"), list):
            return data
        defaults = {key: value for key, value in data.items() if key in cls.source_type.model_fields}
        return data | {"source": [_apply_defaults(defaults, source) for source in data["source"]]}

    @model_validator(mode="after")
    def _check_unique_names(self) -> Self:
        names = Counter(source.name for source in getattr(self, "source", ()))
        for name, count in names.items():
            if count > 1:
                raise ValueError(f"Two sources are named {name!r}. Give each its own name.")
        return self

    @model_serializer(mode="wrap")
    def _store_defaults_once(self, dump: SerializerFunctionWrapHandler, info: SerializationInfo) -> Any:
        """Leave the defaults out of each source when the config is stored as `config.json`.

        A flag that changes a default on resume then still reaches the sources.
        """
        data = dump(self)
        if info.context != "stored":
            return data
        default_keys = [key for key in data if key in self.source_type.model_fields]
        for key in default_keys:
            # Applying defaults can only add entries. So if a source lacks an entry of the default, the default is
            # dropped, and each source stores its own whole table.
            if any(_apply_defaults(data[key], source[key]) != source[key] for source in data["source"]):
                del data[key]
        data["source"] = [_remove_defaults(data, source) for source in data["source"]]
        return data


class TrainSources(TrainDefaults, SourceList):
    """The sources to train on, with their defaults."""

    source_type = TrainSourceConfig
    source: list[TrainSourceConfig] = Field(min_length=1)
    """The sources. Each is an environment with its own settings."""
    stopping_strategy: StoppingStrategy = "all_exhausted"
    """Which sources must finish their epochs for the run to end, and whether the others start over until then."""


class EvalSources(SourceList):
    """The sources to evaluate on, with their defaults."""

    source_type = EvalSourceConfig
    group_size: PositiveInt = 1
    """The number of episodes for each task."""
    allow_overlap: bool = False
    """Allow the sources to have tasks that are also trained on."""
    source: list[EvalSourceConfig] = Field(min_length=1)
    """The sources. Each is an environment with its own settings, and is scored separately."""


class OnlineEvalConfig(EvalSources):
    """The evaluations that run during training."""

    interval: PositiveInt = 100
    """The number of steps between evaluations. There is also one before the first step, and one after the last."""


class ConcurrencyConfig(Options):
    """How many episodes may run at a time. ramet adjusts that cap to the sampler's load, within these limits."""

    max_inflight: PositiveInt = 1024
    """The most episodes that run at a time, over all sources. Below this, the cap follows the KV cache's usage."""
    min_inflight: PositiveInt = 1
    """The cap on running episodes is never cut below this."""
    initial_inflight: PositiveInt | None = None
    """The cap on running episodes at the start. If unset, it is `max_inflight`."""

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        initial = self.initial_inflight or self.max_inflight
        if not self.min_inflight <= initial <= self.max_inflight:
            raise ValueError("min_inflight, initial_inflight and max_inflight must not decrease, in that order.")
        return self


class OrchestratorConfig(Options):
    """Which episodes an RL run samples, and how they become the batches of its steps."""

    batch_size: PositiveInt = 128
    """The number of episodes in each step."""
    group_size: PositiveInt = 8
    """The number of episodes for each task."""
    max_off_policy_steps: NonNegativeInt = 8
    """How many updates older than the trained weights the weights that sampled a token may be. 0 is synchronous RL."""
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
        """The algorithm of each training source, by the source's name."""
        return {source.name: source.algo or self.algo for source in self.train.source}

    @property
    def sampled_by_the_policy(self) -> list[TrainSourceConfig]:
        """The training sources whose episodes the policy samples. Under the `sft` algorithm, a teacher does instead."""
        algorithms = self.algorithms
        return [
            source for source in self.train.source if not isinstance(algorithms[source.name], SFTDistillationConfig)
        ]

    @property
    def teachers(self) -> dict[str, TeacherConfig]:
        """The teachers of all the training sources, by the teacher's name."""
        teachers = {}
        for algo in self.algorithms.values():
            if isinstance(algo, OPDConfig | SFTDistillationConfig):
                teachers[algo.teacher.name] = algo.teacher
        return teachers

    @property
    def local_teachers(self) -> list[str]:
        """The names of the teachers that ramet loads itself, as opposed to those on a server."""
        return [name for name, teacher in self.teachers.items() if not teacher.base_url]

    @model_validator(mode="after")
    def _check_group_sizes(self) -> Self:
        for source in self.train.source:
            group_size = source.group_size or self.group_size
            algo = self.algorithms[source.name]
            if group_size == 1 and algo.compares_siblings:
                raise ValueError(f"{algo.type} compares the episodes of a group, so group_size must be at least 2.")
            if self.batch_size % group_size:
                raise ValueError(f"batch_size ({self.batch_size}) must be a multiple of group_size ({group_size}).")
        return self

    @model_validator(mode="after")
    def _check_policy_sampling(self) -> Self:
        """Refuse sampling settings that the policy would ignore, or that would not be saved with the trained model."""
        eval_sources = self.eval.source if self.eval else []
        for source in [*self.train.source, *eval_sources]:
            source.sampling.refuse_endpoint_fields(f"source {source.name!r}")
        for source in self.train.source:
            if source.sampling.template_args:
                name = next(iter(source.sampling.template_args))
                raise ValueError(
                    f"Source {source.name!r} sets {name} in its sampling. For training, set renderer.{name}, "
                    "which is saved with the model."
                )
        return self

    @model_validator(mode="after")
    def _check_teachers(self) -> Self:
        for source in self.train.source:
            algo = self.algorithms[source.name]
            if not isinstance(algo, OPDConfig | SFTDistillationConfig):
                continue
            if algo.teacher != self.teachers[algo.teacher.name]:
                raise ValueError(f"Two sources give the teacher {algo.teacher.name} different settings.")
            samples_plainly = source.sampling.local_temperature == 1 and not source.sampling.truncates
            if isinstance(algo, OPDConfig) and algo.teacher.base_url and not samples_plainly:
                raise ValueError(
                    "A teacher at a base_url scores at temperature 1 over the whole vocabulary, "
                    f"so source {source.name!r} must sample that way, without top_p or top_k."
                )
        return self


def _can_merge(default: Any, value: Any) -> bool:
    """Return whether both are tables, and `value` does not choose another `type` than the default has."""
    if not (isinstance(default, dict) and isinstance(value, dict)):
        return False
    return value.get("type") in (None, default.get("type"))


def _apply_defaults(default: Any, value: Any) -> Any:
    """Return `value` with the entries that it lacks filled in from `default`, in nested tables too."""
    if not _can_merge(default, value):
        return value
    return default | {key: _apply_defaults(default.get(key), entry) for key, entry in value.items()}


def _remove_defaults(defaults: dict[str, Any], table: dict[str, Any]) -> dict[str, Any]:
    """Return the entries of `table` that differ from `defaults`. This is the inverse of `_apply_defaults`."""
    differences = {}
    for key, value in table.items():
        if key in defaults and defaults[key] == value:
            continue
        if _can_merge(defaults.get(key), value):
            differences[key] = _remove_defaults(defaults[key], value)
        else:
            differences[key] = value
    return differences
