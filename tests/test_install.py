"""The package works as users get it: outside the checkout, on their own environment file."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import status, steps

ROOT = Path(__file__).parents[1]
ENVIRONMENT = """
from ramet import Environment

async def rollout(task, policy):
    reply = await policy.chat([{"role": "user", "content": task["question"]}], max_completion_tokens=4)
    return sum(reply.token_ids) / 1000

env = Environment(tasks=[{"question": "2 + 2?"}], rollout=rollout)
"""
CONFIG = """
max_steps = 2
run.name = "mine"
orchestrator.batch_size = 8
orchestrator.train.source = [{ name = "mine", env.id = "my_env.py:env" }]
"""


def call(*arguments, **options):
    """Run a command that must succeed, and return its output."""
    return subprocess.run(arguments, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_ramet_trains(model_folder, tmp_path, origin):
    project = tmp_path / "project"
    shutil.copytree(ROOT / "src", project / "src")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, project)
    if origin == "wheel":
        call(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", ".", cwd=project)
        requirement = next(project.glob("*.whl"))
    else:
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "test"]):
            call("git", *step, cwd=project)
        requirement = f"git+file://{project}"
    target = tmp_path / "installed"
    call(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "-t", target, requirement)
    shutil.rmtree(project)

    (tmp_path / "my_env.py").write_text(ENVIRONMENT)
    (tmp_path / "rl.toml").write_text(CONFIG)
    # -S leaves out the checkout's editable install; the dependencies are borrowed from this environment.
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"PYTHONPATH": os.pathsep.join([str(target), *site.getsitepackages()])},
    }
    assert str(target) in call(sys.executable, "-S", "-c", "import ramet; print(ramet.__file__)", **options)
    call(sys.executable, "-S", target / "bin/ramet", "rl", "@", "rl.toml", "--model.name", model_folder, **options)
    run = tmp_path / "outputs/mine"
    assert status(run) == "done"
    assert all(metrics["optim/grad_norm"] > 0 for metrics in steps(run))

    static_files = "ramet/dashboard/static"
    assert sorted(os.listdir(target / static_files)) == sorted(os.listdir(ROOT / "src" / static_files))
