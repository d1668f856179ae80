"""A run directory that was copied, renamed or moved. The runs of format 1 serve, since they need no training first."""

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
from tests.faults.test_removals import contents, saved, sft_config
from tests.runs import steps

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def original(tmp_path, monkeypatch):
    """An SFT run of four steps, whose config names the place where it lies."""
    monkeypatch.chdir(shutil.copytree(FIXTURE, tmp_path / "project"))
    run = Path("runs/sft").absolute()
    (run / "config.json").write_text(json.dumps(stored(run) | {"output_dir": str(run.parent)}))
    return run


def stored(run):
    return json.loads((run / "config.json").read_text())


def sft(file, *flags, resume=False, clean=False, dry_run=False):
    config = load_arguments(SFTConfig, ["@", str(file), *flags])
    return launch.launch("sft", config, resume=resume, clean=clean, dry_run=dry_run)


def test_a_copy_is_resumed_renamed_and_cleaned_and_the_original_stays(original, tmp_path):
    before = contents(original)
    copy = shutil.copytree(original, tmp_path / "sft (copy)", copy_function=os.link)
    sft(copy / "config.json", "--max_steps", "5", resume=True)
    assert [line["step"] for line in steps(copy)] == [1, 2, 3, 4, 5]

    moved = copy.rename(tmp_path / ".old 1")
    Path("latest").symlink_to(moved)
    sft("latest/config.json", "--max_steps", "6", resume=True)
    assert saved(moved)[-3:] == [4, 5, 6] and not copy.exists()

    sft(moved / "config.json", "--max_steps", "1", clean=True)
    assert saved(moved) == [1] and contents(original) == before


def test_a_moved_lora_run_ends_as_one_that_stayed(model_folder, tmp_path):
    config = sft_config(model_folder, tmp_path / "first", max_steps=1)
    config["model"]["lora"] = {"rank": 2}
    run = ramet.run("sft", config)
    (tmp_path / "far/away").mkdir(parents=True)
    moved = shutil.copytree(run, tmp_path / "far/away/moved")
    expected = [line["loss/mean"] for line in steps(ramet.run("sft", config | {"max_steps": 2}, resume=True))]
    shutil.rmtree(run)
    sft(moved / "config.json", "--max_steps", "2", resume=True)
    assert [line["loss/mean"] for line in steps(moved)] == expected


def test_flags_overlays_and_edits_still_name_the_run(original, tmp_path):
    def named(*arguments):
        config = load_arguments(SFTConfig, ["@", *map(str, arguments)])
        return config.output_dir / config.run.name

    copy = shutil.copytree(original, tmp_path / "copy")
    Path("overlay.toml").write_text('output_dir = "there"\nrun.name = "other"')
    Path("link.json").symlink_to(copy / "config.json")
    shutil.copy(copy / "config.json", "taken-out.json")
    assert named(copy / "config.json", "--run.name", "sft") == tmp_path / "sft"
    assert named(copy / "config.json", "--output_dir", "there") == Path("there/copy")
    assert named(copy / "config.json", "@overlay.toml") == Path("there/other")
    assert named("link.json") == copy
    assert named("taken-out.json") == original

    about = json.loads((copy / "run.json").read_text()) | {"paths": [str(original)]}
    (copy / "run.json").write_text(json.dumps(about))
    assert named(copy / "config.json") == copy
    (copy / "config.json").write_text(json.dumps(stored(copy) | {"run": {"name": "edited"}}))
    assert named(copy / "config.json") == original.parent / "edited"


def test_a_stored_config_never_starts_afresh_in_silence(original, tmp_path, capsys):
    config = stored(original)
    moved = original.rename(tmp_path / "moved")
    with pytest.raises(ramet.UserError, match="There is no run to resume"):
        ramet.run("sft", config, resume=True)
    assert not original.exists()

    shutil.rmtree(moved / "checkpoints")
    with pytest.raises(ramet.UserError, match="its checkpoints are gone"):
        sft(moved / "config.json", resume=True)

    killed = json.loads((moved / "run.json").read_text()) | {"status": "running"}
    (moved / "run.json").write_text(json.dumps(killed))
    sft(moved / "config.json", "--max_steps", "1", resume=True)
    assert "starts again from step 1" in capsys.readouterr().out and len(steps(moved)) == 1


def test_the_job_script_of_a_copy_does_not_run_the_original(original, tmp_path, monkeypatch):
    copy = shutil.copytree(original, tmp_path / "copy")
    monkeypatch.setenv(slurm.IN_JOB, "1")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(slurm, "run_slurm_command", lambda *_: f"JobId=7 JobName=sft\n   Command={copy}/job.sh\n")
    with pytest.raises(ramet.UserError, match="was written for the run"):
        sft(original / "config.json", resume=True)
