"""Replaces and removes what ramet wrote in a run directory, and never a file that the user has put there.

This is needed in two cases. A resumed run exports its model again, over the earlier `model/`: see
`replacing_model`. And `--clean` replaces a whole run, in steps, so that a mistake in the new config loses nothing:

1. `set_run_aside` moves the earlier run to `replaced/`.
2. If the new run gets a result, `remove_replaced_runs` deletes the earlier one.
3. If it fails before that, `restore_replaced_run` puts the earlier one back.
"""

import logging
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path

from ramet.checkpoint.folder import checkpoint_files, files_under, preserve_file
from ramet.files.durable import commit_draft_folder, draft_path, is_leftover, remove_folder
from ramet.rundir.run_directory import RunDirectory, read_run

logger = logging.getLogger(__name__)

REPLACED = "replaced"
"""The folder in which earlier runs wait, as `run-1`, `run-2` and so on."""
FAILED_ATTEMPT = "logs/failed-clean"
"""The folder that gets the files of a `--clean` run which failed before it had a result."""

_TOP_FILES = ("run.json", "config.json", "metrics.jsonl", "episodes.jsonl", "live.json", "summary.json", "job.sh")
_TOP_FOLDERS = ("checkpoints", "superseded", "model", "exports", "weights", "tensorboard", "wandb", "logs")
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
"""Any export may hold these files. Others depend on the model, and `run.json` lists them as `model_files`."""


# Replacing parts of a run


@contextmanager
def replacing_model(run: RunDirectory) -> Iterator[Path]:
    """Yield a path to export a model to. If the block succeeds, that folder becomes the run's `model/`.

    The user's own files in the earlier `model/`, such as a README, are carried over.
    """
    model = run.path / "model"
    draft = draft_path(run.path / "final-model")
    try:
        yield draft
        exported_names = [file.relative_to(draft).as_posix() for file in files_under(draft)]
        earlier_export = set(_export_files(model, _listed_model_files(run.path)))
        for file in files_under(model):
            if file not in earlier_export:
                preserve_file(file, draft / file.relative_to(model))
        commit_draft_folder(draft, model)
        run.update(model_files=sorted(exported_names))
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def remove_weight_updates(folder: Path) -> None:
    """Remove the updates for the engines from a run's `weights/`, and that folder too if it holds nothing else."""
    for update in folder.glob("version_[0-9]*"):
        shutil.rmtree(update, ignore_errors=True)
    with suppress(OSError):
        folder.rmdir()


# Replacing a whole run


def set_run_aside(folder: Path) -> None:
    """Move a run to `replaced/run-N`. The user's files at the top of the run directory stay where they are."""
    if not (folder / "run.json").exists():
        return
    earlier_runs = _replaced_runs(folder)
    number = _run_number(earlier_runs[-1]) + 1 if earlier_runs else 1
    aside = folder / REPLACED / f"run-{number}"
    aside.mkdir(parents=True)
    # `run.json` is copied and not moved, so that the folder is still a run directory if the launcher is killed here.
    shutil.copy2(folder / "run.json", aside)
    for entry in _top_entries(folder):
        if entry.name != "run.json":
            entry.rename(aside / entry.name)


def restore_replaced_run(folder: Path) -> bool:
    """Undo the latest `set_run_aside`, and return whether there was one. What the new run wrote moves to `logs/`."""
    earlier_runs = _replaced_runs(folder)
    if not earlier_runs:
        return False
    aside = earlier_runs[-1]
    failed_attempt = aside / FAILED_ATTEMPT
    remove_folder(failed_attempt)
    failed_attempt.mkdir(parents=True)
    for entry in _top_entries(folder):
        entry.rename(failed_attempt / entry.name)
    # `run.json` goes back first, since it is what makes the folder a run directory.
    for entry in sorted(aside.iterdir(), key=lambda entry: entry.name != "run.json"):
        entry.rename(folder / entry.name)
    _remove_empty_folders(folder / REPLACED)
    return True


def remove_replaced_runs(folder: Path) -> None:
    """Delete the runs that were set aside. Any file of the user's inside them goes back to where it was."""
    for aside in _replaced_runs(folder):
        try:
            for file in set(files_under(aside)) - _files_written_by_ramet(aside):
                name = file.relative_to(aside)
                if name.parts[0] == "checkpoints":
                    name = "superseded" / name  # Among the checkpoints, its folder would pass for a damaged one.
                preserve_file(file, folder / name)
                file.unlink()
            remove_folder(aside)
            _remove_empty_folders(folder / REPLACED)
        except OSError as error:
            logger.warning("The earlier run in %s could not be removed: %s.", aside, error)


def _replaced_runs(folder: Path) -> list[Path]:
    """List the runs that were set aside, from the earliest to the latest."""
    runs = [file.parent for file in folder.glob(f"{REPLACED}/run-[0-9]*/run.json")]
    return sorted(runs, key=_run_number)


def _run_number(aside: Path) -> int:
    return int(aside.name.removeprefix("run-"))


def _top_entries(folder: Path) -> list[Path]:
    """List the files and folders at the top of a run directory that have one of ramet's names."""
    return [entry for entry in folder.iterdir() if entry.name in _TOP_FILES + _TOP_FOLDERS or is_leftover(entry)]


def _remove_empty_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        if not os.listdir(folder):
            os.rmdir(folder)


# Telling ramet's files from the user's


def _files_written_by_ramet(run: Path) -> set[Path]:
    """Return all files in a run directory that ramet wrote."""
    description = read_run(run) or {}
    top_files = set(_TOP_FILES)
    if description.get("kind") != "eval":
        top_files.remove("summary.json")
    if not description.get("slurm_job"):
        top_files.remove("job.sh")
    files = {run / name for name in top_files if (run / name).exists()}

    for file in files_under(run):
        name = file.relative_to(run)
        is_working_file = any(fnmatchcase(name.as_posix(), pattern) for pattern in _WORKING_FILES)
        if is_working_file or any(is_leftover(Path(part)) for part in name.parts):
            files.add(file)
    for checkpoint in [*_step_folders(run, "checkpoints"), *_step_folders(run, "superseded/*")]:
        files.update(checkpoint_files(checkpoint))
    listed_model_files = _listed_model_files(run)
    for export in [run / "model", *_step_folders(run, "exports")]:
        files.update(_export_files(export, listed_model_files))

    # A file behind a linked folder lies somewhere else, and is not the run's to remove.
    return {file for file in files if file.parent.resolve() == run.resolve() / file.parent.relative_to(run)}


def _step_folders(run: Path, parent: str) -> list[Path]:
    """List ramet's folders of steps under `parent`. One with a longer name, such as `step_3-best`, is the user's."""
    return [folder for folder in run.glob(f"{parent}/step_*") if re.fullmatch(r"step_\d+(-adapter)?", folder.name)]


def _listed_model_files(run: Path) -> list[str]:
    description = read_run(run) or {}
    return description.get("model_files") or []


def _export_files(export: Path, listed: list[str]) -> list[Path]:
    """List the files in an exported model that ramet wrote. `listed` is the `model_files` of `run.json`."""
    files = []
    for file in files_under(export):
        name = file.relative_to(export).as_posix()
        is_standard = any(fnmatchcase(name.removeprefix("adapter/"), pattern) for pattern in _MODEL_FILES)
        if is_standard or name in listed:
            files.append(file)
    return files
