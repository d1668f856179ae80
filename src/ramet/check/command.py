"""`ramet check`: a config's own model, and its environments or data, tried on one small batch.

`trial` has the order of the checks. Each gives findings, which `report` prints.
"""

import logging
import shutil
import tempfile
import traceback
from pathlib import Path

from ramet.check.report import Report, Warnings
from ramet.config.loader import load_arguments, read_config_file, split_arguments
from ramet.config.schemas import RLConfig, SFTConfig
from ramet.errors import RunError, UserError
from ramet.recipes import rl, sft
from ramet.system.signals import run_to_completion

USAGE = """usage: ramet check @ FILE... [--dotted.key VALUE]...

Takes the files and flags of `ramet rl` or `ramet sft`, and tries them on one small batch.
It writes no run directory, and exits with 1 if a check fails."""


def main(arguments: list[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(USAGE)
        return
    config = _load(arguments)
    _preflight(config)
    from ramet.check.suite import try_out  # brings in torch, which help and mistakes do without

    report, logs = Report(), Path(tempfile.mkdtemp(prefix="ramet-check-"))
    mentioned = ""
    warnings = Warnings()
    logging.getLogger("ramet").addHandler(warnings)
    try:
        run_to_completion(try_out(config, report, logs / "check"))
    except (UserError, RunError) as error:
        mentioned = str(error)
        raise
    except Exception as error:
        (log := logs / "check.log").write_text(traceback.format_exc(), encoding="utf-8")
        mentioned = f"{type(error).__name__}: {error}\nThe traceback is in {log}."
        raise RunError(mentioned) from error
    finally:
        logging.getLogger("ramet").removeHandler(warnings)
        if str(logs) not in "".join([mentioned, *warnings.messages, *map(str, report.findings)]):
            shutil.rmtree(logs)
    report.conclude()


def _load(arguments: list[str]) -> RLConfig | SFTConfig:
    files, flags = split_arguments(arguments)
    tables = {key for file in files for key in read_config_file(file).children()} | {flag.parts[0] for flag in flags}
    if "orchestrator" in tables:
        return load_arguments(RLConfig, arguments)
    if "data" in tables:
        return load_arguments(SFTConfig, arguments)
    raise UserError("ramet check takes an RL config, which has [orchestrator], or an SFT config, which has [data].")


def _preflight(config: RLConfig | SFTConfig) -> None:
    """What the run itself would refuse."""
    if isinstance(config, SFTConfig):
        sft.check(config, offline=False, thorough=True)
    else:
        rl.check(config, offline=False, thorough=True)
