"""Works out what `--resume` means, and refuses a resume that would not continue the same run.

A run goes on from its latest checkpoint, from an earlier one, or from a checkpoint of another run.
For the last two, this module rearranges the run directory so that the chosen checkpoint becomes its latest.
The recipes therefore only ever look for the latest one.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from ramet.checkpoint.folder import (
    STATE_FILE,
    checkpoint_path,
    list_checkpoints,
    read_state,
    run_of_checkpoint,
    verified_state,
    write_state,
)
from ramet.config.format_1 import keep_format_1_defaults
from ramet.config.loader import load_for_comparison
from ramet.config.schemas import CommandConfig, EvalConfig
from ramet.config.stored import changes_to_fixed_options
from ramet.errors import UserError
from ramet.files.durable import atomic_folder, draft_path, link_or_copy
from ramet.files.text import read_text
from ramet.monitor.monitor import RECORD_FILES
from ramet.recipes import eval_resume
from ramet.redaction import find_secrets, redact_record, without_secrets
from ramet.rundir.json_lines import JsonLines, read_lines
from ramet.rundir.run_directory import RunDirectory, first_format, read_run

Resume = bool | int | str | os.PathLike[str]
"""The value of `--resume`: True for the latest checkpoint, a step, or the path of a checkpoint or of its run."""


def find_checkpoint(resume: Resume, command: str, folder: Path | None) -> Path | None:
    """Return the checkpoint that the run in `folder` goes on from, or None if it starts from the beginning."""
    if resume is False:
        return None
    if not folder and isinstance(resume, int):
        raise UserError("--resume needs to know which run: set --run.name, or give the run's config.json.")
    if command == "eval" and resume is not True:
        raise UserError("An eval has no checkpoints, so its --resume takes no value. To evaluate one, set model.name.")

    checkpoints = list_checkpoints(folder) if folder else {}
    if resume is True:
        return checkpoints[max(checkpoints)] if checkpoints else None
    if isinstance(resume, int):
        if resume not in checkpoints:
            steps = list(checkpoints) or "none"
            raise UserError(f"The run {folder} has no checkpoint at step {resume}. It has: {steps}.")
        return checkpoints[resume]
    return _checkpoint_at_path(Path(resume).expanduser().resolve(), folder, checkpoints)


def _checkpoint_at_path(path: Path, folder: Path | None, own_checkpoints: dict[int, Path]) -> Path:
    checkpoints_there = list_checkpoints(path)
    if folder and own_checkpoints:
        origin = (read_run(folder) or {}).get("origin")
        if origin in [str(place) for place in (path, *checkpoints_there.values())]:
            # The command that began this run has been given again. It must not undo what the run has done since.
            return own_checkpoints[max(own_checkpoints)]

    if checkpoints_there:
        path = checkpoints_there[max(checkpoints_there)]
    elif not (path / STATE_FILE).exists() and not run_of_checkpoint(path):
        raise UserError(f"--resume takes a step, a checkpoint, or a run that has one, and {path} is none of them.")
    if not path.exists():
        raise UserError(f"There is no checkpoint {path}.")
    for checkpoint in own_checkpoints.values():
        if checkpoint.resolve() == path:
            return checkpoint
    if own_checkpoints:
        raise UserError(f"The run {folder} has checkpoints of its own. To go on from {path}, set another run.name.")
    return path


def check_can_resume(command: str, config: CommandConfig, folder: Path | None, checkpoint: Path | None) -> None:
    """Refuse a change that would make this another run. Also give `config` the defaults that the run began with."""
    if checkpoint:
        earlier = _state_with_config(checkpoint)
        if earlier["kind"] != command:
            raise UserError(
                f"{checkpoint} is from `ramet {earlier['kind']}`. To start from its weights, set model.name to it."
            )
    elif folder:
        run = read_run(folder)
        if config.was_stored:
            _check_stored_run_exists(folder, run)
        if not run or not (folder / "config.json").exists():
            return
        earlier = run | {"config": json.loads(read_text(folder / "config.json"))}
    else:
        return

    _apply_old_defaults(config, earlier)
    if not checkpoint and not isinstance(config, EvalConfig):
        return  # Nothing was saved, so the run starts again, and anything may change.
    # The run's name is left out, because its folder may have been renamed since.
    stored = load_for_comparison(type(config), earlier["config"] | {"run": {}})
    _apply_old_defaults(stored, earlier)
    if isinstance(config, EvalConfig) and isinstance(stored, EvalConfig) and folder:
        eval_resume.refuse_changes(folder, stored, config)
        return
    changes = changes_to_fixed_options(stored.model_dump(mode="json"), config)
    if changes:
        raise UserError("\n  ".join([f"The checkpoint {checkpoint} cannot be resumed with these changes:", *changes]))


def _check_stored_run_exists(folder: Path, run: dict[str, Any] | None) -> None:
    """A stored config proves that there was a run, so finding nothing to resume must not start a new one."""
    if run is None:
        raise UserError(
            f"There is no run to resume in {folder}, which this stored config names. If the run has moved, give the "
            "config.json that lies in it, or set output_dir and run.name. To start a new run, leave out --resume."
        )
    metrics = folder / "metrics.jsonl"
    has_saved = run["kind"] != "eval" and run["status"] in ("done", "stopped")
    if has_saved and metrics.exists() and any(line["step"] for line in read_lines(metrics)):
        raise UserError(
            f"The run {folder} has trained, but its checkpoints are gone, so it cannot go on. "
            "Bring back its checkpoints/, or give --clean in place of --resume to start afresh."
        )


def _apply_old_defaults(config: CommandConfig, earlier: dict[str, Any]) -> None:
    if first_format(earlier) == 1:
        keep_format_1_defaults(config, earlier["config"])


def _state_with_config(checkpoint: Path) -> dict[str, Any]:
    """Return a checkpoint's state. One that does not hold its run's config takes that from the run directory."""
    state = read_state(checkpoint)
    if "objective" not in state:
        raise UserError(f"{checkpoint} was saved by a session. To start from its weights, set model.name to it.")
    if "config" in state:
        return state
    folder = run_of_checkpoint(checkpoint)
    run = read_run(folder) if folder else None
    if not folder or not run:
        raise UserError(f"{checkpoint} can only be resumed where it was written, in its run's checkpoints/.")
    return state | {"kind": run["kind"], "config": json.loads(read_text(folder / "config.json"))}


def announce_restart(folder: Path) -> None:
    """Tell the user if the folder holds a training run that ended before its first checkpoint."""
    run = read_run(folder)
    if run and run["kind"] != "eval" and run["attempt"]:
        print(f"The run {folder} has no checkpoint, so it starts again from step 1.")


def adopt_checkpoint(checkpoint: Path, folder: Path, command: str) -> None:
    """Copy another run's checkpoint into this run, with its metrics and episodes up to then. That run stays as is."""
    state = verified_state(checkpoint)
    source = run_of_checkpoint(checkpoint)
    # Format 1 stored secrets as they were, and they must not spread to a new run.
    holds_secrets = first_format(state) == 1 and bool(find_secrets(state.get("config")))
    if holds_secrets:
        state["config"] = without_secrets(state["config"])

    run = RunDirectory(folder, command, queued=True)
    file_sizes = state["monitor"]
    for name in RECORD_FILES:
        lines = JsonLines(folder / name)
        lines.rewind(0, Path(f"{run.log_stem}.rewound.{name}"))
        if source and (source / name).exists():
            if holds_secrets:
                for record in read_lines(source / name, file_sizes[name]):
                    lines.append([redact_record(record)])
            else:
                lines.copy_start_of(source / name, file_sizes[name])
        file_sizes[name] = lines.durable_size()

    run.update(origin=str(checkpoint), first_format=first_format(state))
    with atomic_folder(checkpoint_path(folder, state["step"])) as draft:
        # A checkpoint's files are never changed in place, so two runs can share them as hard links.
        shutil.copytree(checkpoint, draft, copy_function=link_or_copy, dirs_exist_ok=True)
        write_state(draft, state)


def unshare_records(folder: Path) -> None:
    """Give a run that was copied as hard links its own metrics and episodes, since those are changed in place."""
    for name in RECORD_FILES:
        file = folder / name
        if file.exists() and file.stat().st_nlink > 1:
            shutil.copy2(file, draft_path(file))
            draft_path(file).replace(file)


def set_aside_later_checkpoints(checkpoint: Path, run: RunDirectory) -> dict[Path, Path]:
    """Move the run's checkpoints after this one to `superseded/`, and return the new path of each."""
    checkpoints = list(list_checkpoints(run.path).values())
    later = checkpoints[checkpoints.index(checkpoint) + 1 :] if checkpoint in checkpoints else []
    if not later:
        return {}
    verified_state(checkpoint)  # Nothing is moved in favour of a damaged checkpoint.
    destination = run.path / "superseded" / f"{later[-1].name}-{run.log_stem.name}"
    destination.mkdir(parents=True, exist_ok=True)
    print(f"The checkpoints after {checkpoint.name} move to {destination}")
    return {folder: folder.rename(destination / folder.name) for folder in reversed(later)}
