"""The entry point of `ramet check`, which tries an RL or SFT config on one small batch before a long run.

This module loads the config and handles errors and log files. The checks themselves are run by `suite`.
"""

import logging
import shutil
import tempfile
import traceback
from pathlib import Path

from ramet.check.report import Report, WarningPrinter
from ramet.config.loader import load_arguments, read_config_file, split_arguments
from ramet.config.schemas import RLConfig, SFTConfig
from ramet.errors import RunError, UserError
from ramet.recipes import rl, sft
from ramet.system.signals import run_to_completion

USAGE = """usage: ramet check @ FILE... [--dotted.key VALUE]...

Takes the files and flags of `ramet rl` or `ramet sft`, and tries them on one small batch.
It writes no run directory, and exits with 1 if a check fails."""


def main(arguments: list[str]) -> None:
    """Run the command. Raise a `UserError` for a bad config, and a `RunError` if a check fails."""
    if "-h" in arguments or "--help" in arguments:
        print(USAGE)
        return
    config = _load_config(arguments)
    # Whatever the run itself would refuse is refused first.
    if isinstance(config, SFTConfig):
        sft.check(config, offline=False, thorough=True)
    else:
        rl.check(config, offline=False, thorough=True)

    from ramet.check.suite import run_checks  # This imports torch, which --help and a bad config need not wait for.

    report = Report()
    log_folder = Path(tempfile.mkdtemp(prefix="ramet-check-"))
    error_message = ""
    warnings = WarningPrinter()
    logging.getLogger("ramet").addHandler(warnings)
    try:
        run_to_completion(run_checks(config, report, log_folder / "check"))
    except (UserError, RunError) as error:
        error_message = str(error)
        raise
    except Exception as error:
        log_file = log_folder / "check.log"
        log_file.write_text(traceback.format_exc(), encoding="utf-8")
        error_message = f"{type(error).__name__}: {error}\nThe traceback is in {log_file}."
        raise RunError(error_message) from error
    finally:
        logging.getLogger("ramet").removeHandler(warnings)
        # The logs are kept only if the user has been told to look at one of them.
        shown_texts = [error_message, *warnings.messages, *map(str, report.findings)]
        if not any(str(log_folder) in text for text in shown_texts):
            shutil.rmtree(log_folder)
    report.conclude()


def _load_config(arguments: list[str]) -> RLConfig | SFTConfig:
    """Load the arguments as an RL config or as an SFT config, depending on which top-level tables they set."""
    files, flags = split_arguments(arguments)
    top_level_keys = {flag.parts[0] for flag in flags}
    for file in files:
        top_level_keys.update(read_config_file(file).children())
    if "orchestrator" in top_level_keys:
        return load_arguments(RLConfig, arguments)
    if "data" in top_level_keys:
        return load_arguments(SFTConfig, arguments)
    raise UserError("ramet check takes an RL config, which has [orchestrator], or an SFT config, which has [data].")
