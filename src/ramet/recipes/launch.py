"""The commands that write a run directory, and all that they do before their own work."""

import importlib
import json
import os
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ramet.checkpoint.folder import list_checkpoints, run_of_checkpoint
from ramet.cluster import slurm
from ramet.config.loader import load_dict
from ramet.config.schemas import CommandConfig, EvalConfig, RLConfig, SFTConfig, TrainingConfig
from ramet.config.stored import secret_variables
from ramet.errors import RunError, UserError
from ramet.files.durable import remove_folder, write_json
from ramet.files.text import read_text
from ramet.monitor.config import HEARTBEAT_VARIABLE
from ramet.monitor.monitor import Monitor
from ramet.monitor.sinks import check_installed
from ramet.recipes import eval_resume
from ramet.recipes import resume as resuming
from ramet.recipes.resume import Resume
from ramet.recipes.supervision import supervise
from ramet.redaction import LogScrubber, redact
from ramet.rundir import cleanup, run_directory
from ramet.rundir.run_directory import RunDirectory
from ramet.system.signals import Stop

SCRUB_SECONDS = 1.0


@dataclass(frozen=True)
class Command:
    summary: str
    schema: type[CommandConfig]
    module: str
    """Has `async main(config, monitor, stop)`, and `check(config, offline, thorough)`, which lists what it skipped.

    A thorough check also tries what `main` would find out in its first moments, such as that an environment loads.
    """


COMMANDS = {
    "rl": Command("train by reinforcement learning", RLConfig, "ramet.recipes.rl"),
    "sft": Command("train on example conversations or text", SFTConfig, "ramet.recipes.sft"),
    "eval": Command("measure a model; `eval compare A B` compares runs", EvalConfig, "ramet.recipes.eval"),
}


def run_dict(name: str, data: Mapping[str, Any], *, resume: Resume, clean: bool) -> Path:
    if name not in COMMANDS:
        raise UserError(f"ramet.run takes one of {', '.join(map(repr, COMMANDS))}, not {name!r}.")
    return launch(name, load_dict(COMMANDS[name].schema, data), resume=resume or False, clean=clean, dry_run=False)


def launch(name: str, config: CommandConfig, *, resume: Resume, clean: bool, dry_run: bool) -> Path:
    try:
        return _launch(name, config, resume, clean, dry_run)
    except (UserError, RunError) as error:
        _redact_error(error)
        raise


def _redact_error(error: Exception) -> None:
    """A script that calls `ramet.run` prints the error with its causes, so a cause that has a secret is dropped."""
    error.args = tuple(redact(part) if isinstance(part, str) else part for part in error.args)
    report = "".join(traceback.format_exception(error))
    if redact(report) != report:
        error.__cause__ = None


def _launch(name: str, config: CommandConfig, resume: Resume, clean: bool, dry_run: bool) -> Path:
    command = importlib.import_module(COMMANDS[name].module)
    config.output_dir = config.output_dir.expanduser().absolute()
    folder = config.output_dir / config.run.name if config.run.name else None
    existed = bool(folder and folder.exists())
    submits = isinstance(config, TrainingConfig) and config.slurm is not None and not slurm.current_job_id()
    if folder:
        slurm.check_script_belongs_to(folder)
        run_directory.check_destination(folder, name, resume is not False, clean)
        if submits:
            _check_not_queued(folder)
        if clean:
            _check_holds_no_input(folder, config)
    if folder and slurm.current_job_id():
        # Its submission has checked and stored the config. Nobody watches it, so even a mistake is left in `run.json`.
        with run_directory.lock_directory(folder), _replacing_the_earlier_run(folder):
            if not list_checkpoints(folder):
                resuming.say_that_it_starts_again(folder)
            _run(command, config, RunDirectory(folder, name, slurm.current_job_id()))
        return folder
    checkpoint = resuming.chosen_checkpoint(resume, name, folder)
    if resume is not False:
        if not checkpoint:
            resuming.check_there_is_a_run(config, folder)
        resuming.settle_config(name, config, folder, checkpoint)
    check_installed(config.monitors)
    if not submits and not dry_run:  # Either may be meant for a larger machine.
        from ramet.recipes.preflight import check_processes_fit  # which `--help` does without

        check_processes_fit(config)
    for model in config.models.values():
        if model.base_url:
            model.credentials()  # raises if a variable that it names is not set
    skipped = command.check(config, offline=dry_run, thorough=dry_run or submits)
    if dry_run:
        print("The config is valid.", *(f"Not checked: {check}." for check in skipped), sep="\n")
        if submits:
            print(f"\nThe job would be:\n\n{_job_script(name, config, folder or config.output_dir / name)}")
        return folder or config.output_dir
    folder = folder or run_directory.create_unique_directory(config.output_dir, time.strftime(f"{name}-%Y%m%d-%H%M%S"))
    config.run.name = folder.name
    with run_directory.lock_directory(folder):
        run_directory.check_destination(folder, name, resume is not False, clean)
        if clean:
            cleanup.set_run_aside(folder)
        elif not checkpoint:
            resuming.say_that_it_starts_again(folder)
        preparation = _prepared(folder, name, config, checkpoint, existed=existed, queued=submits, afresh=clean)
        with _replacing_the_earlier_run(folder), preparation as run:
            if not submits:
                _run(command, config, run)
                return folder
            job_id = _submit(name, config, run)
    slurm.release(job_id)  # only now can it claim the folder
    print(f"Run directory: {folder}\nSubmitted Slurm job {job_id}. Its output goes to logs/slurm.log there.")
    return folder


