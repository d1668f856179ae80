"""Loads the environment that a source's `env.id` names: a built-in one, or an object in the user's code."""

import inspect
from typing import Any

from ramet.env.environment import Environment
from ramet.errors import UserError
from ramet.system.user_code import import_object, user_traceback


def load_environment(path: str, args: dict[str, Any]) -> Environment:
    """Return the environment that `path` names.

    `path` is the name of a built-in environment, or the import path of an `Environment` or of a function that returns
    one. Such a function is called with `args` as keyword arguments.
    """
    if "." not in path and ":" not in path:
        return _load_builtin(path, args)

    found = import_object(path)
    if isinstance(found, Environment) and args:
        raise UserError(f"env.args is set, but {path} is an Environment and not a function that could take them.")
    if callable(found) and not inspect.iscoroutinefunction(found):
        try:
            found = found(**args)
        except UserError:
            raise
        except (Exception, SystemExit) as error:
            raise UserError(f"Calling {path} failed:\n{user_traceback(error)}") from None
    if not isinstance(found, Environment):
        raise UserError(f"{path} must be an Environment or a function that returns one, not a {type(found).__name__}.")
    return found


def _load_builtin(name: str, args: dict[str, Any]) -> Environment:
    # This import brings in pydantic, which the workers of other environments start without.
    from ramet.env.builtin.config import find_builtin

    builtin = find_builtin(name)
    build = import_object(builtin.builder)
    return build(builtin.args.model_validate(args))
