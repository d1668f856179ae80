"""The rewards of the `dataset` environment: `exact`, a user's functions, and functions that were written for TRL."""

import pytest

from ramet.errors import UserError
from tests.env.builtin.scripted import ROW, USER, run_episode


async def test_exact_overlooks_how_lines_end_and_accents_are_encoded(dataset):
    env = dataset(ROW | {"answer": "cafe\u0301\r\nthe"})
    assert [(await run_episode(env, text))[0].reward for text in ("caf\u00e9\nthe", "cafe\nthe")] == [1, 0]


async def test_functions_are_weighted_and_none_does_not_apply(dataset, user_reward):
    rewards = [
        {"function": "exact", "weight": 0.5},
        user_reward("length", weight=-0.25),
        user_reward("level"),
        user_reward("hard_only"),
    ]
    env = dataset(ROW, ROW | {"level": 3}, reward=rewards)
    easy, _ = await run_episode(env, "4")
    hard, _ = await run_episode(env, "five", index=1)
    assert (easy.reward, easy.parts, easy.passed) == (0.5 - 0.25 + 1, {"exact": 1, "length": 1, "level": 1}, True)
    assert (hard.reward, hard.parts["hard_only"], hard.passed) == (-1 + 3 + 2, 2, False)


@pytest.mark.parametrize(
    ("prompt", "keys", "as_messages"),
    [("2 + 2?", {}, False), ([USER], {}, True), ("2 + 2?", {"conversational": True}, True)],
)
async def test_a_trl_function_gets_what_grpo_trainer_passes(dataset, user_reward, prompt, keys, as_messages):
    env = dataset({"prompt": prompt, "level": 1}, {"prompt": prompt, "rare": 2}, reward=[user_reward("spy", **keys)])
    result, _ = await run_episode(env, "4")
    assert (result.reward, result.metrics) == (0.5, {"calls": 1})
    assert result.info["seen"] == {
        "prompts": [[USER] if as_messages else "2 + 2?"],
        "completions": [[{"role": "assistant", "content": "4"}] if as_messages else "4"],
        "completion_ids": [[7, 8]],
        "level": [1],
        "rare": [None],
    }


async def test_trls_own_reward_runs_unchanged(dataset):
    env = dataset({"prompt": [USER]}, reward=[{"function": "trl.rewards:think_format_reward"}])
    assert [(await run_episode(env, "4", reasoning=r))[0].reward for r in ("<think>Hm.</think>", "")] == [1, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("hard_only", "Every reward function returned None"),
        ("by_step", "trainer_state.global_step"),
        ("scalar", "one reward per completion"),
        ("not_a_number", "'not_a_number' is nan"),
    ],
)
async def test_a_reward_that_cannot_be_computed_is_an_error(dataset, user_reward, function, message):
    env = dataset(ROW, reward=[user_reward(function)])
    with pytest.raises(UserError, match=message):
        await run_episode(env, "4")


@pytest.mark.parametrize(
    ("function", "message"), [("needs_solution", "'solution'.*answer"), ("one_argument", r"must take \(task, reply\)")]
)
def test_a_function_that_cannot_be_called_is_refused_at_load(dataset, user_reward, function, message):
    with pytest.raises(UserError, match=message):
        dataset(ROW, reward=[user_reward(function)])
