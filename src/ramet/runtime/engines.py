"""Starts an inference engine as a process of its own, and starts it again when it dies.

An engine is `ramet serve`, or an unmodified vLLM in its own environment if the config has `[inference.vllm]`.
"""

import asyncio
import json
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from ramet.cluster.nodes import SupervisedProcess
from ramet.cluster.supervisor import PORT_PLACEHOLDER
from ramet.config.schemas import SessionConfig
from ramet.errors import RunError
from ramet.model import model_files
from ramet.model.hf.peft_config import trained_lora_config
from ramet.model.parallel.dims import count_experts
from ramet.sample.config import API_KEY_VARIABLE
from ramet.system.user_code import startup_variables

logger = logging.getLogger(__name__)

MAX_FAILED_STARTS = 3
"""An engine that has worked is restarted this many times in a row. One that has never worked is not tried again."""
MAX_FAILED_CHECKS = 3
"""An engine that fails this many health checks in a row is restarted."""
VLLM_LORA_RANKS = 1, 8, 16, 32, 64, 128, 256, 320, 512
"""These are the only values that vLLM accepts for `--max-lora-rank`."""
VLLM_PATH = Path(__file__).with_name("vllm_path")
"""This folder goes on vLLM's `PYTHONPATH`. It holds the middleware that makes every route ask for the API key."""
VLLM_GUARD = "ramet_vllm_guard.RequireKey"


class EngineCommand(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


class EngineProcess:
    """The `EngineHandle` of an engine that ramet has started itself."""

    def __init__(self, number: int, host: str, start: Callable[[], SupervisedProcess]) -> None:
        self._number = number
        self._host = host
        self._start = start
        self.process = start()
        self._port = 0
        self._has_answered = False
        self._restarts_left = 0
        self._failed_checks = 0

    async def url(self) -> str:
        """Return the engine's address, after starting it again if it has ended."""
        while True:
            if not self._port:
                self._port = await asyncio.to_thread(self.process.read_port)
            if self._port and self.process.exit_code is None:
                return f"http://{self._host}:{self._port}"
            await self.terminate()
            log = self.process.log
            if not self._restarts_left:
                raise RunError(f"Engine {self._number} did not start. The end of {log}:\n{self.process.log_tail()}")
            logger.warning("Engine %d has ended, and is started again. See %s.", self._number, log)
            self.process = self._start()
            self._port = 0
            self._has_answered = False
            self._restarts_left -= 1

    async def record_health_check(self, passed: bool) -> None:
        if passed:
            self._failed_checks = 0
            self._has_answered = True
            self._restarts_left = MAX_FAILED_STARTS
            return
        self._failed_checks += 1
        # An engine that has not answered yet is still loading, and `inference.ready_timeout` bounds that.
        if self._has_answered and self._failed_checks >= MAX_FAILED_CHECKS:
            await self.terminate()

    async def terminate(self) -> None:
        await asyncio.to_thread(self.process.close)


def engine_command(config: SessionConfig, folder: Path, host: str, key: str) -> EngineCommand:
    """Return the command that serves the model in `folder` at `host`, to callers who have `key`."""
    if config.inference.vllm is not None:
        return _vllm_command(config, folder, host, key)
    flags = {
        "model.name": folder,
        "seq_len": config.context,
        "inference.kv_cache_tokens": config.inference.kv_cache_tokens,
        "server.host": host,
        "server.port": PORT_PLACEHOLDER,
        "renderer.image_processor": config.renderer.image_processor or None,
    }
    arguments = [sys.executable, "-m", "ramet", "serve", *_as_arguments(flags)]
    return EngineCommand(arguments, startup_variables({API_KEY_VARIABLE: key}))


def _vllm_command(config: SessionConfig, folder: Path, host: str, key: str) -> EngineCommand:
    environment = {
        "VLLM_API_KEY": key,
        "VLLM_SERVER_DEV_MODE": "1",  # This turns on the routes that pause the engine and load weights.
        "VLLM_NO_USAGE_STATS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(VLLM_PATH), os.environ.get("PYTHONPATH")])),
    }
    lora = trained_lora_config(config.trainer.model, folder)
    if lora:
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"

    weights = folder
    if model_files.is_adapter(folder):  # vLLM starts on the base model, and gets the adapter as its first update.
        _, weights = model_files.adapter_base(folder)
    flags = _vllm_flags(config, model_files.read_config(weights), host, lora.rank if lora else None)

    program = config.inference.vllm_command
    # `vllm serve` takes the model as an argument, and vLLM's server module takes it as a flag.
    model = [str(weights)] if program[-1] == "serve" else ["--model", str(weights)]
    return EngineCommand([*program, *model, *_as_arguments(flags), "--middleware", VLLM_GUARD], environment)


def _vllm_flags(config: SessionConfig, hf_config: dict[str, Any], host: str, lora_rank: int | None) -> dict[str, Any]:
    flags: dict[str, Any] = {
        "host": host,
        "port": PORT_PLACEHOLDER,
        "max_model_len": config.context,
        "enable_scale_out": True,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
    }
    has_experts = bool(count_experts(hf_config))
    if config.return_sampling_masks:
        flags["return_sampling_mask"] = True
    if config.trainer.model.router_replay and has_experts:
        flags["enable_return_routed_experts"] = True
    if lora_rank:
        flags["enable_lora"] = True
        flags["max_lora_rank"] = next((rank for rank in VLLM_LORA_RANKS if rank >= lora_rank), lora_rank)
        flags["max_loras"] = config.live_versions
        flags["api_server_count"] = 1  # With more API servers, vLLM refuses to load adapters.
        if has_experts:
            flags["enable_mixed_moe_lora_format"] = True

    flags |= config.inference.vllm or {}
    if config.trainer.model.fp32_lm_head:
        flags["hf_overrides"] = {"head_dtype": "float32"} | flags.get("hf_overrides", {})
    if flags.get("quantization") == "fp8" and "quantization_config" not in hf_config:
        flags["quantization"] = "fp8_per_tensor"  # vLLM keeps the name fp8 for checkpoints that are stored in it.
    return {name.replace("_", "-"): value for name, value in flags.items()}


def _as_arguments(flags: dict[str, Any]) -> list[str]:
    """Write flags as on a command line. A value of None leaves its flag out."""
    arguments = []
    for name, value in flags.items():
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            arguments.append(f"--{name}")
            for item in value if isinstance(value, list) else [value]:
                arguments.append(json.dumps(item) if isinstance(item, dict) else str(item))
    return arguments
