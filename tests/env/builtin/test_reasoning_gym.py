"""The `reasoning-gym` environment gives the library's puzzles, never runs a reply, and rewards no wrong answer."""

import json

import pytest

from ramet.errors import UserError
from tests.env.builtin.scripted import load, run_episode


async def test_reasoning_gym_gives_the_librarys_tasks_in_turn():
    import reasoning_gym

    env = load("reasoning-gym", name=["chain_sum", "leg_counting"], size=5, options={"max_terms": 2})
    sums = reasoning_gym.create_dataset("chain_sum", seed=0, max_terms=2)
    legs = reasoning_gym.create_dataset("leg_counting", seed=0)
    expected = [sums[0], legs[0], sums[1], legs[1], sums[2]]
    assert [task["question"] for task in env.tasks] == [entry["question"] for entry in expected]
    result, _ = await run_episode(env, f"I count. <answer>{legs[0]['answer']}</answer>", index=1)
    assert (result.reward, result.parts) == (1, {"leg_counting": 1})
    assert (await run_episode(env, sums[0]["answer"]))[0].reward == 1
    assert (await run_episode(env, "<answer>many</answer>"))[0].reward == 0


def test_neighbouring_seeds_share_no_tasks():
    first, second = (
        {task["question"] for task in load("reasoning-gym", name="leg_counting", size=20, seed=seed).tasks}
        for seed in (0, 1)
    )
    assert len(first) == 20 and not first & second


def test_a_large_seed_suits_a_generator_that_seeds_numpy():
    assert load("reasoning-gym", name="pool_matrix", seed=20240101).tasks[0]["id"] == "pool_matrix-0"


async def test_an_answer_that_the_scorer_cannot_read_is_wrong_and_counted():
    result, _ = await run_episode(load("reasoning-gym", name="prime_factorization"), "No idea.")
    assert (result.reward, result.metrics) == (0, {"unreadable": 1})


async def test_a_scorer_that_raises_on_the_right_answer_too_fails_the_episode(monkeypatch):
    from reasoning_gym.arithmetic import ChainSumDataset

    monkeypatch.setattr(ChainSumDataset, "score_answer", lambda self, answer, entry: entry["planted"])
    with pytest.raises(KeyError, match="planted"):
        await run_episode(load("reasoning-gym", name="chain_sum"), "7")


@pytest.mark.parametrize(
    "name",
    [
        *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "countdown", "puzzle24"),
        *("intermediate_integration", "polynomial_multiplication", "simple_integration"),
    ],
)
async def test_no_puzzle_runs_a_reply(name, tmp_path):
    env = load("reasoning-gym", name=name, size=1)
    assert (await run_episode(env, f"open({str(tmp_path / 'ran')!r}, 'w').close()"))[0].reward == 0
    assert not (tmp_path / "ran").exists()
    assert (await run_episode(env, "9**9**9**9"))[0].reward == 0
    assert (await run_episode(env, env.tasks[0]["answer"]))[0].reward == 1


def test_a_scorer_that_a_later_version_makes_run_answers_is_refused(monkeypatch):
    from reasoning_gym.arithmetic import ChainSumDataset

    monkeypatch.setattr(ChainSumDataset, "score_answer", lambda self, answer, entry: eval(answer))
    with pytest.raises(UserError, match="chain_sum may run the model's answer"):
        load("reasoning-gym", name="chain_sum")


async def test_replaced_scorers_give_the_librarys_score_to_other_forms_of_a_right_answer():
    import reasoning_gym

    forms = {
        "n_queens": lambda answer: str([row.split() for row in answer.splitlines()]),
        "spiral_matrix": lambda answer: str([int(number) for number in answer.split()]),
        "simple_integration": lambda answer: answer.replace("+ C", "+ 7"),
        "countdown": lambda answer: f"({answer})",
    }
    for name, rewritten in forms.items():
        env = load("reasoning-gym", name=name, size=1)
        answer = rewritten(env.tasks[0]["answer"])
        expected = reasoning_gym.get_score_answer_fn(name)(answer, env.tasks[0])
        assert (await run_episode(env, answer))[0].reward == expected > 0


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("game_of_life_halting", "banana"),
        ("game_of_life_halting", "{opposite}"),
        ("complex_arithmetic", "nan"),
        ("coin_flip", "0"),
        ("propositional_logic", "banana"),
        ("puzzle24", "(1 + 1 + 1) * 8"),
        ("sentence_reordering", "banana"),
        ("game_of_life", "{{}}"),
        ("leg_counting", "{answer}0"),
        ("gsm_symbolic", "-{answer}"),
    ],
)
async def test_nonsense_scores_nothing(name, wrong):
    env = load("reasoning-gym", name=name, size=2)
    for index, task in enumerate(env.tasks):
        text = wrong.format(answer=task["answer"], opposite=task["answer"] != "True")
        assert (await run_episode(env, text, index))[0].reward == 0
        assert (await run_episode(env, task["answer"] or task["metadata"]["example_answer"], index))[0].reward == 1


async def test_the_librarys_consolation_can_be_kept():
    env = load("reasoning-gym", name="sentence_reordering", consolation=True)
    assert (await run_episode(env, "banana"))[0].reward == 0.05


async def test_a_puzzle_without_an_answer_is_scored():
    env = load("reasoning-gym", name="graph_color", size=1)
    task = env.tasks[0]
    assert task["answer"] is None
    right = json.dumps(task["metadata"]["possible_answer"])
    assert (await run_episode(env, f"<answer>{right}</answer>"))[0].reward == 1
    assert (await run_episode(env, "No idea."))[0].reward < 0.1


@pytest.mark.parametrize(
    ("env_id", "args", "message"),
    [
        ("datasets", {}, 'Did you mean "dataset".*dataset, reasoning-gym'),
        ("reasoning-gym", {"name": "chainsum"}, 'Did you mean "chain_sum"'),
        ("reasoning-gym", {"name": "chain_sum", "options": {"max_term": 2}}, 'Did you mean "max_terms"'),
        ("reasoning-gym", {"name": "chain_sum", "options": {"min_terms": 0}}, "chain_sum refuses.*min_terms"),
    ],
)
def test_unknown_names_are_refused(env_id, args, message):
    with pytest.raises(UserError, match=message):
        load(env_id, **args)
