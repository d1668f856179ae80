"""A fixed series of requests from ramet's client to vLLM, and a program that records a real server's replies to it.

test_vllm.py replays the recording. After a change to what the client sends, record it anew:

VLLM_COMMAND="path/to/vllm serve" python -m tests.sample.remote.vllm_exchanges
"""

import asyncio
import json
import os
import shlex
import shutil
import tempfile
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model

from ramet.cluster.nodes import Node, SupervisedProcess
from ramet.cluster.placement import Placement
from ramet.config.loader import load_dict
from ramet.config.schemas import RLConfig
from ramet.records import Request
from ramet.runtime.engines import EngineProcess, engine_command
from ramet.runtime.weight_sync import FileTransport
from ramet.sample.config import InferenceConfig
from ramet.sample.remote.client import EngineClient
from ramet.sample.remote.engine_state import EngineState
from ramet.sample.remote.pool import EnginePool
from ramet.sample.remote.token_format import ExtraOutputs
from ramet.system.concurrency import background_tasks
from ramet.web.client import HttpClient
from ramet.web.config import Credentials
from ramet.weights.sender import WeightSender
from tests import tiny
from tests.runs import rl_config

RECORDING = Path(__file__).with_name("vllm_replies.json")
ON_A_CPU = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 500_000_000}
SIZES = {"hidden_size": 128, "head_dim": 32}  # This is the smallest head that vLLM's CPU kernels take.
REQUEST = Request(list(range(40, 75)), max_tokens=4, temperature=0.7, seed=2**63 - 1)
KINDS = "full", "lora"


def inference():
    """Return the `inference` table that starts a real vLLM on the CPU."""
    return {"vllm": ON_A_CPU, "vllm_command": shlex.split(os.environ["VLLM_COMMAND"])}


def versions(folder, kind):
    """Save a base model and three versions of its weights, and return each version as a Hugging Face model."""
    tiny.save(folder / "base", **SIZES)
    models = []
    for number in range(3):
        torch.manual_seed(number)
        if kind == "lora":
            lora = LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
            models.append(get_peft_model(tiny.hf_model(folder / "base"), lora))
            models[-1].save_pretrained(folder / f"version_{number}")
        else:
            models.append(tiny.hf_model(tiny.save(folder / f"version_{number}", seed=number + 1, **SIZES)))
    return models


async def converse(engine, folder, kind):
    """Send each version to the engine and sample from it, try the other routes, and return all the replies."""

    async def write_weights(_method, target):
        if kind == "lora":
            shutil.copytree(folder / target.name, target)
        else:
            WeightSender(tiny.ramet_model(folder / target.name)).write(target)

    trainer = SimpleNamespace(call=write_weights, info=SimpleNamespace(vllm_refusal=None))
    adapters_kept = 2 if kind == "lora" else 0
    transport = FileTransport(trainer, folder / "sent", adapters_kept, 600)
    with mock.patch("secrets.token_hex", lambda _: "salt"):
        async with aclosing(EngineClient("", Credentials("key"), 600, proxies=False)) as client:
            members = [EngineState(0, engine, client)]
            pool = EnginePool(members, transport, InferenceConfig(health_interval=600), ExtraOutputs(), 96)
            async with background_tasks(pool.watch(pool.members[0])):
                await pool.wait_until_ready(1)
                replies = SimpleNamespace(server_info=pool.members[0].server_info, completions=[])
                for version in range(3):
                    await pool.publish(version)
                    replies.completions.append(await pool.sample(REQUEST))
                second = replies.completions[-1].token_ids[1]
                replies.stopped = await pool.sample(replace(REQUEST, stop_ids=frozenset([second])))
                replies.scores = await client.prompt_logprobs(REQUEST.prompt_ids[:5])
                replies.tokens = await client.tokenize("the user<|end|>")
                replies.load = await client.load(600)
    return replies


def question(method, url, body, folder):
    """Return a request as the recording stores it: without the server's address or the temporary folder."""
    path = "/" + url.split("/", 3)[3]
    return [method, path, (body or "").replace(str(folder), "FOLDER")]


def record(folder, kind):
    """Start a real vLLM, and return each request to it together with the status and the text of its reply."""
    exchanges = []
    request = HttpClient.request

    async def recorded(self, method, url, body=None):
        response = await request(self, method, url, body)
        text = response.text.replace(str(folder), "FOLDER")
        if url.endswith("/metrics"):
            text = "".join(line for line in text.splitlines(True) if "kv_cache_usage" in line or ":num_preempt" in line)
        exchanges.append([*question(method, url, body, folder), response.status_code, text])
        return response

    versions(folder, kind)
    config = rl_config(folder / "base", folder, inference=inference())
    config["trainer"]["model"] = {"lora": {"rank": 4} if kind == "lora" else None}
    command = engine_command(load_dict(RLConfig, config).session_config(), folder / "base", Node().address, "key")
    start = partial(SupervisedProcess, Node(), Placement(0, range(1), 1), *command, folder / "log")
    engine = EngineProcess(0, Node().address, start)
    try:
        with mock.patch.object(HttpClient, "request", recorded):
            asyncio.run(converse(engine, folder, kind))
    finally:
        engine.child.close()
    return exchanges


if __name__ == "__main__":
    recording = {kind: record(Path(tempfile.mkdtemp()), kind) for kind in KINDS}
    RECORDING.write_text(json.dumps(recording, indent=1) + "\n")
