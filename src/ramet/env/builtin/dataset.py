"""`env.id = "dataset"`: one model call per row of a table."""

from array import array
from collections.abc import Iterator, Sequence
from typing import cast

from ramet.data.load import Rows, open_rows
from ramet.data.splits import refuse_mixed_splits
from ramet.data.values import BadRow, errors_at, short_json
from ramet.env.builtin.config import ANSWER_CHECKS, HELD_OUT_SPLIT, DatasetArgs, RewardConfig
from ramet.env.builtin.math_check import MathCheck
from ramet.env.builtin.prompts import USUAL_COLUMNS, VERL_ANSWER, PromptReader, cell_at, find_column
from ramet.env.builtin.rewards import Exchange, Rubric, answer_text, check_answer
from ramet.env.environment import Environment
from ramet.env.policy import Policy
from ramet.errors import UserError
from ramet.rollouts import Result, Task

_ROWS_NAMED = 5


def build(args: DatasetArgs) -> Environment:
    table = DatasetTasks(args)
    rubric = Rubric(table.rewards, table.rows.columns)

    async def rollout(task: Task, policy: Policy) -> Result:
        prompt = table.reader.prompt(task)
        messages = table.reader.messages(prompt, task, table.rows.folder)
        tools = table.reader.tools(task)
        reply = await (policy.chat(messages, tools=tools) if tools else policy.chat(messages))
        return await rubric.score(Exchange(task, prompt, messages, table.answer(task), reply))

    return Environment(cast(Sequence[Task], table), rollout)


def _open_rows(args: DatasetArgs) -> Rows:
    named = args.columns.named
    expected = [named["prompt"]] if "prompt" in named else [*USUAL_COLUMNS["prompt"]]
    expected.append(named.get("answer", "answer"))
    held_out = args.split == HELD_OUT_SPLIT
    return open_rows(
        args.name,
        revision=args.revision,
        subset=args.subset,
        split=None if held_out else args.split,
        held_out=held_out,
        files=args.files,
        reader=args.reader,
        expected=expected,
    )


class DatasetTasks:
    """The rows as a sequence of tasks. All are known to have a usable prompt and answer."""

    def __init__(self, args: DatasetArgs) -> None:
        self._args = args
        self.rows = _open_rows(args)
        self.reader = PromptReader(args, self.rows.columns, self.rows.all_strings)
        self.rewards = args.rewards or [RewardConfig(function=self._default_reward())]
        self._checks = {reward.function for reward in self.rewards} & set(ANSWER_CHECKS)
        self._math = MathCheck() if "math" in self._checks else None
        for role in ["prompt", *args.columns.named, *(["answer"] if self._checks else [])]:
            self._check_column_exists(role)
        if args.columns.detect:
            refuse_mixed_splits(self.rows, args.columns.ignore)
        self.reader.pass_over_a_copied_input(self.rows)
        self._kept = self._check_rows()

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> Task:
        return self.rows[self._kept[index]]

    def __iter__(self) -> Iterator[Task]:
        return (self.rows[index] for index in self._kept)

    def location(self, index: int) -> str:
        """Return the file and line of a task."""
        return self.rows.location(self._kept[index])

    def answer(self, row: Task) -> str:
        """Return the expected answer, which is empty where no reward compares with it."""
        if not self._checks:
            return ""
        value = self.reader.required_cell(row, "answer")
        return answer_text(value, self.reader.label("answer"), exactly="exact" in self._checks)

    def _default_reward(self) -> str:
        """verl's ground truth is the final answer of a longer reply, and its `ability` says of what kind."""
        if self.reader.paths.get("answer") != VERL_ANSWER:
            return "exact"
        for index, row in enumerate(self.rows):
            if str(row.get("ability") or "math").casefold() != "math":
                raise UserError(
                    f"{self.rows.location(index)}: this row's ability is {short_json(row['ability'])}, and "
                    'only "math" has a default reward. '
                    'Set env.args.reward to "exact", "math" or a function of your own.'
                )
        return "math"

    def _check_column_exists(self, role: str) -> None:
        path = self.reader.paths.get(role)
        if path is not None and find_column(self.rows.columns, path):
            return
        with errors_at(self.rows.name):
            if path is not None and "." in path and any(cell_at(row, path) is not None for row in self.rows):
                return
        choices = []
        for column in self.rows.columns:
            inner = self.rows[0].get(column)
            choices += [f"{column}.{key}" for key in inner] if isinstance(inner, dict) else [column]
        wanted = [path] if path else [name for name in USUAL_COLUMNS[role] if name != VERL_ANSWER]
        raise UserError(
            f"{self.rows.location(0)}: there is no column {' or '.join(map(short_json, wanted))}. "
            f"Set `env.args.columns.{role}` to one of: {', '.join(map(short_json, choices[:20]))}."
        )

    def _check_rows(self) -> Sequence[int]:
        """Return the indices of the rows that are tasks."""
        kept = array("Q")
        problems: list[str] = []
        for index, row in enumerate(self.rows):
            with errors_at(self.rows.location(index)):
                messages = self.reader.messages(self.reader.prompt(row), row, self.rows.folder)
                self.reader.tools(row)
                self.reader.check_nothing_is_lost(row, messages)
            try:
                self._check_answer(row)
                kept.append(index)
            except BadRow as error:
                if len(problems) < _ROWS_NAMED:
                    problems.append(f"{self.rows.location(index)}: {error}")
        if problems and (self._args.bad_answers != "drop" or not kept):
            count = f"{len(self.rows) - len(kept):,} of {len(self.rows):,} rows have an answer that cannot be scored."
            advice = 'Mend them, or set env.args.bad_answers = "drop" to leave them out.' if kept else ""
            raise UserError("\n".join([*problems, f"{count} {advice}".strip()]))
        return kept

    def _check_answer(self, row: Task) -> None:
        answer = self.answer(row)
        if not self._checks or self._args.bad_answers == "keep":
            return
        check_answer(answer, exactly=self._math is None)
        if self._math:
            self._math.expected(answer)
            if self.rows.all_strings:
                self._math.check_unambiguous(answer)
