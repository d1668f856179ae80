"""Defines `Environment`, the object in which a user gives ramet some tasks and a way to score the model on them."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any

from ramet.env.policy import Policy
from ramet.rollouts import Task, Transcript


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
