"""Opens the training and validation data of an SFT run, and checks its rows before the first step.

A bad row that was found only hours into a run would end it there. So every row is read first, and those that the run
will train on are also rendered to tokens. Checkpoints record how far that check went, so a resume does not repeat it.
"""

import hashlib
import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ramet.config.schemas import SFTConfig
from ramet.data.sft_dataset import SFTDataset, open_sft_dataset
from ramet.errors import UserError
from ramet.model import model_files
from ramet.monitor.monitor import Monitor
from ramet.orchestrate.row_check import RowCheck, RowCheckResult, content_hashes
from ramet.orchestrate.sft_loader import ModelLimits, SFTLoader
from ramet.recipes.preflight import is_on_the_hub
from ramet.system.signals import run_to_completion

SAMPLE_ROWS = 1000
"""A dry run renders this many of the rows, spread evenly over the data."""


def model_limits(config: SFTConfig, model_folder: Path) -> ModelLimits:
    """Return how many tokens and which ids the model in `model_folder` takes, and lower the config's default to fit."""
    # These import torch, which `--help` and most mistakes in a config do without.
    from ramet.model import architecture
    from ramet.model.hf import load

    hf_config = load.load_config(config.model.name, model_folder, config.data.seq_len)
    limits = ModelLimits(architecture.context_limit(hf_config), architecture.vocabulary_size(hf_config))
    config.fit_context_to(limits.tokens)
    return limits


def check_sample_of_rows(config: SFTConfig, offline: bool) -> list[str]:
    """Check as much of the data as a dry run can, and return the checks that were skipped."""
    for name in (config.data.name, config.val.data.name if config.val else None):
        if offline and name and is_on_the_hub(name):
            return [f"the rows of {name}, which is on the hub"]
    data = SFTData(config)
    model = config.model.name
    if not offline or model_files.local_folder(model):
        return data.check_sample(model_files.fetch(model, weights=False))
    cached = model_files.local_or_cached_folder(model)
    if cached and (model_files.tokenizer_folder(cached) / "tokenizer_config.json").exists():
        return data.check_sample(cached)
    data.check_shapes()
    return [f"the rows' tokens, since {model} has not been downloaded"]


