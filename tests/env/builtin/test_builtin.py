"""The built-in environments, played by a policy whose replies are given."""

import asyncio
import csv
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

import ramet
from ramet.config.loader import load_dict
from ramet.config.schemas import RLConfig
from ramet.env.config import EnvConfig
from ramet.env.environment import load_environment
from ramet.errors import UserError
from ramet.recipes.launch import launch
from ramet.rollouts import Reply
from tests.runs import lines, rl_config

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
ROW = {"question": "2 + 2?", "answer": "4", "level": 1}
USER = {"role": "user", "content": "2 + 2?"}
SYSTEM = {"role": "system", "content": "Be brief."}


def load(env_id, **args):
    config = load_dict(EnvConfig, {"id": env_id, "args": args})
    return load_environment(config.id, config.args)


async def play(env, text, index=0, reasoning=""):
    """The result, and the messages that the model was given."""
    asked = []

    async def chat(messages, tools=()):
        asked.extend([*messages, *tools])
        return Reply(reasoning + text, {"role": "assistant", "content": text}, "stop", [1], [7, 8], [0.0, 0.0])

    return await env.rollout(env.tasks[index], SimpleNamespace(chat=chat)), asked


@pytest.fixture
def dataset(tmp_path):
    def make(*rows, **args):
        (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return load("dataset", name=tmp_path / "rows.jsonl", **args)

    return make


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "rewards.py").write_text(FUNCTIONS)
    return lambda name, **keys: {"function": f"{tmp_path / 'rewards.py'}:{name}", **keys}


async def test_exact_reads_the_reply_without_its_reasoning_and_the_task_keeps_every_column(dataset):
    row = ROW | {"answer": 4, "id": "a", "demonstration": "Count."}
    env = dataset(row, system_prompt="Be brief.")
    result, asked = await play(env, " 4\n", reasoning="<think>5?</think>")
    assert (result.reward, result.parts, result.passed, asked) == (1, {"exact": 1}, True, [SYSTEM, USER])
    assert (await play(env, "44"))[0].reward == 0
    assert list(env.tasks) == [row]


async def test_a_csv_file_may_have_a_title_and_messages(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["My sums", ""], ["Input", "Gold"], [json.dumps([SYSTEM, USER]), "007"]])
    env = load("dataset", name=tmp_path / "rows.csv", columns={"prompt": "input", "answer": "gold"})
    result, asked = await play(env, "007")
    assert (result.reward, asked) == (1, [SYSTEM, USER])


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("It costs $3, so 9 * 2 = $<<9*2=18>>18, not $5.\n#### 42", "So she has 42 eggs.", "She makes $18."),
        ("#### 1,080", "The total is 1080.", "80"),
        ("#### -3", "The answer is 5, I guess.\n#### -3", "#### 3"),
        ("12", "#### 1. Add\nThat gives 12.", "#### 12. Add\nThat gives 7."),
        (r"2\sqrt{3}", r"\boxed{\sqrt{12}}", "2"),
        (r"Halve $1$ to get $\boxed{\frac{1}{2}}$.", "It is 0.5", "1"),
        ("The answer is 42", "42", "41"),
        (0.00001, r"$\frac{1}{100000}$", "1"),
        (0, "0", ""),
        (["4"], r"\boxed{4}", r"\boxed{5}"),
        ("7 (pears)", r"$\boxed{7}$", r"$\boxed{8}$"),
        ("7 pears", r"\boxed{7 \text{ pears}}", r"\boxed{70}"),
        ("$1,250.50", "It costs $1250.5.", "It costs $250.50."),
        ("1 234", "It is 1,234.", r"\boxed{235}"),
        ("5 million", r"\boxed{5000000}", r"\boxed{5}"),
        ("1 1/2", r"\boxed{1.5}", r"\boxed{5.5}"),
        ("-2½", r"\boxed{-2.5}", r"\boxed{-1.5}"),
        ("12 cm²", r"\boxed{12}", r"\boxed{144}"),
        ("2*pi*10^-3", r"\boxed{\frac{\pi}{500}}", r"\boxed{2\pi}"),
        ("25%", r"\boxed{25\%}", r"\boxed{26\%}"),
        ("2.5e6", r"$\boxed{2.5 \times 10^{6}}$", r"\boxed{-2.5 \times 10^{6}}"),
        (r"So $L=\boxed{4.5e33}$ erg.", r"\boxed{4.5 \times 10^{33}}", r"\boxed{4.6e33}"),
        ("1e-9", "It is 0.000000001.", r"\boxed{2 \times 10^{-9}}"),
        ("2e-1", r"\boxed{-1 + 2e}", r"\boxed{2}"),
        (r"\frac{1}{2^{80}}", r"\boxed{2^{-80}}", r"$\boxed{\frac{1}{2^{79}}}$"),
        (r"\frac{1}{3}", "About 0.3333333", "0.33"),
        ("12 and 35", r"$\boxed{35, 12}$", r"$\boxed{35}$"),
        ("-3,0", r"\boxed{0, -3}", r"\boxed{-3}"),
        ("3,5", r"\boxed{3.5}", r"\boxed{35}"),
        ("3 hours 20 minutes", r"\boxed{3 \text{ h } 20 \text{ min}}", r"$\boxed{20}$"),
        ("3 hours and 20 minutes", "It takes 3 hours 20 minutes.", r"$\boxed{20}$"),
        ("4", r"Let $\boxed{n}$ be the number that we look for. It is $\boxed{4}$.", r"\boxed{4} or \boxed{5}"),
        ("3:30 p.m.", "She arrives at 3:30 PM.", r"\boxed{1:10}"),
        ("east", r"\boxed{\text{East}}", r"$\boxed{seat}$"),
        ("east", "So she walks east.", "She does not walk east."),
        ("February 3rd", r"\boxed{February 3}", r"\boxed{March 3}"),
        ("seven", r"\boxed{7}", r"\boxed{evens}"),
        ("C", "The answer is (C).", r"\boxed{B}"),
        ("xyz", r"\boxed{zyx}", r"\boxed{xy}"),
        ("She has 3 red pens and buys 2 blue pens. So she has 5 pens.", r"\boxed{5}", r"\boxed{3}"),
        (r"So the area is $2\pi$.", r"\boxed{2 \pi}", r"\boxed{2}"),
    ],
)
async def test_math(dataset, answer, right, wrong):
    env = dataset(ROW | {"answer": answer}, reward="math")
    assert [(await play(env, text))[0].reward for text in (right, wrong)] == [1, 0]


