"""The options of sampling: `[inference]` for a run's engines, and `[server]` for `ramet serve`."""

import json
import math
from typing import Any, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, SecretStr, field_validator, model_validator

from ramet.options import Options
from ramet.web.config import Url, server_root

API_KEY_VARIABLE = "RAMET_API_KEY"
_RESERVED_VLLM_FLAGS = (
    "model",
    "served_model_name",
    "host",
    "port",
    "uds",
    "api_key",
    "logprobs_mode",
    "generation_config",
)


class EngineConfig(Options):
    """The options of ramet's own inference engine."""

    kv_cache_tokens: PositiveInt | Literal["auto"] = "auto"
    """The size of the KV cache, at least `seq_len`. `auto` takes 1 GiB on a CPU, and a fifth of a GPU's memory."""


class InferenceConfig(EngineConfig):
    """The engines that sample for a training run. They may be separate processes."""

    vllm: dict[str, Any] | None = None
    """Setting this table makes the run start vLLM as its engines. Each key becomes a flag of `vllm serve`."""
    vllm_command: list[str] = Field(["vllm", "serve"], min_length=1)
    """The command that starts vLLM, which is installed in an environment of its own."""
    base_urls: list[Url] = Field(default_factory=list)
    """The addresses of vLLM or `ramet serve` servers that are already running. The run overwrites their weights."""
    api_key_var: str = API_KEY_VARIABLE
    """The environment variable that holds the key of the servers at `base_urls`."""
    ready_timeout: PositiveFloat = 3600
    """How many seconds to wait for an engine to start, to come back, or to load new weights."""
    request_timeout: PositiveFloat = 4 * 3600
    """How many seconds one request to an engine may take."""
    health_interval: PositiveFloat = 20
    """How many seconds pass between two health checks of an engine."""

    @property
    def devices_per_engine(self) -> int:
        """How many devices one engine takes. Only vLLM can take more than one."""
        flags = self.vllm or {}
        return math.prod(flags.get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline", "data"))

    @property
    def flag_blocking_router_replay(self) -> str | None:
        """The vLLM flag, if one is set, that keeps vLLM from returning the experts that each token used."""
        flags = self.vllm or {}
        for flag in ("pipeline_parallel_size", "decode_context_parallel_size", "prefill_context_parallel_size"):
            if flags.get(flag, 1) > 1:
                return flag
        if flags.get("enable_prefix_caching") is False:
            return "enable_prefix_caching"
        return None

    @field_validator("vllm")
    @classmethod
    def _check_vllm_flags(cls, flags: dict[str, Any] | None) -> dict[str, Any] | None:
        """Spell the flags with underscores, and refuse those that the user may not set."""
        if flags is None:
            return None
        flags = {key.replace("-", "_"): value for key, value in flags.items()}
        for key, value in flags.items():
            if key in _RESERVED_VLLM_FLAGS:
                raise ValueError(f"ramet sets {key} itself")
            if key == "hf_token":
                raise ValueError("hf_token would be stored with the run. Set the variable HF_TOKEN")
            if key == "kv_transfer_config" and "kv_both" not in str(value):
                raise ValueError("prefill/decode disaggregation is not supported yet")
            if key.endswith("_parallel_size") and not (type(value) is int and value > 0):
                raise ValueError(f"{key} must be a whole number above 0")
            if key == "hf_overrides":
                # ramet may add overrides of its own, so a JSON string is parsed.
                flags[key] = json.loads(value) if isinstance(value, str) else value
                if not isinstance(flags[key], dict):
                    raise ValueError("hf_overrides must be a table")
        return flags

    @model_validator(mode="after")
    def _check_one_kind_of_engine(self) -> Self:
        if self.base_urls and self.vllm is not None:
            raise ValueError("[inference.vllm] starts servers and base_urls names running ones. Give one of them.")
        if len(set(map(server_root, self.base_urls))) < len(self.base_urls):
            raise ValueError("base_urls names a server twice.")
        if self.kv_cache_tokens != "auto" and (self.base_urls or self.vllm is not None):
            raise ValueError("kv_cache_tokens sizes the cache of ramet's own engines, and this run starts none.")
        return self


class ServerConfig(Options):
    """Where the server listens, and which requests it accepts."""

    host: str = Field("127.0.0.1", min_length=1)
    """The address to listen on. Any address other than loopback needs an API key."""
    port: int = Field(0, ge=0, le=65535)
    """The port to listen on. 0 picks a free one."""
    api_key: SecretStr | None = None
    """The key for every route but /health. It defaults to RAMET_API_KEY. Without a key, weight updates are refused."""
    model_name: str | None = Field(None, min_length=1)
    """The name by which clients ask for the model. It defaults to `model.name`, as that was typed."""
    image_hosts: list[str] = Field(default_factory=list)
    """The hosts from which the server may fetch an image's URL. Any other image must be sent as a data URL."""
