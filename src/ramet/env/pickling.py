"""Carries an `Environment` object, such as one from a notebook cell, to worker processes that cannot import it.

cloudpickle copies the functions and classes of `__main__` by value, so neither a notebook nor a script has to run again
in the worker. The pickle goes over the worker's socket, and never reaches the disk. `objects.py` finds such objects
in a config.
"""

import ast
import io
import linecache
import marshal
import pickle
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any, Self

from ramet.env.environment import Environment
from ramet.errors import UserError
from ramet.system.user_code import user_traceback

MARKER_PREFIX = "<Environment object"
"""The start of an `env.id` that stands for an object."""

_WITHOUT_WORKERS = 'To run it in the calling process instead, give the source "env": {"id": my_env, "workers": 0}.'


class EnvironmentObject:
    """An `Environment` that was given as an object, together with its pickle if worker processes need one."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.pickled: bytes | None = None
        self.marker = f"{MARKER_PREFIX}: {_function_name(environment.rollout)}>"
        """Stands for the object in a stored config. It is the same in a new process, so that the run can resume."""
        self.unique_name = f"{self.marker} {id(environment)}"
        """Tells this object from every other one in this process."""

    def pickle_for_workers(self, source_name: str) -> None:
        """Set `pickled`, or raise `UserError`. Every worker of the run then starts from this same snapshot."""
        if self.pickled is not None:
            return
        try:
            self.pickled = _pickle_environment(self.environment)
        except Exception as error:
            raise UserError(
                f"The environment of source {source_name!r} cannot be pickled for its worker processes"
                f"{_describe_unpicklable_field(self.environment)}: {type(error).__name__}: {error}\n"
                "Create such an object inside the rollout, or inside a function that is the environment's `setup`. "
                f"{_WITHOUT_WORKERS}"
            ) from None

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None. The config is also sent to trainer ranks, which run no environments."""
        return type(None), ()


def _function_name(function: Any) -> str:
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _describe_unpicklable_field(environment: Environment) -> str:
    """Return a clause that names the first field of the environment that cannot be pickled."""
    import cloudpickle

    for name, value in vars(environment).items():
        try:
            cloudpickle.dumps(value)
        except Exception:
            return f", because of something that its `{name}` holds or refers to"
    return ""


def _pickle_environment(environment: Environment) -> bytes:
    """Return the bytes from which `unpickle_environment` rebuilds the environment in another process.

    Besides the environment, they hold two things that cloudpickle leaves out of a function that it copies: the source
    lines, which tracebacks show, and the globals that only its annotations name, which a tool's schema needs.
    """
    import cloudpickle  # It is imported here because most runs have no environment object.

    copied_functions: list[FunctionType] = []

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, CodeType):
                # cloudpickle would replace the code's file name, which tracebacks need, by "<dynamic-code>".
                return marshal.loads, (marshal.dumps(value),)
            reduction = super().reducer_override(value)
            if isinstance(value, FunctionType) and reduction is not NotImplemented:
                copied_functions.append(value)
            return reduction

    output = io.BytesIO()
    pickler = Pickler(output)
    pickler.dump(environment)
    # One pickler writes all three parts, so that they refer to the same function objects.
    pickler.dump([(function, _annotation_globals(function)) for function in copied_functions])
    filenames = {function.__code__.co_filename for function in copied_functions}
    pickler.dump({filename: linecache.getlines(filename) for filename in filenames})
    return output.getvalue()


def _annotation_globals(function: FunctionType) -> dict[str, Any]:
    """Return the globals that string annotations name, as all do under `from __future__ import annotations`."""
    names: set[str] = set()
    for annotation in function.__annotations__.values():
        if isinstance(annotation, str):
            with suppress(SyntaxError):
                names.update(node.id for node in ast.walk(ast.parse(annotation)) if isinstance(node, ast.Name))
    return {name: function.__globals__[name] for name in names if name in function.__globals__}


def unpickle_environment(pickled: bytes) -> Environment:
    """Rebuild, in a worker process, the environment that `EnvironmentObject.pickled` holds."""
    unpickler = pickle.Unpickler(io.BytesIO(pickled))
    try:
        environment = unpickler.load()
        annotation_globals = unpickler.load()
        source_lines = unpickler.load()
    except Exception as error:
        raise UserError(
            f"A worker process cannot unpickle the object:\n{user_traceback(error)}\n{_WITHOUT_WORKERS}"
        ) from None
    for function, names in annotation_globals:
        function.__globals__.update(names)
    for filename, lines in source_lines.items():
        # With None as its modification time, linecache keeps the entry although there may be no such file.
        linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)
    return environment
