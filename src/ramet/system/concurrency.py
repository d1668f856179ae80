"""Tasks that end together, so that none outlives a failure."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """One that raises its first failure as it is, and not in an `ExceptionGroup`."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def uninterrupted(work: asyncio.Future[T]) -> T:
    """Wait for work that must not be abandoned halfway. A cancellation takes effect at the caller's next wait."""
    caller = asyncio.current_task()
    assert caller
    was_cancelled = False
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError:
            was_cancelled = True
    result = work.result()  # A failure ends the caller anyway.
    if was_cancelled:
        caller.uncancel()
        caller.cancel()
    return result


async def gather_or_cancel(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but nothing outlives a failure or a cancellation."""
    async with task_group() as group:
        tasks = [group.create_task(item) for item in work]
    return [task.result() for task in tasks]


@asynccontextmanager
async def background_tasks(*work: Coroutine[Any, Any, Any]) -> AsyncIterator[None]:
    """Runs it for as long as the block. If any of it fails, so does the block."""
    async with task_group() as group:
        tasks = [group.create_task(item) for item in work]
        yield
        for task in tasks:
            task.cancel()
