"""A program that trains on a small disk, and fills it so that a save fails at ever later stages.

test_checkpoints.py runs it in a mount namespace of its own, with a model's folder and a mount point as arguments.
"""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import ramet
from ramet.checkpoint.folder import verified_state
from ramet.train.trainer import ForestTrainer
from tests.runs import losses, same_weights, saved_steps, sft_config, status


def fill_disk_at_the_next_step(patch, filler, free_bytes):
    optim_step = ForestTrainer.optim_step

    def fill_and_step(self, lr):
        if not filler.exists():
            with suppress(OSError):
                filler.write_bytes(bytes(max(0, shutil.disk_usage(filler.parent).free - free_bytes)))
        return optim_step(self, lr)

    patch.setattr(ForestTrainer, "optim_step", fill_and_step)


def main(model, disk):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", disk], check=True)
    config = sft_config(model, disk, max_steps=8, ckpt={"interval": 2})
    undisturbed = ramet.run("sft", config | {"run": {"name": "undisturbed"}})
    checkpoint_bytes = sum(file.stat().st_size for file in undisturbed.glob("checkpoints/step_2/**/*"))
    filler = disk / "filler"

    for free_bytes in range(0, checkpoint_bytes, checkpoint_bytes // 12):
        run = ramet.run("sft", config | {"max_steps": 2}, clean=True)
        with pytest.MonkeyPatch.context() as patch:
            fill_disk_at_the_next_step(patch, filler, free_bytes)
            with pytest.raises(ramet.RunError, match=r"(?s)could not be written.*No space left on device"):
                ramet.run("sft", config, resume=True)
        assert status(run) == "failed"
        assert saved_steps(run) == [2]
        assert verified_state(run / "checkpoints/step_2")

        filler.unlink()
        ramet.run("sft", config, resume=True)
        assert same_weights(run, undisturbed)
        assert losses(run) == losses(undisturbed)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
