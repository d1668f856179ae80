"""The tasks of eval sources are held out from training, and a run in which they overlap is refused."""

import json
import math

import pytest

from ramet.config.loader import load_dict
from ramet.config.schemas import RLConfig, SFTConfig
from ramet.errors import UserError
from ramet.orchestrate import overlap
from ramet.orchestrate.config import OrchestratorConfig
from ramet.orchestrate.evaluation import eval_sources
from ramet.orchestrate.mixture import Mixture
from ramet.orchestrate.source import Source, running_sources
from ramet.recipes.launch import launch
from tests.runs import rl_config, source

CUSTOM_ENVIRONMENT = """
from ramet import Environment

def env(tasks, iterator=False, game=None):
    return Environment((lambda: iter(tasks)) if iterator else tasks, print)
"""


@pytest.fixture(autouse=True)
def no_scan_deadline(monkeypatch):
    """Let the first comparison read every task, however slow the machine is."""
    monkeypatch.setattr(overlap, "MAX_SCAN_SECONDS", math.inf)


def builtin(env_id, **args):
    return {"name": "tasks", "env": {"id": env_id, "args": args, "workers": 0}}


@pytest.fixture
def custom_env(tmp_path):
    (tmp_path / "given.py").write_text(CUSTOM_ENVIRONMENT)
    return lambda tasks, **args: builtin(f"{tmp_path / 'given.py'}:env", tasks=tasks, **args)


@pytest.fixture
def table(tmp_path):
    def write(name, rows, **args):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        return builtin("dataset", name=str(tmp_path / name), **args)

    return write


@pytest.fixture
def take_tasks(tmp_path):
    async def tasks_of(train, held_out):
        """Return the tasks of an epoch of training, and those of an evaluation."""
        config = load_dict(OrchestratorConfig, {"train": {"source": [train]}, "eval": {"source": [held_out]}})
        training = Source("train", config.train.source[0], 2, 0, tmp_path / "log")
        (evaluating,) = eval_sources(config.eval, 0, tmp_path / "log")
        trained = []
        evaluated = []
        async with running_sources([training, evaluating]):
            held_out_tasks = await overlap.hold_out_eval_tasks([training, evaluating])
            mixture = Mixture({training: config.train.source[0]}, 1, held_out=held_out_tasks)
            while turn := await mixture.next_task():
                trained.append(turn[1].task)
            while instance := await evaluating.next_task(1):
                evaluated.append(instance.task)
        return trained, evaluated

    return tasks_of


def sums(numbers, prefix="train"):
    return [{"id": f"{prefix}-{n}", "question": f"What is {n} + 1?", "answer": str(n + 1)} for n in numbers]


def questions(tasks):
    return {task["question"] for task in tasks}


@pytest.mark.parametrize("split", ["test", "validation"])
async def test_one_folder_gives_each_kind_of_source_its_own_split(take_tasks, table, tmp_path, split):
    table("data/train.jsonl", sums(range(10)))
    table(f"data/{split}.jsonl", sums(range(10, 15)))
    both = builtin("dataset", name=str(tmp_path / "data"))
    trained, evaluated = await take_tasks(both, both)
    assert (questions(trained), evaluated) == (questions(sums(range(10))), sums(range(10, 15)))


@pytest.mark.parametrize(
    "args", [{"name": "leg_counting"}, {"name": "prime_factorization", "options": {"max_value": 99}}]
)
async def test_one_generator_gives_each_kind_of_source_its_own_puzzles(take_tasks, args):
    both = builtin("reasoning-gym", size=40, **args)
    trained, evaluated = await take_tasks(both, both)
    assert len(trained) > 10 and len(evaluated) == 40
    assert not questions(trained) & questions(evaluated)


@pytest.mark.parametrize(
    ("args", "advice"), [({"seed": 3}, "give it another one"), ({"options": {"max_value": 5}}, "few different puzzles")]
)
async def test_puzzles_that_cannot_be_held_out_are_refused(take_tasks, args, advice):
    both = builtin("reasoning-gym", name="prime_factorization", size=40, **args)
    with pytest.raises(UserError, match=advice):
        await take_tasks(both, both)