async def test_math_works_off_the_main_thread(dataset):
    result, _ = await asyncio.to_thread(lambda: asyncio.run(play(dataset(ROW, reward="math"), "It is 4.")))
    assert result.reward == 1


@pytest.mark.parametrize(
    ("question", "answer", "undone", "right"),
    [
        ("What is 13 + 1?", "14", "Today, we learn about 13 + 1, the little equation that", "13 + 1 = 14"),
        ("What is 13 + 1?", "14", r"\boxed{13 + 1}", r"\boxed{13 + 1 = 14}"),
        ("What is 13 plus 1?", "14", "1 + 13", "So 13 + 1 is 14."),
        ("What is 13 + 1?", "14", "15 is what 13 + 1 makes.", "14 is what 13 + 1 makes."),
        ("What is 6 x 7?", "42", r"$6 \times 7$", "42"),
        ("What is 84 / 2?", "42", r"\boxed{\frac{84}{2}}", r"\boxed{42}"),
        ("What is 2^10?", "1024", r"\boxed{2^{10}}", "1,024"),
        ("What is 4^5?", "1024", r"\boxed{4^5}", r"\boxed{2^{10}}"),
        (r"What is $\frac14 + \frac14$? Is it 1/2?", "0.5", r"\boxed{\frac{1}{4} + \frac{1}{4}}", "1/2"),
        (r"Compute $\sqrt{144}$.", "12", r"\boxed{\sqrt{144}}", "12"),
        ("Expand $(x+1)^2$.", "x^2+2x+1", r"\boxed{(x+1)^2}", r"\boxed{1+2x+x^2}"),
        ("Simplify $x+1+0$.", "1+x", r"\boxed{x+1+0}", r"\boxed{x+1}"),
    ],
)
async def test_repeating_the_questions_calculation_is_no_answer(dataset, question, answer, undone, right):
    env = dataset({"question": question, "answer": answer}, reward="math")
    assert [(await play(env, reply))[0].reward for reply in (undone, right)] == [0, 1]


