"""The list of built-in environments, and the options (`env.args`) that each of them takes.

The config loader validates `env.args` against these classes, so that a mistake is found before any worker starts.
"""

import importlib
from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from ramet.data.config import Files, ReaderConfig
from ramet.errors import UserError, did_you_mean
from ramet.options import ImportPath, Location, Options

ANSWER_CHECKS = ("exact", "math")
"""The built-in rewards, which compare a reply with the answer column."""
HELD_OUT_SPLIT = "held-out"
"""As a `split`, this stands for the validation split, or else the test split, or else the only one."""
HELD_OUT_SEED = 4288
"""The default seed of `reasoning-gym` in an eval source."""
TASKS_PER_SEED = 1_000_000
"""How many puzzles one seed of `reasoning-gym` can give before they would repeat those of the next seed."""


class RewardConfig(Options):
    """One term of the reward of a `dataset` environment."""

    function: ImportPath
    """`exact`, `math`, `file.py:function` or `module:function`."""
    weight: float = 1.0
    """The factor by which the function's value is multiplied in the sum."""
    name: str | None = Field(None, min_length=1)
    """The name under which the function's value is logged. By default it is the function's own name."""
    conversational: bool | None = None
    """Whether a function written for TRL gets messages or strings. By default it gets the form that the prompt has."""

    @property
    def part(self) -> str:
        """The key of this term in `Result.parts`."""
        return self.name or self.function.replace(":", ".").rpartition(".")[2]

    @field_validator("function")
    @classmethod
    def _check_names_a_function(cls, function: str) -> str:
        if function not in ANSWER_CHECKS and "." not in function and ":" not in function:
            raise ValueError(f'must be "exact", "math", "file.py:function" or "module:function", not "{function}".')
        return function


class DatasetColumns(Options):
    """Which column of a dataset has which role. A name with a dot reaches into a column of objects."""

    prompt: str | None = None
    """The column with the user's text or the messages. By default it is `prompt`, `question` or `problem`."""
    answer: str | None = None
    """The column that `exact` and `math` compare with. By default it is `answer` or `reward_model.ground_truth`."""
    system: str | None = None
    """The column with the row's system prompt. By default it is `system` or `system_prompt`, if one exists."""
    input: str | None = None
    """The column with text that follows the prompt after a blank line. By default it is `input`, if that exists."""
    choices: str | None = None
    """The column with the choices of a multiple-choice question, which follow the prompt."""
    tools: str | None = None
    """The column with tools to offer to the model. By default it is `tools` or `functions`, if one exists."""
    images: str | Literal[False] | None = None
    """The column with images to show. By default it is `images` or `image`, if one exists. `false` shows none."""
    ignore: list[str] = Field(default_factory=list)
    """Columns to leave out of the prompt on purpose. Reward functions still get them."""
    detect: bool = True
    """Find `system`, `input` and `tools` by their names, and refuse other columns that seem to belong in the prompt."""

    @property
    def named(self) -> dict[str, str]:
        """The columns that the config names explicitly, by their role."""
        return {role: column for role, column in self if isinstance(column, str)}


class DatasetArgs(Options):
    """The options of `env.id = "dataset"`."""

    name: Location = Field(min_length=1)
    """A file, a folder or a hub id."""
    revision: str | None = None
    """A branch, tag or commit of a hub dataset."""
    subset: str | None = None
    """A hub dataset's configuration, or a subfolder."""
    split: str | None = None
    """By default it is `train` in training. In evaluation it is `held-out`: validation, test, or the only split."""
    files: Files | None = None
    """A folder's files to read, as paths or patterns: one list, or one per split. By default, found by name."""
    reader: ReaderConfig = Field(default_factory=ReaderConfig)
    """How to read a file that can be read in more than one way."""
    columns: DatasetColumns = Field(default_factory=DatasetColumns)
    """Which column holds what."""
    system_prompt: str | None = None
    """A system message to put before each prompt."""
    reward: Literal["exact", "math"] | list[RewardConfig] | None = None
    """A check of the answer, or functions to sum by weight. By default it is `exact`, or `math` for verl's layout."""
    bad_answers: Literal["refuse", "drop", "keep"] = "refuse"
    """What to do with rows whose answer cannot be scored, such as `#N/A`. A kept row may have no right reply."""
    long_prompts: Literal["refuse", "fail"] = "refuse"
    """In RL, whether a prompt that fills `seq_len` is refused before the first step, or fails its own episodes."""

    @property
    def rewards(self) -> list[RewardConfig]:
        """`reward` as a list, which is empty if it is unset."""
        if isinstance(self.reward, str):
            return [RewardConfig(function=self.reward)]
        return self.reward or []

    @model_validator(mode="after")
    def _check_reward_names_differ(self) -> Self:
        if self.reward is None:
            return self
        if not self.rewards:
            raise ValueError("`reward` must list at least one function.")
        part, count = Counter(reward.part for reward in self.rewards).most_common(1)[0]
        if count > 1:
            raise ValueError(f"Two reward functions would be logged as {part!r}. Give one of them a `name`.")
        return self


class ReasoningGymArgs(Options):
    """The options of `env.id = "reasoning-gym"`."""

    name: str | list[str]
    """The name of a puzzle generator, or of several that take turns."""
    size: Annotated[int, Field(ge=1, le=TASKS_PER_SEED)] = 1000
    """The number of tasks, over all the generators."""
    seed: NonNegativeInt | None = None
    """Each seed gives its own set of tasks. By default it is 0 in training and 4288 in evaluation."""
    consolation: bool = False
    """Keep the scores of up to 0.05 that many scorers give to any wrong answer."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The generators' own settings. Each goes to the generators that have it."""
    system_prompt: str | None = "End your reply with the final answer alone, between <answer> and </answer>."
    """A system message to put before each question."""

    @property
    def names(self) -> list[str]:
        """`name` as a list."""
        return [self.name] if isinstance(self.name, str) else self.name

    @model_validator(mode="after")
    def _check_unambiguous(self) -> Self:
        if not self.names or len(set(self.names)) < len(self.names):
            raise ValueError("`name` must list at least one generator, and each once.")
        misplaced = sorted(self.options.keys() & {"size", "seed"})
        if misplaced:
            raise ValueError(f"Set `{misplaced[0]}` beside `options`, not in it.")
        return self


class Builtin(NamedTuple):
    """What ramet knows about a built-in environment without importing it."""

    args: type[Options]
    """The schema of its `env.args`."""
    builder: str
    """The import path of the function that turns those arguments into an `Environment`."""
    eval_defaults: dict[str, Any]
    """Defaults for the arguments of an eval source, which keep its tasks apart from those that are trained on."""


BUILTINS = {
    "dataset": Builtin(DatasetArgs, "ramet.env.builtin.dataset:build", {"split": HELD_OUT_SPLIT}),
    "reasoning-gym": Builtin(ReasoningGymArgs, "ramet.env.builtin.reasoning_gym:build", {"seed": HELD_OUT_SEED}),
}


def find_builtin(env_id: str) -> Builtin:
    """Return the built-in environment of this name, or raise `UserError`."""
    if env_id not in BUILTINS:
        raise UserError(
            f"There is no built-in environment {env_id!r}.{did_you_mean(env_id, list(BUILTINS))} "
            f"The built-in ones are: {', '.join(BUILTINS)}. Name your own as 'file.py:name' or 'module:name'."
        )
    return BUILTINS[env_id]


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency of a built-in environment, or say that `ramet[<extra>]` must be installed."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This environment needs the package {error.name}. Install it with: pip install 'ramet[{extra}]'"
        ) from None
