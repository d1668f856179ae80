"""The commands that write a run directory, and all that they do before and after their own work."""

import importlib
import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ramet.durable import remove_folder, write_json
from ramet.errors import RunError, UserError
from ramet.launch.cluster import slurm
from ramet.launch.config import CommandConfig, RLConfig, SFTConfig, TrainingConfig
from ramet.launch.eval_config import EvalConfig
from ramet.launch.loader import fixed_changes, load_dict
from ramet.launch.stopping import Stop, Stopped, run_to_completion
from ramet.monitor import run_directory
from ramet.monitor.checkpoints import list_checkpoints
from ramet.monitor.config import HEARTBEAT_VARIABLE
from ramet.monitor.destinations import check_installed
from ramet.monitor.monitor import Monitor
from ramet.text_files import read_text

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Command:
    summary: str
    schema: type[CommandConfig]
    module: str
    """Has `async main(config, monitor, stop)`, and `check(config, offline, thorough)`, which lists what it skipped.

    A thorough check also tries what `main` would find out in its first moments, such as that an environment loads.
    """


COMMANDS = {
    "rl": Command("train by reinforcement learning", RLConfig, "ramet.launch.rl"),
    "sft": Command("train on example conversations or text", SFTConfig, "ramet.launch.sft"),
    "eval": Command("measure a model; `eval compare A B` compares runs", EvalConfig, "ramet.launch.eval"),
}


def run_dict(name: str, data: Mapping[str, Any], *, resume: bool, clean: bool) -> Path:
    if name not in COMMANDS:
        raise UserError(f"ramet.run takes one of {', '.join(map(repr, COMMANDS))}, not {name!r}.")
    return launch(name, load_dict(COMMANDS[name].schema, data), resume=resume, clean=clean, dry_run=False)


def launch(name: str, config: CommandConfig, *, resume: bool, clean: bool, dry_run: bool) -> Path:
    command = importlib.import_module(COMMANDS[name].module)
    config.output_dir = config.output_dir.expanduser().absolute()
    folder = config.output_dir / config.run.name if config.run.name else None
    if resume and not folder:
        raise UserError("--resume needs to know which run: set --run.name, or give the run's config.json.")
    existed = bool(folder and folder.exists())
    job = config.slurm if isinstance(config, TrainingConfig) and not slurm.own_job() else None
    if folder:
        run_directory.check_destination(folder, name, resume, clean)
        if job:
            _check_not_queued(folder)
        if clean:
            _check_holds_no_input(folder, config)
        if resume and list_checkpoints(folder):
            _check_resumable(folder, config)
    if folder and slurm.own_job():
        return _run_as_the_job(name, command, config, folder)
    check_installed(config.monitors)
    skipped = command.check(config, offline=dry_run, thorough=dry_run or bool(job) or (clean and existed))
    if dry_run:
        print("The config is valid.", *(f"Not checked: {check}." for check in skipped), sep="\n")
        if job:
            print(f"\nThe job would be:\n\n{_job_script(name, config, folder or config.output_dir / name)}")
        return folder or config.output_dir
    folder = folder or run_directory.reserve(config.output_dir, time.strftime(f"{name}-%Y%m%d-%H%M%S"))
    config.run.name = folder.name
    with run_directory.claim(folder):
        run_directory.check_destination(folder, name, resume, clean)
        if clean:
            run_directory.empty(folder)
        with _undone_if_refused(folder, existed):
            run = run_directory.RunDirectory(folder, name, queued=bool(job))
            write_json(folder / "config.json", config.model_dump(mode="json", context="stored"))
            if not job:
                _supervise(command, config, Monitor(run, config))
                return folder
            (folder / "job.sh").write_text(_job_script(name, config, folder), encoding="utf-8")
            secrets = {HEARTBEAT_VARIABLE: config.heartbeat.address} if config.heartbeat else {}
            job_id = slurm.submit_held(folder / "job.sh", secrets)
            run_directory.RunDirectory(folder, name, job_id, queued=True)
    slurm.release(job_id)  # only now can it claim the folder
    print(f"Run directory: {folder}\nSubmitted Slurm job {job_id}. Its output goes to logs/slurm.log there.")
    return folder


def _run_as_the_job(name: str, command: Any, config: CommandConfig, folder: Path) -> Path:
    """Its submission has checked and stored the config. Nobody watches it, so even a mistake is left in `run.json`."""
    with run_directory.claim(folder):
        _supervise(command, config, Monitor(run_directory.RunDirectory(folder, name, slurm.own_job()), config))
    return folder


def _job_script(name: str, config: CommandConfig, folder: Path) -> str:
    assert isinstance(config, TrainingConfig) and config.slurm
    return slurm.job_script(name, config.slurm, config.deployment, folder)


def _check_not_queued(folder: Path) -> None:
    if (job := (run_directory.read_run(folder) or {}).get("slurm_job")) and slurm.is_queued(job):
        raise UserError(f"The run {folder} has the Slurm job {job}, which has not ended. To end it: scancel {job}")


@contextmanager
def _undone_if_refused(folder: Path, existed: bool) -> Iterator[None]:
    """A mistake that is found before anything is recorded leaves the folder as it was: absent, or an earlier run."""

    def recorded() -> int:
        return sum(file.stat().st_size for file in folder.glob("*.jsonl"))

    files = [file for file in (folder / "run.json", folder / "config.json") if file.exists()]
    earlier, size = {file: json.loads(read_text(file)) for file in files}, recorded()
    try:
        yield
    except UserError as error:
        if recorded() == size:
            for file, content in earlier.items():
                write_json(file, content)
            if not existed and str(folder) not in str(error):  # or the message points to a log in there
                remove_folder(folder)
        raise


def _supervise(command: Any, config: CommandConfig, monitor: Monitor) -> None:
    """Run the command, and leave its fate in `run.json`."""
    run = monitor.run
    try:
        monitor.say(f"Run directory: {run.path}")
        with Stop() as stop:
            run_to_completion(command.main(config, monitor, stop))
        run.set_status("done")
    except Stopped:
        run.set_status("stopped")
        monitor.say(f"Stopped. To go on, run the same command with: --run.name {config.run.name} --resume")
    except (UserError, RunError) as error:
        logger.info("The run failed: %s", error)
        run.set_status("failed", str(error))
        raise
    except Exception as error:
        logger.info("The run failed.", exc_info=True)
        message = f"{type(error).__name__}: {error}\nThe traceback is in {monitor.log}."
        run.set_status("failed", message)
        raise RunError(message) from error
    finally:
        monitor.close()


def _check_holds_no_input(folder: Path, config: CommandConfig) -> None:
    pending: list[Any] = [config.model_dump(mode="json", exclude={"output_dir", "run"})]
    while pending:
        if isinstance(value := pending.pop(), dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str) and os.sep in value:
            path = value.partition(":")[0]
            if os.path.exists(path) and Path(path).resolve().is_relative_to(folder.resolve()):
                raise UserError(f"--clean would delete {folder}, and the config reads {path}. Set another run.name.")


def _check_resumable(folder: Path, config: CommandConfig) -> None:
    stored = load_dict(type(config), json.loads(read_text(folder / "config.json")))
    if changes := fixed_changes(stored.model_dump(mode="json"), config):
        raise UserError("\n  ".join([f"The run {folder} cannot be resumed with these changes:", *changes]))
