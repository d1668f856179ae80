"""Running the user's code: importing it by name, giving it the user's variables, and showing its errors."""

import hashlib
import importlib
import importlib.util
import json
import os
import sys
import traceback
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

from ramet.errors import UserError
from ramet.redaction import redact
from ramet.system import code_versions

_USERS_VALUES = "RAMET_USERS_VALUES"
"""Holds, as JSON, what the user had in each variable that we set to start a process. Null stands for unset."""
_NOT_THE_USERS = (str(Path(__file__).parents[1]) + "/", "<frozen ", str(Path(traceback.__file__).with_name("asyncio")))


def import_object(path: str) -> Any:
    """The object at `file.py:name`, `package.module:name` or `package.module.name`."""
    where, _, name = path.rpartition(":" if ":" in path else ".")
    if not where or not name or (path.endswith(".py") and ":" not in path):
        raise UserError(f"{path!r} does not name an object. Write it as 'file.py:name' or 'module:name'.")
    code_versions.start_tracking("" if where.endswith(".py") else where)
    try:
        module = _import_file(Path(where)) if where.endswith(".py") else _import_module(where)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{where} failed to import:\n{user_traceback(error)}") from None
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        names = ", ".join(key for key in vars(module) if not key.startswith("_"))
        raise UserError(f"{where} has no {name!r}. It has: {names or 'nothing'}.") from None


def user_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    pending: list[traceback.TracebackException | None] = [report]
    while pending:
        if link := pending.pop():
            link.stack[:] = [frame for frame in link.stack if not frame.filename.startswith(_NOT_THE_USERS)]
            pending += [link.__cause__, link.__context__, *(link.exceptions or [])]
    return redact("".join(report.format()).rstrip())


def _import_module(name: str) -> ModuleType:
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # as `python -m ramet` has it, and the `ramet` script does not
    return importlib.import_module(name)


def _import_file(file: Path) -> ModuleType:
    if not file.is_file():
        raise UserError(f"There is no file {file}.")
    # Named by path and content: two `env.py` do not collide, and a notebook sees an edited file.
    name = f"{file.stem}_{hashlib.sha256(bytes(file) + file.read_bytes()).hexdigest()[:8]}"
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))  # it may import its neighbours
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def startup_variables(variables: dict[str, str]) -> dict[str, str]:
    """Return `variables` for a Python process of ours, with a PYTHONPATH that finds the launcher's modules.

    They are needed only to start it. A process that runs the user's code then calls `restore_environment`.
    """
    ours = variables | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    users_values = {name: os.environ.get(name) for name in ours}
    return ours | {_USERS_VALUES: json.dumps(users_values)}


def restore_environment() -> None:
    """Undo `startup_variables`, so that a program that the user's code starts inherits none of them."""
    for name, value in json.loads(os.environ.pop(_USERS_VALUES, "{}")).items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value
