"""`env.id = "reasoning-gym"`: generated puzzles, each scored by its generator."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, cast

from ramet.env.builtin.config import TASKS_PER_SEED, ReasoningGymArgs, import_extra
from ramet.env.builtin.reasoning_gym_scorers import CONSOLATION, raise_if_broken, score_answer, would_run_answers
from ramet.env.builtin.rewards import final_text
from ramet.env.environment import Environment
from ramet.env.policy import Policy
from ramet.errors import UserError, did_you_mean
from ramet.rollouts import Result, Task

_DISTINCT_SEEDS = 4289
"""Some generators seed NumPy, which takes 32 bits. It is prime, so that round numbers do not meet."""


def build(args: ReasoningGymArgs) -> Environment:
    extract_answer = import_extra("reasoning_gym.utils", "reasoning-gym").extract_answer
    generators = _create_generators(args)
    system = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []

    async def rollout(task: Task, policy: Policy) -> Result:
        text = final_text(await policy.chat([*system, {"role": "user", "content": task["question"]}]))
        tagged = extract_answer(text)
        return _score(generators[task["generator"]], text if tagged is None else tagged, task, args.consolation)

    return Environment(cast(Sequence[Task], _Puzzles(generators, args.size)), rollout)


def _score(generator: Any, answer: str, task: Task, consolation: bool) -> Result:
    """Some puzzles have many solutions and no `answer`, so nothing but their scorer can tell a right one."""
    unreadable = False
    try:
        score = score_answer(task["generator"], generator, answer, task)
    except (NameError, ImportError):
        raise  # No answer explains these, since no scorer runs one.
    except Exception:  # as from int("no idea"). Were it an error, it would leave its group and never be discouraged
        raise_if_broken(task["generator"], generator, task)
        score = 0.0
        unreadable = True
    if score <= CONSOLATION and not consolation:
        score = 0.0
    return Result(score, parts={task["generator"]: score}, metrics={"unreadable": unreadable})


class _Puzzles:
    """Made when they are asked for, by each generator in turn."""

    def __init__(self, generators: dict[str, Any], size: int) -> None:
        self._generators, self._size = list(generators.items()), size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Task:
        number, turn = divmod(range(self._size)[index], len(self._generators))
        name, generator = self._generators[turn]
        return generator[number] | {"id": f"{name}-{number}", "generator": name}


def _create_generators(args: ReasoningGymArgs) -> dict[str, Any]:
    factory = import_extra("reasoning_gym.factory", "reasoning-gym")
    known = sorted(factory.DATASETS.keys() - {"composite"})
    settings: dict[str, set[str]] = {}
    for name in args.names:
        if name not in known:
            hint = did_you_mean(name, known) or f" It has: {', '.join(known)}."
            raise UserError(f"env.args.name: reasoning-gym has no generator {name!r}.{hint}")
        if would_run_answers(name, factory.DATASETS[name][0]):
            raise UserError(
                f"env.args.name: in this version of reasoning-gym, the scorer of {name} may run the model's answer as "
                "Python. Choose another generator, or: pip install reasoning-gym==0.1.25"
            )
        settings[name] = {setting.name for setting in fields(factory.DATASETS[name][1])} - {"seed", "size"}
    valid = sorted(set().union(*settings.values()))
    if unknown := [key for key in args.options if key not in valid]:
        raise UserError(
            f"env.args.options.{unknown[0]}: not an option of {' or '.join(args.names)}."
            f"{did_you_mean(unknown[0], valid)} Valid here: {', '.join(valid) or 'none'}."
        )

    # The library seeds task i with seed + i, so its seeds 0 and 1 share all of their tasks but one.
    seed = (args.seed or 0) % _DISTINCT_SEEDS * TASKS_PER_SEED

    def create(name: str) -> Any:
        options = {key: value for key, value in args.options.items() if key in settings[name]}
        try:
            return factory.create_dataset(name, size=args.size, seed=seed, **options)
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"env.args.options: {name} refuses {options}: {error}") from None

    return {name: create(name) for name in args.names}
