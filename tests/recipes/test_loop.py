"""What the training loop does around each step: it calls the user's function, and ends a run that cannot learn."""

import math

import pytest

import ramet
from ramet.checkpoint.folder import list_checkpoints
from ramet.train import trainer
from tests.runs import rl_config, sft_config, source, status, steps


@pytest.fixture
def config(model_folder, tmp_path):
    return sft_config(model_folder, tmp_path, max_steps=12)


async def test_the_callback_gets_each_step_as_it_is_recorded_even_in_a_notebook(model_folder, tmp_path):
    calls = []
    config = rl_config(model_folder, tmp_path, [source("letters", workers=0)])
    run = ramet.run("rl", config, on_step=lambda step, metrics: calls.append({"step": step} | metrics))
    assert [call["step"] for call in calls] == [1, 2, 3]
    for call, line in zip(calls, steps(run), strict=True):
        assert call == {key: value for key, value in line.items() if key != "time"}


def test_a_callback_that_raises_ends_the_run_with_its_steps_saved(config, tmp_path):
    async def stop_early(step, metrics):
        if step == 2:
            raise ValueError("good enough")

    with pytest.raises(ramet.RunError, match="good enough"):
        ramet.run("sft", config, on_step=stop_early)
    assert list(list_checkpoints(tmp_path / "run")) == [2]
    seen = []
    ramet.run("sft", config | {"max_steps": 4}, resume=True, on_step=lambda step, _: seen.append(step))
    assert seen == [3, 4]


def test_a_callback_that_would_never_be_called_is_refused(config, tmp_path):
    with pytest.raises(ramet.UserError, match="Slurm job"):
        ramet.run("sft", config | {"slurm": {}}, on_step=print)
    with pytest.raises(ramet.UserError, match="no steps"):
        ramet.run("eval", {"model": config["model"], "source": [source("letters")]}, on_step=print)
    assert not list(tmp_path.iterdir())


def test_ten_steps_in_a_row_without_a_finite_gradient_end_the_run(config, tmp_path, monkeypatch):
    norms = iter([math.nan, 1.0, *[math.nan] * 10])
    monkeypatch.setattr(trainer, "clip_gradient", lambda *_: next(norms))
    with pytest.raises(ramet.RunError, match="10 steps in a row, up to step 12"):
        ramet.run("sft", config | {"max_steps": 20})
    assert status(tmp_path / "run") == "failed"
    assert [line["optim/skipped"] for line in steps(tmp_path / "run")] == [1, 0, *[1] * 10]
