"""The built-in environment `dataset`: each row of a table is a task, and an episode is one reply to its prompt.

`ramet.data` reads the rows, `prompts.py` turns a row into messages, and `rewards.py` scores the reply. Every row is
checked when the environment loads, so that a bad one is named by file and line before the first step.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import cast

from ramet.data.load import Rows, open_rows
from ramet.data.splits import refuse_mixed_splits
from ramet.data.values import BadRow, errors_at, short_json
from ramet.env.builtin.config import ANSWER_CHECKS, HELD_OUT_SPLIT, DatasetArgs, RewardConfig
from ramet.env.builtin.math_check import MathCheck
from ramet.env.builtin.prompts import DEFAULT_COLUMNS, VERL_ANSWER, PromptReader, cell_at, find_column
from ramet.env.builtin.rewards import RewardInput, Rubric, answer_text, check_answer
from ramet.env.environment import Environment
from ramet.env.policy import Policy
from ramet.errors import UserError
from ramet.rollouts import Result, Task

_MAX_ROWS_IN_MESSAGE = 5
_MAX_COLUMNS_IN_MESSAGE = 20


def build(args: DatasetArgs) -> Environment:
    """Read and check the dataset, and return its environment."""
    tasks = DatasetTasks(args)
    rubric = Rubric(tasks.rewards, tasks.rows.columns)

    async def rollout(task: Task, policy: Policy) -> Result:
        prompt = tasks.reader.prompt(task)
        messages = tasks.reader.messages(prompt, task, tasks.rows.folder)
        reply = await policy.chat(messages, tools=tasks.reader.tools(task))
        return await rubric.score(RewardInput(task, prompt, messages, tasks.answer(task), reply))

    return Environment(cast(Sequence[Task], tasks), rollout)


class DatasetTasks:
    """The rows of a dataset as a sequence of tasks, each of which has a usable prompt and answer."""

    def __init__(self, args: DatasetArgs) -> None:
        self._args = args
        self.rows = _open_rows(args)
        self.reader = PromptReader(args, self.rows.columns, self.rows.all_strings)
        self.rewards = args.rewards or [RewardConfig(function=self._default_reward())]
        self._answer_checks = {reward.function for reward in self.rewards} & set(ANSWER_CHECKS)
        self._math_check = MathCheck() if "math" in self._answer_checks else None

        required_roles = ["prompt", *args.columns.named]
        if self._answer_checks:
            required_roles.append("answer")
        for role in required_roles:
            self._check_column_exists(role)
        if args.columns.detect:
            refuse_mixed_splits(self.rows, args.columns.ignore)
        self.reader.ignore_redundant_input(self.rows)
        self._row_indices = self._check_rows()

    def __len__(self) -> int:
        return len(self._row_indices)

    def __getitem__(self, index: int) -> Task:
        return self.rows[self._row_indices[index]]

    def __iter__(self) -> Iterator[Task]:
        return (self.rows[index] for index in self._row_indices)

    def location(self, index: int) -> str:
        """Return the file and line of a task."""
        return self.rows.location(self._row_indices[index])

    def answer(self, row: Task) -> str:
        """Return the row's expected answer, or an empty string if no reward compares the reply with one."""
        if not self._answer_checks:
            return ""
        value = self.reader.required_cell(row, "answer")
        return answer_text(value, self.reader.label("answer"), exact="exact" in self._answer_checks)

    def _default_reward(self) -> str:
        """Return the name of the reward to use when the config sets none."""
        if self.reader.paths.get("answer") != VERL_ANSWER:
            return "exact"
        # In verl's layout, the ground truth is the final answer of a longer reply, and `ability` says of what kind.
        for index, row in enumerate(self.rows):
            if str(row.get("ability") or "math").casefold() != "math":
                raise UserError(
                    f"{self.rows.location(index)}: this row's ability is {short_json(row['ability'])}, and "
                    'only "math" has a default reward. '
                    'Set env.args.reward to "exact", "math" or a function of your own.'
                )
        return "math"

    def _check_column_exists(self, role: str) -> None:
        """Raise `UserError`, listing the columns that could be used, if no column has this role."""
        path = self.reader.paths.get(role)
        if path is not None and find_column(self.rows.columns, path):
            return
        with errors_at(self.rows.name):
            if path is not None and "." in path and any(cell_at(row, path) is not None for row in self.rows):
                return

        available = []
        for column in self.rows.columns:
            first_value = self.rows[0].get(column)
            if isinstance(first_value, dict):
                available += [f"{column}.{key}" for key in first_value]
            else:
                available.append(column)
        wanted = [path] if path else [name for name in DEFAULT_COLUMNS[role] if name != VERL_ANSWER]
        listed = ", ".join(map(short_json, available[:_MAX_COLUMNS_IN_MESSAGE]))
        raise UserError(
            f"{self.rows.location(0)}: there is no column {' or '.join(map(short_json, wanted))}. "
            f"Set `env.args.columns.{role}` to one of: {listed}."
        )

    def _check_rows(self) -> Sequence[int]:
        """Check every row's prompt and answer, and return the indices of the rows that become tasks."""
        usable = array("Q")
        problems: list[str] = []
        for index, row in enumerate(self.rows):
            with errors_at(self.rows.location(index)):
                self.reader.check_row(row, self.rows.folder)
            try:
                self._check_answer(row)
                usable.append(index)
            except BadRow as error:
                if len(problems) < _MAX_ROWS_IN_MESSAGE:
                    problems.append(f"{self.rows.location(index)}: {error}")

        if problems and (self._args.bad_answers != "drop" or not usable):
            bad_rows = len(self.rows) - len(usable)
            summary = f"{bad_rows:,} of {len(self.rows):,} rows have an answer that cannot be scored."
            if usable:
                summary += ' Correct them, or set env.args.bad_answers = "drop" to leave them out.'
            raise UserError("\n".join([*problems, summary]))
        return usable

    def _check_answer(self, row: Task) -> None:
        """Raise `BadRow` if the built-in rewards could not score a reply against this row's answer."""
        answer = self.answer(row)
        if not self._answer_checks or self._args.bad_answers == "keep":
            return
        check_answer(answer, exact=self._math_check is None)
        if self._math_check:
            self._math_check.expected_answer(answer)
            if self.rows.all_strings:
                self._math_check.check_commas_are_unambiguous(answer)


def _open_rows(args: DatasetArgs) -> Rows:
    named = args.columns.named
    prompt_columns = [named["prompt"]] if "prompt" in named else DEFAULT_COLUMNS["prompt"]
    held_out = args.split == HELD_OUT_SPLIT
    return open_rows(
        args.name,
        revision=args.revision,
        subset=args.subset,
        split=None if held_out else args.split,
        held_out=held_out,
        files=args.files,
        reader=args.reader,
        expected=[*prompt_columns, named.get("answer", "answer")],
    )
