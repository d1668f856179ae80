"""Launches a run: everything that happens between a loaded config and the start of its recipe.

`launch` checks the config, finds the checkpoint to resume from, and prepares the run directory.
It then runs the recipe here, submits it to Slurm, or for a dry run only reports.
A mistake that is found before the run has recorded anything leaves the directory as it was.
"""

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
from ramet.env.objects import check_objects, load_with_objects
from ramet.errors import RunError, UserError
from ramet.files.durable import remove_folder, write_json
from ramet.files.text import read_text
from ramet.monitor.config import HEARTBEAT_VARIABLE
from ramet.monitor.monitor import Monitor
from ramet.monitor.sinks import check_installed
from ramet.recipes import eval_resume
from ramet.recipes.resume import (
    Resume,
    adopt_checkpoint,
    announce_restart,
    check_can_resume,
    find_checkpoint,
    set_aside_later_checkpoints,
    unshare_records,
)
from ramet.recipes.supervision import RunContext, StepCallback, supervise
from ramet.redaction import LogScrubber, redact
from ramet.rundir import cleanup, run_directory
from ramet.rundir.run_directory import RunDirectory
from ramet.system.signals import Stop

SCRUB_SECONDS = 1.0
"""Secrets are removed from the logs of other programs at this interval."""


@dataclass(frozen=True)
class Command:
    """A command that writes a run directory."""

    summary: str
    schema: type[CommandConfig]
    module: str
    """The module of its recipe, which is imported only when it is needed. It has two functions.

    `async main(config, context)` does the work.
    `check(config, offline, thorough)` refuses a config that cannot run, and returns the checks that it skipped.
    A thorough check also tries what `main` would find out in its first moments, such as whether an environment loads.
    """


COMMANDS = {
    "rl": Command("train by reinforcement learning", RLConfig, "ramet.recipes.rl"),
    "sft": Command("train on example conversations or text", SFTConfig, "ramet.recipes.sft"),
    "eval": Command("measure a model; `eval compare A B` compares runs", EvalConfig, "ramet.recipes.eval"),
}


def launch_from_dict(
    name: str, data: Mapping[str, Any], *, resume: Resume, clean: bool, on_step: StepCallback | None
) -> Path:
    """Do what `launch` does, for the arguments of `ramet.run`."""
    if name not in COMMANDS:
        raise UserError(f"ramet.run takes one of {', '.join(map(repr, COMMANDS))}, not {name!r}.")
    config = load_with_objects(partial(load_dict, COMMANDS[name].schema), data)
    if on_step is not None:
        if not callable(on_step):
            raise UserError("on_step must be a function that takes a step's number and its metrics.")
        if not isinstance(config, TrainingConfig):
            raise UserError("An evaluation has no steps, so on_step would never be called. Leave it out.")
        if config.slurm:
            raise UserError("A Slurm job runs in another process, which cannot call on_step. Leave out one of them.")
    return launch(name, config, resume=resume or False, clean=clean, dry_run=False, on_step=on_step)


def launch(
    name: str, config: CommandConfig, *, resume: Resume, clean: bool, dry_run: bool, on_step: StepCallback | None = None
) -> Path:
    """Run, submit or only check the command of this name, and return its run directory."""
    try:
        return _Launch(name, config, resume, clean, dry_run, on_step).start()
    except (UserError, RunError) as error:
        _redact_error(error)
        raise


