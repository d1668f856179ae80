"""What starts an engine: `ramet serve`, or stock vLLM in its own environment.

An engine that the launcher starts, and starts again when it dies or stops answering.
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
from ramet.config.schemas import TrainingConfig
from ramet.errors import RunError
from ramet.model import model_files
from ramet.model.hf.peft_config import trained_lora_config
from ramet.model.parallel.dims import count_experts
from ramet.sample.config import API_KEY_VARIABLE
from ramet.system.user_code import startup_variables

VLLM_LORA_RANKS = 1, 8, 16, 32, 64, 128, 256, 320, 512
VLLM_PATH = Path(__file__).with_name("vllm_path")
"""The folder of the module that we add to vLLM."""
VLLM_GUARD = "ramet_vllm_guard.RequireKey"


class EngineCommand(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]


def engine_command(config: TrainingConfig, origin: Path, host: str, key: str) -> EngineCommand:
    if config.inference.vllm is not None:
        return _vllm(config, origin, host, key)
    flags = {
        "model.name": origin,
        "seq_len": config.context,
        "inference.kv_cache_tokens": config.inference.kv_cache_tokens,
        "server.host": host,
        "server.port": PORT_PLACEHOLDER,
        "renderer.image_processor": config.renderer.image_processor or None,
    }
    command = [sys.executable, "-m", "ramet", "serve", *_flags(flags)]
    return EngineCommand(command, startup_variables({API_KEY_VARIABLE: key}))


def _vllm(config: TrainingConfig, origin: Path, host: str, key: str) -> EngineCommand:
    flags: dict[str, Any] = {
        "host": host,
        "port": PORT_PLACEHOLDER,
        "max_model_len": config.context,
        "enable_scale_out": True,
        "logprobs_mode": "processed_logprobs",
        "generation_config": "vllm",
    }
    environment = {
        "VLLM_API_KEY": key,
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(VLLM_PATH), os.environ.get("PYTHONPATH")])),
    }
    weights = (
        model_files.adapter_base(origin)[1] if model_files.is_adapter(origin) else origin
    )  # the adapter comes as an update
    description = model_files.read_config(weights)
    if config.needs_sampling_mask:
        flags["return_sampling_mask"] = True
    if config.training_model.router_replay and config.objective == "rl" and count_experts(description):
        flags["enable_return_routed_experts"] = True
    if lora := trained_lora_config(config.training_model, origin):
        rank = next((rank for rank in VLLM_LORA_RANKS if rank >= lora.rank), lora.rank)
        flags |= {"enable_lora": True, "max_lora_rank": rank, "max_loras": config.live_versions}
        flags["api_server_count"] = 1  # with more, vLLM refuses to load adapters
        if count_experts(description):
            flags["enable_mixed_moe_lora_format"] = True
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    flags |= config.inference.vllm or {}
    if config.training_model.fp32_lm_head:
        flags["hf_overrides"] = {"head_dtype": "float32"} | flags.get("hf_overrides", {})
    if flags.get("quantization") == "fp8" and "quantization_config" not in description:
        flags["quantization"] = "fp8_per_tensor"  # vLLM keeps the name fp8 for checkpoints that are stored so
    flags = {name.replace("_", "-"): value for name, value in flags.items()}
    command = config.inference.vllm_command
    model = [str(weights)] if command[-1] == "serve" else ["--model", str(weights)]  # as vLLM's server module takes it
    return EngineCommand([*command, *model, *_flags(flags), "--middleware", VLLM_GUARD], environment)


def _flags(flags: dict[str, Any]) -> list[str]:
    arguments = []
    for name, value in flags.items():
        if isinstance(value, bool):
            arguments.append(f"--{name}" if value else f"--no-{name}")
        elif value is not None:
            values = value if isinstance(value, list) else [value]
            arguments += [f"--{name}", *(json.dumps(one) if isinstance(one, dict) else str(one) for one in values)]
    return arguments


logger = logging.getLogger(__name__)

MAX_FAILED_STARTS = 3
"""In a row, of an engine that has worked. One that never has is not tried again."""
MAX_FAILED_CHECKS = 3


class EngineProcess:
    def __init__(self, number: int, host: str, start: Callable[[], SupervisedProcess]) -> None:
        self._number, self._host, self._start = number, host, start
        self.child, self._port = start(), 0
        self._answered, self._starts_left, self._failed_checks = False, 0, 0

    async def url(self) -> str:
        while True:
            if not self._port:
                self._port = await asyncio.to_thread(self.child.read_port)
            if self._port and self.child.exit_code is None:
                return f"http://{self._host}:{self._port}"
            await self.terminate()
            if not self._starts_left:
                raise RunError(
                    f"Engine {self._number} did not start. The end of {self.child.log}:\n{self.child.log_tail()}"
                )
            logger.warning("Engine %d has ended, and is started again. See %s.", self._number, self.child.log)
            self.child, self._port, self._answered = self._start(), 0, False
            self._starts_left -= 1

    async def record_health_check(self, passed: bool) -> None:
        self._failed_checks = 0 if passed else self._failed_checks + 1
        if passed:
            self._answered, self._starts_left = True, MAX_FAILED_STARTS
        elif self._answered and self._failed_checks >= MAX_FAILED_CHECKS:
            await self.terminate()

    async def terminate(self) -> None:
        await asyncio.to_thread(self.child.close)
