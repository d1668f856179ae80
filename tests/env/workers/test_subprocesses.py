"""A program that the user's code starts inherits the user's variables, and none that ramet set for itself."""

import os
import subprocess

import psutil
import pytest

import ramet
from ramet.cluster.ranks import Ranks
from tests.runs import lines

ENVIRONMENT = """
import subprocess

import ramet


async def rollout(task, policy):
    printed = subprocess.run(["env", "-0"], capture_output=True, text=True).stdout
    variables = dict(entry.split("=", 1) for entry in printed.split("\\0") if entry)
    ours = {name: value for name, value in variables.items() if name.startswith(("PYTHON", "RAMET"))}
    return ramet.Result(1.0, info=ours)


def env():
    return ramet.Environment([{"id": 0}], rollout)
"""


@pytest.mark.parametrize("users", [{}, {"PYTHONPATH": "the/users", "PYTHONHASHSEED": "7"}])
def test_a_workers_subprocess_has_the_users_variables(users, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PYTHONPATH", "PYTHONHASHSEED", "RAMET"))]:
        monkeypatch.delenv(name)
    for name, value in users.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "starter.py").write_text(ENVIRONMENT)
    config = {
        "model": {"name": "never-asked"},
        "client": {"base_url": "http://127.0.0.1:1/v1"},
        "output_dir": str(tmp_path),
        "source": [{"name": "starter", "env": {"id": f"{tmp_path}/starter.py:env"}}],
    }
    (episode,) = lines(ramet.run("eval", config), "episodes")
    assert episode["info"] == {name: value for name, value in os.environ.items() if name.startswith("PYTHON")}


def inherited(rank):
    """Return the names that a rank's subprocess gets, and the variables of the torchrun that started the rank."""
    printed = subprocess.run(["env", "-0"], capture_output=True, text=True).stdout
    return {entry.partition("=")[0] for entry in printed.split("\0")}, psutil.Process().parent().environ()


def test_what_only_torchrun_needs_does_not_reach_a_ranks_subprocess(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    ranks = Ranks.on_this_node(1, tmp_path / "test")
    try:
        ((names, torchruns),) = ranks.call(inherited)
    finally:
        ranks.close()
    assert not names & {"PYTHONPATH", "RAMET_RANK_TOKEN", "RAMET_USERS_VALUES"}
    assert int(torchruns["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"]) >= 3600, "a save must outlast a SIGTERM"
