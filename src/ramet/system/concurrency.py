"""Structured concurrency on top of `asyncio.TaskGroup`: no task outlives a failure or a cancellation of its caller."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """Open an `asyncio.TaskGroup` that raises its first failure directly, and not inside an `ExceptionGroup`.

    Callers can then catch a `UserError` or a `RunError` with a plain `except`.
    """
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


async def gather_or_cancel(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Run coroutines concurrently, and return their results in order.

    Unlike `asyncio.gather`, this cancels the others and waits for them when one fails.
    """
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in work]
    return [task.result() for task in tasks]


@asynccontextmanager
async def background_tasks(*work: Coroutine[Any, Any, Any]) -> AsyncIterator[None]:
    """Run coroutines during the `async with` block, and cancel them at its end. If one fails, so does the block."""
    async with task_group() as group:
        tasks = [group.create_task(coroutine) for coroutine in work]
        yield
        for task in tasks:
            task.cancel()


async def uninterrupted(work: asyncio.Future[T]) -> T:
    """Wait for work that must not be abandoned halfway, such as an optimizer step, and return its result.

    If the caller is cancelled meanwhile, it still gets the result, and the cancellation takes effect at its next
    `await`. (`asyncio.shield` would protect the work, but let the caller go on without waiting for it.)
    """
    caller = asyncio.current_task()
    assert caller
    was_cancelled = False
    while not work.done():
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError:
            was_cancelled = True
    result = work.result()  # If this raises, the caller ends anyway, and the cancellation is not needed.
    if was_cancelled:
        caller.uncancel()
        caller.cancel()
    return result
