"""The built-in environments' names, and the `env.args` of each."""

import importlib
from collections import Counter
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from ramet.data.config import Files, ReaderConfig
from ramet.errors import UserError, did_you_mean
from ramet.options import ImportPath, Location, Options

ANSWER_CHECKS = ("exact", "math")
"""The rewards that compare a reply with the answer column."""
TASKS_PER_SEED = 1_000_000
HELD_OUT_SPLIT = "held-out"
"""As a `split`, this stands for the validation split, or else the test split, or else the only one."""
HELD_OUT_SEED = 4288


class RewardConfig(Options):
    function: ImportPath
    """`exact`, `math`, `file.py:function` or `module:function`."""
    weight: float = 1.0
    """Multiplies its value in the sum."""
    name: str | None = Field(None, min_length=1)
    """The part that it is logged as. Unset, it is the function's name."""
    conversational: bool | None = None
    """Whether a function written for TRL gets messages or strings. Unset, it gets the form that the prompt has."""

    @property
    def part(self) -> str:
        return self.name or self.function.replace(":", ".").rpartition(".")[2]

    @field_validator("function")
    @classmethod
    def _names_a_function(cls, function: str) -> str:
        if function not in ANSWER_CHECKS and "." not in function and ":" not in function:
            raise ValueError(f'must be "exact", "math", "file.py:function" or "module:function", not "{function}".')
        return function


class DatasetColumns(Options):
    prompt: str | None = None
    """A user's text, or messages. Unset, it is the first of `prompt`, `question` and `problem` that exists."""
    answer: str | None = None
    """What `exact` and `math` compare with. Unset, it is `answer`, or verl's `reward_model.ground_truth`."""
    system: str | None = None
    """The row's system prompt. Unset, it is `system` or `system_prompt`, if that exists."""
    input: str | None = None
    """Text that follows the prompt, after a blank line. Unset, it is `input`, if that exists."""
    choices: str | None = None
    """The choices of a multiple-choice question, which follow the prompt."""
    tools: str | None = None
    """Tools to offer with the prompt. Unset, it is `tools` or `functions`, if that exists."""
    images: str | Literal[False] | None = None
    """To show with the prompt. Unset, it is `images` or `image`, if that exists. `false` is none."""
    ignore: list[str] = Field(default_factory=list)
    """Columns to leave out of the prompt on purpose. Reward functions still get them."""
    detect: bool = True
    """Find `system`, `input` and `tools` by their names, and refuse other columns that bear on the prompt."""

    @property
    def named(self) -> dict[str, str]:
        """The columns that the config names, by their role."""
        return {role: column for role, column in self if isinstance(column, str)}


class DatasetArgs(Options):
    name: Location = Field(min_length=1)
    """A file, a folder or a hub id."""
    revision: str | None = None
    """A branch, tag or commit of a hub dataset."""
    subset: str | None = None
    """A hub dataset's configuration, or a subfolder."""
    split: str | None = None
    """Unset, it is `train` in training. In evaluation it is `held-out`: validation, or test, or the only split."""
    files: Files | None = None
    """The files of a folder to read, as paths or patterns: one list, or one for each split. Unset, names decide."""
    reader: ReaderConfig = Field(default_factory=ReaderConfig)
    """How to read a file that can be read in more than one way."""
    columns: DatasetColumns = Field(default_factory=DatasetColumns)
    """Which column holds what."""
    system_prompt: str | None = None
    """A system message, put before the prompt."""
    reward: Literal["exact", "math"] | list[RewardConfig] | None = None
    """One check of the answer, or functions to sum by weight. Unset, it is `exact`, or `math` for verl's layout."""
    bad_answers: Literal["refuse", "drop", "keep"] = "refuse"
    """What becomes of rows whose answer cannot be scored, such as `#N/A`. If they are kept, no reply may be right."""
    long_prompts: Literal["refuse", "fail"] = "refuse"
    """In RL, whether a prompt that fills `seq_len` is refused before the first step, or fails its own episodes."""

    @property
    def rewards(self) -> list[RewardConfig]:
        return [RewardConfig(function=self.reward)] if isinstance(self.reward, str) else self.reward or []

    @model_validator(mode="after")
    def _parts_differ(self) -> Self:
        if self.reward is None:
            return self
        if not self.rewards:
            raise ValueError("`reward` must list at least one function.")
        [(part, count)] = Counter(reward.part for reward in self.rewards).most_common(1)
        if count > 1:
            raise ValueError(f"Two reward functions would be logged as {part!r}. Give one of them a `name`.")
        return self


class ReasoningGymArgs(Options):
    name: str | list[str]
    """A generator, or several that take turns."""
    size: Annotated[int, Field(ge=1, le=TASKS_PER_SEED)] = 1000
    """Tasks, over all the generators."""
    seed: NonNegativeInt | None = None
    """Each seed draws its tasks independently of the others. Unset, it is 0 in training and 4288 in evaluation."""
    consolation: bool = False
    """Keep the scores of up to 0.05 that many scorers give to any wrong answer."""
    options: dict[str, Any] = Field(default_factory=dict)
    """The generators' own settings. Each goes to the generators that have it."""
    system_prompt: str | None = "End your reply with the final answer alone, between <answer> and </answer>."
    """A system message, put before the question."""

    @property
    def names(self) -> list[str]:
        return [self.name] if isinstance(self.name, str) else self.name

    @model_validator(mode="after")
    def _is_unambiguous(self) -> Self:
        if not self.names or len(set(self.names)) < len(self.names):
            raise ValueError("`name` must list at least one generator, and each once.")
        if misplaced := sorted(self.options.keys() & {"size", "seed"}):
            raise ValueError(f"Set `{misplaced[0]}` beside `options`, not in it.")
        return self


class Builtin(NamedTuple):
    args: type[Options]
    builder: str
    """The import path of a function from those arguments to an `Environment`."""
    eval_defaults: dict[str, Any]
    """The values that an eval source gives to arguments that are unset, so that its tasks are not the trained ones."""


BUILTINS = {
    "dataset": Builtin(DatasetArgs, "ramet.env.builtin.dataset:build", {"split": HELD_OUT_SPLIT}),
    "reasoning-gym": Builtin(ReasoningGymArgs, "ramet.env.builtin.reasoning_gym:build", {"seed": HELD_OUT_SEED}),
}


def find_builtin(env_id: str) -> Builtin:
    if env_id not in BUILTINS:
        raise UserError(
            f"There is no built-in environment {env_id!r}.{did_you_mean(env_id, list(BUILTINS))} "
            f"The built-in ones are: {', '.join(BUILTINS)}. Name your own as 'file.py:name' or 'module:name'."
        )
    return BUILTINS[env_id]


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f"This environment needs the package {error.name}. Install it with: pip install 'ramet[{extra}]'"
        ) from None
