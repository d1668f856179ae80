"""The `[monitors]`, `[heartbeat]` and `[watchdog]` tables of a config."""

import os
import re

from pydantic import Field, PositiveFloat, SecretStr, field_validator

from ramet.options import Options

HEARTBEAT_VARIABLE = "RAMET_HEARTBEAT_URL"


class WandbConfig(Options):
    """How the run appears in Weights & Biases."""

    project: str = "ramet"
    """The W&B project."""
    entity: str | None = None
    """The W&B team. By default it is your account's default team."""
    name: str | None = None
    """The name of the run in W&B. By default it is `run.name`."""
    group: str | None = None
    """W&B shows the runs of one group together."""
    tags: list[str] = Field(default_factory=list)
    """The run's tags in W&B."""
    offline: bool = False
    """Send nothing, and only write `wandb/` in the run directory, for a later `wandb sync`."""


class TensorBoardConfig(Options):
    """TensorBoard has no options. An empty table turns it on."""


class MonitorsConfig(Options):
    """Where metrics go besides `metrics.jsonl`, and how often gauges are read."""

    wandb: WandbConfig | None = None
    """Also send the metrics to Weights & Biases."""
    tensorboard: TensorBoardConfig | None = None
    """Also write the metrics to `tensorboard/` in the run directory."""
    gauge_interval: PositiveFloat = 10
    """The seconds between readings of the gauges, such as the episodes in flight and the free memory."""


class HeartbeatConfig(Options):
    """A heartbeat tells an uptime service that the run is alive, so that the service can alert you when it stops."""

    url: SecretStr | None = Field(None, exclude=True)
    """This URL gets a GET as the run makes progress. It is never stored. By default it is RAMET_HEARTBEAT_URL."""

    @property
    def address(self) -> str:
        """The URL from the config or else from the environment. It is empty if neither has one."""
        return self.url.get_secret_value() if self.url else os.environ.get(HEARTBEAT_VARIABLE, "")

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not re.fullmatch(r"https?://[^/\s]\S*", url.get_secret_value()):
            raise ValueError("must start with http:// or https://, and have no spaces.")
        return url


class WatchdogConfig(Options):
    """A run makes progress whenever a step, a model call, an episode, a save or a stage of the start-up ends."""

    warn_after: PositiveFloat = 300
    """After this many seconds without progress, the run warns, and says what each of its parts is waiting for."""
    fail_after: PositiveFloat | None = 5 * 3600
    """After this many seconds without progress, the run saves if it can, and fails."""
    rank_silence: float = Field(120, ge=3)
    """After this many seconds without a sign of life, a trainer rank counts as dead."""


class ReportingConfig(Options):
    """The part of a command's config that `Monitor` reads."""

    watchdog: WatchdogConfig = Field(default_factory=WatchdogConfig)
    """When a run that makes no progress warns, and when it fails."""
    monitors: MonitorsConfig = Field(default_factory=MonitorsConfig)
    """Where metrics go, besides the run directory's files."""
    heartbeat: HeartbeatConfig | None = None
    """Tell an uptime service that the run is alive."""
