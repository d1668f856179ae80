"""Checks that come before a run directory is touched or a weight is read."""

import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from ramet.checkpoint.folder import STATE_FILE, verified_state
from ramet.cluster.placement import plan_processes
from ramet.config.schemas import CommandConfig, TrainingConfig
from ramet.errors import UserError
from ramet.model import model_files
from ramet.model.parallel.dims import plan_parallelism
from ramet.orchestrate.overlap import HeldOutTasks, hold_out_eval_tasks
from ramet.orchestrate.source import Source, running_sources
from ramet.sample.config import API_KEY_VARIABLE
from ramet.system.host_memory import total_host_memory
from ramet.system.signals import run_to_completion
from ramet.web.config import read_key

IDLE_WORKER_BYTES = 30 * 10**6
IDLE_RANK_BYTES = 200 * 10**6
"""Both are less than such a process takes before it has loaded anything of the user's."""


def check_processes_fit(config: CommandConfig) -> None:
    """Refuse more processes than this machine's memory holds even while they are idle."""
    workers = sum(source.env.workers for source in config.sources)
    needs = {f"env.workers, {workers:,} over all sources,": workers * IDLE_WORKER_BYTES}
    if isinstance(config, TrainingConfig):
        for key in ("num_train_devices", "num_infer_devices"):
            devices = getattr(config.deployment, key)
            needs[f"deployment.{key} ({devices})"] = devices * IDLE_RANK_BYTES
    memory = total_host_memory()
    for setting, size in needs.items():
        if size > memory:
            raise UserError(
                f"{setting} starts processes that need at least {size / 1e9:.0f} GB of memory, "
                f"and this machine has {memory / 1e9:.1f} GB. Lower it."
            )


def check_models(names: list[str], seq_len: int, offline: bool) -> list[str]:
    """Returns the checks that it skipped."""
    return [skipped for name in dict.fromkeys(names) for skipped in _check_model(name, seq_len, offline)]


def _check_model(name: str, seq_len: int, offline: bool) -> list[str]:
    if offline:
        exists = [] if model_files.local_folder(name) else [f"that the hub has {name}"]
        return [*exists, f"that the layers and chat template of {name} are supported, and that seq_len is enough"]
    folder = model_files.fetch(name)
    if (folder / STATE_FILE).exists() and model_files.is_checkpoint(folder):
        verified_state(folder)
    from ramet.model.hf import load  # brings in torch, which a dry run does without

    load.load_config(name, folder, seq_len)
    return []


def check_template_tokens(config: TrainingConfig) -> None:
    """Refuse a policy that could be prompted with a token that its embedding lacks."""
    from ramet.runtime.local_model import load_renderer  # brings in torch, which a dry run does without
    from ramet.runtime.tokenizer import check_embedding

    name = config.model.name
    origin = model_files.fetch(name)
    check_embedding(name, origin, load_renderer(name, origin, config.renderer))


def check_layout(config: TrainingConfig) -> list[str]:
    """Returns the checks that it skipped."""
    ranks, name = config.deployment.ranks, config.model.name
    folder = (
        model_files.local_or_cached_folder(name) if ranks > 1 else model_files.local_folder(name)
    )  # the hub's client is slow to load
    plan_parallelism(ranks, config.training_model, model_files.read_config(folder) if folder else None)
    return ["that cp and ep divide the model's heads and experts"] if ranks > 1 and not folder else []


def check_deployment(config: TrainingConfig) -> list[str]:
    """Returns the checks that it skipped."""
    deployment, inference = config.deployment, config.inference
    if deployment.nodes > 1 and not config.slurm:
        raise UserError(f"[deployment] has {deployment.nodes} nodes, which needs a [slurm] table.")
    if inference.base_urls and deployment.num_infer_devices:
        raise UserError("inference.base_urls names running engines, and [deployment] starts others. Give one of them.")
    if config.has_engines and not config.samples:
        raise UserError("Without [eval], SFT samples nothing, so its engines would be idle. Leave them out.")
    if deployment.ranks > 1 and config.samples and not config.has_engines:
        raise UserError(
            f"A trainer on {deployment.ranks} devices cannot also sample. "
            "Set deployment.num_infer_devices, or inference.base_urls."
        )
    busiest = plan_processes(deployment).devices_per_node
    if deployment.gpus_per_node != "auto" and 0 < deployment.gpus_per_node < busiest:
        raise UserError(
            f"[deployment] needs {busiest} devices on a node, and gpus_per_node is {deployment.gpus_per_node}."
        )
    if inference.vllm is not None:
        _check_vllm(config)
    if inference.base_urls:
        read_key(inference.api_key_var, API_KEY_VARIABLE)
    return ["that the servers at inference.base_urls answer"] if inference.base_urls else []


def _check_vllm(config: TrainingConfig) -> None:
    devices, each = config.deployment.num_infer_devices, config.inference.devices_per_engine
    if not devices or devices % each:
        raise UserError(f"A vLLM engine takes {each} device(s), and deployment.num_infer_devices is {devices}.")
    if config.weight_broadcast.collective:
        raise UserError("Collective updates into vLLM are not supported yet. Set weight_broadcast.type = 'filesystem'.")
    if (folder := model_files.local_folder(config.model.name)) and model_files.is_checkpoint(folder):
        raise UserError(f"vLLM cannot load a checkpoint of ours. Make it a model first: ramet export {folder}")
    if config.needs_sampling_mask and any(one.temperature != 0 and not one.top_k for one in config.samplings):
        raise UserError(
            "Training with top_p or top_k needs the sets that were kept. vLLM then wants a top_k in every request, "
            "so set one for every source that is not greedy, those of evaluation too."
        )
    if config.training_model.router_replay and (flag := config.inference.flag_blocking_router_replay):
        raise UserError(
            f"vLLM cannot return each token's experts with this inference.vllm.{flag}. Leave out that or router_replay."
        )
    if config.renderer.image_processor:
        raise UserError("Only ramet's own engines take images yet. Leave out [inference.vllm].")
    program = config.inference.vllm_command[0]
    if not config.slurm and not shutil.which(program):  # a job's pre_run_command may provide it
        raise UserError(f"{program} is not found. Install vLLM in its own environment, and set inference.vllm_command.")


def is_on_the_hub(data: str) -> bool:
    return not Path(data).exists() and not Path(data).suffix


def check_sources(
    build: Callable[[Path], list[Source]], offline: bool, compare: Callable[[HeldOutTasks], None] | None = None
) -> list[str]:
    """Check that each environment loads and has a task, and that the eval sources are held out.

    `build` takes the stem of their logs. `compare` is for training data that is not a source. Returns what it skipped.
    """

    def needs_the_hub(source: Source) -> bool:
        return source.config.env.id == "dataset" and is_on_the_hub(source.config.env.args["name"])

    async def start_and_close(sources: list[Source]) -> None:
        async with running_sources(sources):
            held_out = await hold_out_eval_tasks(sources)
            if compare:
                compare(held_out)

    with tempfile.TemporaryDirectory() as logs:
        sources = build(Path(logs, "check"))
        skipped = [source for source in sources if offline and needs_the_hub(source)]
        run_to_completion(start_and_close([source for source in sources if source not in skipped]))
    return [f"the rows of source {source.name!r}, which are on the hub" for source in skipped]
