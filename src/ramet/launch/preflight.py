"""Checks that come before a run directory is touched or a weight is read."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from ramet.launch.config import TrainingConfig
from ramet.launch.stopping import run_to_completion
from ramet.model import files
from ramet.model.layout import plan_layout
from ramet.orchestrate.source import Source, started


def check_models(names: list[str], seq_len: int, offline: bool) -> list[str]:
    """Returns the checks that it skipped."""
    return [skipped for name in dict.fromkeys(names) for skipped in _check_model(name, seq_len, offline)]


def _check_model(name: str, seq_len: int, offline: bool) -> list[str]:
    if offline:
        exists = [] if files.local_folder(name) else [f"that the hub has {name}"]
        return [*exists, f"that the layers and chat template of {name} are supported, and that seq_len is enough"]
    folder = files.fetch(name)
    from ramet.model import load  # brings in torch, which a dry run does without

    load.load_config(name, folder, seq_len)
    return []


def check_layout(config: TrainingConfig) -> list[str]:
    """Returns the checks that it skipped."""
    ranks, folder = config.deployment.num_train_devices, files.folder_at_hand(config.model.name)
    plan_layout(ranks, config.training_model, files.read_config(folder) if folder else None)
    return ["that cp and ep divide the model's heads and experts"] if ranks > 1 and not folder else []


def check_sources(build: Callable[[Path], list[Source]]) -> None:
    """That each environment loads and has a task. `build` takes the stem of the workers' logs."""

    async def start_and_close(sources: list[Source]) -> None:
        async with started(sources):
            pass

    with tempfile.TemporaryDirectory() as logs:
        run_to_completion(start_and_close(build(Path(logs, "check"))))
