"""The commands that write a run directory, and all that they do before and after their own work."""

import importlib
import json
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ramet.durable import remove_folder, write_json
from ramet.errors import RunError, UserError
from ramet.launch.config import CommandConfig, RLConfig, SFTConfig
from ramet.launch.eval_config import EvalConfig
from ramet.launch.loader import fixed_changes, load_dict
from ramet.launch.stopping import Stop, Stopped, run_to_completion
from ramet.monitor import run_directory
from ramet.monitor.checkpoints import list_checkpoints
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
    folder = _destination(name, config, resume)
    run_directory.check_destination(folder, name, resume, clean)
    if clean:
        _check_holds_no_input(folder, config)
    if resume and list_checkpoints(folder):
        _check_resumable(folder, config)
    existed = folder.exists()
    skipped = command.check(config, offline=dry_run, thorough=dry_run or (clean and existed))
    if dry_run:
        print(f"The config is valid. The run directory would be {folder}.")
        print("".join(f"Not checked: {check}.\n" for check in skipped), end="")
        return folder
    with run_directory.claim(folder):
        run_directory.check_destination(folder, name, resume, clean)
        if clean:
            run_directory.empty(folder)
        run = run_directory.RunDirectory(folder, name)
        write_json(folder / "config.json", config.model_dump(mode="json", context="stored"))
        try:
            _supervise(command, config, Monitor(run))
        except UserError as error:
            # Nothing ran, so the mended config need not ask for --clean. Unless the message points to a log in there.
            recorded = any(file.stat().st_size for file in folder.glob("*.jsonl"))
            if not existed and not recorded and str(folder) not in str(error):
                remove_folder(folder)
            raise
    return folder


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


def _destination(name: str, config: CommandConfig, resume: bool) -> Path:
    config.output_dir = config.output_dir.expanduser().absolute()
    if config.run.name is None:
        if resume:
            raise UserError("--resume needs to know which run: set --run.name, or give the run's config.json.")
        stamp = time.strftime(f"{name}-%Y%m%d-%H%M%S")
        config.run.name = next(
            candidate
            for candidate in (stamp, *(f"{stamp}-{number}" for number in range(2, 1000)))
            if not (config.output_dir / candidate).exists()
        )
    return config.output_dir / config.run.name


def _check_holds_no_input(folder: Path, config: CommandConfig) -> None:
    if f'"{json.dumps(str(folder))[1:-1]}/' in json.dumps(config.model_dump(mode="json")):
        raise UserError(f"--clean would delete {folder}, and the config reads from there. Set another run.name.")


def _check_resumable(folder: Path, config: CommandConfig) -> None:
    stored = load_dict(type(config), json.loads(read_text(folder / "config.json")))
    if changes := fixed_changes(stored.model_dump(mode="json"), config):
        raise UserError("\n  ".join([f"The run {folder} cannot be resumed with these changes:", *changes]))
