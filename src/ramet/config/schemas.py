"""The root schema of each config: those of `ramet rl`, `ramet sft` and `ramet eval`, and that of a session.

Each package declares its own table of options in its `config.py`. This module puts the tables together, and checks
the rules that span several of them. A command's config also says which session the command runs on.
"""

import os
import re
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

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
from ramet.monitor.config import ReportingConfig, WatchdogConfig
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
from ramet.train.config import TrainerConfig, TrainingOptions
from ramet.web.config import EndpointConfig
from ramet.weights.config import WeightBroadcastConfig

DEFAULT_SEQ_LEN = 2048
RL_OPTIMIZER_DEFAULTS = {"lr": 1e-6, "weight_decay": 0.0}
SFT_OPTIMIZER_DEFAULTS = {"lr": 2e-5, "weight_decay": 0.01}
MAX_RUN_NAME_BYTES = 240
"""File systems allow names of 255 bytes, and a folder gets a longer name while it is being removed."""


class ModelUseConfig(Options):
    """The options that every config which loads a model has."""

    model: ModelConfig
    """The model to load."""
    renderer: Annotated[RendererConfig, Marker.FIXED] = Field(default_factory=RendererConfig)
    """How messages become tokens, and tokens become replies."""
    inference: EngineConfig = Field(default_factory=EngineConfig)
    """The settings of ramet's own sampler."""

    @property
    @abstractmethod
    def context(self) -> int:
        """The longest sequence, in tokens."""

    @model_validator(mode="after")
    def _the_cache_holds_an_episode(self) -> Self:
        cache = self.inference.kv_cache_tokens
        if cache != "auto" and cache < self.context:
            raise ValueError(f"inference.kv_cache_tokens ({cache}) must hold one episode of seq_len ({self.context}).")
        return self


class SessionWatchdogConfig(Options):
    rank_silence: float = Field(WatchdogConfig.model_fields["rank_silence"].default, ge=3)
    """A trainer rank counts as dead after this many seconds without a sign of life."""


class SessionConfig(ModelUseConfig):
    """The config of a `Session`. It has the keys of an RL config that describe the model and where it runs."""

    seed: NonNegativeInt = 0
    """The seed of a new adapter's values, and of sampling where a call gives no seed."""
    seq_len: int | None = Field(None, ge=2)
    """The most tokens in a prompt and its reply together. Unset, it is 2048, or the model's limit if that is lower."""
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    """The optimizer, and how the model is trained."""
    deployment: DeploymentConfig = Field(default_factory=DeploymentConfig)
    """The devices and nodes of the trainer and the engines."""
    inference: InferenceConfig = Field(default_factory=InferenceConfig)
    """The engines that sample."""
    weight_broadcast: WeightBroadcastConfig = Field(default_factory=WeightBroadcastConfig)
    """How the engines get new weights."""
    export: ExportConfig = Field(default_factory=ExportConfig)
    """How `export` writes the model."""
    watchdog: SessionWatchdogConfig = Field(default_factory=SessionWatchdogConfig)
    """When a silent process counts as dead."""
    return_sampling_masks: bool = False
    """Engines in other processes say which tokens top-p and top-k allowed. Training on such replies needs that."""
    max_off_policy_steps: NonNegativeInt = 0
    """How many updates a request may stay in flight for. Under LoRA, engines keep the adapters of that many."""
    train_template_tokens: bool = True
    """Whether `lora.trainable_token_indices = "auto"` trains the chat template's tokens that the model never learnt."""

    @property
    def context(self) -> int:
        return self.seq_len or DEFAULT_SEQ_LEN

    @property
    def has_engines(self) -> bool:
        """Whether other processes do the sampling."""
        return bool(self.deployment.num_infer_devices or self.inference.base_urls)

    @property
    def is_one_process(self) -> bool:
        return self.deployment.ranks == 1 and not self.has_engines

    @property
    def live_versions(self) -> int:
        """The number of versions that requests in flight may have begun on, and one more for an update under way."""
        return self.max_off_policy_steps + 2

    def fitted_to(self, model_limit: int | None) -> Self:
        """Return this config with the default `seq_len` lowered, for a model that takes fewer tokens."""
        if self.seq_len or not model_limit:
            return self
        return self.model_copy(update={"seq_len": min(DEFAULT_SEQ_LEN, model_limit)})

    @model_validator(mode="after")
    def _the_caller_chooses_loss_and_rate(self) -> Self:
        if "loss" in self.trainer.model_fields_set:
            raise ValueError("A session has no trainer.loss. Pass loss=ramet.TokenLoss({...}) to forward_backward.")
        if "scheduler" in self.trainer.model_fields_set:
            raise ValueError("A session has no trainer.scheduler. Pass each step's learning rate to optim_step.")
        self.trainer.optim = self.trainer.optim.with_defaults(**RL_OPTIMIZER_DEFAULTS)
        return self


