"""A run as a Slurm job. The job is the same command, on the stored config and with --resume, so a requeue goes on."""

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
SCRIPT = "RAMET_JOB_SCRIPT"
SECONDS_TO_SAVE = 120
ANSWER_SECONDS = 120


def current_job_id() -> str | None:
    """The id of the job, if this process is one that `job_script` started."""
    return os.environ.get("SLURM_JOB_ID") if os.environ.get(IN_JOB) else None


def check_script_belongs_to(run: Path) -> None:
    """Refuse the `job.sh` of a copied run, whose paths are still those of the original."""
    if not os.environ.get(IN_JOB):
        return
    scripts = [os.environ.get(SCRIPT, "")]
    if job := current_job_id():
        # Slurm runs its own copy of the script, and remembers where it came from.
        with suppress(UserError):
            scripts += re.findall(r"^ *Command=(.+)$", run_slurm_command("scontrol", "show", "job", job), re.MULTILINE)
    for folder in (Path(script).parent for script in scripts if os.path.isabs(script)):
        if (folder / "run.json").exists() and folder.resolve() != run.resolve():
            raise UserError(
                f"The job script in {folder} was written for the run {run}. To go on with the copy, "
                f"give ramet its config, which writes a new script: @ {folder / 'config.json'} --resume"
            )


def job_script(command: str, slurm: SlurmConfig, deployment: DeploymentConfig, run: Path) -> str:
    gpus = deployment.gpus_per_node
    options = {
        "job-name": slurm.job_name or run.name,
        "nodes": deployment.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": plan_processes(deployment).devices_per_node if gpus == "auto" else gpus or None,
        "exclusive": True,
        "mem": 0,
        "requeue": True,
        "signal": f"B:TERM@{SECONDS_TO_SAVE}",
        "output": str(run / "logs" / "slurm.log").replace("%", "%%"),
        "open-mode": "append",
        **slurm.model_dump(include={"partition", "account", "time", "nodelist", "exclude"}),
        **{key.replace("_", "-"): value for key, value in slurm.options.items()},
    }
    for key in secret_options(slurm):
        del options[key]
    pre_run_command = slurm.pre_run_command
    if without_secrets(pre_run_command) != pre_run_command:
        variable = secret_variable_name({"slurm": slurm.model_dump()}, ("slurm", "pre_run_command"))
        pre_run_command = f'eval "${variable}"'
    launch = [sys.executable, "-m", "ramet", command, "@", str(run / "config.json"), "--resume"]
    lines = [
        "#!/usr/bin/env bash",
        *(_directive(key, value) for key, value in options.items() if value is not None and value is not False),
        "set -e",
        f'export {SCRIPT}="$(realpath -s "$0")"',
        *filter(None, [pre_run_command]),
        f"export {IN_JOB}=1",
        f"exec {shlex.join(launch)}",
    ]
    return "\n".join(lines) + "\n"


def secret_options(slurm: SlurmConfig) -> dict[str, Any]:
    """Return the options that hold a secret. They go on the command line of sbatch, and not into the script."""
    stored = without_secrets(slurm.options)
    return {key.replace("_", "-"): value for key, value in slurm.options.items() if stored[key] != value}


def submit_held(script: Path, variables: dict[str, str], options: dict[str, Any]) -> str:
    """The job's id. It starts after `release`, with `variables` beside our own."""
    try:
        flags = [f"--{key}={value}" for key, value in options.items()]
        answer = run_slurm_command("sbatch", "--parsable", "--hold", *flags, str(script), variables=variables)
        return answer.split()[-1].partition(";")[0]
    except UserError as error:
        if "gres" in str(error).lower() or "node configuration" in str(error):
            raise UserError(f"{error}\nOn a cluster without GPUs, set deployment.gpus_per_node = 0.") from None
        raise


def release(job: str) -> None:
    run_slurm_command("scontrol", "release", job)


def is_queued(job: str) -> bool:
    """Whether the job waits or runs."""
    return job in run_slurm_command("squeue", "--me", "--noheader", "--format=%i").split()


def run_slurm_command(*command: str, variables: dict[str, str] | None = None) -> str:
    environment = os.environ | (variables or {})
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=ANSWER_SECONDS, env=environment)
    except OSError as error:
        raise UserError(f"[slurm] needs {command[0]}, which cannot be run here: {error.strerror}.") from None
    except subprocess.TimeoutExpired:
        raise UserError(f"Slurm did not answer {command[0]} within {ANSWER_SECONDS} s.") from None
    if done.returncode:
        raise UserError(f"Slurm refused: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


def _directive(key: str, value: object) -> str:
    """sbatch reads these lines itself, and its quoting is not the shell's."""
    if "\n" in str(value):
        raise UserError(f"The Slurm option {key} cannot hold a line break: {value!r}")
    escaped = str(value).replace("\\", "\\\\").replace('"', '\\"')
    return f"#SBATCH --{key}" if value is True else f'#SBATCH --{key}="{escaped}"'
