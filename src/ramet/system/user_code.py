"""Imports the user's code by name, shows its errors, and gives it the environment variables that the user set.

A config names environments, rewards, losses and algorithms by a string such as `"my_env.py:env"`, which
`import_object` resolves.
"""

import hashlib
import importlib
import importlib.util
import json
import os
import sys
import traceback
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from ramet.errors import UserError
from ramet.redaction import redact
from ramet.system import code_versions

_SAVED_VARIABLES = "RAMET_USERS_VALUES"
"""This variable holds, as JSON, the user's value of each variable that ramet overrode. Null stands for unset."""

_HIDDEN_FRAMES = (
    str(Path(__file__).parents[1]) + "/",  # ramet itself
    "<frozen ",  # the import system
    str(Path(traceback.__file__).with_name("asyncio")),
)
"""Frames whose file name starts with one of these are left out of the tracebacks that the user sees."""


def import_object(path: str) -> Any:
    """Import and return the object at `file.py:name`, `package.module:name` or `package.module.name`.

    Any failure becomes a `UserError`, which has the user's own traceback if their module raised.
    """
    separator = ":" if ":" in path else "."
    location, _, name = path.rpartition(separator)
    is_bare_file = path.endswith(".py") and ":" not in path
    if not location or not name or is_bare_file:
        raise UserError(f"{path!r} does not name an object. Write it as 'file.py:name' or 'module:name'.")

    is_file = location.endswith(".py")
    code_versions.start_tracking("" if is_file else location)
    try:
        module = _import_file(Path(location)) if is_file else _import_module(location)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{location} failed to import:\n{user_traceback(error)}") from None

    try:
        return attrgetter(name)(module)
    except AttributeError:
        public_names = ", ".join(key for key in vars(module) if not key.startswith("_"))
        raise UserError(f"{location} has no {name!r}. It has: {public_names or 'nothing'}.") from None


def user_traceback(error: BaseException) -> str:
    """Format an exception and its chain without secrets, and without the frames of ramet, importlib and asyncio."""
    report = traceback.TracebackException.from_exception(error)
    pending: list[traceback.TracebackException | None] = [report]
    while pending:
        exception = pending.pop()
        if exception:
            exception.stack[:] = [frame for frame in exception.stack if not frame.filename.startswith(_HIDDEN_FRAMES)]
            pending += [exception.__cause__, exception.__context__, *(exception.exceptions or [])]
    return redact("".join(report.format()).rstrip())


def _import_module(name: str) -> ModuleType:
    # `python -m ramet` has the working directory on its path, but the `ramet` script does not. Both must find a module.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise UserError(f"There is no file {file}.")
    # The module is named by its path and content, so two `env.py` do not collide, and a notebook sees an edited file.
    digest = hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()
    name = f"{file.stem}_{digest[:8]}"
    if name in sys.modules:
        return sys.modules[name]

    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # The file may import its neighbours.
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def startup_variables(variables: dict[str, str]) -> dict[str, str]:
    """Return the environment variables to add when starting one of ramet's Python processes.

    They are `variables`, a PYTHONPATH under which the child finds the same modules as this process, and a record of the
    values that these override. A child that runs the user's code calls `restore_environment` once it has started.
    """
    overrides = variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    saved_values = {name: os.environ.get(name) for name in overrides}
    return overrides | {_SAVED_VARIABLES: json.dumps(saved_values)}


def restore_environment() -> None:
    """Undo `startup_variables`, so that a program which the user's code starts inherits none of them."""
    saved_values = json.loads(os.environ.pop(_SAVED_VARIABLES, "{}"))
    for name, value in saved_values.items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
