"""A run directory that was copied, renamed or moved is resumed where it now is, and its old place is left alone.

Most tests start from the stored runs in tests/fixtures/format-1, which need no training first.
"""

import json
import os
import shutil
from pathlib import Path

import pytest

import ramet
from ramet.cluster import slurm
from ramet.config.loader import load_arguments
from ramet.config.schemas import SFTConfig
from ramet.recipes import launch
from tests.runs import contents, losses, saved_steps, sft_config, steps

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def original(tmp_path, monkeypatch):
    """Return an SFT run of four steps, whose stored config names the place where the run is."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "project"))
    run = Path("runs/sft").absolute()
    (run / "config.json").write_text(json.dumps(stored_config(run) | {"output_dir": str(run.parent)}))
    return run


def stored_config(run):
    return json.loads((run / "config.json").read_text())


def launch_sft(file, *flags, resume=False, clean=False, dry_run=False):
    config = load_arguments(SFTConfig, ["@", str(file), *flags])
    return launch.launch("sft", config, resume=resume, clean=clean, dry_run=dry_run)


def test_a_copy_is_resumed_renamed_and_cleaned_and_the_original_stays(original, tmp_path):
    before = contents(original)
    copy = shutil.copytree(original, tmp_path / "sft (copy)", copy_function=os.link)
    launch_sft(copy / "config.json", "--max_steps", "5", resume=True)
    assert [line["step"] for line in steps(copy)] == [1, 2, 3, 4, 5]

    moved = copy.rename(tmp_path / ".old 1")
    Path("latest").symlink_to(moved)
    launch_sft("latest/config.json", "--max_steps", "6", resume=True)
    assert saved_steps(moved)[-3:] == [4, 5, 6]
    assert not copy.exists()

    launch_sft(moved / "config.json", "--max_steps", "1", clean=True)
    assert saved_steps(moved) == [1]
    assert contents(original) == before


def test_a_moved_lora_run_ends_as_one_that_stayed(model_folder, tmp_path):
    config = sft_config(model_folder, tmp_path / "first", max_steps=1)
    config["model"]["lora"] = {"rank": 2}
    run = ramet.run("sft", config)
    (tmp_path / "far/away").mkdir(parents=True)
    moved = shutil.copytree(run, tmp_path / "far/away/moved")
    expected = losses(ramet.run("sft", config | {"max_steps": 2}, resume=True))
    shutil.rmtree(run)
    launch_sft(moved / "config.json", "--max_steps", "2", resume=True)
    assert losses(moved) == expected


def test_flags_overlays_and_edits_still_name_the_run(original, tmp_path):
    def run_named_by(*arguments):
        config = load_arguments(SFTConfig, ["@", *map(str, arguments)])
        return config.output_dir / config.run.name

    copy = shutil.copytree(original, tmp_path / "copy")
    Path("overlay.toml").write_text('output_dir = "there"\nrun.name = "other"')
    Path("link.json").symlink_to(copy / "config.json")
    shutil.copy(copy / "config.json", "taken-out.json")
    assert run_named_by(copy / "config.json", "--run.name", "sft") == tmp_path / "sft"
    assert run_named_by(copy / "config.json", "--output_dir", "there") == Path("there/copy")
    assert run_named_by(copy / "config.json", "@overlay.toml") == Path("there/other")
    assert run_named_by("link.json") == copy
    assert run_named_by("taken-out.json") == original

    run_info = json.loads((copy / "run.json").read_text()) | {"paths": [str(original)]}
    (copy / "run.json").write_text(json.dumps(run_info))
    assert run_named_by(copy / "config.json") == copy
    (copy / "config.json").write_text(json.dumps(stored_config(copy) | {"run": {"name": "edited"}}))
    assert run_named_by(copy / "config.json") == original.parent / "edited"


def test_a_stored_config_never_starts_afresh_in_silence(original, tmp_path, capsys):
    config = stored_config(original)
    moved = original.rename(tmp_path / "moved")
    with pytest.raises(ramet.UserError, match="There is no run to resume"):
        ramet.run("sft", config, resume=True)
    assert not original.exists()

    shutil.rmtree(moved / "checkpoints")
    with pytest.raises(ramet.UserError, match="its checkpoints are gone"):
        launch_sft(moved / "config.json", resume=True)

    killed = json.loads((moved / "run.json").read_text()) | {"status": "running"}
    (moved / "run.json").write_text(json.dumps(killed))
    launch_sft(moved / "config.json", "--max_steps", "1", resume=True)
    assert "starts again from step 1" in capsys.readouterr().out
    assert len(steps(moved)) == 1


def test_the_job_script_of_a_copy_does_not_run_the_original(original, tmp_path, monkeypatch):
    copy = shutil.copytree(original, tmp_path / "copy")
    monkeypatch.setenv(slurm.IN_JOB, "1")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(slurm, "run_slurm_command", lambda *_: f"JobId=7 JobName=sft\n   Command={copy}/job.sh\n")
    with pytest.raises(ramet.UserError, match="was written for the run"):
        launch_sft(original / "config.json", resume=True)
