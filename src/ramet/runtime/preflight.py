"""Checks a session's config and finds its model's files, before any process is started or any weight is read.

A function that cannot make one of its checks on this machine, or without the network, returns a phrase for what it
skipped. A dry run prints each of those after "Not checked:".
"""

import shutil
from pathlib import Path

from ramet.checkpoint.folder import STATE_FILE, verified_state
from ramet.cluster.placement import plan_processes
from ramet.config.schemas import SessionConfig
from ramet.errors import UserError
from ramet.model import model_files
from ramet.model.adapter import AdapterRecord
from ramet.model.parallel.dims import plan_parallelism
from ramet.sample.config import API_KEY_VARIABLE
from ramet.system.host_memory import total_host_memory
from ramet.web.config import read_key

IDLE_RANK_BYTES = 200 * 10**6
"""A rank or an engine takes more than this before it has loaded a model."""


def check_deployment(config: SessionConfig, runs_here: bool = True) -> list[str]:
    """Refuse devices and engines that cannot go together. `runs_here` is false for a job that is to be submitted."""
    deployment = config.deployment
    inference = config.inference
    if inference.base_urls and deployment.num_infer_devices:
        raise UserError("inference.base_urls names running engines, and [deployment] starts others. Give one of them.")
    busiest = plan_processes(deployment).devices_per_node
    if deployment.gpus_per_node != "auto" and 0 < deployment.gpus_per_node < busiest:
        raise UserError(
            f"[deployment] needs {busiest} devices on a node, and gpus_per_node is {deployment.gpus_per_node}."
        )
    if inference.vllm is not None:
        _check_vllm(config, runs_here)
    if inference.base_urls:
        read_key(inference.api_key_var, API_KEY_VARIABLE)
        return ["that the servers at inference.base_urls answer"]
    return []


def check_can_sample(config: SessionConfig) -> None:
    """Refuse a deployment that has no engine, since a sharded trainer cannot lend its weights to an embedded one."""
    ranks = config.deployment.ranks
    if ranks > 1 and not config.has_engines:
        raise UserError(
            f"A trainer on {ranks} devices cannot also sample. "
            "Set deployment.num_infer_devices, or inference.base_urls."
        )


def check_parallelism(config: SessionConfig) -> list[str]:
    """Refuse degrees of parallelism that do not divide the ranks, or the model's heads and experts."""
    ranks = config.deployment.ranks
    name = config.model.name
    # The hub's cache is searched only where the answer matters, because its client is slow to import.
    folder = model_files.local_or_cached_folder(name) if ranks > 1 else model_files.local_folder(name)
    plan_parallelism(ranks, config.trainer.model, model_files.read_config(folder) if folder else None)
    if ranks > 1 and not folder:
        return ["that cp and ep divide the model's heads and experts"]
    return []


def check_devices_fit(config: SessionConfig) -> None:
    """Refuse more ranks or engines than this machine's memory holds even while they are idle."""
    for key in ("num_train_devices", "num_infer_devices"):
        devices = getattr(config.deployment, key)
        check_processes_fit(f"deployment.{key} ({devices})", devices * IDLE_RANK_BYTES)


def check_processes_fit(setting: str, size: int) -> None:
    """Refuse a setting whose processes need `size` bytes, if that is more than this machine has."""
    memory = total_host_memory()
    if size > memory:
        raise UserError(
            f"{setting} starts processes that need at least {size / 1e9:.0f} GB of memory, "
            f"and this machine has {memory / 1e9:.1f} GB. Lower it."
        )


def check_models(names: list[str], seq_len: int, offline: bool) -> list[str]:
    """Download each model, and refuse one that is damaged, is not supported, or takes fewer than `seq_len` tokens."""
    skipped = []
    for name in dict.fromkeys(names):
        if offline:
            if not model_files.local_folder(name):
                skipped.append(f"that the hub has {name}")
            skipped.append(f"that the layers and chat template of {name} are supported, and that seq_len is enough")
            continue
        folder = model_files.fetch(name)
        check_not_damaged(name)
        from ramet.model.hf import load  # This imports torch, which a dry run does without.

        load.load_config(name, folder, seq_len)
    return skipped


def starting_folder(name: str, checkpoint: Path | None) -> Path:
    """Return the folder of the model that training starts from, and download it if it is on the hub.

    A LoRA checkpoint holds only its adapter, which must go back on the very weights that it was trained on.
    """
    adapter = AdapterRecord.read(checkpoint) if checkpoint else None
    if checkpoint and adapter and not adapter.continued:
        return adapter.find_base(checkpoint)
    return model_files.fetch(name)


def check_not_damaged(name: str) -> None:
    """If the model is one of ramet's checkpoints, compare its files with their checksums."""
    folder = model_files.local_folder(name)
    if folder and (folder / STATE_FILE).exists() and model_files.is_checkpoint(folder):
        verified_state(folder)


def _check_vllm(config: SessionConfig, runs_here: bool) -> None:
    inference = config.inference
    devices = config.deployment.num_infer_devices
    if not devices or devices % inference.devices_per_engine:
        raise UserError(
            f"A vLLM engine takes {inference.devices_per_engine} device(s), "
            f"and deployment.num_infer_devices is {devices}."
        )
    if config.weight_broadcast.collective:
        raise UserError("Collective updates into vLLM are not supported yet. Set weight_broadcast.type = 'filesystem'.")
    folder = model_files.local_folder(config.model.name)
    if folder and model_files.is_checkpoint(folder):
        raise UserError(f"vLLM cannot load a checkpoint of ours. Make it a model first: ramet export {folder}")
    if config.trainer.model.router_replay and inference.flag_blocking_router_replay:
        raise UserError(
            "vLLM cannot return each token's experts with this "
            f"inference.vllm.{inference.flag_blocking_router_replay}. Leave out that or router_replay."
        )
    if config.renderer.image_processor:
        raise UserError("Only ramet's own engines take images yet. Leave out [inference.vllm].")
    program = inference.vllm_command[0]
    if runs_here and not shutil.which(program):  # In a Slurm job, `pre_run_command` may provide it.
        raise UserError(f"{program} is not found. Install vLLM in its own environment, and set inference.vllm_command.")
