"""The `checkpoints/` folder: when one is due, which are kept, and whether one is whole."""

import json
import re
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from ramet.durable import remove_folder, whole_folder, write_json
from ramet.errors import RunError, UserError
from ramet.monitor.config import CheckpointConfig
from ramet.monitor.run_directory import FORMAT

STATE = "state.json"


def list_checkpoints(run: Path) -> dict[int, Path]:
    """By step, in order."""
    matches = (re.fullmatch(r"step_(\d+)", path.name) for path in run.glob("checkpoints/step_*"))
    return {step: run / "checkpoints" / f"step_{step}" for step in sorted(int(m[1]) for m in matches if m)}


def latest_checkpoint(run: Path) -> tuple[Path, dict[str, Any]] | tuple[None, None]:
    checkpoints = list(list_checkpoints(run).values())
    return (checkpoints[-1], read_state(checkpoints[-1])) if checkpoints else (None, None)


def read_state(checkpoint: Path) -> dict[str, Any]:
    """Also checks that every file is there, at its size."""
    try:
        state = json.loads((checkpoint / STATE).read_text(encoding="utf-8"))
        if wrong := [name for name, size in state["files"].items() if (checkpoint / name).stat().st_size != size]:
            raise ValueError(f"{wrong[0]} does not have the size that was written")
    except (OSError, ValueError, KeyError) as error:
        advice = "Move it away, and --resume takes the one before."
        raise UserError(f"The checkpoint {checkpoint} is damaged: {error}. {advice}") from None
    return state


class Checkpoints:
    def __init__(self, run: Path, config: CheckpointConfig) -> None:
        self._run, self._config = run, config
        self._last_time = time.monotonic()

    def due(self, step: int) -> bool:
        steps, minutes = self._config.interval, self._config.interval_minutes
        return bool((steps and step % steps == 0) or (minutes and time.monotonic() - self._last_time >= 60 * minutes))

    async def save(self, step: int, state: dict[str, Any], write_tensors: Callable[[Path], Awaitable[None]]) -> None:
        folder = self._run / "checkpoints" / f"step_{step}"
        try:
            if folder.exists():  # the same weights, though an evaluation may have come since
                write_json(folder / STATE, read_state(folder) | state)
                return
            with whole_folder(folder) as draft:
                await write_tensors(draft)
                files = {str(f.relative_to(draft)): f.stat().st_size for f in draft.rglob("*") if f.is_file()}
                write_json(draft / STATE, {"format": FORMAT, "step": step, **state, "files": files})
        except OSError as error:
            raise RunError(f"The checkpoint {folder} could not be written: {error}. Earlier ones are whole.") from None
        self._last_time = time.monotonic()
        self._prune()

    def _prune(self) -> None:
        keep_last, keep_interval = self._config.keep_last, self._config.keep_interval
        for step, folder in list(list_checkpoints(self._run).items())[: -keep_last if keep_last else 0]:
            if not (keep_interval and step % keep_interval == 0):
                remove_folder(folder)
