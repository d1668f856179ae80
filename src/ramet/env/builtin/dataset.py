"""`env.id = "dataset"`: one model call per row of a table."""

from collections.abc import Sequence
from typing import Any, cast

from ramet.data.images import IMAGE_COLUMNS, place_images
from ramet.data.messages import as_text, canonical_messages, holds_messages, with_system_prompt
from ramet.data.rows import Rows, open_rows
from ramet.data.values import BadRow, blaming, brief, folded
from ramet.env.builtin.answers import answer_text
from ramet.env.builtin.config import ANSWER_CHECKS, DatasetArgs
from ramet.env.builtin.rewards import Exchange, Rubric
from ramet.env.environment import Environment
from ramet.env.policy import Policy
from ramet.errors import UserError
from ramet.rollouts import Message, Result, Task

_USUAL_COLUMNS = {"prompt": ("prompt", "question", "problem"), "answer": ("answer",)}


def build(args: DatasetArgs) -> Environment:
    table = _Table(args)
    rubric = Rubric(args.rewards, table.rows.columns)

    async def rollout(task: Task, policy: Policy) -> Result:
        prompt = table.prompt(task)
        messages = table.messages(prompt, task)
        reply = await policy.chat(messages)
        return await rubric.score(Exchange(task, prompt, messages, table.answer(task), reply))

    return Environment(cast(Sequence[Task], table.rows), rollout)


class _Table:
    """Rows that are all known to have a usable prompt and answer."""

    def __init__(self, args: DatasetArgs) -> None:
        self._system_prompt = args.system_prompt
        self._checks = {reward.function for reward in args.rewards} & set(ANSWER_CHECKS)
        named = args.columns.model_dump(exclude_none=True)
        wanted = {
            role: (named[role],) if role in named else usual
            for role, usual in _USUAL_COLUMNS.items()
            if role == "prompt" or role in named or self._checks
        }
        expected = [column for candidates in wanted.values() for column in candidates]
        self.rows = open_rows(
            args.name, revision=args.revision, subset=args.subset, split=args.split, expected=expected
        )
        self._columns = {role: _find_column(self.rows, role, candidates) for role, candidates in wanted.items()}
        images = named.get("images", next((name for name in self.rows.columns if folded(name) in IMAGE_COLUMNS), False))
        self._images = images and _find_column(self.rows, "images", [images])
        for index, row in enumerate(self.rows):
            with blaming(self.rows.where(index)):
                self.messages(self.prompt(row), row)
                self.answer(row)

    def prompt(self, row: Task) -> str | list[Message]:
        column, value = self._cell(row, "prompt")
        if not holds_messages(value, self.rows.untyped):
            return as_text(value, f"the column {column!r}")
        messages = canonical_messages(value, column)
        if messages[-1]["role"] == "assistant":
            raise BadRow(f"the column {column!r} ends with the assistant's message, which is the model's to write.")
        return messages

    def messages(self, prompt: str | list[Message], row: Task) -> list[Message]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        messages = place_images(messages, row.get(self._images) or None, self.rows.folder)
        if not self._system_prompt:
            return messages
        return with_system_prompt(messages, self._system_prompt, "`system_prompt`")

    def answer(self, row: Task) -> str:
        """Empty where no reward compares with it."""
        if not self._checks:
            return ""
        column, value = self._cell(row, "answer")
        return answer_text(value, f"the column {column!r}", exactly="exact" in self._checks)

    def _cell(self, row: Task, role: str) -> tuple[str, Any]:
        column = self._columns[role]
        value = row.get(column)
        if value is None or value != value or (isinstance(value, str) and not value.strip()):  # pandas writes NaN
            raise BadRow(f"the column {column!r} is empty or missing in this row. Fill it in, or remove the row.")
        return column, value


def _find_column(rows: Rows, role: str, candidates: Sequence[str]) -> str:
    for candidate in candidates:
        if candidate in rows.columns:
            return candidate
        if alike := [column for column in rows.columns if folded(column) == folded(candidate)]:
            return alike[0]
    raise UserError(
        f"{rows.where(0)}: there is no column {' or '.join(map(brief, candidates))}. "
        f"Set `env.args.columns.{role}` to one of: {', '.join(map(brief, rows.columns[:20]))}."
    )