class SFTData:
    """The datasets of one run: `train`, and `val` if the config has one."""

    def __init__(self, config: SFTConfig) -> None:
        self._config = config
        self.train = open_sft_dataset(config.data, config.seed)
        self.val = open_sft_dataset(config.val.data, config.seed, held_out=True) if config.val else None

    def check_shapes(self) -> None:
        """Check what can be checked without a tokenizer."""
        if not self._config.data.drop_invalid_rows:
            self.train.check_shapes()
        if self._config.val and self.val and not self._config.val.data.drop_invalid_rows:
            self.val.check_shapes()

    def check_sample(self, model_folder: Path) -> list[str]:
        """Read every row, and render a sample of them for the model. Return the checks that this leaves out."""
        skipped = []
        for check in self._checks(model_folder, rows_checked_before=None):
            wanted = np.flatnonzero(check.rendered)
            if len(wanted) > SAMPLE_ROWS:
                check.rendered[:] = False
                check.rendered[wanted[np.linspace(0, len(wanted) - 1, SAMPLE_ROWS).astype(int)]] = True
                skipped.append(f"the tokens of {len(wanted) - SAMPLE_ROWS:,} rows of {check.key}, which a run checks")
            check.require_something_to_train(run_to_completion(check.run()))
        return skipped

    async def check(self, model_folder: Path, earlier: dict[str, Any] | None, monitor: Monitor) -> dict[str, Any]:
        """Read every row, and render those that the run will use. Return a record of that for its checkpoints.

        `earlier` is the recipe's state in the checkpoint that the run resumes. What it has checked is skipped.
        """
        if earlier and earlier["fingerprint"] != self.train.fingerprint:
            raise UserError(
                f"The data in {self._config.data.name} has changed since the checkpoint, so the run's place in it is "
                "lost. Restore it, or start a new run with the checkpoint as model.name."
            )
        settings = self._settings_hash()
        record = (earlier or {}).get("checked") or {}
        rows_checked = record["rows"] if record.get("settings") == settings else None
        if rows_checked is not None and rows_checked >= self._rows_to_train():
            return record
        for check in self._checks(model_folder, rows_checked):
            result = await _run_with_progress(check, monitor)
            if not earlier or check.key != "data":
                check.require_something_to_train(result)
        return {"settings": settings, "rows": self._rows_to_train()}

    def _checks(self, model_folder: Path, rows_checked_before: int | None) -> list[RowCheck]:
        """Return the checks to run. After an earlier check, only the rows that a longer run now reaches are left."""
        from ramet.runtime.tokenizer import load_renderer  # This imports torch.

        config = self._config
        rendered = self.train.rows_among_first(self._rows_to_train())
        if rows_checked_before is not None:
            rendered &= ~self.train.rows_among_first(rows_checked_before)
            if not rendered.any():
                return []
        limits = model_limits(config, model_folder)
        renderer = load_renderer(config.model.name, model_folder, config.renderer, config.context)
        loader = SFTLoader(config.data, self.train, renderer, limits)
        if rows_checked_before is not None:
            return [RowCheck(loader, "data", read=rendered, rendered=rendered)]
        checks = [RowCheck(loader, "data", _every_row(self.train), rendered, self._held_out_rows())]
        if config.val and self.val:
            val_loader = SFTLoader(config.val.data, self.val, renderer, limits)
            checks.append(RowCheck(val_loader, "val.data", _every_row(self.val), _every_row(self.val)))
        return checks

    def _rows_to_train(self) -> int:
        """Count the rows that the whole run trains on. A row counts again in each epoch."""
        config = self._config
        by_steps = config.max_steps * config.data.batch_size if config.max_steps else math.inf
        by_epochs = config.epoch_limit * len(self.train) if config.epoch_limit else math.inf
        return int(min(by_steps, by_epochs))

    def _held_out_rows(self) -> dict[bytes, str]:
        """Return the hashes of the validation rows, which no training row may have, each with its location."""
        val = self._config.val
        if not val or not self.val or val.allow_overlap or val.data.type == "fake":
            return {}
        return content_hashes(self.val)

    def _settings_hash(self) -> str:
        """Hash the settings that decide whether a row passes. If a resume changes one, the rows are checked again."""
        unrelated = {"batch_size"}
        settings = [self._config.data.model_dump_json(exclude=unrelated)]
        if self._config.val and self.val:
            settings.append(self._config.val.model_dump_json(exclude={"interval": True, "data": unrelated}))
            settings.append(self.val.fingerprint)
        return hashlib.sha256(" ".join(settings).encode()).hexdigest()[:16]


def _every_row(dataset: SFTDataset) -> NDArray[np.bool_]:
    return np.ones(dataset.row_count, np.bool_)


async def _run_with_progress(check: RowCheck, monitor: Monitor) -> RowCheckResult:
    def advance(rows: int) -> None:
        monitor.set_activity(f"checking the rows of {check.key}")  # This also tells the watchdog of the progress.
        monitor.console.update_progress(completed=rows, total=total)

    total = int(check.read.sum())
    advance(0)
    result = await check.run(advance)
    monitor.console.update_progress(completed=0)
    counts = result.counts
    lines = [f"Checked {total:,} rows of {check.key}. The longest to be used has {result.max_tokens:,} tokens."]
    if counts["cut"]:
        lines.append(f"{check.key}.seq_len cuts {counts['cut']:,} of them.")
    if result.invalid_rows:
        lines.append(f"Invalid rows that are left out: {counts['invalid']:,}. The first is {result.invalid_rows[0][1]}")
    monitor.announce(" ".join(lines))
    return result