@pytest.mark.parametrize(
    "answer",
    [
        "3,5",
        "1.234,5",
        "(7)",
        "(1,234)",
        "(7%)",
        "(1 234)",
        "$ (7.00)",
        "12,34,567",
        "#NV",
        "#N/A",
        "#DIV/0!",
        "NaN",
        "1-Feb",
        "7-",
        "twenty-one",
        "",
        "She had 3 pens, and then lost 2 of them on the way",
    ],
)
def test_a_math_answer_that_is_in_doubt_is_refused_or_dropped_on_purpose(tmp_path, answer):
    (tmp_path / "rows.csv").write_text(f'prompt,answer\nfirst,1\nsecond,"{answer}"\nthird,3\n')
    with pytest.raises(UserError, match=r'(?s)rows.csv:3: .*1 of 3 rows.*bad_answers = "drop"'):
        load("dataset", name=tmp_path / "rows.csv", reward="math")
    env = load("dataset", name=tmp_path / "rows.csv", reward="math", bad_answers="drop")
    assert [task["prompt"] for task in env.tasks] == ["first", "third"]


async def test_exact_overlooks_how_lines_end_and_accents_are_encoded(dataset):
    env = dataset(ROW | {"answer": "cafe\u0301\r\nthe"})
    assert [(await play(env, text))[0].reward for text in ("caf\u00e9\nthe", "cafe\nthe")] == [1, 0]


@pytest.mark.parametrize("spelled", [False, True])
@pytest.mark.parametrize("args", [{}, {"columns": {"answer": "reward_model.ground_truth"}, "reward": "math"}])
async def test_verls_layout_needs_no_mapping(dataset, args, spelled):
    row = {"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "4"}, "extra_info": {"index": 0}}
    row = {key: json.dumps(value) for key, value in row.items()} if spelled else row
    env = dataset(row | {"data_source": "sums", "ability": "math"}, **args)
    (right, asked), (wrong, _) = await play(env, "2 and 2 make 4.\n#### 4"), await play(env, "#### 5")
    assert (right.reward, wrong.reward, asked) == (1, 0, [USER])


def user(text):
    return {"role": "user", "content": text}


@pytest.mark.parametrize(
    ("cells", "columns", "shown"),
    [
        ({"category": "sums", "source": "a book", "context": None}, {}, [USER]),
        ({"System Prompt": "Be brief."}, {}, [SYSTEM, USER]),
        ({"input": "In base 10."}, {}, [user("2 + 2?\n\nIn base 10.")]),
        ({"input": "2 + 2", "context": "2 + 2?"}, {}, [USER]),
        ({"question": [SYSTEM, USER], "context": ["a", "b"]}, {"input": "context"}, [SYSTEM, user("2 + 2?\n\na\n\nb")]),
        ({"context": "Unseen."}, {"ignore": ["context"]}, [USER]),
        ({"system": "Be brief.", "context": "Unseen."}, {"detect": False}, [USER]),
        ({"choices": ["3", "4"]}, {"choices": "choices"}, [user("2 + 2?\n\n3\n4")]),
        ({"choices": ["3", "4"], "answer": "B"}, {"choices": "choices"}, [user("2 + 2?\n\nA. 3\nB. 4")]),
        ({"tools": [{"name": "add"}]}, {}, [USER, {"type": "function", "function": {"name": "add"}}]),
    ],
)
async def test_the_model_sees_the_columns_that_bear_on_the_prompt(dataset, cells, columns, shown):
    _, asked = await play(dataset(ROW | cells, columns=columns), "4")
    assert asked == shown


async def test_functions_are_weighted_and_none_does_not_apply(dataset, mine):
    rewards = [{"function": "exact", "weight": 0.5}, mine("length", weight=-0.25), mine("level"), mine("hard_only")]
    env = dataset(ROW, ROW | {"level": 3}, reward=rewards)
    (easy, _), (hard, _) = await play(env, "4"), await play(env, "five", index=1)
    assert (easy.reward, easy.parts, easy.passed) == (0.5 - 0.25 + 1, {"exact": 1, "length": 1, "level": 1}, True)
    assert (hard.reward, hard.parts["hard_only"], hard.passed) == (-1 + 3 + 2, 2, False)


@pytest.mark.parametrize(
    ("prompt", "keys", "as_messages"),
    [("2 + 2?", {}, False), ([USER], {}, True), ("2 + 2?", {"conversational": True}, True)],
)
async def test_a_trl_function_gets_what_grpo_trainer_passes(dataset, mine, prompt, keys, as_messages):
    env = dataset({"prompt": prompt, "level": 1}, {"prompt": prompt, "rare": 2}, reward=[mine("spy", **keys)])
    result, _ = await play(env, "4")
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
    assert [(await play(env, "4", reasoning=r))[0].reward for r in ("<think>Hm.</think>", "")] == [1, 0]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        ("hard_only", "Every reward function returned None"),
        ("by_step", "trainer_state.global_step"),
        ("scalar", "one reward per completion"),
        ("not_a_number", "'not_a_number' is nan"),
    ],
)
async def test_a_reward_that_cannot_be_computed_is_an_error(dataset, mine, function, message):
    env = dataset(ROW, reward=[mine(function)])
    with pytest.raises(UserError, match=message):
        await play(env, "4")


