"""The built-in environment `reasoning-gym`: puzzles from the Reasoning Gym library, answered in one reply.

Each generator of the library makes its puzzles on demand, and has a scorer for them. `reasoning_gym_scorers.py`
replaces the scorers that are unsafe or that reward wrong answers.
"""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any, cast

from ramet.env.builtin.config import TASKS_PER_SEED, ReasoningGymArgs, import_extra
from ramet.env.builtin.reasoning_gym_scorers import CONSOLATION, check_scorer_works, score_answer, would_run_answers
from ramet.env.builtin.rewards import final_text
from ramet.env.environment import Environment
from ramet.env.policy import Policy
from ramet.errors import UserError, did_you_mean
from ramet.rollouts import Result, Task

_DISTINCT_SEEDS = 4289
"""Seeds are taken modulo this, because some generators seed NumPy, which takes 32 bits.

It is a prime, so that two round numbers do not become the same seed.
"""


def build(args: ReasoningGymArgs) -> Environment:
    """Create the generators, and return the environment of their puzzles."""
    extract_answer = import_extra("reasoning_gym.utils", "reasoning-gym").extract_answer
    generators = _create_generators(args)
    system_messages = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []

    async def rollout(task: Task, policy: Policy) -> Result:
        reply = await policy.chat([*system_messages, {"role": "user", "content": task["question"]}])
        text = final_text(reply)
        tagged_answer = extract_answer(text)
        answer = text if tagged_answer is None else tagged_answer
        return _score(generators[task["generator"]], answer, task, args.consolation)

    return Environment(cast(Sequence[Task], _Puzzles(generators, args.size)), rollout)


class _Puzzles:
    """The sequence of tasks. The generators take turns, and each puzzle is made when it is asked for."""

    def __init__(self, generators: dict[str, Any], size: int) -> None:
        self._generators = list(generators.items())
        self._size = size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> Task:
        index = range(self._size)[index]  # This raises IndexError, and resolves a negative index, as a list would.
        puzzle_number, turn = divmod(index, len(self._generators))
        name, generator = self._generators[turn]
        return generator[puzzle_number] | {"id": f"{name}-{puzzle_number}", "generator": name}


def _score(generator: Any, answer: str, task: Task, keep_consolation: bool) -> Result:
    """Score an answer with the puzzle's scorer. Comparing texts would not do, as some puzzles have many solutions."""
    name = task["generator"]
    unreadable = False
    try:
        score = score_answer(name, generator, answer, task)
    except (NameError, ImportError):
        raise  # No answer can cause these, since no scorer runs an answer as code.
    except Exception:
        # A scorer raises on an answer that it cannot read, as in int("no idea"). That must score 0: an episode that
        # ends in an error is left out of its group, so the model would never learn to avoid such answers.
        check_scorer_works(name, generator, task)
        score = 0.0
        unreadable = True
    if score <= CONSOLATION and not keep_consolation:
        score = 0.0
    return Result(score, parts={name: score}, metrics={"unreadable": unreadable})


def _create_generators(args: ReasoningGymArgs) -> dict[str, Any]:
    """Return each generator by its name, set up with those of `args.options` that it has."""
    factory = import_extra("reasoning_gym.factory", "reasoning-gym")
    option_names = {name: _option_names(factory, name) for name in args.names}
    valid = sorted(set().union(*option_names.values()))
    for key in args.options:
        if key not in valid:
            raise UserError(
                f"env.args.options.{key} is not an option of {' or '.join(args.names)}."
                f"{did_you_mean(key, valid)} The valid options are: {', '.join(valid) or 'none'}."
            )

    # The library seeds task i with seed + i, so its seeds 0 and 1 would share all of their tasks but one.
    seed = (args.seed or 0) % _DISTINCT_SEEDS * TASKS_PER_SEED
    generators = {}
    for name in args.names:
        options = {key: value for key, value in args.options.items() if key in option_names[name]}
        try:
            generators[name] = factory.create_dataset(name, size=args.size, seed=seed, **options)
        except (AssertionError, TypeError, ValueError) as error:
            raise UserError(f"env.args.options: {name} refuses {options}: {error}") from None
    return generators


def _option_names(factory: Any, name: str) -> set[str]:
    """Return the options that a generator takes. Raise `UserError` if it does not exist, or is not safe to use."""
    known = sorted(factory.DATASETS.keys() - {"composite"})
    if name not in known:
        hint = did_you_mean(name, known) or f" It has: {', '.join(known)}."
        raise UserError(f"env.args.name: reasoning-gym has no generator {name!r}.{hint}")
    generator_class, config_class = factory.DATASETS[name]
    if would_run_answers(name, generator_class):
        raise UserError(
            f"env.args.name: in this version of reasoning-gym, the scorer of {name} may run the model's answer as "
            "Python. Choose another generator, or run: pip install reasoning-gym==0.1.25"
        )
    return {option.name for option in fields(config_class)} - {"seed", "size"}
