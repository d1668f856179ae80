"""The entry point of the `ramet` command. It finds the subcommand, and turns errors into messages and exit codes.

Heavy modules are imported only by the subcommand that needs them, so that `--help` and typos are answered at once.
"""

import gc
import importlib
import logging
import sys
import threading
import traceback
import warnings
from types import TracebackType
from typing import Any, NamedTuple, NoReturn

from ramet.config.help import format_help
from ramet.config.loader import load_arguments
from ramet.errors import RunError, UserError, first_line, is_out_of_memory
from ramet.monitor.formatting import printable
from ramet.recipes.launch import COMMANDS, launch
from ramet.recipes.resume import Resume
from ramet.system.streams import protect_streams


class Tool(NamedTuple):
    """A subcommand that writes no run directory."""

    summary: str
    module: str
    """The module that has its `main(arguments)`."""


TOOLS = {
    "serve": Tool("serve a model to OpenAI clients, or as an engine or teacher of a run", "ramet.cli.serve"),
    "check": Tool("try an RL or SFT config on one small batch, before a long run", "ramet.check.command"),
    "export": Tool("write a checkpoint as a plain model or a LoRA adapter", "ramet.cli.export"),
    "dashboard": Tool("show the runs under a folder in a browser", "ramet.cli.dashboard"),
}
SWITCHES = {
    "--dry-run": "check the config, offline, and run nothing",
    "--resume": "[STEP | PATH] go on from the latest checkpoint, that step's or another run's, or finish an eval",
    "--clean": "start afresh, and remove the earlier run once the new one has taken a step",
}


def main() -> NoReturn:
    gc.freeze()  # The modules imported so far live for good, so no garbage collection has to walk them.
    protect_streams()
    escape_python_reports()
    try:
        _dispatch(sys.argv[1:])
    except UserError as error:
        _exit(2, f"error: {error}")
    except RunError as error:
        _exit(1, f"failed: {error}")
    except KeyboardInterrupt:
        _exit(130, "interrupted")
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        _exit(1, f"failed: The command ran out of memory: {first_line(error)}")
    sys.exit(0)


def _dispatch(arguments: list[str]) -> None:
    if not arguments or arguments[0] in ("-h", "--help"):
        _print_commands()
        return
    name, *rest = arguments
    if name in TOOLS:
        importlib.import_module(TOOLS[name].module).main(rest)
    elif arguments[:2] == ["eval", "compare"]:
        importlib.import_module("ramet.cli.compare").main(rest[1:])
    elif name not in COMMANDS:
        raise UserError(f"There is no command {name!r}. The commands are: {', '.join([*COMMANDS, *TOOLS])}.")
    elif {"-h", "--help"} & set(rest):
        _print_help(name)
    else:
        resume = _pop_resume_value(rest)
        config = load_arguments(COMMANDS[name].schema, [argument for argument in rest if argument not in SWITCHES])
        launch(name, config, resume=resume, clean="--clean" in rest, dry_run="--dry-run" in rest)


def _print_commands() -> None:
    print("usage: ramet COMMAND ...\n")
    for name, command in COMMANDS.items():
        print(f"  {name:<11}{command.summary}")
    for name, tool in TOOLS.items():
        print(f"  {name:<11}{tool.summary}")


def _print_help(name: str) -> None:
    print(f"usage: ramet {name} @ FILE... [--dotted.key VALUE]... [{'] ['.join(SWITCHES)}]\n")
    for switch, meaning in SWITCHES.items():
        print(f"  {switch:<12}{meaning}")
    print(f"\n{format_help(COMMANDS[name].schema)}")


def _pop_resume_value(arguments: list[str]) -> Resume:
    """Return what `--resume` asks for, and remove its value from `arguments`. If it is given twice, the last counts."""
    resume: Resume = False
    for index, argument in enumerate(arguments):
        switch, _, value = argument.partition("=")
        if switch != "--resume":
            continue
        arguments[index] = switch
        following = arguments[index + 1 : index + 2]
        if argument == switch and following and not following[0].startswith(("--", "@")):
            value = arguments.pop(index + 1)
        resume = int(value) if value.isdecimal() else (value or True)
    return resume


def _exit(code: int, message: str) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(code)


def escape_python_reports() -> None:
    """Escape the control characters in what Python itself prints: tracebacks, warnings and stray log records.

    Any of them may quote a model's output or a web page, which must not be able to drive the terminal.
    This changes the whole interpreter, so it is only for a process that is ramet's own.
    """
    sys.excepthook = _print_exception
    threading.excepthook = _print_thread_exception
    sys.unraisablehook = _print_ignored_exception

    format_warning = warnings.formatwarning
    warnings.formatwarning = lambda *details, **named: printable(format_warning(*details, **named))

    # Libraries bring handlers and formatters of their own, and all of them end up in this method.
    format_record = logging.Formatter.format
    logging.Formatter.format = lambda self, record: printable(format_record(self, record))  # type: ignore[method-assign]


def _print_exception(kind: type[BaseException], error: BaseException | None, frames: TracebackType | None) -> None:
    print(printable("".join(traceback.format_exception(kind, error, frames))), end="", file=sys.stderr)


def _print_thread_exception(report: threading.ExceptHookArgs) -> None:
    if report.exc_type is not SystemExit:
        print(printable(f"Exception in thread {report.thread and report.thread.name}:"), file=sys.stderr)
        _print_exception(report.exc_type, report.exc_value, report.exc_traceback)


def _print_ignored_exception(report: Any) -> None:
    print(printable(f"{report.err_msg or 'Exception ignored in'}: {report.object!r}"), file=sys.stderr)
    _print_exception(report.exc_type, report.exc_value, report.exc_traceback)