@pytest.mark.parametrize(
    ("function", "message"), [("needs_solution", "'solution'.*answer"), ("one_argument", r"must take \(task, reply\)")]
)
def test_a_function_that_cannot_be_called_is_refused_at_load(dataset, mine, function, message):
    with pytest.raises(UserError, match=message):
        dataset(ROW, reward=[mine(function)])


@pytest.mark.parametrize(
    ("second", "args", "message"),
    [
        ({"question": "Why?"}, {}, ":2: the column 'answer' is empty"),
        (ROW | {"question": " "}, {}, ":2: the column 'question' is empty"),
        (ROW | {"answer": 1.5}, {}, ":2: the column 'answer' must be text"),
        (ROW | {"question": [{"content": "Why?"}]}, {}, ':2: in message 1 .* no "role"'),
        (ROW | {"question": [USER, {"role": "assistant", "content": "4"}]}, {}, ":2: .* ends with the assistant"),
        (ROW | {"question": [SYSTEM, USER]}, {"system_prompt": "Ramble."}, ":2: .* two different system prompts"),
        (ROW | {"question": [{"role": "user"}]}, {}, ":2: .* a user's message with no content"),
        (ROW | {"answer": ["4", "four"]}, {}, ":2: .* lists 2 answers"),
        (ROW | {"answer": "Add them.\n#### 4"}, {}, ':2: .* worked solution.*reward = "math"'),
        (ROW | {"context": "Unseen."}, {}, ':2: .*columns.input = "context".*columns.ignore'),
        (ROW | {"options": ["3", "5"]}, {}, ':2: .*columns.choices = "options"'),
        (ROW | {"options": ["3", "5"], "answer": 1}, {"columns": {"choices": "options"}}, ":2: .* one of the choices"),
        (ROW | {"text": "Ann has two pears."}, {}, ':2: .*columns.input = "text"'),
        (ROW | {"instruction": "Use words."}, {"columns": {"prompt": "question"}}, ':2: .*input = "instruction"'),
        (ROW | {"A": "nine", "B": "ten", "C": "six"}, {}, ":2: the column 'A' .* put it into the prompt"),
        (ROW | {"system": "Be brief."}, {"system_prompt": "Ramble."}, r':2: .*ignore = \["system"\]'),
        (ROW | {"audio": "sum.wav"}, {}, ":2: the column 'audio' bears on the prompt"),
        (ROW | {"agent_name": "tool_agent"}, {}, ':2: .* the agent "tool_agent"'),
        (ROW, {"columns": {"answer": "gold"}}, ':1: there is no column "gold".*columns.answer.*"level"'),
    ],
)
def test_a_bad_row_is_named_at_load(dataset, second, args, message):
    with pytest.raises(UserError, match=f"rows.jsonl{message}"):
        dataset(ROW, second, **args)


async def test_reasoning_gym_gives_the_librarys_tasks_in_turn():
    import reasoning_gym

    env = load("reasoning-gym", name=["chain_sum", "leg_counting"], size=5, options={"max_terms": 2})
    sums = reasoning_gym.create_dataset("chain_sum", seed=0, max_terms=2)
    legs = reasoning_gym.create_dataset("leg_counting", seed=0)
    expected = [sums[0], legs[0], sums[1], legs[1], sums[2]]
    assert [task["question"] for task in env.tasks] == [entry["question"] for entry in expected]
    result, _ = await play(env, f"I count. <answer>{legs[0]['answer']}</answer>", index=1)
    assert (result.reward, result.parts) == (1, {"leg_counting": 1})
    assert (await play(env, sums[0]["answer"]))[0].reward == 1
    assert (await play(env, "<answer>many</answer>"))[0].reward == 0


def test_neighbouring_seeds_share_no_tasks():
    first, second = (
        {task["question"] for task in load("reasoning-gym", name="leg_counting", size=20, seed=seed).tasks}
        for seed in (0, 1)
    )
    assert len(first) == 20 and not first & second


def test_a_large_seed_suits_a_generator_that_seeds_numpy():
    assert load("reasoning-gym", name="pool_matrix", seed=20240101).tasks[0]["id"] == "pool_matrix-0"


