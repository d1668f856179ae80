"""Checks of a run's config that come before its directory is touched or a weight is read.

These concern a whole run. `runtime/preflight.py` has the checks that any session makes.
As there, a function returns a phrase for each check that it had to skip, and a dry run prints those.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

from ramet.config.schemas import CommandConfig, TrainingConfig
from ramet.errors import UserError
from ramet.model import model_files
from ramet.orchestrate.overlap import HeldOutTasks, hold_out_eval_tasks
from ramet.orchestrate.source import Source, running_sources
from ramet.runtime import preflight
from ramet.system.signals import run_to_completion

IDLE_WORKER_BYTES = 30 * 10**6
"""An environment's worker takes more than this before it has loaded any of the user's code."""


def check_machine_is_large_enough(config: CommandConfig) -> None:
    """Refuse more workers, ranks or engines than this machine's memory holds even while they are idle."""
    workers = sum(source.env.workers for source in config.sources)
    preflight.check_processes_fit(f"env.workers, {workers:,} over all sources,", workers * IDLE_WORKER_BYTES)
    if isinstance(config, TrainingConfig):
        preflight.check_devices_fit(config.session_config())


def check_training_deployment(config: TrainingConfig) -> list[str]:
    """Refuse devices and engines that do not suit the run, or each other."""
    session_config = config.session_config()
    if config.deployment.nodes > 1 and not config.slurm:
        raise UserError(f"[deployment] has {config.deployment.nodes} nodes, which needs a [slurm] table.")
    skipped = preflight.check_parallelism(session_config)
    if config.samples:
        preflight.check_can_sample(session_config)
    elif config.has_engines:
        raise UserError("Without [eval], SFT samples nothing, so its engines would be idle. Leave them out.")

    lacks_top_k = any(sampling.temperature != 0 and not sampling.top_k for sampling in config.samplings)
    if config.inference.vllm is not None and session_config.return_sampling_masks and lacks_top_k:
        raise UserError(
            "Training with top_p or top_k needs each token's sampling mask. vLLM then wants a top_k in every request, "
            "so set one for every source that is not greedy, those of evaluation too."
        )
    return skipped + preflight.check_deployment(session_config, runs_here=not config.slurm)


def check_template_tokens(config: TrainingConfig) -> None:
    """Refuse a policy that could be prompted with a token for which its embedding has no row."""
    from ramet.runtime.tokenizer import check_embedding, load_renderer  # This imports torch.

    name = config.model.name
    folder = model_files.fetch(name)
    check_embedding(name, folder, load_renderer(name, folder, config.renderer))


def check_sources(
    build_sources: Callable[[Path], list[Source]],
    offline: bool,
    check_other_data: Callable[[HeldOutTasks], None] | None = None,
) -> list[str]:
    """Start each environment, to check that it loads and has a task, and that no eval task is trained on.

    `build_sources` takes the stem of the sources' log files.
    `check_other_data` compares the eval tasks with training data that is not a source, such as SFT's rows.
    """

    async def start_and_close(sources: list[Source]) -> None:
        async with running_sources(sources):
            held_out = await hold_out_eval_tasks(sources)
            if check_other_data:
                check_other_data(held_out)

    with tempfile.TemporaryDirectory() as logs:
        sources = build_sources(Path(logs, "check"))
        skipped = [source for source in sources if offline and _reads_from_the_hub(source)]
        run_to_completion(start_and_close([source for source in sources if source not in skipped]))
    return [f"the rows of source {source.name!r}, which are on the hub" for source in skipped]


def is_on_the_hub(dataset_name: str) -> bool:
    """Tell whether the name of a dataset is a hub id, and not a path."""
    return not Path(dataset_name).exists() and not Path(dataset_name).suffix


def _reads_from_the_hub(source: Source) -> bool:
    env = source.config.env
    return env.id == "dataset" and is_on_the_hub(env.args["name"])
