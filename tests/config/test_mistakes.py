"""A user's mistake gets a short message that names the cause, and costs nothing."""

import json
import subprocess
import sys

import pytest

import ramet
from ramet.cli import main
from ramet.rundir import run_directory
from tests import tiny
from tests.runs import lines, rl_config, source, status, steps


@pytest.fixture
def config_file(model_folder, tmp_path):
    (tmp_path / "rl.json").write_text(json.dumps(rl_config(model_folder, tmp_path, max_steps=1)))
    return tmp_path / "rl.json"


@pytest.fixture
def refusal(config_file, monkeypatch, capsys):
    """Return a function that runs `ramet rl` with some flags, checks that it refuses, and returns the message."""

    def refusal(*flags):
        monkeypatch.setattr(sys, "argv", ["ramet", "rl", "@", str(config_file), *map(str, flags)])
        with pytest.raises(SystemExit) as exit_:
            main.main()
        message = capsys.readouterr().err
        assert exit_.value.code == 2 and len(message.splitlines()) <= 8 and "src/ramet" not in message
        return message

    return refusal


def test_a_misspelt_key(refusal):
    message = refusal("--orchestrator.batch_sise", 8)
    assert "batch_sise" in message and "batch_size" in message


def test_a_missing_model(refusal, tmp_path):
    assert "no such folder" in refusal("--model.name", tmp_path / "absent")
    assert "is not a folder here" in refusal("--model.name", "not a/hub id")
    assert not (tmp_path / "run").exists()


def test_a_layer_kind_that_the_forest_cannot_handle(refusal, tmp_path):
    assert "attn_logit_softcapping" in refusal("--model.name", tiny.save(tmp_path / "capped", "gemma2"))


def test_an_environment_that_fails_to_import(refusal, tmp_path):
    (tmp_path / "mine.py").write_text("import not_installed\n")
    message = refusal("--orchestrator.train.source.letters.env.id", tmp_path / "mine.py:env")
    assert "mine.py" in message and "line 1" in message and "not_installed" in message
    assert not (tmp_path / "run").exists()


def test_a_task_that_is_not_plain_data(refusal, tmp_path):
    code = "import ramet\nclass Mine: ...\nenv = ramet.Environment([{'kind': Mine()}], print)\n"
    (tmp_path / "mine.py").write_text(code)
    assert "must be plain data" in refusal("--orchestrator.train.source.letters.env.id", tmp_path / "mine.py:env")


def test_runs_that_start_in_the_same_second_get_their_own_folders(tmp_path):
    assert [run_directory.create_unique_directory(tmp_path, "rl").name for _ in range(3)] == ["rl", "rl-2", "rl-3"]


def test_a_mistake_in_a_later_step_keeps_the_earlier_ones(model_folder, tmp_path):
    code = "def fussy(episodes):\n    return [1 / (2 - episode.task['number']) for episode in episodes]\n"
    (tmp_path / "mine.py").write_text(code)
    algo = {"type": "custom", "import_path": f"{tmp_path}/mine.py:fussy"}
    with pytest.raises(ramet.UserError, match="ZeroDivisionError"):
        ramet.run("rl", rl_config(model_folder, tmp_path, orchestrator={"algo": algo}))
    assert (tmp_path / "run/checkpoints/step_1").is_dir()


def test_a_prompt_longer_than_seq_len(refusal):
    assert "seq_len (16)" in refusal("--seq_len", 16)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--orchestrator.group_size", 1], "at least 2"),
        (["--orchestrator.batch_size", 10], "multiple of group_size"),
        (["--orchestrator.train.sampling.temperature", 0], "above 0"),
        (["--orchestrator.train.source.letters.env.timeout.rollout", 0], "rollout"),
        (["--deterministic", "--orchestrator.max_off_policy_steps", 1], "max_off_policy_steps = 0"),
        (["--inference.kv_cache_tokens", 10], "seq_len"),
        (["--run.name", ".."], "run.name"),
    ],
)
def test_values_that_cannot_work(refusal, flags, cause):
    assert cause in refusal(*flags)


def test_an_existing_run_is_replaced_only_by_a_clean_run_that_can_start(refusal, config_file):
    config = json.loads(config_file.read_text())
    run = ramet.run("rl", config)
    before = lines(run, "metrics")
    assert "--clean" in refusal()
    assert "no file" in refusal("--clean", "--orchestrator.train.source.letters.env.id", "absent.py:env")
    assert "the config reads" in refusal("--clean", "--model.name", run / "model", "--output_dir", run / "..")
    with run_directory.lock_directory(run):
        assert "Another ramet" in refusal("--clean")
    assert lines(run, "metrics") == before
    assert len(steps(ramet.run("rl", config | {"max_steps": 2}, clean=True))) == 2


def test_clean_deletes_only_a_run_directory(refusal, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/run.json").write_text('{"mine": true}')
    assert "not a run directory" in refusal("--clean")
    assert (tmp_path / "run/run.json").exists()


def test_a_resume_refuses_what_it_cannot_honour(model_folder, tmp_path):
    tasks = tmp_path / "tasks.txt"
    tasks.write_text("a b c d e f")
    config = rl_config(model_folder, tmp_path, [source("from_file", path=str(tasks))], max_steps=1)
    run = ramet.run("rl", config)
    with pytest.raises(ramet.UserError, match="seed: 0 -> 1"):
        ramet.run("rl", config | {"seed": 1}, resume=True)
    tasks.write_text("b a c d e f")
    with pytest.raises(ramet.UserError, match="have changed since the checkpoint"):
        ramet.run("rl", config | {"max_steps": 9}, resume=True)
    assert status(run) == "done" and json.loads((run / "config.json").read_text())["max_steps"] == 1
    next(run.glob("checkpoints/step_1/tensors/*.distcp")).write_bytes(b"")
    with pytest.raises(ramet.UserError, match="step_1 is damaged"):
        ramet.run("rl", config, resume=True)


def test_a_dry_run_imports_no_torch_and_writes_nothing(config_file, tmp_path):
    arguments = [sys.executable, "-X", "importtime", "-m", "ramet", "rl", "@", config_file, "--dry-run"]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    assert "Not checked" in result.stdout and "torch" not in result.stderr
    assert not (tmp_path / "run").exists()
