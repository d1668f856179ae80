import json
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, field_validator, model_validator

from ramet.options import Options
from ramet.web.config import Url, server_root

API_KEY_VARIABLE = "RAMET_API_KEY"
_SET_BY_US = "model", "served_model_name", "host", "port", "uds", "api_key", "logprobs_mode", "generation_config"


class EngineConfig(Options):
    kv_cache_tokens: PositiveInt | Literal["auto"] = "auto"
    """Size of the KV cache; at least `seq_len`. `auto`: 1 GiB on a CPU, else a fifth of the device's memory."""


class InferenceConfig(EngineConfig):
    """Of a training run, whose engines may be processes of their own."""

    vllm: dict[str, Any] | None = None
    """Makes the engines vLLM. Each key is passed on as a flag of `vllm serve`."""
    vllm_command: list[str] = Field(["vllm", "serve"], min_length=1)
    """What starts vLLM, in its own environment."""
    base_urls: list[Url] = Field(default_factory=list)
    """vLLM or `ramet serve` servers that are running already. The run overwrites their weights."""
    api_key_var: str = API_KEY_VARIABLE
    """The environment variable that holds their key."""
    ready_timeout: PositiveFloat = 3600
    """Seconds to wait for an engine to start, to come back, or to take an update."""
    request_timeout: PositiveFloat = 4 * 3600
    """Seconds that a request may take."""
    health_interval: PositiveFloat = 20
    """Seconds between health checks."""

    @property
    def devices_per_engine(self) -> int:
        flags, devices = self.vllm or {}, 1
        for kind in ("tensor", "pipeline", "data"):
            devices *= flags.get(f"{kind}_parallel_size", 1)
        return devices

    @property
    def flag_blocking_router_replay(self) -> str | None:
        """The flag with which vLLM refuses to return each token's experts, if one is set."""
        flags = self.vllm or {}
        for kind in ("pipeline", "decode_context", "prefill_context"):
            if flags.get(f"{kind}_parallel_size", 1) > 1:
                return f"{kind}_parallel_size"
        return "enable_prefix_caching" if flags.get("enable_prefix_caching") is False else None

    @field_validator("vllm")
    @classmethod
    def _flags_are_the_users_to_set(cls, flags: dict[str, Any] | None) -> dict[str, Any] | None:
        if flags is None:
            return None
        flags = {key.replace("-", "_"): value for key, value in flags.items()}
        for key, value in flags.items():
            if key in _SET_BY_US:
                raise ValueError(f"ramet sets {key} itself")
            if key == "hf_token":
                raise ValueError("hf_token would be stored with the run. Set the variable HF_TOKEN")
            if key == "kv_transfer_config" and "kv_both" not in str(value):
                raise ValueError("prefill/decode disaggregation is not supported yet")
            if key.endswith("_parallel_size") and not (type(value) is int and value > 0):
                raise ValueError(f"{key} must be a whole number above 0")
            if key == "hf_overrides" and isinstance(value, str):
                flags[key] = json.loads(value)  # ramet may add to it
            if key == "hf_overrides" and not isinstance(flags[key], dict):
                raise ValueError("hf_overrides must be a table")
        return flags

    @model_validator(mode="after")
    def _one_kind_of_engine(self) -> Self:
        if self.base_urls and self.vllm is not None:
            raise ValueError("[inference.vllm] starts servers and base_urls names running ones. Give one of them.")
        if len(set(map(server_root, self.base_urls))) < len(self.base_urls):
            raise ValueError("base_urls names a server twice.")
        if self.kv_cache_tokens != "auto" and (self.base_urls or self.vllm is not None):
            raise ValueError("kv_cache_tokens sizes the cache of ramet's own engines, and this run starts none.")
        return self


class ServerConfig(Options):
    """Where the server listens, and whom it answers."""

    host: str = Field("127.0.0.1", min_length=1)
    """Any but a loopback address needs a key."""
    port: int = Field(0, ge=0, le=65535)
    """0 is any free port."""
    api_key: SecretStr | None = None
    """Guards every route but /health. Unset, it is read from RAMET_API_KEY. Without one, updates are off."""
    model_name: str | None = Field(None, min_length=1)
    """The name by which clients ask for the model. Unset, it is `model.name` as it was typed."""
    image_hosts: list[str] = Field(default_factory=list)
    """The hosts from which an image's URL is fetched. Other images must be data URLs."""