def _run(command: Any, config: CommandConfig, run: RunDirectory) -> None:
    # Signals are handled until the status is written, since a closed terminal sends more than one.
    with Stop(last_act=lambda: run.set_status("stopped")) as stop:
        monitor = Monitor(run, config)
        logs = LogScrubber(run.log_stem.parent)
        monitor.periodic_tasks.every(SCRUB_SECONDS, logs.scrub)
        try:
            supervise(partial(command.main, config, monitor), config.watchdog, monitor, stop)
        finally:
            logs.scrub()


def _submit(name: str, config: CommandConfig, run: RunDirectory) -> str:
    (run.path / "job.sh").write_text(_job_script(name, config, run.path), encoding="utf-8")
    assert isinstance(config, TrainingConfig) and config.slurm
    secrets = secret_variables(config.stored_with_secrets())
    if config.heartbeat:
        secrets[HEARTBEAT_VARIABLE] = config.heartbeat.address
    job_id = slurm.submit_held(run.path / "job.sh", secrets, slurm.secret_options(config.slurm))
    run.update(slurm_job=job_id)
    return job_id


def _job_script(name: str, config: CommandConfig, folder: Path) -> str:
    assert isinstance(config, TrainingConfig) and config.slurm
    return slurm.job_script(name, config.slurm, config.deployment, folder)


@contextmanager
def _replacing_the_earlier_run(folder: Path) -> Iterator[None]:
    """Settle the fate of a run that `--clean` has set aside, unless a training step has already removed it."""
    try:
        yield
    except BaseException as error:
        if not _put_back_the_earlier_run(folder) or not isinstance(error, UserError | RunError):
            raise
        logs = folder / "logs"
        message = str(error).replace(str(logs), str(folder / cleanup.FAILED_ATTEMPT / "logs"))
        raise type(error)(f"{message}\nThe earlier run in {folder} is as it was.") from error
    status = (run_directory.read_run(folder) or {}).get("status")
    if status == "done":
        cleanup.remove_replaced_runs(folder)
    elif status == "stopped" and _put_back_the_earlier_run(folder):
        print(f"The new run had no result yet, so the earlier run in {folder} is as it was.")


def _put_back_the_earlier_run(folder: Path) -> bool:
    """An evaluation that has scores stays, to be resumed. The earlier run then waits until that is done."""
    if not (folder / cleanup.REPLACED).exists():
        return False
    is_eval = (run_directory.read_run(folder) or {}).get("kind") == "eval"
    if is_eval and eval_resume.scored_sources(folder):
        return False
    return cleanup.restore_replaced_run(folder)


@contextmanager
def _prepared(
    folder: Path,
    name: str,
    config: CommandConfig,
    checkpoint: Path | None,
    *,
    existed: bool,
    queued: bool,
    afresh: bool,
) -> Iterator[RunDirectory]:
    """A mistake that is found before anything is recorded leaves the folder as it was: absent, or an earlier run."""
    files = [file for file in (folder / "run.json", folder / "config.json") if file.exists() and not afresh]
    earlier, run, moved = {file: json.loads(read_text(file)) for file in files}, None, {}
    try:
        resuming.unshare_records(folder)
        if checkpoint and run_of_checkpoint(checkpoint) != folder:
            resuming.adopt(checkpoint, folder, name)
            if about := earlier.get(folder / "run.json"):  # the checkpoint stays, so its origin must
                about["origin"] = str(checkpoint)
        run = RunDirectory(folder, name, queued=queued, afresh=afresh)
        if isinstance(config, EvalConfig):
            run.update(model_hashes=eval_resume.model_hashes(config))
        run.store_config(config.stored())
        moved = resuming.set_aside_later(checkpoint, run) if checkpoint else {}
        yield run
    except UserError as error:
        if not (run and run.recorded):
            for file, content in reversed(earlier.items()):
                write_json(file, content)
            for place, aside in reversed(moved.items()):
                aside.rename(place)
            if not existed and str(folder / "logs") not in str(error):  # or the message points to a log in there
                remove_folder(folder)
        raise
    except OSError as error:
        raise RunError(f"The run directory {folder} cannot be written: {error}") from None


def _check_not_queued(folder: Path) -> None:
    run = run_directory.read_run(folder) or {}
    job = run.get("slurm_job")
    others = [path for path in map(Path, run.get("paths", [])) if path.resolve() != folder.resolve()]
    is_the_originals = any((run_directory.read_run(other) or {}).get("slurm_job") == job for other in others)
    if job and not is_the_originals and slurm.is_queued(job):
        raise UserError(f"The run {folder} has the Slurm job {job}, which has not ended. To end it: scancel {job}")


def _check_holds_no_input(folder: Path, config: CommandConfig) -> None:
    pending: list[Any] = [config.model_dump(mode="json", exclude={"output_dir", "run"})]
    while pending:
        if isinstance(value := pending.pop(), dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str) and os.sep in value:
            path = value.partition(":")[0]
            if os.path.exists(path) and Path(path).resolve().is_relative_to(folder.resolve()):
                raise UserError(f"--clean would delete {folder}, and the config reads {path}. Set another run.name.")
