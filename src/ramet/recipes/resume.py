"""`--resume`: from a run's latest checkpoint, from an earlier one, or from another run's.

The last two only rearrange the run directory, so that the chosen checkpoint is its latest.
"""

import json
import os
import shutil
from pathlib import Path

from ramet.checkpoint.folder import (
    STATE_FILE,
    CheckpointState,
    checkpoint_path,
    list_checkpoints,
    read_state,
    run_of_checkpoint,
    verified_state,
    write_state,
)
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
"""True for the latest checkpoint, a step, or the path of a checkpoint or of its run."""


def chosen_checkpoint(resume: Resume, kind: str, folder: Path | None) -> Path | None:
    """None if the run starts from nothing. What cannot be honoured is refused."""
    if resume is False:
        return None
    if not folder and isinstance(resume, int):
        raise UserError("--resume needs to know which run: set --run.name, or give the run's config.json.")
    if kind == "eval" and resume is not True:
        raise UserError("An eval has no checkpoints, so its --resume takes no value. To evaluate one, set model.name.")
    own = list_checkpoints(folder) if folder else {}
    if resume is True:
        checkpoint = own[max(own)] if own else None
    elif isinstance(resume, int):
        if not (checkpoint := own.get(resume)):
            raise UserError(f"The run {folder} has no checkpoint at step {resume}. It has: {list(own) or 'none'}.")
    else:
        checkpoint = _at_path(Path(resume).expanduser().resolve(), folder, own)
    return checkpoint


def _at_path(path: Path, folder: Path | None, own: dict[int, Path]) -> Path:
    if (
        folder
        and own
        and (read_run(folder) or {}).get("origin") in (str(path), *map(str, list_checkpoints(path).values()))
    ):
        return own[max(own)]  # the same command again, which must not undo what the run has done since
    if checkpoints := list_checkpoints(path):
        path = checkpoints[max(checkpoints)]
    elif not (path / STATE_FILE).exists() and not run_of_checkpoint(path):
        raise UserError(f"--resume takes a step, a checkpoint, or a run that has one, and {path} is none of them.")
    if not path.exists():
        raise UserError(f"There is no checkpoint {path}.")
    if mine := next((checkpoint for checkpoint in own.values() if checkpoint.resolve() == path), None):
        return mine
    if own:
        raise UserError(f"The run {folder} has checkpoints of its own. To go on from {path}, set another run.name.")
    return path


def check_there_is_a_run(config: CommandConfig, folder: Path | None) -> None:
    """Refuse a `--resume` without a checkpoint, if the config is a stored one and shows that there has been a run."""
    if not folder or not config.was_stored:
        return
    run = read_run(folder)
    if run is None:
        raise UserError(
            f"There is no run to resume in {folder}, which this stored config names. If the run has moved, give the "
            "config.json that lies in it, or set output_dir and run.name. To start a new run, leave out --resume."
        )
    if run["kind"] != "eval" and run["status"] in ("done", "stopped") and _steps_recorded(folder):
        raise UserError(
            f"The run {folder} has trained, but its checkpoints are gone, so it cannot go on. "
            "Bring back its checkpoints/, or give --clean in place of --resume to start afresh."
        )


def say_that_it_starts_again(folder: Path) -> None:
    """For a training run that was ended before its first checkpoint."""
    run = read_run(folder)
    if run and run["kind"] != "eval" and run["attempt"]:
        print(f"The run {folder} has no checkpoint, so it starts again from step 1.")


def _steps_recorded(folder: Path) -> bool:
    metrics = folder / "metrics.jsonl"
    return metrics.exists() and any(line["step"] for line in read_lines(metrics))


