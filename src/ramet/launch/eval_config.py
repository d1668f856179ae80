"""The root config of `ramet eval`."""

from pydantic import Field, PositiveFloat

from ramet.launch.config import CommandConfig
from ramet.orchestrate.config import ConcurrencyConfig
from ramet.orchestrate.source_config import EvalSources
from ramet.web.config import EndpointConfig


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
