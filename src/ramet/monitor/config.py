import os
import re

from pydantic import Field, PositiveFloat, SecretStr, field_validator

from ramet.options import Options

HEARTBEAT_VARIABLE = "RAMET_HEARTBEAT_URL"


class WandbConfig(Options):
    project: str = "ramet"
    """The W&B project."""
    entity: str | None = None
    """The W&B team. Unset, it is your default."""
    name: str | None = None
    """Unset, it is `run.name`."""
    group: str | None = None
    """Runs of one group are shown together."""
    tags: list[str] = Field(default_factory=list)
    """Labels of the run."""
    offline: bool = False
    """Only write `wandb/` in the run directory, for a later `wandb sync`."""


class TensorBoardConfig(Options):
    pass


class MonitorsConfig(Options):
    wandb: WandbConfig | None = None
    """Also send the metrics to Weights & Biases."""
    tensorboard: TensorBoardConfig | None = None
    """Also write the metrics to `tensorboard/` in the run directory."""
    gauge_interval: PositiveFloat = 10
    """Seconds between readings of the gauges, such as episodes in flight and memory."""


class HeartbeatConfig(Options):
    url: SecretStr | None = Field(None, exclude=True)
    """Gets a GET as the run makes progress. It is not stored with the run. Unset, it is RAMET_HEARTBEAT_URL."""

    @property
    def address(self) -> str:
        return self.url.get_secret_value() if self.url else os.environ.get(HEARTBEAT_VARIABLE, "")

    @field_validator("url")
    @classmethod
    def _is_a_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url is not None and not re.fullmatch(r"https?://[^/\s]\S*", url.get_secret_value()):
            raise ValueError("must start with http:// or https://, and have no spaces.")
        return url


class WatchdogConfig(Options):
    """Something moves when a step, a model call, an episode, a save or a stage of the start-up ends."""

    warn_after: PositiveFloat = 300
    """Seconds in which nothing moves, after which the run says who waits for whom."""
    fail_after: PositiveFloat | None = 5 * 3600
    """Seconds in which nothing moves, after which the run saves if it can, and fails."""
    rank_silence: float = Field(120, ge=3)
    """Seconds without a sign of life, after which a trainer rank counts as dead."""


class ReportingConfig(Options):
    watchdog: WatchdogConfig = Field(default_factory=WatchdogConfig)
    """When a run that stands still warns, and when it fails."""
    monitors: MonitorsConfig = Field(default_factory=MonitorsConfig)
    """Where metrics go, besides the run directory's files."""
    heartbeat: HeartbeatConfig | None = None
    """Tell an uptime service that the run is alive."""