def frozen_session_config(
    config: ModelUseConfig, name: str, renderer: RendererConfig, micro_batch_tokens: int | Literal["auto"] = "auto"
) -> SessionConfig:
    """Return the config of a frozen model that runs in a command's own process, with that command's limits."""
    return SessionConfig.model_construct(
        model=ModelConfig.model_construct(name=name),
        renderer=renderer,
        seq_len=config.context,
        trainer=TrainerConfig(micro_batch_tokens=micro_batch_tokens),
        inference=InferenceConfig(kv_cache_tokens=config.inference.kv_cache_tokens),
    )


class CommandConfig(ReportingConfig, ModelUseConfig):
    """The options that every command which writes a run directory has."""

    output_dir: Path = Path("outputs")
    """The folder that holds run directories."""
    run: RunConfig = Field(default_factory=RunConfig)
    """The run's name."""
    seed: Annotated[NonNegativeInt, Marker.FIXED] = 0
    """The seed that all randomness in the run follows from."""
    models: dict[str, FrozenModelConfig] = Field(default_factory=dict)
    """Frozen models, under the names by which seats ask for them."""

    def stored(self) -> dict[str, Any]:
        """Return the content of `config.json`, which has a placeholder for each secret."""
        return without_secrets(self.stored_with_secrets())

    def stored_with_secrets(self) -> dict[str, Any]:
        return self.model_dump(mode="json", context="stored")

    @property
    def was_stored(self) -> bool:
        """Whether this was loaded from a run's `config.json`. That sets many keys which no user sets all together."""
        return (
            {"output_dir", "run", "seed", "models", "renderer", "heartbeat"} <= self.model_fields_set
            and {"wandb", "tensorboard", "gauge_interval"} <= self.monitors.model_fields_set
            and {"warn_after", "fail_after", "rank_silence"} <= self.watchdog.model_fields_set
        )

    @property
    @abstractmethod
    def sources(self) -> Sequence[SourceConfig]:
        """Every source that the command runs, for training or for evaluation."""

    @property
    def local_frozen_models(self) -> list[str]:
        return [model.name for model in self.models.values() if not model.base_url]

    @field_validator("run")
    @classmethod
    def _names_a_folder(cls, run: RunConfig, info: ValidationInfo) -> RunConfig:
        """Refuse a name that is not safe as a folder's. A run that exists may keep any name that it was given."""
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
    """The options that RL and SFT share."""

    command: ClassVar[str]
    max_steps: PositiveInt | None = None
    """The run ends at this step, or after `epochs`."""
    epochs: PositiveInt | None = None
    """The number of passes over the data. Unset, it is 1 without `max_steps`, and has no limit with it."""
    deployment: DeploymentConfig = Field(default_factory=DeploymentConfig)
    """The devices and nodes of the trainer and the engines."""
    inference: InferenceConfig = Field(default_factory=InferenceConfig)
    """The engines that sample."""
    weight_broadcast: WeightBroadcastConfig = Field(default_factory=WeightBroadcastConfig)
    """How the engines get new weights."""
    slurm: SlurmConfig | None = None
    """Submit the run as a Slurm job."""
    ckpt: CheckpointConfig = Field(default_factory=CheckpointConfig)
    """When checkpoints are written, and which are kept."""
    export: ExportConfig = Field(default_factory=ExportConfig)
    """How the final model is written to `model/`."""

    @property
    def epoch_limit(self) -> int | None:
        return self.epochs or (None if self.max_steps else 1)

    @property
    def samples(self) -> bool:
        """Whether the run samples at all. SFT does so only to evaluate."""
        return bool(self.sources)

    @property
    def has_engines(self) -> bool:
        """Whether other processes do the sampling."""
        return self.session_config().has_engines

    @property
    @abstractmethod
    def samplings(self) -> list[SamplingConfig]:
        """The sampling settings of every source that the policy samples for."""

    @property
    @abstractmethod
    def training(self) -> TrainingOptions:
        """The optimizer, the schedule and the micro-batch size, wherever this kind of config keeps them."""

    @property
    @abstractmethod
    def training_model(self) -> TrainerModelConfig:
        """How the model is trained, wherever this kind of config keeps that."""

    @abstractmethod
    def session_config(self) -> SessionConfig:
        """Return the config of the run's session. Each `auto` that depends on the kind of run is resolved in it."""

    def _session_config(self, optimizer_defaults: dict[str, float], **options: Any) -> SessionConfig:
        # Every part has been validated already, as a part of this config.
        trainer = TrainerConfig.model_construct(
            micro_batch_tokens=self.training.micro_batch_tokens,
            optim=self.training.optim.with_defaults(**optimizer_defaults),
            model=self.training_model,
        )
        return SessionConfig.model_construct(
            model=self.model,
            renderer=self.renderer,
            seed=self.seed,
            seq_len=self.context,
            trainer=trainer,
            deployment=self.deployment,
            inference=self.inference,
            weight_broadcast=self.weight_broadcast,
            export=self.export,
            watchdog=SessionWatchdogConfig(rank_silence=self.watchdog.rank_silence),
            **options,
        )


