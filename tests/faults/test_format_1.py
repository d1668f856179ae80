"""Every later version of ramet must resume, export and show the run directories of format 1.

The runs in tests/fixtures/format-1 were written by the version of their day. Never write them anew.
"""

import json
import shutil
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

import ramet
from ramet.cli import export
from ramet.config.loader import load_dict
from ramet.config.schemas import RLConfig
from ramet.dashboard.app import dashboard_app
from tests import tiny
from tests.runs import lines, steps

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"


@pytest.fixture
def runs(tmp_path, monkeypatch):
    """Return a copy of the runs, and work in its parent, from where their configs name the model and the data."""
    copy = shutil.copytree(FIXTURE, tmp_path / "copy")
    monkeypatch.chdir(copy)
    monkeypatch.syspath_prepend(copy)
    return copy / "runs"


def resume(run, resume=True, **changes):
    config = json.loads((run / "config.json").read_text()) | {"output_dir": str(run.parent)} | changes
    return ramet.run(run.name, config, resume=resume)


def test_rl_goes_on_with_the_tasks_that_it_has_not_trained(runs):
    before = lines(runs / "rl", "episodes")
    run = resume(runs / "rl", max_steps=4)
    assert lines(run, "episodes")[: len(before)] == before
    assert [line["step"] for line in steps(run)] == [1, 2, 3, 4]
    assert [episode["task_id"] for episode in lines(run, "episodes", kind="train")] == sorted([*range(8)] * 2)
    env = load_dict(RLConfig, json.loads((run / "config.json").read_text())).orchestrator.train.source[0].env
    assert (env.timeout.rollout, env.budget.calls, env.budget.tokens, env.budget.overflows) == (None,) * 4


def test_sft_takes_the_same_steps_again_with_its_optimizer_state(runs):
    before = [(line["loss/mean"], line["optim/grad_norm"]) for line in steps(runs / "sft")]
    after = [(line["loss/mean"], line["optim/grad_norm"]) for line in steps(resume(runs / "sft", 2))]
    assert len(after) == 4
    assert after == [pytest.approx(pair, rel=1e-4) for pair in before]


def test_an_eval_keeps_its_episodes(runs):
    before = lines(runs / "eval", "episodes")
    after = lines(resume(runs / "eval", group_size=2), "episodes")
    assert after[:4] == before
    assert len(after) == 8


@pytest.mark.parametrize("kind", ["rl", "sft"])
def test_a_checkpoint_exports_as_the_model_of_its_day(runs, tmp_path, kind):
    export.main([str(runs / kind), str(tmp_path / "exported")])
    then = tiny.hf_model(runs / kind / "model").state_dict()
    now = tiny.hf_model(tmp_path / "exported").state_dict()
    assert then.keys() == now.keys()
    assert all(then[name].equal(now[name]) for name in then)


def test_the_dashboard_shows_them(runs):
    client = TestClient(dashboard_app(runs, hosts=None))
    statuses = {run["name"]: run["status"] for run in client.get("/api/runs").json()["runs"]}
    assert statuses == {"rl": "done", "sft": "done", "eval": "done"}
    losses = client.get("/api/series?run=sft&key=loss/mean").json()["loss/mean"]["y"]
    assert losses == [line["loss/mean"] for line in steps(runs / "sft")]
    for episode in lines(runs / "rl", "episodes"):
        assert client.get(f"/api/episode?run=rl&id={episode['id']}").json()["episode"] == episode
    # An interval's last bits depend on the processor.
    rounded = {"parse_float": lambda text: round(float(text), 10)}
    stored = json.loads((runs / "eval/summary.json").read_text(), **rounded)
    shown = client.get("/api/run?run=eval").json(**rounded)["scores"]["tasks"]
    del stored["tasks"]["interval"]  # Format 1 stored Student's interval, and the dashboard computes its own.
    assert {key: shown[key] for key in stored["tasks"]} == stored["tasks"]


def test_its_own_config_file_keeps_the_defaults_of_its_day_through_every_resume(runs):
    """A user's file leaves out the keys that were at their defaults, unlike the stored config."""
    config = json.loads((runs / "sft/config.json").read_text()) | {"output_dir": str(runs)}
    del config["data"]["seq_len"]
    for max_steps in (5, 6):
        run = ramet.run("sft", config | {"max_steps": max_steps}, resume=True)
        stored = json.loads((run / "config.json").read_text())
        assert (stored["data"]["seq_len"], stored["ckpt"]["keep_timed"], len(steps(run))) == (2048, None, max_steps)


def test_sft_goes_on_past_a_row_with_nothing_to_train(runs):
    Path("val.jsonl").write_text(
        '{"messages": [{"role": "user", "content": "a"}]}\n{"prompt": "a", "completion": "b"}\n'
    )
    run = resume(runs / "sft", max_steps=5, val={"data": {"name": "val.jsonl"}})
    assert [line["val/dropped"] for line in lines(run, "metrics") if "val/loss" in line][-1] == 1


def test_an_eval_source_that_a_resume_adds_is_held_out(runs):
    Path("qa").mkdir()
    Path("qa/train.jsonl").write_text('{"prompt": "a", "answer": "1"}\n' * 3)
    Path("qa/test.jsonl").write_text('{"prompt": "b", "answer": "2"}\n')
    config = json.loads((runs / "eval/config.json").read_text()) | {"output_dir": str(runs)}
    added = {"name": "qa", "env": {"id": "dataset", "args": {"name": "qa"}, "workers": 0}}
    for _ in range(2):
        run = ramet.run("eval", config | {"source": [*config["source"], added]}, resume=True)
        assert json.loads((run / "summary.json").read_text())["qa"]["tasks"] == 1
