"""The `ramet` command.

Escaping the control characters in what Python itself prints: tracebacks, warnings and stray log records.

Any of them may quote an exception of the user's code, and that may quote a model or a web page.
"""

import gc
import importlib
import logging
import sys
import threading
import traceback
import warnings
from types import TracebackType
from typing import Any, NoReturn

from ramet.config.help import format_help
from ramet.config.loader import load_arguments
from ramet.errors import RunError, UserError, first_line, is_out_of_memory
from ramet.monitor.formatting import printable
from ramet.recipes.launch import COMMANDS, launch
from ramet.recipes.resume import Resume
from ramet.system.streams import protect_streams

TOOLS = {
    "serve": "serve a model to OpenAI clients, or as an engine or teacher of a run",
    "check": "try an RL or SFT config on one small batch, before a long run",
    "export": "write a checkpoint as a plain model or a LoRA adapter",
    "dashboard": "show the runs under a folder in a browser",
}
"""Commands that write no run directory. Each is a module beside this one, with a `main(arguments)`."""
SWITCHES = {
    "--dry-run": "check the config, offline, and run nothing",
    "--resume": "[STEP | PATH] go on from the latest checkpoint, that step's or another run's, or finish an eval",
    "--clean": "start afresh, and remove the earlier run once the new one has taken a step",
}


def main() -> NoReturn:
    gc.freeze()  # what is imported stays, so no collection need walk it, not even the one at exit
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
        print("usage: ramet COMMAND ...\n")
        summaries = {name: command.summary for name, command in COMMANDS.items()} | TOOLS
        print(*(f"  {name:<11}{summary}" for name, summary in summaries.items()), sep="\n")
        return
    name, *rest = arguments
    if name in TOOLS:
        importlib.import_module("ramet.check.command" if name == "check" else f"ramet.cli.{name}").main(rest)
        return
    if arguments[:2] == ["eval", "compare"]:
        importlib.import_module("ramet.cli.compare").main(rest[1:])
        return
    if name not in COMMANDS:
        raise UserError(f"There is no command {name!r}. The commands are: {', '.join([*COMMANDS, *TOOLS])}.")
    schema = COMMANDS[name].schema
    if {"-h", "--help"} & set(rest):
        print(f"usage: ramet {name} @ FILE... [--dotted.key VALUE]... [{'] ['.join(SWITCHES)}]\n")
        print(*(f"  {switch:<12}{meaning}" for switch, meaning in SWITCHES.items()), "", format_help(schema), sep="\n")
        return
    resume = _take_resume(rest)
    config = load_arguments(schema, [argument for argument in rest if argument not in SWITCHES])
    launch(name, config, resume=resume, clean="--clean" in rest, dry_run="--dry-run" in rest)


def _take_resume(arguments: list[str]) -> Resume:
    """Takes its value, if it has one, out of `arguments`. Of several, the last counts."""
    resume: Resume = False
    for place, argument in enumerate(arguments):
        switch, _, value = argument.partition("=")
        if switch == "--resume":
            arguments[place] = switch
            if argument == switch and arguments[place + 1 :] and not arguments[place + 1].startswith(("--", "@")):
                value = arguments.pop(place + 1)
            resume = int(value) if value.isdecimal() else value or True
    return resume


def _exit(code: int, message: str) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(code)


def escape_python_reports() -> None:
    """Call this once, in a process that is ramet's own."""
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
