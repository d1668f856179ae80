"""Runs on a small disk of its own, which another file fills to leave ever more room. It needs a mount namespace."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import ramet
from ramet.checkpoint.folder import verified_state
from ramet.train.trainer import ForestTrainer
from tests.faults.test_checkpoints import losses, saved, sft_config
from tests.runs import same_weights, status

model, disk = map(Path, sys.argv[1:])
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=True)
whole, step = ramet.run("sft", sft_config(model, disk, "whole", max_steps=8)), ForestTrainer.optim_step
size = sum(file.stat().st_size for file in whole.glob("checkpoints/step_2/**/*"))
config, run, filler = sft_config(model, disk, max_steps=8), disk / "run", disk / "filler"

for room in range(0, size, size // 12):

    def filling_step(self, lr, room=room):
        if not filler.exists():  # This is step 3, the first after the resume.
            with suppress(OSError):
                filler.write_bytes(bytes(max(0, shutil.disk_usage(disk).free - room)))
        return step(self, lr)

    ramet.run("sft", config | {"max_steps": 2}, clean=True)
    ForestTrainer.optim_step = filling_step
    try:
        ramet.run("sft", config, resume=True)
        raise AssertionError("it fitted")
    except ramet.RunError as error:
        assert "could not be written" in str(error) and "No space left on device" in str(error), error
    ForestTrainer.optim_step = step
    assert status(run) == "failed" and saved(run) == ["step_2"] and verified_state(run / "checkpoints/step_2")
    filler.unlink()
    assert same_weights(ramet.run("sft", config, resume=True), whole) and losses(run) == losses(whole)