@dataclass
class _Launch:
    name: str
    config: CommandConfig
    resume: Resume
    clean: bool
    dry_run: bool
    on_step: StepCallback | None

    def start(self) -> Path:
        config = self.config
        check_objects(config.sources, for_slurm=self._submits)
        config.output_dir = config.output_dir.expanduser().absolute()
        # A run without a name gets its folder only once the config has passed its checks.
        folder = config.output_dir / config.run.name if config.run.name else None
        existed = bool(folder and folder.exists())
        if folder:
            self._check_folder(folder)
            if slurm.current_job_id():
                return self._run_as_slurm_job(folder)

        checkpoint = find_checkpoint(self.resume, self.name, folder)
        if self._resumes:
            check_can_resume(self.name, config, folder, checkpoint)
        skipped_checks = self._check_config()
        if self.dry_run:
            self._report_dry_run(skipped_checks, folder)
            return folder or config.output_dir

        if folder is None:
            default_name = time.strftime(f"{self.name}-%Y%m%d-%H%M%S")
            folder = run_directory.create_unique_directory(config.output_dir, default_name)
        config.run.name = folder.name
        self._run_or_submit(folder, checkpoint, existed)
        return folder

    @property
    def _recipe(self) -> Any:
        return importlib.import_module(COMMANDS[self.name].module)

    @property
    def _resumes(self) -> bool:
        return self.resume is not False

    @property
    def _submits(self) -> bool:
        """Whether the run is to be handed to Slurm. Inside the job, the same config runs."""
        uses_slurm = isinstance(self.config, TrainingConfig) and self.config.slurm is not None
        return uses_slurm and not slurm.current_job_id()

    def _check_folder(self, folder: Path) -> None:
        slurm.check_script_belongs_to(folder)
        run_directory.check_destination(folder, self.name, self._resumes, self.clean)
        if self._submits:
            _check_not_queued(folder)
        if self.clean:
            _check_holds_no_input(folder, self.config)

    def _check_config(self) -> list[str]:
        from ramet.recipes.preflight import check_machine_is_large_enough  # `--help` does without this import.

        check_installed(self.config.monitors)
        runs_now = not (self._submits or self.dry_run)
        if runs_now:  # Otherwise, the config may be meant for a larger machine.
            check_machine_is_large_enough(self.config)
        for model in self.config.models.values():
            if model.base_url:
                model.credentials()  # This raises if the variable with the key is not set.
        return self._recipe.check(self.config, offline=self.dry_run, thorough=not runs_now)

    def _report_dry_run(self, skipped_checks: list[str], folder: Path | None) -> None:
        print("The config is valid.")
        for check in skipped_checks:
            print(f"Not checked: {check}.")
        if self._submits:
            print(f"\nThe job would be:\n\n{self._job_script(folder or self.config.output_dir / self.name)}")

    def _run_or_submit(self, folder: Path, checkpoint: Path | None, existed: bool) -> None:
        with run_directory.lock_directory(folder):
            # Another process may have used the folder since it was last checked.
            run_directory.check_destination(folder, self.name, self._resumes, self.clean)
            if self.clean:
                cleanup.set_run_aside(folder)
            elif not checkpoint:
                announce_restart(folder)
            with _replacing_earlier_run(folder), self._prepared_directory(folder, checkpoint, existed) as run:
                if not self._submits:
                    self._run(run)
                    return
                job_id = self._submit(run)
        slurm.release(job_id)  # The job was held until now, because it needs the folder's lock.
        print(f"Run directory: {folder}\nSubmitted Slurm job {job_id}. Its output goes to logs/slurm.log there.")

    def _run_as_slurm_job(self, folder: Path) -> Path:
        """Run a config that was checked and stored at submission. Nobody watches, so any error stays in `run.json`."""
        with run_directory.lock_directory(folder), _replacing_earlier_run(folder):
            if not list_checkpoints(folder):
                announce_restart(folder)
            self._run(RunDirectory(folder, self.name, slurm.current_job_id()))
        return folder

    def _run(self, run: RunDirectory) -> None:
        # Signals are handled until the status is written, since a terminal that closes sends more than one.
        with Stop(before_forced_exit=lambda: run.set_status("stopped")) as stop:
            monitor = Monitor(run, self.config)
            scrubber = LogScrubber(run.log_stem.parent)
            monitor.periodic_tasks.every(SCRUB_SECONDS, scrubber.scrub)
            try:
                supervise(self._recipe.main, self.config, RunContext(monitor, stop, self.on_step))
            finally:
                scrubber.scrub()

    def _submit(self, run: RunDirectory) -> str:
        config = self.config
        assert isinstance(config, TrainingConfig) and config.slurm
        script = run.path / "job.sh"
        script.write_text(self._job_script(run.path), encoding="utf-8")
        # Secrets are never written to the run directory, so the job gets them as environment variables.
        secrets = secret_variables(config.stored_with_secrets())
        if config.heartbeat:
            secrets[HEARTBEAT_VARIABLE] = config.heartbeat.address
        job_id = slurm.submit_held(script, secrets, slurm.secret_options(config.slurm))
        run.update(slurm_job=job_id)
        return job_id

    def _job_script(self, folder: Path) -> str:
        assert isinstance(self.config, TrainingConfig) and self.config.slurm
        return slurm.job_script(self.name, self.config.slurm, self.config.deployment, folder)

    @contextmanager
    def _prepared_directory(self, folder: Path, checkpoint: Path | None, existed: bool) -> Iterator[RunDirectory]:
        """Write the run's own files. If the block finds a mistake before it has recorded anything, undo all that."""
        earlier_files = {}
        for file in (folder / "run.json", folder / "config.json"):
            if file.exists() and not self.clean:
                earlier_files[file] = json.loads(read_text(file))
        run = None
        moved_checkpoints: dict[Path, Path] = {}
        try:
            unshare_records(folder)
            if checkpoint and run_of_checkpoint(checkpoint) != folder:
                adopt_checkpoint(checkpoint, folder, self.name)
                if folder / "run.json" in earlier_files:  # The adopted checkpoint stays, and so must its origin.
                    earlier_files[folder / "run.json"]["origin"] = str(checkpoint)
            run = RunDirectory(folder, self.name, queued=self._submits, afresh=self.clean)
            if isinstance(self.config, EvalConfig):
                run.update(model_hashes=eval_resume.model_hashes(self.config))
            run.store_config(self.config.stored())
            if checkpoint:
                moved_checkpoints = set_aside_later_checkpoints(checkpoint, run)
            yield run
        except UserError as error:
            if not (run and run.recorded):
                for file, content in reversed(earlier_files.items()):
                    write_json(file, content)
                for original, moved in reversed(moved_checkpoints.items()):
                    moved.rename(original)
                points_to_a_log = str(folder / "logs") in str(error)
                if not existed and not points_to_a_log:
                    remove_folder(folder)
            raise
        except OSError as error:
            raise RunError(f"The run directory {folder} cannot be written: {error}") from None