class RLConfig(TrainingConfig):
    """The config of `ramet rl`."""

    command = "rl"
    seq_len: int = Field(DEFAULT_SEQ_LEN, ge=2)
    """The longest context of an episode, in tokens."""
    deterministic: bool = False
    """The same seed gives the same weights, bit for bit. Needs `orchestrator.max_off_policy_steps = 0`."""
    trainer: TrainerConfig = Field(default_factory=TrainerConfig)
    """The loss, the optimizer, and how the model is trained."""
    orchestrator: OrchestratorConfig
    """The environments to train on, and how their episodes become batches."""

    @property
    def context(self) -> int:
        return self.seq_len

    @property
    def sources(self) -> Sequence[SourceConfig]:
        return [*self.orchestrator.train.source, *self._eval_sources]

    @property
    def _eval_sources(self) -> Sequence[SourceConfig]:
        return self.orchestrator.eval.source if self.orchestrator.eval else []

    @property
    def samplings(self) -> list[SamplingConfig]:
        return [source.sampling for source in [*self.orchestrator.sampled_by_the_policy, *self._eval_sources]]

    @property
    def training(self) -> TrainingOptions:
        return self.trainer

    @property
    def training_model(self) -> TrainerModelConfig:
        return self.trainer.model

    def session_config(self) -> SessionConfig:
        return self._session_config(
            RL_OPTIMIZER_DEFAULTS,
            return_sampling_masks=any(source.sampling.truncates for source in self.orchestrator.sampled_by_the_policy),
            max_off_policy_steps=self.orchestrator.max_off_policy_steps,
            # vLLM cannot load an adapter with token rows, and RL has no target that asks for a new token.
            train_template_tokens=self.inference.vllm is None,
        )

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
    """SFT's `[model]` table, which names the model and also says how it is trained."""


class ValidationConfig(Options):
    """SFT's `[val]` table."""

    interval: PositiveInt = 100
    """The number of steps between validations. There is also one before the first step, and one after the last."""
    data: DataConfig
    """The rows, read with the settings of `[data]` by default. A folder or a hub dataset gives its held-out split."""
    allow_overlap: bool = False
    """Accept validation rows that are training rows too."""


class SFTConfig(TrainingOptions, TrainingConfig):
    """The config of `ramet sft`."""

    command = "sft"
    model: SFTModelConfig
    """The model to load, and how it is trained."""
    data: DataConfig
    """The examples to train on."""
    val: ValidationConfig | None = None
    """Measure the loss on held-out examples."""
    eval: OnlineEvalConfig | None = None
    """Evaluate the model on environments as it trains."""
    _default_context: int = PrivateAttr(DEFAULT_SEQ_LEN)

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

    def session_config(self) -> SessionConfig:
        return self._session_config(SFT_OPTIMIZER_DEFAULTS)

    @model_validator(mode="after")
    def _the_policy_is_no_endpoint(self) -> Self:
        for source in self.eval.source if self.eval else ():
            source.sampling.refuse_endpoint_fields(f"source {source.name!r}")
        return self

    @model_validator(mode="before")
    @classmethod
    def _validation_reads_as_training_does(cls, config: Any) -> Any:
        """Give `val.data` the settings of `data` that it does not set itself."""
        val_data = (config.get("val") or {}).get("data") if isinstance(config, dict) else None
        if not isinstance(val_data, dict):
            return config
        shared = {"columns", "loss_mask", "seq_len", "batch_size", "drop_invalid_rows"}
        if "splits" in val_data and "name" not in val_data:  # It is another split of the same dataset.
            shared |= {"name", "revision", "subsets", "files", "reader"}
        defaults = {key: value for key, value in (config.get("data") or {}).items() if key in shared}
        return config | {"val": config["val"] | {"data": defaults | val_data}}


class EvalConfig(EvalSources, CommandConfig):
    """The config of `ramet eval`."""

    client: EndpointConfig = Field(default_factory=EndpointConfig)
    """With a `base_url`, the model is asked there and not loaded here."""
    seq_len: int = Field(DEFAULT_SEQ_LEN, ge=2)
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
