"""Starts a session's workers and engines, wherever `[deployment]` puts them.

With one device and no engines, everything runs in this process. Otherwise the trainer's ranks and the engines are
processes of their own, on this machine or on the other nodes of a Slurm job.
"""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch

from ramet.chat.renderer import Renderer
from ramet.cluster.nodes import Node, SupervisedProcess, close_processes, find_nodes
from ramet.cluster.placement import Placement, plan_processes
from ramet.cluster.ranks import Ranks
from ramet.errors import UserError
from ramet.model.device import Device
from ramet.model.hf.peft_config import trained_lora_config
from ramet.records import Watched
from ramet.rundir.cleanup import remove_weight_updates
from ramet.runtime.background import Background
from ramet.runtime.engines import EngineProcess, engine_command
from ramet.runtime.weight_sync import CollectiveTransport, FileTransport
from ramet.runtime.worker import WorkerSpec
from ramet.runtime.worker_group import LocalWorkers, RankWorkers, WorkerGroup
from ramet.sample.config import API_KEY_VARIABLE
from ramet.sample.engine.embedded import EmbeddedSampler
from ramet.sample.remote.base_weights_check import BaseWeightsCheck
from ramet.sample.remote.client import EngineClient
from ramet.sample.remote.engine_state import EngineHandle, EngineState, ExternalEngine, WeightTransport
from ramet.sample.remote.pool import EnginePool
from ramet.sample.remote.token_format import ExtraOutputs
from ramet.web.config import Credentials, read_key, server_root


@dataclass
class Deployment:
    """Starts the parts of one session. Everything that it starts is ended when `stack` is closed."""

    spec: WorkerSpec
    renderer: Renderer
    stack: AsyncExitStack
    background: Background
    components: list[Watched] = field(default_factory=list)
    """The parts that have been started so far and can say what they are waiting for."""

    async def start_here(self, device: Device) -> tuple[WorkerGroup, EmbeddedSampler]:
        """Load the model in this process, with an embedded engine on the same weights."""
        workers = LocalWorkers(device)
        await workers.start(self.spec)
        sampler = await workers.build_sampler(self.spec.config, self.renderer)
        self.stack.push_async_callback(self.background.aclose)
        self.background.spawn(sampler.serve())
        return workers, sampler

    async def start_processes(self, log_stem: Path, weights_folder: Path) -> tuple[WorkerGroup, EnginePool | None]:
        """Start the ranks and the engines, and wait for them. Without engines, there is nothing to sample with."""
        config = self.spec.config
        plan = plan_processes(config.deployment, config.inference.devices_per_engine)
        needed = plan.trainers[0].devices_on_node
        present = torch.cuda.device_count()
        if 0 < present < needed:
            raise UserError(f"[deployment] needs {needed} devices on this machine, which has {present}.")
        nodes = find_nodes(config.deployment.nodes)
        key = secrets.token_hex()
        if config.inference.base_urls:
            key = read_key(config.inference.api_key_var, API_KEY_VARIABLE)

        # The engines are started first, so that they load while the ranks do.
        processes: list[EngineProcess] = []
        self.stack.callback(lambda: close_processes([engine.process for engine in processes]))
        for number, place in enumerate(plan.engines):
            processes.append(self._start_engine(number, place, nodes, key, log_stem))
        workers = await self._start_ranks([(nodes[place.node], place) for place in plan.trainers], log_stem)
        if not config.has_engines:
            return workers, None

        external = [ExternalEngine(server_root(url)) for url in config.inference.base_urls]
        pool = await self._open_pool(workers, processes or external, key, weights_folder)
        async with self.background.unless_failed():
            await pool.wait_until_ready(len(processes) or 1)
        return workers, pool

    def _start_engine(
        self, number: int, place: Placement, nodes: list[Node], key: str, log_stem: Path
    ) -> EngineProcess:
        node = nodes[place.node] if place.node else Node()  # An engine on this node listens on loopback only.
        command = engine_command(self.spec.config, self.spec.folder, node.address, key)
        log = Path(f"{log_stem}.engine-{number}.log")
        start = partial(SupervisedProcess, node, place, command.arguments, command.environment, log)
        return EngineProcess(number, node.address, start)

    async def _start_ranks(self, places: Sequence[tuple[Node, Placement]], log_stem: Path) -> RankWorkers:
        ranks = Ranks(places, log_stem)
        self.stack.callback(ranks.close)
        ranks.silence_seconds = self.spec.config.watchdog.rank_silence
        ranks.on_death = self.background.fail_from_thread
        ranks.on_time_limit = self.background.stop_from_thread
        self.components.append(ranks)
        workers = RankWorkers(ranks, self.spec.config.deployment.ranks)
        await workers.start(self.spec)
        return workers

    async def _open_pool(
        self, workers: WorkerGroup, handles: Sequence[EngineHandle], key: str, weights_folder: Path
    ) -> EnginePool:
        config = self.spec.config
        inference = config.inference
        advice = f"The key is read from the variable {inference.api_key_var}." if inference.base_urls else ""
        credentials = Credentials(key, advice=advice)
        engines = []
        for number, handle in enumerate(handles):
            is_external = isinstance(handle, ExternalEngine)
            client = EngineClient("", credentials, inference.request_timeout, proxies=is_external)
            engines.append(EngineState(number, handle, await self.stack.enter_async_context(aclosing(client))))

        await asyncio.to_thread(remove_weight_updates, weights_folder)  # A killed attempt may have left some.
        self.stack.callback(remove_weight_updates, weights_folder)
        uses_lora = trained_lora_config(config.trainer.model, self.spec.folder) is not None
        transport: WeightTransport
        if config.weight_broadcast.collective:
            transport = CollectiveTransport(workers, inference.ready_timeout)
        else:
            adapters_kept = config.live_versions if uses_lora else 0
            transport = FileTransport(workers, weights_folder, adapters_kept, inference.ready_timeout)

        base_check = None
        if uses_lora and inference.base_urls:
            base_check = BaseWeightsCheck(workers, self.renderer, config.context)
        outputs = ExtraOutputs(config.return_sampling_masks, workers.info.routed_blocks)
        pool = EnginePool(engines, transport, inference, outputs, config.context, base_check)
        self.components.append(pool)
        self.stack.push_async_callback(self.background.aclose)
        for engine in engines:
            self.background.spawn(pool.watch(engine))
        return pool
