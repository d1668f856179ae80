"""The `ramet` command."""

import sys
from typing import NoReturn

from ramet.errors import RunError, UserError
from ramet.launch.commands import COMMANDS, command_named, launch
from ramet.launch.loader import describe, load_arguments
from ramet.monitor.console import plain

SWITCHES = {
    "--dry-run": "check the config, offline, and run nothing",
    "--resume": "go on from the run's latest checkpoint",
    "--clean": "delete the run directory first",
}


def main() -> NoReturn:
    try:
        _dispatch(sys.argv[1:])
    except UserError as error:
        _exit(2, f"error: {error}")
    except RunError as error:
        _exit(1, f"failed: {error}")
    except KeyboardInterrupt:
        _exit(130, "interrupted")
    sys.exit(0)


def _dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        print("usage: ramet COMMAND ...\n")
        print(*(f"  {name:<10}{command.summary}" for name, command in COMMANDS.items()), sep="\n")
        return
    name, *rest = arguments
    schema = command_named(name).schema
    if {"-h", "--help"} & set(rest):
        print(f"usage: ramet {name} @ FILE... [--dotted.key VALUE]... [{'] ['.join(SWITCHES)}]\n")
        print(*(f"  {switch:<12}{meaning}" for switch, meaning in SWITCHES.items()), "", describe(schema), sep="\n")
        return
    config = load_arguments(schema, [argument for argument in rest if argument not in SWITCHES])
    launch(name, config, resume="--resume" in rest, clean="--clean" in rest, dry_run="--dry-run" in rest)


def _exit(code: int, message: str) -> NoReturn:
    print(plain(message).plain, file=sys.stderr)
    sys.exit(code)
