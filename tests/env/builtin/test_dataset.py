"""The `dataset` environment builds each prompt from the right columns, and names a bad row when it loads."""

import csv
import json
import subprocess
import sys

import pytest

import ramet
from ramet.config.loader import load_dict
from ramet.config.schemas import RLConfig
from ramet.errors import UserError
from ramet.recipes.launch import launch
from tests.env.builtin.scripted import ROW, SYSTEM, USER, load, run_episode
from tests.runs import lines, rl_config


async def test_exact_reads_the_reply_without_its_reasoning_and_the_task_keeps_every_column(dataset):
    row = ROW | {"answer": 4, "id": "a", "demonstration": "Count."}
    env = dataset(row, system_prompt="Be brief.")
    result, asked = await run_episode(env, " 4\n", reasoning="<think>5?</think>")
    assert (result.reward, result.parts, result.passed, asked) == (1, {"exact": 1}, True, [SYSTEM, USER])
    assert (await run_episode(env, "44"))[0].reward == 0
    assert list(env.tasks) == [row]


async def test_a_csv_file_may_have_a_title_and_messages(tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["My sums", ""], ["Input", "Gold"], [json.dumps([SYSTEM, USER]), "007"]])
    env = load("dataset", name=tmp_path / "rows.csv", columns={"prompt": "input", "answer": "gold"})
    result, asked = await run_episode(env, "007")
    assert (result.reward, asked) == (1, [SYSTEM, USER])


@pytest.mark.parametrize("spelled", [False, True])
@pytest.mark.parametrize("args", [{}, {"columns": {"answer": "reward_model.ground_truth"}, "reward": "math"}])
async def test_verls_layout_needs_no_mapping(dataset, args, spelled):
    row = {"prompt": [USER], "reward_model": {"style": "rule", "ground_truth": "4"}, "extra_info": {"index": 0}}
    row = {key: json.dumps(value) for key, value in row.items()} if spelled else row
    env = dataset(row | {"data_source": "sums", "ability": "math"}, **args)
    right, asked = await run_episode(env, "2 and 2 make 4.\n#### 4")
    wrong, _ = await run_episode(env, "#### 5")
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
async def test_the_model_sees_the_columns_that_belong_in_the_prompt(dataset, cells, columns, shown):
    _, asked = await run_episode(dataset(ROW | cells, columns=columns), "4")
    assert asked == shown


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
        (ROW | {"audio": "sum.wav"}, {}, ":2: the column 'audio' seems to belong in the prompt"),
        (ROW | {"agent_name": "tool_agent"}, {}, ':2: .* the agent "tool_agent"'),
        (ROW, {"columns": {"answer": "gold"}}, ':1: there is no column "gold".*columns.answer.*"level"'),
    ],
)
def test_a_bad_row_is_named_at_load(dataset, second, args, message):
    with pytest.raises(UserError, match=f"rows.jsonl{message}"):
        dataset(ROW, second, **args)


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
    assert not [name for name in modules if name.startswith(("ramet.env.builtin", "ramet.data", "sympy", "numpy"))]


def test_a_dataset_trains(model_folder, tmp_path, user_reward):
    (tmp_path / "rows.csv").write_text("id,prompt\nfirst,abc\nsecond,def\n")
    args = {"name": tmp_path / "rows.csv", "reward": [user_reward("length", weight=0.5)]}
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
