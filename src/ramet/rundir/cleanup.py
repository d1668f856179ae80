"""Which files of a run directory ramet wrote. It never removes any other, wherever the user has put it.

What `--clean` does with the earlier run: it waits in `replaced/` until the new run has shown that it works.
"""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from ramet.checkpoint.folder import _checkpoint_files, files_under, keep_as
from ramet.files.durable import commit_draft_folder, draft_path, is_leftover, remove_folder
from ramet.rundir.run_directory import RunDirectory, read_run

OWN_FILES = ("run.json", "config.json", "metrics.jsonl", "episodes.jsonl", "live.json", "summary.json", "job.sh")
OWN_FOLDERS = ("checkpoints", "superseded", "model", "exports", "weights", "tensorboard", "wandb", "logs")

_WORKING_FILES = (
    "logs/attempt-*",
    "logs/slurm.log",
    "logs/failed-clean/*",
    "tensorboard/events.out.tfevents.*",
    "wandb/*",
    "weights/version_[0-9]*/*",
)
_MODEL_FILES = (
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "model-?????-of-?????.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
    "preprocessor_config.json",
    "processor_config.json",
    "adapter_config.json",
    "adapter_model.safetensors",
)
"""These stand in any export. The others depend on the model, and `run.json` lists them as `model_files`."""


def own_files(run: Path) -> list[Path]:
    """List the files that ramet wrote in a run directory, with `run.json` last."""
    about = read_run(run) or {}
    listed = about.get("model_files") or []
    is_written = {"summary.json": about.get("kind") == "eval", "job.sh": bool(about.get("slurm_job"))}
    own = [run / name for name in OWN_FILES if is_written.get(name, True) and (run / name).exists()]
    for file in files_under(run):
        name = file.relative_to(run)
        is_working_file = any(fnmatchcase(name.as_posix(), pattern) for pattern in _WORKING_FILES)
        if is_working_file or any(is_leftover(Path(part)) for part in name.parts):
            own.append(file)
    for checkpoint in [*_step_folders(run, "checkpoints"), *_step_folders(run, "superseded/*")]:
        own += _checkpoint_files(checkpoint)
    for export in [run / "model", *_step_folders(run, "exports")]:
        own += _model_files(export, listed)
    # What lies behind a linked folder is somewhere else, and not the run's to remove.
    here = [
        file for file in dict.fromkeys(own) if file.parent.resolve() == run.resolve() / file.parent.relative_to(run)
    ]
    return sorted(here, key=lambda file: file == run / "run.json")


def remove_weight_updates(folder: Path) -> None:
    """Remove the updates in a run's `weights/`, and that folder too if it holds nothing else."""
    for update in folder.glob("version_[0-9]*"):
        shutil.rmtree(update, ignore_errors=True)
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def replacing_model(run: RunDirectory) -> Iterator[Path]:
    """Yield a path for a new model folder. It then becomes `model/`, and takes over the user's files from there."""
    model = run.path / "model"
    draft = draft_path(run.path / "final-model")
    try:
        yield draft
        written = [file.relative_to(draft).as_posix() for file in files_under(draft)]
        own = set(_model_files(model, (read_run(run.path) or {}).get("model_files") or []))
        for file in files_under(model):
            if file not in own:
                keep_as(file, draft / file.relative_to(model))
        commit_draft_folder(draft, model)
        run.update(model_files=sorted(written))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _step_folders(run: Path, parent: str) -> list[Path]:
    """A folder with a longer name, such as `step_3-best`, is a copy that the user made."""
    return [folder for folder in run.glob(f"{parent}/step_*") if re.fullmatch(r"step_\d+(-adapter)?", folder.name)]


def _model_files(export: Path, listed: list[str]) -> list[Path]:
    def is_own(name: str) -> bool:
        return name in listed or any(fnmatchcase(name.removeprefix("adapter/"), pattern) for pattern in _MODEL_FILES)

    return [file for file in files_under(export) if is_own(file.relative_to(export).as_posix())]


logger = logging.getLogger(__name__)

REPLACED = "replaced"
FAILED_ATTEMPT = "logs/failed-clean"


def set_run_aside(folder: Path) -> None:
    """Move a run's files to `replaced/run-N`, and leave the user's own files where they are.

    `run.json` is copied, so that the folder is known for a run directory at any moment.
    """
    if not (folder / "run.json").exists():
        return
    earlier = _replaced_runs(folder)
    aside = folder / REPLACED / f"run-{_number(earlier[-1]) + 1 if earlier else 1}"
    aside.mkdir(parents=True)
    shutil.copy2(folder / "run.json", aside)
    for entry in _entries(folder):
        if entry.name != "run.json":
            entry.rename(aside / entry.name)


def restore_replaced_run(folder: Path) -> bool:
    """Undo the latest `set_run_aside`, and return whether there was one. What the new run wrote moves to `logs/`."""
    earlier = _replaced_runs(folder)
    if not earlier:
        return False
    aside = earlier[-1]
    remove_folder(aside / FAILED_ATTEMPT)
    (aside / FAILED_ATTEMPT).mkdir(parents=True)
    for entry in _entries(folder):
        entry.rename(aside / FAILED_ATTEMPT / entry.name)
    for entry in sorted(aside.iterdir(), key=lambda entry: entry.name != "run.json"):
        entry.rename(folder / entry.name)
    _remove_empty_folders(folder / REPLACED)
    return True


def remove_replaced_runs(folder: Path) -> None:
    """Remove the runs that were set aside. Files that ramet did not write go back to where they were."""
    for aside in _replaced_runs(folder):
        try:
            own = own_files(aside)
            for file in set(files_under(aside)) - set(own):
                place = file.relative_to(aside)
                # Among the checkpoints, its folder would pass for a damaged one.
                keep_as(file, folder / ("superseded" / place if place.parts[0] == "checkpoints" else place))
                file.unlink()
            remove_folder(aside)
            _remove_empty_folders(folder / REPLACED)
        except OSError as error:
            logger.warning("The earlier run in %s could not be removed: %s.", aside, error)


def _replaced_runs(folder: Path) -> list[Path]:
    """The latest comes last."""
    return sorted((file.parent for file in folder.glob(f"{REPLACED}/run-[0-9]*/run.json")), key=_number)


def _number(aside: Path) -> int:
    return int(aside.name.removeprefix("run-"))


def _entries(folder: Path) -> list[Path]:
    return [entry for entry in folder.iterdir() if entry.name in OWN_FILES + OWN_FOLDERS or is_leftover(entry)]


def _remove_empty_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        if not os.listdir(folder):
            os.rmdir(folder)