@pytest.mark.parametrize("iterator", [False, True])
async def test_the_same_task_under_another_id_is_refused_unless_it_is_allowed(take_tasks, custom_env, iterator):
    train = custom_env(sums(range(200)), iterator=iterator)
    held_out = custom_env(sums(range(199, 210), "test"), iterator=iterator)
    with pytest.raises(
        UserError, match=r"(?s)1 of its 11 .*'test-199' is the training task 'train-199'.*allow_overlap"
    ):
        await take_tasks(train, held_out)
    trained, _ = await take_tasks(train, held_out | {"allow_overlap": True})
    assert len(trained) == 200


async def test_the_same_prompt_in_another_layout_is_refused(take_tasks, table):
    verl = {"prompt": [{"role": "user", "content": "What is  3 + 1?\n"}], "reward_model": {"ground_truth": "4"}}
    with pytest.raises(UserError, match="is not held out"):
        await take_tasks(table("a.jsonl", sums(range(10))), table("b.jsonl", [verl], reward="exact"))


async def test_limit_and_skip_divide_one_file(take_tasks, table):
    both = table("rows.jsonl", sums(range(20)))
    trained, evaluated = await take_tasks(both | {"select": {"limit": 15}}, both | {"select": {"skip": 15}})
    assert (questions(trained), evaluated) == (questions(sums(range(15))), sums(range(15, 20)))


async def test_a_benchmarks_few_duplicates_are_left_out_of_training(take_tasks, table):
    trained, evaluated = await take_tasks(table("a.jsonl", sums(range(300))), table("b.jsonl", sums(range(298, 600))))
    assert (questions(trained), len(evaluated)) == (questions(sums(range(298))), 302)


@pytest.mark.parametrize(("limit", "value"), [("MAX_SCANNED_ITERATOR_TASKS", 10), ("MAX_SCAN_SECONDS", -1)])
async def test_a_task_beyond_the_first_comparison_is_not_trained_either(
    take_tasks, custom_env, monkeypatch, limit, value
):
    monkeypatch.setattr(overlap, limit, value)
    trained, _ = await take_tasks(custom_env(sums(range(100)), iterator=True), custom_env(sums(range(90, 100))))
    assert trained == sums(range(90))


async def test_tasks_that_only_look_alike_are_no_overlap(take_tasks, custom_env, table):
    def translations(words):
        return [{"prompt": "Translate.", "input": word, "answer": word} for word in words]

    def issues(numbers):
        return [{"id": number, "repository": "ours"} for number in numbers]

    seeds = [{"seed": seed} for seed in range(4)]
    for train, held_out in [
        (table("a.jsonl", translations("abcd")), table("b.jsonl", translations("efgh"))),
        (custom_env(issues(range(4))), custom_env(issues(range(4, 8)))),
        (custom_env(seeds, game="chess"), custom_env(seeds, game="go")),
    ]:
        assert [len(tasks) for tasks in await take_tasks(train, held_out)] == [4, 4]


@pytest.mark.parametrize("dry_run", [False, True])
def test_a_run_with_an_overlap_does_not_start(model_folder, tmp_path, dry_run):
    held_out = {"allow_overlap": False, "source": [source("letters", workers=0, count=4)]}
    config = rl_config(model_folder, tmp_path, [source("letters", workers=0)], orchestrator={"eval": held_out})
    with pytest.raises(UserError, match="has 4 of its 4 tasks"):
        launch("rl", load_dict(RLConfig, config), resume=False, clean=False, dry_run=dry_run)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("dry_run", [False, True])
def test_sft_on_the_prompts_of_an_eval_source_does_not_start(model_folder, tmp_path, table, dry_run):
    table("train.jsonl", [{"prompt": row["question"], "completion": row["answer"]} for row in sums(range(5))])
    config = {
        "output_dir": str(tmp_path),
        "model": {"name": str(model_folder)},
        "data": {"name": str(tmp_path / "train.jsonl")},
        "eval": {"source": [table("test.jsonl", sums(range(3, 9), "test"))]},
    }
    with pytest.raises(UserError, match=r"'test-3' is trained on, in .*train.jsonl:4"):
        launch("sft", load_dict(SFTConfig, config), resume=False, clean=False, dry_run=dry_run)
