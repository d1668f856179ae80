"""A run's trainer and sampler, wherever `[deployment]` puts them."""

import asyncio
import secrets
from collections.abc import Sequence
from contextlib import AsyncExitStack, aclosing
from functools import partial
from pathlib import Path

import torch

from ramet.cluster.nodes import Node, SupervisedProcess, close_processes, find_nodes
from ramet.cluster.placement import Placement, plan_processes
from ramet.cluster.ranks import Ranks
from ramet.config.schemas import TrainingConfig
from ramet.errors import UserError
from ramet.model.hf.peft_config import trained_lora_config
from ramet.monitor.monitor import Monitor
from ramet.records import Sampler
from ramet.rundir.cleanup import remove_weight_updates
from ramet.runtime.engines import EngineProcess, engine_command
from ramet.runtime.local_model import TrainedModel, local_model, trained_origin
from ramet.runtime.sharded_model import ShardedModel
from ramet.runtime.weight_sync import CollectiveTransport, FileTransport
from ramet.sample.config import API_KEY_VARIABLE
from ramet.sample.remote.base_weights_check import BaseWeightsCheck
from ramet.sample.remote.client import EngineClient
from ramet.sample.remote.engine_state import EngineHandle, EngineState, ExternalEngine, WeightTransport
from ramet.sample.remote.pool import EnginePool
from ramet.sample.remote.token_format import ExtraOutputs
from ramet.system.concurrency import background_tasks
from ramet.system.signals import Stop
from ramet.web.config import Credentials, read_key, server_root


async def deploy(
    config: TrainingConfig, checkpoint: Path | None, stack: AsyncExitStack, monitor: Monitor, stop: Stop
) -> tuple[TrainedModel | ShardedModel, Sampler | None]:
    """They last as long as `stack`. Several ranks without engines have no sampler."""
    monitor.set_activity(f"loading {config.model.name}")
    if config.deployment.ranks == 1 and not config.has_engines:
        model = await stack.enter_async_context(local_model(config, checkpoint))
        return model, model.sampler
    plan = plan_processes(config.deployment, config.inference.devices_per_engine)
    if 0 < (present := torch.cuda.device_count()) < (needed := plan.trainers[0].devices_on_node):
        raise UserError(f"[deployment] needs {needed} devices on this machine, which has {present}.")
    origin = trained_origin(config, checkpoint)  # downloaded once, before the other processes start
    nodes, log_stem = find_nodes(config.deployment.nodes), monitor.run.log_stem
    key = (
        read_key(config.inference.api_key_var, API_KEY_VARIABLE) if config.inference.base_urls else secrets.token_hex()
    )
    sites = [_start_engine(n, place, nodes, config, origin, key, log_stem) for n, place in enumerate(plan.engines)]
    stack.callback(lambda: close_processes([site.child for site in sites]))
    ranks = Ranks([(nodes[place.node], place) for place in plan.trainers], log_stem)
    stack.callback(ranks.close)
    ranks.silence_seconds = config.watchdog.rank_silence
    ranks.on_death = stop.fail
    ranks.on_time_limit = stop.request
    monitor.add_component(ranks)
    trainer = ShardedModel(ranks, config, origin)
    await stop.unless_stopped(trainer.start(checkpoint))
    if not config.has_engines:
        return trainer, None
    monitor.set_activity("waiting for the engines")
    fixed = [ExternalEngine(server_root(url)) for url in config.inference.base_urls]
    pool = await _pool(config, trainer, sites or fixed, key, monitor.run.path / "weights", stack)
    monitor.add_component(pool)
    await stop.unless_stopped(pool.wait_until_ready(len(sites) or 1))
    return trainer, pool


def _start_engine(
    number: int, place: Placement, nodes: list[Node], config: TrainingConfig, origin: Path, key: str, log_stem: Path
) -> EngineProcess:
    node = nodes[place.node] if place.node else Node()  # beside the launcher, it needs only loopback
    command, log = engine_command(config, origin, node.address, key), Path(f"{log_stem}.engine-{number}.log")
    return EngineProcess(number, node.address, partial(SupervisedProcess, node, place, *command, log))


async def _pool(
    config: TrainingConfig,
    trainer: ShardedModel,
    sites: Sequence[EngineHandle],
    key: str,
    folder: Path,
    stack: AsyncExitStack,
) -> EnginePool:
    inference, members = config.inference, []
    advice = f"The key is read from the variable {inference.api_key_var}." if inference.base_urls else ""
    credentials = Credentials(key, advice=advice)
    for number, site in enumerate(sites):
        client = EngineClient("", credentials, inference.request_timeout, proxies=isinstance(site, ExternalEngine))
        members.append(EngineState(number, site, await stack.enter_async_context(aclosing(client))))
    await asyncio.to_thread(remove_weight_updates, folder)  # what a killed attempt left
    stack.callback(remove_weight_updates, folder)
    courier: WeightTransport = CollectiveTransport(trainer, inference.ready_timeout)
    lora = trained_lora_config(config.training_model, trainer.origin)
    if not config.weight_broadcast.collective:
        adapters = config.live_versions if lora else 0
        courier = FileTransport(trainer, folder, adapters, inference.ready_timeout)
    needs = ExtraOutputs(config.needs_sampling_mask, trainer.routed_blocks)
    base_check = BaseWeightsCheck(trainer, trainer.renderer, config.context) if lora and inference.base_urls else None
    pool = EnginePool(members, courier, inference, needs, config.context, base_check)
    await stack.enter_async_context(background_tasks(*map(pool.watch, members)))
    return pool