async def test_an_answer_that_the_scorer_cannot_read_is_wrong_and_counted():
    result, _ = await play(load("reasoning-gym", name="prime_factorization"), "No idea.")
    assert (result.reward, result.metrics) == (0, {"unreadable": 1})


async def test_a_scorer_that_raises_on_the_right_answer_too_fails_the_episode(monkeypatch):
    from reasoning_gym.arithmetic import ChainSumDataset

    monkeypatch.setattr(ChainSumDataset, "score_answer", lambda self, answer, entry: entry["planted"])
    with pytest.raises(KeyError, match="planted"):
        await play(load("reasoning-gym", name="chain_sum"), "7")


@pytest.mark.parametrize(
    "name",
    [
        *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion", "countdown", "puzzle24"),
        *("intermediate_integration", "polynomial_multiplication", "simple_integration"),
    ],
)
async def test_no_puzzle_runs_a_reply(name, tmp_path):
    env = load("reasoning-gym", name=name, size=1)
    assert (await play(env, f"open({str(tmp_path / 'ran')!r}, 'w').close()"))[0].reward == 0
    assert not (tmp_path / "ran").exists()
    assert (await play(env, "9**9**9**9"))[0].reward == 0
    assert (await play(env, env.tasks[0]["answer"]))[0].reward == 1


async def test_math_runs_no_reply(dataset, tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    env = dataset(ROW | {"answer": "x + 4"}, reward="math")
    for text in (
        code,
        f"${code}$",
        rf"\boxed{{\text{{{code}}}}}",
        rf"$\begin{{pmatrix}}\text{{{code}}}\end{{pmatrix}}$",
    ):
        assert (await play(env, text))[0].reward == 0
    assert not (tmp_path / "ran").exists()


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
        assert (await play(env, answer))[0].reward == expected > 0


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
        assert (await play(env, text, index))[0].reward == 0
        assert (await play(env, task["answer"] or task["metadata"]["example_answer"], index))[0].reward == 1


async def test_the_librarys_consolation_can_be_kept():
    env = load("reasoning-gym", name="sentence_reordering", consolation=True)
    assert (await play(env, "banana"))[0].reward == 0.05


async def test_a_puzzle_without_an_answer_is_scored():
    env = load("reasoning-gym", name="graph_color", size=1)
    task = env.tasks[0]
    assert task["answer"] is None
    right = json.dumps(task["metadata"]["possible_answer"])
    assert (await play(env, f"<answer>{right}</answer>"))[0].reward == 1
    assert (await play(env, "No idea."))[0].reward < 0.1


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


def test_a_missing_extra_says_what_to_install(dataset, monkeypatch):
    for module in ("math_verify", "reasoning_gym.factory"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=r"pip install 'ramet\[math\]'"):
        dataset(ROW, reward="math")
    with pytest.raises(UserError, match=r"pip install 'ramet\[reasoning-gym\]'"):
        load("reasoning-gym", name="chain_sum")


def test_a_worker_imports_no_built_in_until_it_runs_one():
    script = "import sys, ramet.env.workers.worker; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not [name for name in modules if name.startswith(("ramet.env.builtin", "ramet.data", "sympy"))]


def test_a_dataset_trains(model_folder, tmp_path, mine):
    (tmp_path / "rows.csv").write_text("id,prompt\nfirst,abc\nsecond,def\n")
    args = {"name": tmp_path / "rows.csv", "reward": [mine("length", weight=0.5)]}
    sources = [{"name": "rows", "env": {"id": "dataset", "args": args}}]
    episodes = lines(ramet.run("rl", rl_config(model_folder, tmp_path, sources, max_steps=1)), "episodes")
    assert {episode["task_id"] for episode in episodes} == {"first", "second"}
    assert all(episode["reward"] == episode["parts"]["length"] / 2 for episode in episodes)
    assert any(episode["advantage"] for episode in episodes)


def test_a_prompt_that_fills_the_context_is_named_before_the_first_step(model_folder, tmp_path):
    (tmp_path / "rows.csv").write_text("prompt,answer\n" + "abc,1\n" * 30 + "x" * 200 + ",1\n")
    sources = [{"name": "rows", "env": {"id": "dataset", "args": {"name": tmp_path / "rows.csv"}, "workers": 0}}]
    config = rl_config(model_folder, tmp_path, sources, max_steps=None)
    for dry_run in (True, False):
        with pytest.raises(UserError, match=r"(?s)1 prompt.*rows.csv:32.*long_prompts"):
            launch("rl", load_dict(RLConfig, config), resume=False, clean=False, dry_run=dry_run)
    assert not (tmp_path / "run").exists()
