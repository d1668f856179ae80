"""Making checkpoints: when one is due, writing it beside the training, and which are kept."""

import asyncio
import json
import logging
import math
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ramet.checkpoint.config import CheckpointConfig
from ramet.checkpoint.folder import (
    CheckpointState,
    checkpoint_path,
    list_checkpoints,
    read_state,
    remove_checkpoint,
    write_state,
)
from ramet.errors import RunError, UserError, first_line, is_out_of_memory
from ramet.files.durable import is_leftover
from ramet.system import clock

logger = logging.getLogger(__name__)

MAX_FAILURES = 3
"""In a row, of saves in the background. Ending at the first would lose steps that the next may still save."""


class SaveFunction(Protocol):
    """Writes one whole checkpoint, as `AsyncSession.save` does."""

    async def __call__(
        self, path: Path, state: CheckpointState, *, on_copied: Callable[[], None] | None = None
    ) -> None: ...


class CheckpointManager:
    """One is written at a time. It gets its name only when the trainer's part and the orchestrator's are on disk."""

    def __init__(self, run: Path, config: CheckpointConfig, save: SaveFunction) -> None:
        self._run, self._config, self._save_checkpoint = run, config, save
        self._last_time, self._failures = clock.now(), 0
        self._writing: asyncio.Task[None] | None = None

    def is_due(self, step: int) -> bool:
        steps = self._config.interval
        return bool(steps and step % steps == 0) or self.seconds_until_due <= 0

    @property
    def seconds_until_due(self) -> float:
        return self._last_time + 60 * (self._config.interval_minutes or math.inf) - clock.now()

    def exists(self, step: int) -> bool:
        return checkpoint_path(self._run, step).exists()

    async def save(self, step: int, state: Callable[[], CheckpointState]) -> None:
        with suppress(_NotWritten):  # there may be room by now
            await self.wait_for_save()
        await self._save(step, lambda: state() | {"timed": False}, None)

    async def save_in_background(self, step: int, state: Callable[[], CheckpointState]) -> None:
        """Returns once the run may move on from this step."""
        await self.wait_for_save()
        copied = asyncio.Event()
        timed = not (self._config.interval and step % self._config.interval == 0)
        self._writing = asyncio.create_task(self._save_or_warn(step, lambda: state() | {"timed": timed}, copied))
        await copied.wait()

    async def raise_if_given_up(self) -> None:
        if self._writing and self._writing.done():
            await self.wait_for_save()

    async def wait_for_save(self) -> None:
        """Wait for the one that is being written."""
        if self._writing:
            await asyncio.wait([self._writing])  # If we are cancelled, it goes on.
            writing = self._writing
            self._writing = None
            writing.result()

    async def _save_or_warn(self, step: int, state: Callable[[], CheckpointState], copied: asyncio.Event) -> None:
        try:
            await self._save(step, state, copied.set)
            self._failures = 0
        except _NotWritten as failure:
            self._failures += 1
            if self._failures >= MAX_FAILURES:
                raise
            logger.warning("%s The run goes on, and ends if %d saves in a row fail.", failure, MAX_FAILURES)
        finally:
            copied.set()

    async def _save(
        self, step: int, take_state: Callable[[], CheckpointState], copied: Callable[[], None] | None
    ) -> None:
        folder = checkpoint_path(self._run, step)
        self._last_time = clock.now()
        try:
            state = json.loads(json.dumps({"step": step} | take_state()))  # a copy, as the run moves on
            if folder.exists():  # the same weights, though an evaluation may have come since
                earlier = read_state(folder)
                write_state(folder, earlier | state | {"timed": state["timed"] and earlier.get("timed", False)})
                return
            await asyncio.to_thread(self._clear_leftovers)
            await self._save_checkpoint(folder, state, on_copied=copied)
        except Exception as error:
            await asyncio.to_thread(self._clear_leftovers)
            if not (isinstance(error, OSError) or is_out_of_memory(error)):
                raise
            whole = [f"The latest whole one is {other}." for other in list_checkpoints(self._run).values()]
            message = f"The checkpoint {folder} could not be written: {first_line(error)}. {''.join(whole[-1:])}"
            raise _NotWritten(message) from None
        logger.info("Saved %s.", folder)
        await asyncio.to_thread(self._prune)

    def _clear_leftovers(self) -> None:
        for leftover in filter(is_leftover, self._run.glob("checkpoints/.*")):
            shutil.rmtree(leftover, ignore_errors=True)

    def _prune(self) -> None:
        candidates = list_checkpoints(self._run)
        if not self._config.keep_last:
            candidates = {step: folder for step, folder in candidates.items() if _is_timed(folder)}
        keep = self._config.keep_last or self._config.keep_timed
        keep_interval = self._config.keep_interval
        for step, folder in list(candidates.items())[: -keep if keep else 0]:
            if not (keep_interval and step % keep_interval == 0):
                try:
                    remove_checkpoint(folder, self._run)
                except OSError as error:
                    logger.warning("The old checkpoint %s could not be removed: %s.", folder, error)


def _is_timed(checkpoint: Path) -> bool:
    """Return whether only the clock called for this checkpoint. A damaged one is left for the user to see."""
    try:
        return read_state(checkpoint).get("timed", False)
    except UserError:
        return False


class _NotWritten(RunError):
    pass