@contextmanager
def _replacing_earlier_run(folder: Path) -> Iterator[None]:
    """Decide what becomes of the run that `--clean` has set aside, unless a training step has already removed it.

    It is removed if the new run finishes, and put back if the new run ends without a result.
    """
    try:
        yield
    except BaseException as error:
        if not _restore_earlier_run(folder) or not isinstance(error, UserError | RunError):
            raise
        message = str(error).replace(str(folder / "logs"), str(folder / cleanup.FAILED_ATTEMPT / "logs"))
        raise type(error)(f"{message}\nThe earlier run in {folder} is as it was.") from error
    status = (run_directory.read_run(folder) or {}).get("status")
    if status == "done":
        cleanup.remove_replaced_runs(folder)
    elif status == "stopped" and _restore_earlier_run(folder):
        print(f"The new run had no result yet, so the earlier run in {folder} is as it was.")


def _restore_earlier_run(folder: Path) -> bool:
    """Put back the run that `--clean` has set aside, and return whether that was done."""
    if not (folder / cleanup.REPLACED).exists():
        return False
    is_eval = (run_directory.read_run(folder) or {}).get("kind") == "eval"
    if is_eval and eval_resume.scored_sources(folder):
        return False  # An evaluation that has scores stays, to be resumed. The earlier run waits until that is done.
    return cleanup.restore_replaced_run(folder)


def _check_not_queued(folder: Path) -> None:
    """Refuse to submit a run whose earlier Slurm job has not ended."""
    run = run_directory.read_run(folder) or {}
    job = run.get("slurm_job")
    if not job:
        return
    for path in map(Path, run.get("paths", [])):
        # A copy of a run directory names the job of the original, which does not stand in the copy's way.
        if path.resolve() != folder.resolve() and (run_directory.read_run(path) or {}).get("slurm_job") == job:
            return
    if slurm.is_queued(job):
        raise UserError(f"The run {folder} has the Slurm job {job}, which has not ended. To end it: scancel {job}")


def _check_holds_no_input(folder: Path, config: CommandConfig) -> None:
    """Refuse `--clean` if the config reads a file inside the folder that would be deleted."""
    for text in _strings_in(config.model_dump(mode="json", exclude={"output_dir", "run"})):
        path = text.partition(":")[0]  # An import path has the form `file.py:name`.
        if os.sep in text and os.path.exists(path) and Path(path).resolve().is_relative_to(folder.resolve()):
            raise UserError(f"--clean would delete {folder}, and the config reads {path}. Set another run.name.")


def _strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings_in(item)


def _redact_error(error: Exception) -> None:
    """Hide secrets in an error. A script prints it with its causes, so a cause that holds a secret is dropped."""
    error.args = tuple(redact(part) if isinstance(part, str) else part for part in error.args)
    report = "".join(traceback.format_exception(error))
    if redact(report) != report:
        error.__cause__ = None
