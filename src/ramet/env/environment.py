"""Defines `Environment`, the object that a user writes, and loads the one that a config's `env.id` names."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from ramet.env.policy import Policy
from ramet.errors import UserError
from ramet.rollouts import Task, Transcript
from ramet.system.user_code import import_object, user_traceback


@dataclass(frozen=True)
class Environment:
    """A set of tasks, and an async function that lets the model attempt one task and returns the reward.

    One run of `rollout` is an episode. The episodes that are sampled for the same task form a group.
    """

    tasks: Sequence[Task] | Callable[[], Iterable[Task]]
    """The tasks, as JSON-like dicts: a sequence, which is indexed lazily, or a function that returns a new iterator."""
    rollout: Callable[[Task, Policy], Awaitable[Any]]
    """Runs one episode, and returns a number, a dict of numbers by seat, or a `Result`."""
    score_group: Callable[[Task, list[Transcript]], Awaitable[Sequence[Any]]] | None = None
    """Compares the successful episodes of a group, and returns a new reward or `Result` for each."""
    setup: AbstractAsyncContextManager[Any] | Callable[[], AbstractAsyncContextManager[Any]] | None = None
    """A context that each worker enters before its first rollout, and leaves when it stops."""

    def __post_init__(self) -> None:
        indexable = hasattr(self.tasks, "__len__") and hasattr(self.tasks, "__getitem__")
        if isinstance(self.tasks, str | Mapping) or not (indexable or callable(self.tasks)):
            kind = type(self.tasks).__name__
            raise TypeError(f"tasks must be a sequence of dicts or a function that returns an iterator, not a {kind}")
        if not callable(self.rollout):
            raise TypeError("rollout must be an async function of a task and a policy")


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
