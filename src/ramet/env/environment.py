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
    """Tasks, and an async function that plays one of them with a policy and returns the reward."""

    tasks: Sequence[Task] | Callable[[], Iterable[Task]]
    """JSON-like dicts: a sequence, which is indexed lazily, or a function that returns a fresh iterator."""
    rollout: Callable[[Task, Policy], Awaitable[Any]]
    """Returns a number, a dict of numbers by seat, or a `Result`."""
    score_group: Callable[[Task, list[Transcript]], Awaitable[Sequence[Any]]] | None = None
    """Given a task and its successful episodes, returns what each rollout would have, had it seen the others."""
    setup: AbstractAsyncContextManager[Any] | Callable[[], AbstractAsyncContextManager[Any]] | None = None
    """Entered once in each worker, before its first rollout, and left when the worker stops."""

    def __post_init__(self) -> None:
        indexable = hasattr(self.tasks, "__len__") and hasattr(self.tasks, "__getitem__")
        if isinstance(self.tasks, str | Mapping) or not (indexable or callable(self.tasks)):
            kind = type(self.tasks).__name__
            raise TypeError(f"tasks must be a sequence of dicts or a function that returns an iterator, not a {kind}")
        if not callable(self.rollout):
            raise TypeError("rollout must be an async function of a task and a policy")


def load_environment(path: str, args: dict[str, Any]) -> Environment:
    if "." not in path and ":" not in path:
        from ramet.env.builtin.config import find_builtin  # other workers start without pydantic

        builtin = find_builtin(path)
        return import_object(builtin.builder)(builtin.args.model_validate(args))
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