def settle_config(kind: str, config: CommandConfig, folder: Path | None, checkpoint: Path | None) -> None:
    """Give a resumed run the defaults that it was started with, and refuse a change that would make it another run."""
    if checkpoint:
        record = _state_with_config(checkpoint)
        if record["kind"] != kind:
            raise UserError(
                f"{checkpoint} is from `ramet {record['kind']}`. To start from its weights, set model.name to it."
            )
    elif folder and (run := read_run(folder)) and (folder / "config.json").exists():
        record = run | {"config": json.loads(read_text(folder / "config.json"))}
    else:
        return
    _migrate(config, record)
    if not checkpoint and not isinstance(config, EvalConfig):
        return  # Nothing was saved, so the run starts again and anything may change.
    # Its folder may have had another name then.
    stored = load_for_comparison(type(config), record["config"] | {"run": {}})
    _migrate(stored, record)
    if isinstance(config, EvalConfig) and isinstance(stored, EvalConfig) and folder:
        eval_resume.refuse_changes(folder, stored, config)
    elif changes := changes_to_fixed_options(stored.model_dump(mode="json"), config):
        raise UserError("\n  ".join([f"The checkpoint {checkpoint} cannot be resumed with these changes:", *changes]))


def _migrate(config: CommandConfig, record: CheckpointState) -> None:
    if first_format(record) == 1:
        from ramet.config import format_1  # brings in the readers of data, which help does without

        format_1.keep_format_1_defaults(config, record["config"])


def _state_with_config(checkpoint: Path) -> CheckpointState:
    """A checkpoint that does not hold its run's config takes it from the run directory."""
    state = read_state(checkpoint)
    if "config" in state:
        return state
    run = run_of_checkpoint(checkpoint)
    if not (run and (about := read_run(run))):
        raise UserError(f"{checkpoint} can only be resumed where it was written, in its run's checkpoints/.")
    return state | {"kind": about["kind"], "config": json.loads(read_text(run / "config.json"))}


def adopt(checkpoint: Path, folder: Path, kind: str) -> None:
    """Make another run's checkpoint this one's, with the metrics and episodes up to it. That run stays as it is."""
    state, source = verified_state(checkpoint), run_of_checkpoint(checkpoint)
    holds_secrets = first_format(state) == 1 and bool(find_secrets(state.get("config")))
    if holds_secrets:
        state["config"] = without_secrets(state["config"])
    run = RunDirectory(folder, kind, queued=True)
    for name in RECORD_FILES:
        lines = JsonLines(folder / name)
        lines.rewind(0, Path(f"{run.log_stem}.rewound.{name}"))
        if source and (source / name).exists():
            if holds_secrets:
                for record in read_lines(source / name, state["monitor"][name]):
                    lines.append([redact_record(record)])
            else:
                lines.copy_start_of(source / name, state["monitor"][name])
        state["monitor"][name] = lines.durable_size()
    run.update(origin=str(checkpoint), first_format=first_format(state))
    with atomic_folder(checkpoint_path(folder, state["step"])) as draft:
        # A checkpoint's files are never changed in place, so two runs can share them.
        shutil.copytree(checkpoint, draft, copy_function=link_or_copy, dirs_exist_ok=True)
        write_state(draft, state)


def unshare_records(folder: Path) -> None:
    """Give a run that was copied as hard links its own metrics and episodes, which are changed in place."""
    for file in (folder / name for name in RECORD_FILES):
        if file.exists() and file.stat().st_nlink > 1:
            shutil.copy2(file, draft_path(file))
            draft_path(file).replace(file)


def set_aside_later(checkpoint: Path, run: RunDirectory) -> dict[Path, Path]:
    """Move the run's later checkpoints to `superseded/`. Returns where each was, and is."""
    own = list(list_checkpoints(run.path).values())
    later = own[own.index(checkpoint) + 1 :] if checkpoint in own else []
    if not later:
        return {}
    verified_state(checkpoint)
    (aside := run.path / "superseded" / f"{later[-1].name}-{run.log_stem.name}").mkdir(parents=True, exist_ok=True)
    print(f"The checkpoints after {checkpoint.name} move to {aside}")
    return {folder: folder.rename(aside / folder.name) for folder in reversed(later)}
