"""The two ways in which the trainer's weights reach engines in other processes: files, and a broadcast.

Both are a `WeightTransport`, which the engine pool uses in two steps. `stage` prepares a version while the engines
are still sampling. `transfer` then gives the pool a function that loads that version into one paused engine.
"""

import asyncio
import json
import secrets
import shutil
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from itertools import count
from pathlib import Path
from urllib.parse import urlsplit

from ramet.errors import RunError
from ramet.model.hf import peft_format
from ramet.runtime.worker import ModelWorker
from ramet.runtime.worker_group import WorkerGroup
from ramet.sample.remote.engine_state import EngineState, WeightLoader
from ramet.system.concurrency import gather_or_cancel
from ramet.weights.broadcast import Rendezvous


class FileTransport:
    """Writes each version to a folder that the engines can read. Under LoRA, it writes only the adapter."""

    def __init__(self, workers: WorkerGroup, folder: Path, adapters_kept: int, timeout: float) -> None:
        """`adapters_kept` is 0 without LoRA. Old adapters are kept, as vLLM ends a request on the one it began on."""
        self._workers = workers
        self._folder = folder
        self._adapters_kept = adapters_kept
        self._timeout = timeout
        self._staged: deque[Path] = deque()

    async def stage(self, version: int) -> None:
        while len(self._staged) > self._adapters_kept:
            await asyncio.to_thread(shutil.rmtree, self._staged.popleft(), ignore_errors=True)
        folder = self._folder / f"version_{version}"
        self._staged.append(folder)
        failure = await self._workers.call(ModelWorker.write_weights, folder)
        if failure:
            raise RunError(f"The weights for the engines could not be written to {folder}: {failure}")

    @asynccontextmanager
    async def transfer(self, engines: Sequence[EngineState]) -> AsyncIterator[WeightLoader]:
        vllm = _first_vllm(engines)
        if vllm and self._workers.info.vllm_refusal:
            raise RunError(f"{vllm.client.url} is vLLM. {self._workers.info.vllm_refusal}")
        yield self._load_adapter if self._adapters_kept else self._load_weights

    async def _load_weights(self, engine: EngineState) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(self._staged[-1])}}
        await engine.client.post("/collective_rpc", body, self._timeout)

    async def _load_adapter(self, engine: EngineState) -> None:
        folder = self._staged[-1]
        # The name must be new. The server may have this version from before it left the pool, or from another run.
        name = f"{folder.name}-{secrets.token_hex(4)}"
        body: dict[str, object] = {"lora_name": name, "lora_path": str(folder)}
        settings = json.loads((folder / peft_format.SETTINGS_FILE).read_bytes())
        if settings["target_parameters"]:  # The adapter covers stacked experts.
            body["is_3d_lora_weight"] = True

        loaded = engine.adapters
        await engine.client.post("/v1/load_lora_adapter", body, self._timeout)
        loaded.append(name)
        if len(loaded) > self._adapters_kept:
            await engine.client.post("/v1/unload_lora_adapter", {"lora_name": loaded.pop(0)}, self._timeout)


class CollectiveTransport:
    """Broadcasts the weights from the trainer's first rank. The process group is formed anew if its members change."""

    def __init__(self, workers: WorkerGroup, timeout: float) -> None:
        self._workers = workers
        self._timeout = timeout
        self._changes_when_staged = 0
        self._rendezvous: Rendezvous | None = None
        self._members: list[tuple[int, int]] = []
        self._group_numbers = count()

    async def stage(self, version: int) -> None:
        self._changes_when_staged = self._workers.weight_changes

    @asynccontextmanager
    async def transfer(self, engines: Sequence[EngineState]) -> AsyncIterator[WeightLoader | None]:
        """Yield None if the trainer no longer has the staged version. The engines then wait for the next one."""
        vllm = _first_vllm(engines)
        if vllm:
            raise RunError(f"{vllm.client.url} is vLLM, which needs weight_broadcast.type = 'filesystem'.")
        async with self._workers.weights_lock:
            if self._workers.weight_changes != self._changes_when_staged:
                yield None
                return
            rendezvous = await self._rendezvous_for(engines)
            sending = asyncio.create_task(self._workers.call(ModelWorker.broadcast, rendezvous))

            async def wait_until_sent() -> None:
                await asyncio.shield(sending)

            async def load(engine: EngineState) -> None:
                kwargs = rendezvous.as_strings() | {"member": str(engines.index(engine) + 1)}
                body = {"method": "receive_weights", "kwargs": kwargs}
                # The sender is watched too, so that a rank's death is noticed before the engine gives up on it.
                await gather_or_cancel([engine.client.post("/collective_rpc", body, self._timeout), wait_until_sent()])

            try:
                yield load
                await sending
            finally:
                sending.cancel()

    async def _rendezvous_for(self, engines: Sequence[EngineState]) -> Rendezvous:
        # An engine that has left and come back may be another process, so it counts as another member.
        members = [(engine.number, engine.departures) for engine in engines]
        if self._rendezvous is None or members != self._members:
            address = await self._workers.call(ModelWorker.open_rendezvous, urlsplit(engines[0].client.url).hostname)
            assert address, "the first rank has an address"
            self._rendezvous = Rendezvous(*address, next(self._group_numbers), len(engines) + 1)
            self._members = members
        return self._rendezvous


def _first_vllm(engines: Sequence[EngineState]) -> EngineState | None:
    return next((engine for engine in engines if engine.server_info and engine.server_info.is_vllm), None)
