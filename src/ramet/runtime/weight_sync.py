"""The two ways in which the trainer's weights reach the engines."""

import asyncio
import json
import secrets
import shutil
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path

import httpx

from ramet.errors import RunError
from ramet.model.hf import peft_format
from ramet.runtime.sharded_model import ShardedModel
from ramet.sample.remote.engine_state import EngineState, WeightLoader
from ramet.system.concurrency import gather_or_cancel
from ramet.weights.broadcast import Rendezvous


class FileTransport:
    """Through a folder that the engines can read. Under LoRA, each version is an adapter with a name of its own."""

    def __init__(self, trainer: ShardedModel, folder: Path, adapters_kept: int, timeout: float) -> None:
        """`adapters_kept` is 0 without LoRA. vLLM ends a request on the adapter that it began with."""
        self._trainer, self._folder, self._adapters_kept, self._timeout = trainer, folder, adapters_kept, timeout
        self._staged: deque[Path] = deque()

    async def stage(self, version: int) -> None:
        while len(self._staged) > self._adapters_kept:
            await asyncio.to_thread(shutil.rmtree, self._staged.popleft(), ignore_errors=True)
        self._staged.append(self._folder / f"version_{version}")
        await self._trainer.write_weights(self._staged[-1])

    @asynccontextmanager
    async def transfer(self, members: Sequence[EngineState]) -> AsyncIterator[WeightLoader]:
        vllm = [member for member in members if member.server_info and member.server_info.is_vllm]
        if vllm and self._trainer.vllm_refusal:
            raise RunError(f"{vllm[0].client.url} is vLLM. {self._trainer.vllm_refusal}")
        yield self._load_adapter if self._adapters_kept else self._load_weights

    async def _load_weights(self, member: EngineState) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(self._staged[-1])}}
        await member.client.post("/collective_rpc", body, self._timeout)

    async def _load_adapter(self, member: EngineState) -> None:
        # The server may still have an adapter that it got before it left the pool, or from another run.
        folder, held = self._staged[-1], member.adapters
        name = f"{folder.name}-{secrets.token_hex(4)}"
        body: dict[str, object] = {"lora_name": name, "lora_path": str(folder)}
        if json.loads((folder / peft_format.SETTINGS_FILE).read_bytes())["target_parameters"]:  # stacked experts
            body["is_3d_lora_weight"] = True
        await member.client.post("/v1/load_lora_adapter", body, self._timeout)
        held.append(name)
        if len(held) > self._adapters_kept:
            await member.client.post("/v1/unload_lora_adapter", {"lora_name": held.pop(0)}, self._timeout)


class CollectiveTransport:
    """By a broadcast from the trainer's first rank. The group is formed anew whenever its members change."""

    def __init__(self, trainer: ShardedModel, timeout: float) -> None:
        self._trainer, self._timeout = trainer, timeout
        self._updates_when_staged = 0
        self._meetings: dict[tuple[tuple[int, int], ...], Rendezvous] = {}  # only the latest
        self._numbers = count()

    async def stage(self, version: int) -> None:
        self._updates_when_staged = self._trainer.updates

    @asynccontextmanager
    async def transfer(self, members: Sequence[EngineState]) -> AsyncIterator[WeightLoader | None]:
        if vllm := [member for member in members if member.server_info and member.server_info.is_vllm]:
            raise RunError(f"{vllm[0].client.url} is vLLM, which needs weight_broadcast.type = 'filesystem'.")
        async with self._trainer.between_steps:
            if self._trainer.updates != self._updates_when_staged:
                yield None
                return
            rendezvous = await self._meeting(members)

            async def load(member: EngineState) -> None:
                kwargs = rendezvous.as_strings() | {"member": str(members.index(member) + 1)}
                body = {"method": "receive_weights", "kwargs": kwargs}
                await gather_or_cancel([member.client.post("/collective_rpc", body, self._timeout), sent()])

            async def sent() -> None:
                """So that a rank's death does not wait for the engines to give up on it."""
                await asyncio.shield(sending)

            sending = asyncio.create_task(self._trainer.broadcast(rendezvous))
            try:
                yield load
                await sending
            finally:
                sending.cancel()

    async def _meeting(self, members: Sequence[EngineState]) -> Rendezvous:
        group = tuple((member.number, member.departures) for member in members)
        if group not in self._meetings:
            host, port = await self._trainer.rendezvous_address(httpx.URL(members[0].client.url).host)
            self._meetings = {group: Rendezvous(host, port, next(self._numbers), len(members) + 1)}
        return self._meetings[group]
