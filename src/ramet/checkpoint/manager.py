"""A training run's policy for checkpoints: when one is due, what happens when a save fails, and which are kept.

The training loop asks `CheckpointManager.is_due` after each step, and then calls `save_in_background`. It calls `save`
when the run ends. The writing itself is left to the function that the manager is given.

A checkpoint is *timed* if it was due only to `ckpt.interval_minutes`. Those exist just to recover from a crash, so by
default only the last few are kept. `state.json` records this under the key `timed`.
"""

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
"""A run ends when this many background saves fail in a row. A single failure may be a passing one."""

GetState = Callable[[], CheckpointState]
"""Returns what a resume needs besides the tensors. It is called as the save begins, and its failure fails the save."""


class SaveFunction(Protocol):
    """Writes one whole checkpoint to `path`, as `AsyncSession.save` does.

    It calls `on_copied` once it has its own copy of the tensors, so that training can go on while it writes.
    """

    async def __call__(
        self, path: Path, state: CheckpointState, *, on_copied: Callable[[], None] | None = None
    ) -> None: ...


class _NotWritten(RunError):
    """A save failed for lack of disk or memory, or on an I/O error. A later save may still succeed."""


class CheckpointManager:
    """Writes the checkpoints of the run directory `run`, one at a time, and removes old ones."""

    def __init__(self, run: Path, config: CheckpointConfig, save: SaveFunction) -> None:
        self._run = run
        self._config = config
        self._save_checkpoint = save
        self._last_save_started = clock.now()
        self._failures_in_a_row = 0
        self._background_save: asyncio.Task[None] | None = None

    def is_due(self, step: int) -> bool:
        """Return whether this step should be saved, either by its number or by the time since the last save."""
        return self._is_due_by_step(step) or self.seconds_until_due <= 0

    @property
    def seconds_until_due(self) -> float:
        """The time until `interval_minutes` calls for a checkpoint. It is infinite if that option is off."""
        return self._last_save_started + 60 * (self._config.interval_minutes or math.inf) - clock.now()

    def exists(self, step: int) -> bool:
        """Return whether a complete checkpoint of this step is on disk."""
        return checkpoint_path(self._run, step).exists()

    async def save(self, step: int, state: GetState) -> None:
        """Save a step, and return when it is on disk. Raises `RunError` if it cannot be written."""
        with suppress(_NotWritten):  # Even if the background save has failed, the disk may have room by now.
            await self.wait_for_save()
        await self._save(step, state, timed=False, on_copied=None)

    async def save_in_background(self, step: int, state: GetState) -> None:
        """Start saving a step, and return as soon as training may change the weights again."""
        await self.wait_for_save()
        copied = asyncio.Event()
        self._background_save = asyncio.create_task(self._save_or_warn(step, state, copied))
        await copied.wait()

    async def wait_for_save(self) -> None:
        """Wait for the background save, if there is one. If its failure has to end the run, raise that."""
        if self._background_save:
            await asyncio.wait([self._background_save])  # Unlike a plain await, this lets it go on if we are cancelled.
            finished_save = self._background_save
            self._background_save = None
            finished_save.result()

    async def raise_if_given_up(self) -> None:
        """Raise the failure of a finished background save, if it has to end the run. This never waits for a save."""
        if self._background_save and self._background_save.done():
            await self.wait_for_save()

    def _is_due_by_step(self, step: int) -> bool:
        return self._config.interval is not None and step % self._config.interval == 0

    async def _save_or_warn(self, step: int, get_state: GetState, copied: asyncio.Event) -> None:
        try:
            await self._save(step, get_state, timed=not self._is_due_by_step(step), on_copied=copied.set)
            self._failures_in_a_row = 0
        except _NotWritten as failure:
            self._failures_in_a_row += 1
            if self._failures_in_a_row >= MAX_FAILURES:
                raise
            logger.warning("%s The run goes on, and ends if %d saves in a row fail.", failure, MAX_FAILURES)
        finally:
            copied.set()  # The loop must not wait for a copy that will never be made.

    async def _save(self, step: int, get_state: GetState, timed: bool, on_copied: Callable[[], None] | None) -> None:
        folder = checkpoint_path(self._run, step)
        self._last_save_started = clock.now()
        try:
            # The round trip makes a deep copy, since the run moves on while the checkpoint is written.
            state = json.loads(json.dumps({"step": step} | get_state() | {"timed": timed}))
            if folder.exists():
                # The weights are on disk already. Only the state may be newer, if an evaluation has run since.
                earlier = read_state(folder)
                write_state(folder, earlier | state | {"timed": timed and earlier.get("timed", False)})
                return
            await asyncio.to_thread(self._remove_drafts)
            await self._save_checkpoint(folder, state, on_copied=on_copied)
        except Exception as error:
            await asyncio.to_thread(self._remove_drafts)
            if isinstance(error, OSError) or is_out_of_memory(error):
                raise self._not_written(folder, error) from None
            raise
        logger.info("Saved %s.", folder)
        await asyncio.to_thread(self._remove_old_checkpoints)

    def _not_written(self, folder: Path, error: Exception) -> _NotWritten:
        message = f"The checkpoint {folder} could not be written: {first_line(error)}."
        checkpoints = list_checkpoints(self._run)
        if checkpoints:
            message += f" The latest whole one is {checkpoints[max(checkpoints)]}."
        return _NotWritten(message)

    def _remove_drafts(self) -> None:
        """Free the space that failed or interrupted saves and removals have left behind."""
        for draft in filter(is_leftover, self._run.glob("checkpoints/.*")):
            shutil.rmtree(draft, ignore_errors=True)

    def _remove_old_checkpoints(self) -> None:
        """Apply `keep_last` to all checkpoints if it is set, and otherwise `keep_timed` to the timed ones."""
        config = self._config
        keep = config.keep_last or config.keep_timed
        if not keep:
            return
        checkpoints = list_checkpoints(self._run)
        steps = [step for step, folder in checkpoints.items() if config.keep_last or _is_timed(folder)]
        for step in steps[:-keep]:
            if config.keep_interval and step % config.keep_interval == 0:
                continue
            try:
                remove_checkpoint(checkpoints[step], self._run)
            except OSError as error:
                logger.warning("The old checkpoint %s could not be removed: %s.", checkpoints[step], error)


def _is_timed(checkpoint: Path) -> bool:
    """Return whether a checkpoint is timed. A damaged one does not count, and so is left for the user to see."""
    try:
        return read_state(checkpoint).get("timed", False)
    except UserError:
        return False
