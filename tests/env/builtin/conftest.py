"""Fixtures for the tests of the `dataset` environment."""

import json

import pytest

from tests.env.builtin.scripted import load

FUNCTIONS = """
import asyncio

def length(task, reply):
    return len(reply.text)

async def level(task, reply):
    await asyncio.sleep(0)
    return task["level"]

def spy(prompts, completions, log_extra, log_metric, trainer_state, **columns):
    log_extra("seen", [{"prompts": prompts, "completions": completions, **columns}])
    log_metric("calls", 1)
    return [0.5] * len(completions)

async def hard_only(completions, level, **kwargs):
    return [2.0 if value > 1 else None for value in level]

def by_step(completions, trainer_state, **kwargs):
    return [trainer_state.global_step]

def scalar(completions):
    return 1.0

def not_a_number(task, reply):
    return float("nan")

def needs_solution(completions, solution, **kwargs):
    return [1.0]

def one_argument(text):
    return 1.0
"""


@pytest.fixture
def dataset(tmp_path):
    """Return a function that writes rows to a file, and loads the `dataset` environment of that file."""

    def make(*rows, **args):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return load("dataset", name=tmp_path / "rows.jsonl", **args)

    return make


@pytest.fixture
def user_reward(tmp_path):
    """Return a function that gives the config entry for one of `FUNCTIONS`."""
    (tmp_path / "rewards.py").write_text(FUNCTIONS)
    return lambda name, **keys: {"function": f"{tmp_path / 'rewards.py'}:{name}", **keys}
