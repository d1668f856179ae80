"""The root config of each command.

The root config of `ramet eval`.
"""

import os
import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import (
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from ramet.chat.config import RendererConfig
from ramet.checkpoint.config import CheckpointConfig
from ramet.cluster.config import DeploymentConfig, SlurmConfig
from ramet.data.config import DataConfig
from ramet.model.config import ExportConfig, ModelConfig, TrainerModelConfig
from ramet.monitor.config import ReportingConfig
from ramet.options import Marker, Options, with_name_as_typed
from ramet.orchestrate.config import (
    ConcurrencyConfig,
    EvalSources,
    FrozenModelConfig,
    OnlineEvalConfig,
    OrchestratorConfig,
    SamplingConfig,
    SourceConfig,
)
from ramet.redaction import without_secrets
from ramet.rundir.config import RunConfig
from ramet.sample.config import EngineConfig, InferenceConfig
from ramet.train.config import Objective, TrainerConfig, TrainingOptions
from ramet.web.config import EndpointConfig
from ramet.weights.config import WeightBroadcastConfig

MAX_RUN_NAME_BYTES = 240
"""File systems take 255, and a folder gets a longer name while it is being removed."""


class ModelUseConfig(Options):
    """Of a command that loads a model."""

    model: ModelConfig
    """The model to load."""
    renderer: Annotated[RendererConfig, Marker.FIXED] = Field(default_factory=RendererConfig)
    """How messages become tokens, and tokens become replies."""
    inference: EngineConfig = Field(default_factory=EngineConfig)
    """ramet's own sampler."""

    @property
    @abstractmethod
    def context(self) -> int:
        """The longest sequence, in tokens."""

    @model_validator(mode="after")
    def _the_cache_holds_an_episode(self) -> Self:
        if (cache := self.inference.kv_cache_tokens) != "auto" and cache < self.context:
            raise ValueError(f"inference.kv_cache_tokens ({cache}) must hold one episode of seq_len ({self.context}).")
        return self


class CommandConfig(ReportingConfig, ModelUseConfig):
    """Of a command that writes a run directory."""

    output_dir: Path = Path("outputs")
    """The folder that holds run directories."""
    run: RunConfig = Field(default_factory=RunConfig)
    """The run's name."""
    seed: Annotated[NonNegativeInt, Marker.FIXED] = 0
    """Keys all randomness."""
    models: dict[str, FrozenModelConfig] = Field(default_factory=dict)
    """Frozen models, under the names by which seats ask for them."""

    def stored(self) -> dict[str, Any]:
        """Return the content of `config.json`, which has a placeholder for each secret."""
        return without_secrets(self.stored_with_secrets())

    def stored_with_secrets(self) -> dict[str, Any]:
        return self.model_dump(mode="json", context="stored")

    @property
    def was_stored(self) -> bool:
        """Whether this began as a run's `config.json`, which sets keys that no user sets all together."""
        return (
            {"output_dir", "run", "seed", "models", "renderer", "heartbeat"} <= self.model_fields_set
            and {"wandb", "tensorboard", "gauge_interval"} <= self.monitors.model_fields_set
            and {"warn_after", "fail_after", "rank_silence"} <= self.watchdog.model_fields_set
        )

    @property
    @abstractmethod
    def sources(self) -> Sequence[SourceConfig]:
        """Every source that the command plays, for training or for evaluation."""

    @property
    def local_frozen_models(self) -> list[str]:
        return [model.name for model in self.models.values() if not model.base_url]

    @field_validator("run")
    @classmethod
    def _names_a_folder(cls, run: RunConfig, info: ValidationInfo) -> RunConfig:
        """A run that the user has renamed may have any name that its file system allows."""
        if run.name is None:
            return run
        folder = os.path.expanduser(os.path.join(info.data.get("output_dir", ""), run.name))
        if os.sep not in run.name and run.name not in (".", "..") and os.path.isfile(os.path.join(folder, "run.json")):
            return run
        size = len(run.name.encode(errors="replace"))
        if size > MAX_RUN_NAME_BYTES:
            raise ValueError(
                f"run.name must have at most {MAX_RUN_NAME_BYTES} bytes, as it names a folder. It has {size}."
            )
        if not re.fullmatch(r"\w[\w.=+@-]*", run.name):
            raise ValueError(
                f"run.name must start with a letter or a digit, and have only those and _ . = + @ -, not {run.name!r}."
            )
        return run


class TrainingConfig(CommandConfig):
    objective: ClassVar[Objective]
    max_steps: PositiveInt | None = None
    """The run ends at this step, or after `epochs`."""
    epochs: PositiveInt | None = None
    """Passes over the data. Unset, it is 1 without `max_steps`, and has no limit with it."""
    deployment: DeploymentConfig = Field(default_factory=DeploymentConfig)
    """The devices and nodes of the trainer and the engines."""
    inference: InferenceConfig = Field(default_factory=InferenceConfig)
    """The engines that sample."""
    weight_broadcast: WeightBroadcastConfig = Field(default_factory=WeightBroadcastConfig)
    """How the engines get new weights."""
    slurm: SlurmConfig | None = None
    """Submit the run as a job."""
    ckpt: CheckpointConfig = Field(default_factory=CheckpointConfig)
    """When checkpoints are written, and which are kept."""
    export: ExportConfig = Field(default_factory=ExportConfig)
    """The final model, in `model/`."""

    @property
    def epoch_limit(self) -> int | None:
        return self.epochs or (None if self.max_steps else 1)

    @property
    def samples(self) -> bool:
        """Whether the run has a sampler at work."""
        return self.objective == "rl" or bool(self.samplings)

    @property
    def has_engines(self) -> bool:
        """Whether other processes sample."""
        return bool(self.deployment.num_infer_devices or self.inference.base_urls)

    @property
    def needs_sampling_mask(self) -> bool:
        return False

    @property
    def live_versions(self) -> int:
        """How many versions the requests in flight may have begun on, and one for an update under way."""
        return 2

    @property
    @abstractmethod
    def samplings(self) -> list[SamplingConfig]:
        """Of every source that the policy plays."""

    @property
    @abstractmethod
    def training(self) -> TrainingOptions: ...

    @property
    @abstractmethod
    def training_model(self) -> TrainerModelConfig: ...


class RLConfig(TrainingConfig):
    objective = "rl"
    seq_len: int = Field(2048, ge=2)
    """The longest context of an episode, in tokens."""
    deterministic: bool = False
    """The same seed gives the same weights, bit for bit. Needs `orchestrator.max_off_policy_steps = 0`."""
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    """The loss, the optimizer, and how the model is trained."""
    orchestrator: OrchestratorConfig
    """What is played, and how episodes become batches."""

    @property
    def context(self) -> int:
        return self.seq_len

    @property
    def sources(self) -> Sequence[SourceConfig]:
        return [*self.orchestrator.train.source, *(self.orchestrator.eval.source if self.orchestrator.eval else [])]

    @property
    def needs_sampling_mask(self) -> bool:
        return any(source.sampling.truncates for source in self.orchestrator.sampled_by_the_policy)

    @property
    def live_versions(self) -> int:
        return self.orchestrator.max_off_policy_steps + 2

    @property
    def samplings(self) -> list[SamplingConfig]:
        held_out = self.orchestrator.eval.source if self.orchestrator.eval else []
        return [source.sampling for source in [*self.orchestrator.sampled_by_the_policy, *held_out]]

    @property
    def training(self) -> TrainingOptions:
        return self.trainer

    @property
    def training_model(self) -> TrainerModelConfig:
        return self.trainer.model

    @model_validator(mode="after")
    def _lockstep_is_synchronous(self) -> Self:
        if self.deterministic and self.orchestrator.max_off_policy_steps:
            raise ValueError("deterministic = true needs orchestrator.max_off_policy_steps = 0.")
        if self.deterministic and self.has_engines:
            raise ValueError("deterministic = true needs the sampler on the trainer's device, and no other engine.")
        if self.deterministic and self.orchestrator.tasks_per_minute:
            raise ValueError("deterministic = true cannot go with tasks_per_minute, which lets the clock form batches.")
        return self


class SFTModelConfig(TrainerModelConfig, ModelConfig):
    pass


class ValidationConfig(Options):
    interval: PositiveInt = 100
    """Steps between validations. There is also one before the first step, and one after the last."""
    data: DataConfig
    """Reads rows as `[data]` does, unless it says otherwise. Of a folder or a hub dataset, it is the held-out split."""
    allow_overlap: bool = False
    """Accept validation rows that are training rows too."""


class SFTConfig(TrainingOptions, TrainingConfig):
    objective = "sft"
    model: SFTModelConfig
    """The model to load, and how it is trained."""
    data: DataConfig
    """The examples to train on."""
    val: ValidationConfig | None = None
    """Measure the loss on held-out examples."""
    eval: OnlineEvalConfig | None = None
    """Play environments with the model as it trains."""
    _default_context: int = PrivateAttr(2048)

    @property
    def context(self) -> int:
        """Without `data.seq_len` this bounds only the episodes of `[eval]`, since rows are then trained whole."""
        return self.data.seq_len or self._default_context

    @property
    def sources(self) -> Sequence[SourceConfig]:
        return self.eval.source if self.eval else []

    def fit_context_to(self, model_limit: int | None) -> None:
        """Lower the default context for a model that takes fewer tokens."""
        self._default_context = min(self._default_context, model_limit or self._default_context)

    @property
    def samplings(self) -> list[SamplingConfig]:
        return [source.sampling for source in self.eval.source] if self.eval else []

    @property
    def training(self) -> TrainingOptions:
        return self

    @property
    def training_model(self) -> TrainerModelConfig:
        return self.model.with_trained_router()

    @model_validator(mode="after")
    def _the_policy_is_no_endpoint(self) -> Self:
        for source in self.eval.source if self.eval else ():
            source.sampling.refuse_endpoint_fields(f"source {source.name!r}")
        return self

    @model_validator(mode="before")
    @classmethod
    def _validation_reads_as_training_does(cls, config: Any) -> Any:
        if not isinstance(config, dict) or not isinstance(own := (config.get("val") or {}).get("data"), dict):
            return config
        shared = {"columns", "loss_mask", "seq_len", "batch_size", "drop_invalid_rows"}
        if "splits" in own and "name" not in own:
            shared |= {"name", "revision", "subsets", "files", "reader"}
        defaults = {key: value for key, value in (config.get("data") or {}).items() if key in shared}
        return config | {"val": config["val"] | {"data": defaults | own}}


class EvalConfig(EvalSources, CommandConfig):
    client: EndpointConfig = Field(default_factory=EndpointConfig)
    """With a `base_url`, the model is asked there and not loaded here."""
    seq_len: int = Field(2048, ge=2)
    """The longest context of an episode, in tokens, for a model that is loaded here."""
    concurrency: ConcurrencyConfig = Field(default_factory=ConcurrencyConfig)
    """How many episodes run at a time."""
    tasks_per_minute: PositiveFloat | None = None
    """The most groups that start in a minute."""

    @property
    def context(self) -> int:
        return self.seq_len

    @property
    def sources(self) -> Sequence[SourceConfig]:
        return self.source

    @model_validator(mode="before")
    @classmethod
    def _a_name_at_an_endpoint_is_no_path(cls, config: Any) -> Any:
        match config:
            case {"client": {"base_url": str()}, "model": model}:
                return config | {"model": with_name_as_typed(model)}
        return config

    @model_validator(mode="after")
    def _the_model_ignores_nothing(self) -> Self:
        if self.client.base_url and (self.renderer.args or self.renderer.chat_template):
            raise ValueError(
                "An endpoint applies its own chat template, so leave out [renderer]. "
                "To send it template arguments, set sampling.extra_body.chat_template_kwargs."
            )
        if not self.client.base_url:
            for source in self.source:
                source.sampling.refuse_endpoint_fields(f"source {source.name!r}")
        return self
