"""Running a training command as a Slurm job: writing the job script, and submitting it.

The script runs the same ramet command again, on the config that is stored in the run directory and with `--resume`.
So a job that Slurm requeues continues from its latest checkpoint. The script is stored too, as `job.sh`, and therefore
holds no secret: secrets reach the job through its environment, or on the command line of `sbatch`.
"""

import os
import re
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from ramet.cluster.config import DeploymentConfig, SlurmConfig
from ramet.cluster.placement import plan_processes
from ramet.errors import UserError
from ramet.redaction import secret_variable_name, without_secrets

IN_JOB = "RAMET_IN_SLURM_JOB"
"""The variable by which the job script tells ramet to run here, and not to submit another job."""
SCRIPT_VARIABLE = "RAMET_JOB_SCRIPT"
"""The variable in which the job script leaves its own path."""
SECONDS_TO_SAVE = 120
"""Slurm sends the run SIGTERM this long before the job's time limit."""
COMMAND_TIMEOUT_SECONDS = 120


def job_script(command: str, slurm: SlurmConfig, deployment: DeploymentConfig, run: Path) -> str:
    """Return the text of the job script that runs `ramet <command>` for the run directory `run`."""
    lines = ["#!/usr/bin/env bash"]
    for key, value in _sbatch_options(slurm, deployment, run).items():
        if value is not None and value is not False:
            lines.append(_directive(key, value))
    lines.append("set -e")
    lines.append(f'export {SCRIPT_VARIABLE}="$(realpath -s "$0")"')
    if without_secrets(slurm.pre_run_command) != slurm.pre_run_command:
        # The command holds a secret, so the script takes it from the variable in which the job gets it.
        variable = secret_variable_name({"slurm": slurm.model_dump()}, ("slurm", "pre_run_command"))
        lines.append(f'eval "${variable}"')
    elif slurm.pre_run_command:
        lines.append(slurm.pre_run_command)
    lines.append(f"export {IN_JOB}=1")
    arguments = [sys.executable, "-m", "ramet", command, "@", str(run / "config.json"), "--resume"]
    lines.append(f"exec {shlex.join(arguments)}")
    return "\n".join(lines) + "\n"


def _sbatch_options(slurm: SlurmConfig, deployment: DeploymentConfig, run: Path) -> dict[str, Any]:
    """Return the options for the script's #SBATCH lines. One whose value is None or False is not to be written."""
    gpus = deployment.gpus_per_node
    if gpus == "auto":
        gpus = plan_processes(deployment).devices_per_node
    options = {
        "job-name": slurm.job_name or run.name,
        "nodes": deployment.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": gpus or None,
        "exclusive": True,
        "mem": 0,  # To Slurm, this means all of a node's memory.
        "requeue": True,
        "signal": f"B:TERM@{SECONDS_TO_SAVE}",
        "output": str(run / "logs" / "slurm.log").replace("%", "%%"),
        "open-mode": "append",
        **slurm.model_dump(include={"partition", "account", "time", "nodelist", "exclude"}),
        **{key.replace("_", "-"): value for key, value in slurm.options.items()},
    }
    for key in secret_options(slurm):
        del options[key]
    return options


def _directive(key: str, value: object) -> str:
    """Return one #SBATCH line. sbatch parses these lines itself, and its quoting differs from the shell's."""
    if "\n" in str(value):
        raise UserError(f"The Slurm option {key} cannot hold a line break: {value!r}")
    if value is True:
        return f"#SBATCH --{key}"
    escaped = str(value).replace("\\", "\\\\").replace('"', '\\"')
    return f'#SBATCH --{key}="{escaped}"'


def secret_options(slurm: SlurmConfig) -> dict[str, Any]:
    """Return the options that hold a secret. They go on the command line of sbatch, and not into the script."""
    redacted = without_secrets(slurm.options)
    return {key.replace("_", "-"): value for key, value in slurm.options.items() if redacted[key] != value}


def submit_held(script: Path, variables: dict[str, str], options: dict[str, Any]) -> str:
    """Submit a job that does not start until `release` is called, and return its id.

    The job gets this process's environment with `variables` added. `options` go on the command line of sbatch.
    """
    flags = [f"--{key}={value}" for key, value in options.items()]
    try:
        output = run_slurm_command("sbatch", "--parsable", "--hold", *flags, str(script), variables=variables)
    except UserError as error:
        if "gres" in str(error).lower() or "node configuration" in str(error):
            raise UserError(f"{error}\nOn a cluster without GPUs, set deployment.gpus_per_node = 0.") from None
        raise
    # The output ends with "id", or with "id;cluster".
    return output.split()[-1].partition(";")[0]


def release(job_id: str) -> None:
    """Let a job from `submit_held` start."""
    run_slurm_command("scontrol", "release", job_id)


def is_queued(job_id: str) -> bool:
    """Return whether one of this user's jobs is still waiting or running."""
    return job_id in run_slurm_command("squeue", "--me", "--noheader", "--format=%i").split()


def current_job_id() -> str | None:
    """Return the id of the Slurm job if one of ramet's job scripts started this process, and None otherwise."""
    return os.environ.get("SLURM_JOB_ID") if os.environ.get(IN_JOB) else None


def check_script_belongs_to(run: Path) -> None:
    """Refuse to go on if this process was started by the `job.sh` of another run directory.

    That happens when a run has been copied: the copy's script still names the original, and would write into it.
    """
    if not os.environ.get(IN_JOB):
        return
    scripts = [os.environ.get(SCRIPT_VARIABLE, "")]
    job_id = current_job_id()
    if job_id:
        # Slurm runs its own copy of the script, but remembers where it came from.
        with suppress(UserError):
            description = run_slurm_command("scontrol", "show", "job", job_id)
            scripts += re.findall(r"^ *Command=(.+)$", description, re.MULTILINE)
    for script in scripts:
        folder = Path(script).parent
        if os.path.isabs(script) and (folder / "run.json").exists() and folder.resolve() != run.resolve():
            raise UserError(
                f"The job script in {folder} was written for the run {run}. To go on with the copy, "
                f"give ramet its config, which writes a new script: @ {folder / 'config.json'} --resume"
            )


def run_slurm_command(*command: str, variables: dict[str, str] | None = None) -> str:
    """Run one of Slurm's programs with `variables` added to the environment, and return its output.

    Any failure is raised as a `UserError`.
    """
    environment = os.environ | (variables or {})
    program = command[0]
    try:
        result = subprocess.run(
            command, capture_output=True, text=True, timeout=COMMAND_TIMEOUT_SECONDS, env=environment
        )
    except OSError as error:
        raise UserError(f"[slurm] needs {program}, which cannot be run here: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise UserError(f"Slurm did not answer {program} within {COMMAND_TIMEOUT_SECONDS} s.") from None
    if result.returncode:
        raise UserError(f"Slurm refused: {result.stderr.strip() or result.stdout.strip()}")
    return result.stdout
